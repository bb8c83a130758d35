/* Reads and writes through io_uring, by raw system calls so that the build needs no liburing. */
#include "io/internal.h"

#if defined(__linux__) && !defined(FDB_NO_IO_URING)

#if __has_include(<linux/io_uring.h>)
#include <linux/io_uring.h>
#endif
/* IORING_OP_READ is an enum, so test for a macro that came with it. */
#ifndef IORING_FEAT_RW_CUR_POS
#error "io_uring needs the headers of Linux 5.6 or later; to build without it, set CFLAGS=-DFDB_NO_IO_URING"
#endif

#include <sys/syscall.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    queue base;
    int fd;
    uint8_t *rings;
    size_t ring_bytes;
    struct io_uring_sqe *entries;
    struct io_uring_cqe *results;
    unsigned *submit_head, *submit_tail, *result_head, *result_tail;
    unsigned result_mask;
} uring;

static void push(queue *self, request transfer) {
    uring *ring = (uring *)self;
    unsigned tail = *ring->submit_tail;
    ring->entries[tail % QUEUE_DEPTH] = (struct io_uring_sqe){
        .opcode = transfer.writes ? IORING_OP_WRITE : IORING_OP_READ, .fd = transfer.fd,
        .addr = (uintptr_t)transfer.buffer, .len = transfer.nbytes, .off = transfer.offset, .user_data = transfer.tag};
    /* Release: the kernel must see the entry before the tail that covers it. */
    __atomic_store_n(ring->submit_tail, tail + 1, __ATOMIC_RELEASE);
}

static unsigned reap(uring *ring, completion *done) {
    /* Acquire: results, and the bytes that they announce, are visible once the tail is. */
    unsigned head = *ring->result_head, tail = __atomic_load_n(ring->result_tail, __ATOMIC_ACQUIRE), count = 0;
    for (; head != tail; head++) {
        const struct io_uring_cqe *result = &ring->results[head & ring->result_mask];
        done[count++] = (completion){(uint32_t)result->user_data, result->res};
    }
    /* Release: the results are read before the kernel may reuse their places. */
    __atomic_store_n(ring->result_head, head, __ATOMIC_RELEASE);
    return count;
}

static unsigned wait_for(queue *self, unsigned wanted, completion *done) {
    uring *ring = (uring *)self;
    for (;;) {
        unsigned unsent = *ring->submit_tail - LOAD(*ring->submit_head);
        long sent = syscall(__NR_io_uring_enter, ring->fd, unsent, wanted, IORING_ENTER_GETEVENTS, NULL, 0);
        int error = sent < 0 ? errno : 0;
        unsigned count = reap(ring, done);
        if (error && error != EINTR) {
            /* Take back what the kernel never saw, and fail it; the caller retries EAGAIN. */
            for (unsigned tail = *ring->submit_tail; tail != LOAD(*ring->submit_head);) {
                uint32_t tag = (uint32_t)ring->entries[--tail % QUEUE_DEPTH].user_data;
                done[count++] = (completion){tag, error == EBUSY ? -EAGAIN : -error};
                STORE(*ring->submit_tail, tail);
            }
            if (!count) nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL); /* reads in flight still end */
        }
        if (count || !wanted) return count;
    }
}

static void destroy(queue *self, bool forked) {
    (void)forked; /* a child's maps and descriptor are its own, and dropping them leaves the parent's ring alone */
    uring *ring = (uring *)self;
    if (ring->entries != MAP_FAILED) munmap(ring->entries, QUEUE_DEPTH * sizeof *ring->entries);
    if (ring->rings != MAP_FAILED) munmap(ring->rings, ring->ring_bytes);
    close(ring->fd);
    free(ring);
}

static int open_ring(struct io_uring_params *params) {
#ifdef IORING_SETUP_COOP_TASKRUN
    /* Completions then wait for our next system call, and do not interrupt the copying. Linux 5.19 or later. */
    *params = (struct io_uring_params){.flags = IORING_SETUP_COOP_TASKRUN};
    int fd = (int)syscall(__NR_io_uring_setup, QUEUE_DEPTH, params);
    if (fd >= 0 || errno != EINVAL) return fd;
#endif
    *params = (struct io_uring_params){0};
    return (int)syscall(__NR_io_uring_setup, QUEUE_DEPTH, params);
}

int fdb_uring_create(queue **created) {
    struct io_uring_params params;
    int fd = open_ring(&params);
    if (fd < 0) return -errno;
    bool recent = params.features & IORING_FEAT_RW_CUR_POS;
    uring *ring = recent ? calloc(1, sizeof *ring) : NULL;
    if (!ring) {
        close(fd);
        return recent ? -ENOMEM : -ENOSYS;
    }
    ring->base = (queue){push, wait_for, destroy};
    ring->fd = fd;
    ring->ring_bytes = max_u64(params.sq_off.array + params.sq_entries * sizeof(unsigned),
                               params.cq_off.cqes + params.cq_entries * sizeof *ring->results);
    int access = PROT_READ | PROT_WRITE, flags = MAP_SHARED | MAP_POPULATE;
    ring->rings = mmap(NULL, ring->ring_bytes, access, flags, fd, IORING_OFF_SQ_RING);
    ring->entries = mmap(NULL, QUEUE_DEPTH * sizeof *ring->entries, access, flags, fd, IORING_OFF_SQES);
    if (ring->rings == MAP_FAILED || ring->entries == MAP_FAILED) {
        int error = errno;
        destroy(&ring->base, false);
        return -error;
    }
    ring->submit_head = (unsigned *)(ring->rings + params.sq_off.head);
    ring->submit_tail = (unsigned *)(ring->rings + params.sq_off.tail);
    ring->result_head = (unsigned *)(ring->rings + params.cq_off.head);
    ring->result_tail = (unsigned *)(ring->rings + params.cq_off.tail);
    ring->results = (struct io_uring_cqe *)(ring->rings + params.cq_off.cqes);
    ring->result_mask = params.cq_entries - 1;
    unsigned *order = (unsigned *)(ring->rings + params.sq_off.array);
    for (unsigned i = 0; i < QUEUE_DEPTH; i++) order[i] = i;
    *created = &ring->base;
    return 0;
}

#else

int fdb_uring_create(queue **created) {
    (void)created;
    return -ENOSYS;
}

#endif
