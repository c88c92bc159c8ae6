/* A frozen linear layer with a low-rank adapter (LoRA), over a weight of any format:
 *
 *   y = x W^T + bias + scale dropout(x) A^T B^T
 *
 * A is float [R, K] and B [N, R], of one dtype, which needn't be x's. Their products are in f32.
 */
#ifndef QUAVER_LORA_H
#define QUAVER_LORA_H

#include "quaver/int8_linear.h"

typedef struct qv_lora_options {
    size_t size;
    float scale;   /* PEFT's lora_alpha / r */
    float dropout; /* the share of x's values that the adapter sees as 0; the rest are scaled up */
    uint64_t seed; /* a value is dropped by a hash of this and its index */
    const qv_int8_options *layer; /* optional, for a quantized weight; without an activation */
} qv_lora_options;

static inline qv_lora_options qv_lora_defaults(void) {
    qv_lora_options options = {sizeof options, 1.0f, 0.0f, 0, NULL};
    return options;
}

/* y = the layer above. W is exactly one of `weight` and `matrix`, which is any float [N, K]. x is
 * float [..., K], y [..., N] of its dtype, and bias (optional) any float [N]. */
QV_API qv_status qv_lora_linear(qv_context *context, const qv_tensor *x, const qv_weight *weight,
                                const qv_tensor *matrix, const qv_tensor *bias, const qv_tensor *a,
                                const qv_tensor *b, const qv_lora_options *options, qv_tensor *y);

/* Writes the gradients of qv_lora_linear, given the same arguments and options. grad_x (optional),
 * grad_a and grad_b have the dtypes and shapes of x, a and b. */
QV_API qv_status qv_lora_linear_backward(qv_context *context, const qv_tensor *grad_y,
                                         const qv_tensor *x, const qv_weight *weight,
                                         const qv_tensor *matrix, const qv_tensor *a,
                                         const qv_tensor *b, const qv_lora_options *options,
                                         qv_tensor *grad_x, qv_tensor *grad_a, qv_tensor *grad_b);

#endif
