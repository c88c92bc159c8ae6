/* Logits and embeddings of whole models, against float64. */
#include "reference/fourbit.h"
#include "reference/models.h"

static const char *const formats[] = {"float", "int8_rotated", "int8"};

/* The model with what its weights stand for in a format. Small tables stay float. */
static const tiny_model *decoded(const tiny_model *tiny, const char *format) {
    if (strcmp(format, "float") == 0) return tiny;
    tiny_model *copy = memcpy(allocate_zeroed(1, sizeof *copy), tiny, sizeof *copy);
    for (int i = 0; i < tiny->tensor_count; i++) {
        array *values = tiny->tensors[i].values;
        const char *name = tiny->tensors[i].name;
        if (values->shape.rank < 2 || strstr(name, "position") || strstr(name, "type")) continue;
        qv_weight *weight = NULL;
        MUST(qv_weight_quantize(
            context, in(values),
            strcmp(format, "int8") == 0 ? QV_FORMAT_INT8 : QV_FORMAT_INT8_ROTATED, &weight));
        copy->tensors[i].values = zeros(QV_F32, values->shape);
        RUN(qv_int8_weight_dequantize(context, keep_weight(weight), out(copy->tensors[i].values)));
    }
    return copy;
}

/* A pass has about ten layers in a row, each of which may quantize its input. */
static double pass_bound(const qv_model *model) {
    const qv_model_info info = describe_model(model);
    return 3 * error_bound(info.dtype) + (strcmp(info.format, "float") == 0 ? 0 : 0.04);
}

TEST(each_family_gives_the_references_logits) {
    const tiny_design designs[] = {tiny_llama, tiny_mistral, tiny_qwen2, tiny_qwen3};
    for (size_t i = 0; i < COUNT(designs); i++)
        EACH_FLOAT(dtype) {
            if (!target.cuda && dtype != i % 3) continue; /* a CPU computes in f32 anyway */
            CASE("%s %s", designs[i].type, qv_dtype_name(dtype)) {
                const tiny_model *tiny = draw_model(designs[i], dtype);
                const int32_t count = 37, *ids = random_ids(count);
                for (size_t j = 0; j < COUNT(formats); j++) {
                    const qv_model *model = load_folder(&tiny->folder, formats[j]);
                    const matrix wanted = reference_logits(decoded(tiny, formats[j]), ids, count);
                    expect_within(formats[j], logits_of(model, ids, count), wanted,
                                  pass_bound(model));
                }
            }
        }
}

/* A joined matrix stays float if a block would run from one of its layers into the next. */
static const tiny_model *decoded_from_four_bits(const tiny_model *tiny, qv_format format) {
    tiny_model *copy = memcpy(allocate_zeroed(1, sizeof *copy), tiny, sizeof *copy);
    const bool joins = tiny->design.kv_heads * tiny->design.head_size * TINY_WIDTH % 64 == 0;
    for (int i = 0; i < tiny->tensor_count; i++) {
        const array *values = tiny->tensors[i].values;
        const char *name = tiny->tensors[i].name;
        const bool is_qkv = strstr(name, "self_attn") && !strstr(name, "o_proj");
        if (!strstr(name, "_proj.weight") || (is_qkv && !joins)) continue;
        const fourbit weight = fourbit_quantized(
            fourbit_spec(format, values->rows, values->columns, 64, false), values);
        copy->tensors[i].values = fourbit_values(&weight);
    }
    return copy;
}

TEST(four_bit_models_give_the_references_logits) {
    const tiny_design designs[] = {
        tiny_llama, tiny_qwen2, tiny_qwen3, {"llama", 1, 10, 0, true, 0}};
    for (size_t i = 0; i < COUNT(designs); i++)
        CASE("design %zu", i) {
            const qv_format format = i == 1 ? QV_FORMAT_FP4 : QV_FORMAT_NF4;
            const tiny_model *tiny = draw_model(designs[i], (qv_dtype)(i % 3));
            const qv_model *model = load_folder(&tiny->folder, qv_format_describe(format)->name);
            const tiny_model *reference = decoded_from_four_bits(tiny, format);
            /* A CPU computes in f32, with an f16 cache. */
            const double bound = target.cuda ? 3 * error_bound(describe_model(model).dtype) : 3e-3;
            for (int32_t count = target.cuda ? 3 : 21; count <= 21; count += 18) {
                const int32_t *ids = random_ids(count);
                expect_within("logits", logits_of(model, ids, count),
                              reference_logits(reference, ids, count), bound);
            }
        }
}

TEST(a_mixture_of_experts_gives_the_references_logits) {
    const tiny_model *tiny = draw_model(tiny_mixtral, QV_BF16);
    const int32_t count = 37, *ids = random_ids(count);
    const qv_model *model = load_folder(&tiny->folder, "float");
    expect_within("logits", logits_of(model, ids, count), reference_logits(tiny, ids, count),
                  pass_bound(model));

    /* A token's rotated products depend on it alone, whichever others share its experts. */
    const qv_model *rotated = load_folder(&tiny->folder, "int8_rotated");
    expect_same("the first rows", logits_of(rotated, ids, 5),
                rows_of(logits_of(rotated, ids, count), 0, 5));
}

static void finish_job(qv_inference *inference) {
    for (qv_progress progress = {.size = sizeof progress}; !progress.done;)
        MUST(qv_inference_step(context, inference, &progress));
}

TEST(rotated_logits_are_the_same_in_chunks_of_any_size_and_in_any_output) {
    const qv_model *model = load_folder(&draw_model(tiny_mistral, QV_BF16)->folder, NULL);
    const int32_t count = 41, *ids = random_ids(count), chunks[] = {4, 5, 40};
    const array *wanted = logits_of(model, ids, count);
    for (size_t i = 0; i < COUNT(chunks); i++)
        CASE("chunks of %d", chunks[i]) {
            qv_inference *inference = new_inference(model, 0, chunks[i]);
            array *logits = placed(zeros_like(wanted), i == 0 ? PLACE_REVERSED : PLACE_PADDED);
            if (i == 2) on_device(logits, QV_DEVICE_CPU);
            MUST(qv_inference_start_logits(inference, ids, (size_t)count, in(logits)));
            finish_job(inference);
            expect_same("logits", fetch(logits), wanted);
        }
}

static tiny_file text_file(const char *name, const char *text) {
    return (tiny_file){name, text, strlen(text)};
}

/* Means or, with sentence-transformers' files, each text's first row at length 1. */
static matrix pooled(const tiny_model *tiny, qv_id_lists texts, bool first_rows) {
    const matrix wanted = new_matrix((int64_t)texts.count, TINY_WIDTH);
    for (int64_t t = 0; t < wanted.rows; texts.ids += texts.lengths[t++]) {
        const matrix rows = reference_encoding(tiny, texts.ids, texts.lengths[t]);
        double divisor = first_rows ? 0 : (double)rows.rows;
        for (int64_t i = 0; first_rows && i < TINY_WIDTH; i++) divisor = hypot(divisor, rows.at[i]);
        for (int64_t i = 0; i < (first_rows ? 1 : rows.rows) * TINY_WIDTH; i++)
            wanted.at[t * TINY_WIDTH + i % TINY_WIDTH] += rows.at[i] / divisor;
    }
    return wanted;
}

TEST(the_encoder_gives_the_references_embeddings) {
    const int32_t lengths[] = {9, 1, TINY_POSITIONS, 2, 17};
    const qv_id_lists texts = {random_ids(93), lengths, COUNT(lengths)};
    EACH_FLOAT(dtype)
        CASE("%s", qv_dtype_name(dtype)) {
            tiny_model *tiny = draw_model(tiny_bert, dtype);
            const bool first_rows = dtype == QV_F16;
            if (first_rows) {
                tiny->folder.files[2] =
                    text_file("modules.json",
                              "[{\"type\": \"sentence_transformers.models.Transformer\"},"
                              "{\"type\": \"sentence_transformers.Pooling\", \"path\": \"p\"},"
                              "{\"type\": \"sentence_transformers.models.Normalize\"}]");
                tiny->folder.files[3] = text_file("p/config.json", "{\"pooling_mode\": \"cls\"}");
            }
            for (size_t i = 0; i < COUNT(formats); i++) {
                const qv_model *model = load_folder(&tiny->folder, formats[i]);
                const matrix wanted = pooled(decoded(tiny, formats[i]), texts, first_rows);
                array *whole = zeros(QV_F32, SHAPE(wanted.rows, TINY_WIDTH)),
                      *apart = copy_of(whole);
                RUN(qv_model_embed(context, model, texts, out(whole)));
                expect_within(formats[i], whole, wanted, pass_bound(model));
                if (strcmp(formats[i], "int8_rotated") != 0) continue;
                qv_inference *inference = new_inference(model, 0, 4);
                MUST(qv_inference_start_embed(inference, texts, in(apart)));
                finish_job(inference);
                expect_same("each text alone", fetch(apart), whole);
            }
        }
}

TEST(bad_ids_and_outputs_are_refused) {
    const qv_model *decoder = load_folder(&draw_model(tiny_llama, QV_F32)->folder, NULL);
    const qv_model *encoder = load_folder(&draw_model(tiny_bert, QV_F32)->folder, NULL);
    array *logits = zeros(QV_F32, SHAPE(2, TINY_VOCABULARY));
    array *embedding = zeros(QV_F32, SHAPE(1, TINY_WIDTH));
    const int32_t ids[TINY_POSITIONS + 1] = {0}, two = 2, too_many = COUNT(ids);
    const qv_id_lists text = {ids, &two, 1}, long_text = {ids, &too_many, 1};
    const int32_t outside[] = {1, TINY_VOCABULARY};
    REFUSED(QV_ERROR_ARGUMENT, "101", qv_model_logits(context, decoder, outside, 2, out(logits)));
    REFUSED(QV_ERROR_ARGUMENT, "empty", qv_model_logits(context, decoder, ids, 0, out(logits)));
    REFUSED(QV_ERROR_ARGUMENT, "ids", qv_model_logits(context, decoder, NULL, 2, out(logits)));
    REFUSED(QV_ERROR_SHAPE, "logits", qv_model_logits(context, decoder, ids, 3, out(logits)));
    REFUSED(QV_ERROR_ARGUMENT, "logits", qv_model_logits(context, decoder, ids, 2, NULL));
    REFUSED(QV_ERROR_ARGUMENT, "model", qv_model_logits(context, NULL, ids, 2, out(logits)));
    REFUSED(QV_ERROR_ARGUMENT, "context", qv_model_logits(NULL, decoder, ids, 2, out(logits)));
    REFUSED(QV_ERROR_ARGUMENT, "encoder", qv_model_logits(context, encoder, ids, 2, out(logits)));
    REFUSED(QV_ERROR_ARGUMENT, "decoder", qv_model_embed(context, decoder, text, out(embedding)));
    REFUSED(QV_ERROR_ARGUMENT, "65", qv_model_embed(context, encoder, long_text, out(embedding)));
    REFUSED(QV_ERROR_SHAPE, "embeddings", qv_model_embed(context, encoder, text, out(logits)));
}
