/* Prefetching on native threads, which never need the interpreter's lock. */
#include "internal.h"

#include <pthread.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    fdb_pipeline *pipeline;
    fdb_reader *reader;
    pthread_t thread;
    bool started;
} worker;

typedef struct {
    fdb_job *job;
    bool ended;
} ticket;

struct fdb_pipeline {
    pid_t owner;
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_ended;
    ticket *tickets;
    worker *workers;
    uint32_t capacity, worker_count, running;
    uint64_t popped, started, pushed;
    bool exclusive, stopping;
};

static bool can_start(const fdb_pipeline *self) {
    if (self->started == self->pushed || self->exclusive) return false;
    return !self->running || !self->tickets[self->started % self->capacity].job->fills_window;
}

static void *work(void *argument) {
    worker *me = argument;
    fdb_pipeline *self = me->pipeline;
    sigset_t blocked; /* Ctrl-C must reach the thread that waits */
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGINT);
    pthread_sigmask(SIG_BLOCK, &blocked, NULL);

    pthread_mutex_lock(&self->lock);
    while (!self->stopping) {
        if (!can_start(self)) {
            pthread_cond_wait(&self->has_work, &self->lock);
            continue;
        }
        ticket *next = &self->tickets[self->started++ % self->capacity];
        self->exclusive = next->job->fills_window;
        self->running++;
        pthread_mutex_unlock(&self->lock);
        fdb_run(me->reader, next->job);
        pthread_mutex_lock(&self->lock);
        next->ended = true;
        self->running--;
        self->exclusive = false;
        pthread_cond_broadcast(&self->has_work);
        pthread_cond_signal(&self->has_ended);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

int fdb_pipeline_create(int io, uint32_t threads, uint32_t capacity, fdb_pipeline **created) {
    if (!threads || !capacity) return -EINVAL;
    fdb_pipeline *self = calloc(1, sizeof *self);
    if (!self) return -ENOMEM;
    self->owner = getpid();
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->has_work, NULL);
    pthread_cond_init(&self->has_ended, NULL);
    self->capacity = capacity;
    self->tickets = calloc(capacity, sizeof *self->tickets);
    self->workers = calloc(threads, sizeof *self->workers);
    int status = self->tickets && self->workers ? 0 : -ENOMEM;
    while (!status && self->worker_count < threads) {
        worker *next = &self->workers[self->worker_count++];
        next->pipeline = self;
        if (!(status = fdb_reader_create(io, &next->reader))) status = -pthread_create(&next->thread, NULL, work, next);
        next->started = !status;
    }
    if (status) fdb_pipeline_destroy(self);
    else *created = self;
    return status;
}

int fdb_pipeline_push(fdb_pipeline *self, fdb_job *job) {
    pthread_mutex_lock(&self->lock);
    bool full = self->pushed - self->popped == self->capacity;
    if (!full) self->tickets[self->pushed++ % self->capacity] = (ticket){job, false};
    pthread_mutex_unlock(&self->lock);
    pthread_cond_signal(&self->has_work);
    return full ? -ENOBUFS : 0;
}

int fdb_pipeline_pop(fdb_pipeline *self, uint32_t timeout_ms) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    int64_t nanoseconds = deadline.tv_nsec + (int64_t)timeout_ms * 1000000;
    deadline.tv_sec += nanoseconds / 1000000000;
    deadline.tv_nsec = nanoseconds % 1000000000;

    pthread_mutex_lock(&self->lock);
    int error = self->popped == self->pushed ? ENOENT : 0;
    while (!error && !self->tickets[self->popped % self->capacity].ended)
        error = pthread_cond_timedwait(&self->has_ended, &self->lock, &deadline);
    if (!error) self->popped++;
    pthread_mutex_unlock(&self->lock);
    return -error;
}

void fdb_pipeline_destroy(fdb_pipeline *self) {
    bool forked = self->owner != getpid(); /* a child has none of the threads, and the lock may be held for ever */
    if (!forked) {
        pthread_mutex_lock(&self->lock);
        self->stopping = true;
        pthread_cond_broadcast(&self->has_work);
        pthread_mutex_unlock(&self->lock);
        for (uint32_t i = 0; i < self->worker_count; i++)
            if (self->workers[i].reader) STORE(self->workers[i].reader->cancelled, 1);
        for (uint32_t i = 0; i < self->worker_count; i++)
            if (self->workers[i].started) pthread_join(self->workers[i].thread, NULL);
        pthread_cond_destroy(&self->has_work);
        pthread_cond_destroy(&self->has_ended);
        pthread_mutex_destroy(&self->lock);
    }
    for (uint32_t i = 0; i < self->worker_count; i++)
        if (self->workers[i].reader) fdb_reader_destroy(self->workers[i].reader);
    free(self->tickets);
    free(self->workers);
    free(self);
}
