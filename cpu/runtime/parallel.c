#include "runtime/parallel.h"

#include <stdatomic.h>

#include "runtime/pool.h"
#include "runtime/session.h"
#include "runtime/sizes.h"

/* A worker must have some microseconds of work to repay its start. */
enum { COST_PER_WORKER = 32768, COST_PER_CLAIM = 8192 };

typedef struct shared_range {
    qv_range_work *work;
    const void *job;
    int64_t count, smallest_claim;
    int32_t workers;
    _Atomic int64_t next;
} shared_range;

/* Claims shrink as the range runs out: long streams at first, and an even finish. */
static void claim_items(void *shared, int32_t worker) {
    shared_range *range = shared;
    int64_t begin = atomic_load_explicit(&range->next, memory_order_relaxed);
    while (begin < range->count) {
        const int64_t share = (range->count - begin) / (4 * (int64_t)range->workers);
        const int64_t end = qv_min(range->count, begin + qv_max(share, range->smallest_claim));
        if (!atomic_compare_exchange_weak(&range->next, &begin, end)) continue;
        range->work(range->job, worker, begin, end);
        begin = end;
    }
}

int32_t qv_parallel_workers(const qv_call *call, int64_t count, int64_t item_cost) {
    const int64_t deserved = count / qv_divide_up(COST_PER_WORKER, qv_max(item_cost, 1));
    return (int32_t)qv_max(1, qv_min(deserved, qv_min(call->threads, QV_MAX_WORKERS)));
}

void qv_parallel_on(const qv_call *call, int32_t workers, int64_t count, int64_t item_cost,
                    qv_range_work *work, const void *job) {
    if (call->sizing || count <= 0) return;
    workers = (int32_t)qv_min(workers, qv_parallel_workers(call, count, item_cost));
    if (workers <= 1) {
        work(job, 0, 0, count);
        return;
    }
    const int64_t smallest_claim = qv_divide_up(COST_PER_CLAIM, qv_max(item_cost, 1));
    shared_range range = {work, job, count, smallest_claim, workers, 0};
    const qv_parallel_for *host = &((const qv_cpu_session *)call->session)->host_pool;
    if (host->run)
        host->run(host->user, workers, claim_items, &range);
    else
        qv_pool_run(workers, claim_items, &range);
}

void qv_parallel(const qv_call *call, int64_t count, int64_t item_cost, qv_range_work *work,
                 const void *job) {
    qv_parallel_on(call, call->threads, count, item_cost, work, job);
}
