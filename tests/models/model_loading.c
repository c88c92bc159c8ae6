/* Loading and saving whole models, and running out of memory on the way. */
#include "fixtures/saved_file.h"
#include "fixtures/tiny_model.h"

enum { ID_COUNT = 11 };

TEST(pieces_of_any_size_give_the_same_model) {
    const tiny_model *tiny = draw_model(tiny_qwen2, QV_BF16);
    const int32_t *ids = random_ids(ID_COUNT);
    const array *wanted = logits_of(load_folder(&tiny->folder, NULL), ids, ID_COUNT);
    const size_t sizes[] = {1, 7, 4099, 1 << 30};
    for (size_t i = 0; i < COUNT(sizes); i++)
        CASE("%zu bytes", sizes[i]) {
            qv_model *model = NULL;
            MUST(try_loading(&tiny->folder, NULL, sizes[i], &model));
            expect_same("logits", logits_of(keep_model(model), ids, ID_COUNT), wanted);
        }
}

static tiny_folder saved_in_memory(const qv_model *model) {
    qv_writer *writer = new_writer();
    MUST(qv_writer_add_model(writer, model));
    const array *weights = serialize(writer);
    tiny_folder folder = {{{"model.safetensors", weights->data, weights->bytes}}};
    const char *name, *text;
    for (size_t i = 0; (name = qv_model_text_file(model, i, &text)); i++)
        folder.files[i + 1] = (tiny_file){name, text, strlen(text)};
    return folder;
}

TEST(a_saved_model_keeps_its_format_and_bits) {
    const char *const formats[] = {"int8_rotated", "int8", "float", "nf4", "fp4"};
    const tiny_design designs[] = {tiny_llama, tiny_qwen2};
    for (size_t i = 0; i < COUNT(formats) * COUNT(designs); i++)
        CASE("%s in %s", designs[i % 2].type, formats[i / 2]) {
            const qv_model *model =
                load_folder(&draw_model(designs[i % 2], QV_F16)->folder, formats[i / 2]);
            const tiny_folder saved = saved_in_memory(model);
            const qv_model *again = load_folder(&saved, "float");
            const qv_model_info before = describe_model(model), after = describe_model(again);
            CHECK(strcmp(after.format, formats[i / 2]) == 0 && after.dtype == before.dtype);
            CHECK(after.weight_bytes == before.weight_bytes);
            CHECK(after.stop_count == 1 && *after.stop == TINY_END_TOKEN);
            const int32_t *ids = random_ids(ID_COUNT);
            expect_same("logits", logits_of(again, ids, ID_COUNT), logits_of(model, ids, ID_COUNT));
        }
}

TEST_ON(ON_ONE_TARGET, bad_files_are_refused_by_name) {
    const tiny_model *tiny = draw_model(tiny_llama, QV_F32);
    const char *const configs[][2] = {
        {"\"model_type\": \"mamba\"", "mamba"},
        {"\"hidden_act\": \"relu\"", "hidden_act"},
        {"\"num_hidden_layers\": 1e9", "num_hidden_layers"},
        {"\"rope_scaling\": {\"type\": \"longrope\"}", "longrope"},
        {"\"tie_word_embeddings\": false", "lm_head.weight"},
        {"\"intermediate_size\": 73", "73"},
        {"\"mlp_bias\": true", "model.layers.0.mlp.down_proj.bias"},
        {"\"a\": [1,]", "config.json"},
    };
    qv_model *model = NULL;
    for (size_t i = 0; i < COUNT(configs); i++)
        CASE("%s", configs[i][0]) {
            const tiny_folder folder = with_config(tiny, configs[i][0]);
            REFUSED(QV_ERROR_FORMAT, configs[i][1], try_loading(&folder, NULL, 999, &model));
        }
    const size_t cuts[] = {3, 8, 9, 200, tiny->folder.files[1].bytes - 1};
    for (size_t i = 0; i < COUNT(cuts); i++)
        CASE("cut at %zu", cuts[i]) {
            tiny_folder folder = tiny->folder;
            folder.files[1].bytes = cuts[i];
            REFUSED(QV_ERROR_FORMAT, "truncated", try_loading(&folder, NULL, 999, &model));
        }
    REFUSED(QV_ERROR_ARGUMENT, "format", try_loading(&tiny->folder, "int3", 999, &model));
    CHECK(!model);
}

TEST_ON(ON_ONE_TARGET, a_loader_refuses_calls_out_of_order) {
    qv_model_loader *loader = NULL;
    qv_model *model = NULL;
    MUST(qv_model_loader_create(context, NULL, &loader));
    REFUSED(QV_ERROR_ARGUMENT, "config.json", qv_model_loader_finish(context, loader, &model));
    RUN(qv_model_loader_feed(context, loader, "{", 1));
    REFUSED(QV_ERROR_ARGUMENT, "skipped", qv_model_loader_skip(loader));
    REFUSED(QV_ERROR_ARGUMENT, "failed", qv_model_loader_feed(context, loader, "}", 1));
    CHECK(!qv_model_loader_wanted(loader) && !model);
    qv_model_loader_destroy(loader);
}

#ifdef __linux__
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

TEST(a_folder_on_a_disk_is_saved_and_loaded) {
    const qv_model *model = load_folder(&draw_model(tiny_qwen3, QV_F32)->folder, NULL);
    const char *base = getenv("TMPDIR");
    char folder[512], config[600], weights[600];
    (void)snprintf(folder, sizeof folder, "%s/quaver model XXXXXX", base ? base : "/tmp");
    if (!mkdtemp(folder)) abandon_test("no temporary folder");
    (void)snprintf(config, sizeof config, "%s/config.json", folder);
    (void)snprintf(weights, sizeof weights, "%s/model.safetensors", folder);
    qv_model *again = NULL;
    REFUSED(QV_ERROR_FORMAT, "config.json", qv_model_load(context, folder, NULL, &again));
    RUN(qv_model_save(context, model, folder));
    RUN(qv_model_save(context, model, folder));
    if (RUN(qv_model_load(context, folder, NULL, &again))) {
        const int32_t *ids = random_ids(ID_COUNT);
        expect_same("logits", logits_of(keep_model(again), ids, ID_COUNT),
                    logits_of(model, ids, ID_COUNT));
    }
    CHECK(unlink(weights) == 0);
    REFUSED(QV_ERROR_IO, "checkpoint's", qv_model_save(context, model, folder));
    CHECK(unlink(config) == 0 && rmdir(folder) == 0);
    CHECK(qv_model_load(context, folder, NULL, &again) == QV_ERROR_IO && errno == ENOENT);
}
#endif

/* One of the two fails request number `request` from now on; a negative one, none. */
typedef struct memory_source {
    heap_use *heap;
    allocations *allocator;
} memory_source;

static void fail_request(memory_source source, int64_t request) {
    if (source.allocator)
        source.allocator->fail_from = request < 0 ? -1 : source.allocator->requests + request;
    else
        source.heap->fail_at = request < 0 ? -1 : source.heap->requests + request;
}

static bool ran_out(qv_status status) {
    return status != QV_OK && finish_refusal(status, QV_ERROR_MEMORY, "memory|allocate", "a call");
}

/* Gives a hash of the new ids. */
static qv_status generate(qv_inference *inference, qv_id_lists prompts, int64_t *digest) {
    qv_generate_options options = qv_generate_defaults();
    options.max_new_tokens = 3, options.temperature = 1;
    qv_progress progress = {.size = sizeof progress};
    qv_status status = qv_inference_start_generate(inference, prompts, &options);
    for (*digest = 0; status == QV_OK && !progress.done;) {
        status = qv_inference_step(context, inference, &progress);
        for (size_t i = 0; status == QV_OK && i < progress.token_count; i++)
            *digest = *digest * TINY_VOCABULARY % 1000000007 + progress.tokens[i].id;
    }
    return status;
}

static void expect_no_leak(void *heap) {
    const heap_use *use = heap;
    EXPECT(use->live_blocks == 0, "%d blocks of the heap were leaked", (int)use->live_blocks);
}

/* The third prompt waits for a lane, and outgrows it. */
static void fail_each_request(void) {
    const tiny_model *tiny = draw_model(tiny_llama, QV_F16);
    const qv_id_lists prompts = {random_ids(82), (int32_t[]){5, 7, 70}, 3};
    int64_t wanted, digest;
    MUST(generate(new_inference(load_folder(&tiny->folder, NULL), 2, 0), prompts, &wanted));
    for (int from_heap = 0; from_heap < 2; from_heap++)
        CASE("%s", from_heap ? "heap" : "allocator") {
            const memory_source source = {watch_heap(), from_heap ? NULL : count_allocations()};
            if (from_heap && !source.heap) continue;
            if (from_heap) defer(expect_no_leak, source.heap), use_context(&target.options);
            qv_model *model = NULL;
            int64_t request = 0;
            /* Every matrix makes the same dozens of requests, so an emulator takes a sample. */
            for (bool failed = true; failed; request += target.small ? 7 : 1) {
                fail_request(source, request);
                failed = ran_out(try_loading(&tiny->folder, NULL, 1 << 16, &model));
            }
            fail_request(source, -1);
            if (!CHECK(keep_model(model) && request > 10)) continue;
            request = 0;
            for (bool failed = true; failed; request++)
                CASE("request %d", (int)request) {
                    qv_inference *inference = new_inference(model, 2, 0);
                    fail_request(source, request);
                    failed = ran_out(generate(inference, prompts, &digest));
                    fail_request(source, -1);
                    if (failed) RUN(generate(inference, prompts, &digest));
                    CHECK(digest == wanted);
                }
            CHECK(request > 5);
        }
}

TEST_ON(ON_ONE_CPU_TIER, each_failed_allocation_is_reported_and_harms_nothing) {
    fail_each_request();
}

TEST_ON(ON_ONE_CPU_TIER,
        a_four_bit_checkpoint_loads_in_any_pieces_and_survives_failed_allocations) {
    const qv_model *first = load_folder(&draw_model(tiny_llama, QV_BF16)->folder, "nf4");
    const tiny_folder saved = saved_in_memory(first);
    const int32_t *ids = random_ids(ID_COUNT);
    const array *wanted = logits_of(first, ids, ID_COUNT);
    for (int from_heap = 0; from_heap < 2; from_heap++)
        CASE("%s", from_heap ? "heap" : "allocator") {
            const memory_source source = {watch_heap(), from_heap ? NULL : count_allocations()};
            if (from_heap && !source.heap) continue;
            if (from_heap) defer(expect_no_leak, source.heap), use_context(&target.options);
            qv_model *model = NULL;
            int64_t request = 0;
            do fail_request(source, request++);
            while (ran_out(try_loading(&saved, NULL, from_heap ? 1 << 16 : 37, &model)));
            fail_request(source, -1);
            if (CHECK(keep_model(model) && request > 10))
                expect_same("logits", logits_of(model, ids, ID_COUNT), wanted);
        }
}

TEST_ON(ON_GPUS, each_failed_allocation_on_a_gpu_is_reported_and_harms_nothing) {
    fail_each_request();
}
