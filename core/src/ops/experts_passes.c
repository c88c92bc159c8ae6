#include "ops/experts_passes.h"

/* Every matrix here has a row for each choice, in their sorted order. */
typedef struct sorted_pass {
    qv_operation *op;
    const qv_experts_pass *pass;
    qv_choices choices;
    int64_t rows;
} sorted_pass;

static qv_status sort_choices(qv_operation *op, const qv_experts_pass *pass, sorted_pass *at) {
    *at = (sorted_pass){op, pass, pass->choices, pass->choices.tokens * pass->choices.top_k};
    at->choices.starts = qv_temporary(op, QV_I32, 1, pass->choices.experts + 1);
    at->choices.rows = qv_temporary(op, QV_I32, 1, at->rows);
    at->choices.row_tokens = qv_temporary(op, QV_I32, 1, at->rows);
    return QV_DISPATCH(op, sort_choices, &at->choices);
}

static void *new_rows(const sorted_pass *at, int64_t width) {
    return qv_temporary(at->op, at->pass->dtype, at->rows, width);
}

/* A new matrix with each choice's row of `tokens`. */
static qv_status gather(const sorted_pass *at, const void *tokens, void **rows) {
    const int64_t width = at->pass->gate_up.weight.k;
    *rows = new_rows(at, width);
    const qv_embedding_args args = {
        at->pass->dtype, at->rows, at->choices.tokens, width, at->choices.row_tokens,
        tokens,          *rows};
    return at->rows > 0 ? QV_DISPATCH(at->op, embedding, &args) : QV_OK;
}

static qv_stack stack_of(const qv_bound_weight *weight, int64_t experts) {
    qv_stack stack = {.kind = QV_STACK_FLOAT,
                      .n = weight->n / experts,
                      .k = weight->k,
                      .dtype = weight->dtype,
                      .values = weight->parts[0],
                      .scales = weight->parts[1]};
    if (weight->format == &qv_int8_format) stack.kind = QV_STACK_INT8;
    if (weight->format == &qv_int8_rotated_format) stack.kind = QV_STACK_INT8_ROTATED;
    if (weight->block_size > 0) {
        stack.kind = QV_STACK_FOURBIT;
        stack.fourbit = qv_fourbit_weight_of(weight);
    }
    return stack;
}

qv_status qv_run_rows_apart(qv_operation *op, const qv_bound_weight *weight, qv_dtype dtype,
                            int64_t rows, const void *x, void *y) {
    const qv_grouped_product_args args = {.choices = {.tokens = rows, .top_k = 1, .experts = 1},
                                          .stack = stack_of(weight, 1),
                                          .options = qv_int8_defaults(),
                                          .x_dtype = dtype,
                                          .y_dtype = dtype,
                                          .x = x,
                                          .y = y,
                                          .scale = 1.0f};
    return QV_DISPATCH(op, grouped_product, &args);
}

/* The product by a layer's weight alone. */
static qv_grouped_product_args product_by(const sorted_pass *at, const qv_experts_layer *layer,
                                          bool backward, const void *x, void *y) {
    return (qv_grouped_product_args){.choices = at->choices,
                                     .stack = stack_of(&layer->weight, at->choices.experts),
                                     .options = at->pass->options,
                                     .backward = backward,
                                     .x_dtype = at->pass->dtype,
                                     .y_dtype = at->pass->dtype,
                                     .x = x,
                                     .y = y,
                                     .scale = 1.0f};
}

/* The same product by the adapter's A or B in the weight's place. */
static qv_grouped_product_args by_factor(qv_grouped_product_args args,
                                         const qv_experts_layer *layer, bool is_b) {
    args.stack = (qv_stack){.kind = QV_STACK_FLOAT,
                            .n = is_b ? args.stack.n : layer->rank,
                            .k = is_b ? layer->rank : args.stack.k,
                            .dtype = layer->adapter_dtype,
                            .values = is_b ? layer->b : layer->a};
    return args;
}

/* `narrow` (f32 [rows, rank]) = lora_scale x A^T, or going backward, lora_scale x B. */
static qv_status enter_adapter(const sorted_pass *at, const qv_experts_layer *layer, bool backward,
                               const void *x, void **narrow) {
    *narrow = qv_temporary(at->op, QV_F32, at->rows, layer->rank);
    qv_grouped_product_args args =
        by_factor(product_by(at, layer, backward, x, *narrow), layer, backward);
    args.y_dtype = QV_F32;
    args.scale = at->pass->lora_scale;
    return QV_DISPATCH(at->op, grouped_product, &args);
}

/* Through a layer and its adapter, in either direction. Going backward, `narrow` is
 * enter_adapter's result for x. */
static qv_status apply_layer(const sorted_pass *at, const qv_experts_layer *layer, bool backward,
                             const void *x, void *narrow, void *y) {
    qv_grouped_product_args args = product_by(at, layer, backward, x, y);
    QV_TRY(QV_DISPATCH(at->op, grouped_product, &args));
    if (layer->rank == 0) return QV_OK;
    if (!backward) QV_TRY(enter_adapter(at, layer, false, x, &narrow));
    args = by_factor(args, layer, !backward);
    args.x = narrow;
    args.x_dtype = QV_F32;
    args.adds_to_y = true;
    return QV_DISPATCH(at->op, grouped_product, &args);
}

static qv_status activate(const sorted_pass *at, const void *z, void *hidden) {
    const qv_activate_args args = {at->pass->dtype,      at->rows, 2 * at->pass->down.weight.k,
                                   QV_ACTIVATION_SWIGLU, z,        hidden};
    return at->rows > 0 ? QV_DISPATCH(at->op, activate, &args) : QV_OK;
}

/* hidden = swiglu(z), where z = gate_up(x) is kept if it isn't NULL. Only an adapter needs `x`, the
 * gathered rows. */
static qv_status apply_gate_up(const sorted_pass *at, const void *x, void *z, void *hidden) {
    const qv_experts_layer *layer = &at->pass->gate_up;
    if (layer->rank == 0) {
        qv_grouped_product_args args = product_by(at, layer, false, at->pass->x, hidden);
        args.x_by_token = true;
        args.options.activation = QV_ACTIVATION_SWIGLU;
        args.z = z;
        return QV_DISPATCH(at->op, grouped_product, &args);
    }
    if (!z) z = new_rows(at, 2 * at->pass->down.weight.k);
    QV_TRY(apply_layer(at, layer, false, x, NULL, z));
    return activate(at, z, hidden);
}

qv_status qv_run_experts(qv_operation *op, const void *experts_pass) {
    const qv_experts_pass *pass = experts_pass;
    sorted_pass at;
    void *rows; /* the experts' inputs, and then their outputs */
    QV_TRY(sort_choices(op, pass, &at));
    if (pass->gate_up.rank > 0)
        QV_TRY(gather(&at, pass->x, &rows));
    else
        rows = new_rows(&at, pass->gate_up.weight.k);
    void *hidden = new_rows(&at, pass->down.weight.k);
    QV_TRY(apply_gate_up(&at, rows, pass->saved, hidden));
    QV_TRY(apply_layer(&at, &pass->down, false, hidden, NULL, rows));
    const qv_mix_rows_args mix = {at.choices, pass->dtype,    pass->gate_up.weight.k,
                                  rows,       pass->residual, pass->y};
    return QV_DISPATCH(op, mix_rows, &mix);
}

/* Given the layer's input, its output's gradient, and enter_adapter's result for that. */
static qv_status find_adapter_gradients(const sorted_pass *at, const qv_experts_layer *layer,
                                        const void *x, const void *grad, const void *narrow_grad) {
    const qv_dtype dtype = at->pass->dtype;
    const int64_t n = layer->weight.n / at->choices.experts, rank = layer->rank;
    if (layer->grad_a && rank > 0) {
        const qv_grouped_gradient_args args = {at->choices, rank,  layer->weight.k,
                                               QV_F32,      dtype, layer->adapter_dtype,
                                               narrow_grad, x,     layer->grad_a};
        QV_TRY(QV_DISPATCH(at->op, grouped_gradient, &args));
    }
    if (!layer->grad_b || rank == 0) return QV_OK;
    void *narrow;
    QV_TRY(enter_adapter(at, layer, false, x, &narrow));
    const qv_grouped_gradient_args args = {at->choices,          n,    rank,   dtype,        QV_F32,
                                           layer->adapter_dtype, grad, narrow, layer->grad_b};
    return QV_DISPATCH(at->op, grouped_gradient, &args);
}

/* A choice's weight is applied to its hidden row, not to its output. The result is the same, as
 * `down` is linear, and the weight's gradient then doesn't need that output. */
qv_status qv_run_experts_backward(qv_operation *op, const void *experts_pass) {
    const qv_experts_pass *pass = experts_pass;
    const int64_t inner = pass->down.weight.k;
    sorted_pass at;
    void *x = NULL, *grad; /* the gradient of the experts' outputs, and then of their inputs */
    QV_TRY(sort_choices(op, pass, &at));
    if (pass->gate_up.rank > 0) QV_TRY(gather(&at, pass->x, &x));
    void *z = pass->saved ? pass->saved : new_rows(&at, 2 * inner);
    void *hidden = new_rows(&at, inner), *grad_hidden = new_rows(&at, inner);
    QV_TRY(pass->saved ? activate(&at, z, hidden) : apply_gate_up(&at, x, z, hidden));

    QV_TRY(gather(&at, pass->grad_y, &grad));
    void *narrow = NULL;
    if (pass->down.rank > 0) QV_TRY(enter_adapter(&at, &pass->down, true, grad, &narrow));
    QV_TRY(apply_layer(&at, &pass->down, true, grad, narrow, grad_hidden));
    const qv_weigh_rows_args weigh = {at.choices, pass->dtype, inner,
                                      hidden,     grad_hidden, pass->grad_weights};
    QV_TRY(QV_DISPATCH(op, weigh_rows, &weigh));
    QV_TRY(find_adapter_gradients(&at, &pass->down, hidden, grad, narrow));

    void *grad_z = new_rows(&at, 2 * inner);
    const qv_activate_backward_args activation = {
        pass->dtype, at.rows, inner, grad_hidden, {QV_ACTIVATION_SWIGLU, z, .grad_z = grad_z}};
    if (at.rows > 0) QV_TRY(QV_DISPATCH(op, activate_backward, &activation));
    if (pass->gate_up.rank > 0) QV_TRY(enter_adapter(&at, &pass->gate_up, true, grad_z, &narrow));
    QV_TRY(find_adapter_gradients(&at, &pass->gate_up, x, grad_z, narrow));
    if (!pass->grad_x) return QV_OK;
    QV_TRY(apply_layer(&at, &pass->gate_up, true, grad_z, narrow, grad));
    qv_mix_rows_args sum = {at.choices, pass->dtype, pass->gate_up.weight.k,
                            grad,       NULL,        pass->grad_x};
    sum.choices.weights = NULL;
    return QV_DISPATCH(op, mix_rows, &sum);
}
