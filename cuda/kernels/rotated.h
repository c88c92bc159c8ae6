/* Launchers of the kernels that turn rows, as backend/rotation.h says. */
#ifndef QV_CUDA_KERNELS_ROTATED_H
#define QV_CUDA_KERNELS_ROTATED_H

#include "backend/rotation.h"
#include "kernels/int8.h"

typedef struct qv_rotated_quantization {
    qv_dtype dtype;
    int64_t rows, columns;
    const void *x;
    qv_input_norm norm;
    int8_t *codes;
    int64_t pitch;
    float *scales;
    uint32_t *arrivals; /* optional: cleared here, for the product that follows */
    qv_lookahead ahead;
} qv_rotated_quantization;

QV_LAUNCHER qv_launch_quantize_rotated(const qv_gpu *gpu, const qv_rotated_quantization *job);

QV_LAUNCHER qv_launch_rotate(const qv_gpu *gpu, const qv_rotate_args *args);

/* qv_launch_dequantize_rows for rows that are rotated, or picked by indices. */
QV_LAUNCHER qv_launch_decode_rows(const qv_gpu *gpu, const qv_int8_dequantize_rows_args *args,
                                  int64_t pitch);

/* Quantizes the transpose of what a layer's codes stand for, in the rotated format. */
typedef struct qv_rotated_transpose {
    qv_int8_layer layer;
    int8_t *codes; /* [k, pitch] */
    int64_t pitch;
    float *scales;     /* [k] */
    uint32_t *largest; /* [k] zeros, as scratch */
    int64_t further;   /* matrices that follow the first, in each of the arrays */
} qv_rotated_transpose;

QV_LAUNCHER qv_launch_transpose_rotated(const qv_gpu *gpu, const qv_rotated_transpose *job);

/* The whole layer for few rows, at the speed that the weights can be read. k is a multiple of 16,
 * the codes are 16-byte aligned, and the output has no mask. */
#define QV_ROTATED_FEW_ROWS 32
QV_LAUNCHER qv_launch_rotated_few_rows(const qv_gpu *gpu, const qv_int8_linear_args *args,
                                       const qv_code_rows *x);

/* The columns that a warp turns at a time, and how many such spans a block can hold. */
#define QV_SPAN_COLUMNS 512
#define QV_HELD_SPANS 32

/* Whether the kernel for few rows can quantize the input itself, and so needs no codes in `x`. */
#define QV_FUSED_SPANS 16
static inline bool qv_few_rows_quantize(const qv_int8_linear_args *args) {
    const qv_int8_layer *layer = &args->layer;
    return layer->m <= 8 && layer->m * ceil_div(layer->k, QV_SPAN_COLUMNS) <= QV_FUSED_SPANS &&
           layer->k % QV_ROTATION_GROUP == 0 && is_aligned(args->x, 16) &&
           is_aligned(args->norm.gain, 16);
}

#endif
