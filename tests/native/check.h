/* What every C test shares. Each is a program that works in the current folder, and takes its number of rounds. */
#include "rows/internal.h"

#include "fdb.h"

#include <stdio.h>

static uint64_t round_number, random_state;

#define CHECK(condition)                                                                             \
    do {                                                                                             \
        if (!(condition)) {                                                                          \
            fprintf(stderr, "line %d, round %lu: %s\n", __LINE__, (unsigned long)round_number, #condition); \
            exit(1);                                                                                 \
        }                                                                                            \
    } while (0)

static inline uint64_t below(uint64_t bound) { return scale_below(next_random(&random_state), bound); }

static inline void fill_at_random(uint8_t *bytes, uint64_t count) {
    for (uint64_t at = 0; at < count; at++) bytes[at] = (uint8_t)next_random(&random_state);
}

static inline uint64_t rounds_in(int argc, char **argv) {
    CHECK(argc == 2);
    return strtoul(argv[1], NULL, 10);
}
