/* A block's linear layers, as parts of a body: joined or apart, with or without adapters. */
#ifndef QV_CORE_BLOCKS_PROJECTION_H
#define QV_CORE_BLOCKS_PROJECTION_H

#include "weights/format.h"

/* What all of a model's blocks share. */
typedef struct qv_block_rules {
    qv_dtype dtype, cache_dtype;
    qv_dtype vector_dtype; /* of biases and of the norms' weights */
    int64_t width, hidden, heads, kv_heads, head_size;
    float epsilon;
    qv_activation activation;
    qv_int8_options int8;     /* of a layer without parts */
    const float *frequencies; /* RoPE's, [head_size / 2] */
    float rope_factor;
    int64_t top_k; /* of a block with experts */
    bool normalizes_routing;
} qv_block_rules;

/* One of the layers that read the same input, and so some columns of their joined output. */
typedef struct qv_linear_part {
    qv_bound_weight weight; /* only its sizes are read if the layer has a joined weight */
    const void *bias;
    qv_int8_options int8;
    qv_lora lora;
    void *grad_a, *grad_b;
    float loss_scale; /* unless 0: those two are divided by it */
} qv_linear_part;

/* A bias is optional. If the weight has only its sizes and no format, each part runs on its own. */
typedef struct qv_block_linear {
    qv_bound_weight weight;
    const void *bias;
    const qv_linear_part *parts; /* optional */
    int part_count;
} qv_block_linear;

typedef struct qv_block_norm {
    const void *weight, *bias;
} qv_block_norm;

/* y = activation(linear(rms_norm(x))) + residual. The norm and the residual are optional. */
typedef struct qv_projection {
    const qv_block_linear *linear;
    const qv_block_norm *norm;
    qv_activation activation; /* never with a residual */
    const void *x, *residual;
    void *y;
    void *z;     /* optional: gets what the activation was applied to */
    float *lows; /* optional [rows, qv_lows_width]: gets what the adapters' gradients need of x */
} qv_projection;

qv_status qv_run_projection(qv_operation *op, const qv_block_rules *rules, int64_t rows,
                            qv_projection projection);

/* Writes only the projection's `lows`. */
qv_status qv_run_lows(qv_operation *op, const qv_block_rules *rules, int64_t rows,
                      qv_projection projection);

/* The gradients of linear(rms_norm(x)): its adapters', and that of x. */
typedef struct qv_projection_gradient {
    const qv_block_linear *linear;
    const qv_block_norm *norm; /* optional */
    const void *x;             /* needed only with a norm or an adapter */
    const void *grad_z;
    const void *grad_residual; /* optional, with a norm: added to grad_x, and may be grad_x */
    void *grad_x;              /* optional */
    bool accumulate;           /* adds to the adapters' gradients */
    const float *lows;         /* the forward pass's; optional without a norm */
    /* Optional, with lows, and in place of x and a norm: x is SwiGLU of these. grad_x is then
     * their gradient. */
    const void *gates;
} qv_projection_gradient;

qv_status qv_run_projection_backward(qv_operation *op, const qv_block_rules *rules, int64_t rows,
                                     qv_projection_gradient gradient);

/* What no rows give: zeros for the gradients of its adapter, if it has one. */
qv_status qv_run_zero_gradients(qv_operation *op, const qv_linear_part *part);

bool qv_has_adapter(const qv_block_linear *linear);

/* The values that its adapters keep of each row. */
int64_t qv_lows_width(const qv_block_linear *linear);

/* y = rms_norm(x), for rows of the model's width. */
qv_status qv_run_rms_norm(qv_operation *op, const qv_block_rules *rules, int64_t rows,
                          const qv_block_norm *norm, const void *x, void *y);

/* grad_x = its gradient + grad_residual, which is optional. grad_x may be either of the others. */
qv_status qv_run_rms_norm_backward(qv_operation *op, const qv_block_rules *rules, int64_t rows,
                                   const qv_block_norm *norm, const void *x, const void *grad_y,
                                   const void *grad_residual, void *grad_x);

#endif
