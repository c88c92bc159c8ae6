#include "ops/layer.h"

qv_status qv_dense(qv_context *context, const qv_tensor *x, const qv_tensor *weight,
                   const qv_tensor *bias, const qv_dense_options *options, qv_tensor *y,
                   qv_tensor *saved) {
    qv_operation op;
    qv_dense_options chosen;
    qv_dense_args args = {0};
    QV_TRY(qv_begin(&op, context));
    QV_TRY(qv_read_dense_options(options, &chosen));
    QV_TRY(qv_input(&op, "x", x, QV_ANY_FLOAT, qv_any_rows(QV_ANY), &args.x));
    QV_TRY(qv_input(&op, "weight", weight, qv_like(x), qv_matrix(QV_ANY, qv_columns(x)),
                    &args.weight));
    args.shape = qv_dense_shape_for(x, weight->shape[0], weight->shape[1], &chosen);
    QV_TRY(
        qv_add_layer_output(&op, x, args.shape.n, bias, chosen.activation, y, saved, &args.output));
    return qv_run(&op, qv_run_dense, &args);
}

qv_status qv_dense_backward_input(qv_context *context, const qv_tensor *grad_z,
                                  const qv_tensor *weight, const qv_tensor *saved,
                                  const qv_dense_options *options, qv_tensor *grad_x,
                                  qv_tensor *grad_bias) {
    qv_operation op;
    qv_dense_options chosen;
    qv_dense_backward_input_args args = {0};
    QV_TRY(qv_begin(&op, context));
    QV_TRY(qv_read_dense_options(options, &chosen));
    QV_TRY(qv_input(&op, "grad_z", grad_z, QV_ANY_FLOAT, qv_any_rows(QV_ANY), &args.grad_z));
    QV_TRY(qv_input(&op, "weight", weight, qv_like(grad_z), qv_matrix(qv_columns(grad_z), QV_ANY),
                    &args.weight));
    args.shape = qv_dense_shape_for(grad_z, weight->shape[0], weight->shape[1], &chosen);
    QV_TRY(qv_add_activation_gradient(&op, grad_z, args.shape.k, saved, chosen.activation, "grad_x",
                                      grad_x, grad_bias, &args.output));
    return qv_run(&op, qv_run_dense_backward_input, &args);
}

qv_status qv_dense_backward_weight(qv_context *context, const qv_tensor *grad_z, const qv_tensor *x,
                                   const qv_dense_options *options, qv_tensor *grad_weight,
                                   qv_tensor *grad_bias) {
    qv_operation op;
    qv_dense_options chosen;
    qv_weight_gradient args = {0};
    QV_TRY(qv_begin(&op, context));
    QV_TRY(qv_read_dense_options(options, &chosen));
    QV_TRY(qv_add_weight_gradient(&op, grad_z, x, &chosen, grad_weight, grad_bias, &args));
    return qv_run(&op, qv_run_float_weight_gradient, &args);
}
