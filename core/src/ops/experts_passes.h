/* A mixture of experts as part of a body, for the public ops and for a model's blocks. */
#ifndef QV_CORE_OPS_EXPERTS_PASSES_H
#define QV_CORE_OPS_EXPERTS_PASSES_H

#include "weights/format.h"

/* One of the experts' two linear layers, with its adapter if the rank is above 0. */
typedef struct qv_experts_layer {
    qv_bound_weight weight;
    int64_t rank;
    qv_dtype adapter_dtype;
    const void *a, *b;
    void *grad_a, *grad_b; /* optional */
} qv_experts_layer;

typedef struct qv_experts_pass {
    qv_choices choices; /* without the arrays that sorting fills */
    qv_experts_layer gate_up, down;
    qv_int8_options options; /* without an activation */
    float lora_scale;
    qv_dtype dtype;
    const void *x;
    void *saved; /* optional: the forward pass writes it, and the backward pass reads it */

    const void *residual; /* optional: added to y, which it may be */
    void *y;

    const void *grad_y;
    void *grad_x, *grad_weights; /* optional */
} qv_experts_pass;

qv_status qv_run_experts(qv_operation *op, const void *experts_pass);
qv_status qv_run_experts_backward(qv_operation *op, const void *experts_pass);

/* y = x W^T for a float weight, where a row's bits don't depend on how many rows there are. */
qv_status qv_run_rows_apart(qv_operation *op, const qv_bound_weight *weight, qv_dtype dtype,
                            int64_t rows, const void *x, void *y);

#endif
