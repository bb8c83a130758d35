/* The I/O loop: keeps a queue full of a task's reads or writes, and retries what may be retried. */
#include "io/internal.h"

#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { CONSUME_BYTES = 1 << 20, FILL_BYTES = 512 << 10 }; /* between two looks at the queue */
enum { STAGING_BYTES = 8 << 20, HUGE_PAGE_BYTES = 2 << 20, REQUEST_LIMIT_BYTES = 1 << 30 };
enum { RETRY_LIMIT = 100, BACKOFF_NANOSECONDS = 10000 }; /* each retry waits that much longer than the last */

int fdb_reader_create(int io, fdb_reader **created) {
    fdb_reader *reader = calloc(1, sizeof *reader);
    if (!reader) return -ENOMEM;
    reader->owner = getpid();
    reader->usual_staging_bytes = STAGING_BYTES;
    int status = io == FDB_IO_URING   ? fdb_uring_create(&reader->queue)
                 : io == FDB_IO_PREAD ? fdb_pread_create(&reader->queue)
                                      : 0;
    if (status) free(reader);
    else *created = reader;
    return status;
}

/* Huge pages let the kernel pin and describe a long request in one piece. */
void *fdb_map_private(uint64_t nbytes) {
    void *memory = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
#ifdef __linux__
    madvise(memory, nbytes, MADV_HUGEPAGE);
    madvise(memory, nbytes, MADV_DONTFORK);
#endif
    return memory;
}

static void drop_workspace(fdb_reader *reader) {
    if (reader->workspace) munmap(reader->workspace, reader->workspace_bytes);
    reader->workspace = NULL;
    reader->workspace_bytes = 0;
}

uint64_t *fdb_workspace(fdb_reader *reader, uint64_t count) {
    if (8 * count >= reader->workspace_bytes) {
        drop_workspace(reader);
        uint64_t nbytes = page_ceil(9 * count + 1);
        reader->workspace = fdb_map_private(nbytes);
        if (reader->workspace) reader->workspace_bytes = nbytes;
    }
    return reader->workspace;
}

void fdb_trim_workspace(fdb_reader *reader) {
    if (reader->workspace_bytes > reader->usual_staging_bytes / 2) drop_workspace(reader);
}

static void drop_staging(fdb_reader *reader) {
    if (reader->staging) munmap(reader->staging, reader->staging_bytes);
    reader->staging = NULL;
    reader->staging_bytes = 0;
}

void fdb_reader_join(fdb_reader *reader, fdb_pipeline *pipeline, uint32_t count) {
    uint64_t share = FDB_PIPELINE_STAGING_BYTES / count / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    reader->pipeline = pipeline;
    reader->usual_staging_bytes = min_u64(max_u64(share, FDB_LEAST_STAGING_BYTES), STAGING_BYTES);
    if (reader->staging_bytes > reader->usual_staging_bytes) drop_staging(reader);
    fdb_trim_workspace(reader);
}

void fdb_reader_destroy(fdb_reader *reader) {
    bool forked = reader->owner != getpid();
    if (reader->queue) reader->queue->destroy(reader->queue, forked);
    if (!forked) { /* a child has neither */
        drop_staging(reader);
        drop_workspace(reader);
    }
    free(reader);
}

static int reserve_staging(fdb_reader *reader, uint64_t longest_bytes) {
    uint64_t nbytes = max_u64(reader->usual_staging_bytes, longest_bytes);
    nbytes = (nbytes + HUGE_PAGE_BYTES - 1) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    if (nbytes <= reader->staging_bytes) return 0;
    drop_staging(reader);
    reader->staging = fdb_map_private(nbytes);
    if (!reader->staging) return -ENOMEM;
    reader->staging_bytes = nbytes;
    return 0;
}

/* Extents and their staging memory are handed out in order and taken back in order, as two rings. */
typedef struct {
    fdb_reader *reader;
    task *work;
    fdb_job *job;
    uint64_t oldest, newest;
    uint64_t staging_at, staged_bytes, flight_bytes;
    uint32_t arrived[QUEUE_DEPTH]; /* tags that are read and not yet consumed, a third ring */
    uint64_t consumed_count, arrived_count;
} pump;

/* An attached file may end inside its last page. */
static uint64_t expected_bytes(const extent *read) { return min_u64(read->nbytes, read->file->nbytes - read->offset); }

bool fdb_claim(task *work, extent *next) {
    *next = (extent){0};
    pthread_mutex_lock(&work->lock);
    bool is_claimed = !LOAD(work->has_failed) && work->next(work, next);
    pthread_mutex_unlock(&work->lock);
    return is_claimed;
}

static int finish(pump *state, extent *read) {
    const task *work = state->work;
    fdb_counters *counters = &state->job->counters;
    uint64_t nbytes = expected_bytes(read);
    read->finished = true;
    counters->requests++;
    if (work->fill) {
        counters->bytes_written += nbytes;
        return 0;
    }
    counters->bytes_read += nbytes;
    memset(read->buffer + nbytes, 0, read->nbytes - nbytes);
    return work->consume(work, read, &state->job->fault);
}

static void fill_and_hash(task *work, const extent *write) {
    uint64_t nbytes = work->fill(work, write), page = write->offset / PAGE;
    memset(write->buffer + nbytes, 0, write->nbytes - nbytes);
    fdb_hash_pages(write->buffer, write->nbytes / PAGE, write->file->id + page, write->file->sums + page);
}

static void submit(pump *state, uint32_t tag) {
    fdb_reader *reader = state->reader;
    const extent *read = &reader->extents[tag];
    uint32_t nbytes = (uint32_t)min_u64(read->nbytes - read->filled, REQUEST_LIMIT_BYTES);
    request transfer = {.tag = tag, .nbytes = nbytes, .fd = read->file->fd, .writes = state->work->fill != NULL,
                        .buffer = read->buffer + read->filled, .offset = read->offset + read->filled};
    reader->queue->push(reader->queue, transfer);
    reader->in_flight++;
}

static bool stage(pump *state, extent *read) {
    if (read->buffer) return true;
    uint64_t capacity = state->reader->staging_bytes;
    if (!state->staged_bytes) state->staging_at = 0;
    bool wraps = state->staging_at + read->nbytes > capacity;
    uint64_t needed = read->nbytes + (wraps ? capacity - state->staging_at : 0);
    if (state->staged_bytes + needed > capacity) return false;
    if (wraps) state->staging_at = 0;
    read->buffer = state->reader->staging + state->staging_at;
    read->staged_bytes = needed;
    state->staging_at += read->nbytes;
    state->staged_bytes += needed;
    return true;
}

static int complete(pump *state, completion done) {
    extent *read = &state->reader->extents[done.tag];
    int status = done.result;
    if (done.result >= 0) {
        uint64_t filled = read->filled + (uint64_t)done.result;
        if (filled >= expected_bytes(read)) {
            state->arrived[state->arrived_count++ % QUEUE_DEPTH] = done.tag;
            state->flight_bytes -= read->nbytes;
            return 0;
        }
        filled -= filled % PAGE; /* a direct read can only resume at a page boundary */
        if (filled > read->filled) read->retries = 0;
        read->filled = filled;
        status = FDB_TRUNCATED;
    }
    bool transient = done.result > 0 || done.result == -EINTR || done.result == -EAGAIN;
    if (!transient || ++read->retries > RETRY_LIMIT)
        return fdb_fail(status, read->file, (read->offset + read->filled) / PAGE, &state->job->fault);
    if (done.result == -EAGAIN) nanosleep(&(struct timespec){.tv_nsec = BACKOFF_NANOSECONDS * read->retries}, NULL);
    submit(state, done.tag);
    return 0;
}

static int consume_some(pump *state) {
    extent *extents = state->reader->extents;
    for (uint64_t nbytes = 0; state->consumed_count < state->arrived_count && nbytes < CONSUME_BYTES;) {
        extent *read = &extents[state->arrived[state->consumed_count++ % QUEUE_DEPTH]];
        int status = finish(state, read);
        if (status) return status;
        nbytes += read->nbytes;
    }
    while (state->oldest < state->newest && extents[state->oldest % QUEUE_DEPTH].finished)
        state->staged_bytes -= extents[state->oldest++ % QUEUE_DEPTH].staged_bytes;
    return 0;
}

/* Some devices report nothing until their queue is empty. So only half the staging memory is ever in flight, and
 * new reads go out before the finished ones are consumed: otherwise the device and the CPU would take turns. For the
 * same reason, writes go out as they are made. */
static int pump_queue(void *argument) {
    pump *state = argument;
    fdb_reader *reader = state->reader;
    task *work = state->work;
    extent next;
    bool more = fdb_claim(work, &next), overlaps = work->meanwhile;
    while (more || state->oldest < state->newest || overlaps) {
        if (LOAD(reader->cancelled)) return -ECANCELED;
        uint64_t limit = work->fill ? state->flight_bytes + FILL_BYTES : reader->usual_staging_bytes / 2;
        while (more && state->flight_bytes < limit && reader->in_flight < QUEUE_DEPTH / 2 &&
               state->newest - state->oldest < QUEUE_DEPTH && stage(state, &next)) {
            uint32_t tag = state->newest++ % QUEUE_DEPTH;
            reader->extents[tag] = next;
            state->flight_bytes += next.nbytes;
            if (work->fill) fill_and_hash(work, &next);
            submit(state, tag);
            more = fdb_claim(work, &next);
        }
        /* Waiting for a quarter keeps the device busy, and lets each system call submit many requests. */
        bool has_work = overlaps || state->consumed_count < state->arrived_count ||
                        (work->fill && more && state->flight_bytes >= limit);
        completion done[QUEUE_DEPTH];
        if (!has_work) fdb_leave_core(reader);
        unsigned count = reader->queue->wait(reader->queue, has_work ? 0 : (reader->in_flight + 3) / 4, done);
        if (!has_work) fdb_take_core(reader);
        reader->in_flight -= count;
        int status = 0;
        for (unsigned i = 0; i < count && !status; i++) status = complete(state, done[i]);
        if (!status && overlaps) overlaps = work->meanwhile(work);
        if (!status && has_work) status = consume_some(state);
        if (status) return status;
    }
    return 0;
}

/* Checks a private copy, so that a file that changes under the map cannot slip a row past the check. */
static int pump_maps(void *argument) {
    pump *state = argument;
    task *work = state->work;
    while (work->meanwhile && work->meanwhile(work)) continue;
    for (extent read; fdb_claim(work, &read);) {
        if (LOAD(state->reader->cancelled)) return -ECANCELED;
        if (!read.buffer) read.buffer = state->reader->staging;
        memcpy(read.buffer, read.file->map + read.offset, expected_bytes(&read));
        int status = finish(state, &read);
        if (status) return status;
    }
    return 0;
}

static int serve(fdb_reader *reader, void *argument, fdb_job *job) {
    task *work = argument;
    pump state = {.reader = reader, .work = work, .job = job};
    int status = reserve_staging(reader, work->longest_bytes);
    if (!status) status = fdb_guarded(reader->queue && !work->from_maps ? pump_queue : pump_maps, &state, &job->fault);
    if (status) STORE(work->has_failed, true);
    completion ignored[QUEUE_DEPTH];
    while (reader->in_flight) reader->in_flight -= reader->queue->wait(reader->queue, reader->in_flight, ignored);
    return status;
}

int fdb_pump(fdb_reader *reader, task *work, fdb_job *job) {
    if (work->fill && !reader->queue) return -EINVAL;
    /* Rows too long for the usual staging memory would make every helper grow its own. */
    uint64_t helpers = work->longest_bytes > reader->usual_staging_bytes ? 0 : work->about_bytes / HELPER_BYTES;
    work->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    return fdb_share_work(reader, helpers, serve, work, job);
}
