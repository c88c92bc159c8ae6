#include "ops/head_loss.h"

#include "ops/lora.h"
#include "options.h"

/* Each chunk reads the whole weight, so it needs enough rows for that not to show. */
static int64_t rows_per_chunk(const qv_operation *op, const qv_head_loss_job *job) {
    enum { LEAST_ROWS = 128, CPU_LOGITS = 1 << 22, GPU_LOGITS = 1 << 27 };
    if (job->options.chunk_rows > 0) return job->options.chunk_rows;
    const int64_t affordable =
        (qv_on_gpu(op->device) ? GPU_LOGITS : CPU_LOGITS) / (job->layer.weight.n + 1);
    const int64_t most = affordable > LEAST_ROWS ? affordable : LEAST_ROWS;
    return qv_divide_up(job->layer.m, qv_divide_up(job->layer.m, most));
}

/* A GPU decodes the weight for each float backward product. Doing so once for all chunks takes no
 * more memory in 16 bits, where it is decoded whole anyway. */
static qv_status prepare_way_back(qv_operation *op, const qv_head_loss_job *job,
                                  qv_bound_weight *weight) {
    const qv_layer *layer = &job->layer;
    *weight = layer->weight;
    if (!job->grad_x || !qv_on_gpu(op->device) || layer->dtype == QV_F32 ||
        weight->format == &qv_float_format || layer->int8.backward != QV_INT8_BACKWARD_FLOAT ||
        layer->m == 0 || layer->m <= rows_per_chunk(op, job))
        return QV_OK;
    void *matrix = qv_temporary(op, layer->dtype, weight->n, weight->k);
    *weight =
        (qv_bound_weight){&qv_float_format, weight->n, weight->k, layer->dtype, .parts = {matrix}};
    return qv_run_decode(op, &(qv_decoding){layer->weight, weight->n, NULL, layer->dtype, matrix});
}

qv_status qv_run_head_loss(qv_operation *op, const void *head_loss_job) {
    const qv_head_loss_job *job = head_loss_job;
    const qv_dtype dtype = job->layer.dtype;
    const int64_t rows = job->layer.m, classes = job->layer.weight.n, width = job->layer.weight.k;
    const size_t held = op->scratch_held;
    qv_layer chunk = job->layer, way_back = job->layer;
    QV_TRY(prepare_way_back(op, job, &way_back.weight));
    const size_t held_with_weight = op->scratch_held;
    for (int64_t first = 0; first < rows; first += chunk.m) {
        const int64_t most = rows_per_chunk(op, job);
        chunk.m = way_back.m = rows - first < most ? rows - first : most;
        void *logits = qv_temporary(op, dtype, chunk.m, classes);
        const qv_forward head = {chunk, qv_advanced(job->x, dtype, first * width),
                                 .output.y = logits};
        const qv_cross_entropy_args loss = {.dtype = dtype,
                                            .rows = chunk.m,
                                            .classes = classes,
                                            .ignore_index = job->options.ignore_index,
                                            .grad_scale = job->options.grad_scale,
                                            .logits = logits,
                                            .targets = qv_advanced(job->targets, QV_I32, first),
                                            .loss = qv_advanced(job->losses, QV_F32, first),
                                            .grad_logits = job->grad_x ? logits : NULL};
        const qv_backward back = {
            way_back, logits, {.grad_z = qv_advanced(job->grad_x, dtype, first * width)}};
        QV_TRY(qv_run_forward(op, &head));
        QV_TRY(QV_DISPATCH(op, row_losses, &loss));
        if (job->grad_x) QV_TRY(qv_run_backward(op, &back));
        qv_release_temporaries(op, held_with_weight);
    }
    qv_release_temporaries(op, held);
    return QV_OK;
}

qv_status qv_head_loss(qv_context *context, const qv_tensor *x, const qv_weight *weight,
                       const qv_tensor *matrix, const qv_tensor *targets,
                       const qv_head_loss_options *options, qv_tensor *losses, qv_tensor *grad_x) {
    qv_operation op;
    qv_head_loss_job job = {.layer.dense = qv_dense_defaults(), .options = qv_head_loss_defaults()};
    QV_TRY(qv_begin(&op, context));
    QV_TRY(qv_read_struct("options", options, &job.options, sizeof job.options));
    QV_TRY(qv_check_amount("chunk_rows", job.options.chunk_rows));
    QV_TRY(qv_check_finite("grad_scale", job.options.grad_scale));
    QV_TRY(qv_input(&op, "x", x, QV_ANY_FLOAT, qv_any_rows(QV_ANY), (void *)&job.x));
    QV_TRY(qv_add_frozen_weight(&op, weight, matrix, job.options.layer, QV_ANY, qv_columns(x),
                                &job.layer.weight, &job.layer.int8));
    if (job.layer.weight.n == 0)
        return QV_FAIL(QV_ERROR_SHAPE, "%s has no rows; expected one for each class",
                       weight ? "weight" : "matrix");
    QV_TRY(qv_input(&op, "targets", targets, QV_ONLY_I32, qv_one_per_row(x), (void *)&job.targets));
    QV_TRY(qv_output(&op, "losses", losses, QV_ONLY_F32, qv_one_per_row(x), (void *)&job.losses));
    QV_TRY(qv_output(&op, "grad_x", grad_x, qv_like(x) | QV_OPTIONAL, qv_shape_of(x),
                     (void *)&job.grad_x));
    job.layer.dtype = x->dtype;
    job.layer.m = qv_rows(x);
    return qv_run(&op, qv_run_head_loss, &job);
}
