/* Running a job's operations. */
#include "embedding/internal.h"
#include "passes/internal.h"
#include "sampling/internal.h"
#include "stream/internal.h"

#include "fdb.h"

/* Every kind of operation runs an array of its items. Reads and writes overlap theirs; the rest go one by one. */
typedef int operation(fdb_reader *reader, const void *items, uint64_t count, fdb_job *job);

static int read_all(fdb_reader *reader, const void *items, uint64_t count, fdb_job *job) {
    return fdb_read_ranges(reader, items, count, job);
}

static int write_all(fdb_reader *reader, const void *items, uint64_t count, fdb_job *job) {
    return fdb_write_ranges(reader, items, count, job);
}

static int copy_bytes(const fdb_copy *copy) {
    if (copy->nbytes) memcpy(copy->to, copy->from, copy->nbytes);
    return 0;
}

#define ONE_BY_ONE(name, type, call)                                                         \
    static int name(fdb_reader *reader, const void *items, uint64_t count, fdb_job *job) {   \
        int status = 0;                                                                      \
        (void)reader, (void)job;                                                             \
        for (type const *item = items; count-- && !status; item++) status = (call);          \
        return status;                                                                       \
    }

ONE_BY_ONE(take_all, fdb_take, fdb_run_take(reader, item, job))
ONE_BY_ONE(fill_all, fdb_take, fdb_read_into_memory(reader, item, NULL, job))
ONE_BY_ONE(pack_all, fdb_pack, fdb_pack_range(reader, item, job))
ONE_BY_ONE(lane_take_all, fdb_lane_take, fdb_take_from_lane(reader, item, job))
ONE_BY_ONE(deal_all, fdb_deal, fdb_deal_rows(item))
ONE_BY_ONE(copy_all, fdb_copy, copy_bytes(item))
ONE_BY_ONE(squeeze_all, fdb_squeeze, (fdb_squeeze_words(item), 0))
ONE_BY_ONE(restore_all, fdb_squeeze, (fdb_restore_words(item), 0))
ONE_BY_ONE(walk_all, fdb_sample *, fdb_run_walk(reader, *item, job))
ONE_BY_ONE(hop_all, fdb_hop, fdb_run_hop(reader, item, job))
ONE_BY_ONE(load_all, fdb_slice *, fdb_load_slice(reader, *item, job))
ONE_BY_ONE(add_all, fdb_slice *, fdb_add_slice(reader, *item, job))
ONE_BY_ONE(redeal_all, fdb_pool *, fdb_redeal_rows(reader, *item, job))
ONE_BY_ONE(send_home_all, fdb_pool *, fdb_send_rows_home(reader, *item, job))
ONE_BY_ONE(advance_all, fdb_advance, fdb_advance_window(reader, item, job))
ONE_BY_ONE(overlay_all, fdb_overlay, fdb_overlay_range(reader, item, job))

static operation *const OPERATIONS[] = {
    [FDB_OP_READ] = read_all,       [FDB_OP_WRITE] = write_all,     [FDB_OP_TAKE] = take_all,
    [FDB_OP_FILL] = fill_all,       [FDB_OP_PACK] = pack_all,       [FDB_OP_LANE_TAKE] = lane_take_all,
    [FDB_OP_DEAL] = deal_all,       [FDB_OP_COPY] = copy_all,       [FDB_OP_SQUEEZE] = squeeze_all,
    [FDB_OP_RESTORE] = restore_all, [FDB_OP_HOP] = hop_all,         [FDB_OP_WALK] = walk_all,
    [FDB_OP_LOAD] = load_all,       [FDB_OP_ADD] = add_all,         [FDB_OP_REDEAL] = redeal_all,
    [FDB_OP_ADVANCE] = advance_all, [FDB_OP_OVERLAY] = overlay_all, [FDB_OP_SEND_HOME] = send_home_all,
};

int fdb_run(fdb_reader *reader, fdb_job *job) {
    int status = job->status = 0;
    for (const fdb_ops *ops = job->ops; ops < job->ops + job->op_count && !status; ops++) {
        bool is_known = (size_t)ops->kind < sizeof OPERATIONS / sizeof *OPERATIONS;
        status = is_known ? OPERATIONS[ops->kind](reader, ops->items, ops->count, job) : -EINVAL;
    }
    fdb_trim_workspace(reader);
    return job->status = status;
}
