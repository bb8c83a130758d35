/* Readers, which move checked bytes; jobs; and pipelines, whose threads run those. */
#ifndef FDB_IO_API_H
#define FDB_IO_API_H

#include "base/api.h"

enum { FDB_IO_URING = 0, FDB_IO_PREAD = 1, FDB_IO_MMAP = 2 };

/* Memory that goes back to the system when it is freed, and that a child does not inherit: copy-on-write would divert
 * a direct read in flight. fdb_unmap frees it, but must not in a child. NULL if there is none. */
void *fdb_map_private(uint64_t nbytes);

typedef struct fdb_reader fdb_reader;
int fdb_reader_create(int io, fdb_reader **reader);
void fdb_reader_destroy(fdb_reader *reader);

/* Bytes of a file, and their place in memory. A write starts on a page, and pads its last one with zeros.
 * With a `width`, what is read is little-endian integers that wide, and `memory` gets them as int64. */
typedef struct {
    fdb_file *file;
    uint64_t offset;
    uint64_t nbytes;
    uint64_t width;
    uint8_t *memory;
} fdb_range;

/* Keeps the low `width` bytes of each value. `out` needs 8 bytes to spare. */
void fdb_narrow(const int64_t *values, uint64_t count, uint64_t width, uint8_t *out);

/* An array of operations of one kind. fdb.h lists the kinds. */
typedef struct {
    int kind;
    const void *items;
    uint64_t count;
} fdb_ops;

typedef struct {
    uint64_t rows;
    uint64_t cache_hits;
    uint64_t bytes_read;
    uint64_t bytes_written;
    uint64_t requests;
} fdb_counters;

/* Operations that run in order, so that each may use what the earlier ones made. */
typedef struct fdb_job {
    const fdb_ops *ops;
    uint64_t op_count;
    uint64_t after; /* in a pipeline, it starts once all the jobs up to this number have ended */
    int status;
    fdb_fault fault;
    fdb_counters counters;
    uint64_t number; /* from 1; this and the rest are the pipeline's */
    int state;
    struct fdb_job *next;
} fdb_job;

/* Returns job->status. No read is in flight when it returns, whatever went wrong. */
int fdb_run(fdb_reader *reader, fdb_job *job);

/* Reads `count` blocks at scattered offsets below `nbytes`, unchecked, to probe or time a device. */
int fdb_read_scattered(fdb_reader *reader, int fd, uint64_t nbytes, uint64_t block_bytes, uint64_t count);

/* A limit on how many threads compute at once, which pipelines may share. One that waits for the disk does not count. */
typedef struct fdb_cores fdb_cores;
fdb_cores *fdb_cores_create(uint32_t count);
void fdb_cores_destroy(fdb_cores *cores);

/* A pipeline's readers divide the former between them, but each has at least the latter. */
enum { FDB_PIPELINE_STAGING_BYTES = 24 << 20, FDB_LEAST_STAGING_BYTES = 2 << 20 };

/* Runs jobs on a thread for each reader, or on as many as can start. Idle threads take a share of the running jobs'
 * reads, writes, copies and sums. A job that is `after` a failed one ends with -ECANCELED, and does not run.
 * `cores` may be NULL. */
typedef struct fdb_pipeline fdb_pipeline;
int fdb_pipeline_create(fdb_reader **readers, uint32_t count, fdb_cores *cores, fdb_pipeline **pipeline);
void fdb_pipeline_push(fdb_pipeline *pipeline, fdb_job *job);
/* 0 once the job has ended; -ETIMEDOUT before that; -ECANCELED if the pipeline was stopped first. */
int fdb_pipeline_wait(fdb_pipeline *pipeline, const fdb_job *job, uint32_t timeout_ms);
/* Cancels what is left, and waits for what is in flight. The jobs and readers are then the caller's again. */
void fdb_pipeline_stop(fdb_pipeline *pipeline);
void fdb_pipeline_destroy(fdb_pipeline **created); /* whether or not fdb_pipeline_create has filled it */

#endif
