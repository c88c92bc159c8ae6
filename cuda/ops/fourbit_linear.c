/* The layer over an NF4 or FP4 weight, and its input gradient. Both modes leave x float. */
#include "ops/foreign_weight.h"
#include "ops/fourbit.h"
#include "ops/layer_output.h"
#include "ops/ops.h"
#include "plans/fourbit_plan.h"

#define WIDENING_PIECES 8

/* Leaves the layer with the norm of its input, in scratch, as its input. */
static qv_status normalize(qv_call *call, qv_foreign_layer *layer) {
    const int64_t k = layer->weight.k;
    const qv_input_norm norm = layer->norm;
    layer->norm.gain = NULL;
    if (!norm.gain || k == 0) return QV_OK;
    const qv_norm_args args = {
        .dtype = layer->dtype,
        .weight_dtype = norm.gain_dtype,
        .rows = layer->m,
        .columns = k,
        .epsilon = norm.eps,
        .x = layer->x,
        .weight = norm.gain,
        .y = qv_scratch(call, layer->m * k, (size_t)dtype_bytes(layer->dtype))};
    layer->x = args.y;
    return qv_cuda_norm(call, &args);
}

/* For any layer: the product, and then the residual. */
static qv_status run_in_steps(qv_call *call, qv_foreign_layer layer) {
    const int64_t count = layer.m * layer.weight.n;
    qv_add_args add = {layer.dtype, count, count, layer.residual, NULL, layer.output.y};
    if (add.a) add.b = layer.output.y = qv_scratch(call, count, (size_t)dtype_bytes(layer.dtype));
    layer.residual = NULL;
    QV_TRY(qv_cuda_foreign_layer(call, &layer));
    return add.a ? qv_cuda_add(call, &add) : QV_OK;
}

static qv_status rows_by_wide_tiles(qv_call *call, const void *job, int64_t first, int64_t rows,
                                    const qv_layer_output *output) {
    qv_foreign_layer part = *(const qv_foreign_layer *)job;
    part.m = rows;
    part.x = qv_element_at(part.x, part.dtype, first * part.weight.k);
    part.output = *output;
    QV_LAUNCH(call, qv_launch_fourbit_wide, &part);
    return QV_OK;
}

static qv_status run_wide(qv_call *call, const qv_foreign_layer *layer) {
    const qv_activation activation = layer->output.activation;
    if (layer->residual && layer->residual != layer->output.y && !call->sizing) {
        const int64_t bytes = layer->m * layer->weight.n * dtype_bytes(layer->dtype);
        QV_TRY(qv_cuda_runtime.transfer(call, layer->residual, layer->output.y, (size_t)bytes));
    }
    /* SwiGLU gets a pass in any case, and this way the bias keeps its dtype. */
    const bool activates = activation == QV_ACTIVATION_NONE || activation == QV_ACTIVATION_SWIGLU;
    const qv_layer_plan plan = {layer->dtype,       layer->m, layer->weight.n,
                                rows_by_wide_tiles, layer,    activates};
    return qv_cuda_run_layer(call, &plan, &layer->output);
}

static qv_status run_without_mask(qv_call *call, qv_foreign_layer layer) {
    const qv_gpu gpu = qv_cuda_gpu(call);
    const qv_fourbit_plan plan =
        qv_plan_fourbit_layer(&gpu, qv_cuda_kernels(call)->needs.has_wgmma, &layer);
    if (plan.way != QV_FOURBIT_FEW_ROWS || !qv_few_rows_normalize(&gpu, &layer))
        QV_TRY(normalize(call, &layer));
    switch (plan.way) {
    case QV_FOURBIT_FEW_ROWS:
        QV_LAUNCH(call, qv_launch_fourbit_few_rows, &layer);
        return QV_OK;
    case QV_FOURBIT_TILES:
        QV_LAUNCH(call, qv_launch_fourbit_tiles, &layer, &plan.tiles);
        return QV_OK;
    case QV_FOURBIT_WIDE:
        return run_wide(call, &layer);
    default:
        return run_in_steps(call, layer);
    }
}

qv_status qv_cuda_fourbit_linear(qv_call *call, const qv_fourbit_linear_args *args) {
    qv_foreign_layer layer = {.dtype = args->dtype,
                              .m = args->m,
                              .x = args->x,
                              .output = args->output,
                              .norm = args->norm,
                              .residual = args->residual};
    QV_TRY(qv_cuda_bind_foreign(call, &args->weight, &layer.weight));
    if (!args->output.mask) return run_without_mask(call, layer);
    layer.output.activation = QV_ACTIVATION_NONE;
    layer.output.mask = NULL;
    QV_TRY(run_without_mask(call, layer));
    const qv_activate_args relu = {args->dtype,        args->m,        args->weight.n,
                                   QV_ACTIVATION_RELU, args->output.y, args->output.y};
    QV_LAUNCH(call, qv_launch_activate, &relu, args->output.mask);
    return QV_OK;
}

qv_status qv_cuda_widen_fourbit(qv_call *call, const qv_fourbit_weight *parts,
                                qv_int8_layer *layer) {
    qv_foreign_weight weight;
    QV_TRY(qv_cuda_bind_foreign(call, parts, &weight));
    const int64_t n = weight.n, k = weight.k, step = ceil_div(n, WIDENING_PIECES);
    int8_t *codes = qv_scratch(call, n * k, 1);
    float *scales = qv_scratch(call, n, sizeof(float));
    const size_t mark = call->scratch_used;
    float *piece = qv_scratch(call, step * k, sizeof(float));
    for (int64_t top = 0; top < n; top += step) {
        const qv_window window = {top, min64(step, n - top), 0, k};
        const qv_int8_quantize_args rows = {.dtype = QV_F32,
                                            .rows = window.rows,
                                            .columns = k,
                                            .x = piece,
                                            .codes = qv_element_at(codes, QV_I8, top * k),
                                            .scales = qv_element_at(scales, QV_F32, top),
                                            .rotated = true};
        QV_LAUNCH(call, qv_launch_decode_window, &weight, &window, NULL, QV_F32, piece);
        QV_TRY(qv_cuda_int8_quantize_rows(call, &rows));
    }
    call->scratch_used = mark;
    *layer = (qv_int8_layer){layer->dtype, layer->m, n, k, codes, scales, true};
    return QV_OK;
}

/* The gradient of the rotated layer over the decoded weight. */
static qv_status gradient_by_integers(qv_call *call, const qv_foreign_gradient *job) {
    qv_int8_backward_input_args widened = {
        {.dtype = job->dtype, .m = job->m}, QV_INT8_BACKWARD_INT8, job->grad_z, job->grad_x};
    QV_TRY(qv_cuda_widen_fourbit(call, &job->weight.fourbit.parts, &widened.layer));
    return qv_cuda_int8_backward_input(call, &widened);
}

static qv_status gradient_by_floats(qv_call *call, const qv_foreign_gradient *job) {
    const qv_gpu gpu = qv_cuda_gpu(call);
    const bool has_wgmma = qv_cuda_kernels(call)->needs.has_wgmma;
    if (qv_plan_fourbit_gradient(&gpu, has_wgmma, job) == QV_FOURBIT_GENERAL)
        return qv_cuda_foreign_gradient(call, job);
    void *scales =
        qv_scratch(call, job->weight.k / 32 * round_up(job->weight.n, QV_GRADIENT_LINES), 2);
    QV_LAUNCH(call, qv_launch_fourbit_wide_gradient, job, scales);
    return QV_OK;
}

qv_status qv_cuda_fourbit_backward_input(qv_call *call,
                                         const qv_fourbit_backward_input_args *args) {
    qv_foreign_gradient job = {
        .dtype = args->dtype, .m = args->m, .grad_z = args->grad_z, .grad_x = args->grad_x};
    QV_TRY(qv_cuda_bind_foreign(call, &args->weight, &job.weight));
    return args->backward == QV_INT8_BACKWARD_INT8 ? gradient_by_integers(call, &job)
                                                   : gradient_by_floats(call, &job);
}
