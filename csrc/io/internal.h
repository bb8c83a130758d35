/* The I/O loop, the queues under it, and sharing work among threads. */
#ifndef FDB_IO_INTERNAL_H
#define FDB_IO_INTERNAL_H

#include "base/internal.h"
#include "io/api.h"

/* queue_*.c: asynchronous reads and writes. At most QUEUE_DEPTH are pending, and their tags are distinct and below it. */
enum { QUEUE_DEPTH = 256 };
typedef struct {
    uint32_t tag, nbytes;
    int fd;
    bool writes;
    uint8_t *buffer;
    uint64_t offset;
} request;

typedef struct {
    uint32_t tag;
    int32_t result; /* bytes moved, or -errno */
} completion;

typedef struct queue {
    void (*push)(struct queue *self, request transfer);
    /* Starts what was pushed and returns completions: `wanted` if it can, and none only if none are wanted. */
    unsigned (*wait)(struct queue *self, unsigned wanted, completion *done);
    void (*destroy)(struct queue *self, bool forked);
} queue;

int fdb_uring_create(queue **created);
int fdb_pread_create(queue **created);

/* pipeline.c */

/* It claims parts of the work until none is left, so any number of threads may run it at once. */
typedef int shared_work(fdb_reader *reader, void *argument, fdb_job *job);
/* Runs `body` on this thread, and on up to `helpers` of its pipeline's threads that are idle meanwhile. Each has its own
 * reader and job, whose counters and first failure end up in `job`. */
int fdb_share_work(fdb_reader *reader, uint64_t helpers, shared_work *body, void *argument, fdb_job *job);
/* Moving this much is worth waking a helper. */
enum { HELPER_BYTES = 2 << 20 };
/* Around a wait, so that another thread may use the core. */
void fdb_leave_core(const fdb_reader *reader);
void fdb_take_core(const fdb_reader *reader);

/* reader.c */
enum { EXTENT_BYTES = 1 << 20 }; /* the longest request, unless one row is longer */

typedef struct {
    const fdb_file *file;
    uint64_t offset, nbytes; /* whole pages */
    uint8_t *buffer;         /* from fdb_map_private; staging memory, unless `next` sets it */
    const void *context;     /* these three are the task's */
    uint64_t first, last;
    uint64_t filled, staged_bytes;
    unsigned retries;
    bool finished;
} extent;

/* A series of reads or of writes; `next` describes one. `consume` checks and uses a read once it has arrived.
 * A task that writes has `fill` instead, which makes the bytes and returns how many; the loop pads and hashes them.
 * Several threads may serve a task. `next` is called under its lock, and the others are not. */
typedef struct task {
    bool (*next)(struct task *self, extent *read);
    int (*consume)(const struct task *self, const extent *read, fdb_fault *fault);
    uint64_t (*fill)(const struct task *self, const extent *write);
    bool (*meanwhile)(struct task *self); /* optional: does a little other work, and says whether more is left */
    uint64_t longest_bytes;
    uint64_t about_bytes; /* of all that it moves, which decides how many threads may help */
    bool from_maps;       /* copies from the files' maps, whatever the reader */
    bool has_failed;      /* this and the lock are the loop's */
    pthread_mutex_t lock;
} task;

struct fdb_reader {
    queue *queue; /* NULL copies from the files' maps */
    pid_t owner;
    fdb_pipeline *pipeline; /* or NULL */
    int cancelled;
    unsigned in_flight;
    uint8_t *staging;
    uint64_t staging_bytes, usual_staging_bytes;
    uint64_t *workspace;
    uint64_t workspace_bytes;
    extent extents[QUEUE_DEPTH];
};

/* Makes it one of a pipeline's `count` readers, which divide their staging memory; or with NULL, its own again. */
void fdb_reader_join(fdb_reader *reader, fdb_pipeline *pipeline, uint32_t count);
int fdb_pump(fdb_reader *reader, task *work, fdb_job *job);
/* The task's next extent, which no other thread then gets. */
bool fdb_claim(task *work, extent *next);

/* Room for `count` words until the job ends, or NULL. */
uint64_t *fdb_workspace(fdb_reader *reader, uint64_t count);
/* Gives a large one back, so that an idle reader holds little. */
void fdb_trim_workspace(fdb_reader *reader);

/* range.c */
int fdb_read_ranges(fdb_reader *reader, const fdb_range *ranges, uint64_t count, fdb_job *job);
int fdb_write_ranges(fdb_reader *reader, const fdb_range *ranges, uint64_t count, fdb_job *job);
/* Reads whole pages straight into the range's memory, which is from fdb_map_private, and checks them there. */
int fdb_read_in_place(fdb_reader *reader, const fdb_range *pages, fdb_job *job);
/* A `consume` that only checks every page. */
int fdb_check_extent(const task *work, const extent *read, fdb_fault *fault);
/* Integers of `width` bytes to int64. They may lie at the end of `out`. */
void fdb_widen(const uint8_t *narrow, uint64_t count, uint64_t width, uint8_t *out);

#endif
