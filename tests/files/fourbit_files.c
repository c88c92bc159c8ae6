/* 4-bit layers under bitsandbytes' keys, and their quant state. */
#include "fixtures/saved_file.h"
#include "reference/fourbit.h"

static qv_file *saved_layer(const fourbit *weight, array *bias, const qv_int8_options *options) {
    qv_writer *writer = new_writer();
    MUST(qv_writer_add_int8_layer(writer, "fc", borrow_fourbit(weight), in(bias), options));
    return reopen(writer);
}

TEST(a_layer_comes_back_as_it_was_saved) {
    EACH_FOURBIT(format)
    for (int nested = 0; nested < 2; nested++) {
        fourbit weight = random_fourbit(fourbit_spec(format, 7, 45, 128, nested));
        weight.spec.dtype = QV_BF16;
        array *bias = gaussian(QV_F16, SHAPE(7), 1);
        qv_int8_options options = qv_int8_defaults(), read = options;
        options.mode = QV_INT8_WEIGHT_ONLY;
        const qv_file *file = saved_layer(&weight, bias, &options);
        qv_weight *loaded = NULL;
        qv_tensor *loaded_bias = NULL;
        MUST(qv_file_load_int8_layer(context, file, "fc", &loaded, &loaded_bias, &read));
        qv_weight_spec spec = {.size = sizeof spec};
        MUST(qv_weight_describe_spec(keep_weight(loaded), &spec));
        CHECK(spec.format == format && spec.out_features == 7 && spec.in_features == 45);
        CHECK(spec.block_size == 128 && spec.nested == nested && spec.dtype == QV_BF16);
        CHECK(read.mode == QV_INT8_WEIGHT_ONLY);
        expect_same("bias", read_whole(keep_tensor(loaded_bias)), bias);
        for (size_t i = 0; i < QV_MAX_WEIGHT_PARTS; i++)
            expect_same("a part", read_whole(qv_weight_part(loaded, i)), weight.parts[i]);
    }
}

/* Loads a copy of the file that has `other` under the name, or nothing. */
static qv_status load_changed(const qv_file *file, const char *changed, array *other) {
    qv_writer *writer = new_writer();
    const char *name;
    for (size_t i = 0; (name = qv_file_tensor_name(file, i)); i++) {
        array *values = strcmp(name, changed) == 0 ? other : read_saved(file, name);
        if (values) MUST(qv_writer_add(writer, name, in(values)));
    }
    qv_weight *weight = NULL;
    const qv_status status =
        qv_file_load_int8_layer(context, reopen(writer), "fc", &weight, NULL, NULL);
    keep_weight(weight);
    return status;
}

TEST(a_missing_or_wrong_tensor_is_named) {
    const fourbit weight = random_fourbit(fourbit_spec(QV_FORMAT_NF4, 7, 45, 64, true));
    const qv_file *file = saved_layer(&weight, NULL, NULL);
    const char *name;
    for (size_t i = 0; (name = qv_file_tensor_name(file, i)); i++)
        CASE("%s", name) {
            const array *good = read_saved(file, name);
            array *wrong[] = {NULL, zeros(good->dtype, SHAPE(good->count + 1)),
                              zeros(QV_F16, good->shape)};
            for (size_t j = 0; j < COUNT(wrong); j++)
                CHECK(load_changed(file, name, wrong[j]) == QV_ERROR_FORMAT &&
                      strstr(qv_last_error(), name));
        }
    CHECK(load_changed(file, "fc.weight.quant_map", zeros(QV_F32, SHAPE(16))) == QV_ERROR_FORMAT);
    MUST(load_changed(file, "fc.weight", zeros(QV_F32, SHAPE(40, 1)))); /* as FSDP stores bytes */
}

#define STATE(members)                                                                             \
    "{\"quant_type\": \"nf4\", \"blocksize\": 64, \"dtype\": \"float16\", \"shape\": [2, 3, "      \
    "4]" members "}"
#define NESTED ", \"nested_blocksize\": 256, \"nested_dtype\": \"float32\", \"nested_offset\": "

TEST_ON(ON_ONE_TARGET, a_state_is_written_as_python_does_and_a_damaged_one_is_refused) {
    const char good[] = STATE(NESTED "0.10000000149011612");
    qv_quant_state state = {.size = sizeof state};
    char text[QV_MAX_QUANT_STATE_BYTES];
    MUST(qv_quant_state_read("s", good, strlen(good), &state));
    CHECK(state.rank == 3 && state.shape[2] == 4 && state.nested && state.nested_offset == 0.1f);
    MUST(qv_quant_state_write(&state, text));
    CHECK(strcmp(text, good) == 0);
    for (size_t bytes = 0; bytes < strlen(good); bytes++)
        CHECK(qv_quant_state_read("s", good, bytes, &state) == QV_ERROR_FORMAT);

    static const char *const damaged[][2] = {
        {STATE(", \"blocksize\": 48"), "blocksize"},
        {STATE(", \"quant_type\": \"int4\""), "int4"},
        {STATE(", \"dtype\": \"int8\""), "dtype"},
        {STATE(", \"shape\": [4294967296, 4294967296]"), "overflows"},
        {STATE(", \"shape\": [2, -3]"), "whole number"},
        {STATE(", \"nested_offset\": 1"), "nested_blocksize"},
        {STATE(NESTED "1e99"), "nested_offset"},
        {STATE(NESTED "1, \"nested_blocksize\": 64"), "nested_blocksize"},
        {STATE(", \"zero_point\": 1"), "zero_point"},
        {"{}", "quant_type"}};
    for (size_t i = 0; i < COUNT(damaged); i++)
        CASE("%s", damaged[i][1]) {
            CHECK(qv_quant_state_read("fc.state", damaged[i][0], strlen(damaged[i][0]), &state) ==
                  QV_ERROR_FORMAT);
            CHECK(strstr(qv_last_error(), "fc.state") && strstr(qv_last_error(), damaged[i][1]));
        }
}
