/* Spreads a range of items over the call's threads. Which worker gets which items varies from run
 * to run, so results must not depend on it. */
#ifndef QV_CPU_RUNTIME_PARALLEL_H
#define QV_CPU_RUNTIME_PARALLEL_H

#include "backend/call.h"

/* Handles items [begin, end). No two calls with one `worker` run at a time. */
typedef void qv_range_work(const void *job, int32_t worker, int64_t begin, int64_t end);

/* How many workers `count` items deserve, 1 for a small job: for sizing per-worker scratch.
 * `item_cost` is roughly how many values an item streams through a simple vector loop. */
int32_t qv_parallel_workers(const qv_call *call, int64_t count, int64_t item_cost);

/* Covers [0, count) with that many workers. Does nothing in the sizing pass. */
void qv_parallel(const qv_call *call, int64_t count, int64_t item_cost, qv_range_work *work,
                 const void *job);

/* The same, on at most `workers`. */
void qv_parallel_on(const qv_call *call, int32_t workers, int64_t count, int64_t item_cost,
                    qv_range_work *work, const void *job);

#endif
