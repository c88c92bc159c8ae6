/* sentence-transformers' files, which say how an encoder's rows become one embedding. */
#include <string.h>

#include "files/keys.h"
#include "models/config/config.h"

static qv_status expect_module(const qv_value *module, const char *wanted) {
    const char *type = "";
    QV_TRY(qv_expect_setting(module, "type"));
    QV_TRY(qv_read_string(module, "type", &type));
    if (wanted && qv_after_prefix(type, "sentence_transformers.") &&
        strcmp(strrchr(type, '.') + 1, wanted) == 0)
        return QV_OK;
    const qv_status status = qv_not_implemented(qv_setting(module, "type"));
    qv_suffix_error(" in that place; it runs Transformer, Pooling and optionally Normalize");
    return status;
}

qv_status qv_read_modules(const qv_value *root, qv_model_config *config) {
    const qv_value *encoder = root->first, *pooling = encoder ? encoder->next : NULL;
    if (!pooling) return QV_FAIL(QV_ERROR_FORMAT, "it lists no Pooling module");
    QV_TRY(expect_module(encoder, "Transformer"));
    QV_TRY(qv_expect_usual(encoder, "path", "\"\""));
    QV_TRY(expect_module(pooling, "Pooling"));
    QV_TRY(qv_expect_setting(pooling, "path"));
    const qv_value *path = qv_setting(pooling, "path");
    QV_TRY(qv_expect_file_name(path));
    qv_append(&config->pooling_file, "%s/config.json", path->string);
    const qv_value *last = pooling->next;
    config->normalize = last;
    if (last) QV_TRY(expect_module(last, "Normalize"));
    return last && last->next ? expect_module(last->next, NULL) : QV_OK;
}

/* Older files have a boolean for each mode. */
static qv_status read_pooling_flags(const qv_value *root, int *pooling) {
    static const qv_choice flags[] = {{"mean_tokens", QV_POOLING_MEAN},
                                      {"cls_token", QV_POOLING_FIRST},
                                      {"max_tokens", QV_POOLING_MAX},
                                      {"lasttoken", QV_POOLING_LAST},
                                      {0}};
    const qv_value *chosen = NULL;
    for (const qv_value *member = root->first; member; member = member->next) {
        const char *mode = qv_after_prefix(member->key, "pooling_mode_");
        if (!mode || member->kind == QV_NULL) continue;
        if (member->kind != QV_BOOLEAN) return qv_refuse_value(member, "true or false");
        if (member->number == 0) continue;
        const qv_choice *flag = flags;
        while (flag->name && strcmp(flag->name, mode) != 0) flag++;
        if (!flag->name) return qv_not_implemented(member);
        if (chosen)
            return QV_FAIL(QV_ERROR_FORMAT, "%s and %s are both true; Quaver pools in one way",
                           chosen->key, member->key);
        chosen = member;
        *pooling = flag->value;
    }
    return QV_OK;
}

qv_status qv_read_pooling(const qv_value *root, qv_model_config *config) {
    static const qv_choice modes[] = {{"mean", QV_POOLING_MEAN},
                                      {"cls", QV_POOLING_FIRST},
                                      {"max", QV_POOLING_MAX},
                                      {"lasttoken", QV_POOLING_LAST},
                                      {0}};
    const qv_value *mode = qv_setting(root, "pooling_mode");
    if (mode && mode->kind == QV_LIST && mode->first && !mode->first->next) mode = mode->first;
    int pooling = QV_POOLING_MEAN;
    QV_TRY(mode ? qv_choose(mode, modes, &pooling) : read_pooling_flags(root, &pooling));
    config->pooling = (qv_pooling)pooling;
    return QV_OK;
}

static qv_status read_text_length(const qv_value *root, const char *key, qv_model_config *config) {
    double length = 0;
    QV_TRY(qv_read_number(root, key, 1, &length));
    config->text_length = length < config->context ? (int32_t)length : config->context;
    return QV_OK;
}

qv_status qv_read_sentence_config(const qv_value *root, qv_model_config *config) {
    QV_TRY(qv_expect_usual(root, "transformer_task", "\"feature-extraction\""));
    QV_TRY(qv_expect_usual(root, "module_output_name", "\"token_embeddings\""));
    QV_TRY(qv_expect_usual(root, "processing_kwargs", "{}"));
    if (qv_setting(qv_setting(root, "modality_config"), "message"))
        return QV_FAIL(QV_ERROR_FORMAT, "modality_config has \"message\", which puts each text "
                                        "through a chat template; Quaver doesn't implement that");
    QV_TRY(qv_read_flag(root, "do_lower_case", &config->lower_case));
    return read_text_length(root, "max_seq_length", config);
}

qv_status qv_read_sentence_prompts(const qv_value *root, qv_model_config *config) {
    (void)config;
    QV_TRY(qv_expect_usual(root, "truncate_dim", "null"));
    return qv_expect_usual(root, "default_prompt_name", "null");
}

qv_status qv_read_tokenizer_limit(const qv_value *root, qv_model_config *config) {
    return read_text_length(root, "model_max_length", config);
}
