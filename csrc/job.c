/* Running a job's operations. */
#include "internal.h"

int fdb_run_take(fdb_reader *reader, const fdb_take *take, fdb_job *job) {
    uint64_t *unfinished = NULL;
    if (take->codec && take->codec->kind == FDB_SPARSE && !(unfinished = calloc(take->count + 1, 16))) return -ENOMEM;
    int status = take->source->in_place ? fdb_take_mapped(reader, take, unfinished, job)
                                        : fdb_take_rows(reader, take, unfinished, job);
    if (unfinished && !status) status = fdb_finish_long_rows(reader, take, unfinished, job);
    free(unfinished);
    return status;
}

static int run_one(fdb_reader *reader, int kind, const void *items, uint64_t at, fdb_job *job) {
    switch (kind) {
    case FDB_OP_TAKE: return fdb_run_take(reader, (const fdb_take *)items + at, job);
    case FDB_OP_FILL: return fdb_fill_window(reader, (const fdb_take *)items + at, NULL, job);
    case FDB_OP_PACK: return fdb_pack_range(reader, (const fdb_pack *)items + at, job);
    case FDB_OP_HOP: return fdb_run_hop(reader, (const fdb_hop *)items + at, job);
    case FDB_OP_LOAD: return fdb_load_slice(reader, ((fdb_slice *const *)items)[at], job);
    case FDB_OP_ADD: return fdb_add_slice(reader, ((fdb_slice *const *)items)[at]);
    case FDB_OP_WIDEN: fdb_widen_integers((const fdb_widen *)items + at); return 0;
    case FDB_OP_LOCATE: fdb_locate_rows((const fdb_locate *)items + at); return 0;
    default: return -EINVAL;
    }
}

int fdb_run(fdb_reader *reader, fdb_job *job) {
    int status = 0;
    for (const fdb_ops *ops = job->ops; ops < job->ops + job->op_count && !status; ops++) {
        if (ops->kind == FDB_OP_READ) status = fdb_read_ranges(reader, ops->items, ops->count, job);
        else if (ops->kind == FDB_OP_WRITE) status = fdb_write_ranges(reader, ops->items, ops->count, job);
        else
            for (uint64_t at = 0; at < ops->count && !status; at++)
                status = run_one(reader, ops->kind, ops->items, at, job);
    }
    fdb_trim_workspace(reader);
    return job->status = status;
}
