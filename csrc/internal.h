/* What the C files share among themselves. */
#ifndef FDB_INTERNAL_H
#define FDB_INTERNAL_H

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

#include "fdb.h"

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

/* copy.c: row copies are queued, so that their memory can be prefetched. */
enum { COPY_BLOCK = 256 };
typedef struct {
    uint64_t row_bytes, out_bytes; /* they differ if there is a codec */
    bool streams;                  /* the output is too large to stay in cache, so write past it */
    const fdb_take *decoding;      /* or NULL */
    uint64_t *unfinished;          /* for a sparse table: what fdb_decode_slot gave for each row of the output */
    unsigned count;
    const uint8_t *from[COPY_BLOCK];
    uint8_t *to[COPY_BLOCK];
} copier;

static inline uint64_t taken_row_bytes(const fdb_take *take) {
    return take->codec ? take->codec->columns * take->codec->item_bytes : take->source->row_bytes;
}

void fdb_copier_start(copier *copies, uint64_t row_bytes, uint64_t total_rows);
void fdb_copier_start_take(copier *copies, const fdb_take *take, uint64_t *unfinished);
void fdb_copier_flush(copier *copies);

static inline void copy_row(copier *copies, uint8_t *to, const uint8_t *from) {
    copies->from[copies->count] = from;
    copies->to[copies->count] = to;
    if (++copies->count == COPY_BLOCK) fdb_copier_flush(copies);
}

/* codec.c: with `streams`, the row is whole, aligned cache lines, and the caller fences. */
void fdb_decode_row(const fdb_codec *codec, const uint8_t *from, uint8_t *to, int simd_level, bool streams);

/* sparse.c: returns 0, or one more than the number of a long row, which it only zeroes; UINT64_MAX for nonsense. */
uint64_t fdb_decode_slot(const fdb_codec *codec, const uint8_t *from, uint64_t slot_bytes, uint8_t *to);
/* `unfinished` has as much room again after it. */
int fdb_finish_long_rows(fdb_reader *reader, const fdb_take *take, uint64_t *unfinished, fdb_job *job);

/* queue_*.c: asynchronous reads and writes. At most QUEUE_DEPTH are pending, and their tags are distinct and below it. */
enum { QUEUE_DEPTH = 256 };
typedef struct {
    uint32_t tag, nbytes;
    int fd;
    bool writes;
    uint8_t *buffer;
    uint64_t offset;
} request;

typedef struct {
    uint32_t tag;
    int32_t result; /* bytes moved, or -errno */
} completion;

typedef struct queue {
    void (*push)(struct queue *self, request transfer);
    /* Starts what was pushed and returns completions: `wanted` if it can, and none only if none are wanted. */
    unsigned (*wait)(struct queue *self, unsigned wanted, completion *done);
    void (*destroy)(struct queue *self, bool forked);
} queue;

int fdb_uring_create(queue **created);
int fdb_pread_create(queue **created);

/* pipeline.c */

/* It claims parts of the work until none is left, so any number of threads may run it at once. */
typedef int shared_work(fdb_reader *reader, void *argument, fdb_job *job);
/* Runs `body` on this thread, and on up to `helpers` of its pipeline's threads that are idle meanwhile. Each has its own
 * reader and job, whose counters and first failure end up in `job`. */
int fdb_share_work(fdb_reader *reader, uint64_t helpers, shared_work *body, void *argument, fdb_job *job);
/* Moving this much is worth waking a helper. */
enum { HELPER_BYTES = 2 << 20 };
/* Around a wait, so that another thread may use the core. */
void fdb_leave_core(const fdb_reader *reader);
void fdb_take_core(const fdb_reader *reader);

/* reader.c */
enum { EXTENT_BYTES = 1 << 20 }; /* the longest request, unless one row is longer */

typedef struct {
    const fdb_file *file;
    uint64_t offset, nbytes; /* whole pages */
    uint8_t *buffer;         /* from fdb_map_private; staging memory, unless `next` sets it */
    const void *context;     /* these three are the task's */
    uint64_t first, last;
    uint64_t filled, staged_bytes;
    unsigned retries;
    bool finished;
} extent;

/* A series of reads or of writes; `next` describes one. `consume` checks and uses a read once it has arrived.
 * A task that writes has `fill` instead, which makes the bytes and returns how many; the loop pads and hashes them.
 * Several threads may serve a task. `next` is called under its lock, and the others are not. */
typedef struct task {
    bool (*next)(struct task *self, extent *read);
    int (*consume)(const struct task *self, const extent *read, fdb_fault *fault);
    uint64_t (*fill)(const struct task *self, const extent *write);
    bool (*meanwhile)(struct task *self); /* optional: does a little other work, and says whether more is left */
    uint64_t longest_bytes;
    uint64_t about_bytes; /* of all that it moves, which decides how many threads may help */
    bool from_maps;       /* copies from the files' maps, whatever the reader */
    bool has_failed;      /* this and the lock are the loop's */
    pthread_mutex_t lock;
} task;

struct fdb_reader {
    queue *queue; /* NULL copies from the files' maps */
    pid_t owner;
    fdb_pipeline *pipeline; /* or NULL */
    int cancelled;
    unsigned in_flight;
    uint8_t *staging;
    uint64_t staging_bytes, usual_staging_bytes;
    uint64_t *workspace;
    uint64_t workspace_bytes;
    extent extents[QUEUE_DEPTH];
};

/* Makes it one of a pipeline's `count` readers, which divide their staging memory; or with NULL, its own again. */
void fdb_reader_join(fdb_reader *reader, fdb_pipeline *pipeline, uint32_t count);
int fdb_pump(fdb_reader *reader, task *work, fdb_job *job);
/* The task's next extent, which no other thread then gets. */
bool fdb_claim(task *work, extent *next);

struct fdb_access {
    int (*take)(fdb_reader *reader, const fdb_take *take, uint64_t *unfinished, fdb_job *job);
    bool from_maps;
};

/* Room for `count` words until the job ends, or NULL. */
uint64_t *fdb_workspace(fdb_reader *reader, uint64_t count);
/* Gives a large one back, so that an idle reader holds little. */
void fdb_trim_workspace(fdb_reader *reader);

/* The operations: range.c, take.c, take_mapped.c, lane.c, hop.c, pass.c, pool.c */
int fdb_read_ranges(fdb_reader *reader, const fdb_range *ranges, uint64_t count, fdb_job *job);
/* If these rows lie together in one file, reads their pages into `buffer`, which is from fdb_map_private, and checks
 * them there. That spares a sort and a copy. `*rows` is then the first of them, and is otherwise left alone. */
int fdb_read_as_they_lie(fdb_reader *reader, const fdb_source *source, uint64_t first_row, uint64_t count, uint8_t *buffer,
                         const uint8_t **rows, fdb_job *job);
int fdb_write_ranges(fdb_reader *reader, const fdb_range *ranges, uint64_t count, fdb_job *job);
/* A `consume` that only checks every page. */
int fdb_check_extent(const task *work, const extent *read, fdb_fault *fault);
void fdb_widen_integers(const fdb_widen *widen);
int fdb_run_walk(fdb_reader *reader, fdb_sample *sample, fdb_job *job);
int fdb_deal_rows(const fdb_deal *deal);
void fdb_squeeze_words(const fdb_squeeze *squeeze);
void fdb_restore_words(const fdb_squeeze *squeeze);
int fdb_run_take(fdb_reader *reader, const fdb_take *take, fdb_job *job);
int fdb_take_rows(fdb_reader *reader, const fdb_take *take, uint64_t *unfinished, fdb_job *job);
/* As a take without a codec or hot rows, but row i goes to `out + places[i] * stride`. */
int fdb_take_to_places(fdb_reader *reader, const fdb_take *take, const uint32_t *places, uint64_t stride, fdb_job *job);
/* `workspace` is two words for each row, or NULL for the reader's own. */
int fdb_fill_window(fdb_reader *reader, const fdb_take *take, uint64_t *workspace, fdb_job *job);
int fdb_take_mapped(fdb_reader *reader, const fdb_take *take, uint64_t *unfinished, fdb_job *job);
int fdb_pack_range(fdb_reader *reader, const fdb_pack *pack, fdb_job *job);
int fdb_take_from_lane(fdb_reader *reader, const fdb_lane_take *wanted, fdb_job *job);
int fdb_run_hop(fdb_reader *reader, const fdb_hop *hop, fdb_job *job);
int fdb_load_slice(fdb_reader *reader, fdb_slice *slice, fdb_job *job);
int fdb_add_slice(fdb_reader *reader, fdb_slice *slice, fdb_job *job);
int fdb_redeal_rows(fdb_reader *reader, fdb_pool *pool, fdb_job *job);
int fdb_send_rows_home(fdb_reader *reader, fdb_pool *pool, fdb_job *job);
int fdb_advance_window(fdb_reader *reader, const fdb_advance *advance, fdb_job *job);

/* inbox.c */
static inline uint64_t slot_bytes_of(const fdb_pool *pool) { return pool->weight_bytes + pool->state_bytes; }
static inline uint64_t record_bytes_of(const fdb_pool *pool) { return sizeof(int64_t) + slot_bytes_of(pool); }
static inline uint64_t block_rows_of(const fdb_pool *pool) { return pool->block_bytes / record_bytes_of(pool); }
/* Appends to each inbox i the slots that `order` lists from bounds[i] up to bounds[i + 1]. */
int fdb_post_slots(fdb_reader *reader, fdb_pool *pool, const uint64_t *bounds, fdb_job *job);
/* Moves an inbox's first `count` records, which are whole blocks or all of it, to the slots that `order` lists. It sets
 * their ids, and frees their blocks. */
int fdb_collect_records(fdb_reader *reader, fdb_pool *pool, fdb_inbox *inbox, const uint8_t *tail, uint64_t count,
                        fdb_job *job);
int fdb_overlay_range(fdb_reader *reader, const fdb_overlay *overlay, fdb_job *job);

static inline uint64_t patched_row(const fdb_source *source, uint64_t row) {
    uint64_t bit = row & source->patch_mask;
    if (!source->patch_count || !(source->patch_filter[bit / 64] >> bit % 64 & 1)) return row;
    const uint64_t *starts = source->patch_starts + (row >> source->patch_shift);
    uint64_t at = starts[0] + lower_bound(source->patch_keys + starts[0], starts[1] - starts[0], row);
    return at < starts[1] && source->patch_keys[at] == row ? source->patch_rows[at] : row;
}

static inline const fdb_piece *find_piece(const fdb_source *source, uint64_t row) {
    const fdb_piece *piece = source->pieces;
    if (row < piece[1].first_row) return piece;
    for (uint64_t count = source->piece_count; count > 1;) {
        uint64_t half = count / 2;
        piece += half & -(uint64_t)(piece[half].first_row <= row);
        count -= half;
    }
    return piece;
}

static inline uint64_t row_offset(const fdb_piece *piece, uint64_t row, uint64_t row_bytes) {
    return piece->offset + (row - piece->first_row) * row_bytes;
}

/* cache.c: hold the lock from a lookup until its row has been copied. */
void fdb_cache_lock(void);
void fdb_cache_unlock(void);
const uint8_t *fdb_cache_find(fdb_cache *cache, uint64_t row);
void fdb_cache_insert(fdb_cache *cache, uint64_t row, const uint8_t *bytes);

#endif
