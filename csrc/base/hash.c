/* XXH3-64, from its specification, for inputs of exactly one page. */
#include "base/internal.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

enum { SECRET_BYTES = 192, STRIPE_BYTES = 64, BLOCK_STRIPES = 16, PAGE_BLOCKS = 4, LANES = 8 };
enum { SCRAMBLE_KEY = SECRET_BYTES - STRIPE_BYTES, LAST_KEY = SCRAMBLE_KEY - 7, MERGE_KEY = 11 };

#define PRIME32_1 0x9E3779B1u
#define PRIME64_1 0x9E3779B185EBCA87u

static const uint64_t DEFAULT_SECRET[SECRET_BYTES / 8] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072, 0x78e5c0cc4ee679cb,
    0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0, 0xcb00c391bb52283c, 0xa32e531b8b65d088,
    0x4ef90da297486471, 0xd8acdea946ef1938, 0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a,
    0x647378d9c97e9fc8, 0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af,
};

static inline uint64_t read64(const uint8_t *bytes) {
    uint64_t value;
    memcpy(&value, bytes, 8);
    return value;
}

/* The page's last stripe has a key of its own. */
static inline unsigned stripe_key(unsigned block, unsigned stripe) {
    return block == PAGE_BLOCKS - 1 && stripe == BLOCK_STRIPES - 1 ? LAST_KEY : stripe * 8;
}

static void accumulate_portable(uint64_t *lanes, const uint8_t *page, const uint8_t *secret) {
    for (unsigned block = 0; block < PAGE_BLOCKS; block++) {
        for (unsigned stripe = 0; stripe < BLOCK_STRIPES; stripe++, page += STRIPE_BYTES) {
            for (unsigned lane = 0; lane < LANES; lane++) {
                uint64_t data = read64(page + lane * 8);
                uint64_t keyed = data ^ read64(secret + stripe_key(block, stripe) + lane * 8);
                lanes[lane ^ 1] += data;
                lanes[lane] += (keyed & 0xFFFFFFFFu) * (keyed >> 32);
            }
        }
        for (unsigned lane = 0; lane < LANES && block < PAGE_BLOCKS - 1; lane++)
            lanes[lane] = (lanes[lane] ^ lanes[lane] >> 47 ^ read64(secret + SCRAMBLE_KEY + lane * 8)) * PRIME32_1;
    }
}

#ifdef __x86_64__
/* The same steps on vectors of `bytes` bytes. Swapping neighbouring lanes commutes with addition, so it is done
 * once a block. The next page is prefetched, because the hardware stops doing that at a page boundary. */
#define DEFINE_ACCUMULATE(name, feature, bytes, native, multiply, shuffle)                                     \
    __attribute__((target(feature))) static void name(uint64_t *lanes, const uint8_t *page,                    \
                                                      const uint8_t *secret) {                                 \
        typedef uint64_t vector __attribute__((vector_size(bytes), aligned(1), may_alias));                    \
        for (unsigned block = 0; block < PAGE_BLOCKS; block++, page += BLOCK_STRIPES * STRIPE_BYTES) {         \
            for (unsigned part = 0; part < STRIPE_BYTES; part += bytes) {                                      \
                vector sum = *(vector *)(lanes + part / 8), plain = {0};                                       \
                _Pragma("GCC unroll 16") for (unsigned stripe = 0; stripe < BLOCK_STRIPES; stripe++) {         \
                    vector data = *(const vector *)(page + stripe * STRIPE_BYTES + part);                      \
                    vector keyed = data ^ *(const vector *)(secret + stripe_key(block, stripe) + part);        \
                    __builtin_prefetch(page + stripe * STRIPE_BYTES + PAGE);                                   \
                    plain += data;                                                                             \
                    sum += (vector)multiply((native)keyed, (native)(keyed >> 32));                             \
                }                                                                                              \
                sum += (vector)shuffle((native)plain, 0x4E);                                                   \
                if (block < PAGE_BLOCKS - 1)                                                                   \
                    sum = (sum ^ sum >> 47 ^ *(const vector *)(secret + SCRAMBLE_KEY + part)) * PRIME32_1;     \
                *(vector *)(lanes + part / 8) = sum;                                                           \
            }                                                                                                  \
        }                                                                                                      \
    }

DEFINE_ACCUMULATE(accumulate_avx2, "avx2", 32, __m256i, _mm256_mul_epu32, _mm256_shuffle_epi32)
DEFINE_ACCUMULATE(accumulate_avx512, "avx512f", 64, __m512i, _mm512_mul_epu32, _mm512_shuffle_epi32)

/* By hand, since not every compiler's runtime has __builtin_cpu_supports. The system must save the registers too. */
static int highest_level(void) {
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE) || !(c & bit_F16C)) return 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2) || (saved & 0x06) != 0x06) return 0;
    return b & bit_AVX512F && (saved & 0xE0) == 0xE0 ? 2 : 1;
}

#elif defined(__aarch64__)
static inline uint64x2_t load_pair(const void *bytes) { return vreinterpretq_u64_u8(vld1q_u8(bytes)); }

static void accumulate_neon(uint64_t *lanes, const uint8_t *page, const uint8_t *secret) {
    for (unsigned block = 0; block < PAGE_BLOCKS; block++, page += BLOCK_STRIPES * STRIPE_BYTES) {
        for (unsigned part = 0; part < STRIPE_BYTES; part += 16) {
            uint64x2_t sum = vld1q_u64(lanes + part / 8), plain = vdupq_n_u64(0);
            for (unsigned stripe = 0; stripe < BLOCK_STRIPES; stripe++) {
                uint64x2_t data = load_pair(page + stripe * STRIPE_BYTES + part);
                uint64x2_t keyed = data ^ load_pair(secret + stripe_key(block, stripe) + part);
                plain += data;
                sum = vmlal_u32(sum, vmovn_u64(keyed), vshrn_n_u64(keyed, 32));
            }
            sum += vextq_u64(plain, plain, 1);
            if (block < PAGE_BLOCKS - 1) sum = (sum ^ sum >> 47 ^ load_pair(secret + SCRAMBLE_KEY + part)) * PRIME32_1;
            vst1q_u64(lanes + part / 8, sum);
        }
    }
}

static int highest_level(void) { return 1; }

#else
static int highest_level(void) { return 0; }
#endif

static int simd_level = -1;

int fdb_simd_limit(int level) {
    int highest = highest_level();
    STORE(simd_level, level < 0 ? 0 : level < highest ? level : highest);
    return LOAD(simd_level);
}

int fdb_simd_level(void) { return LOAD(simd_level) < 0 ? fdb_simd_limit(2) : LOAD(simd_level); }

uint64_t fdb_hash_page(const uint8_t *page, uint64_t seed) {
    _Alignas(64) uint64_t words[SECRET_BYTES / 8];
    for (unsigned i = 0; i < SECRET_BYTES / 8; i += 2) {
        words[i] = DEFAULT_SECRET[i] + seed;
        words[i + 1] = DEFAULT_SECRET[i + 1] - seed;
    }
    const uint8_t *secret = (const uint8_t *)words;
    _Alignas(64) uint64_t lanes[LANES] = {0xC2B2AE3Du,         PRIME64_1,   0xC2B2AE3D27D4EB4Fu, 0x165667B19E3779F9u,
                                          0x85EBCA77C2B2AE63u, 0x85EBCA77u, 0x27D4EB2F165667C5u, PRIME32_1};
    switch (fdb_simd_level()) {
#ifdef __x86_64__
    case 2: accumulate_avx512(lanes, page, secret); break;
    case 1: accumulate_avx2(lanes, page, secret); break;
#elif defined(__aarch64__)
    case 1: accumulate_neon(lanes, page, secret); break;
#endif
    default: accumulate_portable(lanes, page, secret);
    }
    uint64_t hash = PAGE * PRIME64_1;
    for (unsigned lane = 0; lane < LANES; lane += 2) {
        const uint8_t *key = secret + MERGE_KEY + lane * 8;
        __uint128_t product = (__uint128_t)(lanes[lane] ^ read64(key)) * (lanes[lane + 1] ^ read64(key + 8));
        hash += (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    hash = (hash ^ hash >> 37) * 0x165667919E3779F9u;
    return hash ^ hash >> 32;
}

void fdb_hash_pages(const uint8_t *pages, uint64_t page_count, uint64_t seed, uint64_t *sums) {
    for (uint64_t page = 0; page < page_count; page++) sums[page] = fdb_hash_page(pages + page * PAGE, seed + page);
}
