/* Launchers of the float layer's kernels. */
#ifndef QV_CUDA_KERNELS_DENSE_H
#define QV_CUDA_KERNELS_DENSE_H

#include "kernels/gpu.h"
#include "kernels/hopper/plan.h"

/* c [m, n] = a [m, k] b [k, n] + bias. i8 operands give i32; the rest keep their dtype. */
typedef struct qv_gemm {
    qv_dtype dtype;
    int64_t m, n, k;
    const void *a, *b;
    bool a_transposed; /* stored as [k, m] */
    bool b_transposed; /* stored as [n, k] */
    void *c;
    int64_t a_pitch, b_pitch, c_pitch; /* elements from one stored row to the next */
    const void *bias;                  /* optional [n], of c's dtype */
} qv_gemm;

/* Takes any shape and alignment, slowly. */
QV_LAUNCHER qv_launch_plain_gemm(const qv_gpu *gpu, const qv_gemm *gemm);

/* A product with its activation, or the activation's gradient, in one Hopper kernel: see
 * hopper_plan.h for when. gemm->c is unused. `slab_sums` (optional) gets a row for each row of
 * tiles. */
QV_LAUNCHER qv_launch_hopper_dense(const qv_gpu *gpu, const qv_gemm *gemm,
                                   const qv_hopper_plan *plan, const qv_layer_output *output);
QV_LAUNCHER qv_launch_hopper_dense_backward(const qv_gpu *gpu, const qv_gemm *gemm,
                                            const qv_hopper_plan *plan,
                                            const qv_activation_gradient *output, float *slab_sums);

/* y may be z, except for SwiGLU. `mask` is optional. */
QV_LAUNCHER qv_launch_activate(const qv_gpu *gpu, const qv_activate_args *args, uint8_t *mask);

/* Cuts the rows into `slabs`. Writes grad_z if given (it may be grad_y, except for SwiGLU), and
 * each slab's column sums if `slab_sums` is given. */
QV_LAUNCHER qv_launch_activate_backward(const qv_gpu *gpu, const qv_activate_backward_args *args,
                                        int slabs, float *slab_sums);

/* The columns that one block of that kernel takes. */
#define QV_SLAB_COLUMNS 256

QV_LAUNCHER qv_launch_add_slabs(const qv_gpu *gpu, const float *slab_sums, int64_t slabs,
                                int64_t columns, void *sums, qv_dtype sums_dtype);

QV_LAUNCHER qv_launch_copy(const qv_gpu *gpu, const qv_copy_args *args);

#endif
