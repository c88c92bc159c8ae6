/* The pool in WebAssembly, where only the host can start threads. It has one caller at a time. */
#include "runtime/pool_wasm.h"

#include <stdatomic.h>

#include "runtime/pool.h"
#include "runtime/processors.h"

/* Some 0.1 ms, which bridges the gap between two layers. */
enum { SPINS_BEFORE_SLEEP = 200000 };

static struct {
    void (*work)(void *job, int32_t worker);
    void *job;
    int32_t lent;
    atomic_int seats; /* worker numbers on offer, taken from the top */
    atomic_int finished, sleepers;
} pool;

void qv_wasm_count_threads(int32_t lent) {
    pool.lent = lent;
}

int32_t qv_usable_processors(void) {
    return pool.lent + 1;
}

static void await_seats(void) {
    for (int spin = 0; spin < SPINS_BEFORE_SLEEP; spin++)
        if (pool.seats > 0) return;
    pool.sleepers++;
    __builtin_wasm_memory_atomic_wait32((int *)&pool.seats, 0, -1);
    pool.sleepers--;
}

void qv_wasm_serve(void) {
    for (;;) {
        int seat = pool.seats;
        if (seat == 0) {
            await_seats();
        } else if (atomic_compare_exchange_weak(&pool.seats, &seat, seat - 1)) {
            pool.work(pool.job, seat);
            pool.finished++;
        }
    }
}

void qv_pool_run(int32_t workers, void (*work)(void *job, int32_t worker), void *job) {
    const int offered = workers - 1 < pool.lent ? workers - 1 : pool.lent;
    pool.work = work;
    pool.job = job;
    pool.finished = 0;
    pool.seats = offered;
    if (pool.sleepers > 0) __builtin_wasm_memory_atomic_notify((int *)&pool.seats, offered);
    work(job, 0);
    /* A page's main thread may not sleep, but it only waits for work that is under way. */
    const int taken = offered - atomic_exchange(&pool.seats, 0);
    while (pool.finished < taken) continue;
}
