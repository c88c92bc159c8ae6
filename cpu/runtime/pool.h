/* The process's own thread pool. Threads start on first use, and afresh in a forked child. */
#ifndef QV_CPU_RUNTIME_POOL_H
#define QV_CPU_RUNTIME_POOL_H

#include <stdint.h>

#define QV_MAX_WORKERS 256

/* Calls work(job, 0) here, and work(job, w) for each w below `workers` that a pool thread takes up
 * meanwhile; returns when those are done. Worker 0 must be able to finish the job alone: it has to
 * when the pool is serving another job or can't start threads. */
void qv_pool_run(int32_t workers, void (*work)(void *job, int32_t worker), void *job);

#endif
