/* featuredb's native core: checked reads and writes, row copies, packing, graph sampling, planning and training.
 *
 * This header is the whole interface, and cffi reads it too, so it holds plain declarations only.
 *
 * Errors.    A function that can fail returns 0, -errno or an FDB_* code, and never prints or aborts.
 * Ownership. The caller owns every pointer that it passes, and keeps it valid until the call or job ends.
 * Threads.   A reader serves one thread at a time. Files, sources, caches and graphs may be shared.
 * Fork.      Readers and pipelines belong to the process that made them. A child may only destroy them.
 * Signals.   Calls that touch mapped files install a SIGBUS handler, so that a file cut short or a failing
 *            disk gives FDB_UNMAPPED. Faults from anywhere else go on to the handler that was there before.
 */
#ifndef FDB_H
#define FDB_H

#include <stdint.h>

enum {
    FDB_PAGE_BYTES = 4096,
    FDB_BATCH_BITS = 21 /* an access is `row << FDB_BATCH_BITS | batch` */
};

enum {
    FDB_CORRUPT = -1000,   /* fault.page of fault.file does not match its checksum, or makes no sense */
    FDB_TRUNCATED = -1001, /* fault.file ends before fault.page */
    FDB_UNMAPPED = -1002,  /* the mapped address fault.value could not be read */
    FDB_BAD_ID = -1003,    /* the id fault.value is out of range */
    FDB_MALFORMED = -1004, /* an encoded row matches its checksum, but cannot be decoded */
    FDB_TOO_MANY = -1005,  /* a hop would draw over 2^FDB_DRAW_BITS edges */
    FDB_BAD_EDGE = -1006   /* the graph of route number fault.value holds an edge that cannot exist */
};

typedef struct {
    uint64_t file; /* the id of an fdb_file */
    uint64_t page;
    int64_t value;
} fdb_fault;

/* ---- Files and checksums ---------------------------------------------------------------------------- */

/* sums[i] is XXH3-64 of page i of `pages`, seeded with `seed + i`. */
void fdb_hash_pages(const uint8_t *pages, uint64_t page_count, uint64_t seed, uint64_t *sums);

/* Limits later calls to SIMD level 0 (portable), 1 (AVX2 or NEON) or 2 (AVX-512); returns the level now in use. */
int fdb_simd_limit(int level);

/* A file whose page p, padded with zeros, hashes to sums[p] under the seed `id + p`. Only scratch is ever written. */
typedef struct {
    int fd;
    uint64_t id;
    uint64_t nbytes;
    const uint8_t *map;
    uint64_t *sums;
    uint64_t *checked; /* a bit a page, zero at first: set once the mapped page has matched */
    int64_t stamp;     /* the modification time that `checked` holds for */
} fdb_file;

/* Maps a file read-only, keeping no descriptor. `resident` tunes read-ahead for a file that will fit in RAM. */
int fdb_map(int fd, uint64_t nbytes, int resident, void **address);
void fdb_unmap(void *address, uint64_t nbytes);

/* ---- Sources: where each row of a table or a plan lies ---------------------------------------------- */

/* A SIEVE cache of rows. */
typedef struct fdb_cache fdb_cache;
enum { FDB_CACHE_OVERHEAD_BYTES = 25 }; /* for each row, beside the row itself */
fdb_cache *fdb_cache_create(uint32_t capacity, uint64_t row_bytes);
void fdb_cache_destroy(fdb_cache *cache);

/* Rows from `first_row` up to the next piece's, densely packed in `file` from `offset`. */
typedef struct {
    uint64_t first_row;
    uint64_t offset;
    fdb_file *file;
} fdb_piece;

/* How a source's rows are reached. */
typedef struct fdb_access fdb_access;
extern const fdb_access *const fdb_by_requests; /* through the reader's queue */
extern const fdb_access *const fdb_from_maps;   /* every file is mapped; its pages are copied, and checked each time */
extern const fdb_access *const fdb_in_place;    /* straight from the maps, checking each page once; no hot rows or cache */

/* Rows below hot_rows are in memory and the rest are in pieces. Row patch_keys[i] is replaced by row
 * patch_rows[i], which lies at or past row_count. */
typedef struct {
    uint64_t row_bytes;
    uint64_t row_count;
    uint64_t skip_rows; /* rows below this are left out, and the output closes up; `hot` starts here */
    uint64_t hot_rows;
    const uint8_t *hot;
    const fdb_piece *pieces; /* ascending, then one with no file that marks the end */
    uint64_t piece_count;    /* without that last one */
    const uint64_t *patch_keys; /* ascending */
    const uint64_t *patch_rows;
    uint64_t patch_count;
    const uint64_t *patch_filter; /* bit `key & patch_mask` is set for each key */
    uint64_t patch_mask;
    const uint64_t *patch_starts; /* keys with `key >> patch_shift == i` start at position patch_starts[i] */
    uint64_t patch_shift;
    fdb_cache *cache;   /* or NULL */
    uint64_t gap_pages; /* a request reads through gaps of up to this many pages */
    const fdb_access *access;
} fdb_source;

/* ---- Codecs: from stored rows to the rows that users get. docs/format.md has the layouts ----------- */

enum { FDB_FLOAT16, FDB_BFLOAT16, FDB_FLOAT32, FDB_FLOAT64, FDB_INT8, FDB_INT4, FDB_BITS, FDB_SPARSE, FDB_SIGNED, FDB_UNSIGNED };
enum { FDB_SPAN_BITS = 24 }; /* a span is `first cell << FDB_SPAN_BITS | cell count` */

typedef struct {
    int kind;                     /* a float of two bytes, or FDB_INT8 to FDB_SPARSE */
    uint64_t columns, item_bytes; /* of a decoded row */
    int decoded;                  /* which of the four floats a lossy codec gives */
    uint64_t one;                 /* the bytes of a decoded 1 */
    const void *parameters;       /* each column's middle, then each one's step: floats, or doubles for FDB_FLOAT64 */
    const fdb_source *spans, *cells; /* where the rows lie that are too long for a sparse table's slots */
} fdb_codec;

/* ---- Lanes: one table of a stream ------------------------------------------------------------------- */

/* Says which of 64 adjacent rows are in one hot tier, and the slot of the first that is. */
typedef struct {
    uint64_t bits;
    uint64_t first_slot;
} fdb_hot_word;

/* Slots number the hot rows tier by tier, then the rows of the blocks in `scratch`, then the table's own rows.
 * Row k of the blocks in `pool` has the slot ~k. The caller has checked every id against the table. */
typedef struct {
    const fdb_hot_word *hot; /* row r's word for tier t is hot[r / 64 * tier_count + t] */
    uint64_t tier_count;
    uint64_t block_slot, table_slot;
    const fdb_source *table;
    uint8_t *requests; /* or NULL: a count for each row, which stops at 255 and may miss one that two threads add */
    uint64_t range_rows, range_count;
    uint64_t width; /* the bytes of a row's offset in its range */
    uint64_t block_rows, block_bytes;
    uint32_t *next_block; /* a range's rows fill a chain of blocks */
    fdb_file *scratch;    /* the blocks are in this file, */
    uint8_t *pool;        /* or else here, with no padding */
    uint64_t group_rows;  /* the most that are packed at once: whole blocks */
    int64_t *workspace;   /* 3 * group_rows */
    uint8_t *buffer;      /* from fdb_map_private, with two pages to spare */
    uint64_t buffer_rows; /* at least the lesser of range_rows and group_rows */
} fdb_lane;

/* Lists the ids that are not hot, and returns how many. `first_tier` gets the number that are in that tier. */
uint64_t fdb_lane_cold(const fdb_lane *lane, const int64_t *ids, uint64_t count, int64_t *cold, uint64_t *first_tier);

/* Zeroes a lane's `requests` while threads add to them. A row asked for at that moment may keep its old count. */
void fdb_clear_requests(uint8_t *requests, uint64_t rows);

/* Adds to the counts, which stop at their limit, for ids of 4 or 8 bytes that lie `stride` bytes apart. */
int fdb_count_rows(const uint8_t *ids, uint64_t count, uint64_t width, uint64_t stride, uint16_t *counts,
                   uint64_t row_count);

/* Puts ids in `tier`, except those that it or an earlier one holds, until `*room` is used up. */
void fdb_mark_rows(const int64_t *ids, uint64_t count, fdb_hot_word *hot, uint64_t tier, uint64_t tier_count,
                   uint64_t *room);

/* Sets each word's first_slot. */
void fdb_number_rows(fdb_hot_word *hot, uint64_t word_count, uint64_t tier_count);

/* ---- Readers and jobs ------------------------------------------------------------------------------- */

enum { FDB_IO_URING = 0, FDB_IO_PREAD = 1, FDB_IO_MMAP = 2 };

/* Memory that goes back to the system when it is freed, and that a child does not inherit: copy-on-write would divert
 * a direct read in flight. fdb_unmap frees it, but must not in a child. NULL if there is none. */
void *fdb_map_private(uint64_t nbytes);

typedef struct fdb_reader fdb_reader;
int fdb_reader_create(int io, fdb_reader **reader);
void fdb_reader_destroy(fdb_reader *reader);

/* Bytes of a file, and their place in memory. A write starts on a page, and pads its last one with zeros.
 * With a `width`, what is read is little-endian integers that wide, and `memory` gets them as int64. */
typedef struct {
    fdb_file *file;
    uint64_t offset;
    uint64_t nbytes;
    uint64_t width;
    uint8_t *memory;
} fdb_range;

/* Integers of `width` bytes to int64. They may lie at the end of `out`. */
typedef struct {
    const uint8_t *narrow;
    uint64_t count;
    uint64_t width;
    uint8_t *out;
} fdb_widen;

/* out[i] = row rows[i] of the source, as it is stored or else decoded by `codec`. With a `window`, a negative entry ~k
 * means row k of the window. */
typedef struct {
    const fdb_source *source;
    int64_t *rows;
    uint64_t count;
    uint8_t *out;
    uint8_t *window;
    uint64_t window_rows;
    const fdb_codec *codec;
} fdb_take;

/* Copies the rows that each piece lists in one range, piece after piece, into `blocks`, and chains those. */
typedef struct {
    const fdb_lane *lane;
    uint64_t range;
    const uint8_t **pieces; /* each one's offsets, which need 8 bytes to spare after them */
    uint64_t *counts;
    uint64_t piece_count;
    uint32_t *blocks;
    uint64_t block_count;
} fdb_pack;

typedef struct {
    uint32_t block, row;
} fdb_cursor;

/* Which of a lane's blocks hold the rows of the batches that wait. Step s packs range `s % range_count`, and batch n has
 * place `n % place_count`. The arrays start as zeros. */
typedef struct {
    const fdb_lane *lane;
    uint64_t place_count, block_count;
    int64_t capacity_rows;   /* which must leave two blocks to spare for each range, and two more */
    int64_t *held_rows;      /* at each of the next range_count + 1 steps */
    uint64_t *free_from;     /* for each block: how many batches must have gone before it is free */
    uint32_t *bounds;        /* for each place, as dealing gives them */
    fdb_cursor *cursors;     /* for each place and range */
    const uint8_t **offsets; /* for each place */
} fdb_room;

/* Whether there would be room for a batch at every step of its turn, were it to join at this one. */
int fdb_room_fits(const fdb_room *room, const int64_t *bounds, uint64_t step);
void fdb_room_admit(fdb_room *room, uint64_t number, const int64_t *bounds, const uint8_t *offsets, uint64_t step);
/* Gives blocks and cursors to the batches from `first` up to `end`. `*pack` is NULL if they want no row at this step, and
 * is otherwise the caller's to free. */
int fdb_room_step(fdb_room *room, uint64_t step, uint64_t first, uint64_t end, uint64_t gone, fdb_pack **pack);
void fdb_pack_free(fdb_pack *pack);

/* A take whose rows are a lane's ids, and whose source has its slots. A cold id's slot is the next from its range's
 * cursor; with no cursors it is the table's own, and the ids are then counted among the lane's requests. */
typedef struct {
    fdb_take take;
    const fdb_lane *lane;
    fdb_cursor *cursors;
    int64_t *slots; /* gets them; or NULL */
} fdb_lane_take;

/* Deals the cold ids by range, keeping their order: range r gets offsets bounds[r] to bounds[r + 1]. The word after
 * those bounds gets the number of ids that are in the first tier. All are counted among the lane's requests. */
typedef struct {
    const fdb_lane *lane;
    const int64_t *ids;
    uint64_t count;
    int64_t *bounds;
    uint8_t *offsets;
} fdb_deal;

typedef struct {
    const uint8_t *from;
    uint8_t *to;
    uint64_t nbytes;
} fdb_copy;

/* Words, and the same in fewer bytes. To squeeze into, `bytes` needs 8 for each word, one more for each run of
 * FDB_SQUEEZE_WORDS, and 8 to spare. */
enum { FDB_SQUEEZE_WORDS = 512 };
typedef struct {
    int64_t *words;
    uint64_t count;
    uint8_t *bytes;
    uint64_t *nbytes; /* gets how many were used; restoring needs none */
} fdb_squeeze;

enum {
    FDB_OP_READ,  /* fdb_range, checked */
    FDB_OP_WRITE, /* fdb_range, hashed first */
    FDB_OP_TAKE,
    FDB_OP_FILL, /* fdb_take: reads its distinct cold rows into its window, as many as fit, and points `rows` at them */
    FDB_OP_PACK,
    FDB_OP_LANE_TAKE,
    FDB_OP_DEAL,
    FDB_OP_COPY,
    FDB_OP_SQUEEZE,
    FDB_OP_RESTORE, /* fdb_squeeze, the other way */
    FDB_OP_HOP,
    FDB_OP_WALK, /* a pointer to an fdb_sample */
    FDB_OP_LOAD, /* a pointer to an fdb_slice: reads the rows of it that the strips want */
    FDB_OP_ADD,  /* the same: adds those rows to the strips */
    FDB_OP_REDEAL,    /* a pointer to an fdb_pool: sends each row toward the window in `first_due` */
    FDB_OP_SEND_HOME, /* the same: puts the rows in its slots and its windows' inboxes in those of their ranges */
    FDB_OP_ADVANCE,
    FDB_OP_OVERLAY
};

/* An array of operations of one kind. */
typedef struct {
    int kind;
    const void *items;
    uint64_t count;
} fdb_ops;

typedef struct {
    uint64_t rows;
    uint64_t cache_hits;
    uint64_t bytes_read;
    uint64_t bytes_written;
    uint64_t requests;
} fdb_counters;

/* Operations that run in order, so that each may use what the earlier ones made. */
typedef struct fdb_job {
    const fdb_ops *ops;
    uint64_t op_count;
    uint64_t after; /* in a pipeline, it starts once all the jobs up to this number have ended */
    int status;
    fdb_fault fault;
    fdb_counters counters;
    uint64_t number; /* from 1; this and the rest are the pipeline's */
    int state;
    struct fdb_job *next;
} fdb_job;

/* Returns job->status. No read is in flight when it returns, whatever went wrong. */
int fdb_run(fdb_reader *reader, fdb_job *job);

/* Adds the bytes and requests that a take of these rows would need, reading nothing. -1 needs no read. */
int fdb_predict(fdb_reader *reader, const fdb_source *source, const int64_t *rows, uint64_t count,
                fdb_counters *counters);

/* Reads `count` blocks at scattered offsets below `nbytes`, unchecked, to probe or time a device. */
int fdb_read_scattered(fdb_reader *reader, int fd, uint64_t nbytes, uint64_t block_bytes, uint64_t count);

/* A limit on how many threads compute at once, which pipelines may share. One that waits for the disk does not count. */
typedef struct fdb_cores fdb_cores;
fdb_cores *fdb_cores_create(uint32_t count);
void fdb_cores_destroy(fdb_cores *cores);

/* A pipeline's readers divide the former between them, but each has at least the latter. */
enum { FDB_PIPELINE_STAGING_BYTES = 24 << 20, FDB_LEAST_STAGING_BYTES = 2 << 20 };

/* Runs jobs on a thread for each reader, or on as many as can start. Idle threads take a share of the running jobs'
 * reads, writes, copies and sums. A job that is `after` a failed one ends with -ECANCELED, and does not run.
 * `cores` may be NULL. */
typedef struct fdb_pipeline fdb_pipeline;
int fdb_pipeline_create(fdb_reader **readers, uint32_t count, fdb_cores *cores, fdb_pipeline **pipeline);
void fdb_pipeline_push(fdb_pipeline *pipeline, fdb_job *job);
/* 0 once the job has ended; -ETIMEDOUT before that; -ECANCELED if the pipeline was stopped first. */
int fdb_pipeline_wait(fdb_pipeline *pipeline, const fdb_job *job, uint32_t timeout_ms);
/* Cancels what is left, and waits for what is in flight. The jobs and readers are then the caller's again. */
void fdb_pipeline_stop(fdb_pipeline *pipeline);
void fdb_pipeline_destroy(fdb_pipeline **created); /* whether or not fdb_pipeline_create has filled it */

/* ---- Sampling --------------------------------------------------------------------------------------- */

enum { FDB_MAX_LEVELS = 64, FDB_DRAW_BITS = 36 };

/* A file, or none, whose page p is row `first_page + p` of its graph's `pages`. */
typedef struct {
    fdb_file *file;
    uint64_t first_page;
} fdb_column;

/* Edges by destination, as docs/format.md has them. With `times`, each node's are in time order. If `offsets` has no
 * file, node i has just edge i. */
typedef struct {
    uint64_t shift, bucket_count, edge_count;
    fdb_column offsets, nodes, edges, times, weights;
} fdb_level;

typedef struct {
    const fdb_level *levels; /* those that hold edges, then those that list the removed ones */
    uint64_t level_count, removed_count;
    uint64_t width, source_count, id_count;
    const fdb_source *pages; /* every file, a page a row */
} fdb_graph;

/* A fanout of -1 takes every edge once, and goes with neither `replace` nor `takes_last`. With `replace`, a node that
 * has any edge draws exactly the fanout. With `takes_last`, it draws only from its latest `fanout` edges. */
typedef struct {
    int64_t fanout;
    int replace, is_weighted, is_temporal, takes_last;
} fdb_rules;

/* Without `pairs`, `counts` gets the nodes' degrees. With them, the node at place p draws counts[p] edges, as
 * (source, e_id) from pairs[indptr[p]]. Every array from `counts` to `bans` is by place. */
typedef struct {
    const fdb_graph *graph;
    const int64_t *nodes; /* from disk, best ascending */
    const int64_t *places; /* of each node; NULL for its own position */
    uint64_t count;
    int64_t *counts;
    /* Or NULL. Counting keeps the first and end of the edges in each level but the first, for drawing; from disk, the
     * first level's too, if it has offsets. */
    int64_t *spans;
    const int64_t *indptr; /* these two are from fdb_plan_draws */
    const uint64_t *states;
    const int64_t *earliest, *latest; /* either may be NULL; both ends are included */
    const int64_t *bans;              /* or NULL: the first and end of the ascending `banned` sources that it skips */
    const int64_t *banned;
    const int64_t *excluded; /* edge ids, ascending */
    uint64_t excluded_count;
    const fdb_source *const *masks; /* a byte for each edge id, hot or mapped; if there are any, one must allow an edge */
    uint64_t mask_count;
    int spares_earlier; /* a ban spares the edges that are earlier than `latest` */
    int reads_all;      /* but in a hub, counts only the edges that are allowed, so that others have no effect on a draw */
    /* Or NULL. With it, nothing is drawn: counts are of the stored edges, removed ones too, and each place lists the
     * allowed ones among as many as it has room for, from its own first on. */
    const int64_t *firsts;
    fdb_rules rules;
    uint8_t *pairs;
    uint64_t pool_pages; /* how many of the graph's are held at once, unless they are mapped */
} fdb_hop;

/* Replaces each value by one step of SplitMix64 from it. */
void fdb_mix(uint64_t *values, uint64_t count);

/* Sets aside room and random numbers for each node, so that they can then draw in any order. The nodes up to ends[s]
 * belong to sample s, whose randoms[s] moves on. */
int fdb_plan_draws(const int64_t *degrees, const int64_t *ends, uint64_t sample_count, const fdb_rules *rules,
                   uint64_t *randoms, int64_t *indptr, uint64_t *states);

typedef struct {
    int64_t src, e_id, time;
    double weight;
} fdb_edge;

/* Draws as a hop does, from edges that the caller has read: the i-th node has indptr[i] to indptr[i + 1] of them, of
 * which those with a weight above zero are allowed. */
int fdb_draw_among(const fdb_hop *hop, fdb_edge *edges, const int64_t *indptr);

/* For each run of equal `nodes`: sorts its edges by time, and writes each one's weight and the sum of those before it
 * to `shares`, if that is not NULL. */
void fdb_order_edges(fdb_edge *edges, const int64_t *nodes, uint64_t count, int sorts, double *shares);

/* Lists what the places `first` to `end` drew, with destinations numbered from `first_dst`. `dst` may be NULL. */
int fdb_collect(const fdb_hop *hop, uint64_t first, uint64_t end, int64_t first_dst, int64_t *src, int64_t *dst,
                int64_t *e_id);

typedef struct {
    int64_t *keys;
    uint64_t count;
} fdb_keys;

/* Replaces each key by its first position in `known`, to which it is added while there is capacity; or else by -1.
 * `known` needs one place to spare, and the capacity must be below 2^32 - 1. Returns the new count, or -errno. */
int64_t fdb_number_keys(int64_t *known, uint64_t known_count, uint64_t capacity, const fdb_keys *lists,
                        uint64_t list_count);

/* A relation between two node types. `like` has its graph, its rules, and the edges that no sample may draw. */
typedef struct {
    const fdb_hop *like;
    uint64_t source, destination;
    const int64_t *fanouts; /* one for each hop */
    /* At the last hop it draws nothing. Each node that has edges gets one from a stand-in instead, with the id -1. The
     * stand-in has that node's id, and follows the other nodes of the source's type and those of earlier routes. */
    int is_summarised;
} fdb_route;

typedef struct {
    const fdb_route *routes;
    const int64_t *node_counts;
    uint64_t route_count, type_count, hop_count;
    int disjoint; /* each seed starts a tree, with its own copies of the nodes; trees and ids must fit 63 bits together */
} fdb_walk;

typedef struct {
    uint64_t type;
    const int64_t *ids; /* in range */
    uint64_t count;
} fdb_seeds;

/* What one sample may not draw along one route. */
typedef struct {
    const int64_t *earliest, *latest; /* by tree; either may be NULL */
    const int64_t *banned; /* sources, then as many destinations, which are seeds; ascending by the latter, then the former */
    uint64_t ban_count;
} fdb_limits;

/* A walk gives the same sample as its hops would one by one. `words` has each type's ids and, if disjoint, their trees;
 * then each route's sources, destinations and edge ids. `sizes`, zero at first, gets each type's number of seeds and
 * of new nodes at each hop; then each route's number of edges at each hop. */
typedef struct {
    const fdb_walk *walk;
    uint64_t seed;
    const fdb_seeds *seeds; /* at most one for each type */
    uint64_t seeds_count;
    const fdb_limits *limits; /* one for each route */
    int64_t group_count;      /* unless it is zero, trees are given modulo this */
    int64_t *sizes;
    int64_t *words; /* NULL at first; fdb_sample_free frees it */
    uint64_t word_count;
} fdb_sample;
void fdb_sample_free(fdb_sample *sample);

/* ---- Passes over the whole graph -------------------------------------------------------------------- */

/* An edge, by its source's place in a slice of the table and its destination's in a strip. */
typedef struct {
    uint16_t src, dst;
} fdb_link;

/* Some adjacent destinations. The edges from slice s are links bounds[s] to bounds[s + 1]. */
typedef struct {
    uint8_t *sums;
    double *counts; /* of each one's edges */
    uint32_t *bounds;
    fdb_link *links;
    double *weights; /* or NULL */
    /* A factor for each destination, or NULL; only with weights. An edge's weight is multiplied by its destination's
     * scale, and then by its source's if the slice has scales, or else by its destination's again. */
    const double *scales;
} fdb_strip;

/* Sums are floats; or doubles, for a table of doubles or of integers of four bytes or more. With `heads`, a row of the
 * table is floats that end with a score for each head, and the sums are weighted by a softmax of
 * LeakyReLU(that score + the destination's own). A row of sums then ends with each head's total weight, highest score
 * so far, and own score. */
typedef struct {
    const fdb_source *table;
    const fdb_codec *codec; /* or NULL */
    int item;               /* one of the four floats, FDB_SIGNED or FDB_UNSIGNED */
    uint64_t item_bytes, columns;
    uint64_t slice_bits; /* slice s starts at row `s << slice_bits`; at most 16 */
    uint64_t sum_bytes;  /* of a destination */
    uint64_t heads;
    float slope;
    const fdb_strip *strips;
    uint64_t strip_count;
} fdb_pass;

typedef struct {
    const fdb_pass *pass;
    uint64_t number;
    uint8_t *buffer; /* from fdb_map_private, with two pages to spare; it, ids and places have room for each row */
    int64_t *ids;
    uint16_t *places;
    const double *scales; /* a factor for each row, or NULL */
    const uint8_t *rows;  /* this and the rest are set by loading */
    int is_whole;
    uint64_t claimed_strips;
} fdb_slice;

/* Fills a strip whose counts and bounds are zero. The caller has checked every node. */
void fdb_deal_edges(const int64_t *src, const int64_t *dst, const double *weights, uint64_t count, int64_t first_dst,
                    uint64_t slice_bits, uint64_t slice_count, fdb_strip *strip);

/* Offers each of `query_count` queries its scores for `count` items, numbered from `first_id`. A query has a heap of its
 * k best, which starts as scores of -infinity. Items must come in ascending order: of two with one score, the lower wins. */
void fdb_keep_best(const float *scores, uint64_t query_count, uint64_t count, int64_t first_id, uint64_t k,
                   float *best_scores, int64_t *best_ids);

/* Orders each heap, best first. */
void fdb_sort_best(uint64_t query_count, uint64_t k, float *best_scores, int64_t *best_ids);

/* ---- Trainable rows --------------------------------------------------------------------------------- */

/* Slot s has its weights at `weights + s * weight_stride`, and its optimiser's state likewise. */
typedef struct {
    float *weights, *state;
    uint64_t columns, state_columns, weight_stride, state_stride;
} fdb_parameters;

enum { FDB_SGD, FDB_ADAGRAD, FDB_ROWWISE_ADAGRAD, FDB_ADAM };

/* One step's rule. `rate` includes any decay or bias correction. The state of Adagrad is the sum of squares less
 * `initial_sum`, and that of Adam is the means and then the squares' means, so that a new row's is all zeros. */
typedef struct {
    int kind;
    float rate, eps, initial_sum;
    float mean_gain, square_gain; /* one less each of Adam's betas */
} fdb_update;

void fdb_copy_weights(const fdb_parameters *parameters, const int64_t *slots, uint64_t count, float *out);

/* Sums the gradients of each slot in their order, updates it once, and adds one to `*steps`. If the squared length of a
 * sum is not finite, it changes nothing and returns -EDOM, with that slot's position in `*bad`. The bits are the same at
 * every SIMD level. */
int fdb_apply_gradients(const fdb_parameters *parameters, const fdb_update *update, const int64_t *slots,
                        const float *gradients, uint32_t count, uint64_t *steps, uint64_t *bad);

/* When a row is next needed: in a window below FDB_MAX_WINDOWS, or in none. */
enum { FDB_MAX_WINDOWS = 250, FDB_NEVER = 254, FDB_VACANT = 255 };

/* Sets the bit of each id, and returns how many were clear. */
uint64_t fdb_mark_distinct(const int64_t *ids, uint64_t count, uint64_t *bits);

/* For the windows from last to first: `next` gets each id's entry in `due`, which then becomes `window`. */
void fdb_find_next_uses(const int64_t *ids, uint64_t count, uint8_t window, uint8_t *due, uint8_t *next);

/* Records, densely packed in a chain of blocks. A record is a row's int64 id, its weights and its state. */
typedef struct {
    uint64_t count;
    uint32_t first_block, last_block;
} fdb_inbox;

/* The rows of a table in training. Each is in one place: a slot, an inbox, or else still the table. There is an inbox
 * for each window, and after those one for each range of rows, which is their home. After a failure in any operation
 * but an overlay, rows may be lost. */
typedef struct {
    uint64_t row_count, weight_bytes, state_bytes;
    const fdb_source *weights, *state; /* `state` may be shorter, or NULL; the rest is zeros */
    uint8_t *first_due;                /* for each row, as fdb_find_next_uses leaves it */
    uint64_t *moved;                   /* a bit for each row that has left the table */

    uint64_t slot_count;
    uint8_t *slots; /* weights, then state */
    int64_t *ids;   /* these four are by slot */
    uint8_t *due;   /* FDB_VACANT at first */
    uint8_t *used;  /* the last window that was given the slot */
    uint32_t *order;

    uint64_t window_count, range_rows, range_count;
    fdb_inbox *inboxes;
    uint8_t *tails; /* a page for each inbox: its last, until that is full */
    fdb_file *scratch;
    uint64_t block_bytes; /* whole pages. There are blocks for every row, and two more for each inbox */
    uint32_t *next_block; /* chains the free blocks too, and starts as 1, 2, 3 and so on */
    uint32_t free_block;
} fdb_pool;

/* Brings in a window's rows, and gives each id's slot. To make room it sends on those that are due last, but none that
 * the window before uses: both windows' rows must fit together. */
typedef struct {
    fdb_pool *pool;
    uint64_t window;
    const int64_t *ids;
    const uint8_t *next;
    uint64_t count;
    int64_t *slots;
} fdb_advance;

/* Copies the rows in a range's inbox to their places in that range's arrays. The inbox keeps them. */
typedef struct {
    const fdb_pool *pool;
    uint64_t range;
    uint8_t *weights, *state;
} fdb_overlay;

/* ---- Planning --------------------------------------------------------------------------------------- */

/* Groups ascending accesses by row. Row i is rows[i], owns accesses starts[i] to starts[i + 1], and is in
 * batch_counts[i] distinct batches. Returns the number of rows. */
uint64_t fdb_group_rows(const uint64_t *accesses, uint64_t count, int64_t *rows, int64_t *starts,
                        int64_t *batch_counts);

/* Lists the uses of the rows marked `cold`: their distinct readers, a reader being `window` adjacent batches.
 * The k-th cold row owns readers use_starts[k] to use_starts[k + 1]. use_of gets each access's use, or -1.
 * Returns the number of uses. */
uint64_t fdb_list_uses(const uint64_t *accesses, const int64_t *starts, const uint8_t *cold, uint64_t row_count,
                       uint32_t window, uint32_t *readers, int64_t *use_starts, int32_t *use_of);

enum { FDB_CHAIN_DEPTH = 12, FDB_SPAN_BINS = 64 };

/* A chain is a run of a row's successive readers that share one copy. Its key holds the first `depth` of them,
 * each plus one in `reader_bits` bits, first reader highest. A reader at position j of a chain, `span` readers
 * after the first, costs costs[j * FDB_SPAN_BINS + span_bins[span]], or 1 from `depth` on. A copy costs `price`. */
typedef struct {
    uint32_t reader_bits;
    uint32_t depth;
    const uint8_t *span_bins;
    const float *costs;
    float price;
} fdb_chains;

/* Cuts each row's readers into the cheapest chains. Sets copy_of for each use, and keys for each copy.
 * Returns the number of copies, or -ENOMEM. */
int64_t fdb_chains_cut(const fdb_chains *chains, const uint32_t *readers, const int64_t *use_starts,
                       uint64_t row_count, int32_t *copy_of, uint64_t *keys);

/* Counts the prefixes of ascending keys. census[3][FDB_CHAIN_DEPTH][FDB_SPAN_BINS] gains, by position and span,
 * the uses, the distinct prefixes, and the prefixes seen just once. */
void fdb_chains_census(const fdb_chains *chains, const uint64_t *keys, uint64_t count, int64_t *census);

/* buckets[i] is the number of the ascending `bounds` that are at most keys[i]. */
void fdb_find_buckets(const uint64_t *keys, uint64_t count, const uint64_t *bounds, uint64_t bound_count,
                      int32_t *buckets);

/* A stable counting sort: order lists positions bucket by bucket; cuts gets bucket_count + 1 bounds. */
void fdb_partition(const int32_t *buckets, uint64_t count, uint64_t bucket_count, int64_t *order, int64_t *cuts);

/* Copies `row_bytes` from `from + from_offsets[i]` to `to + to_offsets[i]`, for each i. */
void fdb_move_rows(const uint8_t *from, const int64_t *from_offsets, uint8_t *to, const int64_t *to_offsets,
                   uint64_t count, uint64_t row_bytes);

/* Keeps the low `width` bytes of each value. `out` needs 8 bytes to spare. */
void fdb_narrow(const int64_t *values, uint64_t count, uint64_t width, uint8_t *out);

#endif
