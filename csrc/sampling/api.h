/* Sampling. A hop draws edges along one relation, and a walk makes a whole sample of hops. */
#ifndef FDB_SAMPLING_API_H
#define FDB_SAMPLING_API_H

#include "rows/api.h"

enum { FDB_MAX_LEVELS = 64, FDB_DRAW_BITS = 36 };

/* A file, or none, whose page p is row `first_page + p` of its graph's `pages`. */
typedef struct {
    fdb_file *file;
    uint64_t first_page;
} fdb_column;

/* Edges by destination, as docs/format.md has them. With `times`, each node's are in time order. If `offsets` has no
 * file, node i has just edge i. */
typedef struct {
    uint64_t shift, bucket_count, edge_count;
    fdb_column offsets, nodes, edges, times, weights;
} fdb_level;

typedef struct {
    const fdb_level *levels; /* those that hold edges, then those that list the removed ones */
    uint64_t level_count, removed_count;
    uint64_t width, source_count, id_count;
    const fdb_source *pages; /* every file, a page a row */
} fdb_graph;

/* A fanout of -1 takes every edge once, and goes with neither `replace` nor `takes_last`. With `replace`, a node that
 * has any edge draws exactly the fanout. With `takes_last`, it draws only from its latest `fanout` edges. */
typedef struct {
    int64_t fanout;
    int replace, is_weighted, is_temporal, takes_last;
} fdb_rules;

/* Without `pairs`, `counts` gets the nodes' degrees. With them, the node at place p draws counts[p] edges, as
 * (source, e_id) from pairs[indptr[p]]. Every array from `counts` to `bans` is by place. */
typedef struct {
    const fdb_graph *graph;
    const int64_t *nodes; /* from disk, best ascending */
    const int64_t *places; /* of each node; NULL for its own position */
    uint64_t count;
    int64_t *counts;
    /* Or NULL. Counting keeps the first and end of the edges in each level but the first, for drawing; from disk, the
     * first level's too, if it has offsets. */
    int64_t *spans;
    const int64_t *indptr; /* these two are from fdb_plan_draws */
    const uint64_t *states;
    const int64_t *earliest, *latest; /* either may be NULL; both ends are included */
    const int64_t *bans;              /* or NULL: the first and end of the ascending `banned` sources that it skips */
    const int64_t *banned;
    const int64_t *excluded; /* edge ids, ascending */
    uint64_t excluded_count;
    const fdb_source *const *masks; /* a byte for each edge id, hot or mapped; if there are any, one must allow an edge */
    uint64_t mask_count;
    int spares_earlier; /* a ban spares the edges that are earlier than `latest` */
    int reads_all;      /* but in a hub, counts only the edges that are allowed, so that others have no effect on a draw */
    /* Or NULL. With it, nothing is drawn: counts are of the stored edges, removed ones too, and each place lists the
     * allowed ones among as many as it has room for, from its own first on. */
    const int64_t *firsts;
    fdb_rules rules;
    uint8_t *pairs;
    uint64_t pool_pages; /* how many of the graph's are held at once, unless they are mapped */
} fdb_hop;

/* Replaces each value by one step of SplitMix64 from it. */
void fdb_mix(uint64_t *values, uint64_t count);

/* Sets aside room and random numbers for each node, so that they can then draw in any order. The nodes up to ends[s]
 * belong to sample s, whose randoms[s] moves on. */
int fdb_plan_draws(const int64_t *degrees, const int64_t *ends, uint64_t sample_count, const fdb_rules *rules,
                   uint64_t *randoms, int64_t *indptr, uint64_t *states);

typedef struct {
    int64_t src, e_id, time;
    double weight;
} fdb_edge;

/* Draws as a hop does, from edges that the caller has read: the i-th node has indptr[i] to indptr[i + 1] of them, of
 * which those with a weight above zero are allowed. */
int fdb_draw_among(const fdb_hop *hop, fdb_edge *edges, const int64_t *indptr);

/* For each run of equal `nodes`: sorts its edges by time, and writes each one's weight and the sum of those before it
 * to `shares`, if that is not NULL. */
void fdb_order_edges(fdb_edge *edges, const int64_t *nodes, uint64_t count, int sorts, double *shares);

/* Lists what the places `first` to `end` drew, with destinations numbered from `first_dst`. `dst` may be NULL. */
int fdb_collect(const fdb_hop *hop, uint64_t first, uint64_t end, int64_t first_dst, int64_t *src, int64_t *dst,
                int64_t *e_id);

typedef struct {
    int64_t *keys;
    uint64_t count;
} fdb_keys;

/* Replaces each key by its first position in `known`, to which it is added while there is capacity; or else by -1.
 * `known` needs one place to spare, and the capacity must be below 2^32 - 1. Returns the new count, or -errno. */
int64_t fdb_number_keys(int64_t *known, uint64_t known_count, uint64_t capacity, const fdb_keys *lists,
                        uint64_t list_count);

/* A relation between two node types. `like` has its graph, its rules, and the edges that no sample may draw. */
typedef struct {
    const fdb_hop *like;
    uint64_t source, destination;
    const int64_t *fanouts; /* one for each hop */
    /* At the last hop it draws nothing. Each node that has edges gets one from a stand-in instead, with the id -1. The
     * stand-in has that node's id, and follows the other nodes of the source's type and those of earlier routes. */
    int is_summarised;
} fdb_route;

typedef struct {
    const fdb_route *routes;
    const int64_t *node_counts;
    uint64_t route_count, type_count, hop_count;
    int disjoint; /* each seed starts a tree, with its own copies of the nodes; trees and ids must fit 63 bits together */
} fdb_walk;

typedef struct {
    uint64_t type;
    const int64_t *ids; /* in range */
    uint64_t count;
} fdb_seeds;

/* What one sample may not draw along one route. */
typedef struct {
    const int64_t *earliest, *latest; /* by tree; either may be NULL */
    const int64_t *banned; /* sources, then as many destinations, which are seeds; ascending by the latter, then the former */
    uint64_t ban_count;
} fdb_limits;

/* A walk gives the same sample as its hops would one by one. `words` has each type's ids and, if disjoint, their trees;
 * then each route's sources, destinations and edge ids. `sizes`, zero at first, gets each type's number of seeds and
 * of new nodes at each hop; then each route's number of edges at each hop. */
typedef struct {
    const fdb_walk *walk;
    uint64_t seed;
    const fdb_seeds *seeds; /* at most one for each type */
    uint64_t seeds_count;
    const fdb_limits *limits; /* one for each route */
    int64_t group_count;      /* unless it is zero, trees are given modulo this */
    int64_t *sizes;
    int64_t *words; /* NULL at first; fdb_sample_free frees it */
    uint64_t word_count;
} fdb_sample;
void fdb_sample_free(fdb_sample *sample);

#endif
