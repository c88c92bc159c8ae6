/* The GPU's version of each back-end op: qv_cuda_dense for dense, and so on. */
#ifndef QV_CUDA_OPS_OPS_H
#define QV_CUDA_OPS_OPS_H

#include "runtime/session.h"

#define QV_DECLARE_OP(name, args_type)                                                             \
    qv_status qv_cuda_##name(qv_call *call, const args_type *args);
QV_BACKEND_OPS(QV_DECLARE_OP)
#undef QV_DECLARE_OP

#endif
