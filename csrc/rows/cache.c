/* SIEVE (Zhang et al., NSDI 2024): a hand walks from old rows to new ones, and evicts the first that was not
 * used since it last passed. Rows read once go quickly, so a scan leaves the popular rows alone. */
#include "rows/internal.h"

#include <pthread.h>

#define NONE UINT32_MAX

typedef struct {
    uint64_t row;
    uint32_t newer; /* the next in order of insertion */
    uint32_t chain; /* the next in the same hash bucket */
} entry;

struct fdb_cache {
    uint64_t row_bytes;
    uint32_t capacity, count;
    uint32_t oldest, newest;
    uint32_t behind; /* the entry before the hand, or NONE when the hand is at the oldest */
    entry *entries;
    uint32_t *buckets; /* two for each entry; they hold an entry's number plus one */
    uint8_t *visited;
    uint8_t *rows;
};

/* One lock for all caches, held across fork, so that a child never inherits a cache half changed. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t fork_once = PTHREAD_ONCE_INIT;

void fdb_cache_lock(void) { pthread_mutex_lock(&lock); }
void fdb_cache_unlock(void) { pthread_mutex_unlock(&lock); }
static void guard_forks(void) { pthread_atfork(fdb_cache_lock, fdb_cache_unlock, fdb_cache_unlock); }

fdb_cache *fdb_cache_create(uint32_t capacity, uint64_t row_bytes) {
    pthread_once(&fork_once, guard_forks);
    fdb_cache *cache = capacity && capacity < NONE ? malloc(sizeof *cache) : NULL;
    if (!cache) return NULL;
    *cache = (fdb_cache){row_bytes, capacity, 0, NONE, NONE, NONE, calloc(capacity, sizeof(entry)),
                         calloc(capacity, 2 * sizeof(uint32_t)), calloc(capacity, 1), calloc(capacity, row_bytes)};
    if (cache->entries && cache->buckets && cache->visited && cache->rows) return cache;
    fdb_cache_destroy(cache);
    return NULL;
}

void fdb_cache_destroy(fdb_cache *cache) {
    free(cache->entries);
    free(cache->buckets);
    free(cache->visited);
    free(cache->rows);
    free(cache);
}

/* The link that points at `row`, or the zero that ends its bucket. */
static uint32_t *find_link(fdb_cache *cache, uint64_t row) {
    uint32_t *link = &cache->buckets[scale_below(row * 0x9E3779B97F4A7C15u, 2 * (uint64_t)cache->capacity)];
    while (*link && cache->entries[*link - 1].row != row) link = &cache->entries[*link - 1].chain;
    return link;
}

const uint8_t *fdb_cache_find(fdb_cache *cache, uint64_t row) {
    uint32_t link = *find_link(cache, row);
    if (!link) return NULL;
    cache->visited[link - 1] = 1;
    return cache->rows + (link - 1) * cache->row_bytes;
}

static uint32_t evict(fdb_cache *cache) {
    for (;;) {
        if (cache->behind == cache->newest) cache->behind = NONE;
        uint32_t *link = cache->behind == NONE ? &cache->oldest : &cache->entries[cache->behind].newer;
        uint32_t hand = *link;
        if (cache->visited[hand]) {
            cache->visited[hand] = 0;
            cache->behind = hand;
            continue;
        }
        *link = cache->entries[hand].newer;
        if (hand == cache->newest) {
            cache->newest = cache->behind;
            cache->behind = NONE;
        }
        *find_link(cache, cache->entries[hand].row) = cache->entries[hand].chain;
        return hand;
    }
}

void fdb_cache_insert(fdb_cache *cache, uint64_t row, const uint8_t *bytes) {
    if (*find_link(cache, row)) return;
    uint32_t at = cache->count < cache->capacity ? cache->count++ : evict(cache);
    cache->entries[at] = (entry){row, NONE, 0};
    *find_link(cache, row) = at + 1;
    *(cache->newest == NONE ? &cache->oldest : &cache->entries[cache->newest].newer) = at;
    cache->newest = at;
    memcpy(cache->rows + at * cache->row_bytes, bytes, cache->row_bytes);
}
