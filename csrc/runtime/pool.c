#include "runtime/pool.h"

#include <stdatomic.h>

#include "runtime/platform.h"

/* A thread must get this much work to repay handing it over. */
enum { MIN_SHARE_NS = 10000 };
/* How long a worker looks for the next call before it sleeps. Waking it costs about as much. */
enum { SPIN_NS = 50000 };
enum { POLL_INTERVAL_NS = 50000000 };

/* Each thread starts on a range of tasks of its own, so that repeated calls find their data in that
 * core's cache, and then takes what is left of the others'. One cache line each. */
typedef struct {
    _Alignas(64) atomic_int_fast64_t next;
    int64_t end;
} task_range;

static struct {
    task_range ranges[HO_MAX_THREADS];
    atomic_int limit;
    atomic_bool busy; /* Whoever sets it owns `workers`, and `work` and `team` while closed. */
    int workers;
    const ho_work *work;
    int team;
    atomic_uint flags;
    /* Odd while a call is open for workers to join. A worker counts itself `inside` and then reads
     * this again; the caller closes and then waits for `inside` to drain. So the caller never waits
     * for a worker that was too slow to take part. */
    atomic_uint epoch;
    atomic_int inside;
    atomic_int sleepers;
    atomic_int last_id;
    ho_mutex mutex;
    ho_condition wake;
} pool;

/* Calls work->interrupted at most once in POLL_INTERVAL_NS. *due starts at zero. */
static bool poll(const ho_work *work, int64_t *due) {
    if (!work->interrupted || work->nanoseconds < POLL_INTERVAL_NS) {
        return false;
    }
    const int64_t now = ho_monotonic_ns();
    if (now < *due) {
        return false;
    }
    *due = now + POLL_INTERVAL_NS;
    return work->interrupted();
}

static unsigned run_alone(const ho_work *work) {
    unsigned flags = 0;
    int64_t due = 0;
    const ho_fp_state saved = ho_fp_enter();
    for (int64_t task = 0; task < work->tasks && !(flags & HO_INTERRUPTED); task++) {
        flags |= poll(work, &due) ? HO_INTERRUPTED : work->run(work->context, task);
    }
    ho_fp_leave(saved);
    return flags;
}

/* Member 0 is the caller. */
static void run_as_member(int member) {
    const ho_work *work = pool.work;
    unsigned flags = 0;
    int64_t due = 0;
    const ho_fp_state saved = ho_fp_enter();
    for (int i = 0; i < pool.team; i++) {
        task_range *range = &pool.ranges[(member + i) % pool.team];
        int64_t task;
        while (!(atomic_load_explicit(&pool.flags, memory_order_relaxed) & HO_INTERRUPTED) &&
               (task = atomic_fetch_add(&range->next, 1)) < range->end) {
            flags |= work->run(work->context, task);
            if (member == 0 && poll(work, &due)) {
                atomic_fetch_or(&pool.flags, HO_INTERRUPTED);
            }
        }
    }
    ho_fp_leave(saved);
    if (flags) {
        atomic_fetch_or(&pool.flags, flags);
    }
}

/* Returns the epoch of an open call other than `seen`. */
static unsigned await_call(unsigned seen, bool spin) {
    const int64_t deadline = spin ? ho_monotonic_ns() + SPIN_NS : 0;
    for (;;) {
        const unsigned epoch = atomic_load(&pool.epoch);
        if (epoch != seen && (epoch & 1)) {
            return epoch;
        }
        if (ho_monotonic_ns() < deadline) {
            ho_cpu_relax();
            continue;
        }
        ho_mutex_lock(&pool.mutex);
        atomic_fetch_add(&pool.sleepers, 1);
        while (atomic_load(&pool.epoch) == epoch) {
            ho_condition_wait(&pool.wake, &pool.mutex);
        }
        atomic_fetch_sub(&pool.sleepers, 1);
        ho_mutex_unlock(&pool.mutex);
        return atomic_load(&pool.epoch);
    }
}

static void *worker_main(void *unused) {
    const int member = atomic_fetch_add(&pool.last_id, 1) + 1;
    unsigned epoch = 0;
    bool wanted = true;
    for (;;) {
        epoch = await_call(epoch, wanted);
        atomic_fetch_add(&pool.inside, 1);
        /* One who came too late stays awake for the next call. One left out of the team sleeps. */
        wanted = true;
        if ((epoch & 1) && atomic_load(&pool.epoch) == epoch) {
            wanted = member < pool.team;
            if (wanted) {
                run_as_member(member);
            }
        }
        atomic_fetch_sub(&pool.inside, 1);
    }
    return unused;
}

static unsigned run_as_team(const ho_work *work, int team) {
    while (pool.workers < team - 1 && ho_thread_start(worker_main, NULL)) {
        pool.workers++;
    }
    pool.work = work;
    pool.team = team;
    atomic_store(&pool.flags, 0);
    const int64_t share = ho_ceil_div(work->tasks, team);
    for (int i = 0; i < team; i++) {
        atomic_store_explicit(&pool.ranges[i].next, share * i, memory_order_relaxed);
        pool.ranges[i].end = ho_min(share * (i + 1), work->tasks);
    }
    atomic_fetch_add(&pool.epoch, 1);
    if (atomic_load(&pool.sleepers) > 0) {
        ho_mutex_lock(&pool.mutex);
        ho_condition_wake_all(&pool.wake);
        ho_mutex_unlock(&pool.mutex);
    }
    run_as_member(0);
    atomic_fetch_add(&pool.epoch, 1);
    for (unsigned spins = 0; atomic_load(&pool.inside) > 0; spins++) {
        if (spins < 1000) {
            ho_cpu_relax();
        } else {
            ho_thread_yield();
        }
    }
    return atomic_load(&pool.flags);
}

unsigned ho_parallel(const ho_work *work) {
    int64_t team = ho_min(ho_pool_threads(), work->tasks);
    if (work->nanoseconds < (double)team * MIN_SHARE_NS) {
        team = (int64_t)(work->nanoseconds / MIN_SHARE_NS);
    }
    if (team < 2 || atomic_exchange(&pool.busy, true)) {
        return run_alone(work);
    }
    const unsigned flags = run_as_team(work, (int)team);
    atomic_store(&pool.busy, false);
    return flags;
}

/* A forked child has no workers, and may have copied the locks while they were held. */
static void reset(void) {
    ho_mutex_init(&pool.mutex);
    ho_condition_init(&pool.wake);
    pool.workers = 0;
    atomic_store(&pool.epoch, 0);
    atomic_store(&pool.inside, 0);
    atomic_store(&pool.sleepers, 0);
    atomic_store(&pool.last_id, 0);
    atomic_store(&pool.busy, false);
}

void ho_pool_init(void) {
    reset();
    ho_pool_set_threads(ho_usable_cores());
    ho_on_fork_in_child(reset);
}

int ho_pool_threads(void) { return atomic_load_explicit(&pool.limit, memory_order_relaxed); }

void ho_pool_set_threads(int count) {
    atomic_store(&pool.limit, (int)ho_min(count, HO_MAX_THREADS));
}
