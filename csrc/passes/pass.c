/* A pass over the whole graph: strips of destinations stay in memory while slices of the table go by. */
#include "passes/internal.h"

#include <math.h>

/* A run of edges into one node is summed apart, this many at a time, so that a hub's rounding errors stay small. */
enum { RUN_EDGES = 512, AHEAD_EDGES = 12 };

void fdb_deal_edges(const int64_t *src, const int64_t *dst, const double *weights, uint64_t count, int64_t first_dst,
                    uint64_t slice_bits, uint64_t slice_count, fdb_strip *strip) {
    uint32_t *cursors = strip->bounds + 1, total = 0; /* each ends as the next slice's start */
    for (uint64_t i = 0; i < count; i++) cursors[(uint64_t)src[i] >> slice_bits]++;
    for (uint64_t slice = 0; slice < slice_count; slice++) {
        total += cursors[slice];
        cursors[slice] = total - cursors[slice];
    }
    for (uint64_t i = 0; i < count; i++) {
        uint32_t at = cursors[(uint64_t)src[i] >> slice_bits]++;
        strip->links[at] = (fdb_link){(uint16_t)(src[i] & ((1 << slice_bits) - 1)), (uint16_t)(dst[i] - first_dst)};
        strip->counts[dst[i] - first_dst] += 1;
        if (weights) strip->weights[at] = weights[i];
    }
}

int fdb_load_slice(fdb_reader *reader, fdb_slice *slice, fdb_job *job) {
    const fdb_pass *pass = slice->pass;
    const fdb_source *table = pass->table;
    uint64_t first_row = slice->number << pass->slice_bits, wanted = 0;
    uint64_t count = min_u64((uint64_t)1 << pass->slice_bits, table->row_count - first_row);
    memset(slice->places, 0, count * sizeof *slice->places);
    for (const fdb_strip *strip = pass->strips; strip < pass->strips + pass->strip_count; strip++)
        for (uint32_t i = strip->bounds[slice->number]; i < strip->bounds[slice->number + 1]; i++)
            slice->places[strip->links[i].src] = 1;
    for (uint64_t row = 0; row < count; row++) {
        uint64_t is_wanted = slice->places[row];
        slice->ids[wanted] = (int64_t)(first_row + row);
        slice->places[row] = (uint16_t)wanted;
        wanted += is_wanted;
    }
    slice->claimed_strips = 0;
    bool is_sparse = pass->codec && pass->codec->kind == FDB_SPARSE;
    uint64_t enough = min_u64(count - count / 8, 2 * count * table->row_bytes / PAGE);
    slice->rows = NULL;
    if (!is_sparse && wanted >= enough) {
        int status = fdb_read_as_they_lie(reader, table, first_row, count, slice->buffer, &slice->rows, job);
        if (status) return status;
    }
    slice->is_whole = slice->rows != NULL;
    if (slice->is_whole) return 0;
    slice->rows = slice->buffer;
    fdb_take take = {.source = table, .rows = slice->ids, .count = wanted, .out = slice->buffer, .codec = is_sparse ? pass->codec : NULL};
    return fdb_run_take(reader, &take, job);
}

/* What one thread needs to turn a slice's row into numbers that it can add. */
typedef struct {
    const fdb_slice *slice;
    const fdb_codec *codec;
    fdb_codec widening; /* from a float of two bytes */
    uint64_t row_bytes, sum_bytes;
    int simd_level;
    uint8_t *decoded, *widened, *run;
} adder;

INLINE const uint8_t *stored_row(const adder *self, fdb_link link) {
    return self->slice->rows + (self->slice->is_whole ? link.src : self->slice->places[link.src]) * self->row_bytes;
}

INLINE const uint8_t *row_of(const adder *self, const fdb_strip *strip, uint32_t at, uint32_t end) {
    if (at + AHEAD_EDGES < end) {
        const uint8_t *from = stored_row(self, strip->links[at + AHEAD_EDGES]);
        const uint8_t *to = strip->sums + strip->links[at + AHEAD_EDGES].dst * self->sum_bytes;
        for (uint64_t line = 0; line < min_u64(self->row_bytes, PREFETCH_BYTES); line += LINE_BYTES) __builtin_prefetch(from + line, 0, 2);
        for (uint64_t line = 0; line < min_u64(self->sum_bytes, PREFETCH_BYTES); line += LINE_BYTES) __builtin_prefetch(to + line, 1, 2);
    }
    const uint8_t *row = stored_row(self, strip->links[at]);
    if (self->codec) {
        fdb_decode_row(self->codec, row, self->decoded, self->simd_level, false);
        row = self->decoded;
    }
    if (self->widening.columns) {
        fdb_decode_row(&self->widening, row, self->widened, self->simd_level, false);
        row = self->widened;
    }
    return row;
}

/* What a weighted edge's row is multiplied by. Each is finite, but their product need not fit even a double. */
typedef struct {
    double weight, first_scale, second_scale;
} factors;

INLINE factors factors_of(const fdb_strip *strip, const double *source_scales, uint32_t at) {
    fdb_link link = strip->links[at];
    double dst_scale = strip->scales ? strip->scales[link.dst] : 1;
    double src_scale = source_scales ? source_scales[link.src] : dst_scale;
    return (factors){.weight = strip->weights[at], .first_scale = dst_scale, .second_scale = src_scale};
}

/* Not a normal number if any digits were lost on the way. */
INLINE double product(factors edge) {
    double partial = edge.weight * edge.first_scale;
    return isnormal(partial) ? partial * edge.second_scale : 0;
}

/* Of its magnitude. A row that is multiplied by this twice leaves a double's range only if the result does. */
INLINE double root_of_product(factors edge) { return sqrt(fabs(edge.weight)) * sqrt(edge.first_scale) * sqrt(edge.second_scale); }

/* An attached file's rows may lie at any offset. */
#define DEFINE_ADD(name, item_type, sum_type)                                                                                      \
    INLINE void name(const adder *self, const fdb_strip *strip, uint32_t at, uint32_t end) {                                       \
        typedef item_type item __attribute__((aligned(1), may_alias));                                                             \
        uint64_t columns = self->slice->pass->columns;                                                                             \
        const double *scales = self->slice->scales;                                                                                \
        for (uint32_t run = 0; at < end; at++) {                                                                                   \
            const item *restrict row = (const item *)row_of(self, strip, at, end);                                                 \
            fdb_link link = strip->links[at];                                                                                      \
            sum_type weight = (sum_type)(strip->weights ? product(factors_of(strip, scales, at)) : scales ? scales[link.src] : 1); \
            sum_type *restrict sums = (sum_type *)(strip->sums + link.dst * self->sum_bytes);                                      \
            sum_type *restrict held = (sum_type *)self->run;                                                                       \
            bool goes_on = at + 1 < end && strip->links[at + 1].dst == link.dst && run < RUN_EDGES;                                \
            if (__builtin_expect(strip->weights && !isnormal(weight), 0)) {                                                        \
                double root = root_of_product(factors_of(strip, scales, at));                                                      \
                double signed_root = copysign(root, strip->weights[at]);                                                           \
                if (!run) memset(held, 0, columns * sizeof *held);                                                                 \
                for (uint64_t i = 0; i < columns; i++) held[i] += (sum_type)(signed_root * (root * (double)row[i]));               \
                if (!goes_on) for (uint64_t i = 0; i < columns; i++) sums[i] += held[i];                                           \
            } else if (!run && !goes_on) for (uint64_t i = 0; i < columns; i++) sums[i] += weight * (sum_type)row[i];              \
            else if (!run) for (uint64_t i = 0; i < columns; i++) held[i] = weight * (sum_type)row[i];                             \
            else if (goes_on) for (uint64_t i = 0; i < columns; i++) held[i] += weight * (sum_type)row[i];                         \
            else for (uint64_t i = 0; i < columns; i++) sums[i] += held[i] + weight * (sum_type)row[i];                            \
            run = goes_on ? run + 1 : 0;                                                                                           \
        }                                                                                                                          \
    }

DEFINE_ADD(add_floats, float, float)
DEFINE_ADD(add_doubles, double, double)
DEFINE_ADD(add_int8, int8_t, float)
DEFINE_ADD(add_uint8, uint8_t, float)
DEFINE_ADD(add_int16, int16_t, float)
DEFINE_ADD(add_uint16, uint16_t, float)
DEFINE_ADD(add_int32, int32_t, double)
DEFINE_ADD(add_uint32, uint32_t, double)
DEFINE_ADD(add_int64, int64_t, double)
DEFINE_ADD(add_uint64, uint64_t, double)

/* A softmax that is kept up as the edges come: when a score passes the peak, what was summed shrinks to match. */
INLINE void attend(const adder *self, const fdb_strip *strip, uint32_t at, uint32_t end) {
    const fdb_pass *pass = self->slice->pass;
    uint64_t heads = pass->heads, values = pass->columns - heads, width = values / heads;
    for (; at < end; at++) {
        const float *row = (const float *)row_of(self, strip, at, end);
        float *sums = (float *)(strip->sums + strip->links[at].dst * self->sum_bytes);
        float *totals = sums + values, *peaks = totals + heads, *dst_scores = peaks + heads;
        for (uint64_t head = 0; head < heads; head++) {
            float score = row[values + head] + dst_scores[head];
            score *= score < 0 ? pass->slope : 1;
            float ratio = expf(-fabsf(score - peaks[head])), kept = 1, weight = ratio;
            if (score > peaks[head]) {
                kept = ratio;
                weight = 1;
                peaks[head] = score;
            }
            totals[head] = totals[head] * kept + weight;
            for (uint64_t i = head * width; i < (head + 1) * width; i++) sums[i] = sums[i] * kept + weight * row[i];
        }
    }
}

INLINE void add_strip(const adder *self, const fdb_strip *strip) {
    const fdb_pass *pass = self->slice->pass;
    uint32_t at = strip->bounds[self->slice->number], end = strip->bounds[self->slice->number + 1];
    if (pass->heads) attend(self, strip, at, end);
    else if (pass->item == FDB_FLOAT64) add_doubles(self, strip, at, end);
    else if (pass->item < FDB_FLOAT64) add_floats(self, strip, at, end);
    else if (pass->item_bytes == 1) pass->item == FDB_SIGNED ? add_int8(self, strip, at, end) : add_uint8(self, strip, at, end);
    else if (pass->item_bytes == 2) pass->item == FDB_SIGNED ? add_int16(self, strip, at, end) : add_uint16(self, strip, at, end);
    else if (pass->item_bytes == 4) pass->item == FDB_SIGNED ? add_int32(self, strip, at, end) : add_uint32(self, strip, at, end);
    else pass->item == FDB_SIGNED ? add_int64(self, strip, at, end) : add_uint64(self, strip, at, end);
}

static void add_portably(const adder *self, const fdb_strip *strip) { add_strip(self, strip); }

#ifdef __x86_64__
__attribute__((target("avx2"))) static void add_with_avx2(const adder *self, const fdb_strip *strip) { add_strip(self, strip); }
#else
#define add_with_avx2 add_portably
#endif

static int add_strips(fdb_reader *reader, void *argument, fdb_job *job) {
    (void)job;
    fdb_slice *slice = argument;
    const fdb_pass *pass = slice->pass;
    uint64_t row_words = (pass->columns + 7) / 8 * 8; /* whole cache lines */
    uint64_t *workspace = fdb_workspace(reader, 3 * row_words);
    if (!workspace) return -ENOMEM;
    bool is_sparse = pass->codec && pass->codec->kind == FDB_SPARSE; /* loading has decoded those */
    bool is_half = pass->item < FDB_FLOAT32;
    adder self = {
        .slice = slice,
        .codec = is_sparse ? NULL : pass->codec,
        .widening = {.kind = pass->item, .columns = is_half ? pass->columns : 0, .item_bytes = 4, .decoded = FDB_FLOAT32},
        .row_bytes = is_sparse ? pass->columns * pass->item_bytes : pass->table->row_bytes,
        .sum_bytes = pass->sum_bytes,
        .simd_level = fdb_simd_level(),
        .decoded = (uint8_t *)workspace,
        .widened = (uint8_t *)(workspace + row_words),
        .run = (uint8_t *)(workspace + 2 * row_words),
    };
    for (uint64_t at; (at = __atomic_fetch_add(&slice->claimed_strips, 1, __ATOMIC_RELAXED)) < pass->strip_count;) {
        if (LOAD(reader->cancelled)) return -ECANCELED;
        (self.simd_level ? add_with_avx2 : add_portably)(&self, pass->strips + at);
    }
    return 0;
}

int fdb_add_slice(fdb_reader *reader, fdb_slice *slice, fdb_job *job) {
    return fdb_share_work(reader, slice->pass->strip_count - 1, add_strips, slice, job);
}
