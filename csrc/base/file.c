/* Mapped files: page checks, and surviving the SIGBUS that a short or failing file raises. */
#include "base/internal.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>

typedef struct {
    sigjmp_buf resume;
    void *volatile address;
} guard;

static pthread_key_t guard_key;
static pthread_once_t guard_once = PTHREAD_ONCE_INIT;
static struct sigaction displaced;
static void *passed_address;
static bool is_passing;

static void make_guard_key(void) { pthread_key_create(&guard_key, NULL); }

/* Calls the displaced handler, and stays installed. That one may have been switched off, so that it does nothing and
 * the fault repeats, or may chain back to this one. Either way the signal then takes its default course. */
static void pass_on(int number, siginfo_t *info, void *context) {
    bool is_fault = info->si_code > 0, is_repeat = is_fault && LOAD(passed_address) == info->si_addr;
    bool is_callable = displaced.sa_handler != SIG_DFL && displaced.sa_handler != SIG_IGN;
    if (!is_fault && displaced.sa_handler == SIG_IGN) return;
    if (is_repeat || !is_callable || __atomic_exchange_n(&is_passing, true, __ATOMIC_RELAXED)) {
        sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        if (!is_fault) raise(number); /* a real fault repeats by itself */
        return;
    }
    if (is_fault) STORE(passed_address, info->si_addr);
    if (displaced.sa_flags & SA_SIGINFO) displaced.sa_sigaction(number, info, context);
    else displaced.sa_handler(number);
    STORE(is_passing, false);
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    guard *active = pthread_getspecific(guard_key);
    if (active && info->si_code > 0) {
        active->address = info->si_addr;
        siglongjmp(active->resume, 1);
    }
    pass_on(number, info, context);
}

static bool is_ours(const struct sigaction *action) {
    return action->sa_flags & SA_SIGINFO && action->sa_sigaction == on_bus_error;
}

int fdb_guarded(int (*body)(void *), void *argument, fdb_fault *fault) {
    pthread_once(&guard_once, make_guard_key);
    /* Checked on every call: faulthandler and PyTorch's workers install handlers of their own at any time. */
    struct sigaction current, ours = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER};
    if (!sigaction(SIGBUS, NULL, &current) && !is_ours(&current) && !sigaction(SIGBUS, &ours, &current) &&
        !is_ours(&current))
        displaced = current;

    guard here;
    void *outer = pthread_getspecific(guard_key);
    if (sigsetjmp(here.resume, 0)) {
        pthread_setspecific(guard_key, outer);
        fault->value = (int64_t)(intptr_t)here.address;
        return FDB_UNMAPPED;
    }
    pthread_setspecific(guard_key, &here);
    int status = body(argument);
    pthread_setspecific(guard_key, outer);
    return status;
}

int fdb_fail(int status, const fdb_file *file, uint64_t page, fdb_fault *fault) {
    fault->file = file->id;
    fault->page = page;
    return status;
}

int fdb_check_page(const fdb_file *file, uint64_t page, const uint8_t *bytes, fdb_fault *fault) {
    return fdb_hash_page(bytes, file->id + page) == file->sums[page] ? 0 : fdb_fail(FDB_CORRUPT, file, page, fault);
}

int fdb_check_mapped_page(fdb_file *file, uint64_t page, fdb_fault *fault) {
    int status = fdb_check_page(file, page, file->map + page * PAGE, fault);
    if (!status) __atomic_fetch_or(&file->checked[page / 64], (uint64_t)1 << page % 64, __ATOMIC_RELAXED);
    return status;
}

int fdb_file_refresh(fdb_file *file, fdb_fault *fault) {
    struct stat info;
    if (fstat(file->fd, &info)) return fdb_fail(-errno, file, 0, fault);
    if ((uint64_t)info.st_size < file->nbytes)
        return fdb_fail(FDB_TRUNCATED, file, (uint64_t)info.st_size / PAGE, fault);
#ifdef __APPLE__
    struct timespec modified = info.st_mtimespec;
#else
    struct timespec modified = info.st_mtim;
#endif
    int64_t stamp = (int64_t)((uint64_t)modified.tv_sec * 1000000000u + (uint64_t)modified.tv_nsec);
    /* Acquire and release: a thread that sees the new stamp also sees the cleared bits. */
    if (__atomic_load_n(&file->stamp, __ATOMIC_ACQUIRE) != stamp) {
        for (uint64_t word = 0; word * 64 * PAGE < file->nbytes; word++)
            if (LOAD(file->checked[word])) STORE(file->checked[word], 0);
        __atomic_store_n(&file->stamp, stamp, __ATOMIC_RELEASE);
    }
    return 0;
}

int fdb_map(int fd, uint64_t nbytes, int resident, void **address) {
    *address = mmap(NULL, nbytes, PROT_READ, MAP_SHARED, fd, 0);
    if (*address == MAP_FAILED) return -errno;
    /* Both are hints. Huge pages make a fault read 2 MiB, which pays only if the file can stay in memory. */
    if (!resident) madvise(*address, nbytes, MADV_RANDOM);
#ifdef MADV_HUGEPAGE
    if (resident) madvise(*address, nbytes, MADV_HUGEPAGE);
#endif
    return 0;
}

void fdb_unmap(void *address, uint64_t nbytes) { munmap(address, nbytes); }
