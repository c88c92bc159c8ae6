/* The linear layer over a quantized weight of any format (weight.h). */
#ifndef QUAVER_INT8_LINEAR_H
#define QUAVER_INT8_LINEAR_H

#include "quaver/activation.h"
#include "quaver/weight.h"

/* qv_weight_quantize in QV_FORMAT_INT8, which rounds half to even. */
QV_API qv_status qv_int8_weight_quantize(qv_context *context, const qv_tensor *matrix,
                                         qv_int8_weight **weight);

/* qv_weight_borrow in QV_FORMAT_INT8, for codes (i8 [N, K]) and scales (f32 [N]). */
QV_API qv_status qv_int8_weight_borrow(const qv_tensor *codes, const qv_tensor *scales,
                                       qv_int8_weight **weight);

/* qv_weight_export_parts for a weight of two parts: in int8, codes (i8 [N, K]) and scales (f32
 * [N]). */
QV_API qv_status qv_int8_weight_export(qv_context *context, const qv_int8_weight *weight,
                                       qv_tensor *codes, qv_tensor *scales);

/* What happens to x. Only in QV_INT8_LLM_INT8 does what one row holds affect another. */
typedef enum qv_int8_mode {
    QV_INT8_AUTO = 0,   /* outlier entries stay float and the rest is quantized by row; or, where a
                         * fixed rule on shape, dtype and device finds it faster, all stays float */
    QV_INT8_LLM_INT8,   /* the paper's rule: an outlier's whole column stays float, in every row */
    QV_INT8_WEIGHT_ONLY /* x is never quantized */
} qv_int8_mode;

typedef enum qv_int8_backward {
    QV_INT8_BACKWARD_FLOAT = 0, /* the gradient stays float */
    QV_INT8_BACKWARD_INT8       /* it is quantized: faster, and 1% off or more in each layer */
} qv_int8_backward;

/* A format without outliers refuses a threshold or a mode other than the default, except that the
 * 4-bit ones take QV_INT8_WEIGHT_ONLY, which gives the float product of the decoded weight. By
 * default a CPU rounds both operands: to 16 bits for up to 16 rows, and else to int8_rotated. */
typedef struct qv_int8_options {
    size_t size;
    float threshold; /* an entry of x with abs >= this is an outlier; 0: none is */
    qv_int8_mode mode;
    qv_int8_backward backward;
    qv_activation activation; /* of the forward pass */
} qv_int8_options;

static inline qv_int8_options qv_int8_defaults(void) {
    qv_int8_options options = {sizeof options, 6.0f, QV_INT8_AUTO, QV_INT8_BACKWARD_FLOAT,
                               QV_ACTIVATION_NONE};
    return options;
}

/* y = activation(x W^T + bias), for float x [..., K], bias [N] (optional, any float type) and
 * y [..., N] (N/2 for SwiGLU) of x's dtype. `saved` (optional; needs an activation): see
 * activation.h. A row of x holding a NaN or Inf comes out NaN and selects no outlier column. */
QV_API qv_status qv_int8_linear(qv_context *context, const qv_tensor *x,
                                const qv_int8_weight *weight, const qv_tensor *bias,
                                const qv_int8_options *options, qv_tensor *y, qv_tensor *saved);

/* grad_x [..., K] = grad_z W, for the pre-activation's gradient grad_z [..., N], of the same float
 * dtype. The int8 backward quantizes W^T as QV_FORMAT_INT8_ROTATED, and is that layer's forward
 * pass over grad_z. */
QV_API qv_status qv_int8_linear_backward_input(qv_context *context, const qv_tensor *grad_z,
                                               const qv_int8_weight *weight,
                                               const qv_int8_options *options, qv_tensor *grad_x);

/* For a layer with a trainable float master weight: grad_weight [N, K] = grad_z^T x and
 * grad_bias [N] (optional, any float type) = grad_z's column sums. The matrices share a dtype.
 * With the int8 backward, grad_z and x are each quantized by column and multiplied as integers,
 * except that x's outlier columns give their columns of grad_weight by the float product. */
QV_API qv_status qv_int8_linear_backward_weight(qv_context *context, const qv_tensor *grad_z,
                                                const qv_tensor *x, const qv_int8_options *options,
                                                qv_tensor *grad_weight, qv_tensor *grad_bias);

#endif
