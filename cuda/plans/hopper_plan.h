/* Which tiles our Hopper kernels take, and when the float one pays. */
#ifndef QV_CUDA_PLANS_HOPPER_PLAN_H
#define QV_CUDA_PLANS_HOPPER_PLAN_H

#include "kernels/dense.h"
#include "kernels/int8.h"

qv_hopper_plan qv_plan_hopper_product(const qv_gpu *gpu, const qv_scaled_product *product);

/* Whether its blocks had better gather their own outliers than wait for a kernel that does. */
bool qv_hopper_product_gathers(const qv_gpu *gpu, const qv_scaled_product *product);

qv_hopper_plan qv_plan_hopper_weight_only(const qv_gpu *gpu, const qv_int8_layer *layer);

/* Whether fusing `activation` into an aligned 16-bit product beats cuBLASLt and a pass. */
bool qv_plan_hopper_dense(const qv_gpu *gpu, const qv_gemm *gemm, qv_activation activation,
                          qv_hopper_plan *plan);

#endif
