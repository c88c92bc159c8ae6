#include "models/loading/contents.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "models/loading/fourbit.h"

typedef struct place {
    qv_module *module; /* NULL for a tensor that no pass reads */
    qv_module_record *record;
    int part;
    qv_model_format format; /* that the key belongs to, if only to one; else QV_FLOAT */
} place;

qv_status qv_start_contents(qv_contents *contents, qv_model *model) {
    *contents = (qv_contents){.model = model,
                              .records = calloc(model->module_count, sizeof(qv_module_record))};
    if (!contents->records) return QV_FAIL(QV_ERROR_MEMORY, "no memory for the list of tensors");
    for (size_t i = 0; i < model->module_count; i++) contents->records[i].format = QV_FLOAT;
    contents->record_count = model->module_count;
    return QV_OK;
}

void qv_drop_held(qv_module_record *record) {
    for (int i = 0; i < QV_FOURBIT_TENSORS; i++) {
        qv_tensor_destroy(record->held[i]);
        record->held[i] = NULL;
    }
}

void qv_clear_contents(qv_contents *contents) {
    for (size_t i = 0; i < contents->record_count; i++) qv_drop_held(&contents->records[i]);
    free(contents->records);
}

uint64_t qv_checksum(uint64_t seed, const uint8_t *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i += sizeof seed) {
        uint64_t word = 0;
        memcpy(&word, data + i, bytes - i < sizeof word ? bytes - i : sizeof word);
        seed = (seed ^ word) * 0x9E3779B97F4A7C15U;
        seed ^= seed >> 32;
    }
    return seed;
}

/* The key of a format's tensor number `part`, or NULL past the last. */
static const char *key_of(qv_model_format format, int part) {
    const qv_format_info *info = qv_model_format_info(format);
    if (qv_is_fourbit(format))
        return part < QV_FOURBIT_TENSORS ? qv_fourbit_key((qv_format)format, part) : NULL;
    return part < (int)info->part_count ? info->parts[part].key : NULL;
}

static bool find_key(const char *key, qv_model_format format, place *found) {
    found->format = format;
    for (found->part = 1; key_of(format, found->part); found->part++)
        if (strcmp(key, key_of(format, found->part)) == 0) return true;
    return false;
}

static qv_module_record *record_of(const qv_contents *contents, const qv_module *module) {
    return &contents->records[module - contents->model->modules];
}

static bool find_part(const char *key, place *found) {
    const qv_module *module = found->module;
    found->part = 0;
    if (strcmp(key, "weight") == 0 || strcmp(key, "gamma") == 0) return true;
    found->part = QV_BIAS_PART;
    if (strcmp(key, "bias") == 0 || strcmp(key, "beta") == 0) return module->bias;
    if (module->weight->kind == QV_PARAMETER_VECTOR) return false;
    found->part = QV_LAYOUT_PART;
    if (strcmp(key, "weight_format") == 0) return true;
    /* NF4 and FP4 share all keys but their state's, so the layer's format so far comes first. */
    if (find_key(key, found->record->format, found)) return true;
    for (qv_model_format format = 0; qv_model_format_info(format); format++)
        if (find_key(key, format, found)) return true;
    return false;
}

/* Buffers that old releases of transformers saved, and BERT's pooler and task heads. */
static bool is_unused(const qv_model *model, const char *name) {
    if (model->config.is_decoder) return strstr(name, "rotary_emb.inv_freq");
    return strcmp(name, "embeddings.position_ids") == 0 ||
           strcmp(name, "embeddings.token_type_ids") == 0 ||
           !(qv_after_prefix(name, "embeddings.") || qv_after_prefix(name, "encoder."));
}

static qv_status locate(const qv_contents *contents, const char *full_name, place *found) {
    const qv_model *model = contents->model;
    const char *name = qv_after_prefix(full_name, model->config.is_decoder ? "model." : "bert.");
    if (!name) name = full_name;
    *found = (place){.format = QV_FLOAT};
    if (is_unused(model, name)) return QV_OK;
    found->module = qv_find_module(model, name, strlen(name));
    if (found->module && found->module->naming == QV_BY_STACK) { /* a bare float parameter */
        found->record = record_of(contents, found->module);
        return QV_OK;
    }
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        found->module = qv_find_module(model, name, (size_t)(dot - name));
        if (!found->module) continue;
        found->record = record_of(contents, found->module);
        if (find_part(dot + 1, found)) return QV_OK;
        break;
    }
    return QV_FAIL(QV_ERROR_FORMAT,
                   "tensor \"%.160s\" has no place in the %s model that config.json describes",
                   full_name, model->config.architecture);
}

qv_status qv_list_tensor(qv_contents *contents, const char *name) {
    place found;
    QV_TRY(locate(contents, name, &found));
    if (!found.module) return QV_OK;
    contents->by_stack |= found.module->naming == QV_BY_STACK;
    found.record->listed |= 1U << found.part;
    if (found.format != QV_FLOAT) found.record->format = found.format;
    return QV_OK;
}

/* Of a tied pair, the checkpoint may hold either. */
static bool twin_stands_in(const qv_contents *contents, const qv_module_record *record) {
    qv_module_record *const *twins = contents->twins;
    return !record->listed && (record == twins[1] || (record == twins[0] && twins[1]->listed));
}

static unsigned needed_parts(const qv_module_record *record) {
    if (!qv_is_fourbit(record->format))
        return (1U << qv_model_format_info(record->format)->part_count) - 1;
    const bool nested =
        record->listed & (1U << QV_FOURBIT_NESTED_ABSMAX | 1U << QV_FOURBIT_NESTED_TABLE);
    return (1U << (nested ? QV_FOURBIT_TENSORS : QV_FOURBIT_NESTED_ABSMAX)) - 1;
}

static qv_status expect_complete(const qv_contents *contents, bool arrived) {
    const qv_model *model = contents->model;
    for (size_t i = 0; i < model->module_count; i++) {
        const qv_module *module = &model->modules[i];
        const qv_module_record *record = &contents->records[i];
        if (module->naming == (contents->by_stack ? QV_BY_EXPERT : QV_BY_STACK)) {
            if (!record->listed) continue;
            return QV_FAIL(QV_ERROR_FORMAT, "the checkpoint has model.%s beside stacked experts",
                           module->name);
        }
        const unsigned needed = needed_parts(record) | (module->bias ? 1U << QV_BIAS_PART : 0);
        const unsigned missing = needed & ~(arrived ? record->arrived : record->listed);
        if (!missing || twin_stands_in(contents, record)) continue;
        const int part = __builtin_ctz(missing);
        return QV_FAIL(QV_ERROR_FORMAT, "the checkpoint has no tensor \"%s%s.%s\"",
                       qv_module_prefix(model, module), module->name,
                       part == QV_BIAS_PART ? "bias" : key_of(record->format, part));
    }
    return QV_OK;
}

/* A quantizer may have given the head a format of its own, and left the config tied. */
static void tie_head(qv_contents *contents) {
    qv_model *model = contents->model;
    qv_module *tokens = qv_find_module(model, QV_TOKENS_NAME, strlen(QV_TOKENS_NAME));
    qv_module *head = qv_find_module(model, QV_HEAD_NAME, strlen(QV_HEAD_NAME));
    qv_module_record *first = record_of(contents, tokens), *second = record_of(contents, head);
    model->config.tied = !first->listed || !second->listed || first->format == second->format;
    if (!model->config.tied) return;
    head->weight = tokens->weight;
    contents->twins[0] = first, contents->twins[1] = second;
}

static qv_status keep_formats(const qv_contents *contents) {
    qv_model *model = contents->model;
    for (size_t i = 0; i < model->module_count; i++)
        if (contents->records[i].format != QV_FLOAT)
            model->modules[i].weight->format = contents->records[i].format;
    for (size_t i = 0; i < model->module_count; i++) {
        const qv_module *module = &model->modules[i];
        const qv_module_record *record = &contents->records[i];
        if (!record->listed || record->format == module->weight->format) continue;
        return QV_FAIL(QV_ERROR_FORMAT,
                       "%s%s is %s, beside a layer in %s; q, k and v need one format, and so do "
                       "gate and up, and a block's experts",
                       qv_module_prefix(model, module), module->name,
                       qv_model_format_info(record->format)->name,
                       qv_model_format_info(module->weight->format)->name);
    }
    return QV_OK;
}

qv_status qv_settle_contents(qv_contents *contents) {
    qv_model *model = contents->model;
    contents->settled = true;
    if (model->config.tied) tie_head(contents);
    QV_TRY(expect_complete(contents, false));
    for (size_t i = 0; i < model->module_count; i++) {
        if (contents->records[i].format == QV_FLOAT) continue;
        model->format = contents->records[i].format;
        return keep_formats(contents);
    }
    if (qv_is_fourbit(model->format)) {
        qv_choose_fourbit_layers(model);
        return QV_OK;
    }
    for (size_t i = 0; i < model->parameter_count; i++) {
        qv_parameter *parameter = &model->parameters[i];
        if (parameter->kind == QV_PARAMETER_LINEAR || parameter->kind == QV_PARAMETER_TABLE)
            parameter->format = model->format;
    }
    return QV_OK;
}

static qv_text shape_text(int32_t rank, const int64_t *shape) {
    qv_text text = {""};
    for (int32_t i = 0; i < rank; i++) qv_append(&text, "%s%" PRId64, i ? ", " : "", shape[i]);
    return text;
}

static qv_status check_tensor(const qv_stored *tensor, const qv_destination *destination,
                              const qv_part_info *part) {
    const bool is_float = 1U << part->dtype & QV_ANY_FLOAT;
    if (is_float ? tensor->type > QV_BF16 : tensor->type != (int)part->dtype)
        return QV_FAIL(QV_ERROR_FORMAT, "tensor \"%.160s\" is %s; expected %s", tensor->name,
                       qv_element_name(tensor->type),
                       is_float ? "F32, F16 or BF16" : qv_element_name((int)part->dtype));
    const qv_parameter *parameter = destination->parameter;
    const int32_t rank =
        parameter->kind == QV_PARAMETER_VECTOR || part->extent == QV_PER_ROW ? 1 : 2;
    const int64_t shape[] = {destination->rows, rank == 2 ? parameter->k : 1, 1};
    const bool has_extra_axis = !is_float && tensor->rank == rank + 1; /* see file.h */
    if ((tensor->rank == rank || has_extra_axis) &&
        memcmp(tensor->shape, shape, (size_t)tensor->rank * sizeof *shape) == 0)
        return QV_OK;
    return QV_FAIL(QV_ERROR_FORMAT, "tensor \"%.160s\" has shape [%s]; config.json gives it [%s]",
                   tensor->name, shape_text(tensor->rank, tensor->shape).chars,
                   shape_text(rank, shape).chars);
}

qv_status qv_admit_tensor(qv_contents *contents, const qv_stored *tensor,
                          qv_destination *destination) {
    place found;
    QV_TRY(locate(contents, tensor->name, &found));
    *destination = (qv_destination){.part = found.part};
    if (!found.module || found.part == QV_LAYOUT_PART) return QV_OK;
    qv_module_record *record = found.record;
    const unsigned bit = 1U << found.part;
    if (record->arrived & bit)
        return QV_FAIL(QV_ERROR_FORMAT, "tensor \"%.160s\" is given twice", tensor->name);
    if (!(record->listed & bit) || (found.format != QV_FLOAT && found.format != record->format))
        return QV_FAIL(QV_ERROR_FORMAT, "tensor \"%.160s\" doesn't go with its layer's others",
                       tensor->name);
    record->arrived |= bit;

    const bool is_bias = found.part == QV_BIAS_PART;
    const qv_model_format stored = is_bias ? QV_FLOAT : record->format;
    qv_parameter *parameter = is_bias ? found.module->bias : found.module->weight;
    qv_module_record *const *twins = contents->twins;
    const bool has_twin =
        (record == twins[0] || record == twins[1]) && twins[0]->listed && twins[1]->listed;
    *destination = (qv_destination){.parameter = parameter,
                                    .part = is_bias ? 0 : found.part,
                                    .first_row = found.module->first_row,
                                    .rows = found.module->rows,
                                    .encodes = stored != parameter->format,
                                    .checksum = has_twin ? &record->checksum : NULL,
                                    .held_for = qv_is_fourbit(stored) ? found.module : NULL};
    if (destination->held_for) return qv_check_fourbit_tensor(tensor, found.module);
    const int64_t experts = contents->model->config.experts;
    if (found.module->naming == QV_BY_STACK && stored == QV_FLOAT && tensor->type <= QV_BF16 &&
        tensor->rank == 3 && tensor->shape[0] == experts &&
        tensor->shape[1] == destination->rows / experts && tensor->shape[2] == parameter->k)
        return QV_OK;
    return check_tensor(tensor, destination,
                        &qv_model_format_info(stored)->parts[destination->part]);
}

qv_status qv_expect_all_arrived(const qv_contents *contents) {
    QV_TRY(expect_complete(contents, true));
    qv_module_record *const *twins = contents->twins;
    if (!twins[0] || twins[0]->checksum == twins[1]->checksum) return QV_OK;
    return QV_FAIL(QV_ERROR_FORMAT, "config.json has tie_word_embeddings, but " QV_HEAD_NAME
                                    " differs from the embedding; set it to false to use both");
}
