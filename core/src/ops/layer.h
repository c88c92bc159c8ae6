/* What the float layer, the int8 layer and the MLPs share. */
#ifndef QV_CORE_OPS_LAYER_H
#define QV_CORE_OPS_LAYER_H

#include "operation.h"
#include "options.h"

/* Both tensors are retained; the caller may have borrowed them with any strides. */
struct qv_int8_weight {
    qv_tensor *codes, *scales;
};

/* The width of an activation's output for n columns in, and of its input for h columns out. */
static inline int64_t qv_activated_width(qv_activation activation, int64_t n) {
    return activation == QV_ACTIVATION_SWIGLU ? n / 2 : n;
}

static inline int64_t qv_preactivation_width(qv_activation activation, int64_t h) {
    return activation == QV_ACTIVATION_SWIGLU ? 2 * h : h;
}

/* SwiGLU halves its n columns, which `name` decides. */
qv_status qv_check_activation_width(const char *name, qv_activation activation, int64_t n);

/* Adds the optional bias of a layer with n outputs. */
qv_status qv_add_bias(qv_operation *op, const char *name, const qv_tensor *bias, int64_t n,
                      qv_layer_output *output);

/* Adds the activation, which an MLP must have, and bias1 of its first layer with n outputs. */
qv_status qv_add_hidden_layer(qv_operation *op, qv_activation activation, const qv_tensor *bias1,
                              int64_t n, qv_layer_output *output);

/* Adds `saved`, if given, for a pre-activation with the dtype and rows of `like` and n columns.
 * Its dtype decides which of the two slots it fills. */
qv_status qv_add_saved(qv_operation *op, qv_access access, const qv_tensor *saved,
                       qv_activation activation, const qv_tensor *like, int64_t n, void *z_slot,
                       void *mask_slot);

/* Adds the bias, y and `saved` of a single layer with n outputs. */
qv_status qv_add_layer_output(qv_operation *op, const qv_tensor *x, int64_t n,
                              const qv_tensor *bias, qv_activation activation, qv_tensor *y,
                              qv_tensor *saved, qv_layer_output *output);

/* Adds what takes a gradient with the dtype and rows of `like` and h columns back through an
 * activation: `saved`, the result called `name`, and its optional column sums. */
qv_status qv_add_activation_gradient(qv_operation *op, const qv_tensor *like, int64_t h,
                                     const qv_tensor *saved, qv_activation activation,
                                     const char *name, qv_tensor *grad_z, qv_tensor *grad_bias,
                                     qv_activation_gradient *output);

/* Adds an int8 weight [n, k], either of which may be QV_ANY, for rows like those of `like`. */
qv_status qv_add_int8_weight(qv_operation *op, const char *name, const qv_int8_weight *weight,
                             int64_t n, int64_t k, const qv_tensor *like, qv_int8_layer *layer);

/* qv_int8_dequantize_rows, with the names that its messages give the codes and the result. */
qv_status qv_dequantize_rows_named(qv_context *context, const char *codes_name,
                                   const qv_tensor *codes, const qv_tensor *scales,
                                   const char *x_name, qv_tensor *x);

static inline qv_dense_shape qv_dense_shape_for(const qv_tensor *like, int64_t n, int64_t k,
                                                const qv_dense_options *options) {
    return (qv_dense_shape){like->dtype, qv_rows(like),      n,
                            k,           options->heuristic, options->allow_tf32};
}

/* Adds an optional bias gradient, the sums of n columns of the dtype and rows of `like`. The body
 * supplies the matrix to qv_run_bias_gradient. */
qv_status qv_add_bias_gradient(qv_operation *op, const char *name, qv_tensor *grad_bias,
                               const qv_tensor *like, int64_t n, qv_sum_columns_args *args);

/* Back-end ops for a body. Each does nothing where it has nothing to write. */
qv_status qv_run_bias_gradient(qv_operation *op, qv_sum_columns_args args, const void *grad_z);
qv_status qv_run_activate_backward(qv_operation *op, const void *activate_backward_args);
qv_status qv_run_dense(qv_operation *op, const void *dense_args);
qv_status qv_run_dense_backward_input(qv_operation *op, const void *dense_backward_input_args);
qv_status qv_run_dense_backward_weight(qv_operation *op, const qv_dense_backward_weight_args *args);
qv_status qv_run_int8_linear(qv_operation *op, const void *int8_linear_args);
qv_status qv_run_int8_backward_input(qv_operation *op, const void *int8_backward_input_args);

/* The arguments of either layer's weight gradient, which differ only in the product. */
typedef struct qv_weight_gradient {
    qv_dense_backward_weight_args weight;
    qv_sum_columns_args bias;
    float threshold; /* of the int8 product */
} qv_weight_gradient;

qv_status qv_add_weight_gradient(qv_operation *op, const qv_tensor *grad_z, const qv_tensor *x,
                                 const qv_dense_options *options, qv_tensor *grad_weight,
                                 qv_tensor *grad_bias, qv_weight_gradient *args);
qv_status qv_run_float_weight_gradient(qv_operation *op, const void *weight_gradient);

#endif
