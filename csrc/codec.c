/* Decoding rows of a fixed width. The vector code does the columns that fill whole vectors, and the portable code the
 * rest, with the same roundings: a product and a sum are never fused. */
#include "internal.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))

static inline float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

/* A NaN comes out quiet, as it does from the hardware. */
static inline float from_half(uint32_t half) {
    uint32_t sign = (half & 0x8000) << 16, size = half & 0x7FFF;
    if (size < 0x400) return as_float(sign | bits_of((float)size * 0x1p-24f));
    if (size < 0x7C00) return as_float(sign | ((size << 13) + (112u << 23)));
    return as_float(sign | 0x7F800000 | size << 13 | (size > 0x7C00 ? 0x400000u : 0));
}

/* These two round to nearest even, and never meet a NaN. */
static inline uint16_t to_bfloat(float value) {
    return (uint16_t)((bits_of(value) + 0x7FFF + (bits_of(value) >> 16 & 1)) >> 16);
}

static inline uint16_t to_half(float value) {
    uint32_t size = bits_of(value) & 0x7FFFFFFF, sign = bits_of(value) >> 16 & 0x8000;
    if (size >= 143u << 23) return (uint16_t)(sign | 0x7C00);
    /* In a sum with a half, the last place is that of a subnormal float16. */
    if (size < 113u << 23) return (uint16_t)(sign | (bits_of(as_float(size) + 0.5f) - bits_of(0.5f)));
    return (uint16_t)(sign | (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13);
}

INLINE int code_at(int kind, const uint8_t *from, uint64_t column) {
    return kind == FDB_INT8 ? from[column] : from[column / 2] >> column % 2 * 4 & 15;
}

INLINE int middle_code(int kind) { return kind == FDB_INT8 ? 128 : 8; }

INLINE float value_at(int kind, const fdb_codec *codec, const uint8_t *from, uint64_t column) {
    if (kind == FDB_FLOAT16 || kind == FDB_BFLOAT16) {
        uint16_t half;
        memcpy(&half, from + 2 * column, 2);
        return kind == FDB_FLOAT16 ? from_half(half) : as_float((uint32_t)half << 16);
    }
    const float *middles = codec->parameters, *steps = middles + codec->columns;
    int code = code_at(kind, from, column);
    return code ? (float)(code - middle_code(kind)) * steps[column] + middles[column] : 0;
}

INLINE double double_at(int kind, const fdb_codec *codec, const uint8_t *from, uint64_t column) {
    if (kind == FDB_FLOAT16 || kind == FDB_BFLOAT16) return value_at(kind, codec, from, column);
    const double *middles = codec->parameters, *steps = middles + codec->columns;
    int code = code_at(kind, from, column);
    return code ? (code - middle_code(kind)) * steps[column] + middles[column] : 0;
}

#define PUT(type, value) memcpy(to + column * sizeof(type), &(type){value}, sizeof(type))

INLINE void finish_floats(int kind, const fdb_codec *codec, const uint8_t *restrict from, uint8_t *restrict to,
                          uint64_t column) {
    uint64_t end = codec->columns;
    switch (codec->decoded) {
    case FDB_FLOAT64: for (; column < end; column++) PUT(double, double_at(kind, codec, from, column)); break;
    case FDB_FLOAT16: for (; column < end; column++) PUT(uint16_t, to_half(value_at(kind, codec, from, column))); break;
    case FDB_BFLOAT16: for (; column < end; column++) PUT(uint16_t, to_bfloat(value_at(kind, codec, from, column))); break;
    default: for (; column < end; column++) PUT(float, value_at(kind, codec, from, column));
    }
}

INLINE void finish_bits_as(const fdb_codec *codec, const uint8_t *from, uint8_t *to, uint64_t column, size_t item_bytes) {
    for (uint64_t end = codec->columns, one = codec->one; column < end; column++)
        memcpy(to + column * item_bytes, &(uint64_t){one & -(uint64_t)(from[column / 8] >> column % 8 & 1)}, item_bytes);
}

/* Decodes from `column` on. */
static void finish_row(const fdb_codec *codec, const uint8_t *from, uint8_t *to, uint64_t column) {
    switch (codec->kind) {
    case FDB_FLOAT16: finish_floats(FDB_FLOAT16, codec, from, to, column); break;
    case FDB_BFLOAT16: finish_floats(FDB_BFLOAT16, codec, from, to, column); break;
    case FDB_INT8: finish_floats(FDB_INT8, codec, from, to, column); break;
    case FDB_INT4: finish_floats(FDB_INT4, codec, from, to, column); break;
    default:
        switch (codec->item_bytes) {
        case 1: finish_bits_as(codec, from, to, column, 1); break;
        case 2: finish_bits_as(codec, from, to, column, 2); break;
        case 4: finish_bits_as(codec, from, to, column, 4); break;
        default: finish_bits_as(codec, from, to, column, 8);
        }
    }
}

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2,f16c")))

INLINE AVX2 __m256 eight_values(int kind, const float *middles, const float *steps, const uint8_t *from, uint64_t column) {
    if (kind == FDB_FLOAT16 || kind == FDB_BFLOAT16) {
        __m128i halves = _mm_loadu_si128((const __m128i *)(from + 2 * column));
        if (kind == FDB_FLOAT16) return _mm256_cvtph_ps(halves);
        return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
    }
    __m256i codes;
    if (kind == FDB_INT8) {
        codes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(from + column)));
    } else {
        int32_t nibbles;
        memcpy(&nibbles, from + column / 2, 4);
        codes = _mm256_srlv_epi32(_mm256_set1_epi32(nibbles), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
        codes = _mm256_and_si256(codes, _mm256_set1_epi32(15));
    }
    __m256 values = _mm256_cvtepi32_ps(_mm256_sub_epi32(codes, _mm256_set1_epi32(middle_code(kind))));
    values = _mm256_add_ps(_mm256_mul_ps(values, _mm256_loadu_ps(steps + column)), _mm256_loadu_ps(middles + column));
    return _mm256_andnot_ps(_mm256_castsi256_ps(_mm256_cmpeq_epi32(codes, _mm256_setzero_si256())), values);
}

INLINE AVX2 __m128i eight_bfloats(__m256 values) {
    __m256i bits = _mm256_castps_si256(values), odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    bits = _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7FFF)), 16);
    return _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
}

INLINE AVX2 uint64_t start_floats(int kind, const fdb_codec *codec, const uint8_t *from, uint8_t *to, bool streams) {
    const float *middles = codec->parameters, *steps = middles ? middles + codec->columns : NULL;
    uint64_t end = codec->columns / 8 * 8;
#define EACH(store) \
    for (uint64_t at = 0; at < end; at += 8) { \
        __m256 values = eight_values(kind, middles, steps, from, at); \
        store; \
    }
    switch (codec->decoded) {
    case FDB_FLOAT64: return 0;
    case FDB_FLOAT16: EACH(_mm_storeu_si128((__m128i *)(to + 2 * at), _mm256_cvtps_ph(values, 0))) break;
    case FDB_BFLOAT16: EACH(_mm_storeu_si128((__m128i *)(to + 2 * at), eight_bfloats(values))) break;
    default:
        if (streams) EACH(_mm256_stream_ps((float *)(to + 4 * at), values))
        else EACH(_mm256_storeu_ps((float *)(to + 4 * at), values))
    }
    return end;
}

/* Each byte of a vector tests the bit of the item that it belongs to. */
INLINE AVX2 uint64_t start_bits(const fdb_codec *codec, const uint8_t *from, uint8_t *to, bool streams) {
    int shift = __builtin_ctzll(codec->item_bytes);
    __m256i places = _mm256_setr_epi64x(0x0706050403020100, 0x0F0E0D0C0B0A0908, 0x1716151413121110, 0x1F1E1D1C1B1A1918);
    __m256i items = _mm256_and_si256(_mm256_srli_epi16(places, shift), _mm256_set1_epi8((char)(31 >> shift)));
    __m256i bytes = _mm256_and_si256(_mm256_srli_epi16(items, 3), _mm256_set1_epi8(3));
    __m256i bits = _mm256_shuffle_epi8(_mm256_set1_epi64x((int64_t)0x8040201008040201), items);
    __m256i within = _mm256_and_si256(places, _mm256_set1_epi8((char)(codec->item_bytes - 1)));
    __m256i ones = _mm256_shuffle_epi8(_mm256_set1_epi64x((int64_t)codec->one), within);
    uint64_t end = codec->columns / 32 * 32;
    for (uint64_t at = 0; at < end; at += 32) {
        uint32_t word;
        memcpy(&word, from + at / 8, 4);
        for (int done = 0; done < 32; done += 32 >> shift, to += 32) {
            __m256i set = _mm256_and_si256(_mm256_shuffle_epi8(_mm256_set1_epi32((int32_t)(word >> done)), bytes), bits);
            __m256i values = _mm256_and_si256(_mm256_cmpeq_epi8(set, bits), ones);
            if (streams && end == codec->columns) _mm256_stream_si256((__m256i *)to, values);
            else _mm256_storeu_si256((__m256i *)to, values);
        }
    }
    return end;
}

/* Returns how many columns it has decoded. */
static AVX2 uint64_t start_row(const fdb_codec *codec, const uint8_t *from, uint8_t *to, bool streams) {
    switch (codec->kind) {
    case FDB_FLOAT16: return start_floats(FDB_FLOAT16, codec, from, to, streams);
    case FDB_BFLOAT16: return start_floats(FDB_BFLOAT16, codec, from, to, streams);
    case FDB_INT8: return start_floats(FDB_INT8, codec, from, to, streams);
    case FDB_INT4: return start_floats(FDB_INT4, codec, from, to, streams);
    default: return start_bits(codec, from, to, streams);
    }
}
#endif

void fdb_decode_row(const fdb_codec *codec, const uint8_t *from, uint8_t *to, int simd_level, bool streams) {
    uint64_t column = 0;
#ifdef __x86_64__
    if (simd_level >= 1) column = start_row(codec, from, to, streams);
#endif
    (void)simd_level, (void)streams;
    if (column < codec->columns) finish_row(codec, from, to, column);
}
