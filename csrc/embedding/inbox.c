/* A pool's inboxes: writing slots to them, and reading their records back. */
#include "embedding/internal.h"

static inline uint8_t *slot_at(const fdb_pool *pool, uint32_t slot) { return pool->slots + slot * slot_bytes_of(pool); }

typedef struct {
    task base;
    fdb_pool *pool;
    const uint64_t *bounds;
    uint64_t inbox, cursor, end;
} post_task;

/* Takes the next slots that go to one block. They are written but for the last page, unless that ends the block. The
 * context is the end of what the inbox's tail holds. */
static void take_for_block(post_task *self, extent *write) {
    fdb_pool *pool = self->pool;
    while (self->cursor == self->bounds[self->inbox + 1]) self->inbox++;
    fdb_inbox *inbox = &pool->inboxes[self->inbox];
    uint64_t block_rows = block_rows_of(pool), held = inbox->count % block_rows;
    if (!held) {
        uint32_t block = pool->free_block;
        pool->free_block = pool->next_block[block];
        if (inbox->count) pool->next_block[inbox->last_block] = block;
        else inbox->first_block = block;
        inbox->last_block = block;
    }
    uint64_t count = min_u64(block_rows - held, self->bounds[self->inbox + 1] - self->cursor);
    uint64_t start = held * record_bytes_of(pool), skew = start % PAGE, end = skew + count * record_bytes_of(pool);
    write->file = pool->scratch;
    write->offset = inbox->last_block * pool->block_bytes + start - skew;
    write->nbytes = held + count == block_rows ? page_ceil(end) : end - end % PAGE;
    write->context = pool->tails + self->inbox * PAGE + skew;
    write->first = self->cursor;
    write->last = self->cursor += count;
    inbox->count += count;
}

static bool next_post(task *base, extent *write) {
    post_task *self = (post_task *)base;
    while (!write->nbytes && self->cursor < self->end) take_for_block(self, write);
    return write->nbytes;
}

/* Copies as much of `part` as the write has room for, and returns where that ends. */
static uint64_t append(const extent *write, uint64_t at, const void *part, uint64_t nbytes) {
    uint64_t kept = min_u64(write->nbytes - at, nbytes);
    memcpy(write->buffer + at, part, kept);
    return at + kept;
}

static uint64_t fill_post(const task *base, const extent *write) {
    const fdb_pool *pool = ((const post_task *)base)->pool;
    const uint8_t *tail_end = write->context;
    uint64_t skew = (uint64_t)(tail_end - pool->tails) % PAGE, slot_bytes = slot_bytes_of(pool);
    uint64_t at = append(write, 0, tail_end - skew, skew);
    copier copies;
    fdb_copier_start(&copies, slot_bytes, 0);
    for (const uint32_t *slot = pool->order + write->first; slot < pool->order + write->last; slot++) {
        at = append(write, at, &pool->ids[*slot], sizeof(int64_t));
        if (at + slot_bytes > write->nbytes) {
            at = append(write, at, slot_at(pool, *slot), slot_bytes);
            break;
        }
        copy_row(&copies, write->buffer + at, slot_at(pool, *slot));
        at += slot_bytes;
    }
    fdb_copier_flush(&copies);
    return at;
}

/* Puts as much of the end of `part` as fits before `end` in the tail, and returns where it begins. */
static uint64_t prepend(uint8_t *tail, uint64_t end, const void *part, uint64_t nbytes) {
    uint64_t kept = min_u64(end, nbytes);
    memcpy(tail + end - kept, (const uint8_t *)part + nbytes - kept, kept);
    return end - kept;
}

/* If the new records do not reach back to the start of the last page, the tail has the rest already. */
static void renew_tail(const fdb_pool *pool, uint64_t inbox, uint64_t first, uint64_t last) {
    uint8_t *tail = pool->tails + inbox * PAGE;
    uint64_t end = pool->inboxes[inbox].count % block_rows_of(pool) * record_bytes_of(pool) % PAGE;
    while (end && last-- > first) {
        end = prepend(tail, end, slot_at(pool, pool->order[last]), slot_bytes_of(pool));
        end = prepend(tail, end, &pool->ids[pool->order[last]], sizeof(int64_t));
    }
}

int fdb_post_slots(fdb_reader *reader, fdb_pool *pool, const uint64_t *bounds, fdb_job *job) {
    uint64_t inbox_count = pool->window_count + pool->range_count, count = bounds[inbox_count];
    post_task work = {
        .base = {.next = next_post, .fill = fill_post, .longest_bytes = pool->block_bytes,
                 .about_bytes = count * record_bytes_of(pool)},
        .pool = pool,
        .bounds = bounds,
        .end = count,
    };
    int status = fdb_pump(reader, &work.base, job);
    for (uint64_t inbox = 0; inbox < inbox_count && !status; inbox++)
        renew_tail(pool, inbox, bounds[inbox], bounds[inbox + 1]);
    return status;
}

typedef struct {
    task base;
    const fdb_pool *pool;
    const fdb_overlay *overlay; /* or NULL */
    const uint8_t *tail;
    uint32_t block;
    uint64_t cursor, count;
} chain_task;

static bool next_of_chain(task *base, extent *read) {
    chain_task *self = (chain_task *)base;
    const fdb_pool *pool = self->pool;
    if (self->cursor == self->count) return false;
    uint64_t count = min_u64(block_rows_of(pool), self->count - self->cursor);
    read->file = pool->scratch;
    read->offset = self->block * pool->block_bytes;
    read->nbytes = page_ceil(count * record_bytes_of(pool));
    read->first = self->cursor;
    read->last = self->cursor += count;
    self->block = pool->next_block[self->block];
    return true;
}

/* The last page of a block that is not full was never written, and the tail takes its place. */
static int check_block(const chain_task *self, const extent *read, fdb_fault *fault) {
    uint64_t count = read->last - read->first, nbytes = count * record_bytes_of(self->pool);
    extent written = *read;
    if (count < block_rows_of(self->pool)) {
        written.nbytes = nbytes - nbytes % PAGE;
        memcpy(read->buffer + written.nbytes, self->tail, nbytes % PAGE);
    }
    return fdb_check_extent(&self->base, &written, fault);
}

static int consume_into_slots(const task *base, const extent *read, fdb_fault *fault) {
    const chain_task *self = (const chain_task *)base;
    const fdb_pool *pool = self->pool;
    int status = check_block(self, read, fault);
    if (status) return status;
    copier copies;
    fdb_copier_start(&copies, slot_bytes_of(pool), self->count);
    const uint8_t *record = read->buffer;
    for (uint64_t i = read->first; i < read->last; i++, record += record_bytes_of(pool)) {
        memcpy(&pool->ids[pool->order[i]], record, sizeof(int64_t));
        copy_row(&copies, slot_at(pool, pool->order[i]), record + sizeof(int64_t));
    }
    fdb_copier_flush(&copies);
    return 0;
}

static int consume_into_range(const task *base, const extent *read, fdb_fault *fault) {
    const chain_task *self = (const chain_task *)base;
    const fdb_pool *pool = self->pool;
    int status = check_block(self, read, fault);
    if (status) return status;
    copier weights, state;
    fdb_copier_start(&weights, pool->weight_bytes, self->count);
    fdb_copier_start(&state, pool->state_bytes, self->count);
    const uint8_t *record = read->buffer;
    for (uint64_t i = read->first; i < read->last; i++, record += record_bytes_of(pool)) {
        uint64_t id;
        memcpy(&id, record, sizeof id);
        uint64_t place = id - self->overlay->range * pool->range_rows;
        if (place >= pool->range_rows) return fdb_fail(FDB_CORRUPT, read->file, read->offset / PAGE, fault);
        copy_row(&weights, self->overlay->weights + place * pool->weight_bytes, record + sizeof id);
        if (pool->state_bytes)
            copy_row(&state, self->overlay->state + place * pool->state_bytes, record + sizeof id + pool->weight_bytes);
    }
    fdb_copier_flush(&weights);
    fdb_copier_flush(&state);
    return 0;
}

static int read_chain(fdb_reader *reader, const fdb_pool *pool, const fdb_inbox *inbox, const uint8_t *tail,
                      uint64_t count, const fdb_overlay *overlay, fdb_job *job) {
    chain_task work = {
        .base = {.next = next_of_chain, .consume = overlay ? consume_into_range : consume_into_slots,
                 .longest_bytes = pool->block_bytes, .about_bytes = count * record_bytes_of(pool)},
        .pool = pool,
        .overlay = overlay,
        .tail = tail,
        .block = inbox->first_block,
        .count = count,
    };
    return fdb_pump(reader, &work.base, job);
}

int fdb_collect_records(fdb_reader *reader, fdb_pool *pool, fdb_inbox *inbox, const uint8_t *tail, uint64_t count,
                        fdb_job *job) {
    int status = read_chain(reader, pool, inbox, tail, count, NULL, job);
    if (status) return status;
    for (uint64_t freed = 0; freed < count; freed += block_rows_of(pool)) {
        uint32_t block = inbox->first_block;
        inbox->first_block = pool->next_block[block];
        pool->next_block[block] = pool->free_block;
        pool->free_block = block;
    }
    inbox->count -= count;
    return 0;
}

int fdb_overlay_range(fdb_reader *reader, const fdb_overlay *overlay, fdb_job *job) {
    const fdb_pool *pool = overlay->pool;
    uint64_t inbox = pool->window_count + overlay->range;
    return read_chain(reader, pool, &pool->inboxes[inbox], pool->tails + inbox * PAGE, pool->inboxes[inbox].count, overlay, job);
}
