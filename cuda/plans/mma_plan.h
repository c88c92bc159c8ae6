/* How a product is cut up for the kernels on mma.sync. */
#ifndef QV_CUDA_PLANS_MMA_PLAN_H
#define QV_CUDA_PLANS_MMA_PLAN_H

#include "kernels/mma/launchers.h"

/* The rates at which an H100's SM multiplies codes with each generation's instructions. */
enum { QV_AMPERE_PRODUCTS_A_CLOCK = 2300, QV_TURING_PRODUCTS_A_CLOCK = 900 };

/* All but the partial sums, which are the caller's to provide. */
qv_mma_plan qv_plan_mma_product(const qv_gpu *gpu, const qv_scaled_product *product, int rate);

/* How many blocks divide a tile's depth in weight_only. Their sums take at most 2 n k bytes. */
int qv_plan_batch_shares(const qv_gpu *gpu, const qv_int8_layer *layer);

#endif
