/* Making a model's adapter, and taking it off again. */
#include "models/training/adapter.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backend/dropout_rule.h"
#include "models/training/peft_config.h"
#include "ops/lora.h"
#include "options.h"
#include "recording.h"

const qv_module *qv_part_module(const qv_model *model, size_t part) {
    return qv_block_module(model, (int32_t)(part / QV_BLOCK_LAYERS), (int)(part % QV_BLOCK_LAYERS));
}

qv_text qv_part_name(const qv_model *model, size_t part) {
    const qv_module *module = qv_part_module(model, part);
    qv_text name = {""};
    qv_append(&name, "%s%s", qv_module_prefix(model, module), module->name);
    return name;
}

qv_text qv_matrix_name(const qv_model *model, size_t part, bool is_b) {
    qv_text name = {""};
    qv_append(&name, "base_model.model.%s.lora_%c.weight", qv_part_name(model, part).chars,
              is_b ? 'B' : 'A');
    return name;
}

bool qv_is_target(const char *name, const char *target) {
    const size_t length = strlen(name), wanted = strlen(target);
    if (wanted > length || strcmp(name + length - wanted, target) != 0) return false;
    return wanted == length || name[length - wanted - 1] == '.';
}

void qv_free_adapter(qv_adapter *adapter) {
    if (!adapter) return;
    for (size_t i = 0; i < adapter->matrix_count; i++)
        qv_tensor_destroy(adapter->matrices[i].tensor);
    free(adapter->config.chars);
    free(adapter->matrices);
    free(adapter->parts);
    free(adapter);
}

qv_status qv_new_adapter(const qv_context *context, const qv_model *model, qv_adapter **adapter) {
    QV_TRY(qv_expect_trainable(context, model));
    const size_t total = qv_part_total(model);
    qv_adapter *made = *adapter = calloc(1, sizeof *made);
    if (made) made->parts = calloc(total, sizeof *made->parts);
    if (made) made->matrices = calloc(2 * total, sizeof *made->matrices);
    if (!made || !made->parts || !made->matrices)
        return QV_FAIL(QV_ERROR_MEMORY, "no memory for an adapter's list of layers");
    for (size_t i = 0; i < total; i++) {
        const qv_module *module = qv_part_module(model, i);
        made->parts[i] = (qv_linear_part){.weight = {.n = module->rows, .k = module->weight->k},
                                          .int8 = model->rules.int8};
    }
    return QV_OK;
}

qv_status qv_expect_trainable(const qv_context *context, const qv_model *model) {
    QV_TRY(qv_require("context", context));
    if (!model->config.is_decoder)
        return QV_FAIL(QV_ERROR_ARGUMENT,
                       "a %s model is an encoder; only decoders have adapters and a loss",
                       model->config.architecture);
    if (model->config.mixture)
        return QV_FAIL(QV_ERROR_ARGUMENT,
                       "a %s model has experts, so no adapters or loss here; train it with PEFT",
                       model->config.architecture);
    return qv_check_reach(context, "the model", model->device);
}

qv_status qv_adapt_part(qv_context *context, const qv_model *model, size_t part, int32_t rank,
                        float scale, qv_adapter *adapter) {
    qv_linear_part *layer = &adapter->parts[part];
    const int64_t shapes[2][2] = {{rank, layer->weight.k}, {layer->weight.n, rank}};
    qv_adapter_matrix *pair = adapter->matrices + adapter->matrix_count;
    for (int is_b = 0; is_b < 2; is_b++) {
        QV_TRY(qv_tensor_create_on(context, model->device, QV_F32, 2, shapes[is_b],
                                   &pair[is_b].tensor));
        adapter->matrix_count++;
        pair[is_b].part = part;
        (void)snprintf(pair[is_b].name, sizeof pair->name, "%.111s",
                       qv_matrix_name(model, part, is_b).chars);
    }
    layer->lora =
        (qv_lora){QV_F32, rank, pair[0].tensor->data, pair[1].tensor->data, .scale = scale};
    return QV_OK;
}

void qv_install_adapter(qv_model *model, qv_adapter *adapter) {
    for (int32_t i = 0; i < model->config.layers; i++) {
        qv_block *block = &model->blocks[i];
        if (adapter) qv_attach_parts(block, adapter->parts + (size_t)i * QV_BLOCK_LAYERS);
        for (int linear = 0; !adapter && linear < QV_BLOCK_LINEARS; linear++)
            qv_linear_of(block, linear)->parts = NULL;
    }
    qv_free_adapter(model->adapter);
    model->adapter = adapter;
}

qv_status qv_expect_adapter(const qv_model *model) {
    if (model->adapter) return QV_OK;
    return QV_FAIL(QV_ERROR_ARGUMENT, "the model has no adapter; add or load one first");
}

/* Uniform within 1 / sqrt(K) of 0, as in PEFT. */
static qv_status randomize(qv_context *context, const qv_tensor *a, uint64_t seed) {
    float *values = malloc(qv_packed_bytes(a));
    if (!values) return QV_FAIL(QV_ERROR_MEMORY, "no memory for an adapter's first values");
    const float bound = 1 / sqrtf((float)qv_columns(a));
    for (int64_t i = 0; i < a->count; i++) {
        const uint64_t draw =
            qv_branch_seed(qv_branch_seed(qv_branch_seed(seed, (uint64_t)i), 0), 0);
        values[i] = ((float)(draw >> 40) * 0x1p-23f - 1) * bound;
    }
    const qv_status status =
        qv_transfer(context, a->device, values, a->data, qv_packed_bytes(a), true);
    free(values);
    return status;
}

static qv_status check_targets(const qv_model *model, const qv_adapter_options *options) {
    if (options->target_count > 0) QV_TRY(qv_require("targets", (const void *)options->targets));
    for (size_t i = 0; i < options->target_count; i++) {
        const char *target = options->targets[i];
        bool found = false;
        QV_TRY(qv_require("a target", target));
        for (size_t part = 0; !found && part < qv_part_total(model); part++)
            found = qv_is_target(qv_part_name(model, part).chars, target);
        if (!found)
            return QV_FAIL(QV_ERROR_ARGUMENT,
                           "the target \"%.80s\" names no linear layer of a block; those end in "
                           "q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj and down_proj",
                           target);
    }
    return QV_OK;
}

static qv_status read_options(const qv_adapter_options *given, qv_adapter_options *options) {
    *options = qv_adapter_defaults();
    QV_TRY(qv_read_struct("options", given, options, sizeof *options));
    if (options->rank < 1 || options->rank > QV_MAX_RANK_OF_ADAPTER)
        return QV_FAIL(QV_ERROR_ARGUMENT, "rank is %d; expected from 1 to %d", options->rank,
                       QV_MAX_RANK_OF_ADAPTER);
    if (!(options->alpha > 0 && isfinite(options->alpha)))
        return QV_FAIL(QV_ERROR_ARGUMENT, "alpha is %g; expected a finite number above 0",
                       options->alpha);
    return qv_check_dropout("dropout", options->dropout);
}

static qv_status make_adapter(qv_context *context, const qv_model *model,
                              const qv_adapter_options *given, qv_adapter **adapter) {
    qv_adapter_options options;
    if (model->adapter)
        return QV_FAIL(QV_ERROR_ARGUMENT,
                       "the model has an adapter already; merge or remove that one first");
    QV_TRY(read_options(given, &options));
    QV_TRY(qv_new_adapter(context, model, adapter));
    QV_TRY(check_targets(model, &options));
    qv_adapter *made = *adapter;
    const float scale = (float)((double)options.alpha / options.rank);
    for (size_t part = 0; part < qv_part_total(model); part++) {
        bool is_wanted = options.target_count == 0;
        for (size_t i = 0; i < options.target_count; i++)
            is_wanted |= qv_is_target(qv_part_name(model, part).chars, options.targets[i]);
        if (!is_wanted) continue;
        QV_TRY(qv_adapt_part(context, model, part, options.rank, scale, made));
        QV_TRY(randomize(context, made->matrices[made->matrix_count - 2].tensor,
                         qv_branch_seed(options.seed, part)));
    }
    made->dropout = options.dropout;
    atomic_init(&made->draws, qv_branch_seed(~options.seed, 0));
    return qv_write_peft_config(model, &options, &made->config);
}

qv_status qv_finish_adapter(qv_model *model, qv_adapter **adapter, qv_status status) {
    if (status == QV_OK)
        qv_install_adapter(model, *adapter);
    else
        qv_free_adapter(*adapter);
    return qv_end_change(model, status);
}

qv_status qv_model_add_adapter(qv_context *context, qv_model *model,
                               const qv_adapter_options *options) {
    qv_adapter *adapter = NULL;
    QV_TRY(qv_begin_change(model));
    return qv_finish_adapter(model, &adapter, make_adapter(context, model, options, &adapter));
}

qv_status qv_model_remove_adapter(qv_model *model) {
    QV_TRY(qv_begin_change(model));
    qv_install_adapter(model, NULL);
    return qv_end_change(model, QV_OK);
}

qv_tensor *qv_model_parameter(const qv_model *model, size_t index, const char **name) {
    if (!model || !model->adapter || index >= model->adapter->matrix_count) return NULL;
    if (name) *name = model->adapter->matrices[index].name;
    return model->adapter->matrices[index].tensor;
}

const char *qv_model_adapter_config(const qv_model *model) {
    return model && model->adapter ? model->adapter->config.chars : NULL;
}

static qv_status run_digest(qv_operation *op, const void *args) {
    return QV_DISPATCH(op, digest, args);
}

/* `arrays` and `digests` have room for each of the adapter's matrices. */
static qv_status read_digests(qv_context *context, const qv_model *model, qv_float_array *arrays,
                              qv_digest *digests) {
    const qv_adapter *adapter = model->adapter;
    const int64_t bytes = (int64_t)(adapter->matrix_count * sizeof *digests);
    for (size_t i = 0; i < adapter->matrix_count; i++) {
        const qv_tensor *tensor = adapter->matrices[i].tensor;
        arrays[i] = (qv_float_array){tensor->data, tensor->count};
    }
    qv_tensor *on_device;
    QV_TRY(qv_create_uninitialized(context, model->device, QV_U8, 1, &bytes, &on_device));
    const qv_digest_args args = {adapter->matrix_count, arrays, on_device->data};
    qv_status status = qv_run_on(context, model->device, run_digest, &args);
    if (status == QV_OK)
        status = qv_transfer(context, model->device, args.digests, digests, (size_t)bytes, true);
    qv_tensor_destroy(on_device);
    return status;
}

qv_status qv_summarize_adapter(qv_context *context, const qv_model *model,
                               qv_adapter_summary *summary) {
    const qv_adapter *adapter = model->adapter;
    *summary = (qv_adapter_summary){0};
    if (!adapter) return QV_OK;
    qv_float_array *arrays = calloc(adapter->matrix_count, sizeof *arrays);
    qv_digest *digests = calloc(adapter->matrix_count, sizeof *digests);
    const qv_status status =
        arrays && digests ? read_digests(context, model, arrays, digests)
                          : QV_FAIL(QV_ERROR_MEMORY, "no memory to read the adapter's values");
    for (size_t i = 0; status == QV_OK && i < adapter->matrix_count; i++) {
        summary->fingerprint = qv_branch_seed(summary->fingerprint, digests[i].sum);
        if (digests[i].non_finite && !summary->non_finite)
            summary->non_finite = &adapter->matrices[i];
    }
    free(digests);
    free(arrays);
    return status;
}
