/* The steps that the int8 layer's passes share. */
#ifndef QV_CUDA_OPS_INT8_PRODUCT_H
#define QV_CUDA_OPS_INT8_PRODUCT_H

#include "kernels/int8.h"
#include "runtime/session.h"

/* Where an op that starts now must keep its scratch below: 2 (nk + mk + mn) bytes on, and part of
 * the 1 MiB allowed on top, the rest being for alignment and small arrays. */
static inline int64_t qv_scratch_limit(const qv_call *call, int64_t m, int64_t n, int64_t k) {
    return (int64_t)call->scratch_used + 2 * (n * k + m * k + m * n) + (INT64_C(3) << 18);
}

/* The pitch for codes in scratch: fit for tensor cores, unless padding would double them. */
static inline int64_t qv_code_pitch(int64_t columns) {
    return columns > 8 ? round_up(columns, 16) : columns;
}

/* How many of a weight's rows or columns to dequantize at a time, to stay within 2 n k bytes. */
static inline int64_t qv_float_weight_step(qv_dtype dtype, int64_t lines) {
    if (dtype != QV_F32) return lines;
    return lines >= 16 ? lines / 16 * 8 : max64(lines / 2, 1);
}

/* Takes the scratch for finding the outlier columns of `rows`, if it has a threshold. */
qv_status qv_cuda_prepare_outliers(qv_call *call, qv_row_quantization *rows, qv_outliers *outliers);

/* The exact a b^T over `depth` columns from `first` on. */
qv_status qv_cuda_igemmlt(qv_call *call, const qv_scaled_product *product, int64_t first,
                          int64_t depth, int32_t *sums, int64_t pitch);

/* The GPU's kernel for the whole product, or NULL if that doesn't take it. */
const qv_product_kernel *qv_fused_product_kernel(const qv_call *call,
                                                 const qv_scaled_product *product);

/* By that kernel, else by igemmlt in chunks of rows that end below `limit`. */
qv_status qv_cuda_scaled_product(qv_call *call, const qv_scaled_product *product, int64_t limit);

/* The same for any output: what the product can't do itself follows in a pass. */
qv_status qv_cuda_integer_layer(qv_call *call, const qv_scaled_product *product, int64_t limit);

/* Scratch for the product's `arrivals`, or NULL if it has no use for them. */
uint32_t *qv_cuda_arrivals(qv_call *call, const qv_scaled_product *product);

/* What the product's quantizer is to bring into L2 for it. */
qv_lookahead qv_cuda_look_ahead(const qv_call *call, const qv_scaled_product *product);

/* Hopper's tensor copies take twice as long over rows that lie outside the matrix. */
static inline int64_t qv_spare_rows(int64_t m, int64_t n) {
    return min64(round_up(m, m <= 64 ? 64 : 128) - m, n / 8);
}

#endif
