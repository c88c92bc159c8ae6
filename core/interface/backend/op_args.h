/* The plain arguments of back-end ops; the public headers give their meaning.
 *
 * Core has validated them. Arrays are packed row-major, aligned to their element and no more, and
 * don't overlap. An op is called only if it has something to write, but a reduction may have length
 * 0. Optional pointers are NULL when absent. A layer has m rows, k inputs and n outputs.
 */
#ifndef QV_BACKEND_OP_ARGS_H
#define QV_BACKEND_OP_ARGS_H

/* Not all of quaver.h, so that a change to files or models doesn't rebuild the kernels. */
#include "quaver/int8_linear.h"
#include "quaver/int8_primitives.h"
#include "quaver/optimizer.h"

/* A row or block with a smaller absmax stores scale 0. */
#define QV_MIN_SCALE 0x1p-120f

/* The exception: any strides (in elements) and any alignment. Core has merged the dimensions that
 * it could, and rank is at least 1. Equal dtypes copy bit for bit; float types convert. */
typedef struct qv_copy_args {
    const void *source;
    void *destination;
    qv_dtype source_dtype, destination_dtype;
    int32_t rank;
    int64_t shape[QV_MAX_RANK], source_strides[QV_MAX_RANK], destination_strides[QV_MAX_RANK];
} qv_copy_args;

/* What follows a layer's product: z = product + bias, y = activation(z). */
typedef struct qv_layer_output {
    const void *bias;
    qv_dtype bias_dtype;
    qv_activation activation;
    void *y;       /* [m, n], or [m, n/2] for SwiGLU */
    void *z;       /* optional [m, n]; only with an activation */
    uint8_t *mask; /* optional [m, ceil(n/8)]; only with ReLU, and never with z */
} qv_layer_output;

/* What follows a gradient [m, h] of an activation's output. That gradient is rounded to the dtype
 * first, so a fused op and qv_activate_backward agree. */
typedef struct qv_activation_gradient {
    qv_activation activation;
    const void *z; /* with an activation, exactly one of z and mask is set */
    const uint8_t *mask;
    void *grad_z;    /* [m, h], or [m, 2h] for SwiGLU */
    void *grad_bias; /* optional: grad_z's column sums */
    qv_dtype grad_bias_dtype;
} qv_activation_gradient;

typedef struct qv_activate_args {
    qv_dtype dtype;
    int64_t m, n;
    qv_activation activation;
    const void *z;
    void *y;
} qv_activate_args;

typedef struct qv_activate_backward_args {
    qv_dtype dtype;
    int64_t m, h;
    const void *grad_y;
    qv_activation_gradient output;
} qv_activate_backward_args;

typedef struct qv_sum_columns_args {
    qv_dtype dtype, sums_dtype;
    int64_t rows, columns;
    const void *matrix;
    void *sums;
} qv_sum_columns_args;

typedef struct qv_dense_shape {
    qv_dtype dtype;
    int64_t m, n, k;
    int32_t heuristic;
    bool allow_tf32;
} qv_dense_shape;

typedef struct qv_dense_args {
    qv_dense_shape shape;
    const void *x, *weight;
    qv_layer_output output;
} qv_dense_args;

typedef struct qv_dense_backward_input_args {
    qv_dense_shape shape;
    const void *grad_z, *weight;
    qv_activation_gradient output; /* with h = k */
} qv_dense_backward_input_args;

typedef struct qv_dense_backward_weight_args {
    qv_dense_shape shape;
    const void *grad_z, *x;
    void *grad_weight;
} qv_dense_backward_weight_args;

typedef struct qv_int8_layer {
    qv_dtype dtype; /* of the activations and gradients */
    int64_t m, n, k;
    const int8_t *codes; /* [n, k]; -128 may occur */
    const float *scales;
    bool rotated; /* QV_FORMAT_INT8_ROTATED, whose arithmetic backend/rotation.h gives */
} qv_int8_layer;

/* RMSNorm of a layer's input: x * gain / sqrt(mean(x^2) + eps), in f32. */
typedef struct qv_input_norm {
    const void *gain; /* [k]; NULL: no norm */
    qv_dtype gain_dtype;
    float eps;
} qv_input_norm;

typedef struct qv_int8_linear_args {
    qv_int8_layer layer;
    qv_int8_mode mode; /* whether QV_INT8_AUTO quantizes x depends on dtype, m, n and k alone */
    float threshold;
    const void *x;
    qv_layer_output output;
    /* A rotated layer has no mode or threshold, but may have these two. */
    qv_input_norm norm;
    const void *residual; /* [m, n], added to the rounded z; may be y; no activation */
} qv_int8_linear_args;

typedef struct qv_int8_backward_input_args {
    qv_int8_layer layer;
    qv_int8_backward backward;
    const void *grad_z;
    void *grad_x;
} qv_int8_backward_input_args;

/* The int8 backward only: the float one is dense_backward_weight. */
typedef struct qv_int8_backward_weight_args {
    qv_dtype dtype;
    int64_t m, n, k;
    float threshold;
    const void *grad_z, *x;
    void *grad_weight;
} qv_int8_backward_weight_args;

typedef struct qv_int8_quantize_args {
    qv_dtype dtype;
    int64_t rows, columns;
    float threshold;
    const void *x;
    int8_t *codes; /* [rows, columns] in either direction */
    float *scales;
    uint8_t *outliers; /* optional; by row only */
    bool rotated;      /* x is turned first; by row only, and with no threshold */
} qv_int8_quantize_args;

typedef struct qv_int8_requantize_args {
    qv_int8_quantize_args nearest; /* already run: the op rewrites the rows that differ from it */
    const int8_t *old_codes;
    const float *old_scales;
    uint64_t seed;
} qv_int8_requantize_args;

typedef struct qv_int8_dequantize_rows_args {
    qv_dtype dtype;
    int64_t rows, columns;
    const int8_t *codes;
    const float *scales;
    void *x;
    bool rotated;           /* each row is turned back, in f32 */
    const int32_t *indices; /* optional [rows]: which rows of the codes; NaN for one outside */
    int64_t table_rows;     /* of the codes, with indices */
} qv_int8_dequantize_rows_args;

/* Turns each row, as backend/rotation.h says. */
typedef struct qv_rotate_args {
    qv_dtype dtype;
    int64_t rows, columns;
    const void *x;
    float *turned;
} qv_rotate_args;

typedef struct qv_int8_matmul_args {
    int64_t m, n, k;
    const int8_t *a, *b;
    int32_t *product;
} qv_int8_matmul_args;

typedef struct qv_int8_dequantize_product_args {
    qv_dtype dtype, bias_dtype;
    int64_t m, n;
    const int32_t *product;
    const float *row_scales, *column_scales;
    const void *bias;
    void *y;
} qv_int8_dequantize_product_args;

/* A tensor [rows, columns], padding included, that holds a matrix or its transpose in a layout. */
typedef struct qv_tiled_shape {
    qv_layout layout;
    bool transpose;
    int64_t rows, columns;
} qv_tiled_shape;

typedef struct qv_int8_transform_args {
    qv_tiled_shape tiled;
    int64_t rows, columns; /* of the row-major matrix */
    bool to_tiled;
    const int8_t *source;
    int8_t *destination;
} qv_int8_transform_args;

typedef struct qv_extract_columns_args {
    qv_tiled_shape tiled;
    size_t element_bytes;
    int64_t rows, count; /* of `extracted` */
    const void *source;
    const int32_t *indices;
    void *extracted;
} qv_extract_columns_args;

typedef struct qv_embedding_args {
    qv_dtype dtype;
    int64_t count, vocabulary, width;
    const int32_t *indices;
    const void *source; /* the table, or grad_y */
    void *destination;  /* y, or grad_table */
} qv_embedding_args;

typedef struct qv_cross_entropy_args {
    qv_dtype dtype;
    int64_t rows, classes;
    int32_t ignore_index;
    float grad_scale;
    const void *logits;
    const int32_t *targets;
    float *loss;
    void *grad_logits;
} qv_cross_entropy_args;

typedef struct qv_blockwise_format {
    qv_dtype dtype;
    int64_t count, block_size;
    qv_code_book book;
    const float *custom_book;
    const float *offset; /* optional, one value: subtracted before quantizing, added back after */
} qv_blockwise_format;

typedef struct qv_blockwise_quantize_args {
    qv_blockwise_format format;
    const void *x;
    uint8_t *codes;
    float *scales;
} qv_blockwise_quantize_args;

typedef struct qv_blockwise_dequantize_args {
    qv_blockwise_format format;
    const uint8_t *codes;
    const float *scales;
    void *x;
} qv_blockwise_dequantize_args;

/* The mean of the finite values, summed in a fixed order; 0 if there are none. */
typedef struct qv_finite_mean_args {
    int64_t count;
    const float *values;
    float *mean;
} qv_finite_mean_args;

enum { QV_MOMENT_FIRST, QV_MOMENT_SECOND, QV_MOMENT_SLOW, QV_MOMENT_COUNT };

typedef struct qv_step_group {
    qv_optimizer_options options; /* lr_tensor is NULL here */
    const float *lr;              /* optional: replaces options.lr */
} qv_step_group;

/* An entry that has a gradient. An empty one (count 0) still counts its step. */
typedef struct qv_step_tensor {
    size_t group;
    qv_dtype dtype;
    int64_t count;
    bool quantized; /* the moments are u8, not f32 */
    bool offloaded; /* they and their scales are in pinned memory, and the rest on a GPU */
    bool unsigned_second;
    void *param;
    const void *grad;
    int32_t *step;
    void *moments[QV_MOMENT_COUNT];
    float *scales[QV_MOMENT_COUNT];
    float *trust;
    float *norm_history;
    float *gradient_sums, *trust_sums;
    uint64_t seed;
    int64_t offset;
} qv_step_tensor;

/* A call that measures has no overflow, grad_norm or non_finite, and writes only its sums. */
typedef enum qv_step_part {
    QV_STEP_APPLY,
    QV_STEP_MEASURE_GRADIENTS,
    QV_STEP_MEASURE_TRUST
} qv_step_part;

/* `groups` and `tensors` are host arrays that last for the call only. tensor_count may be 0. */
typedef struct qv_optimizer_step_args {
    qv_step_part part;
    const qv_step_group *groups;
    size_t group_count;
    const qv_step_tensor *tensors;
    size_t tensor_count;
    double max_grad_norm;
    const float *loss_scale;
    float *overflow;
    bool detect_overflow;
    float *grad_norm;
    float *non_finite;
    int64_t chunk_size;
} qv_optimizer_step_args;

/* This file's part of QV_BACKEND_OPS in backend.h. */
#define QV_BASIC_OPS(X)                                                                            \
    X(copy, qv_copy_args)                                                                          \
    X(activate, qv_activate_args)                                                                  \
    X(activate_backward, qv_activate_backward_args)                                                \
    X(sum_columns, qv_sum_columns_args)                                                            \
    X(dense, qv_dense_args)                                                                        \
    X(dense_backward_input, qv_dense_backward_input_args)                                          \
    X(dense_backward_weight, qv_dense_backward_weight_args)                                        \
    X(int8_linear, qv_int8_linear_args)                                                            \
    X(int8_backward_input, qv_int8_backward_input_args)                                            \
    X(int8_backward_weight, qv_int8_backward_weight_args)                                          \
    X(int8_quantize_rows, qv_int8_quantize_args)                                                   \
    X(int8_quantize_columns, qv_int8_quantize_args)                                                \
    X(int8_requantize_rows, qv_int8_requantize_args)                                               \
    X(int8_dequantize_rows, qv_int8_dequantize_rows_args)                                          \
    X(rotate, qv_rotate_args)                                                                      \
    X(int8_matmul, qv_int8_matmul_args)                                                            \
    X(int8_dequantize_product, qv_int8_dequantize_product_args)                                    \
    X(int8_transform, qv_int8_transform_args)                                                      \
    X(extract_columns, qv_extract_columns_args)                                                    \
    X(embedding, qv_embedding_args)                                                                \
    X(embedding_backward, qv_embedding_args)                                                       \
    X(cross_entropy, qv_cross_entropy_args)                                                        \
    X(blockwise_quantize, qv_blockwise_quantize_args)                                              \
    X(blockwise_dequantize, qv_blockwise_dequantize_args)                                          \
    X(finite_mean, qv_finite_mean_args)                                                            \
    X(optimizer_step, qv_optimizer_step_args)

#endif
