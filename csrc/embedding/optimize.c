/* Sparse optimisers: reading a batch's weights, and applying its gradients. */
#include "embedding/internal.h"

#include <float.h>
#include <math.h>

enum { AHEAD_ROWS = 8, SUM_LANES = 8 };
#define NO_SUM UINT32_MAX

void fdb_copy_weights(const fdb_parameters *parameters, const int64_t *slots, uint64_t count, float *out) {
    copier copies;
    fdb_copier_start(&copies, parameters->columns * sizeof *out, 0); /* the model reads them next, so they stay in cache */
    for (uint64_t i = 0; i < count; i++)
        copy_row(&copies, (uint8_t *)(out + i * parameters->columns),
                 (const uint8_t *)(parameters->weights + (uint64_t)slots[i] * parameters->weight_stride));
    fdb_copier_flush(&copies);
}

/* A distinct slot: its first position, and which sum has its gradient if it has several. */
typedef struct {
    uint32_t position, sum;
} target;

typedef struct {
    const fdb_parameters *parameters;
    const fdb_update *update;
    const int64_t *slots;
    const float *gradients;
    uint32_t count, target_count;
    target *targets;
    uint32_t *target_of; /* by position */
    float *sums;
} step;

/* Lists the distinct slots, and returns how many of them repeat. `buckets` has 2^bits zeros. */
static uint32_t find_targets(step *self, uint32_t *buckets, unsigned bits) {
    uint64_t mask = ((uint64_t)1 << bits) - 1;
    uint32_t repeated = 0;
    for (uint32_t i = 0; i < self->count; i++) {
        uint64_t at = (uint64_t)self->slots[i] * GOLDEN_GAMMA >> (64 - bits);
        while (buckets[at] && self->slots[self->targets[buckets[at] - 1].position] != self->slots[i]) at = (at + 1) & mask;
        if (!buckets[at]) {
            self->targets[self->target_count] = (target){i, NO_SUM};
            buckets[at] = ++self->target_count;
        } else if (self->targets[buckets[at] - 1].sum == NO_SUM) {
            self->targets[buckets[at] - 1].sum = repeated++;
        }
        self->target_of[i] = buckets[at] - 1;
    }
    return repeated;
}

INLINE const float *gradient_of(const step *self, target slot) {
    uint64_t columns = self->parameters->columns;
    return slot.sum == NO_SUM ? self->gradients + slot.position * columns : self->sums + slot.sum * columns;
}

INLINE void sum_repeats(const step *self) {
    uint64_t columns = self->parameters->columns;
    for (uint32_t i = 0; i < self->count; i++) {
        target slot = self->targets[self->target_of[i]];
        if (slot.sum == NO_SUM) continue;
        float *restrict sum = self->sums + slot.sum * columns;
        const float *restrict gradient = self->gradients + i * columns;
        if (slot.position == i) memcpy(sum, gradient, columns * sizeof *sum);
        else for (uint64_t c = 0; c < columns; c++) sum[c] += gradient[c];
    }
}

/* In lanes of a fixed number, so that the order of the additions does not follow the vectors' width. */
INLINE float sum_of_squares(const float *values, uint64_t count) {
    typedef float lanes __attribute__((vector_size(SUM_LANES * sizeof(float))));
    lanes sums = {0}, part;
    uint64_t c = 0;
    for (; c + SUM_LANES <= count; c += SUM_LANES) {
        memcpy(&part, values + c, sizeof part);
        sums += part * part;
    }
    float total = ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
    for (; c < count; c++) total += values[c] * values[c];
    return total;
}

INLINE void update_row(fdb_update rule, uint64_t columns, const float *restrict gradient, float *restrict weights,
                       float *restrict state) {
    if (rule.kind == FDB_SGD) {
        for (uint64_t c = 0; c < columns; c++) weights[c] -= rule.rate * gradient[c];
    } else if (rule.kind == FDB_ADAGRAD) {
        for (uint64_t c = 0; c < columns; c++) {
            state[c] += gradient[c] * gradient[c];
            weights[c] -= rule.rate * (gradient[c] / (sqrtf(state[c] + rule.initial_sum) + rule.eps));
        }
    } else if (rule.kind == FDB_ROWWISE_ADAGRAD) {
        *state += sum_of_squares(gradient, columns) / (float)columns;
        float scale = rule.rate / (sqrtf(*state + rule.initial_sum) + rule.eps);
        for (uint64_t c = 0; c < columns; c++) weights[c] -= scale * gradient[c];
    } else {
        for (uint64_t c = 0; c < columns; c++) state[c] += (gradient[c] - state[c]) * rule.mean_gain;
        float *squares = state + columns;
        for (uint64_t c = 0; c < columns; c++) squares[c] += (gradient[c] * gradient[c] - squares[c]) * rule.square_gain;
        for (uint64_t c = 0; c < columns; c++) weights[c] -= rule.rate * (state[c] / (sqrtf(squares[c]) + rule.eps));
    }
}

INLINE void prefetch_floats(const float *start, uint64_t count) {
    for (uint64_t line = 0; line < min_u64(count * sizeof *start, PREFETCH_BYTES); line += LINE_BYTES)
        __builtin_prefetch((const uint8_t *)start + line, 1);
}

INLINE int apply(const step *self, uint64_t *bad) {
    fdb_parameters table = *self->parameters;
    fdb_update rule = *self->update;
    sum_repeats(self);
    for (uint32_t i = 0; i < self->target_count; i++) {
        if (sum_of_squares(gradient_of(self, self->targets[i]), table.columns) <= FLT_MAX) continue;
        *bad = self->targets[i].position;
        return -EDOM;
    }
    for (uint32_t i = 0; i < self->target_count; i++) {
        if (i + AHEAD_ROWS < self->target_count) {
            uint64_t coming = (uint64_t)self->slots[self->targets[i + AHEAD_ROWS].position];
            prefetch_floats(table.weights + coming * table.weight_stride, table.columns);
            prefetch_floats(table.state + coming * table.state_stride, table.state_columns);
        }
        uint64_t slot = (uint64_t)self->slots[self->targets[i].position];
        update_row(rule, table.columns, gradient_of(self, self->targets[i]), table.weights + slot * table.weight_stride,
                   table.state + slot * table.state_stride);
    }
    return 0;
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static int apply_avx2(const step *self, uint64_t *bad) { return apply(self, bad); }
#endif

static int apply_best(const step *self, uint64_t *bad) {
#ifdef __x86_64__
    if (fdb_simd_level() >= 1) return apply_avx2(self, bad);
#endif
    return apply(self, bad);
}

int fdb_apply_gradients(const fdb_parameters *parameters, const fdb_update *update, const int64_t *slots,
                        const float *gradients, uint32_t count, uint64_t *steps, uint64_t *bad) {
    unsigned bits = bit_length(count) + 2;
    uint32_t *buckets = calloc((uint64_t)1 << bits, sizeof *buckets);
    step self = {.parameters = parameters, .update = update, .slots = slots, .gradients = gradients, .count = count,
                 .targets = malloc((count + 1) * sizeof(target)), .target_of = malloc((count + 1) * sizeof(uint32_t))};
    if (buckets && self.targets && self.target_of)
        self.sums = malloc((find_targets(&self, buckets, bits) * parameters->columns + 1) * sizeof(float));
    int status = self.sums ? apply_best(&self, bad) : -ENOMEM;
    *steps += !status;
    free(buckets);
    free(self.targets);
    free(self.target_of);
    free(self.sums);
    return status;
}
