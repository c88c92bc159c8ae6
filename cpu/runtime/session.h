/* What a context holds for the CPU. */
#ifndef QV_CPU_RUNTIME_SESSION_H
#define QV_CPU_RUNTIME_SESSION_H

#include "backend/call.h"
#include "kernels/kernels.h"
#include "quaver/context.h"

typedef struct qv_cpu_session {
    const qv_cpu_kernels *kernels;
    qv_parallel_for host_pool;
} qv_cpu_session;

static inline const qv_cpu_kernels *qv_kernels(const qv_call *call) {
    return ((const qv_cpu_session *)call->session)->kernels;
}

#endif
