/* One step of a sweep: copying a range's rows, for all the batches that wait, into a lane's blocks. */
#include "stream/internal.h"

/* Rows of the lane's buffer on their way into a chain of blocks. */
typedef struct {
    task base;
    const fdb_lane *lane;
    const uint8_t *from;
    const int64_t *rows; /* ~k for row k of `from`, as fdb_read_into_memory leaves them */
    uint64_t count, done, block;
} block_task;

static bool next_block(task *base, extent *write) {
    block_task *self = (block_task *)base;
    const fdb_lane *lane = self->lane;
    if (self->done == self->count) return false;
    write->file = lane->scratch;
    write->offset = self->block * lane->block_bytes;
    write->first = self->done;
    write->last = self->done = min_u64(self->count, self->done + lane->block_rows);
    write->nbytes = page_ceil((write->last - write->first) * lane->table->row_bytes);
    self->block = lane->next_block[self->block];
    return true;
}

static uint64_t fill_block(const task *base, const extent *write) {
    const block_task *self = (const block_task *)base;
    uint64_t row_bytes = self->lane->table->row_bytes;
    copier copies; /* what will be hashed next should stay in the cache */
    fdb_copier_start(&copies, row_bytes, self->lane->pool ? self->count : 0);
    uint8_t *to = write->buffer;
    for (uint64_t i = write->first; i < write->last; i++, to += row_bytes)
        copy_row(&copies, to, self->from + (uint64_t)~self->rows[i] * row_bytes);
    fdb_copier_flush(&copies);
    return (uint64_t)(to - write->buffer);
}

static int fill_pool(fdb_reader *reader, void *argument, fdb_job *job) {
    block_task *self = argument;
    (void)reader, (void)job;
    for (extent block; fdb_claim(&self->base, &block);) {
        block.buffer = self->lane->pool + block.offset;
        fill_block(&self->base, &block);
    }
    return 0;
}

/* Where most of a range's pages are wanted, it is read as it lies. `*rows` is then its first row, or else NULL. */
static int read_if_dense(fdb_reader *reader, const fdb_pack *pack, const uint8_t **rows, fdb_job *job) {
    const fdb_lane *lane = pack->lane;
    const fdb_source *table = lane->table;
    uint64_t first_row = pack->range * lane->range_rows, wanted = 0;
    uint64_t count = min_u64(lane->range_rows, table->row_count - first_row), nbytes = count * table->row_bytes;
    for (uint64_t piece = 0; piece < pack->piece_count; piece++) wanted += pack->counts[piece];
    *rows = NULL;
    if (wanted < 2 * min_u64(count, nbytes / PAGE) || count > lane->buffer_rows) return 0;
    return fdb_read_as_they_lie(reader, table, first_row, count, lane->buffer, rows, job);
}

/* Packs the first `count` rows that the lane's workspace lists, from `*block` on. `whole` is their range, or NULL. */
static int pack_group(fdb_reader *reader, const fdb_lane *lane, const uint8_t *whole, uint64_t count, uint64_t *block,
                      fdb_job *job) {
    fdb_take take = {.source = lane->table, .rows = lane->workspace, .count = count, .in_memory = lane->buffer,
                     .in_memory_rows = lane->buffer_rows};
    int status = whole ? 0 : fdb_read_into_memory(reader, &take, (uint64_t *)lane->workspace + lane->group_rows, job);
    if (status) return status;
    uint64_t nbytes = count * lane->table->row_bytes;
    block_task work = {
        .base = {.next = next_block, .fill = fill_block, .longest_bytes = lane->block_bytes, .about_bytes = nbytes,
                 .lock = PTHREAD_MUTEX_INITIALIZER},
        .lane = lane,
        .from = whole ? whole : lane->buffer,
        .rows = lane->workspace,
        .count = count,
        .block = *block,
    };
    if (lane->pool) status = fdb_share_work(reader, nbytes / HELPER_BYTES, fill_pool, &work, job);
    else status = fdb_pump(reader, &work.base, job);
    *block = work.block;
    return status;
}

int fdb_pack_range(fdb_reader *reader, const fdb_pack *pack, fdb_job *job) {
    const fdb_lane *lane = pack->lane;
    uint64_t width = lane->width, mask = UINT64_MAX >> (64 - 8 * width), first_row = pack->range * lane->range_rows;
    uint64_t block = pack->block_count ? pack->blocks[0] : 0, count = 0;
    const uint8_t *whole;
    int status = read_if_dense(reader, pack, &whole, job);
    if (status) return status;
    for (uint64_t i = 1; i < pack->block_count; i++) lane->next_block[pack->blocks[i - 1]] = pack->blocks[i];
    for (uint64_t piece = 0; piece < pack->piece_count; piece++) {
        const uint8_t *offsets = pack->pieces[piece];
        for (uint64_t i = 0; i < pack->counts[piece]; i++, offsets += width) {
            uint64_t offset;
            memcpy(&offset, offsets, 8);
            lane->workspace[count] = (int64_t)(whole ? ~(offset & mask) : first_row + (offset & mask));
            if (++count < lane->group_rows) continue;
            status = pack_group(reader, lane, whole, count, &block, job);
            if (status) return status;
            count = 0;
        }
    }
    return count ? pack_group(reader, lane, whole, count, &block, job) : 0;
}
