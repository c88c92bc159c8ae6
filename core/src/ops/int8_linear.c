#include "ops/layer.h"

qv_status qv_int8_linear(qv_context *context, const qv_tensor *x, const qv_int8_weight *weight,
                         const qv_tensor *bias, const qv_int8_options *options, qv_tensor *y,
                         qv_tensor *saved) {
    qv_operation op;
    qv_int8_options chosen;
    QV_TRY(qv_begin(&op, context));
    QV_TRY(qv_read_int8_options(options, &chosen));
    QV_TRY(qv_require("weight", weight));
    qv_int8_linear_args args = {.mode = chosen.mode, .threshold = chosen.threshold};
    QV_TRY(qv_input(&op, "x", x, QV_ANY_FLOAT, qv_any_rows(weight->codes->shape[1]), &args.x));
    QV_TRY(qv_add_int8_weight(&op, "weight", weight, QV_ANY, QV_ANY, x, &args.layer));
    QV_TRY(
        qv_add_layer_output(&op, x, args.layer.n, bias, chosen.activation, y, saved, &args.output));
    return qv_run(&op, qv_run_int8_linear, &args);
}

qv_status qv_int8_linear_backward_input(qv_context *context, const qv_tensor *grad_z,
                                        const qv_int8_weight *weight,
                                        const qv_int8_options *options, qv_tensor *grad_x) {
    qv_operation op;
    qv_int8_options chosen;
    QV_TRY(qv_begin(&op, context));
    QV_TRY(qv_read_int8_options(options, &chosen));
    QV_TRY(qv_require("weight", weight));
    qv_int8_backward_input_args args = {.backward = chosen.backward};
    QV_TRY(qv_input(&op, "grad_z", grad_z, QV_ANY_FLOAT, qv_any_rows(weight->codes->shape[0]),
                    &args.grad_z));
    QV_TRY(qv_add_int8_weight(&op, "weight", weight, QV_ANY, QV_ANY, grad_z, &args.layer));
    QV_TRY(qv_output(&op, "grad_x", grad_x, qv_like(grad_z), qv_rows_of(grad_z, args.layer.k),
                     &args.grad_x));
    return qv_run(&op, qv_run_int8_backward_input, &args);
}

static qv_status run_int8_weight_gradient(qv_operation *op, const void *weight_gradient) {
    const qv_weight_gradient *args = weight_gradient;
    const qv_dense_shape *shape = &args->weight.shape;
    const qv_int8_backward_weight_args product = {.dtype = shape->dtype,
                                                  .m = shape->m,
                                                  .n = shape->n,
                                                  .k = shape->k,
                                                  .threshold = args->threshold,
                                                  .grad_z = args->weight.grad_z,
                                                  .x = args->weight.x,
                                                  .grad_weight = args->weight.grad_weight};
    if (shape->k > 0) QV_TRY(QV_DISPATCH(op, int8_backward_weight, &product));
    return qv_run_bias_gradient(op, args->bias, product.grad_z);
}

qv_status qv_int8_linear_backward_weight(qv_context *context, const qv_tensor *grad_z,
                                         const qv_tensor *x, const qv_int8_options *options,
                                         qv_tensor *grad_weight, qv_tensor *grad_bias) {
    const qv_dense_options float_product = qv_dense_defaults();
    qv_operation op;
    qv_int8_options chosen;
    QV_TRY(qv_begin(&op, context));
    QV_TRY(qv_read_int8_options(options, &chosen));
    qv_weight_gradient args = {.threshold = chosen.threshold};
    QV_TRY(qv_add_weight_gradient(&op, grad_z, x, &float_product, grad_weight, grad_bias, &args));
    const bool in_int8 = chosen.backward == QV_INT8_BACKWARD_INT8;
    return qv_run(&op, in_int8 ? run_int8_weight_gradient : qv_run_float_weight_gradient, &args);
}
