#include "ops/layer.h"

static qv_status read_activation(const qv_activation_options *given, qv_activation *activation) {
    qv_activation_options options = qv_activation_defaults();
    QV_TRY(qv_read_struct("options", given, &options, sizeof options));
    *activation = options.activation;
    return qv_check_choice("options.activation", (int)options.activation, qv_activation_names);
}

static qv_status run_activate(qv_operation *op, const void *args) {
    return QV_DISPATCH(op, activate, args);
}

qv_status qv_activate(qv_context *context, const qv_tensor *z, const qv_activation_options *options,
                      qv_tensor *y) {
    qv_operation op;
    qv_activate_args args = {0};
    QV_TRY(qv_begin(&op, context));
    QV_TRY(read_activation(options, &args.activation));
    QV_TRY(qv_input(&op, "z", z, QV_ANY_FLOAT, qv_any_rows(QV_ANY), &args.z));
    args.dtype = z->dtype;
    args.m = qv_rows(z);
    args.n = qv_columns(z);
    QV_TRY(qv_check_activation_width("z", args.activation, args.n));
    QV_TRY(qv_output(&op, "y", y, qv_like(z),
                     qv_rows_of(z, qv_activated_width(args.activation, args.n)), &args.y));
    return qv_run(&op, run_activate, &args);
}

qv_status qv_activate_backward(qv_context *context, const qv_tensor *grad_y, const qv_tensor *saved,
                               const qv_activation_options *options, qv_tensor *grad_z,
                               qv_tensor *grad_bias) {
    qv_operation op;
    qv_activation activation;
    qv_activate_backward_args args = {0};
    QV_TRY(qv_begin(&op, context));
    QV_TRY(read_activation(options, &activation));
    QV_TRY(qv_input(&op, "grad_y", grad_y, QV_ANY_FLOAT, qv_any_rows(QV_ANY), &args.grad_y));
    args.dtype = grad_y->dtype;
    args.m = qv_rows(grad_y);
    args.h = qv_columns(grad_y);
    QV_TRY(qv_add_activation_gradient(&op, grad_y, args.h, saved, activation, "grad_z", grad_z,
                                      grad_bias, &args.output));
    return qv_run(&op, qv_run_activate_backward, &args);
}
