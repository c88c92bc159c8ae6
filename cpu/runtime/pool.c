#include "runtime/pool.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

/* Long enough to bridge the gap between two layers, as waking a thread costs about as much. */
enum { SPIN_NANOSECONDS = 100000, SPINS_PER_CHECK = 64 };

static struct {
    atomic_bool owned; /* by one caller, who alone writes the next four */
    void (*work)(void *job, int32_t worker);
    void *job;
    int32_t started;
    pthread_t threads[QV_MAX_WORKERS - 1];

    atomic_int seats; /* worker numbers on offer, taken from the top; negative: quit */
    atomic_int finished;
    atomic_int sleepers, sleeping_owners;
    pthread_mutex_t lock;
    pthread_cond_t offer, finish;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER,
          .offer = PTHREAD_COND_INITIALIZER,
          .finish = PTHREAD_COND_INITIALIZER};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Spins and then sleeps while `value` is `unchanged`. Yielding instead would starve the thread on a
 * busy machine. Whoever changes the value must then signal `changed` if there are sleepers. */
static void await_change(atomic_int *value, int unchanged, pthread_cond_t *changed,
                         atomic_int *sleepers) {
    const int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    do {
        for (int spin = 0; spin < SPINS_PER_CHECK; spin++) {
            if (*value != unchanged) return;
            relax();
        }
    } while (nanoseconds() < deadline);
    (void)pthread_mutex_lock(&pool.lock);
    (*sleepers)++;
    while (*value == unchanged) (void)pthread_cond_wait(changed, &pool.lock);
    (*sleepers)--;
    (void)pthread_mutex_unlock(&pool.lock);
}

static void report_finished(void) {
    pool.finished++;
    if (pool.sleeping_owners == 0) return;
    (void)pthread_mutex_lock(&pool.lock);
    (void)pthread_cond_signal(&pool.finish);
    (void)pthread_mutex_unlock(&pool.lock);
}

static void *serve(void *unused) {
    for (int seat; (seat = pool.seats) >= 0;) {
        if (seat == 0) {
            await_change(&pool.seats, 0, &pool.offer, &pool.sleepers);
        } else if (atomic_compare_exchange_weak(&pool.seats, &seat, seat - 1)) {
            pool.work(pool.job, seat);
            report_finished();
        }
    }
    return unused;
}

static void offer_seats(int seats, int threads_wanted) {
    pool.seats = seats;
    const int awake = pool.started - pool.sleepers;
    if (awake >= threads_wanted) return;
    (void)pthread_mutex_lock(&pool.lock);
    if (threads_wanted == pool.started)
        (void)pthread_cond_broadcast(&pool.offer);
    else
        for (int i = awake; i < threads_wanted; i++) (void)pthread_cond_signal(&pool.offer);
    (void)pthread_mutex_unlock(&pool.lock);
}

/* A child has none of its parent's threads, whatever they held. */
static void forget_threads(void) {
    pool.started = 0;
    pool.seats = 0;
    pool.sleepers = 0;
    pool.sleeping_owners = 0;
    pool.finish = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pool.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pool.offer = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pool.owned = false;
}

static void watch_forks(void) {
    (void)pthread_atfork(NULL, NULL, forget_threads);
}

static void start_threads(int32_t wanted) {
    /* The host's signals belong on the host's threads. */
    sigset_t all, previous;
    (void)sigfillset(&all);
    (void)pthread_sigmask(SIG_SETMASK, &all, &previous);
    while (pool.started < wanted &&
           pthread_create(&pool.threads[pool.started], NULL, serve, NULL) == 0)
        pool.started++;
    (void)pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

/* The threads must be gone before their code is unloaded. The pool stays owned for good. */
__attribute__((destructor)) static void stop_threads(void) {
    if (atomic_exchange(&pool.owned, true)) return;
    offer_seats(-1, pool.started);
    for (int32_t i = 0; i < pool.started; i++) (void)pthread_join(pool.threads[i], NULL);
}

void qv_pool_run(int32_t workers, void (*work)(void *job, int32_t worker), void *job) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, watch_forks);
    if (atomic_exchange(&pool.owned, true)) {
        work(job, 0);
        return;
    }
    if (pool.started < workers - 1) start_threads(workers - 1);
    const int seats = pool.started < workers - 1 ? pool.started : workers - 1;
    pool.work = work;
    pool.job = job;
    pool.finished = 0;
    offer_seats(seats, seats);
    work(job, 0);
    /* Seats still free are withdrawn, so a thread that the system hasn't run delays nobody. */
    const int taken = seats - atomic_exchange(&pool.seats, 0);
    for (int finished; (finished = pool.finished) < taken;)
        await_change(&pool.finished, finished, &pool.finish, &pool.sleeping_owners);
    pool.owned = false;
}
