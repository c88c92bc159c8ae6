#include "blocks/projection.h"

#define EACH_PART(part, linear)                                                                    \
    for (const qv_linear_part *(part) = (linear)->parts;                                           \
         (part) && (part) < (linear)->parts + (linear)->part_count; (part)++)

bool qv_has_adapter(const qv_block_linear *linear) {
    EACH_PART(part, linear) {
        if (part->lora.a) return true;
    }
    return false;
}

int64_t qv_lows_width(const qv_block_linear *linear) {
    int64_t total = 0;
    EACH_PART(part, linear) total += qv_low_width(&part->lora);
    return total;
}

qv_status qv_run_rms_norm(qv_operation *op, const qv_block_rules *rules, int64_t rows,
                          const qv_block_norm *norm, const void *x, void *y) {
    const qv_norm_args args = {.dtype = rules->dtype,
                               .weight_dtype = rules->vector_dtype,
                               .rows = rows,
                               .columns = rules->width,
                               .epsilon = rules->epsilon,
                               .x = x,
                               .weight = norm->weight,
                               .y = y};
    return QV_DISPATCH(op, norm, &args);
}

qv_status qv_run_rms_norm_backward(qv_operation *op, const qv_block_rules *rules, int64_t rows,
                                   const qv_block_norm *norm, const void *x, const void *grad_y,
                                   const void *grad_residual, void *grad_x) {
    const qv_norm_backward_args args = {.dtype = rules->dtype,
                                        .weight_dtype = rules->vector_dtype,
                                        .rows = rows,
                                        .columns = rules->width,
                                        .epsilon = rules->epsilon,
                                        .grad_y = grad_y,
                                        .s = x,
                                        .weight = norm->weight,
                                        .grad_sum = grad_residual,
                                        .grad_s = grad_x};
    return QV_DISPATCH(op, norm_backward, &args);
}

/* The layer with the joined weight, or with one part's. */
static qv_layer layer_of(const qv_block_rules *rules, int64_t rows, const qv_block_linear *linear,
                         const qv_linear_part *part) {
    const qv_linear_part *options = part ? part : linear->parts;
    return (qv_layer){part ? part->weight : linear->weight, rules->dtype, rows,
                      options ? options->int8 : rules->int8, qv_dense_defaults()};
}

/* Copies [rows, columns] between matrices whose rows lie these strides apart. */
static qv_status copy_columns(qv_operation *op, qv_dtype dtype, int64_t rows, int64_t columns,
                              const void *source, int64_t source_stride, void *destination,
                              int64_t destination_stride) {
    const qv_copy_args args = {.source = source,
                               .destination = destination,
                               .source_dtype = dtype,
                               .destination_dtype = dtype,
                               .rank = 2,
                               .shape = {rows, columns},
                               .source_strides = {source_stride, 1},
                               .destination_strides = {destination_stride, 1}};
    return QV_DISPATCH(op, copy, &args);
}

static qv_status multiply_apart(qv_operation *op, const qv_block_rules *rules,
                                const qv_block_linear *linear, qv_forward job) {
    const int64_t rows = job.layer.m;
    const size_t held = op->scratch_held;
    void *columns = job.output.y;
    EACH_PART(part, linear) {
        const int64_t n = part->weight.n;
        job.layer = layer_of(rules, rows, linear, part);
        job.output.bias = part->bias;
        job.output.y = qv_temporary(op, rules->dtype, rows, n);
        QV_TRY(qv_run_forward(op, &job));
        QV_TRY(copy_columns(op, rules->dtype, rows, n, job.output.y, n, columns, linear->weight.n));
        columns = qv_advanced(columns, rules->dtype, n);
        qv_release_temporaries(op, held);
    }
    return QV_OK;
}

static qv_input_norm input_norm(const qv_block_rules *rules, const qv_block_norm *norm) {
    return (qv_input_norm){norm ? norm->weight : NULL, rules->vector_dtype, rules->epsilon};
}

static qv_lora_args adapters_of(const qv_block_rules *rules, int64_t rows,
                                const qv_block_linear *linear, const float *lows, const void *z) {
    qv_lora_args args = {rules->dtype, rows, linear->weight.n, linear->weight.k, .z = (void *)z};
    int64_t column = 0;
    EACH_PART(part, linear) {
        args.parts[args.part_count++] = (qv_lora_part){column,
                                                       part->weight.n,
                                                       part->lora,
                                                       (float *)lows,
                                                       part->grad_a,
                                                       part->grad_b,
                                                       part->loss_scale > 0 ? part->loss_scale : 1};
        column += part->weight.n;
        if (lows) lows = qv_advanced(lows, QV_F32, rows * qv_low_width(&part->lora));
    }
    return args;
}

static qv_status add_adapters(qv_operation *op, const qv_block_rules *rules, int64_t rows,
                              qv_projection projection, void *z, void *gated) {
    qv_lora_args args = adapters_of(rules, rows, projection.linear, projection.lows, z);
    args.x = projection.x;
    args.gated = gated;
    args.norm = input_norm(rules, projection.norm);
    return QV_DISPATCH(op, lora, &args);
}

qv_status qv_run_lows(qv_operation *op, const qv_block_rules *rules, int64_t rows,
                      qv_projection projection) {
    if (!qv_has_adapter(projection.linear)) return QV_OK;
    return add_adapters(op, rules, rows, projection, NULL, NULL);
}

qv_status qv_run_projection(qv_operation *op, const qv_block_rules *rules, int64_t rows,
                            qv_projection projection) {
    const qv_block_linear *linear = projection.linear;
    const bool is_joined = linear->weight.format, is_adapted = qv_has_adapter(linear);
    qv_forward job = {.layer = layer_of(rules, rows, linear, NULL),
                      .x = projection.x,
                      .output = {.bias = linear->bias,
                                 .bias_dtype = rules->vector_dtype,
                                 .activation = projection.activation,
                                 .y = projection.y,
                                 .z = projection.z},
                      .norm = input_norm(rules, projection.norm),
                      .residual = projection.residual};
    if (rows == 0 || (is_joined && !is_adapted)) return qv_run_forward(op, &job);

    const size_t held = op->scratch_held;
    const bool activates = projection.activation != QV_ACTIVATION_NONE;
    void *z = activates ? projection.z : projection.y;
    if (!z) z = qv_temporary(op, rules->dtype, rows, linear->weight.n);
    job.output = (qv_layer_output){.bias = linear->bias, .bias_dtype = rules->vector_dtype, .y = z};
    QV_TRY(is_joined ? qv_run_forward(op, &job) : multiply_apart(op, rules, linear, job));
    const bool adapters_gate =
        is_adapted && projection.activation == QV_ACTIVATION_SWIGLU && linear->part_count == 2;
    if (is_adapted)
        QV_TRY(add_adapters(op, rules, rows, projection, z, adapters_gate ? projection.y : NULL));
    const qv_activate_args activation = {rules->dtype,          rows, linear->weight.n,
                                         projection.activation, z,    projection.y};
    if (activates && !adapters_gate) QV_TRY(QV_DISPATCH(op, activate, &activation));
    qv_release_temporaries(op, held);
    return QV_OK;
}

static qv_status multiply_back_apart(qv_operation *op, const qv_block_rules *rules,
                                     const qv_block_linear *linear, qv_backward job) {
    const int64_t rows = job.layer.m, count = rows * linear->weight.k;
    const size_t held = op->scratch_held;
    const void *columns = job.grad_z;
    void *total = job.output.grad_z;
    EACH_PART(part, linear) {
        const int64_t n = part->weight.n;
        const bool is_first = part == linear->parts;
        void *own_columns = qv_temporary(op, rules->dtype, rows, n);
        QV_TRY(copy_columns(op, rules->dtype, rows, n, columns, linear->weight.n, own_columns, n));
        job.layer = layer_of(rules, rows, linear, part);
        job.grad_z = own_columns;
        job.output.grad_z = is_first ? total : qv_temporary(op, rules->dtype, 1, count);
        QV_TRY(qv_run_backward(op, &job));
        const qv_add_args add = {rules->dtype, count, count, total, job.output.grad_z, total};
        if (!is_first) QV_TRY(QV_DISPATCH(op, add, &add));
        columns = qv_advanced(columns, rules->dtype, n);
        qv_release_temporaries(op, held);
    }
    return QV_OK;
}

/* Adds to `grad_input`, which is optional, and takes it on through any gates. */
static qv_status take_adapters_back(qv_operation *op, const qv_block_rules *rules, int64_t rows,
                                    qv_projection_gradient gradient, void *grad_input) {
    qv_lora_backward_args args = {
        adapters_of(rules, rows, gradient.linear, gradient.lows, gradient.grad_z), grad_input,
        gradient.accumulate, gradient.gates, gradient.gates ? gradient.grad_x : NULL};
    args.forward.x = gradient.x;
    args.forward.norm = input_norm(rules, gradient.norm);
    return QV_DISPATCH(op, lora_backward, &args);
}

qv_status qv_run_projection_backward(qv_operation *op, const qv_block_rules *rules, int64_t rows,
                                     qv_projection_gradient gradient) {
    const qv_block_linear *linear = gradient.linear;
    const size_t held = op->scratch_held;
    const bool through_norm = gradient.norm && gradient.grad_x;
    void *grad_input = through_norm || gradient.gates
                           ? qv_temporary(op, rules->dtype, rows, linear->weight.k)
                           : gradient.grad_x;
    const qv_backward job = {
        layer_of(rules, rows, linear, NULL), gradient.grad_z, {.grad_z = grad_input}};
    if (grad_input)
        QV_TRY(linear->weight.format ? qv_run_backward(op, &job)
                                     : multiply_back_apart(op, rules, linear, job));
    const qv_activate_backward_args slope = {
        rules->dtype,
        rows,
        linear->weight.k,
        grad_input,
        {QV_ACTIVATION_SWIGLU, gradient.gates, .grad_z = gradient.grad_x}};
    if (qv_has_adapter(linear))
        QV_TRY(take_adapters_back(op, rules, rows, gradient, grad_input));
    else if (gradient.gates)
        QV_TRY(QV_DISPATCH(op, activate_backward, &slope));
    if (through_norm)
        QV_TRY(qv_run_rms_norm_backward(op, rules, rows, gradient.norm, gradient.x, grad_input,
                                        gradient.grad_residual, gradient.grad_x));
    qv_release_temporaries(op, held);
    return QV_OK;
}

qv_status qv_run_zero_gradients(qv_operation *op, const qv_linear_part *part) {
    const qv_lora *lora = &part->lora;
    QV_TRY(qv_run_zero(op, part->grad_a, lora->dtype, lora->rank * part->weight.k));
    return qv_run_zero(op, part->grad_b, lora->dtype, lora->rank * part->weight.n);
}
