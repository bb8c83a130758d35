/* From drawn edges to a subgraph: widening them, and numbering their nodes. */
#include "sampling/internal.h"

enum { AHEAD_KEYS = 16 };

int fdb_collect(const fdb_hop *hop, uint64_t first, uint64_t end, int64_t first_dst, int64_t *src, int64_t *dst,
                int64_t *e_id) {
    const fdb_graph *graph = hop->graph;
    uint64_t done = 0, width = graph->width, source_count = graph->source_count, id_count = graph->id_count;
    bool is_wrong = false;
    for (uint64_t place = first; place < end; place++) {
        uint64_t from = (uint64_t)hop->indptr[place], to = from + (uint64_t)hop->counts[place];
        const uint8_t *pairs = hop->pairs;
        for (uint64_t at = from; at < to; at++, done++) {
            int64_t source = load_id(pairs, 2 * at, width), id = load_id(pairs, 2 * at + 1, width);
            is_wrong |= ((uint64_t)source >= source_count) | ((uint64_t)id >= id_count);
            src[done] = source;
            e_id[done] = id;
            if (dst) dst[done] = first_dst + (int64_t)(place - first);
        }
    }
    return is_wrong ? FDB_CORRUPT : 0;
}

static inline uint64_t home(int64_t key, uint64_t mask) { return (uint64_t)key * GOLDEN_GAMMA >> 24 & mask; }

/* A bucket holds a position plus one. A free one stands for position `count`, where the key is put first: so whether a
 * key is new, which is a coin toss, needs no branch. */
static inline uint32_t *find(uint32_t *buckets, uint64_t mask, int64_t *known, uint64_t count, int64_t key) {
    known[count] = key;
    for (uint64_t at = home(key, mask);; at = (at + 1) & mask)
        if (known[min_u64((uint64_t)buckets[at] - 1, count)] == key) return &buckets[at];
}

int64_t fdb_number_keys(int64_t *known, uint64_t known_count, uint64_t capacity, const fdb_keys *lists,
                        uint64_t list_count) {
    if (capacity >= UINT32_MAX) return -EOVERFLOW;
    uint64_t mask = ((uint64_t)1 << bit_length(2 * capacity)) - 1;
    uint32_t *buckets = calloc(mask + 1, sizeof *buckets);
    if (!buckets) return -ENOMEM;
    for (uint64_t i = known_count; i--;) /* backwards, so that the first of repeats wins */
        *find(buckets, mask, known, known_count, known[i]) = (uint32_t)i + 1;
    for (const fdb_keys *list = lists; list < lists + list_count; list++) {
        int64_t *keys = list->keys;
        for (uint64_t i = 0, count = list->count; i < count; i++) {
            if (i + AHEAD_KEYS < count) __builtin_prefetch(&buckets[home(keys[i + AHEAD_KEYS], mask)]);
            uint32_t *bucket = find(buckets, mask, known, known_count, keys[i]);
            uint64_t is_added = !*bucket & (known_count < capacity);
            known_count += is_added;
            *bucket |= (uint32_t)(known_count & -is_added);
            keys[i] = (int64_t)*bucket - 1;
        }
    }
    free(buckets);
    return (int64_t)known_count;
}
