/* Choosing among edges that are in memory, and putting them in an index's order. */
#include "sampling/internal.h"

#include <float.h>

void fdb_mix(uint64_t *values, uint64_t count) {
    for (uint64_t i = 0; i < count; i++) values[i] = next_random(&(uint64_t){values[i]});
}

int fdb_plan_draws(const int64_t *degrees, const int64_t *ends, uint64_t sample_count, const fdb_rules *rules,
                   uint64_t *randoms, int64_t *indptr, uint64_t *states) {
    bool is_plain = !(rules->replace || rules->is_weighted || rules->is_temporal);
    indptr[0] = 0;
    for (uint64_t sample = 0, i = 0; sample < sample_count; sample++) {
        uint64_t random = randoms[sample];
        for (; i < (uint64_t)ends[sample]; i++) {
            uint64_t degree = (uint64_t)degrees[i], wanted = wanted_of(degree, rules);
            if (__builtin_add_overflow(indptr[i], (int64_t)wanted, &indptr[i + 1])) return -EOVERFLOW;
            states[i] = is_plain ? random : next_random(&random);
            if (is_plain) random += GOLDEN_GAMMA * (wanted < degree && wanted <= FLOYD_LIMIT ? wanted : degree - wanted);
        }
        randoms[sample] = random;
    }
    return 0;
}

/* Ties go by the source, so that the stored order matters only between copies of one edge. */
static inline bool is_later(const fdb_edge *one, const fdb_edge *other) {
    if (one->time != other->time) return one->time > other->time;
    return one->src != other->src ? one->src > other->src : one->e_id > other->e_id;
}

static void sift_down(fdb_edge *heap, uint64_t count, uint64_t at) {
    fdb_edge moved = heap[at];
    for (uint64_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && is_later(&heap[child], &heap[child + 1]);
        if (is_later(&heap[child], &moved)) break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
}

/* Moves the `wanted` latest to the front, through a heap whose top is the earliest of them. */
static void keep_latest(fdb_edge *edges, uint64_t count, uint64_t wanted) {
    for (uint64_t at = wanted / 2; at--;) sift_down(edges, wanted, at);
    for (uint64_t at = count; at-- > wanted;) { /* backwards, since edges are often stored in time order */
        if (!is_later(&edges[at], edges)) continue;
        edges[0] = edges[at];
        sift_down(edges, wanted, 0);
    }
}

/* Successive draws from a tree of sums. A drawn weight is taken out by adding its ancestors up again: subtracting it
 * would cancel the small weights beside a large one. */
static void pick_weighted(const fdb_edge *edges, uint64_t count, uint64_t wanted, bool replace, uint64_t *random,
                          double *sums, uint64_t *picks) {
    double largest = 0;
    for (uint64_t i = 0; i < count; i++) largest = edges[i].weight > largest ? edges[i].weight : largest;
    double scale = largest > 1e250 ? 1e-50 : 1; /* so that no sum overflows */
    for (uint64_t i = 0; i < count; i++) sums[count + i] = edges[i].weight * scale + DBL_TRUE_MIN;
    for (uint64_t at = count; --at;) sums[at] = sums[2 * at] + sums[2 * at + 1];
    for (uint64_t i = 0; i < wanted; i++) {
        double rest = random_share(random) * sums[1];
        uint64_t at = 1;
        while (at < count) {
            bool goes_right = (rest >= sums[2 * at]) & (sums[2 * at + 1] > 0);
            rest -= sums[2 * at] * goes_right;
            at = 2 * at + goes_right;
        }
        picks[i] = at - count;
        if (replace) continue;
        for (sums[at] = 0; at /= 2;) sums[at] = sums[2 * at] + sums[2 * at + 1];
    }
}

int64_t fdb_choose(fdb_edge *edges, uint64_t count, const fdb_rules *rules, uint64_t random,
                   growing_memory *workspace, uint8_t *pairs, uint64_t width) {
    uint64_t fanout = (uint64_t)rules->fanout;
    if (!count || !fanout) return 0;
    if (rules->takes_last && count > fanout) {
        keep_latest(edges, count, fanout);
        count = fanout;
    }
    uint64_t wanted = wanted_of(count, rules);
    uint64_t *picks = reserve(workspace, 8 * (wanted + (rules->is_weighted ? 2 * count : 0)));
    if (!picks) return -ENOMEM;
    if (rules->is_weighted && (rules->replace || wanted < count))
        pick_weighted(edges, count, wanted, rules->replace, &random, (double *)(picks + wanted), picks);
    else pick_uniform(count, wanted, rules->replace, &random, picks);
    for (uint64_t i = 0; i < wanted; i++) store_pair(pairs, i, width, edges[picks[i]].src, edges[picks[i]].e_id);
    return (int64_t)wanted;
}

int fdb_draw_among(const fdb_hop *hop, fdb_edge *edges, const int64_t *indptr) {
    growing_memory workspace = {0};
    uint64_t width = hop->graph->width;
    int64_t drawn = 0;
    for (uint64_t i = 0; i < hop->count && drawn >= 0; i++) {
        int64_t place = hop->places[i];
        fdb_edge *allowed = edges + indptr[i];
        uint64_t count = 0;
        for (int64_t at = indptr[i]; at < indptr[i + 1]; at++) {
            allowed[count] = edges[at];
            count += edges[at].weight > 0;
        }
        fdb_rules rules = hop->rules;
        rules.fanout = hop->indptr[place + 1] - hop->indptr[place];
        uint8_t *pairs = hop->pairs + 2 * width * (uint64_t)hop->indptr[place];
        drawn = fdb_choose(allowed, count, &rules, hop->states[place], &workspace, pairs, width);
        hop->counts[place] = drawn;
    }
    free(workspace.data);
    return drawn < 0 ? (int)drawn : 0;
}

static int by_time(const void *one, const void *other) { return is_later(one, other) ? 1 : -1; }

void fdb_order_edges(fdb_edge *edges, const int64_t *nodes, uint64_t count, int sorts, double *shares) {
    for (uint64_t first = 0, end = 0; first < count; first = end) {
        while (end < count && nodes[end] == nodes[first]) end++;
        if (sorts) qsort(edges + first, end - first, sizeof *edges, by_time);
        double before = 0;
        for (uint64_t at = first; shares && at < end; at++) {
            shares[2 * at] = edges[at].weight;
            shares[2 * at + 1] = before;
            before += edges[at].weight;
        }
    }
}
