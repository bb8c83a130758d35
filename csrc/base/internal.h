/* What every C file shares. It comes first, since it sets the feature macros. */
#ifndef FDB_BASE_INTERNAL_H
#define FDB_BASE_INTERNAL_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#define _FILE_OFFSET_BITS 64

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#include "base/api.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "featuredb needs a little-endian 64-bit machine"
#endif

#define INLINE static inline __attribute__((always_inline))
#define PAGE ((uint64_t)FDB_PAGE_BYTES)
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELAXED)

enum { LINE_BYTES = 64, PREFETCH_BYTES = 512 }; /* the most of a row that is prefetched */

static inline uint64_t min_u64(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t max_u64(uint64_t a, uint64_t b) { return a > b ? a : b; }
static inline uint64_t page_ceil(uint64_t nbytes) { return (nbytes + PAGE - 1) / PAGE * PAGE; }
static inline unsigned bit_length(uint64_t value) { return value ? 64 - (unsigned)__builtin_clzll(value) : 0; }

/* SplitMix64. Its state moves on by this for each number. */
#define GOLDEN_GAMMA 0x9E3779B97F4A7C15u
static inline uint64_t next_random(uint64_t *state) {
    uint64_t z = *state += GOLDEN_GAMMA;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return z ^ (z >> 31);
}

/* Maps a uniform 64-bit value to [0, bound). */
static inline uint64_t scale_below(uint64_t value, uint64_t bound) {
    return (uint64_t)((__uint128_t)value * bound >> 64);
}

/* The first position in ascending `values` that holds `key` or more. */
static inline uint64_t lower_bound(const uint64_t *values, uint64_t count, uint64_t key) {
    uint64_t low = 0;
    while (count > 1) {
        uint64_t half = count / 2;
        low += half & -(uint64_t)(values[low + half - 1] < key); /* a mask, since a branch would be a coin toss */
        count -= half;
    }
    return low + (count && values[low] < key);
}

/* hash.c */
int fdb_simd_level(void);
uint64_t fdb_hash_page(const uint8_t *page, uint64_t seed);

/* file.c */
int fdb_guarded(int (*body)(void *), void *argument, fdb_fault *fault);
int fdb_fail(int status, const fdb_file *file, uint64_t page, fdb_fault *fault);
int fdb_check_page(const fdb_file *file, uint64_t page, const uint8_t *bytes, fdb_fault *fault);
int fdb_check_mapped_page(fdb_file *file, uint64_t page, fdb_fault *fault);
/* Forgets which pages were checked if the file has been written to since. Call before using `checked`. */
int fdb_file_refresh(fdb_file *file, fdb_fault *fault);

static inline int check_mapped(fdb_file *file, uint64_t offset, uint64_t nbytes, fdb_fault *fault) {
    for (uint64_t page = offset / PAGE; page * PAGE < offset + nbytes; page++) {
        if (__builtin_expect(!(LOAD(file->checked[page / 64]) >> page % 64 & 1), 0)) {
            int status = fdb_check_mapped_page(file, page, fault);
            if (status) return status;
        }
    }
    return 0;
}

#endif
