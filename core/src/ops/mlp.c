/* The float MLP, composed of dense layers. */
#include "ops/layer.h"

/* Adds x, the weights and bias1, and gives the shapes of both layers. */
static qv_status add_layers(qv_operation *op, const qv_tensor *x, const qv_tensor *weight1,
                            const qv_tensor *bias1, const qv_tensor *weight2,
                            const qv_dense_options *given, qv_dense_args *first,
                            qv_dense_args *second) {
    qv_dense_options options;
    QV_TRY(qv_read_dense_options(given, &options));
    QV_TRY(qv_input(op, "x", x, QV_ANY_FLOAT, qv_any_rows(QV_ANY), &first->x));
    QV_TRY(qv_input(op, "weight1", weight1, qv_like(x), qv_matrix(QV_ANY, qv_columns(x)),
                    &first->weight));
    const int64_t n = weight1->shape[0];
    const int64_t h = qv_activated_width(options.activation, n);
    QV_TRY(qv_add_hidden_layer(op, options.activation, bias1, n, &first->output));
    QV_TRY(qv_input(op, "weight2", weight2, qv_like(x), qv_matrix(QV_ANY, h), &second->weight));
    first->shape = qv_dense_shape_for(x, n, qv_columns(x), &options);
    second->shape = qv_dense_shape_for(x, weight2->shape[0], h, &options);
    return QV_OK;
}

typedef struct forward_args {
    qv_dense_args first, second;
} forward_args;

static qv_status run_forward(qv_operation *op, const void *forward) {
    forward_args args = *(const forward_args *)forward;
    const qv_dense_shape *shape = &args.second.shape;
    if (!args.first.output.y)
        args.first.output.y = qv_temporary(op, shape->dtype, shape->m, shape->k);
    args.second.x = args.first.output.y;
    QV_TRY(qv_run_dense(op, &args.first));
    return qv_run_dense(op, &args.second);
}

qv_status qv_mlp(qv_context *context, const qv_tensor *x, const qv_tensor *weight1,
                 const qv_tensor *bias1, const qv_tensor *weight2, const qv_tensor *bias2,
                 const qv_dense_options *options, qv_tensor *y, qv_tensor *saved,
                 qv_tensor *hidden) {
    qv_operation op;
    forward_args args = {0};
    qv_layer_output *inner = &args.first.output;
    const qv_dense_shape *outer = &args.second.shape;
    QV_TRY(qv_begin(&op, context));
    QV_TRY(add_layers(&op, x, weight1, bias1, weight2, options, &args.first, &args.second));
    QV_TRY(qv_add_bias(&op, "bias2", bias2, outer->n, &args.second.output));
    QV_TRY(qv_output(&op, "y", y, qv_like(x), qv_rows_of(x, outer->n), &args.second.output.y));
    QV_TRY(qv_add_saved(&op, QV_WRITE, saved, inner->activation, x, args.first.shape.n, &inner->z,
                        &inner->mask));
    QV_TRY(qv_output(&op, "hidden", hidden, qv_like(x) | QV_OPTIONAL, qv_rows_of(x, outer->k),
                     &inner->y));
    return qv_run(&op, run_forward, &args);
}

typedef struct backward_args {
    qv_dense_args first, second; /* as in the forward pass, with no outputs */
    const void *grad_y, *hidden;
    qv_activation_gradient activation; /* with no grad_z */
    void *grad_x, *grad_weight1, *grad_weight2;
    qv_sum_columns_args grad_bias2;
} backward_args;

/* Recomputes whichever of the pre-activation (into `z`, if not NULL) and `hidden` is missing. */
static qv_status recompute(qv_operation *op, backward_args *args, void *z) {
    const qv_dense_shape *shape = &args->first.shape;
    const bool needs_hidden = args->grad_weight2 && !args->hidden;
    if (shape->m == 0 || shape->n == 0) {
        args->hidden = args->grad_y; /* never read */
        return QV_OK;
    }
    if (!z && !needs_hidden) return QV_OK;
    void *hidden = qv_temporary(op, shape->dtype, shape->m, args->second.shape.k);
    args->hidden = hidden;
    if (!z && args->activation.z) {
        const qv_activate_args activate = {shape->dtype,       shape->m,
                                           shape->n,           args->activation.activation,
                                           args->activation.z, hidden};
        return QV_DISPATCH(op, activate, &activate);
    }
    args->first.output.y = hidden;
    args->first.output.z = z;
    return qv_run_dense(op, &args->first);
}

static qv_status run_first_layer_backward(qv_operation *op, const backward_args *args) {
    const qv_dense_shape *shape = &args->first.shape;
    void *grad_z = qv_temporary(op, shape->dtype, shape->m, shape->n);
    qv_dense_backward_input_args through_second = {args->second.shape, args->grad_y,
                                                   args->second.weight, args->activation};
    through_second.output.grad_z = grad_z;
    QV_TRY(qv_run_dense_backward_input(op, &through_second));
    const qv_dense_backward_weight_args weight = {*shape, grad_z, args->first.x,
                                                  args->grad_weight1};
    QV_TRY(qv_run_dense_backward_weight(op, &weight));
    const qv_dense_backward_input_args through_first = {
        *shape, grad_z, args->first.weight, {.grad_z = args->grad_x}};
    return args->grad_x ? qv_run_dense_backward_input(op, &through_first) : QV_OK;
}

static qv_status run_backward(qv_operation *op, const void *backward) {
    backward_args args = *(const backward_args *)backward;
    const qv_dense_shape *shape = &args.first.shape;
    const bool reaches_first = args.grad_x || args.grad_weight1 || args.activation.grad_bias;
    void *z = NULL;
    if (reaches_first && !args.activation.z && !args.activation.mask)
        args.activation.z = z = qv_temporary(op, shape->dtype, shape->m, shape->n);

    const size_t without_hidden = op->scratch_held;
    QV_TRY(recompute(op, &args, z));
    const qv_dense_backward_weight_args weight = {args.second.shape, args.grad_y, args.hidden,
                                                  args.grad_weight2};
    QV_TRY(qv_run_dense_backward_weight(op, &weight));
    QV_TRY(qv_run_bias_gradient(op, args.grad_bias2, args.grad_y));
    op->scratch_held = without_hidden;
    return reaches_first ? run_first_layer_backward(op, &args) : QV_OK;
}

qv_status qv_mlp_backward(qv_context *context, const qv_tensor *grad_y, const qv_tensor *x,
                          const qv_tensor *weight1, const qv_tensor *bias1,
                          const qv_tensor *weight2, const qv_tensor *saved, const qv_tensor *hidden,
                          const qv_dense_options *options, qv_tensor *grad_x,
                          qv_tensor *grad_weight1, qv_tensor *grad_bias1, qv_tensor *grad_weight2,
                          qv_tensor *grad_bias2) {
    qv_operation op;
    backward_args args = {.activation.grad_bias_dtype = qv_dtype_of(grad_bias1)};
    qv_activation_gradient *inner = &args.activation;
    const qv_dense_shape *outer = &args.second.shape;
    QV_TRY(qv_begin(&op, context));
    QV_TRY(add_layers(&op, x, weight1, bias1, weight2, options, &args.first, &args.second));
    const int64_t n = args.first.shape.n;
    const qv_accepted optional = qv_like(x) | QV_OPTIONAL;
    inner->activation = args.first.output.activation;
    QV_TRY(qv_input(&op, "grad_y", grad_y, qv_like(x), qv_rows_of(x, outer->n), &args.grad_y));
    QV_TRY(qv_add_saved(&op, QV_READ, saved, inner->activation, x, n, &inner->z, &inner->mask));
    QV_TRY(qv_input(&op, "hidden", hidden, optional, qv_rows_of(x, outer->k), &args.hidden));
    QV_TRY(qv_output(&op, "grad_x", grad_x, optional, qv_shape_of(x), &args.grad_x));
    QV_TRY(qv_output(&op, "grad_weight1", grad_weight1, optional, qv_shape_of(weight1),
                     &args.grad_weight1));
    QV_TRY(qv_output(&op, "grad_bias1", grad_bias1, QV_ANY_FLOAT | QV_OPTIONAL, qv_vector(n),
                     &inner->grad_bias));
    QV_TRY(qv_output(&op, "grad_weight2", grad_weight2, optional, qv_shape_of(weight2),
                     &args.grad_weight2));
    QV_TRY(qv_add_bias_gradient(&op, "grad_bias2", grad_bias2, grad_y, outer->n, &args.grad_bias2));
    return qv_run(&op, run_backward, &args);
}
