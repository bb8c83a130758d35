/* Taking rows straight from mapped files, for tables that fit in memory. */
#include "rows/internal.h"

enum { SHARE_ROWS = 1024, SHARE_BYTES = 1 << 20, AHEAD_ROWS = 16 };

typedef struct {
    const fdb_take *take;
    uint64_t *unfinished;
    uint64_t claimed_rows; /* threads claim rows as they go, so a late one delays nobody */
} mapped_take;

typedef struct {
    const fdb_reader *reader;
    mapped_take *shared;
    fdb_fault *fault;
} worker;

static int copy_shares(void *argument) {
    worker *self = argument;
    const fdb_take *take = self->shared->take;
    const fdb_source *source = take->source;
    uint64_t row_bytes = source->row_bytes, first;
    copier copies;
    fdb_copier_start_take(&copies, take, self->shared->unfinished);
    uint64_t share = min_u64(SHARE_ROWS, 1 + SHARE_BYTES / (copies.out_bytes + 1));
    while ((first = __atomic_fetch_add(&self->shared->claimed_rows, share, __ATOMIC_RELAXED)) < take->count) {
        if (LOAD(self->reader->cancelled)) return -ECANCELED;
        for (uint64_t i = first; i < min_u64(first + share, take->count); i++) {
            uint64_t row = (uint64_t)take->rows[i];
            if (row >= source->row_count) {
                self->fault->value = (int64_t)row;
                return FDB_BAD_ID;
            }
            if (!row_bytes) continue;
            if (source->patch_count && i + AHEAD_ROWS < take->count)
                __builtin_prefetch(&source->patch_filter[((uint64_t)take->rows[i + AHEAD_ROWS] & source->patch_mask) / 64]);
            row = patched_row(source, row);
            const fdb_piece *piece = find_piece(source, row);
            uint64_t offset = row_offset(piece, row, row_bytes);
            int status = check_mapped(piece->file, offset, row_bytes, self->fault);
            if (status) return status;
            copy_row(&copies, take->out + i * copies.out_bytes, piece->file->map + offset);
        }
        fdb_copier_flush(&copies);
    }
    return 0;
}

static int work(fdb_reader *reader, void *shared, fdb_job *job) {
    return fdb_guarded(copy_shares, &(worker){.reader = reader, .shared = shared, .fault = &job->fault}, &job->fault);
}

int fdb_source_refresh(const fdb_source *source, fdb_fault *fault) {
    int status = 0;
    for (uint64_t i = 0; i < source->piece_count && !status; i++) status = fdb_file_refresh(source->pieces[i].file, fault);
    return status;
}

int fdb_take_mapped(fdb_reader *reader, const fdb_take *take, uint64_t *unfinished, fdb_job *job) {
    const fdb_source *source = take->source;
    int status = fdb_source_refresh(source, &job->fault);
    if (status) return status;
    uint64_t helpers = take->count * taken_row_bytes(take) / HELPER_BYTES;
    mapped_take shared = {.take = take, .unfinished = unfinished};
    status = fdb_share_work(reader, helpers, work, &shared, job);
    if (status) return status;
    job->counters.rows += take->count;
    job->counters.bytes_read += take->count * source->row_bytes;
    return 0;
}
