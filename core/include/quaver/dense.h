/* The float linear layer with a fused bias and activation, and its gradients.
 * Matrices of one call share a float dtype; a bias or its gradient may have any. Sums are f32. */
#ifndef QUAVER_DENSE_H
#define QUAVER_DENSE_H

#include "quaver/activation.h"

typedef struct qv_dense_options {
    size_t size;
    qv_activation activation;
    int32_t heuristic; /* cuBLASLt's candidate to use, 0 to 7 (its last if fewer); -1: our choice */
    bool allow_tf32;   /* let a GPU round f32 operands to TF32 */
} qv_dense_options;

static inline qv_dense_options qv_dense_defaults(void) {
    qv_dense_options options = {sizeof options, QV_ACTIVATION_NONE, -1, false};
    return options;
}

/* y = activation(x weight^T + bias), for x [..., K], weight [N, K], bias [N] (optional) and
 * y [..., N] (N/2 for SwiGLU). `saved` (optional; needs an activation): see activation.h. */
QV_API qv_status qv_dense(qv_context *context, const qv_tensor *x, const qv_tensor *weight,
                          const qv_tensor *bias, const qv_dense_options *options, qv_tensor *y,
                          qv_tensor *saved);

/* grad_x = (grad_z weight) * activation'(saved), for grad_z [..., N] and weight [N, K].
 * The activation and `saved` are those of the layer before, which produced this layer's input, so
 * grad_x [..., K] (2K for SwiGLU) is that layer's grad_z, and grad_bias (optional: grad_x's column
 * sums) is that layer's too. `saved` is NULL exactly when there is no activation. */
QV_API qv_status qv_dense_backward_input(qv_context *context, const qv_tensor *grad_z,
                                         const qv_tensor *weight, const qv_tensor *saved,
                                         const qv_dense_options *options, qv_tensor *grad_x,
                                         qv_tensor *grad_bias);

/* grad_weight [N, K] = grad_z^T x, and grad_bias [N] (optional) = grad_z's column sums, for
 * grad_z [..., N] and x [..., K]. The options' activation plays no part. */
QV_API qv_status qv_dense_backward_weight(qv_context *context, const qv_tensor *grad_z,
                                          const qv_tensor *x, const qv_dense_options *options,
                                          qv_tensor *grad_weight, qv_tensor *grad_bias);

#endif
