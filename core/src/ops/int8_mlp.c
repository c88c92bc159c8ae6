/* The MLP over frozen int8 weights, composed of int8 layers. */
#include "ops/layer.h"

typedef struct forward_args {
    qv_int8_linear_args first, second;
} forward_args;

/* Adds the weights and bias1, for rows like those of `like`. */
static qv_status add_layers(qv_operation *op, const qv_tensor *like, const qv_int8_weight *weight1,
                            const qv_tensor *bias1, const qv_int8_weight *weight2,
                            const qv_int8_options *options, forward_args *args) {
    args->first.mode = args->second.mode = options->mode;
    args->first.threshold = args->second.threshold = options->threshold;
    QV_TRY(qv_add_int8_weight(op, "weight1", weight1, QV_ANY, QV_ANY, like, &args->first.layer));
    const int64_t n = args->first.layer.n;
    QV_TRY(qv_add_hidden_layer(op, options->activation, bias1, n, &args->first.output));
    return qv_add_int8_weight(op, "weight2", weight2, QV_ANY,
                              qv_activated_width(options->activation, n), like,
                              &args->second.layer);
}

static void *temporary_hidden(qv_operation *op, const forward_args *args) {
    const qv_int8_layer *second = &args->second.layer;
    return qv_temporary(op, second->dtype, second->m, second->k);
}

static qv_status run_forward(qv_operation *op, const void *forward) {
    forward_args args = *(const forward_args *)forward;
    args.second.x = args.first.output.y = temporary_hidden(op, &args);
    QV_TRY(qv_run_int8_linear(op, &args.first));
    return qv_run_int8_linear(op, &args.second);
}

qv_status qv_int8_mlp(qv_context *context, const qv_tensor *x, const qv_int8_weight *weight1,
                      const qv_tensor *bias1, const qv_int8_weight *weight2, const qv_tensor *bias2,
                      const qv_int8_options *options, qv_tensor *y, qv_tensor *saved) {
    qv_operation op;
    qv_int8_options chosen;
    forward_args args = {0};
    QV_TRY(qv_begin(&op, context));
    QV_TRY(qv_read_int8_options(options, &chosen));
    QV_TRY(qv_require("weight1", weight1));
    QV_TRY(
        qv_input(&op, "x", x, QV_ANY_FLOAT, qv_any_rows(weight1->codes->shape[1]), &args.first.x));
    QV_TRY(add_layers(&op, x, weight1, bias1, weight2, &chosen, &args));
    const int64_t outputs = args.second.layer.n;
    QV_TRY(qv_add_bias(&op, "bias2", bias2, outputs, &args.second.output));
    QV_TRY(qv_output(&op, "y", y, qv_like(x), qv_rows_of(x, outputs), &args.second.output.y));
    QV_TRY(qv_add_saved(&op, QV_WRITE, saved, chosen.activation, x, args.first.layer.n,
                        &args.first.output.z, &args.first.output.mask));
    return qv_run(&op, run_forward, &args);
}

typedef struct backward_args {
    forward_args forward; /* with no outputs */
    qv_int8_backward backward;
    const void *grad_y;
    qv_activation_gradient activation; /* with no grad_z */
    void *grad_x;
    qv_sum_columns_args grad_bias2;
} backward_args;

static qv_status run_backward(qv_operation *op, const void *backward) {
    const backward_args *args = backward;
    const qv_int8_layer *first = &args->forward.first.layer;
    const qv_int8_layer *second = &args->forward.second.layer;
    void *grad_hidden = temporary_hidden(op, &args->forward);
    qv_activate_backward_args activation = {first->dtype, first->m, second->k, grad_hidden,
                                            args->activation};
    if (!activation.output.z && !activation.output.mask) {
        qv_int8_linear_args again = args->forward.first;
        again.output.y = grad_hidden; /* not needed, and overwritten next */
        activation.output.z = again.output.z = qv_temporary(op, first->dtype, first->m, first->n);
        QV_TRY(qv_run_int8_linear(op, &again));
    }
    const qv_int8_backward_input_args through_second = {*second, args->backward, args->grad_y,
                                                        grad_hidden};
    QV_TRY(qv_run_int8_backward_input(op, &through_second));
    activation.output.grad_z = qv_temporary(op, first->dtype, first->m, first->n);
    QV_TRY(qv_run_activate_backward(op, &activation));
    const qv_int8_backward_input_args through_first = {*first, args->backward,
                                                       activation.output.grad_z, args->grad_x};
    QV_TRY(qv_run_int8_backward_input(op, &through_first));
    return qv_run_bias_gradient(op, args->grad_bias2, args->grad_y);
}

qv_status qv_int8_mlp_backward(qv_context *context, const qv_tensor *grad_y, const qv_tensor *x,
                               const qv_int8_weight *weight1, const qv_tensor *bias1,
                               const qv_int8_weight *weight2, const qv_tensor *saved,
                               const qv_int8_options *options, qv_tensor *grad_x,
                               qv_tensor *grad_bias1, qv_tensor *grad_bias2) {
    qv_operation op;
    qv_int8_options chosen;
    QV_TRY(qv_begin(&op, context));
    QV_TRY(qv_read_int8_options(options, &chosen));
    QV_TRY(qv_require("weight2", weight2));
    if (!saved && !x)
        return QV_FAIL(QV_ERROR_ARGUMENT, "saved and x are both NULL; one of them is required");
    backward_args args = {.backward = chosen.backward,
                          .activation = {.activation = chosen.activation,
                                         .grad_bias_dtype = qv_dtype_of(grad_bias1)}};
    const qv_int8_layer *first = &args.forward.first.layer;
    const int64_t outputs = weight2->codes->shape[0];
    QV_TRY(qv_input(&op, "grad_y", grad_y, QV_ANY_FLOAT, qv_any_rows(outputs), &args.grad_y));
    QV_TRY(add_layers(&op, grad_y, weight1, bias1, weight2, &chosen, &args.forward));
    const qv_pattern inputs = qv_rows_of(grad_y, first->k);
    QV_TRY(qv_input(&op, "x", x, qv_like(grad_y) | QV_OPTIONAL, inputs, &args.forward.first.x));
    QV_TRY(qv_add_saved(&op, QV_READ, saved, chosen.activation, grad_y, first->n,
                        &args.activation.z, &args.activation.mask));
    QV_TRY(qv_output(&op, "grad_x", grad_x, qv_like(grad_y), inputs, &args.grad_x));
    QV_TRY(qv_output(&op, "grad_bias1", grad_bias1, QV_ANY_FLOAT | QV_OPTIONAL, qv_vector(first->n),
                     &args.activation.grad_bias));
    QV_TRY(qv_add_bias_gradient(&op, "grad_bias2", grad_bias2, grad_y, outputs, &args.grad_bias2));
    return qv_run(&op, run_backward, &args);
}
