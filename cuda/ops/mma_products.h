/* The products on mma.sync: each is planned, takes its scratch and is launched. */
#ifndef QV_CUDA_OPS_MMA_PRODUCTS_H
#define QV_CUDA_OPS_MMA_PRODUCTS_H

#include "runtime/session.h"

qv_status qv_run_ampere_product(qv_call *call, const qv_scaled_product *product);
qv_status qv_run_turing_product(qv_call *call, const qv_scaled_product *product);

/* weight_only. Up to this many rows, that beats dequantizing the weight. */
#define QV_MMA_BATCH_ROWS 256
qv_status qv_run_ampere_batch(qv_call *call, const qv_int8_linear_args *args);
qv_status qv_run_turing_batch(qv_call *call, const qv_int8_linear_args *args);
qv_status qv_run_turing_small_batch(qv_call *call, const qv_int8_linear_args *args);

#endif
