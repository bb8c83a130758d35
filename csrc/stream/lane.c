/* A lane's ids: which are hot, dealing the cold ones into ranges, and finding where a batch's rows lie once packed. */
#include "stream/internal.h"

enum { AHEAD_ROWS = 16, LOCATE_ROWS = 512 };

/* A row's range, by a multiplication with `inverse`, which is UINT64_MAX / range_rows. */
static inline uint64_t range_of(uint64_t row, uint64_t range_rows, uint64_t inverse) {
    uint64_t range = scale_below(row, inverse);
    return range + (row - range * range_rows >= range_rows);
}

/* Without an instruction for it, the compiler's own is a call. */
static inline uint64_t count_bits(uint64_t bits) {
    bits -= bits >> 1 & 0x5555555555555555;
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
    return ((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56;
}

/* The slot of a hot row, or -1. */
static inline int64_t hot_slot(const fdb_lane *lane, uint64_t row) {
    uint64_t below = ((uint64_t)1 << row % 64) - 1, slot = UINT64_MAX;
    for (uint64_t tier = 0; tier < lane->tier_count; tier++) { /* at most one holds it */
        const fdb_hot_word *word = &lane->hot[row / 64 * lane->tier_count + tier];
        slot &= (word->first_slot + count_bits(word->bits & below)) | ((word->bits >> row % 64 & 1) - 1);
    }
    return (int64_t)slot;
}

static inline void prefetch_hot(const fdb_lane *lane, const int64_t *ids, uint64_t at, uint64_t count) {
    if (lane->tier_count && at + AHEAD_ROWS < count)
        __builtin_prefetch(&lane->hot[(uint64_t)ids[at + AHEAD_ROWS] / 64 * lane->tier_count]);
}

uint64_t fdb_lane_cold(const fdb_lane *lane, const int64_t *ids, uint64_t count, int64_t *cold, uint64_t *first_tier) {
    uint64_t found = 0, in_first = 0;
    for (uint64_t i = 0; i < count; i++) { /* no branch on hot or cold, which is a coin toss */
        prefetch_hot(lane, ids, i, count);
        uint64_t row = (uint64_t)ids[i], hot = 0;
        for (uint64_t tier = 0; tier < lane->tier_count; tier++) {
            hot |= lane->hot[row / 64 * lane->tier_count + tier].bits >> row % 64 & 1;
            in_first += tier ? 0 : hot;
        }
        cold[found] = ids[i];
        found += !hot;
    }
    *first_tier = in_first;
    return found;
}

static inline void deal_as(const fdb_lane *lane, const int64_t *cold, uint64_t count, int64_t *cursors, uint8_t *offsets,
                           size_t width) {
    uint64_t range_rows = lane->range_rows, inverse = UINT64_MAX / range_rows;
    for (uint64_t i = 0; i < count; i++) {
        uint64_t range = range_of((uint64_t)cold[i], range_rows, inverse), offset = (uint64_t)cold[i] - range * range_rows;
        memcpy(offsets + (uint64_t)cursors[range]++ * width, &offset, width);
    }
}

static void deal_cold(const fdb_lane *lane, const int64_t *cold, uint64_t count, int64_t *bounds, uint8_t *offsets) {
    int64_t *cursors = bounds + 1, total = 0; /* each ends as the next range's start */
    memset(bounds, 0, (lane->range_count + 1) * sizeof *bounds);
    uint64_t range_rows = lane->range_rows, inverse = UINT64_MAX / range_rows;
    for (uint64_t i = 0; i < count; i++) cursors[range_of((uint64_t)cold[i], range_rows, inverse)]++;
    for (uint64_t range = 0; range < lane->range_count; range++) {
        total += cursors[range];
        cursors[range] = total - cursors[range];
    }
    switch (lane->width) {
    case 2: deal_as(lane, cold, count, cursors, offsets, 2); break;
    case 3: deal_as(lane, cold, count, cursors, offsets, 3); break;
    default: deal_as(lane, cold, count, cursors, offsets, lane->width);
    }
}

static void count_requests(uint8_t *requests, const int64_t *ids, uint64_t count) {
    for (uint64_t i = 0; requests && i < count; i++) {
        if (i + 2 * AHEAD_ROWS < count) __builtin_prefetch(&requests[ids[i + 2 * AHEAD_ROWS]], 1);
        uint8_t before = LOAD(requests[ids[i]]);
        STORE(requests[ids[i]], (uint8_t)(before + (before < UINT8_MAX)));
    }
}

void fdb_clear_requests(uint8_t *requests, uint64_t rows) {
    for (uint64_t i = 0; i < rows; i++) STORE(requests[i], 0);
}

int fdb_deal_rows(const fdb_deal *deal) {
    count_requests(deal->lane->requests, deal->ids, deal->count);
    int64_t *cold = malloc(8 * deal->count + 8);
    if (!cold) return -ENOMEM;
    uint64_t *first_tier = (uint64_t *)deal->bounds + deal->lane->range_count + 1;
    uint64_t cold_count = fdb_lane_cold(deal->lane, deal->ids, deal->count, cold, first_tier);
    deal_cold(deal->lane, cold, cold_count, deal->bounds, deal->offsets);
    free(cold);
    return 0;
}

static void locate(const fdb_lane *lane, const int64_t *ids, uint64_t id_count, fdb_cursor *cursors, int64_t *slots) {
    uint64_t inverse = cursors ? UINT64_MAX / lane->range_rows : 0;
    if (!cursors) count_requests(lane->requests, ids, id_count);
    for (uint64_t first = 0; first < id_count; first += LOCATE_ROWS) {
        uint64_t cold[LOCATE_ROWS], count = 0; /* listed first, since hot or cold is a coin toss */
        for (uint64_t i = first; i < min_u64(first + LOCATE_ROWS, id_count); i++) {
            prefetch_hot(lane, ids, i, id_count);
            cold[count] = i;
            slots[i] = hot_slot(lane, (uint64_t)ids[i]);
            count += slots[i] < 0;
        }
        for (uint64_t i = 0; i < count; i++) {
            uint64_t row = (uint64_t)ids[cold[i]], slot = lane->table_slot + row;
            if (cursors) {
                fdb_cursor *cursor = &cursors[range_of(row, lane->range_rows, inverse)];
                if (cursor->row == lane->block_rows) *cursor = (fdb_cursor){lane->next_block[cursor->block], 0};
                uint64_t place = cursor->block * lane->block_rows + cursor->row++;
                slot = lane->pool ? ~place : lane->block_slot + place;
            }
            slots[cold[i]] = (int64_t)slot;
        }
    }
}

int fdb_take_from_lane(fdb_reader *reader, const fdb_lane_take *wanted, fdb_job *job) {
    fdb_take take = wanted->take;
    take.rows = wanted->slots ? wanted->slots : malloc(8 * take.count + 8);
    if (!take.rows) return -ENOMEM;
    locate(wanted->lane, wanted->take.rows, take.count, wanted->cursors, take.rows);
    int status = fdb_run_take(reader, &take, job);
    if (!wanted->slots) free(take.rows);
    return status;
}

int fdb_count_rows(const uint8_t *ids, uint64_t count, uint64_t width, uint64_t stride, uint16_t *counts,
                   uint64_t row_count) {
    for (uint64_t i = 0; i < count; i++, ids += stride) {
        uint64_t row = width == 4 ? *(const uint32_t *)ids : *(const uint64_t *)ids;
        if (i + 4 * AHEAD_ROWS < count) __builtin_prefetch(counts + *(const uint32_t *)(ids + 4 * AHEAD_ROWS * stride), 1);
        if (row >= row_count) return FDB_BAD_ID;
        counts[row] = (uint16_t)(counts[row] + (counts[row] < UINT16_MAX));
    }
    return 0;
}

void fdb_mark_rows(const int64_t *ids, uint64_t count, fdb_hot_word *hot, uint64_t tier, uint64_t tier_count,
                   uint64_t *room) {
    for (uint64_t i = 0; i < count && *room; i++) {
        fdb_hot_word *words = &hot[(uint64_t)ids[i] / 64 * tier_count];
        uint64_t bit = (uint64_t)1 << ids[i] % 64;
        for (uint64_t earlier = 0; earlier <= tier; earlier++) bit &= ~words[earlier].bits;
        words[tier].bits |= bit;
        *room -= bit != 0;
    }
}

void fdb_number_rows(fdb_hot_word *hot, uint64_t word_count, uint64_t tier_count) {
    uint64_t slot = 0;
    for (uint64_t tier = 0; tier < tier_count; tier++) {
        for (uint64_t word = 0; word < word_count; word++) {
            hot[word * tier_count + tier].first_slot = slot;
            slot += count_bits(hot[word * tier_count + tier].bits);
        }
    }
}
