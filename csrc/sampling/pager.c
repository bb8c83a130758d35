/* Visiting nodes of a graph on disk. A visit runs as if the graph were in memory. If it lacks a page, it notes that and
 * is repeated once the pages that a whole run of nodes lacked have been read together. */
#include "sampling/internal.h"

enum { FIRST_RUN_NODES = 64, LONGEST_RUN_NODES = 1 << 15 };

const void *fdb_give_up(pager *pages, int status) {
    static const uint64_t zeros[2];
    if (!pages->status) pages->status = status;
    pages->missed = true;
    return zeros;
}

const void *fdb_want_page(pager *pages, page_entry *entry, uint64_t page) {
    if (!entry->page && pages->wanted_count == pages->capacity) pages->overflow = true;
    if (!entry->page && !pages->overflow) {
        *entry = (page_entry){page + 1, pages->wanted_count};
        pages->wanted[pages->wanted_count++] = (int64_t)page;
    }
    return fdb_give_up(pages, 0);
}

static uint64_t pool_bytes(uint64_t capacity) { return capacity * (PAGE + 2 * sizeof(page_entry) + sizeof(int64_t)); }

static int make_pool(pager *pages, uint64_t capacity) {
    if (pages->pool) fdb_unmap(pages->pool, pool_bytes(pages->capacity));
    pages->pool = fdb_map_private(pool_bytes(capacity));
    if (!pages->pool) return -ENOMEM;
    pages->capacity = capacity;
    pages->entries = (page_entry *)(pages->pool + capacity * PAGE);
    pages->wanted = (int64_t *)(pages->entries + 2 * capacity);
    return 0;
}

static int load_wanted(pager *pages) {
    uint64_t first = pages->loaded_count;
    fdb_take take = {.source = pages->graph->pages, .rows = pages->wanted + first, .count = pages->wanted_count - first,
                     .out = pages->pool + first * PAGE};
    pages->loaded_count = pages->wanted_count;
    return fdb_take_rows(pages->reader, &take, NULL, pages->job);
}

static int visit_run(visitor *self, uint64_t first, uint64_t count, uint32_t *pending) {
    pager *pages = &self->pages;
    memset(pages->entries, 0, 2 * pages->capacity * sizeof *pages->entries);
    pages->wanted_count = pages->loaded_count = pages->overflow = 0;
    for (uint32_t i = 0; i < count; i++) pending[i] = i;
    while (count && !pages->status) {
        uint64_t left = 0;
        for (uint64_t i = 0; i < count && !pages->status && !pages->overflow; i++) {
            pages->missed = false;
            self->visit(self, first + pending[i]);
            pending[left] = pending[i];
            left += pages->missed;
        }
        self->settle(self);
        if (pages->status || pages->overflow || !left) break;
        pages->status = load_wanted(pages);
        count = left;
    }
    return pages->status;
}

/* Each run is sized by the last, to fill most of the pool. The pool grows only for a node that alone outgrows it. */
static int visit_paged(void *argument) {
    visitor *self = argument;
    pager *pages = &self->pages;
    uint32_t *pending = malloc(LONGEST_RUN_NODES * sizeof *pending);
    int status = pending ? make_pool(pages, (uint64_t)1 << bit_length(self->pool_pages / 2)) : -ENOMEM;
    for (uint64_t first = 0, run = FIRST_RUN_NODES; first < self->count && !status;) {
        run = min_u64(run, self->count - first);
        status = visit_run(self, first, run, pending);
        if (status) break;
        if (!pages->overflow) {
            first += run;
            uint64_t fitting = run * (pages->capacity * 3 / 4) / (pages->wanted_count + 1) + 1;
            run = min_u64(min_u64(fitting, 4 * run), LONGEST_RUN_NODES);
        } else if (run == 1) {
            status = make_pool(pages, 2 * pages->capacity);
        } else {
            run /= 2;
        }
    }
    free(pending);
    if (pages->pool) fdb_unmap(pages->pool, pool_bytes(pages->capacity));
    return status;
}

static int visit_mapped(void *argument) {
    visitor *self = argument;
    pager *pages = &self->pages;
    for (uint64_t at = 0; at < self->count && !pages->status; at++) {
        self->visit(self, at);
        if (LOAD(pages->reader->cancelled)) return -ECANCELED;
    }
    self->settle(self);
    return pages->status;
}

int fdb_visit_all(visitor *self) {
    const fdb_source *files = self->pages.graph->pages;
    /* A graph on disk may still have a mapped mask. */
    if (files->access == fdb_by_requests) return fdb_guarded(visit_paged, self, &self->pages.job->fault);
    int status = fdb_source_refresh(files, &self->pages.job->fault);
    if (status) return status;
    return fdb_guarded(visit_mapped, self, &self->pages.job->fault);
}
