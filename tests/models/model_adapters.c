/* An adapter to and from PEFT's files. */
#include <stdio.h>

#include "fixtures/saved_file.h"
#include "fixtures/tiny_training.h"
#include "reference/models.h"

static qv_file *adapter_weights(const qv_model *model) {
    qv_writer *writer = new_writer();
    MUST(qv_writer_add_adapter(writer, model));
    return reopen(writer);
}

static qv_status read_text(qv_model *model, const char *config, const qv_file *weights) {
    return qv_model_read_adapter(context, model, config, strlen(config), weights);
}

static qv_status read_with(qv_model *model, const char *members, const qv_file *weights) {
    char config[400];
    (void)snprintf(config, sizeof config, "{\"peft_type\": \"LORA\", \"lora_alpha\": 16, %s}",
                   members);
    return read_text(model, config, weights);
}

TEST_ON(ON_EACH_BACK_END, a_run_goes_on_from_its_files_to_the_same_bits) {
    const tiny_model *tiny = draw_model(tiny_qwen2, QV_F32);
    qv_model *model = load_folder(&tiny->folder, NULL), *resumed = load_folder(&tiny->folder, NULL);
    const qv_id_lists batch = random_batch((const int32_t[]){9, 5, 0});
    const qv_adapter_options options = {
        sizeof options, 5, 7.3f, 0.1f, 42, 2, (const char *[]){"v_proj", "1.mlp.up_proj"},
        "a/\"base\""};
    add_random_adapter(model, &options, NULL);
    train(model, batch, 2, 1e-3);
    const qv_file *weights = adapter_weights(model);
    RUN(read_text(resumed, qv_model_adapter_config(model), weights));
    CHECK(!strcmp(qv_model_adapter_config(resumed), qv_model_adapter_config(model)));
    const loss_and_gradients wanted = take_gradients(model, batch, NULL, NULL);
    const loss_and_gradients found = take_gradients(resumed, batch, NULL, NULL);
    expect_same_loss(&found, &wanted);

    CASE("over an adapter that has trained on, into its tensors") {
        const qv_tensor *parameter = qv_model_parameter(resumed, 1, NULL);
        train(resumed, batch, 1, 1e-2);
        RUN(read_text(resumed, qv_model_adapter_config(model), weights));
        CHECK(qv_model_parameter(resumed, 1, NULL) == parameter);
        const loss_and_gradients again = take_gradients(resumed, batch, NULL, NULL);
        expect_same_loss(&again, &wanted);
    }
    MUST(qv_model_remove_adapter(resumed));
    MUST(qv_model_add_adapter(context, resumed, NULL));
    REFUSED(QV_ERROR_ARGUMENT, "already",
            read_text(resumed, qv_model_adapter_config(model), weights));
    REFUSED(QV_ERROR_ARGUMENT, "adapter", qv_writer_add_model(new_writer(), model));
}

TEST_ON(ON_EACH_BACK_END, the_config_gives_each_layers_scale) {
    tiny_model *tiny = draw_model(tiny_llama, QV_F32);
    qv_model *model = load_folder(&tiny->folder, "float");
    add_random_adapter(model, NULL, tiny);
    const int32_t *ids = random_ids(6);
    RUN(read_text(
        model,
        "\xEF\xBB\xBF{\"peft_type\": \"LORA\", \"use_rslora\": true, \"lora_alpha\": 4,\r\n"
        "\"bias\": \"none\", \"use_dora\": false, \"loftq_config\": {}, \"later\": null,"
        "\"target_modules\": \".*_proj\", \"alpha_pattern\": {\"proj\": 99,"
        "\"^model\\\\.layers.1.mlp.up_proj$\": 1, \"up_proj\": 9}}\r\n",
        adapter_weights(model)));
    CHECK(qv_model_adapter_config(model)[0] == '{');
    for (int i = 0; i < TINY_LAYERS * QV_BLOCK_LAYERS; i++) {
        const char *name = tiny_linear_names[i % QV_BLOCK_LAYERS];
        const double alpha = !strstr(name, "up_proj") ? 4 : i < QV_BLOCK_LAYERS ? 9 : 1;
        adapter_of(tiny, tiny_tensor(tiny, "model.layers.%d.%s.weight", i / QV_BLOCK_LAYERS, name))
            ->scale = alpha / sqrt(8);
    }
    expect_within("logits", logits_of(model, ids, 6), reference_logits(tiny, ids, 6), 1e-4);
}

static qv_file *weights_of(const char *const *names, array *const *values, size_t count) {
    qv_writer *writer = new_writer();
    for (size_t i = 0; i < count; i++) MUST(qv_writer_add(writer, names[i], in(values[i])));
    return reopen(writer);
}

TEST_ON(ON_EACH_BACK_END, what_is_not_implemented_or_does_not_fit_is_refused_by_name) {
    static const char *const configs[][2] = {
        {"\"peft_type\": \"IA3\"", "IA3"},
        {"\"task_type\": \"SEQ_CLS\"", "SEQ_CLS"},
        {"\"use_dora\": true", "use_dora"},
        {"\"bias\": \"all\"", "bias"},
        {"\"lora_bias\": true", "lora_bias"},
        {"\"modules_to_save\": [\"lm_head\"]", "modules_to_save"},
        {"\"layer_replication\": [[0, 2]]", "layer_replication"},
        {"\"init_lora_weights\": \"pissa_niter_4\"", "init_lora_weights"},
        {"\"a_later_feature\": 1", "a_later_feature"},
        {"\"alpha_pattern\": {\".*q_proj\": 2}", "alpha_pattern"},
        {"\"lora_dropout\": 1", "lora_dropout"},
        {"\"r\": 4", "lora_A"},
        {"\"r\": ", "malformed"},
        {"\"target_modules\": [\"q_proj\"]", "layers.1.self_attn.q_proj"}};
    static const char *const names[] = {
        "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight",
        "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight",
        "base_model.model.lm_head.lora_A.weight"};
    array *values[] = {gaussian(QV_BF16, SHAPE(8, TINY_WIDTH), 1),
                       gaussian(QV_F16, SHAPE(64, 8), 1), zeros(QV_F32, SHAPE(8, TINY_WIDTH))};
    qv_model *model = load_folder(&draw_model(tiny_llama, QV_F32)->folder, NULL);
    const qv_file *right = weights_of(names, values, 2);
    for (size_t i = 0; i < COUNT(configs); i++)
        REFUSED(QV_ERROR_FORMAT, configs[i][1], read_with(model, configs[i][0], right));
    REFUSED(QV_ERROR_FORMAT, "tensors", read_with(model, "\"r\": 8", weights_of(names, values, 0)));
    REFUSED(QV_ERROR_FORMAT, "lora_B", read_with(model, "\"r\": 8", weights_of(names, values, 1)));
    REFUSED(QV_ERROR_FORMAT, "lm_head", read_with(model, "\"r\": 8", weights_of(names, values, 3)));
    CHECK(!qv_model_parameter(model, 0, NULL));
    RUN(read_with(model, "\"r\": 2, \"rank_pattern\": {\"q_proj\": 8}", right));
    expect_equal("A", parameter_values(model, 0), to_matrix(values[0]));
    expect_equal("B", parameter_values(model, 1), to_matrix(values[1]));
}
