/* Prefetching on native threads, which never need the interpreter's lock. */
#include "internal.h"

#include <pthread.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

enum { WAITING, RUNNING, ENDED };

typedef struct {
    fdb_pipeline *pipeline;
    fdb_reader *reader;
    pthread_t thread;
} worker;

struct fdb_pipeline {
    pid_t owner;
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_ended;
    fdb_job *open;           /* the jobs that have not ended, oldest first */
    uint64_t pushed, failed; /* `failed` is the lowest number of a job that failed */
    bool stopping;
    uint32_t worker_count;
    worker workers[];
};

static fdb_job *startable(const fdb_pipeline *self) {
    fdb_job *job = self->open;
    while (job && (job->state != WAITING || job->after >= self->open->number)) job = job->next;
    return job;
}

static void end(fdb_pipeline *self, fdb_job *job) {
    fdb_job **link = &self->open;
    while (*link != job) link = &(*link)->next;
    *link = job->next;
    if (job->status) self->failed = min_u64(self->failed, job->number);
    job->state = ENDED;
    pthread_cond_broadcast(&self->has_work);
    pthread_cond_broadcast(&self->has_ended);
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
        fdb_job *job = startable(self);
        if (!job) {
            pthread_cond_wait(&self->has_work, &self->lock);
            continue;
        }
        job->state = RUNNING;
        bool is_doomed = self->failed <= job->after;
        pthread_mutex_unlock(&self->lock);
        if (is_doomed) job->status = -ECANCELED;
        else fdb_run(me->reader, job);
        pthread_mutex_lock(&self->lock);
        end(self, job);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

int fdb_pipeline_create(fdb_reader **readers, uint32_t count, fdb_pipeline **created) {
    fdb_pipeline *self = calloc(1, sizeof *self + count * sizeof *self->workers);
    if (!self) return -ENOMEM;
    self->owner = getpid();
    self->failed = UINT64_MAX;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->has_work, NULL);
    pthread_cond_init(&self->has_ended, NULL);
    int error = 0;
    while (!error && self->worker_count < count) {
        worker *next = &self->workers[self->worker_count];
        *next = (worker){.pipeline = self, .reader = readers[self->worker_count]};
        self->worker_count += !(error = pthread_create(&next->thread, NULL, work, next));
    }
    if (!self->worker_count) {
        fdb_pipeline_destroy(self);
        return error ? -error : -EINVAL;
    }
    *created = self;
    return 0;
}

void fdb_pipeline_push(fdb_pipeline *self, fdb_job *job) {
    pthread_mutex_lock(&self->lock);
    job->number = ++self->pushed;
    job->state = WAITING;
    job->next = NULL;
    fdb_job **link = &self->open;
    while (*link) link = &(*link)->next;
    *link = job;
    pthread_mutex_unlock(&self->lock);
    pthread_cond_signal(&self->has_work);
}

int fdb_pipeline_wait(fdb_pipeline *self, const fdb_job *job, uint32_t timeout_ms) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    int64_t nanoseconds = deadline.tv_nsec + (int64_t)timeout_ms * 1000000;
    deadline.tv_sec += nanoseconds / 1000000000;
    deadline.tv_nsec = nanoseconds % 1000000000;

    pthread_mutex_lock(&self->lock);
    int error = 0;
    while (!error && job->state != ENDED)
        error = self->stopping ? ECANCELED
                : timeout_ms   ? pthread_cond_timedwait(&self->has_ended, &self->lock, &deadline)
                               : ETIMEDOUT;
    pthread_mutex_unlock(&self->lock);
    return -error;
}

void fdb_pipeline_stop(fdb_pipeline *self) {
    if (self->owner != getpid()) return; /* a child has none of the threads, and the lock may be held for ever */
    pthread_mutex_lock(&self->lock);
    uint32_t count = self->worker_count;
    self->worker_count = 0;
    self->stopping = true;
    pthread_cond_broadcast(&self->has_work);
    pthread_cond_broadcast(&self->has_ended);
    pthread_mutex_unlock(&self->lock);
    for (uint32_t i = 0; i < count; i++) STORE(self->workers[i].reader->cancelled, 1);
    for (uint32_t i = 0; i < count; i++) {
        pthread_join(self->workers[i].thread, NULL);
        self->workers[i].reader->cancelled = 0;
    }
}

void fdb_pipeline_destroy(fdb_pipeline *self) {
    fdb_pipeline_stop(self);
    if (self->owner == getpid()) {
        pthread_cond_destroy(&self->has_work);
        pthread_cond_destroy(&self->has_ended);
        pthread_mutex_destroy(&self->lock);
    }
    free(self);
}
