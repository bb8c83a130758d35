/* A file and a scratch file; a queue that reorders, shortens and fails its completions; and one job of each kind. */
#include "check.h"

#include <fcntl.h>
#include <unistd.h>

enum { FILE_BYTES = (12 << 20) + 1234, FILE_PAGES = FILE_BYTES / FDB_PAGE_BYTES + 1, FILE_ID = 77, MOST_ROWS = 900 };
typedef enum { NO_FAULT, IO_ERROR, END_OF_FILE, BAD_BYTES, ALWAYS_AGAIN, FAULT_KINDS } fault_kind;

static uint64_t sums[FILE_PAGES], checked[FILE_PAGES / 64 + 1];
static uint8_t *contents;
static fdb_file file = {.id = FILE_ID, .nbytes = FILE_BYTES, .sums = sums, .checked = checked};

enum { SCRATCH_PAGES = 3000 };
static uint64_t scratch_sums[SCRATCH_PAGES];
static uint8_t written[SCRATCH_PAGES * FDB_PAGE_BYTES];
static fdb_file scratch = {.id = FILE_ID + 1, .nbytes = sizeof written, .sums = scratch_sums};

typedef struct {
    queue base;
    request pending[QUEUE_DEPTH];
    unsigned count;
    fault_kind fault;
    uint64_t bad_page;
} hostile;

static void push(queue *base, request next) {
    hostile *self = (hostile *)base;
    uint32_t tag = next.tag, nbytes = next.nbytes;
    const uint8_t *buffer = next.buffer;
    CHECK(next.fd == (next.writes ? scratch.fd : file.fd) && self->count < QUEUE_DEPTH && tag < QUEUE_DEPTH && nbytes);
    CHECK(next.offset % PAGE == 0 && nbytes % PAGE == 0 && (uintptr_t)buffer % PAGE == 0); /* as O_DIRECT demands */
    for (unsigned i = 0; i < self->count; i++) {
        const request *other = &self->pending[i];
        CHECK(other->tag != tag && (buffer + nbytes <= other->buffer || other->buffer + other->nbytes <= buffer));
    }
    self->pending[self->count++] = next;
}

static int32_t serve_write(const hostile *self, request write) {
    uint64_t bad = self->bad_page * PAGE, whim = below(12), nbytes = whim < 5 ? 1 + below(write.nbytes) : write.nbytes;
    if (self->fault && write.offset <= bad && bad < write.offset + write.nbytes) return -ENOSPC;
    if (whim < 2) return whim ? -EINTR : -EAGAIN;
    memcpy(written + write.offset, write.buffer, nbytes);
    return (int32_t)nbytes;
}

static int32_t serve(const hostile *self, request read) {
    if (read.writes) return serve_write(self, read);
    uint64_t nbytes = min_u64(read.nbytes, FILE_BYTES - read.offset), bad = self->bad_page * PAGE;
    bool is_hit = self->fault && read.offset <= bad && bad < read.offset + nbytes;
    memset(read.buffer, 0xEE, read.nbytes);
    if (is_hit && self->fault == IO_ERROR) return -EIO;
    if (is_hit && self->fault == ALWAYS_AGAIN) return -EAGAIN;
    if (is_hit && self->fault == END_OF_FILE) nbytes = bad - read.offset + round_number % 2 * 100;
    uint64_t whim = is_hit && self->fault == END_OF_FILE ? 11 : below(12);
    if (whim < 2) return whim ? -EINTR : -EAGAIN;
    if (whim < 5 && nbytes) nbytes = 1 + below(nbytes);
    memcpy(read.buffer, contents + read.offset, nbytes);
    if (is_hit && self->fault == BAD_BYTES) read.buffer[bad - read.offset] ^= 1;
    return (int32_t)nbytes;
}

static unsigned wait_for(queue *base, unsigned wanted, completion *done) {
    hostile *self = (hostile *)base;
    CHECK(wanted <= self->count);
    unsigned count = (unsigned)below(self->count + (wanted ? 0 : 1)) + (wanted ? 1 : 0);
    for (unsigned i = 0; i < count; i++) {
        uint64_t pick = below(self->count);
        done[i] = (completion){self->pending[pick].tag, serve(self, self->pending[pick])};
        self->pending[pick] = self->pending[--self->count];
    }
    return count;
}

static void leave(queue *base, bool forked) { (void)base, (void)forked; }

/* One job with a range and a take. With `device`, a page that the job needs suffers its fault. */
static inline void check_job(fdb_reader *reader, hostile *device) {
    static const uint64_t widths[] = {1, 400, 512, 4096, 5000, 1100000};
    uint64_t row_bytes = widths[below(6)], skew = below(200), row_count = (FILE_BYTES - skew) / row_bytes;
    uint64_t count = 1 + below(row_bytes > 5000 ? 12 : MOST_ROWS);
    int64_t rows[MOST_ROWS];
    for (uint64_t i = 0; i < count; i++) rows[i] = (int64_t)(below(8) ? below(row_count) : row_count - 1);
    fdb_piece pieces[] = {{0, skew, &file}, {row_count, 0, NULL}};
    fdb_source source = {.row_bytes = row_bytes, .row_count = row_count, .pieces = pieces, .piece_count = 1,
                         .access = fdb_by_requests, .gap_pages = below(3) * 4};
    fdb_take take = {.source = &source, .rows = rows, .count = count, .out = malloc(count * row_bytes)};
    uint64_t offset = below(2) ? below(FILE_BYTES) : below(FILE_PAGES) * PAGE;
    fdb_range range = {&file, offset, 1 + below(min_u64(FILE_BYTES - offset, 3 << 20)), 0, NULL};
    CHECK(!posix_memalign((void **)&range.memory, PAGE, range.nbytes));
    fdb_job job = {.ops = (fdb_ops[]){{FDB_OP_READ, &range, 1}, {FDB_OP_TAKE, &take, 1}}, .op_count = 2};

    fault_kind fault = device && below(2) ? (fault_kind)below(FAULT_KINDS - (round_number % 16 != 0)) : NO_FAULT;
    if (device) {
        device->fault = fault;
        device->bad_page = (below(2) ? offset : skew + (uint64_t)rows[0] * row_bytes) / PAGE;
    }
    static const int expected[] = {0, -EIO, FDB_TRUNCATED, FDB_CORRUPT, -EAGAIN};
    CHECK(fdb_run(reader, &job) == expected[fault]);
    CHECK(!reader->in_flight && !(device && device->count));
    CHECK(!fault || job.fault.file == FILE_ID);
    CHECK((fault != BAD_BYTES && fault != END_OF_FILE) || job.fault.page == device->bad_page);
    CHECK(fault || !memcmp(range.memory, contents + offset, range.nbytes));
    for (uint64_t i = 0; i < count && !fault; i++)
        CHECK(!memcmp(take.out + i * row_bytes, contents + skew + (uint64_t)rows[i] * row_bytes, row_bytes));
    free(range.memory);
    free(take.out);
}

/* One write. It lands whole, padded and hashed, or fails with what the device said. */
static inline void check_write(fdb_reader *reader, hostile *device) {
    uint64_t page = below(SCRATCH_PAGES), nbytes = 1 + below((SCRATCH_PAGES - page) * PAGE);
    fdb_range range = {&scratch, page * PAGE, nbytes, 0, contents + below(100)};
    fdb_job job = {.ops = &(fdb_ops){FDB_OP_WRITE, &range, 1}, .op_count = 1};
    bool fails = device && !below(3);
    if (device) *device = (hostile){device->base, .fault = fails, .bad_page = page + below(nbytes) / PAGE};
    CHECK(fdb_run(reader, &job) == (fails ? -ENOSPC : 0) && !reader->in_flight);
    if (fails) return;
    uint8_t *landed = written + range.offset;
    CHECK(device || pread(scratch.fd, landed, page_ceil(nbytes), (off_t)range.offset) == (ssize_t)page_ceil(nbytes));
    CHECK(!memcmp(landed, range.memory, nbytes) && job.counters.bytes_written == page_ceil(nbytes));
    for (uint64_t at = nbytes; at % PAGE; at++) CHECK(!landed[at]);
    for (uint64_t at = 0; at < nbytes; at += PAGE)
        CHECK(!fdb_check_page(&scratch, page + at / PAGE, landed + at, &job.fault));
}

static inline void open_files(void) {
    CHECK((contents = calloc(FILE_PAGES, PAGE)));
    fill_at_random(contents, FILE_BYTES);
    fdb_hash_pages(contents, FILE_PAGES, FILE_ID, sums);
    file.map = contents;
    file.fd = open("rows", O_RDWR | O_CREAT | O_TRUNC, 0600);
    CHECK(write(file.fd, contents, FILE_BYTES) == FILE_BYTES && !unlink("rows"));
    CHECK((scratch.fd = open("scratch", O_RDWR | O_CREAT | O_TRUNC, 0600)) >= 0 && !unlink("scratch"));
}

static inline int against_hostile_queue(void (*check)(fdb_reader *, hostile *), uint64_t rounds) {
    fdb_reader *reader;
    static hostile device = {.base = {push, wait_for, leave}};
    open_files();
    CHECK(!fdb_reader_create(FDB_IO_MMAP, &reader));
    reader->queue = &device.base;
    for (; round_number < rounds; round_number++) check(reader, &device);
    fdb_reader_destroy(reader);
    return 0;
}
