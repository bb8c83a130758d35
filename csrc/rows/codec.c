/* Decoding rows of a fixed width. The vector code does the columns that fill whole vectors, and the portable code the
 * rest, with the same roundings: a product and a sum are never fused. */
#include "rows/internal.h"

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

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

#define VECTORS AVX2

#elif defined(__aarch64__)
INLINE float32x4_t four_scaled(int kind, uint16x4_t narrow, const float *middles, const float *steps) {
    int32x4_t codes = vreinterpretq_s32_u32(vmovl_u16(narrow));
    float32x4_t values = vcvtq_f32_s32(vsubq_s32(codes, vdupq_n_s32(middle_code(kind))));
    values = vaddq_f32(vmulq_f32(values, vld1q_f32(steps)), vld1q_f32(middles));
    return vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(values), vceqzq_s32(codes)));
}

INLINE float32x4x2_t eight_values(int kind, const fdb_codec *codec, const uint8_t *from, uint64_t column) {
    if (kind == FDB_FLOAT16 || kind == FDB_BFLOAT16) {
        uint16x8_t halves = vreinterpretq_u16_u8(vld1q_u8(from + 2 * column));
        float16x8_t floats = vreinterpretq_f16_u16(halves);
        if (kind == FDB_FLOAT16) return (float32x4x2_t){{vcvt_f32_f16(vget_low_f16(floats)), vcvt_high_f32_f16(floats)}};
        return (float32x4x2_t){{vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(halves), 16)),
                                vreinterpretq_f32_u32(vshll_high_n_u16(halves, 16))}};
    }
    uint8x8_t bytes;
    if (kind == FDB_INT8) {
        bytes = vld1_u8(from + column);
    } else {
        uint32_t nibbles;
        memcpy(&nibbles, from + column / 2, 4);
        bytes = vcreate_u8(nibbles);
        bytes = vzip1_u8(vand_u8(bytes, vdup_n_u8(15)), vshr_n_u8(bytes, 4));
    }
    uint16x8_t codes = vmovl_u8(bytes);
    const float *middles = (const float *)codec->parameters + column, *steps = middles + codec->columns;
    return (float32x4x2_t){{four_scaled(kind, vget_low_u16(codes), middles, steps),
                            four_scaled(kind, vget_high_u16(codes), middles + 4, steps + 4)}};
}

INLINE uint8x8_t four_halves(int decoded, float32x4_t values) {
    if (decoded == FDB_FLOAT16) return vreinterpret_u8_f16(vcvt_f16_f32(values));
    uint32x4_t bits = vreinterpretq_u32_f32(values), odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    return vreinterpret_u8_u16(vaddhn_u32(vaddq_u32(bits, odd), vdupq_n_u32(0x7FFF)));
}

INLINE uint64_t start_floats(int kind, const fdb_codec *codec, const uint8_t *from, uint8_t *restrict to, bool streams) {
    (void)streams;
    uint64_t end = codec->decoded == FDB_FLOAT64 ? 0 : codec->columns / 8 * 8;
    for (uint64_t at = 0; at < end; at += 8) {
        float32x4x2_t values = eight_values(kind, codec, from, at);
        for (uint64_t half = 0; half < 2; half++) {
            if (codec->decoded == FDB_FLOAT32) vst1q_u8(to + 4 * at + 16 * half, vreinterpretq_u8_f32(values.val[half]));
            else vst1_u8(to + 2 * at + 8 * half, four_halves(codec->decoded, values.val[half]));
        }
    }
    return end;
}

/* Each byte of a vector tests the bit of the item that it belongs to. */
INLINE uint64_t start_bits(const fdb_codec *codec, const uint8_t *from, uint8_t *to, bool streams) {
    (void)streams;
    int shift = __builtin_ctzll(codec->item_bytes);
    uint8x16_t places = vcombine_u8(vcreate_u8(0x0706050403020100), vcreate_u8(0x0F0E0D0C0B0A0908));
    uint8x16_t items = vshlq_u8(places, vdupq_n_s8((int8_t)-shift)), bytes = vshrq_n_u8(items, 3);
    uint8x16_t bits = vqtbl1q_u8(vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201)), items);
    uint8x16_t within = vandq_u8(places, vdupq_n_u8((uint8_t)(codec->item_bytes - 1)));
    uint8x16_t ones = vqtbl1q_u8(vreinterpretq_u8_u64(vdupq_n_u64(codec->one)), within);
    uint64_t end = codec->columns / 16 * 16;
    for (uint64_t at = 0; at < end; at += 16) {
        uint16_t word;
        memcpy(&word, from + at / 8, 2);
        for (int done = 0; done < 16; done += 16 >> shift, to += 16) {
            uint8x16_t spread = vqtbl1q_u8(vreinterpretq_u8_u16(vdupq_n_u16((uint16_t)(word >> done))), bytes);
            vst1q_u8(to, vandq_u8(vtstq_u8(spread, bits), ones));
        }
    }
    return end;
}

#define VECTORS
#endif

#ifdef VECTORS
/* Returns how many columns it has decoded. */
static VECTORS uint64_t start_row(const fdb_codec *codec, const uint8_t *from, uint8_t *to, bool streams) {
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
#ifdef VECTORS
    if (simd_level >= 1) column = start_row(codec, from, to, streams);
#endif
    (void)simd_level, (void)streams;
    if (column < codec->columns) finish_row(codec, from, to, column);
}
