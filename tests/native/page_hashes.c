/* Prints, for each SIMD level, that level and the checksums of the pages on stdin. Their first seed is 2^40. */
#include "check.h"

int main(int argc, char **argv) {
    uint64_t count = rounds_in(argc, argv), sum;
    uint8_t *pages = malloc(count * PAGE);
    CHECK(fread(pages, PAGE, count, stdin) == count);
    for (int level = 0; fdb_simd_limit(level) == level; level++) {
        printf("%d", level);
        for (uint64_t page = 0; page < count; page++) {
            fdb_hash_pages(pages + page * PAGE, 1, ((uint64_t)1 << 40) + page, &sum);
            printf(" %llu", (unsigned long long)sum);
        }
        printf("\n");
    }
    free(pages);
}
