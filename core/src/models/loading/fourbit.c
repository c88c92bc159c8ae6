#include "models/loading/fourbit.h"

#include <inttypes.h>
#include <stdlib.h>

#include "backend/fourbit_table.h"
#include "recording.h"

void qv_choose_fourbit_layers(qv_model *model) {
    const int64_t block_size = qv_model_format_info(model->format)->block_size;
    for (size_t i = 0; i < model->parameter_count; i++) {
        qv_parameter *parameter = &model->parameters[i];
        if (parameter->kind == QV_PARAMETER_LINEAR && parameter->view != &model->head.weight)
            parameter->format = model->format;
    }
    /* A block that ran from one joined matrix into the next couldn't be saved with either. */
    for (size_t i = 0; i < model->module_count; i++) {
        const qv_module *module = &model->modules[i];
        if (module->first_row * module->weight->k % block_size != 0)
            module->weight->format = QV_FLOAT;
    }
}

qv_status qv_check_fourbit_tensor(const qv_stored *tensor, const qv_module *module) {
    enum { MOST_STATE_BYTES = 4096 };
    const uint64_t bytes = tensor->end - tensor->begin;
    const uint64_t most = (uint64_t)(module->rows * module->weight->k) / 2 + MOST_STATE_BYTES;
    if (tensor->type <= QV_I32 && bytes > 0 && bytes <= most) return QV_OK;
    return QV_FAIL(QV_ERROR_FORMAT,
                   "tensor \"%.160s\" is %" PRIu64 " bytes of %s, which no 4-bit layer [%" PRId64
                   ", %" PRId64 "] has",
                   tensor->name, bytes, qv_element_name(tensor->type), module->rows,
                   module->weight->k);
}

static qv_status expect_to_fit(const char *layer, const qv_module *module, const qv_weight *given) {
    const qv_parameter *parameter = module->weight;
    const char *key = given->format->info.state_key;
    if (given->n != module->rows || given->k != parameter->k)
        return QV_FAIL(QV_ERROR_FORMAT,
                       "%s.%s has the shape [%" PRId64 ", %" PRId64
                       "]; config.json gives it [%" PRId64 ", %" PRId64 "]",
                       layer, key, given->n, given->k, module->rows, parameter->k);
    if (parameter->weight && parameter->weight->block_size != given->block_size)
        return QV_FAIL(QV_ERROR_FORMAT,
                       "%s.%s has blocksize %d; q, k and v need one, and so do gate and up", layer,
                       key, (int)given->block_size);
    if (module->first_row * parameter->k % given->block_size == 0) return QV_OK;
    return QV_FAIL(QV_ERROR_FORMAT,
                   "%s.%s has blocksize %d; q, k and gate need a whole number of blocks", layer,
                   key, (int)given->block_size);
}

/* Writes a host weight's scales, decoded if they are nested, to `scales` on the device. */
static qv_status store_scales(qv_context *context, const qv_fourbit_weight *source, int64_t blocks,
                              qv_device device, float *scales) {
    qv_tensor *decoded;
    QV_TRY(qv_create_uninitialized(context, qv_host, QV_F32, 1, &blocks, &decoded));
    const float *book = qv_scale_book(source);
    float *values = decoded->data;
    for (int64_t i = 0; i < blocks; i++) values[i] = qv_fourbit_scale(source, book, i);
    const qv_status status =
        qv_transfer(context, device, values, scales, qv_packed_bytes(decoded), true);
    qv_tensor_destroy(decoded);
    return status;
}

static qv_status store_layer(qv_context *context, qv_device device, const qv_module *module,
                             const qv_weight *given) {
    qv_parameter *parameter = module->weight;
    if (!parameter->weight) {
        qv_weight_spec spec = {.size = sizeof spec};
        QV_TRY(qv_weight_describe_spec(given, &spec));
        spec.out_features = parameter->n;
        spec.nested = false;
        QV_TRY(qv_create_weight_on(context, device, &spec, &parameter->weight));
    }
    const qv_bound_weight from = qv_bind_packed(given), to = qv_bind_packed(parameter->weight);
    const qv_fourbit_weight source = qv_fourbit_weight_of(&from);
    const qv_fourbit_weight target = qv_fourbit_weight_of(&to);
    const int64_t first = module->first_row * parameter->k;
    QV_TRY(qv_transfer(context, device, source.codes, target.codes + first / 2,
                       qv_packed_bytes(given->parts[0]), true));
    return store_scales(context, &source, given->parts[1]->count, device,
                        target.scales + first / target.block_size);
}

static qv_status finish_layer(qv_context *context, const qv_model *model, const qv_module *module,
                              qv_module_record *record) {
    qv_text layer = {""};
    qv_weight *given;
    qv_append(&layer, "%s%s", qv_module_prefix(model, module), module->name);
    QV_TRY(
        qv_assemble_fourbit(context, layer.chars, (qv_format)record->format, record->held, &given));
    qv_status status = expect_to_fit(layer.chars, module, given);
    if (status == QV_OK) status = store_layer(context, model->device, module, given);
    qv_int8_weight_destroy(given);
    qv_drop_held(record);
    return status;
}

qv_status qv_gather_fourbit(qv_context *context, qv_contents *contents, const qv_stored *tensor,
                            const qv_destination *destination, uint64_t at, const void *piece,
                            size_t bytes) {
    const qv_module *module = destination->held_for;
    qv_module_record *record = &contents->records[module - contents->model->modules];
    qv_tensor **held = &record->held[destination->part];
    if (at == 0)
        QV_TRY(qv_create_uninitialized(context, qv_host, (qv_dtype)tensor->type, tensor->rank,
                                       tensor->shape, held));
    memcpy((uint8_t *)(*held)->data + at, piece, bytes);
    if (at + bytes < tensor->end - tensor->begin) return QV_OK;
    if (destination->checksum)
        *destination->checksum +=
            qv_checksum((uint64_t)destination->part, (*held)->data, qv_packed_bytes(*held));
    for (int i = 0; i < QV_FOURBIT_TENSORS; i++)
        if (record->listed & 1U << i && !record->held[i]) return QV_OK;
    return finish_layer(context, contents->model, module, record);
}

/* For a key whose value is a word or a string, if the text has it. */
static void replace_value(qv_builder *text, const char *quoted_key, const char *value) {
    const char *key = text->failed ? NULL : strstr(text->chars, quoted_key);
    if (!key) return;
    const char *old = key + strlen(quoted_key);
    old += strspn(old, " \t\r\n");
    if (*old != ':') return;
    old += strspn(old, ": \t\r\n");
    qv_builder changed = {0};
    qv_build(&changed, "%.*s%s%s", (int)(old - text->chars), text->chars, value,
             old + strcspn(old, ",} \t\r\n"));
    free(text->chars);
    *text = changed;
}

void qv_describe_fourbit(const qv_model *model, qv_builder *text) {
    if (model->config.has_quantization) {
        replace_value(text, "\"bnb_4bit_use_double_quant\"", "false");
        replace_value(text, "\"bnb_4bit_quant_storage\"", "\"uint8\"");
        return;
    }
    /* bitsandbytes can't load quantized experts. This stops it, and has quaver.hf take them. */
    const char *compute_dtype = model->config.mixture
                                    ? "call quaver.hf.install() to load this checkpoint"
                                    : qv_usual_element_name((qv_element_type)model->config.dtype);
    qv_build(text,
             ",\n  \"quantization_config\": {\"quant_method\": \"bitsandbytes\", \"load_in_4bit\": "
             "true, \"bnb_4bit_quant_type\": \"%s\", \"bnb_4bit_compute_dtype\": \"%s\", "
             "\"llm_int8_skip_modules\": [%s",
             qv_model_format_info(model->format)->name, compute_dtype,
             model->config.is_decoder ? "" : "\"pooler\"");
    const char *comma = model->config.is_decoder ? "" : ", ";
    for (size_t i = 0; i < model->module_count; i++) {
        const qv_module *module = &model->modules[i];
        const bool is_linear =
            module->weight->kind == QV_PARAMETER_LINEAR || strcmp(module->name, QV_HEAD_NAME) == 0;
        if (!is_linear || module->weight->format != QV_FLOAT) continue;
        qv_build(text, "%s\"%s%s\"", comma, qv_module_prefix(model, module), module->name);
        comma = ", ";
    }
    qv_build(text, "]}");
}
