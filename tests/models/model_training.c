/* A model's loss and gradients, and running and merging its adapter. */
#include "fixtures/tiny_training.h"
#include "reference/models.h"
#include "reference/slopes.h"

static const int32_t some_lengths[] = {7, 1, 2, 11, 0};

typedef struct batch_job {
    const tiny_model *tiny;
    qv_id_lists batch;
    const uint8_t *counted;
} batch_job;

static double mean_loss(const void *user) {
    const batch_job *job = user;
    double total = 0, count = 0;
    for (size_t i = 0, first = 0; i < job->batch.count; first += (size_t)job->batch.lengths[i++]) {
        const int32_t *ids = job->batch.ids + first;
        const matrix logits = reference_logits(job->tiny, ids, job->batch.lengths[i]);
        for (int32_t at = 1; at < job->batch.lengths[i]; at++) {
            if (job->counted && !job->counted[first + (size_t)at]) continue;
            total += reference_loss(logits, at - 1, ids[at]);
            count++;
        }
    }
    return total / count;
}

static void check_gradients(tiny_design design, const qv_adapter_options *adapter, size_t stride) {
    static const uint8_t counted[] = {1, 0, 0, 1, 1, 0, 0, 1, 0, 0, 0,
                                      1, 1, 0, 0, 0, 1, 1, 0, 1, 1};
    tiny_model *tiny = draw_model(design, QV_F32);
    qv_model *model = load_folder(&tiny->folder, "float");
    add_random_adapter(model, adapter, tiny);
    const batch_job job = {tiny, random_batch(some_lengths), design.tied ? NULL : counted};
    qv_loss_options options = qv_loss_defaults();
    options.counted = job.counted;
    const loss_and_gradients found = take_gradients(model, job.batch, &options, NULL);
    CHECK(found.loss.token_count == (job.counted ? 8 : 17));
    CHECK(fabs(found.loss.value / mean_loss(&job) - 1) < 1e-5);
    for (size_t i = (size_t)random_below((int64_t)stride); i < found.count; i += stride)
        CASE("parameter %zu", i)
            expect_slope("its gradient", found.gradients[i], reference_parameter(tiny, model, i),
                         (objective){mean_loss, &job}, 1e-4);
    expect_within("logits", logits_of(model, job.batch.ids, 7),
                  reference_logits(tiny, job.batch.ids, 7), 1e-4);
}

TEST_ON(ON_EACH_BACK_END, every_familys_gradients_are_those_of_float64) {
    const tiny_design designs[] = {tiny_llama, tiny_mistral, tiny_qwen2, tiny_qwen3};
    for (size_t i = 0; i < COUNT(designs); i++)
        CASE("%s", designs[i].type)
            check_gradients(designs[i], NULL, target.small ? 13 : i ? 3 : 1);
}

TEST_ON(ON_EACH_BACK_END, only_the_targets_are_adapted) {
    static const char *const targets[][2] = {{"layers.1.mlp.up_proj", "1.self_attn.k_proj"},
                                             {"model.layers.0.mlp.down_proj", "v_proj"}};
    for (size_t i = 0; i < COUNT(targets); i++)
        CASE("%s", targets[i][0]) {
            qv_adapter_options options = qv_adapter_defaults();
            options.rank = 3;
            options.target_count = 2;
            options.targets = targets[i];
            check_gradients(tiny_llama, &options, target.small ? 3 : 1);
        }
}

static qv_model *adapted_model(const char *format, float dropout) {
    qv_model *model = load_folder(&draw_model(tiny_qwen3, QV_F32)->folder, format);
    qv_adapter_options options = qv_adapter_defaults();
    options.dropout = dropout;
    add_random_adapter(model, &options, NULL);
    return model;
}

TEST(gradients_repeat_whatever_is_recomputed_and_on_any_threads) {
    qv_model *model = adapted_model("int8_rotated", 0);
    const qv_id_lists batch = random_batch((const int32_t[]){target.small ? 20 : 150, 9, 0});
    qv_loss_options options = qv_loss_defaults();
    use_threads(1);
    const loss_and_gradients first = take_gradients(model, batch, &options, NULL);
    CHECK(first.loss.value == loss_of(model, batch));
    options.recompute = QV_RECOMPUTE_ALWAYS;
    use_threads(5);
    count_allocations(); /* fills scratch with NaNs */
    const loss_and_gradients again = take_gradients(model, batch, &options, NULL);
    expect_same_loss(&again, &first);
}

TEST_ON(ON_EACH_BACK_END, chunks_and_accumulated_batches_give_the_whole_batchs_gradients) {
    qv_model *model = adapted_model("float", 0);
    const qv_id_lists batch = random_batch(some_lengths);
    const loss_and_gradients whole = take_gradients(model, batch, NULL, NULL);
    qv_loss_options options = qv_loss_defaults();
    options.chunk_tokens = 7;
    const loss_and_gradients chunked = take_gradients(model, batch, &options, NULL);
    options.divisor = whole.loss.token_count;
    /* The first batch is a single id, of which nothing counts. */
    loss_and_gradients summed =
        take_gradients(model, (qv_id_lists){batch.ids + 7, batch.lengths + 1, 1}, &options, NULL);
    options.accumulate = true;
    double total = summed.loss.value;
    total += take_gradients(model, (qv_id_lists){batch.ids, batch.lengths, 1}, &options, &summed)
                 .loss.value;
    total +=
        take_gradients(model, (qv_id_lists){batch.ids + 8, batch.lengths + 2, 2}, &options, &summed)
            .loss.value;
    CHECK(fabs(total / whole.loss.value - 1) < 1e-6 && fabs(chunked.loss.value / total - 1) < 1e-6);
    for (size_t i = 0; i < whole.count; i++) {
        expect_close("in chunks", chunked.gradients[i], to_matrix(whole.gradients[i]));
        expect_close("accumulated", summed.gradients[i], to_matrix(whole.gradients[i]));
    }
}

TEST_ON(ON_EACH_BACK_END, dropout_is_new_at_each_call_and_only_in_training) {
    qv_model *model = adapted_model("float", 0.2f);
    const qv_id_lists batch = random_batch(some_lengths);
    const double held_out = loss_of(model, batch);
    const double first = take_gradients(model, batch, NULL, NULL).loss.value;
    CHECK(first != held_out && take_gradients(model, batch, NULL, NULL).loss.value != first);
    CHECK(loss_of(model, batch) == held_out);
}

TEST_ON(ON_EACH_BACK_END, memory_follows_the_chunk_and_falls_with_recomputing) {
    qv_model *model = adapted_model("int8_rotated", 0);
    const int32_t lengths[] = {100, 100, 100, 100, 100, 100, 100, 100, 100, 100, 0};
    size_t peaks[3] = {0};
    for (int i = 0; i < 3; i++)
        CASE("run %d", i) {
            qv_loss_options options = qv_loss_defaults();
            options.chunk_tokens = 100;
            options.recompute = i == 2 ? QV_RECOMPUTE_ALWAYS : QV_RECOMPUTE_NEVER;
            const qv_id_lists batch =
                random_batch(i == 1 ? lengths + (target.small ? 7 : 0) : lengths + 9);
            const allocations *counter = count_allocations();
            take_gradients(model, batch, &options, NULL);
            peaks[i] = counter->peak_bytes;
        }
    CHECK(peaks[1] < peaks[0] + peaks[0] / 10 && peaks[2] < peaks[0] - peaks[0] / 10);
}

/* Trains a new model, and gives the share of its gain in loss that a merge keeps. */
static double kept_by_a_merge(const char *format) {
    qv_model *model = load_folder(&draw_model(tiny_llama, QV_F32)->folder, format);
    const qv_id_lists batch = random_batch((const int32_t[]){24, 0});
    const array *before = logits_of(model, batch.ids, 24);
    const double start = loss_of(model, batch);
    MUST(qv_model_add_adapter(context, model, NULL));
    const array *after = logits_of(model, batch.ids, 24);
    /* Without an adapter, a GPU sums an f32 gate's product for half the rows at a time. */
    if (target.cuda && !strcmp(format, "float"))
        expect_close("a new adapter's logits", after, to_matrix(before));
    else
        expect_same("a new adapter's logits", after, before);
    train(model, batch, 8, 1e-3);
    const double gain = start - loss_of(model, batch);
    EXPECT(gain > 1, "it gained %g", gain);
    RUN(qv_model_merge_adapter(context, model));
    CHECK(!qv_model_parameter(model, 0, NULL) && !qv_model_adapter_config(model));
    return (start - loss_of(model, batch)) / gain;
}

TEST_ON(ON_EACH_BACK_END, training_lowers_the_loss_and_a_merge_keeps_the_gain_in_every_format) {
    for (int format = -1; format < 0 || qv_format_describe((qv_format)format); format++) {
        const char *name = format < 0 ? "float" : qv_format_describe((qv_format)format)->name;
        CASE("%s", name) {
            /* On so few weights, what the noise of 4-bit steps costs varies much between models. */
            const int models = format >= QV_FORMAT_NF4 ? 8 : 1;
            const double least = format >= QV_FORMAT_NF4 ? 0.85 : 0.95;
            double kept = 0;
            for (int i = 0; i < models; i++)
                CASE("model %d", i) kept += kept_by_a_merge(name) / models;
            EXPECT(kept > least && kept < 1.05, "it kept %g of the gain", kept);
        }
    }
}

static qv_progress run_job(qv_inference *inference, qv_id_lists prompt) {
    qv_generate_options options = qv_generate_defaults();
    qv_progress progress = {.size = sizeof progress};
    options.max_new_tokens = 1;
    MUST(qv_inference_start_generate(inference, prompt, &options));
    while (!progress.done) MUST(qv_inference_step(context, inference, &progress));
    return progress;
}

TEST_ON(ON_EACH_BACK_END, the_cache_is_reused_only_while_the_adapter_stays_as_it_was) {
    qv_model *model = adapted_model("int8_rotated", 0);
    qv_inference *inference = new_inference(model, 0, 0);
    const qv_id_lists prompt = random_batch((const int32_t[]){12, 0});
    run_job(inference, prompt);
    CHECK(run_job(inference, prompt).ids_reused > 0);
    train(model, prompt, 1, 1e-6);
    CHECK(run_job(inference, prompt).ids_reused == 0);
    CHECK(run_job(inference, prompt).ids_reused > 0);
    MUST(qv_model_merge_adapter(context, model));
    CHECK(run_job(inference, prompt).ids_reused == 0);

    qv_progress progress = {.size = sizeof progress};
    MUST(qv_inference_start_generate(inference, prompt, NULL));
    MUST(qv_model_add_adapter(context, model, NULL));
    REFUSED(QV_ERROR_ARGUMENT, "changed", qv_inference_step(context, inference, &progress));
    CHECK(run_job(inference, prompt).token_count == 1);
}

static array *generated(qv_inference *inference, qv_id_lists prompt) {
    qv_generate_options options = qv_generate_defaults();
    qv_progress progress = {.size = sizeof progress};
    options.max_new_tokens = 12;
    options.stop_count = 0;
    array *ids = zeros(QV_I32, SHAPE(options.max_new_tokens));
    MUST(qv_inference_start_generate(inference, prompt, &options));
    for (int64_t count = 0; !progress.done;) {
        MUST(qv_inference_step(context, inference, &progress));
        if (progress.token_count > 0) set(ids, count++, progress.tokens->id);
    }
    return ids;
}

/* A GPU records the step that makes tokens, with the adapter's addresses in it. */
TEST_ON(ON_EACH_BACK_END, an_inference_follows_each_change_of_the_adapter) {
    qv_model *model = load_folder(&draw_model(tiny_llama, QV_F32)->folder, NULL);
    qv_inference *inference = new_inference(model, 0, 0);
    const qv_id_lists prompt = random_batch((const int32_t[]){12, 0});
    const array *before = generated(inference, prompt);
    static const char *const changes[] = {"added", "trained", "removed", "added again", "merged"};
    for (size_t i = 0; i < COUNT(changes); i++) {
        if (i == 0 || i == 3) add_random_adapter(model, NULL, NULL);
        if (i == 1) train(model, prompt, 3, 1e-2);
        if (i == 2) MUST(qv_model_remove_adapter(model));
        if (i == 4) MUST(qv_model_merge_adapter(context, model));
        const array *after = generated(inference, prompt);
        expect_same(changes[i], after, generated(new_inference(model, 0, 0), prompt));
        CHECK(i == 4 || memcmp(after->data, before->data, after->bytes) != 0);
        before = after;
    }
}

/* Stands for another thread: it is called in the middle of a call on the model. */
static void try_to_remove(void *model, int32_t workers, void (*work)(void *job, int32_t worker),
                          void *job) {
    CHECK(qv_model_remove_adapter(model) == QV_ERROR_ARGUMENT && strstr(qv_last_error(), "thread"));
    while (workers--) work(job, workers);
}

TEST_ON(ON_ONE_CPU_TIER, a_model_in_use_keeps_its_adapter) {
    qv_model *model = adapted_model("int8_rotated", 0);
    const qv_id_lists batch = random_batch((const int32_t[]){64, 0});
    const double loss = loss_of(model, batch);
    qv_context_options options = target.options;
    options.threads = 2;
    options.parallel_for = (qv_parallel_for){.run = try_to_remove, .user = model};
    use_context(&options);
    CHECK(loss_of(model, batch) == loss);
    RUN(qv_model_remove_adapter(model));
}

TEST_ON(ON_EACH_BACK_END, bad_training_input_is_refused) {
    qv_model *model = load_folder(&draw_model(tiny_llama, QV_F32)->folder, NULL);
    const qv_id_lists batch = random_batch(some_lengths);
    qv_loss loss = {.size = sizeof loss};
    qv_tensor *gradients[TINY_MATRICES] = {NULL};
#define WITH_GRAD(batch, count)                                                                    \
    qv_model_loss_with_grad(context, model, batch, NULL, &loss, gradients, count)
    REFUSED(QV_ERROR_ARGUMENT, "adapter", WITH_GRAD(batch, 0));
    REFUSED(QV_ERROR_ARGUMENT, "adapter", qv_model_merge_adapter(context, model));
    const qv_adapter_options wrong[] = {
        {sizeof *wrong, 0, 16, 0, 0, 0, NULL, NULL},
        {sizeof *wrong, 8, NAN, 0, 0, 0, NULL, NULL},
        {sizeof *wrong, 8, 16, 1, 0, 0, NULL, NULL},
        {sizeof *wrong, 8, 16, 0, 0, 2, (const char *[]){"q_proj", "proj"}, NULL},
        {sizeof *wrong, 8, 16, 0, 0, 1, (const char *[]){"lm_head"}, NULL}};
    const char *const causes[] = {"rank", "alpha", "dropout", "proj", "lm_head"};
    for (size_t i = 0; i < COUNT(wrong); i++)
        REFUSED(QV_ERROR_ARGUMENT, causes[i], qv_model_add_adapter(context, model, &wrong[i]));
    REFUSED(QV_ERROR_ARGUMENT, "encoder",
            qv_model_add_adapter(context, load_folder(&draw_model(tiny_bert, QV_F32)->folder, NULL),
                                 NULL));

    RUN(qv_model_add_adapter(context, model, NULL));
    REFUSED(QV_ERROR_ARGUMENT, "already", qv_model_add_adapter(context, model, NULL));
    for (size_t i = 0; i < TINY_MATRICES; i++) gradients[i] = in(parameter_values(model, i));
    REFUSED(QV_ERROR_ARGUMENT, "gradients", WITH_GRAD(batch, 3));
    const int32_t ids[] = {3, TINY_VOCABULARY}, one = 1, two = 2;
    REFUSED(QV_ERROR_ARGUMENT, "vocabulary",
            WITH_GRAD(((qv_id_lists){ids, &two, 1}), TINY_MATRICES));
    REFUSED(QV_ERROR_ARGUMENT, "counts", WITH_GRAD(((qv_id_lists){ids, &one, 1}), TINY_MATRICES));
    gradients[0] = qv_model_parameter(model, 0, NULL);
    REFUSED(QV_ERROR_ARGUMENT, "own", WITH_GRAD(batch, TINY_MATRICES));
    gradients[0] = gradients[1];
    REFUSED(QV_ERROR_SHAPE, "gradient", WITH_GRAD(batch, TINY_MATRICES));
#undef WITH_GRAD
    MUST(qv_tensor_copy(context, in(filled(QV_F32, parameter_values(model, 5)->shape, NAN)),
                        qv_model_parameter(model, 5, NULL)));
    REFUSED(QV_ERROR_ARGUMENT, "NaN", qv_model_merge_adapter(context, model));
}

/* Without care, f16 would lose the gradients that a large divisor leaves. */
TEST_ON(ON_GPUS, gradients_in_16_bits_are_those_of_f32_for_any_divisor) {
    for (qv_dtype dtype = QV_F16; dtype <= QV_BF16; dtype++)
        CASE("%s", qv_dtype_name(dtype)) {
            const tiny_model *tiny = draw_model(tiny_qwen3, dtype);
            qv_model *model = load_folder(&tiny->folder, "float");
            const tiny_folder widened = with_config(tiny, "\"dtype\": \"float32\"");
            qv_model *wide = load_folder(&widened, "float");
            CHECK(describe_model(model).dtype == dtype && describe_model(wide).dtype == QV_F32);
            add_random_adapter(model, NULL, NULL);
            MUST(qv_model_add_adapter(context, wide, NULL));
            for (size_t i = 0; i < TINY_MATRICES; i++)
                MUST(qv_tensor_copy(context, qv_model_parameter(model, i, NULL),
                                    qv_model_parameter(wide, i, NULL)));
            const qv_id_lists batch = random_batch((const int32_t[]){70, 9, 0});
            qv_loss_options options = qv_loss_defaults();
            options.divisor = 1 << 24;
            const loss_and_gradients found = take_gradients(model, batch, &options, NULL);
            const loss_and_gradients wanted = take_gradients(wide, batch, &options, NULL);
            for (size_t i = 0; i < wanted.count; i++)
                expect_within("a gradient", found.gradients[i], to_matrix(wanted.gradients[i]),
                              8 * error_bound(dtype)); /* of a chain of layers, there and back */
        }
}
