/* A whole sample in one operation: hop by hop from the seeds, over any number of node and edge types. */
#include "sampling/internal.h"

typedef struct {
    int64_t *items;
    uint64_t count, capacity;
} list;

/* In a disjoint sample a node's key is `tree << shift | id`. Otherwise it is the id. */
typedef struct {
    list keys;
    uint64_t shift, frontier; /* the nodes from `frontier` on draw next */
    uint64_t stand_in_count;  /* they have no keys */
} found_nodes;

typedef struct {
    list src, dst, e_id;
    uint64_t numbered; /* the sources from here on are still keys, or else stand-ins */
} found_edges;

typedef struct {
    fdb_sample *sample;
    fdb_reader *reader;
    fdb_job *job;
    uint64_t random;
    found_nodes *nodes;
    found_edges *edges;
    fdb_keys *unnumbered; /* one for each route */
    growing_memory by_place, pairs;
} walker;

static bool make_room(list *self, uint64_t more) {
    if (self->count + more < self->capacity) return true;
    int64_t *items = realloc(self->items, 8 * (self->count + more + 1));
    if (!items) return false;
    self->items = items;
    self->capacity = self->count + more + 1;
    return true;
}

static bool make_room_for_edges(found_edges *edges, uint64_t more) {
    return make_room(&edges->src, more) && make_room(&edges->dst, more) && make_room(&edges->e_id, more);
}

static inline int64_t id_of(const found_nodes *nodes, int64_t key) { return key & (((int64_t)1 << nodes->shift) - 1); }

/* Points the hop at its frontier, and at room for all that it holds for each node. */
static int begin_hop(walker *self, uint64_t number, fdb_hop *hop) {
    enum { WORDS_BY_PLACE = 8 }; /* from `ids` to `indptr` below */
    const fdb_walk *walk = self->sample->walk;
    const fdb_limits *limits = &self->sample->limits[number];
    const found_nodes *nodes = &self->nodes[walk->routes[number].destination];
    const int64_t *keys = nodes->keys.items + nodes->frontier;
    uint64_t count = hop->count, span_words = 2 * (hop->graph->level_count + hop->graph->removed_count - 1);
    int64_t *ids = reserve(&self->by_place, sizeof *ids * ((WORDS_BY_PLACE + span_words) * count + 1));
    if (!ids) return -ENOMEM;
    int64_t *earliest = ids + count;
    int64_t *latest = earliest + count;
    int64_t *bans = latest + count;
    int64_t *counts = bans + 2 * count;
    int64_t *states = counts + count;
    int64_t *indptr = states + count;
    hop->nodes = ids;
    hop->counts = counts;
    hop->states = (uint64_t *)states;
    hop->indptr = indptr;
    hop->spans = span_words ? indptr + count + 1 : NULL;
    hop->earliest = limits->earliest ? earliest : NULL;
    hop->latest = limits->latest ? latest : NULL;
    /* The ends of a banned pair are seeds, so only a disjoint sample meets them again. */
    bool has_bans = limits->ban_count && (walk->disjoint || !nodes->frontier);
    hop->bans = has_bans ? bans : NULL;
    hop->banned = limits->banned;
    const uint64_t *banned_dst = has_bans ? (const uint64_t *)limits->banned + limits->ban_count : NULL;
    for (uint64_t i = 0; i < count; i++) {
        ids[i] = id_of(nodes, keys[i]);
        if (limits->earliest) earliest[i] = limits->earliest[keys[i] >> nodes->shift];
        if (limits->latest) latest[i] = limits->latest[keys[i] >> nodes->shift];
        if (!has_bans) continue;
        uint64_t first = lower_bound(banned_dst, limits->ban_count, (uint64_t)ids[i]);
        bool is_banned = first < limits->ban_count && banned_dst[first] == (uint64_t)ids[i];
        bans[2 * i] = (int64_t)first;
        bans[2 * i + 1] = (int64_t)(is_banned ? lower_bound(banned_dst, limits->ban_count, (uint64_t)ids[i] + 1) : first);
    }
    return 0;
}

/* An edge for each node of the hop that has any. `place_stand_ins` gives them their sources. */
static int add_summary_edges(found_edges *edges, const fdb_hop *hop, uint64_t first_dst) {
    if (!make_room_for_edges(edges, hop->count)) return -ENOMEM;
    for (uint64_t i = 0; i < hop->count; i++) {
        if (!hop->counts[i]) continue;
        edges->dst.items[edges->dst.count++] = (int64_t)(first_dst + i);
        edges->e_id.items[edges->e_id.count++] = -1;
    }
    return 0;
}

/* Adds one hop's edges to a route's, with keys for their sources. */
static int draw(walker *self, uint64_t number, int64_t fanout, bool is_last) {
    const fdb_walk *walk = self->sample->walk;
    const fdb_route *route = &walk->routes[number];
    const found_nodes *parents = &self->nodes[route->destination];
    fdb_hop hop = *route->like;
    hop.count = parents->keys.count - parents->frontier;
    if (!fanout || !hop.count) return 0;
    hop.rules.fanout = fanout;
    if (fanout < 0) hop.rules.replace = hop.rules.takes_last = hop.reads_all = 0;
    int status = begin_hop(self, number, &hop);
    if (!status) status = fdb_run_hop(self->reader, &hop, self->job); /* counts, since it has no pairs yet */
    if (status) return status;
    if (is_last && route->is_summarised) return add_summary_edges(&self->edges[number], &hop, parents->frontier);

    int64_t end = (int64_t)hop.count;
    status = fdb_plan_draws(hop.counts, &end, 1, &hop.rules, &self->random, (int64_t *)hop.indptr, (uint64_t *)hop.states);
    uint64_t most = (uint64_t)hop.indptr[end];
    if (status || most > (uint64_t)1 << FDB_DRAW_BITS) return FDB_TOO_MANY;
    found_edges *edges = &self->edges[number];
    hop.pairs = reserve(&self->pairs, 2 * hop.graph->width * most);
    if (!hop.pairs || !make_room_for_edges(edges, most)) return -ENOMEM;
    status = fdb_run_hop(self->reader, &hop, self->job);
    if (status) return status;

    uint64_t first = edges->src.count, count = 0;
    int64_t *src = edges->src.items + first, *dst = edges->dst.items + first;
    if (fdb_collect(&hop, 0, hop.count, (int64_t)parents->frontier, src, dst, edges->e_id.items + first)) {
        self->job->fault.value = (int64_t)number;
        return FDB_BAD_EDGE;
    }
    for (uint64_t i = 0; i < hop.count; i++) count += (uint64_t)hop.counts[i];
    for (uint64_t i = 0; walk->disjoint && i < count; i++)
        src[i] |= parents->keys.items[dst[i]] >> parents->shift << self->nodes[route->source].shift;
    edges->src.count = edges->dst.count = edges->e_id.count = first + count;
    return 0;
}

/* Adds the nodes of one type that the hop found, and replaces their keys in the edges by their positions. */
static int number_nodes(walker *self, uint64_t type) {
    const fdb_walk *walk = self->sample->walk;
    found_nodes *nodes = &self->nodes[type];
    uint64_t list_count = 0, most = 0;
    for (uint64_t i = 0; i < walk->route_count; i++) {
        found_edges *edges = &self->edges[i];
        if (walk->routes[i].source != type || edges->numbered == edges->src.count) continue;
        self->unnumbered[list_count++] = (fdb_keys){edges->src.items + edges->numbered, edges->src.count - edges->numbered};
        most += edges->src.count - edges->numbered;
        edges->numbered = edges->src.count;
    }
    nodes->frontier = nodes->keys.count;
    if (!most) return 0;
    if (!walk->disjoint) most = min_u64(most, (uint64_t)walk->node_counts[type]);
    if (!make_room(&nodes->keys, most)) return -ENOMEM;
    int64_t count = fdb_number_keys(nodes->keys.items, nodes->frontier, nodes->frontier + most, self->unnumbered, list_count);
    if (count < 0) return (int)count;
    nodes->keys.count = (uint64_t)count;
    return 0;
}

/* Once the last hop's nodes are numbered. */
static void place_stand_ins(walker *self) {
    const fdb_walk *walk = self->sample->walk;
    for (uint64_t i = 0; i < walk->route_count; i++) {
        found_edges *edges = &self->edges[i];
        found_nodes *nodes = &self->nodes[walk->routes[i].source];
        while (edges->src.count < edges->dst.count)
            edges->src.items[edges->src.count++] = (int64_t)(nodes->keys.count + nodes->stand_in_count++);
    }
    for (uint64_t type = 0; type < walk->type_count; type++)
        self->sample->sizes[(type + 1) * (walk->hop_count + 1) - 1] += (int64_t)self->nodes[type].stand_in_count;
}

static int plant_seeds(walker *self) {
    const fdb_sample *sample = self->sample;
    const fdb_walk *walk = sample->walk;
    for (uint64_t type = 0; type < walk->type_count; type++)
        self->nodes[type].shift = (uint64_t)bit_length((uint64_t)walk->node_counts[type]);
    int64_t tree = 0;
    for (const fdb_seeds *seeds = sample->seeds; seeds < sample->seeds + sample->seeds_count; seeds++) {
        found_nodes *nodes = &self->nodes[seeds->type];
        if (!make_room(&nodes->keys, seeds->count)) return -ENOMEM;
        for (uint64_t i = 0; i < seeds->count; i++, tree += walk->disjoint)
            nodes->keys.items[nodes->keys.count++] = tree << nodes->shift | seeds->ids[i];
        sample->sizes[seeds->type * (walk->hop_count + 1)] = (int64_t)seeds->count;
    }
    return 0;
}

static int64_t *append(int64_t *out, const list *from) {
    if (from->count) memcpy(out, from->items, 8 * from->count);
    return out + from->count;
}

static inline int64_t field_of(const fdb_sample *sample, const found_nodes *nodes, int64_t key, bool is_tree) {
    if (!is_tree) return id_of(nodes, key);
    return sample->group_count ? (key >> nodes->shift) % sample->group_count : key >> nodes->shift;
}

/* The ids, or the trees, of one type's nodes and stand-ins. */
static inline int64_t *append_nodes(int64_t *out, const walker *self, uint64_t type, bool are_trees) {
    const fdb_walk *walk = self->sample->walk;
    const found_nodes *nodes = &self->nodes[type];
    for (uint64_t i = 0; i < nodes->keys.count; i++) *out++ = field_of(self->sample, nodes, nodes->keys.items[i], are_trees);
    for (uint64_t route = 0; route < walk->route_count; route++) {
        const found_edges *edges = &self->edges[route];
        const found_nodes *owners = &self->nodes[walk->routes[route].destination];
        for (uint64_t i = edges->numbered; walk->routes[route].source == type && i < edges->dst.count; i++)
            *out++ = field_of(self->sample, owners, owners->keys.items[edges->dst.items[i]], are_trees);
    }
    return out;
}

static int write_out(walker *self) {
    fdb_sample *sample = self->sample;
    const fdb_walk *walk = sample->walk;
    uint64_t count = 0;
    for (const found_nodes *nodes = self->nodes; nodes < self->nodes + walk->type_count; nodes++)
        count += (nodes->keys.count + nodes->stand_in_count) * (walk->disjoint ? 2 : 1);
    for (uint64_t i = 0; i < walk->route_count; i++) count += 3 * self->edges[i].src.count;
    int64_t *out = sample->words = malloc(8 * count + 8);
    if (!out) return -ENOMEM;
    sample->word_count = count;
    for (uint64_t type = 0; type < walk->type_count; type++) {
        out = append_nodes(out, self, type, false);
        if (walk->disjoint) out = append_nodes(out, self, type, true);
    }
    for (const found_edges *edges = self->edges; edges < self->edges + walk->route_count; edges++)
        out = append(append(append(out, &edges->src), &edges->dst), &edges->e_id);
    return 0;
}

static int take_hops(walker *self) {
    const fdb_walk *walk = self->sample->walk;
    int64_t *node_sizes = self->sample->sizes, *edge_sizes = node_sizes + walk->type_count * (walk->hop_count + 1);
    int status = plant_seeds(self);
    for (uint64_t hop = 0; hop < walk->hop_count && !status; hop++) {
        for (uint64_t i = 0; i < walk->route_count && !status; i++) {
            status = draw(self, i, walk->routes[i].fanouts[hop], hop + 1 == walk->hop_count);
            edge_sizes[i * walk->hop_count + hop] = (int64_t)(self->edges[i].dst.count - self->edges[i].numbered);
        }
        for (uint64_t i = 0; i < walk->type_count && !status; i++) {
            status = number_nodes(self, i);
            node_sizes[i * (walk->hop_count + 1) + hop + 1] = (int64_t)(self->nodes[i].keys.count - self->nodes[i].frontier);
        }
    }
    if (status) return status;
    place_stand_ins(self);
    return write_out(self);
}

int fdb_run_walk(fdb_reader *reader, fdb_sample *sample, fdb_job *job) {
    const fdb_walk *walk = sample->walk;
    walker self = {.sample = sample, .reader = reader, .job = job, .random = sample->seed,
                   .nodes = calloc(walk->type_count + 1, sizeof *self.nodes),
                   .edges = calloc(walk->route_count + 1, sizeof *self.edges),
                   .unnumbered = calloc(walk->route_count + 1, sizeof *self.unnumbered)};
    fdb_mix(&self.random, 1);
    int status = self.nodes && self.edges && self.unnumbered ? take_hops(&self) : -ENOMEM;
    for (uint64_t i = 0; self.nodes && i < walk->type_count; i++) free(self.nodes[i].keys.items);
    for (uint64_t i = 0; self.edges && i < walk->route_count; i++) {
        free(self.edges[i].src.items);
        free(self.edges[i].dst.items);
        free(self.edges[i].e_id.items);
    }
    free(self.nodes);
    free(self.edges);
    free(self.unnumbered);
    free(self.by_place.data);
    free(self.pairs.data);
    return status;
}

void fdb_sample_free(fdb_sample *sample) { free(sample->words); }
