/* One hop: finding each node's edges in a graph's levels, and drawing from them while reading as few as the rules allow. */
#include "sampling/internal.h"

enum {
    AHEAD_NODES = 8,                 /* of prefetching */
    NEAR_BYTES = 4 * FDB_PAGE_BYTES, /* a span this short is read whole from disk */
    PROBES = 8,                      /* how many places a step of a search looks at together */
    FEW_EDGES = 48,                  /* so few are quicker to read whole than to search or to try at random */
    HUB_EDGES = 4096,                /* a node with more is a hub */
    MOST_SKIPS = 2048,               /* the drawn or hidden edges that a weighted draw steps over */
    SPARE_TRIES = 16,                /* of a weighted draw, beyond two for each edge */
    SKIPS_PER_READ = 16              /* stepping over so many costs as much as reading one edge */
};
#define LEAST_WEIGHT_SHARE 1e-9 /* with less of the weight left, rounding could matter */

typedef struct {
    uint64_t first, end;
} span;

typedef struct {
    double weight, before; /* `before` sums the weights of the node's earlier edges in this level */
} share;

typedef struct {
    visitor base;
    const fdb_hop *hop;
    const fdb_graph *graph;
    copier copies;
    growing_memory picks, candidates, workspace;
    /* The node in hand. */
    span spans[FDB_MAX_LEVELS];
    uint64_t stored, removed;
    span bans;
    int64_t spared_before; /* the bans spare the edges that are earlier than this */
    uint8_t *pairs;
    uint64_t slots; /* the room there */
} hopper;

static inline const void *item(hopper *self, const fdb_column *column, uint64_t at, uint64_t nbytes) {
    return bytes_at(&self->base.pages, column, at * nbytes);
}

static inline const void *pair_at(hopper *self, const fdb_level *level, uint64_t at) {
    return item(self, &level->edges, at, 2 * self->graph->width);
}

static inline const share *share_at(hopper *self, const fdb_level *level, uint64_t at) {
    return item(self, &level->weights, at, sizeof(share));
}

static inline bool missed(const hopper *self) { return self->base.pages.missed; }

/* From disk, asks for all of a short span at once, which spares a round of reads for each step of a search. */
static inline void want_near(hopper *self, const fdb_column *column, span within, uint64_t nbytes) {
    if (!self->base.pages.pool || within.first == within.end || (within.end - within.first) * nbytes > NEAR_BYTES) return;
    for (uint64_t page = within.first * nbytes / PAGE; page * PAGE < within.end * nbytes; page++)
        bytes_at(&self->base.pages, column, page * PAGE);
}

/* What the first steps of a binary search will read, so that they do not wait one after another. */
static inline void prefetch_across(const uint8_t *bytes, uint64_t nbytes) {
    for (uint64_t at = 0, step = max_u64(LINE_BYTES, nbytes / PROBES); at < nbytes; at += step) __builtin_prefetch(bytes + at);
}

/* The first position whose id, the last of the `per_item` there, is above `key`. */
static inline uint64_t first_above(hopper *self, const fdb_column *column, span within, uint64_t width, uint64_t per_item,
                                   int64_t key) {
    uint64_t first = within.first, count = within.end - first;
    while (count && !missed(self)) {
        uint64_t half = count / 2;
        bool is_below = load_id(item(self, column, first + half, width * per_item), per_item - 1, width) <= key;
        first += is_below ? count - half : 0;
        count = half;
    }
    return first;
}

static inline uint64_t place_of(const fdb_hop *hop, uint64_t at) { return hop->places ? (uint64_t)hop->places[at] : at; }

static inline span within_bucket(hopper *self, const fdb_level *level, span bucket, int64_t node) {
    uint64_t width = self->graph->width;
    if (bucket.end - bucket.first > PROBES) {
        bucket.end = first_above(self, &level->nodes, bucket, width, 1, node);
        return (span){first_above(self, &level->nodes, bucket, width, 1, node - 1), bucket.end};
    }
    span found = {bucket.first, bucket.first};
    for (uint64_t at = bucket.first; at < bucket.end; at++) {
        int64_t other = load_id(item(self, &level->nodes, at, width), 0, width);
        found.first += other < node;
        found.end += other <= node;
    }
    return found;
}

/* The first level whose spans counting keeps for drawing. The lowest is quick to search again, unless that reads it. */
static inline uint64_t first_kept(const hopper *self) { return !(self->base.pages.pool && self->graph->levels->offsets.file); }

/* How many levels a visit looks its node up in. */
static inline uint64_t searched(const hopper *self) {
    return self->hop->spans && self->hop->pairs ? first_kept(self) : self->graph->level_count + self->graph->removed_count;
}

static inline void set_span(hopper *self, uint64_t level, span found) {
    self->spans[level] = found;
    if (level < self->graph->level_count) self->stored += found.end - found.first;
    else self->removed += found.end - found.first;
}

static inline void locate(hopper *self, uint64_t at) {
    const fdb_hop *hop = self->hop;
    const fdb_graph *graph = self->graph;
    uint64_t node = (uint64_t)hop->nodes[at], all = graph->level_count + graph->removed_count, count = searched(self);
    uint64_t lowest = first_kept(self);
    span *kept = hop->spans ? (span *)hop->spans + place_of(hop, at) * (all - lowest) : NULL;
    self->stored = self->removed = 0;
    for (uint64_t i = count; i < all; i++) set_span(self, i, kept[i - lowest]);
    for (uint64_t i = 0; i < count; i++) {
        const fdb_level *level = &graph->levels[i];
        uint64_t bucket = node >> level->shift;
        span found = {0, 0};
        if (bucket < level->bucket_count && !level->offsets.file) {
            found = (span){bucket, bucket + 1};
        } else if (bucket < level->bucket_count) {
            found.first = *(const uint64_t *)item(self, &level->offsets, bucket, 8);
            found.end = *(const uint64_t *)item(self, &level->offsets, bucket + 1, 8);
            if (missed(self)) continue;
            if (found.first > found.end || found.end > level->edge_count) {
                pager *pages = &self->base.pages;
                fdb_give_up(pages, fdb_fail(FDB_CORRUPT, level->offsets.file, bucket * 8 / PAGE, &pages->job->fault));
                return;
            }
        }
        if (level->shift) found = within_bucket(self, level, found, (int64_t)node);
        if (i >= lowest && kept) kept[i - lowest] = found;
        set_span(self, i, found);
    }
}

/* In two steps: the offsets of a later node, and what those of a nearer one point at. These reads are only hints. */
static inline void prefetch_levels(const hopper *self, uint64_t at) {
    const fdb_hop *hop = self->hop;
    const fdb_graph *graph = self->graph;
    if (self->base.pages.pool || at + 2 * AHEAD_NODES >= hop->count) return;
    for (const fdb_level *level = graph->levels; level < graph->levels + searched(self); level++) {
        if (!level->offsets.file) continue;
        const uint64_t *offsets = (const uint64_t *)level->offsets.file->map;
        uint64_t near = (uint64_t)hop->nodes[at + AHEAD_NODES] >> level->shift;
        const uint64_t *far = offsets + min_u64((uint64_t)hop->nodes[at + 2 * AHEAD_NODES] >> level->shift, level->bucket_count);
        __builtin_prefetch(far);
        __builtin_prefetch(far + 1);
        if (near >= level->bucket_count || !(level->shift || level->times.file || level->weights.file)) continue;
        uint64_t first = min_u64(offsets[near], level->edge_count), end = min_u64(offsets[near + 1], level->edge_count);
        if (level->shift) __builtin_prefetch(level->nodes.file->map + first * graph->width);
        if (level->shift || !hop->pairs || first >= end) continue;
        if (level->times.file) prefetch_across(level->times.file->map + first * 8, (end - first) * 8);
        if (level->weights.file) prefetch_across(level->weights.file->map + first * 16, (end - first) * 16);
    }
}

/* In a hub, each step reads several times that do not depend on each other, and so arrive together. */
static inline uint64_t first_later(hopper *self, const fdb_column *times, span within, int64_t time) {
    for (uint64_t step; (step = (within.end - within.first) / PROBES) && !missed(self);) {
        uint64_t passed = 0;
        for (uint64_t i = 1; i < PROBES; i++) passed += *(const int64_t *)item(self, times, within.first + i * step, 8) <= time;
        within.first += passed * step;
        within.end = passed == PROBES - 1 ? within.end : within.first + step;
    }
    uint64_t end = within.first;
    for (uint64_t at = within.first; at < within.end && !missed(self); at++) end += *(const int64_t *)item(self, times, at, 8) <= time;
    return end;
}

static void keep_times(hopper *self, uint64_t place) {
    const fdb_hop *hop = self->hop;
    self->stored = 0;
    for (uint64_t i = 0; i < self->graph->level_count; i++) {
        const fdb_column *times = &self->graph->levels[i].times;
        span *within = &self->spans[i];
        want_near(self, times, *within, 8);
        within->end = first_later(self, times, *within, hop->latest[place]);
        if (hop->earliest && hop->earliest[place] > INT64_MIN)
            within->first = first_later(self, times, *within, hop->earliest[place] - 1);
        self->stored += within->end - within->first;
    }
}

static inline bool holds(const int64_t *ids, span within, int64_t id) {
    uint64_t count = within.end - within.first;
    if (!count) return false;
    uint64_t at = lower_bound((const uint64_t *)ids + within.first, count, (uint64_t)id);
    return at < count && ids[within.first + at] == id;
}

static inline bool may_hide(const hopper *self) {
    return self->removed || self->hop->excluded_count || self->hop->mask_count || self->bans.first < self->bans.end;
}

static bool is_in_mask(hopper *self, const fdb_source *mask, uint64_t e_id) {
    if (e_id >= mask->row_count) return true; /* fdb_collect reports it */
    if (e_id < mask->hot_rows) return mask->hot[e_id];
    uint64_t row = patched_row(mask, e_id);
    const fdb_piece *piece = find_piece(mask, row);
    uint64_t offset = row_offset(piece, row, 1);
    int status = check_mapped(piece->file, offset, 1, &self->base.pages.job->fault);
    if (status) fdb_give_up(&self->base.pages, status);
    return !status && piece->file->map[offset];
}

static bool is_hidden(hopper *self, const fdb_level *level, uint64_t at) {
    const fdb_hop *hop = self->hop;
    const fdb_graph *graph = self->graph;
    const void *pair = pair_at(self, level, at);
    int64_t e_id = load_id(pair, 1, graph->width);
    if (holds(hop->excluded, (span){0, hop->excluded_count}, e_id)) return true;
    if (holds(hop->banned, self->bans, load_id(pair, 0, graph->width)) &&
        (!hop->spares_earlier || *(const int64_t *)item(self, &level->times, at, 8) >= self->spared_before))
        return true;
    bool is_allowed = !hop->mask_count;
    for (uint64_t i = 0; i < hop->mask_count && !is_allowed; i++) is_allowed = is_in_mask(self, hop->masks[i], (uint64_t)e_id);
    if (!is_allowed) return true;
    for (uint64_t i = graph->level_count; self->removed && i < graph->level_count + graph->removed_count; i++) {
        uint64_t end = first_above(self, &graph->levels[i].edges, self->spans[i], graph->width, 2, e_id);
        if (end > self->spans[i].first && load_id(pair_at(self, &graph->levels[i], end - 1), 1, graph->width) == e_id)
            return true;
    }
    return false;
}

static inline bool reads_all(const hopper *self) { return self->hop->reads_all && self->stored <= HUB_EDGES; }

static void count_edges(visitor *base, uint64_t at) {
    hopper *self = (hopper *)base;
    prefetch_levels(self, at);
    locate(self, at);
    uint64_t count = self->hop->firsts ? self->stored : self->stored - min_u64(self->removed, self->stored);
    if (reads_all(self)) count = 0;
    for (uint64_t i = 0; reads_all(self) && !missed(self) && i < self->graph->level_count; i++)
        for (uint64_t edge = self->spans[i].first; edge < self->spans[i].end; edge++)
            count += !is_hidden(self, &self->graph->levels[i], edge);
    self->hop->counts[place_of(self->hop, at)] = (int64_t)count;
}

static inline bool was_drawn(const hopper *self, uint64_t done, int64_t e_id) {
    for (uint64_t i = 0; i < done; i++)
        if (load_id(self->pairs, 2 * i + 1, self->graph->width) == e_id) return true;
    return false;
}

static uint64_t draw_none(hopper *self, int status) {
    fdb_give_up(&self->base.pages, status);
    return 0;
}

/* The way that always works: read the allowed edges, or only each level's latest, and choose. `done` are drawn already. */
static uint64_t draw_from_all(hopper *self, uint64_t done, uint64_t random) {
    const fdb_graph *graph = self->graph;
    fdb_rules rules = self->hop->rules;
    uint64_t width = graph->width, count = 0, most = rules.takes_last ? (uint64_t)rules.fanout : UINT64_MAX;
    uint64_t capacity = min_u64(self->stored, min_u64(most, self->stored) * graph->level_count);
    fdb_edge *edges = reserve(&self->candidates, capacity * sizeof *edges);
    if (!edges) return draw_none(self, -ENOMEM);
    bool hides = may_hide(self);
    for (uint64_t i = 0; i < graph->level_count; i++) {
        const fdb_level *level = &graph->levels[i];
        span within = self->spans[i];
        for (uint64_t step = 0, taken = 0; step < within.end - within.first && taken < most; step++) {
            uint64_t at = rules.takes_last ? within.end - 1 - step : within.first + step;
            const void *pair = pair_at(self, level, at);
            fdb_edge edge = {load_id(pair, 0, width), load_id(pair, 1, width), 0, 1};
            if (rules.takes_last) edge.time = *(const int64_t *)item(self, &level->times, at, 8);
            if (rules.is_weighted) edge.weight = share_at(self, level, at)->weight;
            bool is_out = !(edge.weight > 0) || (hides && is_hidden(self, level, at)) ||
                          (!rules.replace && was_drawn(self, done, edge.e_id));
            if (is_out && !missed(self)) continue;
            edges[count++] = edge;
            taken++;
        }
    }
    if (missed(self)) return 0;
    rules.fanout = (int64_t)(self->slots - done);
    if (!reads_all(self)) random = next_random(&random); /* apart from a draw that was given up */
    int64_t drawn = fdb_choose(edges, count, &rules, random, &self->workspace, self->pairs + 2 * width * done, width);
    if (drawn < 0) return draw_none(self, (int)drawn);
    return done + (uint64_t)drawn;
}

/* The level of the node's stored edge number `*at`, which becomes its position there. */
static inline const fdb_level *level_of(const hopper *self, uint64_t *at) {
    uint64_t i = 0;
    for (; *at >= self->spans[i].end - self->spans[i].first; i++) *at -= self->spans[i].end - self->spans[i].first;
    *at += self->spans[i].first;
    return &self->graph->levels[i];
}

/* Tries random edges until `wanted` are drawn, or until reading them all would have been as quick. From disk, a visit
 * that lacks a page goes on for as long again, to ask for the pages of its later tries too. */
static uint64_t draw_the_rest(hopper *self, uint64_t done, uint64_t wanted, uint64_t random) {
    uint64_t width = self->graph->width, most_tries = self->stored <= FEW_EDGES ? 0 : self->stored / 2;
    random = next_random(&random); /* apart from the next node's numbers */
    for (uint64_t tries = 0; done < wanted && tries < most_tries; tries++) {
        uint64_t at = scale_below(next_random(&random), self->stored);
        const fdb_level *level = level_of(self, &at);
        const void *pair = pair_at(self, level, at);
        bool is_out = is_hidden(self, level, at) || (!self->hop->rules.replace && was_drawn(self, done, load_id(pair, 1, width)));
        if (missed(self)) most_tries = min_u64(most_tries, 2 * tries + wanted);
        else if (!is_out) memcpy(self->pairs + 2 * width * done++, pair, 2 * width);
    }
    return done == wanted || missed(self) ? done : draw_from_all(self, done, random);
}

/* The picks that are not hidden are uniform over the allowed edges, so they stay, and only the others are replaced. */
static inline uint64_t draw_uniform(hopper *self, uint64_t wanted, uint64_t random) {
    const fdb_graph *graph = self->graph;
    uint64_t pair_bytes = 2 * graph->width, *picks = reserve(&self->picks, 8 * wanted);
    if (!picks) return draw_none(self, -ENOMEM);
    for (uint64_t i = 0; i < graph->level_count; i++)
        if (self->spans[i].end - self->spans[i].first <= FEW_EDGES)
            want_near(self, &graph->levels[i].edges, self->spans[i], pair_bytes);
    if (missed(self)) return 0;
    pick_uniform(self->stored, wanted, self->hop->rules.replace, &random, picks);
    bool hides = may_hide(self);
    uint64_t done = 0;
    for (uint64_t i = 0; i < wanted; i++) {
        const fdb_level *level = level_of(self, &picks[i]);
        const void *pair = pair_at(self, level, picks[i]);
        __builtin_prefetch(pair);
        if (!hides) copy_row(&self->copies, self->pairs + done++ * pair_bytes, pair);
        else if (!is_hidden(self, level, picks[i])) memcpy(self->pairs + done++ * pair_bytes, pair, pair_bytes);
    }
    return done == wanted || missed(self) ? done : draw_the_rest(self, done, wanted, random);
}

/* The allowed edges among the next `slots` that are stored, from number `first` on. */
static uint64_t list_edges(hopper *self, uint64_t first) {
    uint64_t pair_bytes = 2 * self->graph->width, done = 0;
    bool hides = may_hide(self);
    for (uint64_t number = first; number < min_u64(first + self->slots, self->stored); number++) {
        uint64_t at = number;
        const fdb_level *level = level_of(self, &at);
        const void *pair = pair_at(self, level, at);
        if (!hides || !is_hidden(self, level, at)) memcpy(self->pairs + done++ * pair_bytes, pair, pair_bytes);
    }
    return done;
}

/* The last edge of the span whose share starts at or below `target`. */
static inline uint64_t edge_at_weight(hopper *self, const fdb_level *level, span within, double target) {
    uint64_t first = within.first;
    for (uint64_t count = within.end - first; count > 1 && !missed(self);) {
        uint64_t half = count / 2;
        first += share_at(self, level, first + half)->before <= target ? half : 0;
        count -= half;
    }
    return first;
}

typedef struct {
    double start, length;
    const void *pair;
} skip;

/* The edges' weights lie end to end on a line. Each draw takes a point on what is left of it, by skipping the stretches
 * that are drawn or hidden. Where rounding could matter, the remaining draws read the whole neighbourhood. */
static uint64_t draw_weighted(hopper *self, uint64_t wanted, uint64_t random) {
    const fdb_graph *graph = self->graph;
    bool replace = self->hop->rules.replace;
    skip skips[MOST_SKIPS];
    double bases[FDB_MAX_LEVELS], starts[FDB_MAX_LEVELS + 1], scale = 0;
    starts[0] = 0;
    for (uint64_t i = 0; i < graph->level_count; i++) {
        const fdb_level *level = &graph->levels[i];
        span within = self->spans[i];
        want_near(self, &level->weights, within, sizeof(share));
        want_near(self, &level->edges, within, 2 * graph->width);
        share last = within.first < within.end ? *share_at(self, level, within.end - 1) : (share){0, 0};
        bases[i] = within.first < within.end ? share_at(self, level, within.first)->before : 0;
        starts[i + 1] = starts[i] + (last.before + last.weight - bases[i]);
        scale += last.before + last.weight;
    }
    double left = starts[graph->level_count];
    uint64_t done = 0, skip_count = 0;
    for (uint64_t tries = 2 * wanted + SPARE_TRIES; done < wanted; tries--) {
        if (missed(self)) return 0;
        if (!tries || skip_count == MOST_SKIPS || !(left > LEAST_WEIGHT_SHARE * scale)) return draw_from_all(self, done, random);
        double point = random_share(&random) * left;
        uint64_t after = 0, i = 0;
        for (; after < skip_count && skips[after].start <= point; after++) point += skips[after].length;
        while (i + 1 < graph->level_count && point >= starts[i + 1]) i++;
        const fdb_level *level = &graph->levels[i];
        if (self->spans[i].first == self->spans[i].end) continue;
        uint64_t at = edge_at_weight(self, level, self->spans[i], point - starts[i] + bases[i]);
        if (missed(self)) return 0;
        share hit = *share_at(self, level, at);
        const void *pair = pair_at(self, level, at);
        bool is_repeat = false;
        for (uint64_t other = 0; other < skip_count; other++) is_repeat |= skips[other].pair == pair;
        if (is_repeat || !(hit.weight > 0)) continue;
        bool is_out = may_hide(self) && is_hidden(self, level, at);
        tries += is_out;
        if (!is_out) memcpy(self->pairs + 2 * graph->width * done++, pair, 2 * graph->width);
        if (replace && !is_out) continue;
        memmove(skips + after + 1, skips + after, (skip_count++ - after) * sizeof *skips);
        skips[after] = (skip){.start = starts[i] + (hit.before - bases[i]), .length = hit.weight, .pair = pair};
        left -= hit.weight;
    }
    return done;
}

/* Takes the quickest way that the rules allow, and returns how many it drew. `live` counts the edges not removed. */
static inline uint64_t draw_for_node(hopper *self, uint64_t place, uint64_t live, bool is_exact, uint64_t random) {
    const fdb_hop *hop = self->hop;
    const fdb_rules *rules = &hop->rules;
    uint64_t wanted = wanted_of(self->stored, rules);
    if (!self->slots || !wanted) return 0;
    if (hop->firsts) return list_edges(self, (uint64_t)hop->firsts[place]);
    bool takes_all = !rules->replace && wanted == self->stored;
    bool takes_all_live = !rules->replace && self->slots == live;
    if (is_exact || rules->takes_last || (may_hide(self) && (takes_all || takes_all_live))) return draw_from_all(self, 0, random);
    if (!rules->is_weighted) return draw_uniform(self, wanted, random);
    bool skips_many = !rules->replace && wanted > self->stored / wanted * SKIPS_PER_READ;
    if (self->stored <= FEW_EDGES || takes_all || skips_many) return draw_from_all(self, 0, random);
    return draw_weighted(self, wanted, random);
}

static void draw_edges(visitor *base, uint64_t at) {
    hopper *self = (hopper *)base;
    const fdb_hop *hop = self->hop;
    const fdb_rules *rules = &hop->rules;
    prefetch_levels(self, at);
    if (hop->places && at + AHEAD_NODES < hop->count) {
        __builtin_prefetch(&hop->indptr[hop->places[at + AHEAD_NODES]]);
        __builtin_prefetch(&hop->states[hop->places[at + AHEAD_NODES]]);
    }
    locate(self, at);
    if (missed(self)) return;
    uint64_t place = place_of(hop, at), live = self->stored - min_u64(self->removed, self->stored);
    uint64_t slots = (uint64_t)(hop->indptr[place + 1] - hop->indptr[place]);
    uint64_t random = hop->states[place];
    bool is_exact = reads_all(self);
    if (!hop->firsts && (is_exact ? slots > live : slots != wanted_of(live, rules))) { /* a file changed between the passes */
        fdb_give_up(&base->pages, fdb_fail(FDB_CORRUPT, self->graph->levels->edges.file, 0, &base->pages.job->fault));
        return;
    }
    if (hop->latest && slots) keep_times(self, place);
    if (missed(self)) return;
    self->pairs = hop->pairs + 2 * self->graph->width * (uint64_t)hop->indptr[place];
    self->slots = slots;
    if (hop->bans) self->bans = (span){(uint64_t)hop->bans[2 * place], (uint64_t)hop->bans[2 * place + 1]};
    if (hop->spares_earlier) self->spared_before = hop->latest[place];
    if (self->removed && !is_exact) random = next_random(&random); /* it may need more than were set aside */
    hop->counts[place] = (int64_t)draw_for_node(self, place, live, is_exact, random);
}

static void settle(visitor *base) { fdb_copier_flush(&((hopper *)base)->copies); }

int fdb_run_hop(fdb_reader *reader, const fdb_hop *hop, fdb_job *job) {
    hopper self = {
        .base = {.pages = {.graph = hop->graph, .reader = reader, .job = job},
                 .visit = hop->pairs ? draw_edges : count_edges,
                 .settle = settle,
                 .count = hop->count,
                 .pool_pages = hop->pool_pages},
        .hop = hop,
        .graph = hop->graph,
    };
    fdb_copier_start(&self.copies, 2 * hop->graph->width, 0);
    int status = 0;
    for (uint64_t i = 0; i < hop->mask_count && !status; i++) status = fdb_source_refresh(hop->masks[i], &job->fault);
    if (!status) status = fdb_visit_all(&self.base);
    free(self.picks.data);
    free(self.candidates.data);
    free(self.workspace.data);
    return status;
}
