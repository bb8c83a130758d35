/* Reads and writes by pread and pwrite on a few threads, for where io_uring is refused. */
#include "io/internal.h"

#include <pthread.h>
#include <unistd.h>

enum { THREAD_LIMIT = 16 };

typedef struct {
    queue base;
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_results;
    request requests[QUEUE_DEPTH];
    uint64_t taken, published, pushed; /* requests from `published` on are still the caller's alone */
    completion results[QUEUE_DEPTH];
    unsigned result_count, wanted, thread_count;
    bool stopping;
    pthread_t threads[THREAD_LIMIT];
} pool;

/* Serves the oldest request. The lock is held before and after, but not during the transfer. */
static void serve_one(pool *self) {
    request next = self->requests[self->taken++ % QUEUE_DEPTH];
    pthread_mutex_unlock(&self->lock);
    ssize_t got = next.writes ? pwrite(next.fd, next.buffer, next.nbytes, (off_t)next.offset)
                              : pread(next.fd, next.buffer, next.nbytes, (off_t)next.offset);
    completion result = {next.tag, got < 0 ? -errno : (int32_t)got};
    pthread_mutex_lock(&self->lock);
    self->results[self->result_count++] = result;
    if (self->result_count == self->wanted) pthread_cond_signal(&self->has_results);
}

static void *work(void *argument) {
    pool *self = argument;
    pthread_mutex_lock(&self->lock);
    while (!self->stopping) {
        if (self->taken < self->published) serve_one(self);
        else pthread_cond_wait(&self->has_work, &self->lock);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static void push(queue *base, request transfer) {
    pool *self = (pool *)base;
    self->requests[self->pushed++ % QUEUE_DEPTH] = transfer;
}

static unsigned wait_for(queue *base, unsigned wanted, completion *done) {
    pool *self = (pool *)base;
    pthread_mutex_lock(&self->lock);
    self->published = self->pushed;
    self->wanted = wanted;
    /* Threads start as they are needed. The caller reads too, so all is well if none can start. */
    uint64_t waiting = self->published - self->taken;
    while (self->thread_count < THREAD_LIMIT && self->thread_count + 1 < waiting &&
           !pthread_create(&self->threads[self->thread_count], NULL, work, self))
        self->thread_count++;
    if (waiting > 1 || !wanted) pthread_cond_broadcast(&self->has_work);
    while (self->result_count < wanted) {
        if (self->taken < self->published) serve_one(self);
        else pthread_cond_wait(&self->has_results, &self->lock);
    }
    unsigned count = self->result_count;
    memcpy(done, self->results, count * sizeof *done);
    self->result_count = 0;
    pthread_mutex_unlock(&self->lock);
    return count;
}

static void destroy(queue *base, bool forked) {
    pool *self = (pool *)base;
    if (!forked) { /* a child has none of the threads, and the lock may be held for ever */
        pthread_mutex_lock(&self->lock);
        self->stopping = true;
        pthread_cond_broadcast(&self->has_work);
        pthread_mutex_unlock(&self->lock);
        for (unsigned i = 0; i < self->thread_count; i++) pthread_join(self->threads[i], NULL);
        pthread_cond_destroy(&self->has_work);
        pthread_cond_destroy(&self->has_results);
        pthread_mutex_destroy(&self->lock);
    }
    free(self);
}

int fdb_pread_create(queue **created) {
    pool *self = calloc(1, sizeof *self);
    if (!self) return -ENOMEM;
    self->base = (queue){push, wait_for, destroy};
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->has_work, NULL);
    pthread_cond_init(&self->has_results, NULL);
    *created = &self->base;
    return 0;
}
