/* A pool's operations, and its inboxes. */
#ifndef FDB_EMBEDDING_INTERNAL_H
#define FDB_EMBEDDING_INTERNAL_H

#include "rows/internal.h"
#include "embedding/api.h"

/* pool.c */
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

#endif
