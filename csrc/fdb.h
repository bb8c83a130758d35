/* featuredb's native core: checked reads and writes, row copies, packing, graph sampling, planning and training.
 *
 * Each folder is one part, and includes only those that are listed before it below. Its api.h is what Python may call.
 * cffi reads those and this header, so they hold plain declarations only. Its internal.h is for the other C files.
 *
 * Errors.    A function that can fail returns 0, -errno or an FDB_* code, and never prints or aborts.
 * Ownership. The caller owns every pointer that it passes, and keeps it valid until the call or job ends.
 * Threads.   A reader serves one thread at a time. Files, sources, caches and graphs may be shared.
 * Fork.      Readers and pipelines belong to the process that made them. A child may only destroy them.
 * Signals.   Calls that touch mapped files install a SIGBUS handler, so that a file cut short or a failing
 *            disk gives FDB_UNMAPPED. Faults from anywhere else go on to the handler that was there before.
 */
#ifndef FDB_H
#define FDB_H

#include "base/api.h"
#include "io/api.h"
#include "rows/api.h"
#include "stream/api.h"
#include "sampling/api.h"
#include "passes/api.h"
#include "embedding/api.h"
#include "plan/api.h"

typedef struct {
    const uint8_t *from;
    uint8_t *to;
    uint64_t nbytes;
} fdb_copy;

/* The kinds of operation, each with the type of its items. job.c runs them. */
enum {
    FDB_OP_READ,      /* fdb_range, checked */
    FDB_OP_WRITE,     /* fdb_range, hashed first */
    FDB_OP_TAKE,      /* fdb_take */
    FDB_OP_FILL,      /* fdb_take: reads distinct cold rows into `in_memory`, as many as fit, and points `rows` at them */
    FDB_OP_PACK,      /* fdb_pack */
    FDB_OP_LANE_TAKE, /* fdb_lane_take */
    FDB_OP_DEAL,      /* fdb_deal */
    FDB_OP_COPY,      /* fdb_copy */
    FDB_OP_SQUEEZE,   /* fdb_squeeze */
    FDB_OP_RESTORE,   /* fdb_squeeze, the other way */
    FDB_OP_HOP,       /* fdb_hop */
    FDB_OP_WALK,      /* a pointer to an fdb_sample */
    FDB_OP_LOAD,      /* a pointer to an fdb_slice: reads the rows of it that the strips want */
    FDB_OP_ADD,       /* the same: adds those rows to the strips */
    FDB_OP_REDEAL,    /* a pointer to an fdb_pool: sends each row toward the window in `first_due` */
    FDB_OP_SEND_HOME, /* the same: puts the rows in its slots and its windows' inboxes in those of their ranges */
    FDB_OP_ADVANCE,   /* fdb_advance */
    FDB_OP_OVERLAY    /* fdb_overlay */
};

#endif
