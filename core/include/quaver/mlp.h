/* The two-layer MLP y = activation(x W1^T + bias1) W2^T + bias2, one call for each pass.
 *
 * x is [..., K], W1 [N, K], W2 [P, H] and y [..., P], where H = N (N/2 for SwiGLU). The biases are
 * optional, of any float type. The caller keeps up to two tensors between the passes, and the
 * backward pass recomputes what it isn't given, to the same bits:
 *
 *   checkpoint level   saved (see activation.h)   hidden [..., H]
 *   0                  z or a ReLU mask           yes
 *   1                  z                          NULL
 *   2                  NULL                       NULL
 */
#ifndef QUAVER_MLP_H
#define QUAVER_MLP_H

#include "quaver/dense.h"
#include "quaver/int8_linear.h"

/* The forward pass. The options must name an activation. `saved` and `hidden` are optional. */
QV_API qv_status qv_mlp(qv_context *context, const qv_tensor *x, const qv_tensor *weight1,
                        const qv_tensor *bias1, const qv_tensor *weight2, const qv_tensor *bias2,
                        const qv_dense_options *options, qv_tensor *y, qv_tensor *saved,
                        qv_tensor *hidden);

/* The backward pass, given the forward pass's inputs and options. Each gradient has the shape of
 * what it is named after and is optional; work that none needs is skipped. */
QV_API qv_status qv_mlp_backward(qv_context *context, const qv_tensor *grad_y, const qv_tensor *x,
                                 const qv_tensor *weight1, const qv_tensor *bias1,
                                 const qv_tensor *weight2, const qv_tensor *saved,
                                 const qv_tensor *hidden, const qv_dense_options *options,
                                 qv_tensor *grad_x, qv_tensor *grad_weight1, qv_tensor *grad_bias1,
                                 qv_tensor *grad_weight2, qv_tensor *grad_bias2);

/* The forward pass over frozen int8 weights, whose backward pass never needs `hidden`. */
QV_API qv_status qv_int8_mlp(qv_context *context, const qv_tensor *x, const qv_int8_weight *weight1,
                             const qv_tensor *bias1, const qv_int8_weight *weight2,
                             const qv_tensor *bias2, const qv_int8_options *options, qv_tensor *y,
                             qv_tensor *saved);

/* That backward pass. It needs `saved`, or else x and bias1 to recompute it. The bias gradients are
 * optional. */
QV_API qv_status qv_int8_mlp_backward(qv_context *context, const qv_tensor *grad_y,
                                      const qv_tensor *x, const qv_int8_weight *weight1,
                                      const qv_tensor *bias1, const qv_int8_weight *weight2,
                                      const qv_tensor *saved, const qv_int8_options *options,
                                      qv_tensor *grad_x, qv_tensor *grad_bias1,
                                      qv_tensor *grad_bias2);

#endif
