/* NF4 and FP4 weights as kernels take them. */
#ifndef QV_CUDA_OPS_FOURBIT_H
#define QV_CUDA_OPS_FOURBIT_H

#include "kernels/fourbit.h"
#include "runtime/session.h"

qv_status qv_cuda_bind_fourbit(qv_call *call, const qv_fourbit_weight *parts,
                               qv_gpu_fourbit *weight);

/* The same, for qv_launch_decode_window and the products. */
qv_status qv_cuda_bind_foreign(qv_call *call, const qv_fourbit_weight *parts,
                               qv_foreign_weight *weight);

/* Gives `layer` the decoded weight in the rotated format, in scratch. */
qv_status qv_cuda_widen_fourbit(qv_call *call, const qv_fourbit_weight *parts,
                                qv_int8_layer *layer);

#endif
