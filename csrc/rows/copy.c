/* Copying many rows between scattered addresses, and decoding them on the way. */
#include "rows/internal.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { PREFETCH_ROWS = 8, STREAM_MIN_BYTES = 4 << 20 };

void fdb_copier_start(copier *copies, uint64_t row_bytes, uint64_t total_rows) {
    copies->row_bytes = copies->out_bytes = row_bytes;
    copies->streams = row_bytes % LINE_BYTES == 0 && row_bytes * total_rows >= STREAM_MIN_BYTES;
    copies->decoding = NULL;
    copies->count = 0;
}

void fdb_copier_start_take(copier *copies, const fdb_take *take, uint64_t *unfinished) {
    fdb_copier_start(copies, taken_row_bytes(take), take->count);
    copies->row_bytes = take->source->row_bytes;
    copies->decoding = take->codec ? take : NULL;
    copies->unfinished = unfinished;
}

static inline void prefetch_source(const copier *copies, unsigned at) {
    if (at >= copies->count) return;
    for (uint64_t line = 0; line < min_u64(copies->row_bytes, PREFETCH_BYTES); line += LINE_BYTES)
        __builtin_prefetch(copies->from[at] + line);
}

static inline void prefetch_target(const copier *copies, unsigned at) {
    if (at >= copies->count) return;
    for (uint64_t line = 0; line < min_u64(copies->out_bytes, PREFETCH_BYTES); line += LINE_BYTES)
        __builtin_prefetch(copies->to[at] + line, 1);
}

#ifdef __x86_64__
/* Non-temporal stores spare the read that an ordinary store makes of its line. They need whole, aligned lines. */
__attribute__((target("avx2"))) static void stream_rows(const copier *copies) {
    uint64_t row_bytes = copies->row_bytes;
    for (unsigned i = 0; i < copies->count; i++) {
        prefetch_source(copies, i + PREFETCH_ROWS);
        const uint8_t *from = copies->from[i];
        uint8_t *to = copies->to[i];
        for (uint64_t at = 0; at < row_bytes; at += LINE_BYTES) {
            _mm256_stream_si256((__m256i *)(to + at), _mm256_loadu_si256((const __m256i *)(from + at)));
            _mm256_stream_si256((__m256i *)(to + at + 32), _mm256_loadu_si256((const __m256i *)(from + at + 32)));
        }
    }
    _mm_sfence(); /* orders those stores before whatever tells another thread that the rows are there */
}
#endif

static inline void copy_fixed(const copier *copies, size_t row_bytes) {
    for (unsigned i = 0; i < copies->count; i++) memcpy(copies->to[i], copies->from[i], row_bytes);
}

static void copy_wide(const copier *copies) {
    for (unsigned i = 0; i < PREFETCH_ROWS; i++) prefetch_source(copies, i);
#ifdef __x86_64__
    uintptr_t addresses = 0;
    for (unsigned i = 0; i < copies->count; i++) addresses |= (uintptr_t)copies->to[i];
    if (copies->streams && addresses % LINE_BYTES == 0 && fdb_simd_level() >= 1) {
        stream_rows(copies);
        return;
    }
#endif
    for (unsigned i = 0; i < copies->count; i++) {
        prefetch_source(copies, i + PREFETCH_ROWS);
        prefetch_target(copies, i + PREFETCH_ROWS);
        memcpy(copies->to[i], copies->from[i], copies->row_bytes);
    }
}

static void decode(const copier *copies) {
    const fdb_take *take = copies->decoding;
    int simd_level = fdb_simd_level();
    bool streams = copies->streams && (uintptr_t)take->out % LINE_BYTES == 0;
    for (unsigned i = 0; i < PREFETCH_ROWS; i++) prefetch_source(copies, i);
    for (unsigned i = 0; i < copies->count; i++) {
        prefetch_source(copies, i + PREFETCH_ROWS);
        /* An encoded row seldom starts on a line. */
        if (i + PREFETCH_ROWS < copies->count) __builtin_prefetch(copies->from[i + PREFETCH_ROWS] + copies->row_bytes - 1);
        if (!streams) prefetch_target(copies, i + PREFETCH_ROWS);
        if (copies->unfinished)
            copies->unfinished[(uint64_t)(copies->to[i] - take->out) / copies->out_bytes] =
                fdb_decode_slot(take->codec, copies->from[i], copies->row_bytes, copies->to[i]);
        else fdb_decode_row(take->codec, copies->from[i], copies->to[i], simd_level, streams);
    }
#ifdef __x86_64__
    if (streams) _mm_sfence();
#endif
}

void fdb_copier_flush(copier *copies) {
    if (copies->decoding) decode(copies);
    else if (copies->row_bytes == 1) copy_fixed(copies, 1);
    else if (copies->row_bytes == 4) copy_fixed(copies, 4);
    else if (copies->row_bytes == 8) copy_fixed(copies, 8);
    else copy_wide(copies);
    copies->count = 0;
}

void fdb_move_rows(const uint8_t *from, const int64_t *from_offsets, uint8_t *to, const int64_t *to_offsets,
                   uint64_t count, uint64_t row_bytes) {
    copier copies;
    fdb_copier_start(&copies, row_bytes, count);
    for (uint64_t i = 0; i < count; i++) copy_row(&copies, to + to_offsets[i], from + from_offsets[i]);
    fdb_copier_flush(&copies);
}
