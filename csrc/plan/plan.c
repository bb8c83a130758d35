/* The planner's loops over accesses. */
#include "base/internal.h"
#include "plan/api.h"

#include <float.h>

#define LOWEST_PRICE_SHARE 0.95f
#define PRICE_SPREAD 0.1f
#define BATCH_MASK (((uint64_t)1 << FDB_BATCH_BITS) - 1)

uint64_t fdb_group_rows(const uint64_t *accesses, uint64_t count, int64_t *rows, int64_t *starts,
                        int64_t *batch_counts) {
    uint64_t row_count = 0;
    for (uint64_t at = 0; at < count; row_count++) {
        uint64_t row = accesses[at] >> FDB_BATCH_BITS;
        int64_t batches = 1;
        rows[row_count] = (int64_t)row;
        starts[row_count] = (int64_t)at;
        for (at++; at < count && accesses[at] >> FDB_BATCH_BITS == row; at++) batches += accesses[at] != accesses[at - 1];
        batch_counts[row_count] = batches;
    }
    starts[row_count] = (int64_t)count;
    return row_count;
}

uint64_t fdb_list_uses(const uint64_t *accesses, const int64_t *starts, const uint8_t *cold, uint64_t row_count,
                       uint32_t window, uint32_t *readers, int64_t *use_starts, int32_t *use_of) {
    uint64_t uses = 0;
    for (uint64_t row = 0; row < row_count; row++) {
        if (!cold[row]) {
            for (int64_t at = starts[row]; at < starts[row + 1]; at++) use_of[at] = -1;
            continue;
        }
        *use_starts++ = (int64_t)uses;
        uint32_t last = UINT32_MAX;
        for (int64_t at = starts[row]; at < starts[row + 1]; at++) {
            uint32_t reader = (uint32_t)(accesses[at] & BATCH_MASK) / window;
            uses += reader != last;
            readers[uses - 1] = last = reader;
            use_of[at] = (int32_t)(uses - 1);
        }
    }
    *use_starts = (int64_t)uses;
    return uses;
}

static inline float reader_cost(const fdb_chains *chains, uint64_t position, uint32_t span) {
    return position < chains->depth ? chains->costs[position * FDB_SPAN_BINS + chains->span_bins[span]] : 1;
}

typedef struct {
    float cost;      /* of serving this reader and all later ones */
    uint32_t length; /* of the chain that starts here */
} choice;

/* Dynamic programming from the last reader back. Chains are at most `depth` long, or else the whole row. */
static void choose(const fdb_chains *chains, const uint32_t *readers, uint64_t count, float price, choice *best) {
    best[count].cost = 0;
    for (uint64_t first = count; first--;) {
        choice chosen = {price + best[first + 1].cost, 1};
        float cost = price;
        for (uint32_t position = 1; position < chains->depth && first + position < count; position++) {
            cost += reader_cost(chains, position, readers[first + position] - readers[first]);
            if (cost >= chosen.cost) break;
            float total = cost + best[first + position + 1].cost;
            chosen.length = total < chosen.cost ? position + 1 : chosen.length;
            chosen.cost = total < chosen.cost ? total : chosen.cost;
        }
        best[first] = chosen;
    }
    if (count > chains->depth) {
        float cost = price;
        for (uint64_t position = 1; position < count; position++)
            cost += reader_cost(chains, position, readers[position] - readers[0]);
        if (cost < best[0].cost) best[0].length = (uint32_t)count;
    }
}

int64_t fdb_chains_cut(const fdb_chains *chains, const uint32_t *readers, const int64_t *use_starts,
                       uint64_t row_count, int32_t *copy_of, uint64_t *keys) {
    uint64_t most = 0, random = 0;
    for (uint64_t row = 0; row < row_count; row++) most = max_u64(most, (uint64_t)(use_starts[row + 1] - use_starts[row]));
    choice *best = malloc((most + 1) * sizeof *best);
    if (!best) return -ENOMEM;
    int64_t copies = 0;
    for (uint64_t row = 0; row < row_count; row++) {
        uint64_t count = (uint64_t)(use_starts[row + 1] - use_starts[row]);
        /* Each row sees a slightly different price, so that the number of copies follows it without jumps. */
        float jitter = PRICE_SPREAD * (float)(next_random(&random) >> (64 - FLT_MANT_DIG)) / (float)(1 << FLT_MANT_DIG);
        float price = chains->price * (LOWEST_PRICE_SHARE + jitter);
        choose(chains, readers + use_starts[row], count, price, best);
        for (uint64_t first = 0; first < count; first += best[first].length, copies++) {
            uint64_t key = 0, use = (uint64_t)use_starts[row] + first;
            for (uint32_t position = 0; position < best[first].length; position++) {
                copy_of[use + position] = (int32_t)copies;
                if (position < chains->depth)
                    key |= (uint64_t)(readers[use + position] + 1) << (chains->depth - 1 - position) * chains->reader_bits;
            }
            keys[copies] = key;
        }
    }
    free(best);
    return copies;
}

void fdb_chains_census(const fdb_chains *chains, const uint64_t *keys, uint64_t count, int64_t *census) {
    enum { PLANE = FDB_CHAIN_DEPTH * FDB_SPAN_BINS };
    uint64_t mask = ((uint64_t)1 << chains->reader_bits) - 1;
    for (uint64_t i = 0; i < count; i++) {
        uint64_t first = keys[i] >> (chains->depth - 1) * chains->reader_bits;
        for (uint32_t position = 0; position < chains->depth; position++) {
            unsigned shift = (chains->depth - 1 - position) * chains->reader_bits;
            uint64_t prefix = keys[i] >> shift;
            if (!(prefix & mask)) break;
            bool opens = !i || keys[i - 1] >> shift != prefix, closes = i + 1 == count || keys[i + 1] >> shift != prefix;
            int64_t *cell = census + position * FDB_SPAN_BINS + chains->span_bins[(prefix & mask) - first];
            cell[0]++;
            cell[PLANE] += opens;
            cell[2 * PLANE] += opens && closes;
        }
    }
}

void fdb_find_buckets(const uint64_t *keys, uint64_t count, const uint64_t *bounds, uint64_t bound_count,
                      int32_t *buckets) {
    for (uint64_t i = 0; i < count; i++) buckets[i] = (int32_t)lower_bound(bounds, bound_count, keys[i] + 1);
}

void fdb_partition(const int32_t *buckets, uint64_t count, uint64_t bucket_count, int64_t *order, int64_t *cuts) {
    memset(cuts, 0, (bucket_count + 1) * sizeof *cuts);
    for (uint64_t i = 0; i < count; i++) cuts[buckets[i] + 1]++;
    for (int64_t bucket = 1, total = 0; bucket <= (int64_t)bucket_count; bucket++) { /* cuts[b + 1] is b's cursor */
        total += cuts[bucket];
        cuts[bucket] = total - cuts[bucket];
    }
    for (uint64_t i = 0; i < count; i++) order[cuts[buckets[i] + 1]++] = (int64_t)i;
}
