/* Taking rows. A source says where each row of a table or a plan lies, and a codec how it is decoded. */
#ifndef FDB_ROWS_API_H
#define FDB_ROWS_API_H

#include "io/api.h"

/* A SIEVE cache of rows. */
typedef struct fdb_cache fdb_cache;
enum { FDB_CACHE_OVERHEAD_BYTES = 25 }; /* for each row, beside the row itself */
fdb_cache *fdb_cache_create(uint32_t capacity, uint64_t row_bytes);
void fdb_cache_destroy(fdb_cache *cache);

/* Rows from `first_row` up to the next piece's, densely packed in `file` from `offset`. */
typedef struct {
    uint64_t first_row;
    uint64_t offset;
    fdb_file *file;
} fdb_piece;

/* How a source's rows are reached. */
typedef struct fdb_access fdb_access;
extern const fdb_access *const fdb_by_requests; /* through the reader's queue */
extern const fdb_access *const fdb_from_maps;   /* every file is mapped; its pages are copied, and checked each time */
extern const fdb_access *const fdb_in_place;    /* straight from the maps, checking each page once; no hot rows or cache */

/* Rows below hot_rows are in memory and the rest are in pieces. Row patch_keys[i] is replaced by row
 * patch_rows[i], which lies at or past row_count. */
typedef struct {
    uint64_t row_bytes;
    uint64_t row_count;
    uint64_t skip_rows; /* rows below this are left out, and the output closes up; `hot` starts here */
    uint64_t hot_rows;
    const uint8_t *hot;
    const fdb_piece *pieces; /* ascending, then one with no file that marks the end */
    uint64_t piece_count;    /* without that last one */
    const uint64_t *patch_keys; /* ascending */
    const uint64_t *patch_rows;
    uint64_t patch_count;
    const uint64_t *patch_filter; /* bit `key & patch_mask` is set for each key */
    uint64_t patch_mask;
    const uint64_t *patch_starts; /* keys with `key >> patch_shift == i` start at position patch_starts[i] */
    uint64_t patch_shift;
    fdb_cache *cache;   /* or NULL */
    uint64_t gap_pages; /* a request reads through gaps of up to this many pages */
    const fdb_access *access;
} fdb_source;

/* The kinds of codec and of number. docs/format.md has the layouts. */
enum { FDB_FLOAT16, FDB_BFLOAT16, FDB_FLOAT32, FDB_FLOAT64, FDB_INT8, FDB_INT4, FDB_BITS, FDB_SPARSE, FDB_SIGNED, FDB_UNSIGNED };
enum { FDB_SPAN_BITS = 24 }; /* a span is `first cell << FDB_SPAN_BITS | cell count` */

typedef struct {
    int kind;                     /* a float of two bytes, or FDB_INT8 to FDB_SPARSE */
    uint64_t columns, item_bytes; /* of a decoded row */
    int decoded;                  /* which of the four floats a lossy codec gives */
    uint64_t one;                 /* the bytes of a decoded 1 */
    const void *parameters;       /* each column's middle, then each one's step: floats, or doubles for FDB_FLOAT64 */
    const fdb_source *spans, *cells; /* where the rows lie that are too long for a sparse table's slots */
} fdb_codec;

/* out[i] = row rows[i] of the source, as it is stored or else decoded by `codec`. A negative entry ~k means row k of
 * `in_memory`, which may be NULL. */
typedef struct {
    const fdb_source *source;
    int64_t *rows;
    uint64_t count;
    uint8_t *out;
    uint8_t *in_memory;
    uint64_t in_memory_rows;
    const fdb_codec *codec;
} fdb_take;

/* Adds the bytes and requests that a take of these rows would need, reading nothing. -1 needs no read. */
int fdb_predict(fdb_reader *reader, const fdb_source *source, const int64_t *rows, uint64_t count,
                fdb_counters *counters);

/* Copies `row_bytes` from `from + from_offsets[i]` to `to + to_offsets[i]`, for each i. */
void fdb_move_rows(const uint8_t *from, const int64_t *from_offsets, uint8_t *to, const int64_t *to_offsets,
                   uint64_t count, uint64_t row_bytes);

#endif
