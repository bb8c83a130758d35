/* Trainable rows: their optimisers, and the pool that holds those in use. */
#ifndef FDB_EMBEDDING_API_H
#define FDB_EMBEDDING_API_H

#include "rows/api.h"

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

#endif
