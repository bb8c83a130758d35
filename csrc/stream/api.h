/* Rolling packing. A lane is one table's part of a stream. */
#ifndef FDB_STREAM_API_H
#define FDB_STREAM_API_H

#include "rows/api.h"

/* Says which of 64 adjacent rows are in one hot tier, and the slot of the first that is. */
typedef struct {
    uint64_t bits;
    uint64_t first_slot;
} fdb_hot_word;

/* Slots number the hot rows tier by tier, then the rows of the blocks in `scratch`, then the table's own rows.
 * Row k of the blocks in `pool` has the slot ~k. The caller has checked every id against the table. */
typedef struct {
    const fdb_hot_word *hot; /* row r's word for tier t is hot[r / 64 * tier_count + t] */
    uint64_t tier_count;
    uint64_t block_slot, table_slot;
    const fdb_source *table;
    uint8_t *requests; /* or NULL: a count for each row, which stops at 255 and may miss one that two threads add */
    uint64_t range_rows, range_count;
    uint64_t width; /* the bytes of a row's offset in its range */
    uint64_t block_rows, block_bytes;
    uint32_t *next_block; /* a range's rows fill a chain of blocks */
    fdb_file *scratch;    /* the blocks are in this file, */
    uint8_t *pool;        /* or else here, with no padding */
    uint64_t group_rows;  /* the most that are packed at once: whole blocks */
    int64_t *workspace;   /* 3 * group_rows */
    uint8_t *buffer;      /* from fdb_map_private, with two pages to spare */
    uint64_t buffer_rows; /* at least the lesser of range_rows and group_rows */
} fdb_lane;

/* Lists the ids that are not hot, and returns how many. `first_tier` gets the number that are in that tier. */
uint64_t fdb_lane_cold(const fdb_lane *lane, const int64_t *ids, uint64_t count, int64_t *cold, uint64_t *first_tier);

/* Zeroes a lane's `requests` while threads add to them. A row asked for at that moment may keep its old count. */
void fdb_clear_requests(uint8_t *requests, uint64_t rows);

/* Adds to the counts, which stop at their limit, for ids of 4 or 8 bytes that lie `stride` bytes apart. */
int fdb_count_rows(const uint8_t *ids, uint64_t count, uint64_t width, uint64_t stride, uint16_t *counts,
                   uint64_t row_count);

/* Puts ids in `tier`, except those that it or an earlier one holds, until `*room` is used up. */
void fdb_mark_rows(const int64_t *ids, uint64_t count, fdb_hot_word *hot, uint64_t tier, uint64_t tier_count,
                   uint64_t *room);

/* Sets each word's first_slot. */
void fdb_number_rows(fdb_hot_word *hot, uint64_t word_count, uint64_t tier_count);

/* Copies the rows that each piece lists in one range, piece after piece, into `blocks`, and chains those. */
typedef struct {
    const fdb_lane *lane;
    uint64_t range;
    const uint8_t **pieces; /* each one's offsets, which need 8 bytes to spare after them */
    uint64_t *counts;
    uint64_t piece_count;
    uint32_t *blocks;
    uint64_t block_count;
} fdb_pack;

typedef struct {
    uint32_t block, row;
} fdb_cursor;

/* Which of a lane's blocks hold the rows of the batches that wait. Step s packs range `s % range_count`, and batch n has
 * place `n % place_count`. The arrays start as zeros. */
typedef struct {
    const fdb_lane *lane;
    uint64_t place_count, block_count;
    int64_t capacity_rows;   /* which must leave two blocks to spare for each range, and two more */
    int64_t *held_rows;      /* at each of the next range_count + 1 steps */
    uint64_t *free_from;     /* for each block: how many batches must have gone before it is free */
    uint32_t *bounds;        /* for each place, as dealing gives them */
    fdb_cursor *cursors;     /* for each place and range */
    const uint8_t **offsets; /* for each place */
} fdb_room;

/* Whether there would be room for a batch at every step of its turn, were it to join at this one. */
int fdb_room_fits(const fdb_room *room, const int64_t *bounds, uint64_t step);
void fdb_room_admit(fdb_room *room, uint64_t number, const int64_t *bounds, const uint8_t *offsets, uint64_t step);
/* Gives blocks and cursors to the batches from `first` up to `end`. `*pack` is NULL if they want no row at this step, and
 * is otherwise the caller's to free. */
int fdb_room_step(fdb_room *room, uint64_t step, uint64_t first, uint64_t end, uint64_t gone, fdb_pack **pack);
void fdb_pack_free(fdb_pack *pack);

/* A take whose rows are a lane's ids, and whose source has its slots. A cold id's slot is the next from its range's
 * cursor; with no cursors it is the table's own, and the ids are then counted among the lane's requests. */
typedef struct {
    fdb_take take;
    const fdb_lane *lane;
    fdb_cursor *cursors;
    int64_t *slots; /* gets them; or NULL */
} fdb_lane_take;

/* Deals the cold ids by range, keeping their order: range r gets offsets bounds[r] to bounds[r + 1]. The word after
 * those bounds gets the number of ids that are in the first tier. All are counted among the lane's requests. */
typedef struct {
    const fdb_lane *lane;
    const int64_t *ids;
    uint64_t count;
    int64_t *bounds;
    uint8_t *offsets;
} fdb_deal;

/* Words, and the same in fewer bytes. To squeeze into, `bytes` needs 8 for each word, one more for each run of
 * FDB_SQUEEZE_WORDS, and 8 to spare. */
enum { FDB_SQUEEZE_WORDS = 512 };
typedef struct {
    int64_t *words;
    uint64_t count;
    uint8_t *bytes;
    uint64_t *nbytes; /* gets how many were used; restoring needs none */
} fdb_squeeze;

#endif
