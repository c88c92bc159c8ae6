/* Adding an adapter to the weights. All of it is one body, so a failure comes before any change. */
#include "backend/dropout_rule.h"
#include "models/training/adapter.h"
#include "recording.h"

/* The weight as it was, in new temporaries. */
static qv_status copy_weight(qv_operation *op, const qv_weight *weight, qv_bound_weight *copy) {
    for (size_t i = 0; i < QV_MAX_WEIGHT_PARTS && weight->parts[i]; i++) {
        const qv_tensor *part = weight->parts[i];
        copy->parts[i] = qv_temporary(op, part->dtype, 1, part->count);
        QV_TRY(qv_copy_elements(op, part, qv_elements_of(part),
                                (qv_elements){copy->parts[i], part->dtype, NULL}));
    }
    return QV_OK;
}

static qv_status merge_linear(qv_operation *op, const qv_block_linear *linear,
                              const qv_weight *handle, uint64_t seed) {
    const qv_bound_weight weight = linear->weight;
    const size_t held = op->scratch_held;
    float *matrix = qv_temporary(op, QV_F32, weight.n, weight.k), *rows = matrix;
    QV_TRY(qv_run_decode(op, &(qv_decoding){weight, weight.n, NULL, QV_F32, matrix}));
    for (const qv_linear_part *part = linear->parts; part < linear->parts + linear->part_count;
         part++) {
        const qv_lora_merge_args change = {part->weight.n, weight.k, part->lora, rows};
        if (part->lora.a) QV_TRY(QV_DISPATCH(op, lora_merge, &change));
        rows = qv_advanced(rows, QV_F32, part->weight.n * weight.k);
    }
    qv_encoding encoding = {weight, weight, QV_F32, matrix, seed};
    QV_TRY(copy_weight(op, handle, &encoding.previous));
    QV_TRY(weight.format->encode(op, &encoding));
    qv_release_temporaries(op, held);
    return QV_OK;
}

typedef struct merge_job {
    const qv_model *model;
    uint64_t seed;
} merge_job;

static qv_status run_merge(qv_operation *op, const void *args) {
    const merge_job *job = args;
    const qv_model *model = job->model;
    for (int32_t i = 0; i < model->config.layers * QV_BLOCK_LINEARS; i++) {
        const qv_block_linear *linear =
            qv_linear_of(&model->blocks[i / QV_BLOCK_LINEARS], i % QV_BLOCK_LINEARS);
        const size_t part = (size_t)(linear->parts - model->adapter->parts);
        if (qv_has_adapter(linear))
            QV_TRY(merge_linear(op, linear, qv_part_module(model, part)->weight->weight,
                                qv_branch_seed(job->seed, part)));
    }
    return QV_OK;
}

static qv_status merge(qv_context *context, qv_model *model) {
    QV_TRY(qv_expect_adapter(model));
    QV_TRY(qv_expect_trainable(context, model));
    qv_adapter_summary summary;
    QV_TRY(qv_summarize_adapter(context, model, &summary));
    if (summary.non_finite) /* it would spoil whole rows of the weights for good */
        return QV_FAIL(QV_ERROR_ARGUMENT, "%s holds a NaN or an infinity, so it can't be merged",
                       summary.non_finite->name);
    /* The same adapter merges to the same bits, and another one gets draws of its own. */
    const merge_job job = {model, summary.fingerprint};
    QV_TRY(qv_run_on(context, model->device, run_merge, &job));
    qv_install_adapter(model, NULL);
    return QV_OK;
}

qv_status qv_model_merge_adapter(qv_context *context, qv_model *model) {
    QV_TRY(qv_begin_change(model));
    return qv_end_change(model, merge(context, model));
}
