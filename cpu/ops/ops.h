/* The CPU's version of each back-end op: qv_cpu_dense for dense, and so on. */
#ifndef QV_CPU_OPS_OPS_H
#define QV_CPU_OPS_OPS_H

#include "backend/backend.h"
#include "runtime/parallel.h"
#include "runtime/session.h"
#include "runtime/sizes.h"

#define QV_DECLARE_OP(name, args_type)                                                             \
    qv_status qv_cpu_##name(qv_call *call, const args_type *args);
QV_BACKEND_OPS(QV_DECLARE_OP)
#undef QV_DECLARE_OP

#endif
