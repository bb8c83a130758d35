/* Native threads, which never need the interpreter's lock. They run jobs, and an idle one joins a running job. */
#include "io/internal.h"

#include <signal.h>
#include <time.h>
#include <unistd.h>

enum { WAITING, RUNNING, ENDED };

struct fdb_cores {
    pthread_mutex_t lock;
    pthread_cond_t has_free;
    uint32_t free_count;
};

typedef struct {
    fdb_reader *reader;
    pthread_t thread;
} worker;

/* Work of a running job that other threads may join. */
typedef struct offer {
    shared_work *body;
    void *argument;
    uint64_t job_number;
    uint64_t vacancies, helper_count;
    fdb_job outcome; /* of the helpers together */
    struct offer *next;
} offer;

struct fdb_pipeline {
    pid_t owner;
    fdb_cores *cores; /* or NULL */
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_ended, has_helped;
    fdb_job *open;           /* the jobs that have not ended, oldest first */
    offer *offers;           /* oldest job first */
    uint64_t pushed, failed; /* `failed` is the lowest number of a job that failed */
    bool stopping;
    uint32_t worker_count;
    worker workers[];
};

fdb_cores *fdb_cores_create(uint32_t count) {
    fdb_cores *self = malloc(sizeof *self);
    if (self) *self = (fdb_cores){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, count};
    return self;
}

void fdb_cores_destroy(fdb_cores *self) { free(self); }

void fdb_take_core(const fdb_reader *reader) {
    fdb_cores *cores = reader->pipeline ? reader->pipeline->cores : NULL;
    if (!cores) return;
    pthread_mutex_lock(&cores->lock);
    while (!cores->free_count) pthread_cond_wait(&cores->has_free, &cores->lock);
    cores->free_count--;
    pthread_mutex_unlock(&cores->lock);
}

void fdb_leave_core(const fdb_reader *reader) {
    fdb_cores *cores = reader->pipeline ? reader->pipeline->cores : NULL;
    if (!cores) return;
    pthread_mutex_lock(&cores->lock);
    cores->free_count++;
    pthread_cond_signal(&cores->has_free);
    pthread_mutex_unlock(&cores->lock);
}

static void add_outcome(fdb_job *total, const fdb_job *part) {
    if (part->status && !total->status) {
        total->status = part->status;
        total->fault = part->fault;
    }
    total->counters.rows += part->counters.rows;
    total->counters.cache_hits += part->counters.cache_hits;
    total->counters.bytes_read += part->counters.bytes_read;
    total->counters.bytes_written += part->counters.bytes_written;
    total->counters.requests += part->counters.requests;
}

int fdb_share_work(fdb_reader *reader, uint64_t helpers, shared_work *body, void *argument, fdb_job *job) {
    fdb_pipeline *self = reader->pipeline;
    if (!self || !helpers) return body(reader, argument, job);
    offer posted = {.body = body, .argument = argument, .job_number = job->number, .vacancies = helpers};
    pthread_mutex_lock(&self->lock);
    offer **link = &self->offers;
    while (*link && (*link)->job_number < job->number) link = &(*link)->next;
    posted.next = *link;
    *link = &posted;
    pthread_cond_signal(&self->has_work);
    pthread_mutex_unlock(&self->lock);

    job->status = body(reader, argument, job);

    fdb_leave_core(reader);
    pthread_mutex_lock(&self->lock);
    for (link = &self->offers; *link != &posted;) link = &(*link)->next;
    *link = posted.next;
    while (posted.helper_count) pthread_cond_wait(&self->has_helped, &self->lock);
    pthread_mutex_unlock(&self->lock);
    fdb_take_core(reader);
    add_outcome(job, &posted.outcome);
    return job->status;
}

/* The functions from here to `work` are called with the lock held. */

static fdb_job *startable(const fdb_pipeline *self) {
    fdb_job *job = self->open;
    while (job && (job->state != WAITING || job->after >= self->open->number)) job = job->next;
    return job;
}

static offer *joinable(const fdb_pipeline *self) {
    offer *found = self->offers;
    while (found && !found->vacancies) found = found->next;
    return found;
}

static void run(fdb_pipeline *self, fdb_reader *reader, fdb_job *job) {
    job->state = RUNNING;
    bool is_doomed = self->failed <= job->after;
    pthread_mutex_unlock(&self->lock);
    if (is_doomed) job->status = -ECANCELED;
    else fdb_run(reader, job);
    pthread_mutex_lock(&self->lock);

    fdb_job **link = &self->open;
    while (*link != job) link = &(*link)->next;
    *link = job->next;
    if (job->status) self->failed = min_u64(self->failed, job->number);
    job->state = ENDED;
    pthread_cond_broadcast(&self->has_ended);
}

static void help(fdb_pipeline *self, fdb_reader *reader, offer *joined) {
    fdb_job part = {.number = joined->job_number};
    joined->vacancies--;
    joined->helper_count++;
    pthread_mutex_unlock(&self->lock);
    part.status = joined->body(reader, joined->argument, &part);
    fdb_trim_workspace(reader);
    pthread_mutex_lock(&self->lock);

    add_outcome(&joined->outcome, &part);
    joined->vacancies = 0; /* nothing is left to claim */
    if (!--joined->helper_count) pthread_cond_broadcast(&self->has_helped);
}

/* A job of its own comes before helping, which costs a little more for the same work. */
static void *work(void *argument) {
    fdb_reader *reader = argument;
    fdb_pipeline *self = reader->pipeline;
    sigset_t blocked; /* Ctrl-C must reach the thread that waits */
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGINT);
    pthread_sigmask(SIG_BLOCK, &blocked, NULL);

    pthread_mutex_lock(&self->lock);
    while (!self->stopping) {
        if (!startable(self) && !joinable(self)) {
            pthread_cond_wait(&self->has_work, &self->lock);
            continue;
        }
        pthread_mutex_unlock(&self->lock);
        fdb_take_core(reader);
        pthread_mutex_lock(&self->lock);
        fdb_job *job = startable(self);
        offer *joined = joinable(self);
        if (job || joined) pthread_cond_signal(&self->has_work); /* there may be more than this thread takes */
        if (job && !self->stopping) run(self, reader, job);
        else if (joined) help(self, reader, joined);
        fdb_leave_core(reader);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

int fdb_pipeline_create(fdb_reader **readers, uint32_t count, fdb_cores *cores, fdb_pipeline **created) {
    fdb_pipeline *self = calloc(1, sizeof *self + count * sizeof *self->workers);
    if (!self) return -ENOMEM;
    self->owner = getpid();
    self->cores = cores;
    self->failed = UINT64_MAX;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->has_work, NULL);
    pthread_cond_init(&self->has_ended, NULL);
    pthread_cond_init(&self->has_helped, NULL);
    int error = 0;
    while (!error && self->worker_count < count) {
        worker *next = &self->workers[self->worker_count];
        next->reader = readers[self->worker_count];
        fdb_reader_join(next->reader, self, count);
        error = pthread_create(&next->thread, NULL, work, next->reader);
        if (error) fdb_reader_join(next->reader, NULL, 1);
        else self->worker_count++;
    }
    if (!self->worker_count) {
        fdb_pipeline_destroy(&self);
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
    if (!self || self->owner != getpid()) return; /* a child has none of the threads, and the lock may be held for ever */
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
        fdb_reader_join(self->workers[i].reader, NULL, 1);
    }
}

void fdb_pipeline_destroy(fdb_pipeline **created) {
    fdb_pipeline *self = *created;
    if (!self) return;
    fdb_pipeline_stop(self);
    if (self->owner == getpid()) {
        pthread_cond_destroy(&self->has_work);
        pthread_cond_destroy(&self->has_ended);
        pthread_cond_destroy(&self->has_helped);
        pthread_mutex_destroy(&self->lock);
    }
    free(self);
}
