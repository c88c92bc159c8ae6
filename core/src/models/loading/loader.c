/* The loader: which files a model needs, in what order, and what is done with each. */
#include <stdlib.h>

#include "models/loading/fourbit.h"
#include "models/loading/parameters.h"
#include "models/loading/stream.h"

typedef enum stage {
    CONFIG,
    ADAPTER,
    GENERATION,
    MODULES,
    POOLING,
    SENTENCE_CONFIG,
    SENTENCE_PROMPTS,
    TOKENIZER_CONFIG,
    WEIGHTS,
    INDEX,
    SHARD,
    LOADED,
    CLOSED /* by a failure, or by handing the model over */
} stage;

/* transformers applies an adapter that lies beside the weights, so ignoring it would be wrong. */
static qv_status refuse_adapter(const qv_value *root, qv_model_config *config) {
    (void)root, (void)config;
    return QV_FAIL(QV_ERROR_FORMAT, "an adapter lies beside the weights; move it to a folder of "
                                    "its own, load the model, and then load the adapter");
}

static const struct {
    const char *name; /* NULL where an earlier file gives it */
    bool optional;
    qv_config_reader *read; /* of a file that the model keeps, for saving */
} files[CLOSED + 1] = {
    [CONFIG] = {"config.json", false, qv_read_model_config},
    [ADAPTER] = {QV_ADAPTER_CONFIG_FILE, true, refuse_adapter},
    [GENERATION] = {"generation_config.json", true, qv_read_end_tokens},
    [MODULES] = {"modules.json", true, qv_read_modules},
    [POOLING] = {NULL, false, qv_read_pooling},
    [SENTENCE_CONFIG] = {"sentence_bert_config.json", true, qv_read_sentence_config},
    [SENTENCE_PROMPTS] = {"config_sentence_transformers.json", true, qv_read_sentence_prompts},
    [TOKENIZER_CONFIG] = {"tokenizer_config.json", true, qv_read_tokenizer_limit},
    [WEIGHTS] = {QV_WEIGHTS_FILE, true, NULL},
    [INDEX] = {QV_INDEX_FILE, false, NULL},
};

struct qv_model_loader {
    qv_model *model;
    qv_device device; /* of its context */
    stage stage;
    bool was_fed; /* with some of the wanted file */
    bool config_names_dtype;
    qv_builder text;
    qv_contents contents;
    qv_tensor_stream stream;
    qv_value *index;
    const char **shards; /* each tensor's, sorted; they lie in the index */
    size_t shard_count, next_shard;
};

static qv_status find_format(const char *name, qv_model_format *format) {
    qv_text known = {""};
    const qv_format_info *info;
    for (*format = QV_FLOAT; (info = qv_model_format_info(*format)); ++*format) {
        if (strcmp(name, info->name) == 0) return QV_OK;
        qv_append(&known, "%s%s", *format == QV_FLOAT ? "" : ", ", info->name);
    }
    return QV_FAIL(QV_ERROR_ARGUMENT, "format is \"%.40s\"; expected one of %s", name, known.chars);
}

qv_status qv_model_loader_create(qv_context *context, const qv_model_options *options,
                                 qv_model_loader **loader) {
    qv_model_options chosen = qv_model_defaults();
    qv_model_format format = QV_FORMAT_INT8_ROTATED;
    QV_TRY(qv_require("context", context));
    QV_TRY(qv_require("loader", (const void *)loader));
    QV_TRY(qv_read_struct("options", options, &chosen, sizeof chosen));
    if (chosen.format) QV_TRY(find_format(chosen.format, &format));
    qv_model_loader *made = calloc(1, sizeof *made);
    qv_model *model = made ? calloc(1, sizeof *model) : NULL;
    if (!model) {
        free(made);
        return QV_FAIL(QV_ERROR_MEMORY, "no memory for a model's handle");
    }
    atomic_init(&model->references, 1);
    made->device = model->device = context->device;
    model->format = format;
    made->model = model;
    *loader = made;
    return QV_OK;
}

void qv_model_loader_destroy(qv_model_loader *loader) {
    if (!loader) return;
    qv_model_destroy(loader->model);
    qv_clear_stream(&loader->stream);
    free(loader->text.chars);
    qv_clear_contents(&loader->contents);
    free(loader->index);
    free((void *)loader->shards);
    free(loader);
}

const char *qv_model_loader_wanted(const qv_model_loader *loader) {
    if (!loader) return NULL;
    if (loader->stage == POOLING) return loader->model->config.pooling_file.chars;
    return loader->stage == SHARD ? loader->shards[loader->next_shard] : files[loader->stage].name;
}

static stage after_shard(qv_model_loader *loader) {
    const char *ended = loader->shards[loader->next_shard];
    while (++loader->next_shard < loader->shard_count)
        if (strcmp(loader->shards[loader->next_shard], ended) != 0) return SHARD;
    return LOADED;
}

static stage next_stage(qv_model_loader *loader, bool found) {
    const qv_model_config *config = &loader->model->config;
    switch (loader->stage) {
    case ADAPTER:
        return config->is_decoder ? GENERATION : MODULES;
    case GENERATION:
        return WEIGHTS;
    case MODULES:
        return found ? POOLING : TOKENIZER_CONFIG;
    case SENTENCE_PROMPTS:
        return config->text_length > 0 ? WEIGHTS : TOKENIZER_CONFIG;
    case WEIGHTS:
        return found ? LOADED : INDEX;
    case SHARD:
        return after_shard(loader);
    default:
        return loader->stage + 1;
    }
}

static bool wants_weights(const qv_model_loader *loader) {
    return loader->stage == WEIGHTS || loader->stage == SHARD;
}

static qv_status expect_open(const qv_model_loader *loader, bool wants_file) {
    QV_TRY(qv_require("loader", loader));
    if (loader->stage == CLOSED)
        return QV_FAIL(QV_ERROR_ARGUMENT, "the loader has failed or finished already");
    if (wants_file == (loader->stage != LOADED)) return QV_OK;
    return wants_file ? QV_FAIL(QV_ERROR_ARGUMENT, "the loader wants no more files")
                      : QV_FAIL(QV_ERROR_ARGUMENT, "the loader still wants %s",
                                qv_model_loader_wanted(loader));
}

static qv_status expect_its_device(const qv_context *context, const qv_model_loader *loader) {
    QV_TRY(qv_require("context", context));
    if (qv_computed_together(context->device, loader->device)) return QV_OK;
    return QV_FAIL(QV_ERROR_DEVICE, "the context is of %s; expected %s, as the loader's was",
                   qv_device_text(context->device).chars, qv_device_text(loader->device).chars);
}

/* A failure names the file, and closes the loader. */
static qv_status report(qv_model_loader *loader, qv_status status) {
    if (status == QV_OK) return QV_OK;
    qv_prefix_error("%s: ", qv_model_loader_wanted(loader));
    loader->stage = CLOSED;
    return status;
}

static qv_status feed_text(qv_builder *text, const void *piece, size_t bytes) {
    if (bytes > QV_MAX_SETTINGS_BYTES - text->length)
        return QV_FAIL(QV_ERROR_FORMAT, "the file is over the limit of %d MiB",
                       QV_MAX_SETTINGS_BYTES >> 20);
    qv_build_bytes(text, piece, bytes);
    return qv_built(text);
}

qv_status qv_model_loader_feed(qv_context *context, qv_model_loader *loader, const void *piece,
                               size_t bytes) {
    QV_TRY(expect_open(loader, true));
    QV_TRY(expect_its_device(context, loader));
    if (bytes == 0) return QV_OK;
    QV_TRY(qv_require("piece", piece));
    loader->was_fed = true;
    return report(loader, wants_weights(loader) ? qv_feed_stream(context, &loader->contents,
                                                                 &loader->stream, piece, bytes)
                                                : feed_text(&loader->text, piece, bytes));
}

static qv_status read_index(qv_model_loader *loader) {
    QV_TRY(qv_parse_settings(loader->text.chars, loader->text.length, QV_OBJECT, &loader->index));
    QV_TRY(qv_expect_setting(loader->index, "weight_map"));
    const qv_value *map = qv_setting(loader->index, "weight_map");
    if (map->kind != QV_OBJECT || !map->first) return qv_refuse_value(map, "each tensor's file");
    size_t count = 0;
    for (const qv_value *entry = map->first; entry; entry = entry->next) count++;
    loader->shards = (const char **)calloc(count, sizeof *loader->shards);
    if (!loader->shards) return QV_FAIL(QV_ERROR_MEMORY, "no memory for the list of shards");
    for (const qv_value *entry = map->first; entry; entry = entry->next) {
        QV_TRY(qv_expect_file_name(entry));
        QV_TRY(qv_list_tensor(&loader->contents, entry->key));
        loader->shards[loader->shard_count++] = entry->string;
    }
    qsort((void *)loader->shards, count, sizeof *loader->shards, qv_compare_names);
    return qv_settle_contents(&loader->contents);
}

static qv_status read_settings(qv_model_loader *loader) {
    qv_model *model = loader->model;
    qv_text_file *file = &model->text_files[model->text_file_count++];
    qv_append(&file->name, "%s", qv_model_loader_wanted(loader));
    file->text = loader->text;
    loader->text = (qv_builder){0};
    qv_value *root;
    QV_TRY(qv_parse_settings(file->text.chars, file->text.length,
                             loader->stage == MODULES ? QV_LIST : QV_OBJECT, &root));
    const qv_status status = files[loader->stage].read(root, &model->config);
    free(root);
    if (status != QV_OK || loader->stage != CONFIG) return status;
    loader->config_names_dtype = model->config.has_dtype;
    QV_TRY(qv_lay_out_model(model));
    return qv_start_contents(&loader->contents, model);
}

qv_status qv_model_loader_end_file(qv_model_loader *loader) {
    QV_TRY(expect_open(loader, true));
    QV_TRY(report(loader, wants_weights(loader)    ? qv_end_stream(&loader->stream)
                          : loader->stage == INDEX ? read_index(loader)
                                                   : read_settings(loader)));
    qv_clear_stream(&loader->stream);
    loader->was_fed = false;
    loader->stage = next_stage(loader, true);
    return QV_OK;
}

qv_status qv_model_loader_skip(qv_model_loader *loader) {
    QV_TRY(expect_open(loader, true));
    if (loader->was_fed)
        return report(loader, QV_FAIL(QV_ERROR_ARGUMENT, "it can't be skipped once it was fed"));
    if (loader->stage == INDEX) {
        loader->stage = WEIGHTS;
        return report(loader, QV_FAIL(QV_ERROR_FORMAT,
                                      "the model has no such file, nor an index of shards; "
                                      "weights in other formats, as .bin and .gguf, aren't read"));
    }
    if (!files[loader->stage].optional)
        return report(loader, QV_FAIL(QV_ERROR_FORMAT, "the model has no such file, and needs it"));
    loader->stage = next_stage(loader, false);
    return QV_OK;
}

/* Adds to the text of config.json what a saved copy's tensors wouldn't say. */
static qv_status complete_config(const qv_model_loader *loader) {
    qv_model *model = loader->model;
    static const char *const dtypes[] = {
        [QV_F32] = "float32", [QV_F16] = "float16", [QV_BF16] = "bfloat16"};
    qv_builder *text = &model->text_files[0].text;
    text->length = (size_t)(strrchr(text->chars, '}') - text->chars);
    while (strchr(" \t\r\n", text->chars[text->length - 1])) text->length--;
    const size_t mark =
        (size_t)(strchr(text->chars, '{') - text->chars); /* transformers takes no BOM */
    memmove(text->chars, text->chars + mark, text->length -= mark);
    text->chars[text->length] = '\0';
    if (!loader->config_names_dtype)
        qv_build(text, ",\n  \"dtype\": \"%s\"", dtypes[model->config.dtype]);
    if (qv_is_fourbit(model->format))
        qv_describe_fourbit(model, text);
    else if (model->format != QV_FLOAT && !model->config.has_quantization)
        qv_build(text,
                 ",\n  \"quantization_config\": {\"quant_method\": \"quaver\", \"format\": \"%s\"}",
                 qv_model_format_info(model->format)->name);
    qv_build(text, "\n}\n");
    return qv_built(text);
}

qv_status qv_model_loader_finish(qv_context *context, qv_model_loader *loader, qv_model **model) {
    QV_TRY(expect_open(loader, false));
    QV_TRY(expect_its_device(context, loader));
    QV_TRY(qv_require("model", (const void *)model));
    loader->stage = CLOSED;
    QV_TRY(qv_expect_all_arrived(&loader->contents));
    QV_TRY(complete_config(loader));
    QV_TRY(qv_complete_model(context, loader->model));
    *model = loader->model;
    loader->model = NULL;
    return QV_OK;
}
