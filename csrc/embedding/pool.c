/* Forward packing: which rows of a table in training are in memory, and where the others wait. */
#include "embedding/internal.h"

enum { NO_WINDOW = FDB_VACANT, DUE_VALUES = 256, NOT_BUSY = DUE_VALUES, AHEAD_ROWS = 16 };
enum { INTAKE_SHARE = 4 }; /* dealing passes rows through one in so many slots, and the rest keep those due soonest */

uint64_t fdb_mark_distinct(const int64_t *ids, uint64_t count, uint64_t *bits) {
    uint64_t fresh = 0;
    for (uint64_t i = 0; i < count; i++) {
        uint64_t id = (uint64_t)ids[i];
        fresh += ~bits[id / 64] >> id % 64 & 1;
        bits[id / 64] |= (uint64_t)1 << id % 64;
    }
    return fresh;
}

void fdb_find_next_uses(const int64_t *ids, uint64_t count, uint8_t window, uint8_t *due, uint8_t *next) {
    for (uint64_t i = 0; i < count; i++) next[i] = due[ids[i]];
    for (uint64_t i = 0; i < count; i++) due[ids[i]] = window;
}

static inline bool has_moved(const fdb_pool *pool, uint64_t row) { return pool->moved[row / 64] >> row % 64 & 1; }

static inline uint64_t inbox_of(const fdb_pool *pool, uint32_t slot) {
    if (pool->due[slot] != FDB_NEVER) return pool->due[slot];
    return pool->window_count + (uint64_t)pool->ids[slot] / pool->range_rows;
}

/* Sends the rows in these slots to their inboxes. */
static int evict(fdb_reader *reader, fdb_pool *pool, const uint32_t *leaving, uint64_t count, fdb_job *job) {
    uint64_t inbox_count = pool->window_count + pool->range_count;
    uint64_t *bounds = calloc(inbox_count + 2, sizeof *bounds);
    if (!bounds) return -ENOMEM;
    for (uint64_t i = 0; i < count; i++) bounds[inbox_of(pool, leaving[i]) + 2]++;
    for (uint64_t inbox = 2; inbox <= inbox_count; inbox++) bounds[inbox] += bounds[inbox - 1];
    for (uint64_t i = 0; i < count; i++) pool->order[bounds[inbox_of(pool, leaving[i]) + 1]++] = leaving[i];
    int status = fdb_post_slots(reader, pool, bounds, job);
    free(bounds);
    for (uint64_t i = 0; i < count; i++) pool->due[leaving[i]] = FDB_VACANT;
    return status;
}

/* A slot that the window `busy` uses counts as due at once. */
static inline uint8_t urgency(const fdb_pool *pool, uint64_t slot, unsigned busy) {
    return pool->used[slot] == busy ? 0 : pool->due[slot];
}

/* Lists `wanted` vacant slots in `order`. It vacates those that are due last, which is the best choice that there is,
 * but none that is due before `earliest`. */
static int make_room(fdb_reader *reader, fdb_pool *pool, uint64_t wanted, unsigned earliest, unsigned busy, fdb_job *job) {
    uint64_t counts[DUE_VALUES] = {0}, slot_count = pool->slot_count;
    for (uint64_t slot = 0; slot < slot_count; slot++) counts[urgency(pool, slot, busy)]++;
    if (counts[FDB_VACANT] < wanted) {
        uint64_t lacking = wanted - counts[FDB_VACANT], at_limit = lacking, count = 0;
        unsigned limit = FDB_NEVER;
        for (; counts[limit] < at_limit; at_limit -= counts[limit--])
            if (limit == earliest) return -ENOBUFS;
        uint32_t *leaving = (uint32_t *)fdb_workspace(reader, lacking / 2 + 1);
        if (!leaving) return -ENOMEM;
        for (uint32_t slot = 0; count < lacking; slot++) { /* no branch on leaving, which is a coin toss */
            unsigned due = urgency(pool, slot, busy);
            bool is_at_limit = (due == limit) & (at_limit > 0);
            at_limit -= is_at_limit;
            leaving[count] = slot;
            count += is_at_limit | ((due > limit) & (due != FDB_VACANT));
        }
        int status = evict(reader, pool, leaving, count, job);
        if (status) return status;
    }
    uint32_t *order = pool->order;
    const uint8_t *due = pool->due;
    for (uint32_t slot = 0, count = 0; count < wanted; slot++) {
        order[count] = slot;
        count += due[slot] == FDB_VACANT;
    }
    return 0;
}

static uint64_t intake_rows(const fdb_pool *pool) {
    uint64_t block_rows = block_rows_of(pool);
    return max_u64(pool->slot_count / INTAKE_SHARE / block_rows, 1) * block_rows;
}

/* Makes a slot due when its row is first wanted, or with `goes_home` never. */
static inline void reschedule(fdb_pool *pool, uint64_t slot, bool goes_home) {
    pool->due[slot] = goes_home ? FDB_NEVER : pool->first_due[pool->ids[slot]];
}

/* Passes the rows in the slots, and those of the first `count` inboxes, on by their new schedule. A range none of whose
 * rows is wanted is left as it is. */
static int reschedule_moved(fdb_reader *reader, fdb_pool *pool, uint64_t count, bool goes_home, fdb_job *job) {
    fdb_inbox *taken = calloc(count, sizeof *taken + PAGE); /* and their tails, since the inboxes fill again meanwhile */
    if (!taken) return -ENOMEM;
    uint8_t *tails = (uint8_t *)(taken + count);
    for (uint64_t inbox = 0; inbox < count; inbox++) {
        bool is_wanted = inbox < pool->window_count;
        if (!is_wanted && pool->inboxes[inbox].count) {
            uint64_t first = (inbox - pool->window_count) * pool->range_rows;
            uint64_t end = min_u64(first + pool->range_rows, pool->row_count);
            for (uint64_t row = first; row < end && !is_wanted; row++)
                is_wanted = pool->first_due[row] != FDB_NEVER && has_moved(pool, row);
        }
        if (!is_wanted || !pool->inboxes[inbox].count) continue;
        memcpy(tails + inbox * PAGE, pool->tails + inbox * PAGE, PAGE);
        taken[inbox] = pool->inboxes[inbox];
        pool->inboxes[inbox].count = 0;
    }
    memset(pool->used, NO_WINDOW, pool->slot_count);
    for (uint64_t slot = 0; slot < pool->slot_count; slot++)
        if (pool->due[slot] != FDB_VACANT) reschedule(pool, slot, goes_home);
    int status = 0;
    for (fdb_inbox *inbox = taken; inbox < taken + count; inbox++, tails += PAGE) {
        while (inbox->count && !status) {
            uint64_t rows = min_u64(inbox->count, intake_rows(pool));
            status = make_room(reader, pool, rows, 0, NOT_BUSY, job);
            if (!status) status = fdb_collect_records(reader, pool, inbox, tails, rows, job);
            for (uint64_t i = 0; i < rows && !status; i++) reschedule(pool, pool->order[i], goes_home);
        }
    }
    free(taken);
    return status;
}

/* Reads ascending rows from the table into the slots that `order` lists. */
static int load(fdb_reader *reader, fdb_pool *pool, int64_t *rows, uint64_t count, fdb_job *job) {
    uint64_t slot_bytes = slot_bytes_of(pool);
    uint64_t with_state = pool->state ? lower_bound((const uint64_t *)rows, count, pool->state->row_count) : 0;
    fdb_take weights = {.source = pool->weights, .rows = rows, .count = count, .out = pool->slots};
    fdb_take state = {.source = pool->state, .rows = rows, .count = with_state, .out = pool->slots + pool->weight_bytes};
    int status = fdb_take_to_places(reader, &weights, pool->order, slot_bytes, job);
    if (!status && with_state) status = fdb_take_to_places(reader, &state, pool->order, slot_bytes, job);
    for (uint64_t i = 0; i < count; i++) {
        uint32_t slot = pool->order[i];
        if (i >= with_state) memset(state.out + slot * slot_bytes, 0, pool->state_bytes);
        pool->ids[slot] = rows[i];
        pool->moved[rows[i] / 64] |= (uint64_t)1 << rows[i] % 64;
        reschedule(pool, slot, false);
    }
    return status;
}

/* Once most rows have left the table, the rest go too: writing them and reading them back costs less than the pass
 * over the table that would otherwise fetch them later. */
static int take_from_table(fdb_reader *reader, fdb_pool *pool, fdb_job *job) {
    uint64_t leaving = 0, most = intake_rows(pool);
    for (uint64_t row = 0; row < pool->row_count; row++)
        leaving += (pool->first_due[row] != FDB_NEVER) | has_moved(pool, row);
    bool takes_all = leaving > pool->row_count / 2;
    int64_t *rows = malloc(most * sizeof *rows);
    int status = rows ? 0 : -ENOMEM;
    for (uint64_t row = 0; row < pool->row_count && !status;) {
        uint64_t count = 0;
        for (; row < pool->row_count && count < most; row++) {
            rows[count] = (int64_t)row;
            count += (takes_all | (pool->first_due[row] != FDB_NEVER)) & !has_moved(pool, row);
        }
        if (count) status = make_room(reader, pool, count, 0, NOT_BUSY, job);
        if (count && !status) status = load(reader, pool, rows, count, job);
    }
    free(rows);
    return status;
}

int fdb_redeal_rows(fdb_reader *reader, fdb_pool *pool, fdb_job *job) {
    int status = reschedule_moved(reader, pool, pool->window_count + pool->range_count, false, job);
    return status ? status : take_from_table(reader, pool, job);
}

int fdb_send_rows_home(fdb_reader *reader, fdb_pool *pool, fdb_job *job) {
    int status = reschedule_moved(reader, pool, pool->window_count, true, job);
    return status ? status : make_room(reader, pool, pool->slot_count, 0, NOT_BUSY, job);
}

static inline uint64_t bucket_of(int64_t id, unsigned bits) { return (uint64_t)id * GOLDEN_GAMMA >> (64 - bits); }

/* Finds each id among the slots that are due now, and makes those due at their next use. */
static int locate(fdb_reader *reader, const fdb_advance *advance) {
    fdb_pool *pool = advance->pool;
    const uint8_t *due = pool->due;
    const int64_t *ids = pool->ids;
    uint32_t *order = pool->order;
    uint64_t count = 0, slot_count = pool->slot_count, window = advance->window;
    for (uint32_t slot = 0; slot < slot_count; slot++) {
        order[count] = slot;
        count += due[slot] == window;
    }
    unsigned bits = bit_length(2 * count) + 1;
    uint64_t mask = ((uint64_t)1 << bits) - 1;
    uint32_t *buckets = (uint32_t *)fdb_workspace(reader, mask / 2 + 1);
    if (!buckets) return -ENOMEM;
    memset(buckets, 0xFF, (mask + 1) * sizeof *buckets);
    for (uint64_t i = 0; i < count; i++) {
        if (i + AHEAD_ROWS < count) __builtin_prefetch(&buckets[bucket_of(ids[order[i + AHEAD_ROWS]], bits)], 1);
        uint64_t at = bucket_of(ids[order[i]], bits);
        while (buckets[at] != UINT32_MAX) at = (at + 1) & mask;
        buckets[at] = order[i];
    }
    for (uint64_t i = 0; i < advance->count; i++) {
        if (i + 2 * AHEAD_ROWS < advance->count) {
            __builtin_prefetch(&buckets[bucket_of(advance->ids[i + 2 * AHEAD_ROWS], bits)]);
            uint32_t likely = buckets[bucket_of(advance->ids[i + AHEAD_ROWS], bits)];
            if (likely != UINT32_MAX) __builtin_prefetch(&ids[likely]);
        }
        uint64_t at = bucket_of(advance->ids[i], bits);
        while (buckets[at] != UINT32_MAX && ids[buckets[at]] != advance->ids[i]) at = (at + 1) & mask;
        if (buckets[at] == UINT32_MAX) return -ENOENT;
        advance->slots[i] = buckets[at];
        pool->due[buckets[at]] = advance->next[i];
        pool->used[buckets[at]] = (uint8_t)window;
    }
    return 0;
}

int fdb_advance_window(fdb_reader *reader, const fdb_advance *advance, fdb_job *job) {
    fdb_pool *pool = advance->pool;
    unsigned window = (unsigned)advance->window;
    fdb_inbox *inbox = &pool->inboxes[window];
    uint64_t count = inbox->count;
    int status = make_room(reader, pool, count, window + 1, window ? window - 1 : NOT_BUSY, job);
    if (!status) status = fdb_collect_records(reader, pool, inbox, pool->tails + window * PAGE, count, job);
    if (status) return status;
    for (uint64_t i = 0; i < count; i++) pool->due[pool->order[i]] = (uint8_t)window;
    job->counters.rows += advance->count;
    job->counters.cache_hits += advance->count - count;
    return locate(reader, advance);
}
