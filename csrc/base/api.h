/* Errors, pages, and checksummed files. */
#ifndef FDB_BASE_API_H
#define FDB_BASE_API_H

#include <stdint.h>

enum { FDB_PAGE_BYTES = 4096 };

enum {
    FDB_CORRUPT = -1000,   /* fault.page of fault.file does not match its checksum, or makes no sense */
    FDB_TRUNCATED = -1001, /* fault.file ends before fault.page */
    FDB_UNMAPPED = -1002,  /* the mapped address fault.value could not be read */
    FDB_BAD_ID = -1003,    /* the id fault.value is out of range */
    FDB_MALFORMED = -1004, /* an encoded row matches its checksum, but cannot be decoded */
    FDB_TOO_MANY = -1005,  /* a hop would draw over 2^FDB_DRAW_BITS edges */
    FDB_BAD_EDGE = -1006   /* the graph of route number fault.value holds an edge that cannot exist */
};

typedef struct {
    uint64_t file; /* the id of an fdb_file */
    uint64_t page;
    int64_t value;
} fdb_fault;

/* sums[i] is XXH3-64 of page i of `pages`, seeded with `seed + i`. */
void fdb_hash_pages(const uint8_t *pages, uint64_t page_count, uint64_t seed, uint64_t *sums);

/* Limits later calls to SIMD level 0 (portable), 1 (AVX2 or NEON) or 2 (AVX-512); returns the level now in use. */
int fdb_simd_limit(int level);

/* A file whose page p, padded with zeros, hashes to sums[p] under the seed `id + p`. Only scratch is ever written. */
typedef struct {
    int fd;
    uint64_t id;
    uint64_t nbytes;
    const uint8_t *map;
    uint64_t *sums;
    uint64_t *checked; /* a bit a page, zero at first: set once the mapped page has matched */
    int64_t stamp;     /* the modification time that `checked` holds for */
} fdb_file;

/* Maps a file read-only, keeping no descriptor. `resident` tunes read-ahead for a file that will fit in RAM. */
int fdb_map(int fd, uint64_t nbytes, int resident, void **address);
void fdb_unmap(void *address, uint64_t nbytes);

#endif
