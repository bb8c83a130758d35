/* Taking rows straight from mapped files, for tables that fit in memory. */
#include "internal.h"

#include <pthread.h>

/* Starting a thread costs about as much as copying a tenth of THREAD_BYTES. */
enum { SHARE_ROWS = 1024, SHARE_BYTES = 1 << 20, THREAD_BYTES = 4 << 20, THREAD_LIMIT = 64, AHEAD = 16 };

typedef struct {
    const fdb_reader *reader;
    const fdb_take *take;
    uint64_t *unfinished;
    uint64_t *claimed_rows; /* shared: threads claim rows as they go, so a late one delays nobody */
    pthread_t thread;
    int status;
    fdb_fault fault;
} worker;

static int copy_shares(void *argument) {
    worker *self = argument;
    const fdb_take *take = self->take;
    const fdb_source *source = take->source;
    uint64_t row_bytes = source->row_bytes, first;
    copier copies;
    fdb_copier_start_take(&copies, take, self->unfinished);
    uint64_t share = min_u64(SHARE_ROWS, 1 + SHARE_BYTES / (copies.out_bytes + 1));
    while ((first = __atomic_fetch_add(self->claimed_rows, share, __ATOMIC_RELAXED)) < take->count) {
        if (LOAD(self->reader->cancelled)) return -ECANCELED;
        for (uint64_t i = first; i < min_u64(first + share, take->count); i++) {
            uint64_t row = (uint64_t)take->rows[i];
            if (row >= source->row_count) {
                self->fault.value = (int64_t)row;
                return FDB_BAD_ID;
            }
            if (!row_bytes) continue;
            if (source->patch_count && i + AHEAD < take->count)
                __builtin_prefetch(&source->patch_filter[((uint64_t)take->rows[i + AHEAD] & source->patch_mask) / 64]);
            row = patched_row(source, row);
            const fdb_piece *piece = find_piece(source, row);
            uint64_t offset = row_offset(piece, row, row_bytes);
            int status = check_mapped(piece->file, offset, row_bytes, &self->fault);
            if (status) return status;
            copy_row(&copies, take->out + i * copies.out_bytes, piece->file->map + offset);
        }
        fdb_copier_flush(&copies);
    }
    return 0;
}

static void *work(void *argument) {
    worker *self = argument;
    self->status = fdb_guarded(copy_shares, self, &self->fault);
    return NULL;
}

int fdb_take_mapped(fdb_reader *reader, const fdb_take *take, uint64_t *unfinished, fdb_job *job) {
    const fdb_source *source = take->source;
    int status = 0;
    for (uint64_t i = 0; i < source->piece_count; i++)
        if ((status = fdb_file_refresh(source->pieces[i].file, &job->fault))) return status;

    uint64_t nbytes = take->count * source->row_bytes, claimed_rows = 0, started = 1;
    uint64_t out_bytes = take->codec ? take->count * take->codec->columns * take->codec->item_bytes : nbytes;
    uint64_t wanted = min_u64(min_u64((uint64_t)source->threads, THREAD_LIMIT), 1 + out_bytes / THREAD_BYTES);
    worker workers[THREAD_LIMIT];
    workers[0] = (worker){.reader = reader, .take = take, .unfinished = unfinished, .claimed_rows = &claimed_rows};
    for (; started < wanted; started++) {
        workers[started] = workers[0];
        if (pthread_create(&workers[started].thread, NULL, work, &workers[started])) break;
    }
    work(&workers[0]);
    for (uint64_t i = 0; i < started; i++) {
        if (i) pthread_join(workers[i].thread, NULL);
        if (workers[i].status && !status) {
            status = workers[i].status;
            job->fault = workers[i].fault;
        }
    }
    if (status) return status;
    job->counters.rows += take->count;
    job->counters.bytes_read += nbytes;
    return 0;
}
