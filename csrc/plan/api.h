/* The planner's loops. */
#ifndef FDB_PLAN_API_H
#define FDB_PLAN_API_H

#include <stdint.h>

enum { FDB_BATCH_BITS = 21 }; /* an access is `row << FDB_BATCH_BITS | batch` */

/* Groups ascending accesses by row. Row i is rows[i], owns accesses starts[i] to starts[i + 1], and is in
 * batch_counts[i] distinct batches. Returns the number of rows. */
uint64_t fdb_group_rows(const uint64_t *accesses, uint64_t count, int64_t *rows, int64_t *starts,
                        int64_t *batch_counts);

/* Lists the uses of the rows marked `cold`: their distinct readers, a reader being `window` adjacent batches.
 * The k-th cold row owns readers use_starts[k] to use_starts[k + 1]. use_of gets each access's use, or -1.
 * Returns the number of uses. */
uint64_t fdb_list_uses(const uint64_t *accesses, const int64_t *starts, const uint8_t *cold, uint64_t row_count,
                       uint32_t window, uint32_t *readers, int64_t *use_starts, int32_t *use_of);

enum { FDB_CHAIN_DEPTH = 12, FDB_SPAN_BINS = 64 };

/* A chain is a run of a row's successive readers that share one copy. Its key holds the first `depth` of them,
 * each plus one in `reader_bits` bits, first reader highest. A reader at position j of a chain, `span` readers
 * after the first, costs costs[j * FDB_SPAN_BINS + span_bins[span]], or 1 from `depth` on. A copy costs `price`. */
typedef struct {
    uint32_t reader_bits;
    uint32_t depth;
    const uint8_t *span_bins;
    const float *costs;
    float price;
} fdb_chains;

/* Cuts each row's readers into the cheapest chains. Sets copy_of for each use, and keys for each copy.
 * Returns the number of copies, or -ENOMEM. */
int64_t fdb_chains_cut(const fdb_chains *chains, const uint32_t *readers, const int64_t *use_starts,
                       uint64_t row_count, int32_t *copy_of, uint64_t *keys);

/* Counts the prefixes of ascending keys. census[3][FDB_CHAIN_DEPTH][FDB_SPAN_BINS] gains, by position and span,
 * the uses, the distinct prefixes, and the prefixes seen just once. */
void fdb_chains_census(const fdb_chains *chains, const uint64_t *keys, uint64_t count, int64_t *census);

/* buckets[i] is the number of the ascending `bounds` that are at most keys[i]. */
void fdb_find_buckets(const uint64_t *keys, uint64_t count, const uint64_t *bounds, uint64_t bound_count,
                      int32_t *buckets);

/* A stable counting sort: order lists positions bucket by bucket; cuts gets bucket_count + 1 bounds. */
void fdb_partition(const int32_t *buckets, uint64_t count, uint64_t bucket_count, int64_t *order, int64_t *cuts);

#endif
