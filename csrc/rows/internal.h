/* Finding, taking, copying and decoding rows. */
#ifndef FDB_ROWS_INTERNAL_H
#define FDB_ROWS_INTERNAL_H

#include "io/internal.h"
#include "rows/api.h"

struct fdb_access {
    int (*take)(fdb_reader *reader, const fdb_take *take, uint64_t *unfinished, fdb_job *job);
    bool from_maps;
};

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

/* cache.c: hold the lock from a lookup until its row has been copied. */
void fdb_cache_lock(void);
void fdb_cache_unlock(void);
const uint8_t *fdb_cache_find(fdb_cache *cache, uint64_t row);
void fdb_cache_insert(fdb_cache *cache, uint64_t row, const uint8_t *bytes);

/* take.c and take_mapped.c */
int fdb_run_take(fdb_reader *reader, const fdb_take *take, fdb_job *job);
int fdb_take_rows(fdb_reader *reader, const fdb_take *take, uint64_t *unfinished, fdb_job *job);
int fdb_take_mapped(fdb_reader *reader, const fdb_take *take, uint64_t *unfinished, fdb_job *job);
/* fdb_file_refresh, for each of its files. */
int fdb_source_refresh(const fdb_source *source, fdb_fault *fault);
/* As a take without a codec or hot rows, but row i goes to `out + places[i] * stride`. */
int fdb_take_to_places(fdb_reader *reader, const fdb_take *take, const uint32_t *places, uint64_t stride, fdb_job *job);
/* `workspace` is two words for each row, or NULL for the reader's own. */
int fdb_read_into_memory(fdb_reader *reader, const fdb_take *take, uint64_t *workspace, fdb_job *job);
/* If these rows lie together in one file, reads their pages into `buffer`, which is from fdb_map_private, and checks
 * them there. That spares a sort and a copy. `*rows` is then the first of them, and is otherwise left alone. */
int fdb_read_as_they_lie(fdb_reader *reader, const fdb_source *source, uint64_t first_row, uint64_t count, uint8_t *buffer,
                         const uint8_t **rows, fdb_job *job);

#endif
