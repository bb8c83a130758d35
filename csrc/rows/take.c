/* Taking rows from a source: sort the ones on disk, merge them into requests, check pages, scatter. */
#include "rows/internal.h"

enum { RADIX_BITS = 11, SMALL_SORT_ROWS = 32, SCAN_BYTES = 2 << 20 };

/* An entry is `row << shift | place`, where place is the row's position in the output. */
typedef struct {
    task base;
    const fdb_source *source;
    const fdb_take *take;
    uint64_t *entries, count, cursor;
    unsigned shift;
    uint8_t *out;
    fdb_cache *cache; /* gains the rows that are read; or NULL */
    uint64_t scanned; /* how far the copying of rows that are in memory has come */
    uint8_t *scanned_out;
    uint64_t out_bytes;   /* of a row */
    uint64_t *unfinished; /* as in a copier */
    const uint32_t *places; /* or NULL: where in the output each position's row goes */
} row_task;

static inline uint64_t row_of(const row_task *self, uint64_t at) { return self->entries[at] >> self->shift; }
static inline uint64_t place_of(const row_task *self, uint64_t at) {
    return self->entries[at] & (((uint64_t)1 << self->shift) - 1);
}

/* Sorts the entries by row, using the workspace after them. */
static void sort_entries(row_task *self) {
    uint64_t *from = self->entries, *to = from + self->count, count = self->count, any = 0;
    if (count <= SMALL_SORT_ROWS) {
        for (uint64_t i = 1; i < count; i++) {
            uint64_t entry = from[i], at = i;
            for (; at && from[at - 1] > entry; at--) from[at] = from[at - 1];
            from[at] = entry;
        }
        return;
    }
    for (uint64_t i = 0; i < count; i++) any |= from[i];
    unsigned bits = bit_length(any >> self->shift), passes = (bits + RADIX_BITS - 1) / RADIX_BITS;
    for (unsigned pass = 0; pass < passes; pass++) {
        unsigned digit_bits = (bits + passes - 1) / passes, shift = self->shift + pass * digit_bits;
        uint64_t starts[1 << RADIX_BITS], mask = ((uint64_t)1 << digit_bits) - 1, total = 0;
        memset(starts, 0, (mask + 1) * sizeof *starts);
        for (uint64_t i = 0; i < count; i++) starts[from[i] >> shift & mask]++;
        for (uint64_t digit = 0; digit <= mask; digit++) {
            total += starts[digit];
            starts[digit] = total - starts[digit];
        }
        for (uint64_t i = 0; i < count; i++) to[starts[from[i] >> shift & mask]++] = from[i];
        self->entries = to;
        to = from;
        from = self->entries;
    }
}

static bool next_of_rows(task *base, extent *read) {
    row_task *self = (row_task *)base;
    if (self->cursor == self->count) return false;
    const fdb_source *source = self->source;
    uint64_t row_bytes = source->row_bytes, row = row_of(self, self->cursor);
    const fdb_piece *piece = find_piece(source, row);
    uint64_t offset = row_offset(piece, row, row_bytes), start = offset - offset % PAGE;
    uint64_t end = page_ceil(offset + row_bytes), at = self->cursor + 1;
    uint64_t reach = (source->gap_pages + 1) * PAGE, limit = start + base->longest_bytes;
    for (; at < self->count && (row = row_of(self, at)) < piece[1].first_row; at++) {
        offset = row_offset(piece, row, row_bytes);
        if (offset >= end + reach || offset + row_bytes > limit) break;
        end = page_ceil(offset + row_bytes);
    }
    read->file = piece->file;
    read->offset = start;
    read->nbytes = end - start;
    read->context = piece;
    read->first = self->cursor;
    read->last = self->cursor = at;
    return true;
}

static inline uint8_t *target_of(const row_task *self, uint64_t at) {
    uint64_t place = place_of(self, at);
    return self->out + (self->places ? self->places[place] : place) * self->out_bytes;
}

static void add_to_cache(const row_task *self, const extent *read) {
    fdb_cache_lock();
    for (uint64_t i = read->first; i < read->last; i++) {
        uint64_t offset = row_offset(read->context, row_of(self, i), self->source->row_bytes);
        fdb_cache_insert(self->cache, row_of(self, i), read->buffer + (offset - read->offset));
    }
    fdb_cache_unlock();
}

/* Pages that only fill a gap are never used, so they are not checked. */
static int consume_rows(const task *base, const extent *read, fdb_fault *fault) {
    const row_task *self = (const row_task *)base;
    copier copies;
    fdb_copier_start_take(&copies, self->take, self->unfinished);
    uint64_t row_bytes = self->source->row_bytes, checked_bytes = 0;
    for (uint64_t i = read->first; i < read->last; i++) {
        uint64_t at = row_offset(read->context, row_of(self, i), row_bytes) - read->offset;
        for (checked_bytes = max_u64(checked_bytes, at - at % PAGE); checked_bytes < at + row_bytes;
             checked_bytes += PAGE) {
            uint64_t page = (read->offset + checked_bytes) / PAGE;
            int status = fdb_check_page(read->file, page, read->buffer + checked_bytes, fault);
            if (status) return status;
        }
        copy_row(&copies, target_of(self, i), read->buffer + at);
    }
    fdb_copier_flush(&copies);
    if (self->cache) add_to_cache(self, read);
    return 0;
}

static bool copy_from_memory(task *base) {
    row_task *self = (row_task *)base;
    const fdb_source *source = self->source;
    const fdb_take *take = self->take;
    uint64_t row_bytes = source->row_bytes, out_bytes = self->out_bytes;
    pthread_mutex_lock(&base->lock);
    uint64_t first = self->scanned, end = min_u64(take->count, first + 1 + SCAN_BYTES / out_bytes), kept = end - first;
    for (uint64_t i = first; source->skip_rows && i < end; i++) kept -= (uint64_t)take->rows[i] < source->skip_rows;
    uint8_t *to = self->scanned_out;
    self->scanned = end;
    self->scanned_out += kept * out_bytes;
    pthread_mutex_unlock(&base->lock);

    copier copies;
    fdb_copier_start_take(&copies, take, self->unfinished);
    for (uint64_t i = first; i < end; i++) {
        int64_t row = take->rows[i];
        if ((uint64_t)row < source->skip_rows) continue;
        if (row < (int64_t)source->hot_rows)
            copy_row(&copies, to, row < 0 ? take->in_memory + (uint64_t)~row * row_bytes
                                          : source->hot + ((uint64_t)row - source->skip_rows) * row_bytes);
        to += out_bytes;
    }
    fdb_copier_flush(&copies);
    return end < take->count;
}

/* Checks every row, and lists those that are not in memory, sorted. With `closes_up`, a place leaves out the
 * skipped rows before it. Counts the hot rows as cache hits. */
static int start(row_task *self, uint64_t *workspace, const fdb_take *take, bool closes_up, fdb_job *job) {
    const fdb_source *source = take->source;
    if (!workspace) return -ENOMEM;
    self->base = (task){.next = next_of_rows, .consume = consume_rows, .from_maps = source->access->from_maps,
                        .longest_bytes = max_u64(EXTENT_BYTES, page_ceil(source->row_bytes) + PAGE)};
    self->source = source;
    self->take = take;
    self->entries = workspace;
    self->cursor = self->scanned = 0;
    self->shift = bit_length(take->count);
    self->out = self->scanned_out = take->out;
    self->cache = NULL;
    self->out_bytes = taken_row_bytes(take);
    self->unfinished = NULL;
    self->places = NULL;
    if (bit_length(source->pieces[source->piece_count].first_row) + self->shift > 64) return -EOVERFLOW;

    uint64_t count = 0, place = 0, hits = 0, skip_rows = closes_up ? source->skip_rows : 0;
    for (uint64_t i = 0; i < take->count; i++) {
        uint64_t row = (uint64_t)take->rows[i];
        if (row < source->row_count) { /* no branch on hot or cold, which is a coin toss */
            bool hot = row < source->hot_rows;
            self->entries[count] = patched_row(source, row) << self->shift | place;
            count += !hot;
            hits += hot;
        } else if (~row >= take->in_memory_rows) {
            job->fault.value = take->rows[i];
            return FDB_BAD_ID;
        }
        place += row >= skip_rows;
    }
    self->count = source->row_bytes ? count : 0;
    self->base.about_bytes = take->count * self->out_bytes + self->count * PAGE / 4; /* a scattered row costs more */
    if (closes_up) job->counters.cache_hits += hits;
    return 0;
}

static void serve_from_cache(row_task *self, fdb_job *job) {
    uint64_t missed = 0;
    copier copies;
    fdb_copier_start_take(&copies, self->take, self->unfinished);
    fdb_cache_lock();
    for (uint64_t i = 0; i < self->count; i++) {
        const uint8_t *bytes = fdb_cache_find(self->source->cache, row_of(self, i));
        if (bytes) copy_row(&copies, target_of(self, i), bytes);
        else self->entries[missed++] = self->entries[i];
    }
    fdb_copier_flush(&copies);
    fdb_cache_unlock();
    job->counters.cache_hits += self->count - missed;
    self->count = missed;
}

int fdb_take_rows(fdb_reader *reader, const fdb_take *take, uint64_t *unfinished, fdb_job *job) {
    row_task work;
    const fdb_source *source = take->source;
    int status = start(&work, fdb_workspace(reader, 2 * take->count), take, true, job);
    if (status) return status;
    work.unfinished = unfinished;
    work.cache = source->cache;
    if (work.cache) serve_from_cache(&work, job);
    if (source->row_bytes && (source->hot_rows || take->in_memory_rows)) work.base.meanwhile = copy_from_memory;
    sort_entries(&work);
    status = fdb_pump(reader, &work.base, job);
    if (status) return status;
    job->counters.rows += take->count;
    return 0;
}

const fdb_access *const fdb_by_requests = &(const fdb_access){fdb_take_rows, false};
const fdb_access *const fdb_from_maps = &(const fdb_access){fdb_take_rows, true};
const fdb_access *const fdb_in_place = &(const fdb_access){fdb_take_mapped, true};

int fdb_run_take(fdb_reader *reader, const fdb_take *take, fdb_job *job) {
    uint64_t *unfinished = NULL;
    if (take->codec && take->codec->kind == FDB_SPARSE) {
        unfinished = calloc(take->count + 1, 2 * sizeof *unfinished);
        if (!unfinished) return -ENOMEM;
    }
    int status = take->source->access->take(reader, take, unfinished, job);
    if (unfinished && !status) status = fdb_finish_long_rows(reader, take, unfinished, job);
    free(unfinished);
    return status;
}

int fdb_take_to_places(fdb_reader *reader, const fdb_take *take, const uint32_t *places, uint64_t stride, fdb_job *job) {
    row_task work;
    int status = start(&work, fdb_workspace(reader, 2 * take->count), take, false, job);
    if (status) return status;
    work.places = places;
    work.out_bytes = stride;
    sort_entries(&work);
    return fdb_pump(reader, &work.base, job);
}

int fdb_read_into_memory(fdb_reader *reader, const fdb_take *take, uint64_t *workspace, fdb_job *job) {
    row_task work;
    int status = start(&work, workspace ? workspace : fdb_workspace(reader, 2 * take->count), take, false, job);
    if (status) return status;
    sort_entries(&work);
    uint64_t distinct = 0;
    for (uint64_t i = 0; i < work.count; i++) {
        uint64_t row = row_of(&work, i), place = place_of(&work, i);
        if (!distinct || row != row_of(&work, distinct - 1)) {
            if (distinct == take->in_memory_rows) break; /* each batch reads the rest for itself */
            work.entries[distinct] = row << work.shift | distinct;
            distinct++;
        }
        take->rows[place] = ~(int64_t)(distinct - 1);
    }
    work.count = distinct;
    work.out = take->in_memory;
    return fdb_pump(reader, &work.base, job);
}

int fdb_read_as_they_lie(fdb_reader *reader, const fdb_source *source, uint64_t first_row, uint64_t count, uint8_t *buffer,
                         const uint8_t **rows, fdb_job *job) {
    const fdb_piece *piece = find_piece(source, first_row);
    if (source->patch_count || source->access != fdb_by_requests || first_row + count > piece[1].first_row) return 0;
    uint64_t offset = row_offset(piece, first_row, source->row_bytes);
    uint64_t skew = offset % PAGE;
    uint64_t nbytes = page_ceil(skew + count * source->row_bytes);
    *rows = buffer + skew;
    fdb_range pages = {.file = piece->file, .offset = offset - skew, .nbytes = nbytes, .memory = buffer};
    return fdb_read_in_place(reader, &pages, job);
}

int fdb_predict(fdb_reader *reader, const fdb_source *source, const int64_t *rows, uint64_t count,
                fdb_counters *counters) {
    row_task work;
    fdb_job job = {0};
    fdb_take take = {.source = source, .rows = (int64_t *)rows, .count = count, .in_memory_rows = 1};
    int status = start(&work, fdb_workspace(reader, 2 * count), &take, false, &job);
    if (status) return status;
    sort_entries(&work);
    for (extent read; next_of_rows(&work.base, &read); counters->requests++) counters->bytes_read += read.nbytes;
    fdb_trim_workspace(reader);
    return 0;
}
