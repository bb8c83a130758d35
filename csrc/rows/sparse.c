/* Decoding sparse rows. A short one lies whole in its slot. A long one's slot only names it, so that a copy of the slot
 * stays true wherever its cells move; those are taken once all the slots have been. */
#include "rows/internal.h"

enum { GROUP_BYTES = 4 << 20 };

static inline uint64_t index_bytes(const fdb_codec *codec) { return codec->columns > 1 << 16 ? 4 : 2; }

INLINE bool scatter_as(const fdb_codec *codec, const uint8_t *entry, uint32_t count,
                       uint8_t *to, size_t width, size_t item_bytes) {
    for (uint64_t columns = codec->columns; count--; entry += width + item_bytes) {
        uint32_t column = 0;
        memcpy(&column, entry, width);
        if (column >= columns) return false;
        memcpy(to + column * item_bytes, entry + width, item_bytes);
    }
    return true;
}

/* Puts the entries of a slot or a cell in their places. False if it makes no sense. */
static bool scatter(const fdb_codec *codec, const uint8_t *from, uint64_t nbytes, uint8_t *to) {
    uint32_t count;
    memcpy(&count, from, 4);
    uint64_t width = index_bytes(codec);
    if (4 + count * (width + codec->item_bytes) > nbytes) return false;
    if (codec->item_bytes != 4) return scatter_as(codec, from + 4, count, to, width, codec->item_bytes);
    return width == 2 ? scatter_as(codec, from + 4, count, to, 2, 4) : scatter_as(codec, from + 4, count, to, 4, 4);
}

uint64_t fdb_decode_slot(const fdb_codec *codec, const uint8_t *from, uint64_t slot_bytes, uint8_t *to) {
    uint32_t count;
    uint64_t row;
    memcpy(&count, from, 4);
    memcpy(&row, from + 4, 8);
    memset(to, 0, codec->columns * codec->item_bytes);
    if (count == UINT32_MAX) return row < codec->spans->row_count ? row + 1 : UINT64_MAX;
    return scatter(codec, from, slot_bytes, to) ? 0 : UINT64_MAX;
}

/* Takes rows that were not asked for, so that only their reads count. */
static int take_more(fdb_reader *reader, const fdb_source *source, uint64_t *rows, uint64_t count, void *out, fdb_job *job) {
    fdb_take take = {.source = source, .rows = (int64_t *)rows, .count = count, .out = out};
    fdb_job extra = {0};
    int status = fdb_run_take(reader, &take, &extra);
    job->counters.bytes_read += extra.counters.bytes_read;
    job->counters.requests += extra.counters.requests;
    job->fault = extra.fault;
    return status == FDB_BAD_ID ? FDB_MALFORMED : status;
}

typedef struct {
    fdb_reader *reader;
    const fdb_take *take;
    fdb_job *job;
    uint64_t count; /* of long rows */
    const uint64_t *places, *spans;
    uint64_t capacity; /* of the next three, in cells */
    uint64_t *cells, *owners;
    uint8_t *bytes;
} long_rows;

static inline uint64_t cell_count_of(uint64_t span) { return span % (1 << FDB_SPAN_BITS); }

static int take_cells(const long_rows *self) {
    const fdb_codec *codec = self->take->codec;
    uint64_t cell_bytes = codec->cells->row_bytes, row_bytes = codec->columns * codec->item_bytes;
    for (uint64_t row = 0, done = 0; row < self->count;) {
        uint64_t count = 0;
        while (row < self->count && count < self->capacity) {
            self->cells[count] = (self->spans[row] >> FDB_SPAN_BITS) + done;
            self->owners[count++] = self->places[row];
            if (++done < cell_count_of(self->spans[row])) continue;
            row++;
            done = 0;
        }
        int status = take_more(self->reader, codec->cells, self->cells, count, self->bytes, self->job);
        if (status) return status;
        for (uint64_t i = 0; i < count; i++)
            if (!scatter(codec, self->bytes + i * cell_bytes, cell_bytes, self->take->out + self->owners[i] * row_bytes))
                return FDB_MALFORMED;
    }
    return 0;
}

int fdb_finish_long_rows(fdb_reader *reader, const fdb_take *take, uint64_t *unfinished, fdb_job *job) {
    uint64_t count = 0, *places = unfinished + take->count, cell_count = 0;
    for (uint64_t i = 0; i < take->count; i++) {
        if (unfinished[i] == UINT64_MAX) return FDB_MALFORMED;
        places[count] = i;
        if (unfinished[i]) unfinished[count++] = unfinished[i] - 1;
    }
    if (!count) return 0;
    uint64_t *spans = malloc(count * 8), cell_bytes = take->codec->cells->row_bytes;
    int status = spans ? take_more(reader, take->codec->spans, unfinished, count, spans, job) : -ENOMEM;
    for (uint64_t i = 0; i < count && !status; i++) {
        cell_count += cell_count_of(spans[i]);
        if (cell_count_of(spans[i]) == 0) status = FDB_MALFORMED;
    }
    uint64_t capacity = min_u64(cell_count, 1 + GROUP_BYTES / cell_bytes);
    uint64_t *group = status ? NULL : malloc(capacity * (2 * sizeof *group + cell_bytes));
    if (group) {
        long_rows rows = {.reader = reader, .take = take, .job = job, .count = count, .places = places, .spans = spans,
                          .capacity = capacity, .cells = group, .owners = group + capacity,
                          .bytes = (uint8_t *)(group + 2 * capacity)};
        status = take_cells(&rows);
    } else if (!status) {
        status = -ENOMEM;
    }
    free(group);
    free(spans);
    return status;
}
