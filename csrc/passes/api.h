/* Passes over a whole table: sums over every node's neighbours, and top-k. */
#ifndef FDB_PASSES_API_H
#define FDB_PASSES_API_H

#include "rows/api.h"

/* An edge, by its source's place in a slice of the table and its destination's in a strip. */
typedef struct {
    uint16_t src, dst;
} fdb_link;

/* Some adjacent destinations. The edges from slice s are links bounds[s] to bounds[s + 1]. */
typedef struct {
    uint8_t *sums;
    double *counts; /* of each one's edges */
    uint32_t *bounds;
    fdb_link *links;
    double *weights; /* or NULL */
    /* A factor for each destination, or NULL; only with weights. An edge's weight is multiplied by its destination's
     * scale, and then by its source's if the slice has scales, or else by its destination's again. */
    const double *scales;
} fdb_strip;

/* Sums are floats; or doubles, for a table of doubles or of integers of four bytes or more. With `heads`, a row of the
 * table is floats that end with a score for each head, and the sums are weighted by a softmax of
 * LeakyReLU(that score + the destination's own). A row of sums then ends with each head's total weight, highest score
 * so far, and own score. */
typedef struct {
    const fdb_source *table;
    const fdb_codec *codec; /* or NULL */
    int item;               /* one of the four floats, FDB_SIGNED or FDB_UNSIGNED */
    uint64_t item_bytes, columns;
    uint64_t slice_bits; /* slice s starts at row `s << slice_bits`; at most 16 */
    uint64_t sum_bytes;  /* of a destination */
    uint64_t heads;
    float slope;
    const fdb_strip *strips;
    uint64_t strip_count;
} fdb_pass;

typedef struct {
    const fdb_pass *pass;
    uint64_t number;
    uint8_t *buffer; /* from fdb_map_private, with two pages to spare; it, ids and places have room for each row */
    int64_t *ids;
    uint16_t *places;
    const double *scales; /* a factor for each row, or NULL */
    const uint8_t *rows;  /* this and the rest are set by loading */
    int is_whole;
    uint64_t claimed_strips;
} fdb_slice;

/* Fills a strip whose counts and bounds are zero. The caller has checked every node. */
void fdb_deal_edges(const int64_t *src, const int64_t *dst, const double *weights, uint64_t count, int64_t first_dst,
                    uint64_t slice_bits, uint64_t slice_count, fdb_strip *strip);

/* Offers each of `query_count` queries its scores for `count` items, numbered from `first_id`. A query has a heap of its
 * k best, which starts as scores of -infinity. Items must come in ascending order: of two with one score, the lower wins. */
void fdb_keep_best(const float *scores, uint64_t query_count, uint64_t count, int64_t first_id, uint64_t k,
                   float *best_scores, int64_t *best_ids);

/* Orders each heap, best first. */
void fdb_sort_best(uint64_t query_count, uint64_t k, float *best_scores, int64_t *best_ids);

#endif
