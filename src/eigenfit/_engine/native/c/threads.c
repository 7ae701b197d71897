/* Sharing a job's tasks among threads. They last for one job, so a fork finds none at work.

   A sleeping core may take milliseconds to wake, which is longer than many jobs. So the caller does
   not wait for a helper that has not begun by the time that the tasks run out. */

#include "job.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    MAX_THREADS = 256,
    ALIGNMENT = 64,
    /* Looking for Ctrl-C takes the interpreter lock, so it is done only this often. */
    POLL_NANOSECONDS = 50000000,
    /* Reading the clock would show beside the smallest tiles. */
    TILES_PER_CLOCK = 16,
    /* Each thread claims its share in about this many runs of neighbouring tasks. */
    CLAIMS_PER_THREAD = 32,
};

typedef struct {
    const Job *job;
    Kernel *kernel;
    Index panels, tasks, claim;
    _Atomic Index next;
    _Atomic Outcome outcome;
    bool (*interrupted)(void *);
    void *context;
    int64_t next_poll;
    pthread_mutex_t lock;
    pthread_cond_t finished;
    /* The lock guards these. The last thread to leave frees the team. */
    int members, arrived, working;
    bool is_over;
} Team;

struct Worker {
    Team *team;
    bool is_caller;
    unsigned tiles;
    double *memory;
    Index capacity;
};

static int64_t now(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void poll_caller(Team *team)
{
    if (team->outcome != DONE || now(CLOCK_MONOTONIC) < team->next_poll)
        return;
    if (team->interrupted(team->context))
        team->outcome = INTERRUPTED;
    team->next_poll = now(CLOCK_MONOTONIC) + POLL_NANOSECONDS;
}

bool stopped(const Task *task)
{
    Worker *worker = task->worker;
    if (worker->is_caller && ++worker->tiles % TILES_PER_CLOCK == 0)
        poll_caller(worker->team);
    return worker->team->outcome != DONE;
}

void refuse_index(const Task *task) { task->worker->team->outcome = BAD_INDEX; }

double *scratch(const Task *task, Index doubles)
{
    Worker *worker = task->worker;
    if (doubles < worker->capacity)
        return worker->memory;
    size_t bytes = (size_t)round_up((doubles + 1) * (Index)sizeof(double), ALIGNMENT);
    free(worker->memory);
    worker->memory = aligned_alloc(ALIGNMENT, bytes);
    if (!worker->memory) {
        worker->capacity = 0;
        worker->team->outcome = OUT_OF_MEMORY;
        return NULL;
    }
    worker->capacity = doubles + 1;
    /* Padding takes part in the arithmetic, and stray subnormals would slow it. */
    return memset(worker->memory, 0, bytes);
}

static Task task_at(Worker *worker, Index index)
{
    const Job *job = worker->team->job;
    Index slot = index / worker->team->panels, part = slot % job->parts;
    Index share = round_up((job->x.rows + job->parts - 1) / job->parts, 16);
    Index start = smaller(part * share, job->x.rows);
    const int64_t *panel = entry(&job->panels, 0, index % worker->team->panels, 0);
    return (Task){
        .job = job,
        .worker = worker,
        .member = slot / job->parts,
        .part = part,
        .slot = slot,
        .rows = {start, smaller(share, job->x.rows - start)},
        .left = {panel[0], panel[1]},
        .right = {panel[2], panel[3]},
    };
}

static void work(Team *team, bool is_caller)
{
    Worker worker = {.team = team, .is_caller = is_caller};
    for (Index first; (first = atomic_fetch_add(&team->next, team->claim)) < team->tasks;) {
        Index last = smaller(first + team->claim, team->tasks);
        for (Index index = first; index < last && team->outcome == DONE; index++) {
            Task task = task_at(&worker, index);
            team->kernel(&task);
        }
    }
    free(worker.memory);
}

/* With the lock held. */
static void leave(Team *team)
{
    bool is_last = --team->members == 0;
    pthread_mutex_unlock(&team->lock);
    if (is_last) {
        pthread_cond_destroy(&team->finished);
        pthread_mutex_destroy(&team->lock);
        free(team);
    }
}

static void *help(void *argument)
{
    Team *team = argument;
    pthread_mutex_lock(&team->lock);
    if (!team->is_over) {
        team->arrived++;
        team->working++;
        pthread_mutex_unlock(&team->lock);
        work(team, false);
        pthread_mutex_lock(&team->lock);
        team->working--;
        pthread_cond_signal(&team->finished);
    }
    leave(team);
    return NULL;
}

/* A helper's last task may be long, so the caller goes on looking for Ctrl-C. */
static void await_helpers(Team *team)
{
    while (team->working) {
        int64_t until = now(CLOCK_REALTIME) + POLL_NANOSECONDS;
        struct timespec deadline = {until / 1000000000, until % 1000000000};
        pthread_cond_timedwait(&team->finished, &team->lock, &deadline);
        poll_caller(team);
    }
}

Outcome run_tasks(const Job *job, Kernel *kernel, int threads, bool (*interrupted)(void *),
                  void *context)
{
    Index tasks = job->members * job->parts * job->panels.rows;
    int wanted = (int)larger(smaller(smaller(threads, MAX_THREADS), tasks), 1) - 1, started = 0;
    Team *team = malloc(sizeof *team);
    if (!team)
        return OUT_OF_MEMORY;
    *team = (Team){
        .job = job,
        .kernel = kernel,
        .panels = job->panels.rows,
        .tasks = tasks,
        .claim = larger(tasks / ((wanted + 1) * CLAIMS_PER_THREAD), 1),
        .interrupted = interrupted,
        .context = context,
        .next_poll = now(CLOCK_MONOTONIC) + POLL_NANOSECONDS,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .finished = PTHREAD_COND_INITIALIZER,
        .members = 1 + wanted,
    };
    /* If the system refuses a thread, the others take its tasks. */
    pthread_t helpers[MAX_THREADS];
    while (started < wanted && pthread_create(&helpers[started], NULL, help, team) == 0)
        started++;
    work(team, true);

    pthread_mutex_lock(&team->lock);
    team->is_over = true;
    team->members -= wanted - started;
    await_helpers(team);
    Outcome outcome = team->outcome;
    bool any_is_late = team->arrived < started;
    leave(team);
    for (int i = 0; i < started; i++)
        any_is_late ? pthread_detach(helpers[i]) : pthread_join(helpers[i], NULL);
    return outcome;
}
