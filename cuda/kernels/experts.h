/* Launchers of the kernels behind a mixture of experts. There is at least one choice, except for
 * sorting and mixing and for a gradient. */
#ifndef QV_CUDA_KERNELS_EXPERTS_H
#define QV_CUDA_KERNELS_EXPERTS_H

#include "backend/experts_args.h"
#include "kernels/fourbit.h"

QV_LAUNCHER qv_launch_choose_experts(const qv_gpu *gpu, const qv_choose_experts_args *args);
QV_LAUNCHER qv_launch_sort_choices(const qv_gpu *gpu, const qv_choices *choices);
QV_LAUNCHER qv_launch_mix_rows(const qv_gpu *gpu, const qv_mix_rows_args *args);
QV_LAUNCHER qv_launch_weigh_rows(const qv_gpu *gpu, const qv_weigh_rows_args *args);

/* Of its options, a product's kernels read the activation alone. x is codes if its dtype is QV_I8,
 * which is only so going forward, and the result then rounds as qv_rotated_output's. */
typedef struct qv_grouped_job {
    qv_grouped_product_args args;
    const float *x_scales; /* with codes: for each row of x */
    qv_gpu_fourbit fourbit;
} qv_grouped_job;

QV_HOST_DEVICE bool qv_is_gated(const qv_grouped_product_args *args) {
    return args->options.activation == QV_ACTIVATION_SWIGLU;
}

/* Of the result before its activation. */
QV_HOST_DEVICE int64_t qv_grouped_width(const qv_grouped_product_args *args) {
    return args->backward ? args->stack.k : args->stack.n;
}

/* Takes any sizes, dtypes and alignment, but no activation. */
QV_LAUNCHER qv_launch_grouped_plain(const qv_gpu *gpu, const qv_grouped_job *job);
QV_LAUNCHER qv_launch_grouped_gradient(const qv_gpu *gpu, const qv_grouped_gradient_args *args);

/* The rest use tensor cores. The depth and k are multiples of QV_GROUPED_PIECE, and x and the stack
 * are 16-byte aligned. x is codes, or of the 16-bit type that y and a float stack have. The product
 * is neither scaled nor added. */
#define QV_GROUPED_PIECE 16

/* Forward only, and in 4 bits for k a multiple of this. Without `starts`, a row's bits don't depend
 * on the number of rows. */
#define QV_STREAMED_FOURBIT_RUN 32
QV_LAUNCHER qv_launch_grouped_few_rows(const qv_gpu *gpu, const qv_grouped_job *job);

/* For x in floats. y is aligned and its rows are whole pieces. A float stack goes only forward. */
QV_LAUNCHER qv_launch_grouped_mma_floats(const qv_gpu *gpu, const qv_grouped_job *job);
QV_LAUNCHER qv_launch_grouped_hopper_floats(const qv_gpu *gpu, const qv_grouped_job *job);

/* For codes that have a row for each choice, a 16-bit y and no activation. */
QV_LAUNCHER qv_launch_grouped_ampere_codes(const qv_gpu *gpu, const qv_grouped_job *job);
QV_LAUNCHER qv_launch_grouped_turing_codes(const qv_gpu *gpu, const qv_grouped_job *job);

/* `rounded` gets a row for each choice: x's own values in the outlier columns of the expert's rows,
 * taken QV_LONGEST_RUN at a time, and elsewhere what its codes stand for. `scales` are x's. */
#define QV_LONGEST_RUN 512
QV_LAUNCHER qv_launch_round_inliers(const qv_gpu *gpu, const qv_grouped_product_args *args,
                                    const float *scales, void *rounded);

#endif
