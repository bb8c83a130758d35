/* Byte ranges: checked reads and hashed writes for jobs, and unchecked reads to time a device. */
#include "io/internal.h"

typedef struct {
    task base;
    const fdb_range *range, *end;
    uint64_t done_bytes;
} range_task;

/* Narrow integers land at the end of their output, so that they can be widened in place. */
static uint8_t *landing(const fdb_range *range) {
    return range->width ? range->memory + range->nbytes / range->width * 8 - range->nbytes : range->memory;
}

static bool next_of_range(task *base, extent *read) {
    range_task *self = (range_task *)base;
    for (; self->range < self->end && self->done_bytes == self->range->nbytes; self->range++) self->done_bytes = 0;
    if (self->range == self->end) return false;
    const fdb_range *range = self->range;
    uint64_t start = range->offset + self->done_bytes, left = range->nbytes - self->done_bytes;
    uint64_t skew = start % PAGE, nbytes = min_u64(left, EXTENT_BYTES - skew);
    read->file = range->file;
    read->offset = start - skew;
    read->nbytes = page_ceil(skew + nbytes);
    read->context = range;
    read->first = self->done_bytes;
    read->last = self->done_bytes += nbytes;
    return true;
}

static bool next_in_place(task *base, extent *read) {
    if (!next_of_range(base, read)) return false;
    read->buffer = ((const fdb_range *)read->context)->memory + read->first;
    return true;
}

int fdb_check_extent(const task *base, const extent *read, fdb_fault *fault) {
    (void)base;
    for (uint64_t at = 0; at < read->nbytes; at += PAGE) {
        int status = fdb_check_page(read->file, (read->offset + at) / PAGE, read->buffer + at, fault);
        if (status) return status;
    }
    return 0;
}

static int consume_range(const task *base, const extent *read, fdb_fault *fault) {
    const fdb_range *range = read->context;
    int status = fdb_check_extent(base, read, fault);
    if (status) return status;
    const uint8_t *from = read->buffer + (range->offset + read->first) % PAGE;
    memcpy(landing(range) + read->first, from, read->last - read->first);
    return 0;
}

static uint64_t fill_range(const task *base, const extent *write) {
    (void)base;
    const fdb_range *range = write->context;
    memcpy(write->buffer, range->memory + write->first, write->last - write->first);
    return write->last - write->first;
}

void fdb_widen(const uint8_t *narrow, uint64_t count, uint64_t width, uint8_t *out) {
    uint64_t mask = UINT64_MAX >> (64 - 8 * width);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t value = 0;
        if (i + 8 <= count) memcpy(&value, narrow + i * width, 8);
        else memcpy(&value, narrow + i * width, width);
        value &= mask;
        memcpy(out + i * 8, &value, 8);
    }
}

static int move_ranges(fdb_reader *reader, const fdb_range *ranges, uint64_t count, bool writes, fdb_job *job) {
    uint64_t nbytes = 0;
    for (const fdb_range *range = ranges; range < ranges + count; range++) {
        if (range->offset > range->file->nbytes || range->nbytes > range->file->nbytes - range->offset)
            return fdb_fail(FDB_TRUNCATED, range->file, range->file->nbytes / PAGE, &job->fault);
        nbytes += range->nbytes;
    }
    range_task work = {
        .base = {.next = next_of_range, .consume = consume_range, .fill = writes ? fill_range : NULL,
                 .longest_bytes = EXTENT_BYTES, .about_bytes = nbytes},
        .range = ranges,
        .end = ranges + count,
    };
    return fdb_pump(reader, &work.base, job);
}

int fdb_read_ranges(fdb_reader *reader, const fdb_range *ranges, uint64_t count, fdb_job *job) {
    int status = move_ranges(reader, ranges, count, false, job);
    for (const fdb_range *range = ranges; range < ranges + count && !status; range++)
        if (range->width) fdb_widen(landing(range), range->nbytes / range->width, range->width, range->memory);
    return status;
}

int fdb_read_in_place(fdb_reader *reader, const fdb_range *pages, fdb_job *job) {
    range_task work = {
        .base = {.next = next_in_place, .consume = fdb_check_extent, .longest_bytes = EXTENT_BYTES, .about_bytes = pages->nbytes},
        .range = pages,
        .end = pages + 1,
    };
    return fdb_pump(reader, &work.base, job);
}

int fdb_write_ranges(fdb_reader *reader, const fdb_range *ranges, uint64_t count, fdb_job *job) {
    return move_ranges(reader, ranges, count, true, job);
}

void fdb_narrow(const int64_t *values, uint64_t count, uint64_t width, uint8_t *out) {
    for (uint64_t i = 0; i < count; i++) memcpy(out + i * width, &values[i], 8);
}

typedef struct {
    task base;
    fdb_file file;
    uint64_t left, random;
} scatter_task;

static bool next_scattered(task *base, extent *read) {
    scatter_task *self = (scatter_task *)base;
    if (!self->left) return false;
    self->left--;
    read->file = &self->file;
    read->nbytes = base->longest_bytes;
    read->offset = scale_below(next_random(&self->random), self->file.nbytes / read->nbytes) * read->nbytes;
    return true;
}

static int discard(const task *base, const extent *read, fdb_fault *fault) {
    (void)base, (void)read, (void)fault;
    return 0;
}

int fdb_read_scattered(fdb_reader *reader, int fd, uint64_t nbytes, uint64_t block_bytes, uint64_t count) {
    if (!reader->queue || !block_bytes || block_bytes % PAGE) return -EINVAL;
    scatter_task work = {
        .base = {.next = next_scattered, .consume = discard, .longest_bytes = block_bytes},
        .file = {.fd = fd, .nbytes = nbytes},
        .left = count,
        .random = count,
    };
    return fdb_pump(reader, &work.base, &(fdb_job){0});
}
