/* The sampler's operations, and what its files share. */
#ifndef FDB_SAMPLING_INTERNAL_H
#define FDB_SAMPLING_INTERNAL_H

#include "rows/internal.h"
#include "sampling/api.h"

int fdb_run_hop(fdb_reader *reader, const fdb_hop *hop, fdb_job *job);
int fdb_run_walk(fdb_reader *reader, fdb_sample *sample, fdb_job *job);

/* ---- pager.c: one way to read a graph, whether it is mapped or on disk -------------------------------- */

typedef struct {
    uint64_t page; /* plus one; zero marks a free entry */
    uint64_t slot;
} page_entry;

typedef struct {
    const fdb_graph *graph;
    fdb_reader *reader;
    fdb_job *job;
    int status;
    bool missed;   /* the visit asked for bytes that it could not have, and got zeros */
    bool overflow; /* the pool has no room for them */
    uint8_t *pool;
    page_entry *entries; /* 2 * capacity */
    int64_t *wanted;     /* the page for each slot */
    uint64_t capacity, wanted_count, loaded_count;
} pager;

/* A visit must give the same result when it is repeated, which it is until it misses nothing. `settle` is called
 * before the addresses that visits were given lapse. */
typedef struct visitor {
    pager pages;
    void (*visit)(struct visitor *self, uint64_t at);
    void (*settle)(struct visitor *self);
    uint64_t count, pool_pages;
} visitor;

int fdb_visit_all(visitor *self);
/* Marks the visit as missed, keeps the first status, and returns zeros. */
const void *fdb_give_up(pager *pages, int status);
const void *fdb_want_page(pager *pages, page_entry *entry, uint64_t page);

/* The address of up to 16 checked bytes that lie within one page. */
INLINE const void *bytes_at(pager *pages, const fdb_column *column, uint64_t offset) {
    if (!pages->pool) {
        fdb_file *file = column->file;
        if (__builtin_expect(!(LOAD(file->checked[offset / PAGE / 64]) >> offset / PAGE % 64 & 1), 0)) {
            int status = fdb_check_mapped_page(file, offset / PAGE, &pages->job->fault);
            if (status) return fdb_give_up(pages, status);
        }
        return file->map + offset;
    }
    uint64_t page = column->first_page + offset / PAGE, mask = 2 * pages->capacity - 1;
    uint64_t at = page * GOLDEN_GAMMA >> 32 & mask;
    while (pages->entries[at].page && pages->entries[at].page != page + 1) at = (at + 1) & mask;
    page_entry *entry = &pages->entries[at];
    if (!entry->page || entry->slot >= pages->loaded_count) return fdb_want_page(pages, entry, page);
    return pages->pool + entry->slot * PAGE + offset % PAGE;
}

/* ---- draws.c: choosing among edges that are in memory ------------------------------------------------- */

enum { FLOYD_LIMIT = 64 };

static inline uint64_t wanted_of(uint64_t count, const fdb_rules *rules) {
    return rules->replace && count ? (uint64_t)rules->fanout : min_u64(count, (uint64_t)rules->fanout);
}

static inline double random_share(uint64_t *random) { return (double)(next_random(random) >> 11) * 0x1p-53; }

/* `wanted` of the numbers below `count`. */
static inline void pick_uniform(uint64_t count, uint64_t wanted, bool replace, uint64_t *random, uint64_t *picks) {
    if (replace) {
        for (uint64_t i = 0; i < wanted; i++) picks[i] = scale_below(next_random(random), count);
    } else if (wanted < count && wanted <= FLOYD_LIMIT) { /* Floyd's algorithm, whose cost ignores the count */
        for (uint64_t done = 0; done < wanted; done++) {
            uint64_t last = count - wanted + done, choice = scale_below(next_random(random), last + 1);
            bool taken = false;
            for (uint64_t i = 0; i < done; i++) taken |= picks[i] == choice;
            picks[done] = taken ? last : choice;
        }
    } else { /* a reservoir */
        for (uint64_t seen = 0; seen < count; seen++) {
            uint64_t place = seen < wanted ? seen : scale_below(next_random(random), seen + 1);
            if (place < wanted) picks[place] = seen;
        }
    }
}

/* Memory that only grows, and whose contents go when it does. */
typedef struct {
    void *data;
    uint64_t nbytes;
} growing_memory;

static inline void *reserve(growing_memory *held, uint64_t nbytes) {
    if (nbytes >= held->nbytes) {
        free(held->data);
        held->data = malloc(2 * nbytes + 256);
        held->nbytes = held->data ? 2 * nbytes + 256 : 0;
    }
    return held->data;
}

static inline void store_pair(uint8_t *pairs, uint64_t at, uint64_t width, int64_t src, int64_t e_id) {
    if (width == 4) memcpy(pairs + 8 * at, (uint32_t[]){(uint32_t)src, (uint32_t)e_id}, 8);
    else memcpy(pairs + 16 * at, (int64_t[]){src, e_id}, 16);
}

static inline int64_t load_id(const void *ids, uint64_t at, uint64_t width) {
    return width == 4 ? ((const uint32_t *)ids)[at] : ((const int64_t *)ids)[at];
}

/* Draws from one node's allowed edges, which it may reorder, into `pairs`. Returns how many, or -ENOMEM. */
int64_t fdb_choose(fdb_edge *edges, uint64_t count, const fdb_rules *rules, uint64_t random,
                   growing_memory *workspace, uint8_t *pairs, uint64_t width);

#endif
