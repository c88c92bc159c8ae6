/* Activations, alone or fused into a layer.
 *
 * A pre-activation z is rounded to its dtype before the activation applies, and NaN stays NaN.
 * What a backward pass needs of it is called `saved`: z itself or, for ReLU only, a u8 mask
 * [..., ceil(N/8)] whose bit j%8 of byte j/8 is set where z[j] > 0 (spare bits are 0).
 */
#ifndef QUAVER_ACTIVATION_H
#define QUAVER_ACTIVATION_H

#include "quaver/tensor.h"

typedef enum qv_activation {
    QV_ACTIVATION_NONE = 0,
    QV_ACTIVATION_RELU,
    QV_ACTIVATION_GELU,        /* z/2 (1 + erf(z/sqrt 2)) */
    QV_ACTIVATION_GELU_APPROX, /* z/2 (1 + tanh(sqrt(2/pi) (z + 0.044715 z^3))) */
    QV_ACTIVATION_SQRELU,      /* max(z, 0)^2 */
    QV_ACTIVATION_SILU,        /* z / (1 + exp(-z)) */
    QV_ACTIVATION_SWIGLU       /* silu(z[..., :H]) z[..., H:]: N = 2H columns in, H out */
} qv_activation;

typedef struct qv_activation_options {
    size_t size;
    qv_activation activation;
} qv_activation_options;

static inline qv_activation_options qv_activation_defaults(void) {
    qv_activation_options options = {sizeof options, QV_ACTIVATION_NONE};
    return options;
}

/* y = activation(z). z is float [..., N]; y has its dtype. */
QV_API qv_status qv_activate(qv_context *context, const qv_tensor *z,
                             const qv_activation_options *options, qv_tensor *y);

/* grad_z = grad_y * activation'(saved), in grad_y's dtype. `saved` is NULL exactly when there is no
 * activation. grad_bias (optional, any float [N]) gets the column sums of the rounded grad_z. */
QV_API qv_status qv_activate_backward(qv_context *context, const qv_tensor *grad_y,
                                      const qv_tensor *saved, const qv_activation_options *options,
                                      qv_tensor *grad_z, qv_tensor *grad_bias);

#endif
