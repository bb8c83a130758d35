/* The bookkeeping of rolling packing: whether a batch fits in one table's blocks, and which blocks its rows get. */
#include "stream/internal.h"

/* The rows that a batch holds `later` steps after it joins at range `first`. It stays for one step after its turn,
 * while it is read. */
static inline int64_t rows_held(const int64_t *bounds, uint64_t ranges, uint64_t first, uint64_t later) {
    uint64_t end = first + min_u64(later + 1, ranges);
    return end <= ranges ? bounds[end] - bounds[first] : bounds[ranges] - bounds[first] + bounds[end - ranges];
}

int fdb_room_fits(const fdb_room *room, const int64_t *bounds, uint64_t step) {
    uint64_t ranges = room->lane->range_count;
    bool fits = bounds[ranges] <= UINT32_MAX;
    for (uint64_t later = 0; later <= ranges; later++)
        fits &= room->held_rows[later] + rows_held(bounds, ranges, step % ranges, later) <= room->capacity_rows;
    return fits;
}

void fdb_room_admit(fdb_room *room, uint64_t number, const int64_t *bounds, const uint8_t *offsets, uint64_t step) {
    uint64_t ranges = room->lane->range_count, place = number % room->place_count;
    for (uint64_t at = 0; at <= ranges; at++) {
        room->held_rows[at] += rows_held(bounds, ranges, step % ranges, at);
        room->bounds[place * (ranges + 1) + at] = (uint32_t)bounds[at];
    }
    room->offsets[place] = offsets;
}

static inline const uint32_t *bounds_of(const fdb_room *room, uint64_t number, uint64_t range) {
    return room->bounds + number % room->place_count * (room->lane->range_count + 1) + range;
}

static fdb_pack *new_pack(const fdb_lane *lane, uint64_t range, uint64_t piece_count, uint64_t block_count) {
    fdb_pack *pack = malloc(sizeof *pack + piece_count * (sizeof *pack->pieces + sizeof *pack->counts) +
                            block_count * sizeof *pack->blocks);
    if (!pack) return NULL;
    *pack = (fdb_pack){.lane = lane, .range = range, .piece_count = piece_count, .block_count = block_count};
    pack->pieces = (const uint8_t **)(pack + 1);
    pack->counts = (uint64_t *)(pack->pieces + piece_count);
    pack->blocks = (uint32_t *)(pack->counts + piece_count);
    return pack;
}

int fdb_room_step(fdb_room *room, uint64_t step, uint64_t first, uint64_t end, uint64_t gone, fdb_pack **made) {
    const fdb_lane *lane = room->lane;
    uint64_t ranges = lane->range_count, range = step % ranges, block_rows = lane->block_rows, total = 0;
    memmove(room->held_rows, room->held_rows + 1, ranges * sizeof *room->held_rows);
    room->held_rows[ranges] = 0;
    for (uint64_t number = first; number < end; number++)
        total += bounds_of(room, number, range)[1] - bounds_of(room, number, range)[0];
    *made = NULL;
    if (!total) return 0;
    fdb_pack *pack = *made = new_pack(lane, range, end - first, (total + block_rows - 1) / block_rows);
    if (!pack) return -ENOMEM;

    uint64_t found = 0;
    for (uint32_t block = 0; block < room->block_count && found < pack->block_count; block++)
        if (room->free_from[block] <= gone) pack->blocks[found++] = block;
    if (found < pack->block_count) return -EOVERFLOW; /* which fdb_room_fits rules out */

    uint64_t row = 0;
    for (uint64_t number = first; number < end; number++) {
        const uint32_t *bounds = bounds_of(room, number, range);
        uint64_t place = number % room->place_count, count = bounds[1] - bounds[0];
        pack->pieces[number - first] = room->offsets[place] + bounds[0] * lane->width;
        pack->counts[number - first] = count;
        if (!count) continue;
        room->cursors[place * ranges + range] = (fdb_cursor){pack->blocks[row / block_rows], (uint32_t)(row % block_rows)};
        for (uint64_t at = row / block_rows; at * block_rows < row + count; at++) room->free_from[pack->blocks[at]] = number + 1;
        row += count;
    }
    return 0;
}

void fdb_pack_free(fdb_pack *pack) { free(pack); }
