#include "models/running/inference.h"

#include <stdlib.h>
#include <string.h>

#include "models/training/adapter.h"

enum { DEFAULT_BATCH = 32, MAX_BATCH = 4096, LEAST_CHUNK = 4, MAX_CHUNK = 1 << 16 };

/* On a CPU, enough rows for a fast product, and few enough that a step stays short. */
static int32_t default_chunk(const qv_model *model) {
    if (qv_on_gpu(model->device)) return 2048;
    const qv_block *block = model->blocks;
    const int64_t weights =
        model->config.layers *
        ((block->qkv.weight.n + block->out.weight.k + block->up.weight.n + block->down.weight.k) *
         model->rules.width);
    return weights < 50000000 ? 512 : weights < 500000000 ? 256 : 128;
}

static qv_status read_options(const qv_model *model, const qv_inference_options *given,
                              qv_inference_options *options) {
    *options = qv_inference_defaults();
    QV_TRY(qv_read_struct("options", given, options, sizeof *options));
    if (options->max_batch == 0) options->max_batch = DEFAULT_BATCH;
    if (options->chunk_tokens == 0) options->chunk_tokens = default_chunk(model);
    if (options->max_batch < 1 || options->max_batch > MAX_BATCH)
        return QV_FAIL(QV_ERROR_ARGUMENT, "max_batch is %d; expected from 1 to %d",
                       options->max_batch, MAX_BATCH);
    if (options->chunk_tokens < LEAST_CHUNK || options->chunk_tokens > MAX_CHUNK)
        return QV_FAIL(QV_ERROR_ARGUMENT, "chunk_tokens is %d; expected from %d to %d",
                       options->chunk_tokens, LEAST_CHUNK, MAX_CHUNK);
    return QV_OK;
}

qv_status qv_inference_create(const qv_model *model, const qv_inference_options *options,
                              qv_inference **inference) {
    qv_inference_options chosen;
    QV_TRY(qv_require("model", model));
    QV_TRY(qv_require("inference", (const void *)inference));
    QV_TRY(read_options(model, options, &chosen));
    qv_inference *made = calloc(1, sizeof *made);
    if (!made) return QV_FAIL(QV_ERROR_MEMORY, "no memory for an inference's handle");
    made->model = (qv_model *)model;
    atomic_fetch_add(&made->model->references, 1);
    made->chunk_tokens = chosen.chunk_tokens;
    made->tokens = calloc((size_t)chosen.max_batch, sizeof(qv_token));
    const qv_status status = made->tokens
                                 ? qv_create_cache(model, chosen.max_batch, &made->cache)
                                 : QV_FAIL(QV_ERROR_MEMORY, "no memory for an inference's handle");
    if (status == QV_OK)
        *inference = made;
    else
        qv_inference_destroy(made);
    return status;
}

static void end_job(qv_inference *inference) {
    for (int32_t i = 0; i < inference->cache.lane_count; i++)
        inference->cache.lanes[i].busy = false;
    free(inference->input_memory);
    free(inference->stop);
    qv_tensor_destroy(inference->output);
    inference->input_memory = inference->stop = NULL;
    inference->output = NULL;
    inference->step = NULL;
    inference->token_step.is_current = false;
}

void qv_inference_destroy(qv_inference *inference) {
    if (!inference) return;
    end_job(inference);
    qv_discard_recording(&inference->token_step.recording);
    qv_free_cache(&inference->cache);
    qv_tensor_destroy(inference->table.device);
    free(inference->table.host.data);
    free(inference->tokens);
    qv_model_destroy(inference->model);
    free(inference);
}

qv_status qv_expect_kind(const qv_inference *inference, bool decoder) {
    QV_TRY(qv_require("inference", inference));
    const qv_model_config *config = &inference->model->config;
    if (config->is_decoder == decoder) return QV_OK;
    return QV_FAIL(QV_ERROR_ARGUMENT, "a %s model is %s", config->architecture,
                   decoder ? "an encoder: it embeds, and gives no logits or tokens"
                           : "a decoder: it gives logits and tokens, and doesn't embed");
}

static qv_status check_sequence(const qv_model_config *config, const int32_t *ids, int32_t length,
                                int32_t spare) {
    if (length < 1) return QV_FAIL(QV_ERROR_ARGUMENT, "is empty; it needs at least one id");
    if (length > config->context - spare)
        return QV_FAIL(QV_ERROR_ARGUMENT, "has %d ids, and the model's context holds %d%s", length,
                       config->context, spare ? ", new tokens included" : "");
    if (!ids) return QV_FAIL(QV_ERROR_ARGUMENT, "has NULL for its ids");
    for (int32_t i = 0; i < length; i++)
        if (ids[i] < 0 || ids[i] >= config->vocabulary)
            return QV_FAIL(QV_ERROR_ARGUMENT,
                           "has the id %d at index %d; the vocabulary goes from 0 to %d", ids[i], i,
                           config->vocabulary - 1);
    return QV_OK;
}

qv_status qv_check_input(const qv_model *model, qv_id_lists input, const char *noun,
                         int32_t spare) {
    if (input.count > 0) QV_TRY(qv_require("lengths", input.lengths));
    if (input.count > INT32_MAX) return QV_FAIL(QV_ERROR_OVERFLOW, "there are over 2^31 sequences");
    size_t total = 0;
    for (size_t i = 0; i < input.count; total += (size_t)input.lengths[i++]) {
        const qv_status status = check_sequence(
            &model->config, input.ids ? input.ids + total : NULL, input.lengths[i], spare);
        if (status == QV_OK) continue;
        if (input.count > 1)
            qv_prefix_error("%s %zu ", noun, i);
        else
            qv_prefix_error("the %s ", noun);
        return status;
    }
    return QV_OK;
}

qv_status qv_begin_job(qv_inference *inference, qv_id_lists input) {
    size_t total = 0;
    for (size_t i = 0; i < input.count; i++) total += (size_t)input.lengths[i];
    int32_t *copy = calloc(total + input.count + 1, sizeof *copy);
    if (!copy) return QV_FAIL(QV_ERROR_MEMORY, "no memory for a copy of the ids");
    if (input.count > 0) {
        memcpy(copy, input.ids, total * sizeof *copy);
        memcpy(copy + total, input.lengths, input.count * sizeof *copy);
    }
    end_job(inference);
    inference->input_memory = copy;
    inference->input = (qv_id_lists){copy, copy + total, input.count};
    inference->begun = 0;
    inference->revision = atomic_load(&inference->model->revision);
    inference->has_stepped = false;
    inference->progress = (qv_progress){0};
    return QV_OK;
}

const int32_t *qv_next_sequence(qv_inference *inference, int32_t *length) {
    qv_id_lists *input = &inference->input;
    const int32_t *ids = input->ids;
    *length = *input->lengths++;
    input->ids += *length;
    input->count--;
    inference->begun++;
    return ids;
}

/* Keys and values that other weights made are of no use to a new job. Nor is a recorded step once
 * an adapter has come or gone; but one that only has new values is read where it was. */
static qv_status drop_stale_state(qv_context *context, qv_inference *inference) {
    qv_adapter_summary adapter;
    QV_TRY(qv_summarize_adapter(context, inference->model, &adapter));
    const bool is_revised = inference->cached_revision != inference->revision;
    if (is_revised) qv_discard_recording(&inference->token_step.recording);
    if (is_revised || inference->cached_fingerprint != adapter.fingerprint)
        qv_clear_cache(&inference->cache);
    inference->cached_revision = inference->revision;
    inference->cached_fingerprint = adapter.fingerprint;
    return QV_OK;
}

static qv_status step_entered_job(qv_context *context, qv_inference *inference) {
    if (inference->revision != atomic_load(&inference->model->revision))
        return QV_FAIL(QV_ERROR_ARGUMENT, "the model's adapter was changed during this job");
    if (!inference->has_stepped) QV_TRY(drop_stale_state(context, inference));
    inference->has_stepped = true;
    return inference->step(context, inference);
}

static qv_status step_job(qv_context *context, qv_inference *inference) {
    qv_model *model = inference->model;
    QV_TRY(qv_enter_model(model));
    const qv_status status = step_entered_job(context, inference);
    qv_leave_model(model);
    return status;
}

qv_status qv_inference_step(qv_context *context, qv_inference *inference, qv_progress *progress) {
    QV_TRY(qv_require("context", context));
    QV_TRY(qv_require("inference", inference));
    QV_TRY(qv_check_reach(context, "the model", inference->model->device));
    qv_progress *made = &inference->progress;
    QV_TRY(qv_write_struct("progress", progress, made, sizeof *made)); /* checks its size */
    made->token_count = 0;
    made->tokens = inference->tokens;
    const qv_status status = inference->step ? step_job(context, inference) : QV_OK;
    if (status != QV_OK || !inference->step) end_job(inference);
    if (status != QV_OK) {
        qv_discard_recording(&inference->token_step.recording);
        qv_clear_cache(&inference->cache);
        return status;
    }
    const qv_tensor *layer = inference->cache.layers[0];
    made->done = !inference->step;
    made->cache_bytes =
        layer ? qv_packed_bytes(layer) * (size_t)inference->model->config.layers : 0;
    return qv_write_struct("progress", progress, made, sizeof *made);
}
