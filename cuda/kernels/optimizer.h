/* An optimizer step as the GPU sees it, and its launchers in the order that they run. */
#ifndef QV_CUDA_KERNELS_OPTIMIZER_H
#define QV_CUDA_KERNELS_OPTIMIZER_H

#include "backend/step_coefficients.h"
#include "backend/step_random.h"
#include "kernels/blocks/books.h"

/* What belongs to the whole step; it starts as zeros. */
typedef struct qv_step_totals {
    double gradient_squares;
    uint32_t tickets; /* hands out a launch's tiles, and is 0 again after it */
} qv_step_totals;

/* Sums over a tile or a tensor: of the parameter, and of the gradient or LAMB's update. */
typedef struct qv_squares {
    double param, other;
    float left_out; /* the gradient's squares that aren't finite: 0, Inf or NaN */
    float overflow; /* above 0: a stored gradient is NaN or Inf */
} qv_squares;

/* What a tensor's elements need of this step. */
typedef struct __attribute__((aligned(16))) qv_tensor_rule {
    qv_step_coefficients coefficients;
    qv_step_draws draws;
    bool stochastic_rounding, unsigned_second;
} qv_tensor_rule;

/* All pointers are to GPU memory. The tensors' tiles are numbered through the whole list. */
typedef struct qv_step_plan {
    /* Uploaded: */
    qv_step_totals *totals;
    const qv_step_group *groups;
    const qv_step_tensor *tensors;
    const uint32_t *first_tiles; /* of each tensor, then tile_count */
    /* Left by one kernel for the next: */
    qv_squares *tile_squares;
    qv_squares *tensor_squares; /* NULL unless the step measures its gradients */
    qv_tensor_rule *rules;

    const qv_gpu_book *books;
    qv_step_part part;
    uint32_t tensor_count, tile_count;
    double max_grad_norm;
    const float *loss_scale;
    float *overflow;
    float *grad_norm;
    float *non_finite;
    bool detect_overflow;
} qv_step_plan;

/* Tiles of adjacent tensors that one kernel can step. */
typedef struct qv_step_batch {
    qv_optimizer_method method;
    qv_dtype dtype;
    uint32_t moments; /* bit k: they have moment k */
    bool quantized, offloaded;
    int32_t block_size; /* with f32 moments, only a way to divide a tile */
    uint32_t first_tensor, end_tensor, first_tile, end_tile;
    /* If offloaded: the GPU's copy of the state from first_tile on, each tile taking full room. */
    void *staged_moments[QV_MOMENT_COUNT];
    float *staged_scales[QV_MOMENT_COUNT];
} qv_step_batch;

/* Copies host memory by way of kernel parameters, so that it is free on return, and a captured
 * graph has its own copy. `bytes` and `destination` are multiples of 16. */
QV_LAUNCHER qv_launch_upload(const qv_gpu *gpu, const void *source, void *destination,
                             size_t bytes);

/* Fills tensor_squares and the totals, and writes grad_norm and overflow, or gradient_sums. */
QV_LAUNCHER qv_launch_measure_gradients(const qv_gpu *gpu, const qv_step_plan *plan);

/* Fills the rules, and unless only measuring, advances step counts and norm histories. From here
 * on, kernels do nothing after an overflow. */
QV_LAUNCHER qv_launch_prepare_rules(const qv_gpu *gpu, const qv_step_plan *plan);

/* LAMB only: fills the batch's tile_squares, then folds its trust ratios into its rules, or writes
 * trust_sums. */
QV_LAUNCHER qv_launch_measure_updates(const qv_gpu *gpu, const qv_step_plan *plan,
                                      const qv_step_batch *batch);
QV_LAUNCHER qv_launch_apply_trust(const qv_gpu *gpu, const qv_step_plan *plan,
                                  const qv_step_batch *batch);

QV_LAUNCHER qv_launch_update(const qv_gpu *gpu, const qv_step_plan *plan,
                             const qv_step_batch *batch);

QV_HOST_DEVICE bool qv_step_is_skipped(const qv_step_plan *plan) {
    return plan->overflow && *plan->overflow != 0.0f;
}

#endif
