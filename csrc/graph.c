/* Neighbour sampling on a mapped CSC graph. A hop picks edge positions, then fetches them, then renames their
 * sources: three loops, so that each can prefetch its scattered reads. */
#include "internal.h"

enum { AHEAD = 16, FLOYD_LIMIT = 64 };

typedef struct {
    int64_t node;
    int64_t position; /* in n_id, plus one; zero marks a free bucket */
} bucket;

typedef struct {
    const fdb_graph *graph;
    fdb_sample *sample;
    uint64_t random;
    bucket *buckets;
    uint64_t bucket_mask;
} sampler;

void fdb_free(void *data) { free(data); }

static int reserve(fdb_vector *vector, uint64_t extra) {
    if (vector->data && vector->count + extra <= vector->capacity) return 0;
    uint64_t capacity = max_u64(max_u64(vector->count + extra, 2 * vector->capacity), 256);
    int64_t *data = realloc(vector->data, capacity * sizeof *data);
    if (!data) return -ENOMEM;
    vector->data = data;
    vector->capacity = capacity;
    return 0;
}

static int edges_of(sampler *self, const int64_t *nodes, uint64_t at, uint64_t count, uint64_t *first, uint64_t *degree) {
    const fdb_graph *graph = self->graph;
    const uint64_t *offsets = (const uint64_t *)graph->offsets->map;
    uint64_t node = (uint64_t)nodes[at];
    if (at + AHEAD < count && (uint64_t)nodes[at + AHEAD] < graph->node_count)
        __builtin_prefetch(&offsets[nodes[at + AHEAD]]);
    if (node >= graph->node_count) {
        self->sample->fault.value = nodes[at];
        return FDB_BAD_ID;
    }
    int status = check_mapped(graph->offsets, node * 8, 16, &self->sample->fault);
    if (status) return status;
    uint64_t low = offsets[node], high = offsets[node + 1];
    if (low > high || high > graph->edge_count)
        return fdb_fail(FDB_CORRUPT, graph->offsets, node * 8 / PAGE, &self->sample->fault);
    *first = low;
    *degree = high - low;
    return 0;
}

static inline int read_edge(sampler *self, uint64_t position, int64_t *src, int64_t *e_id) {
    const fdb_graph *graph = self->graph;
    uint64_t offset = position * 2 * graph->width;
    int status = check_mapped(graph->edges, offset, 1, &self->sample->fault); /* no edge crosses a page */
    if (status) return status;
    const void *edge = graph->edges->map + offset;
    *src = graph->width == 4 ? ((const uint32_t *)edge)[0] : ((const int64_t *)edge)[0];
    *e_id = graph->width == 4 ? ((const uint32_t *)edge)[1] : ((const int64_t *)edge)[1];
    return 0;
}

/* 1 if the edge at `position` is excluded, 0 if not, or an error. */
static int is_excluded(sampler *self, uint64_t position) {
    const fdb_sample *sample = self->sample;
    if (!sample->excluded_count) return 0;
    int64_t src, e_id;
    int status = read_edge(self, position, &src, &e_id);
    if (status) return status;
    uint64_t at = lower_bound((const uint64_t *)sample->excluded, sample->excluded_count, (uint64_t)e_id);
    return at < sample->excluded_count && sample->excluded[at] == e_id;
}

/* Draws up to `wanted` of a node's edges into `picks`, uniformly and without replacement. Returns how many. */
static int64_t pick(sampler *self, uint64_t first, uint64_t degree, uint64_t wanted, int64_t *picks) {
    if (wanted < degree && wanted <= FLOYD_LIMIT) { /* Floyd's algorithm, whose cost ignores the degree */
        int excluded = 0;
        for (uint64_t count = 0; count < wanted && !excluded; count++) {
            uint64_t last = degree - wanted + count;
            int64_t choice = (int64_t)(first + scale_below(next_random(&self->random), last + 1));
            bool taken = false;
            for (uint64_t i = 0; i < count; i++) taken |= picks[i] == choice;
            picks[count] = taken ? (int64_t)(first + last) : choice;
            excluded = is_excluded(self, (uint64_t)picks[count]);
        }
        if (excluded <= 0) return excluded ? excluded : (int64_t)wanted;
    }
    /* A reservoir. It is uniform over the allowed edges, and so is a draw above that hit none of the others. */
    uint64_t seen = 0;
    for (uint64_t position = first; position < first + degree && wanted; position++) {
        int excluded = is_excluded(self, position);
        if (excluded < 0) return excluded;
        if (excluded) continue;
        uint64_t place = seen < wanted ? seen : scale_below(next_random(&self->random), seen + 1);
        if (place < wanted) picks[place] = (int64_t)position;
        seen++;
    }
    return (int64_t)min_u64(seen, wanted);
}

/* Appends a sample of the edges into nodes[begin:end] to src and e_id. Each node's last position goes to `ends`
 * if there is one; otherwise each edge's node goes to dst. */
static int hop(sampler *self, const int64_t *nodes, uint64_t begin, uint64_t end, int64_t fanout, int64_t *ends) {
    fdb_sample *sample = self->sample;
    fdb_vector *src = &sample->src, *dst = &sample->dst, *e_id = &sample->e_id;
    int status;
    for (uint64_t at = begin; at < end; at++) {
        uint64_t first, degree;
        if ((status = edges_of(self, nodes, at, end, &first, &degree))) return status;
        uint64_t wanted = min_u64(degree, (uint64_t)fanout);
        if ((status = reserve(e_id, wanted)) || (!ends && (status = reserve(dst, wanted)))) return status;
        int64_t count = pick(self, first, degree, wanted, e_id->data + e_id->count);
        if (count < 0) return (int)count;
        e_id->count += (uint64_t)count;
        if (ends) ends[at] = (int64_t)e_id->count;
        else while (dst->count < e_id->count) dst->data[dst->count++] = (int64_t)at;
    }
    if ((status = reserve(src, e_id->count - src->count))) return status;
    for (uint64_t i = src->count; i < e_id->count; i++) { /* e_id holds positions until here */
        if (i + AHEAD < e_id->count)
            __builtin_prefetch(self->graph->edges->map + (uint64_t)e_id->data[i + AHEAD] * 2 * self->graph->width);
        if ((status = read_edge(self, (uint64_t)e_id->data[i], &src->data[i], &e_id->data[i]))) return status;
    }
    src->count = e_id->count;
    return 0;
}

static inline uint64_t home(const sampler *self, int64_t node) {
    return (uint64_t)node * 0x9E3779B97F4A7C15u >> 24 & self->bucket_mask;
}

static inline bucket *find(const sampler *self, int64_t node) {
    uint64_t at = home(self, node);
    while (self->buckets[at].position && self->buckets[at].node != node) at = (at + 1) & self->bucket_mask;
    return &self->buckets[at];
}

/* Turns the sources from `begin` on into positions in n_id, adding the nodes that are new. */
static int rename_sources(sampler *self, uint64_t begin) {
    fdb_vector *n_id = &self->sample->n_id, *src = &self->sample->src;
    uint64_t extra = min_u64(src->count - begin, self->graph->node_count), most = n_id->count + extra;
    if (reserve(n_id, extra)) return -ENOMEM;
    if (!self->buckets || most + most / 4 > self->bucket_mask) {
        free(self->buckets);
        self->bucket_mask = ((uint64_t)1 << bit_length(most + most / 4)) - 1;
        if (!(self->buckets = calloc(self->bucket_mask + 1, sizeof *self->buckets))) return -ENOMEM;
        for (uint64_t i = n_id->count; i--;) /* backwards, so that the first of repeated seeds wins */
            *find(self, n_id->data[i]) = (bucket){n_id->data[i], (int64_t)i + 1};
    }
    for (uint64_t i = begin; i < src->count; i++) {
        if (i + AHEAD < src->count) __builtin_prefetch(&self->buckets[home(self, src->data[i + AHEAD])]);
        if ((uint64_t)src->data[i] >= self->graph->node_count)
            return fdb_fail(FDB_CORRUPT, self->graph->edges, 0, &self->sample->fault);
        bucket *found = find(self, src->data[i]);
        if (!found->position) {
            n_id->data[n_id->count++] = src->data[i];
            *found = (bucket){src->data[i], (int64_t)n_id->count};
        }
        src->data[i] = found->position - 1;
    }
    return 0;
}

static int degrees(void *argument) {
    sampler *self = argument;
    fdb_sample *sample = self->sample;
    int status = 0;
    for (uint64_t at = 0, first; at < sample->node_count && !status; at++)
        status = edges_of(self, sample->nodes, at, sample->node_count, &first, (uint64_t *)&sample->counts[at]);
    return status;
}

static int one_hop(void *argument) {
    sampler *self = argument;
    fdb_sample *sample = self->sample;
    sample->counts[0] = 0;
    return hop(self, sample->nodes, 0, sample->node_count, sample->fanout[0], sample->counts + 1);
}

static int every_hop(void *argument) {
    sampler *self = argument;
    fdb_sample *sample = self->sample;
    fdb_vector *n_id = &sample->n_id;
    if (reserve(n_id, sample->node_count)) return -ENOMEM;
    while (n_id->count < sample->node_count) {
        int64_t node = sample->fault.value = sample->nodes[n_id->count];
        if ((uint64_t)node >= self->graph->node_count) return FDB_BAD_ID;
        n_id->data[n_id->count++] = node;
    }
    for (uint64_t i = 0, begin = 0; i < sample->hop_count; i++) {
        uint64_t end = n_id->count, edges = sample->src.count;
        int status = hop(self, n_id->data, begin, end, sample->fanout[i], NULL);
        if (status || (status = rename_sources(self, edges))) return status;
        sample->counts[2 * i] = (int64_t)(n_id->count - end);
        sample->counts[2 * i + 1] = (int64_t)(sample->src.count - edges);
        begin = end;
    }
    return 0;
}

static int run(const fdb_graph *graph, fdb_sample *sample, int (*body)(void *)) {
    uint64_t seed = sample->seed; /* mixed once, so that no simple pattern of seeds gives overlapping streams */
    sampler self = {.graph = graph, .sample = sample, .random = next_random(&seed)};
    int status = fdb_file_refresh(graph->offsets, &sample->fault);
    if (!status) status = fdb_file_refresh(graph->edges, &sample->fault);
    if (!status) status = fdb_guarded(body, &self, &sample->fault);
    free(self.buckets);
    return status;
}

int fdb_graph_degree(const fdb_graph *graph, fdb_sample *sample) { return run(graph, sample, degrees); }
int fdb_graph_neighbors(const fdb_graph *graph, fdb_sample *sample) { return run(graph, sample, one_hop); }
int fdb_graph_sample(const fdb_graph *graph, fdb_sample *sample) { return run(graph, sample, every_hop); }
