/* NF4 and FP4: the codec, rounding a changed weight, views, and refusals. */
#include "fixtures/draw.h"
#include "reference/fourbit.h"

#define EACH_NESTING(nested)                                                                       \
    for (int nested = 0; nested < 2; nested++)                                                     \
        CASE("%s", nested ? "nested" : "plain")

static void check_codec(qv_weight_spec spec, array *matrix, qv_dtype decoded_dtype) {
    const fourbit made = encode_fourbit(spec, matrix, NULL, 0);
    const fourbit wanted = fourbit_quantized(spec, matrix);
    expect_same("codes", made.parts[0], wanted.parts[0]);
    if (!spec.nested) expect_equal("scales", made.parts[1], to_matrix(wanted.parts[1]));
    array *back = zeros(decoded_dtype, matrix->shape);
    RUN(qv_int8_weight_dequantize(context, borrow_fourbit(&made), out(back)));
    expect_elements("values", back, to_matrix(fourbit_values(&made)), 0, 0);
}

TEST(every_block_size_gives_the_formulas_codes) {
    static const int64_t shapes[][2] = {{1, 1}, {3, 5}, {7, 129}, {9, 1031}};
    EACH_FOURBIT(format)
    for (int64_t block = 32; block <= 4096; block *= 2)
        for (size_t i = 0; i < COUNT(shapes); i++)
            CASE("blocks of %d, shape %zu", (int)block, i) {
                const int64_t n = shapes[i][0], k = shapes[i][1];
                check_codec(fourbit_spec(format, n, k, block, false),
                            gaussian(draw_float_type(), SHAPE(n, k), 0.02), draw_float_type());
            }
}

TEST(nested_scales_are_the_nearest_around_their_mean) {
    const qv_weight_spec spec = fourbit_spec(QV_FORMAT_NF4, 67, 301, 32, true);
    array *matrix = gaussian(QV_F32, SHAPE(67, 301), 0.02);
    check_codec(spec, matrix, QV_F32);
    const fourbit made = encode_fourbit(spec, matrix, NULL, 0);
    const array *exact = fourbit_quantized(spec, matrix).parts[1];
    double mean = 0;
    for (int64_t i = 0; i < exact->count; i++) mean += get(exact, i) / (double)exact->count;
    CHECK(fabs(get(made.parts[3], 0) - mean) < 1e-7 * mean);
    for (int64_t i = 0; i < exact->count; i++) /* the book's widest gap is 0.9 / 64 */
        CHECK(fabs(fourbit_scale(&made, i) - get(exact, i)) <=
              0.00704 * get(made.parts[2], i / 256));
}

static qv_weight_spec draw_spec(int64_t n, int64_t k) {
    const qv_format format = draw_choice("fp4", 2) ? QV_FORMAT_FP4 : QV_FORMAT_NF4;
    const int64_t block_size = 32 << draw_choice("block", 8);
    return fourbit_spec(format, n, k, block_size, draw_choice("nested", 2));
}

PROPERTY(fourbit_weights, "weight_export_parts") {
    const drawn_layer size = draw_layer();
    const qv_weight_spec spec = draw_spec(size.n, size.k);
    array *matrix = draw_values("matrix", draw_float_type(), SHAPE(size.n, size.k), VALUES_ANY);
    check_codec(spec, matrix, draw_float_type());

    const fourbit weight = random_fourbit(spec), copy = blank_fourbit(spec);
    RUN(qv_weight_export_parts(context, borrow_fourbit(&weight), out(copy.parts[0]),
                               out(copy.parts[1]), out(copy.parts[2]), out(copy.parts[3])));
    for (int i = 0; i < QV_MAX_WEIGHT_PARTS; i++)
        expect_same("a part", copy.parts[i], weight.parts[i]);

    array *indices = draw_indices("indices", size.rows, size.n);
    array *rows = zeros(QV_F32, with_last(size.rows, size.k)), *wanted = zeros_like(rows);
    RUN(qv_weight_embedding(context, borrow_fourbit(&weight), in(indices), out(rows)));
    RUN(qv_embedding(context, in(fourbit_values(&weight)), in(indices), out(wanted)));
    expect_equal("its rows", rows, to_matrix(wanted));
}

static array *plus(const array *a, const array *b) {
    array *sum = zeros(QV_F32, a->shape);
    for (int64_t i = 0; i < a->count; i++) set(sum, i, get(a, i) + get(b, i));
    return sum;
}

/* How much of `change` the step from `before` to `after` holds. */
static double share_kept(const array *before, const array *after, const array *change) {
    double along = 0, whole = 0;
    for (int64_t i = 0; i < change->count; i++) {
        along += (get(after, i) - get(before, i)) * get(change, i);
        whole += get(change, i) * get(change, i);
    }
    return along / whole;
}

TEST(a_small_change_is_kept_on_average) {
    const shape sizes = SHAPE(255, 1023);
    EACH_FOURBIT(format)
    EACH_NESTING(nested) {
        const qv_weight_spec spec = fourbit_spec(format, 255, 1023, 64, nested);
        const fourbit old = encode_fourbit(spec, gaussian(QV_F32, sizes, 0.02), NULL, 0);
        const array *before = fourbit_values(&old), *change = gaussian(QV_F32, sizes, 0.0003);
        array *changed = plus(before, change);
        const fourbit nearest = encode_fourbit(spec, changed, NULL, 0);
        const fourbit drawn = encode_fourbit(spec, changed, &old, 5);
        const double kept = share_kept(before, fourbit_values(&drawn), change);
        EXPECT(fabs(kept - 1) < 0.04, "%g of the change is kept", kept);
        CHECK(share_kept(before, fourbit_values(&nearest), change) < 0.3);
        const fourbit other = encode_fourbit(spec, changed, &old, 6);
        CHECK(memcmp(other.parts[0]->data, drawn.parts[0]->data, drawn.parts[0]->bytes) != 0);
        use_threads(3);
        expect_same("codes", encode_fourbit(spec, changed, &old, 5).parts[0], drawn.parts[0]);
    }
}

TEST(unchanged_blocks_keep_their_codes_and_new_ones_take_the_nearest) {
    const shape sizes = SHAPE(33, 301);
    EACH_FOURBIT(format)
    EACH_NESTING(nested) {
        const qv_weight_spec spec = fourbit_spec(format, 33, 301, 32, nested);
        const fourbit old = encode_fourbit(spec, gaussian(QV_F32, sizes, 0.02), NULL, 0);
        EACH_FLOAT(dtype) {
            array *same = from_doubles(dtype, sizes, to_matrix(fourbit_values(&old)).at);
            const fourbit again = encode_fourbit(spec, same, &old, 1);
            for (int i = 0; i < QV_MAX_WEIGHT_PARTS; i++)
                expect_same("a part", again.parts[i], old.parts[i]);
        }
        array *unrelated = gaussian(QV_F32, sizes, 1e-5);
        const fourbit replaced = encode_fourbit(spec, unrelated, &old, 1);
        const fourbit nearest = encode_fourbit(spec, unrelated, NULL, 0);
        for (int i = 0; i < QV_MAX_WEIGHT_PARTS; i++)
            expect_same("a part", replaced.parts[i], nearest.parts[i]);
    }
}

static fourbit encode_on_host(qv_weight_spec spec, const array *matrix, const fourbit *previous) {
    fourbit made = blank_fourbit(spec), old = *previous;
    for (int i = 0; i < QV_MAX_WEIGHT_PARTS && made.parts[i]; i++) {
        on_device(made.parts[i], QV_DEVICE_CPU);
        old.parts[i] = on_device(copy_of(old.parts[i]), QV_DEVICE_CPU);
    }
    const qv_quantize_into_options options = {.size = sizeof options, .seed = 5};
    MUST(qv_weight_quantize_into(context, in(on_device(copy_of(matrix), QV_DEVICE_CPU)),
                                 borrow_fourbit(&old), &options, borrow_fourbit(&made)));
    for (int i = 0; i < QV_MAX_WEIGHT_PARTS && made.parts[i]; i++) fetch(made.parts[i]);
    return made;
}

TEST_ON(ON_GPUS, a_changed_weight_gets_the_cpus_codes) {
    const shape sizes = SHAPE(131, 533);
    EACH_FOURBIT(format)
    EACH_NESTING(nested)
    EACH_FLOAT(dtype) {
        const qv_weight_spec spec = fourbit_spec(format, 131, 533, 32 << 2 * dtype, nested);
        const fourbit old = encode_fourbit(spec, gaussian(QV_F32, sizes, 0.02), NULL, 0);
        array *change = gaussian(QV_F32, sizes, 0.0005);
        for (int64_t i = 0; i < 9000; i++) set(change, i, i < 6000 ? 0 : 30 * get(change, i));
        array *changed =
            from_doubles(dtype, sizes, to_matrix(plus(fourbit_values(&old), change)).at);
        const fourbit made = encode_fourbit(spec, changed, &old, 5);
        const fourbit wanted = encode_on_host(spec, changed, &old);
        for (int i = 0; i < QV_MAX_WEIGHT_PARTS; i++)
            expect_same("a part", made.parts[i], wanted.parts[i]);
    }
}

TEST(a_view_starts_with_a_block_and_is_written_only_if_it_shares_no_scale) {
    EACH_NESTING(nested) {
        const fourbit whole = random_fourbit(fourbit_spec(QV_FORMAT_NF4, 1100, 48, 32, nested));
        const qv_weight *base = borrow_fourbit(&whole);
        qv_weight *view = NULL;
        array *rows = zeros(QV_F32, SHAPE(7, 48));
        REFUSED(QV_ERROR_SHAPE, "row", qv_weight_view_rows(base, nested ? 2 : 1, 7, &view));
        MUST(qv_weight_view_rows(base, 512, 7, &view));
        RUN(qv_int8_weight_dequantize(context, keep_weight(view), out(rows)));
        expect_same("rows", rows, rows_of(fourbit_values(&whole), 512, 7));
        REFUSED(QV_ERROR_ARGUMENT, "weight",
                qv_weight_quantize_into(context, in(rows), NULL, NULL, view));
    }
}

TEST(bad_specs_and_parts_are_refused) {
    const fourbit good = random_fourbit(fourbit_spec(QV_FORMAT_NF4, 6, 70, 64, false));
    const qv_tensor *parts[QV_MAX_WEIGHT_PARTS] = {in(good.parts[0]), in(good.parts[1])};
    const struct {
        qv_status status;
        const char *word;
        qv_weight_spec spec;
    } cases[] = {
        {QV_ERROR_ARGUMENT, "block_size", fourbit_spec(QV_FORMAT_NF4, 6, 70, 48, false)},
        {QV_ERROR_ARGUMENT, "block_size", fourbit_spec(QV_FORMAT_INT8, 6, 70, 64, false)},
        {QV_ERROR_ARGUMENT, "nested", fourbit_spec(QV_FORMAT_INT8, 6, 70, 0, true)},
        {QV_ERROR_SHAPE, "codes", fourbit_spec(QV_FORMAT_NF4, 6, 71, 64, false)},
        {QV_ERROR_SHAPE, "scales", fourbit_spec(QV_FORMAT_NF4, 6, 70, 32, false)},
        {QV_ERROR_DTYPE, "scales", fourbit_spec(QV_FORMAT_NF4, 6, 70, 64, true)},
        {QV_ERROR_OVERFLOW, "shape", fourbit_spec(QV_FORMAT_NF4, INT64_MAX, 2, 64, false)}};
    qv_weight *made = NULL;
    for (size_t i = 0; i < COUNT(cases); i++)
        REFUSED(cases[i].status, cases[i].word, qv_weight_borrow(&cases[i].spec, parts, &made));
    const qv_weight_spec shapeless = qv_weight_spec_of(QV_FORMAT_NF4, QV_FROM_CODES, QV_FROM_CODES);
    REFUSED(QV_ERROR_ARGUMENT, "shape", qv_weight_borrow(&shapeless, parts, &made));

    const fourbit other = random_fourbit(fourbit_spec(QV_FORMAT_NF4, 6, 70, 32, false));
    const qv_weight *weight = borrow_fourbit(&good);
    array *matrix = zeros(QV_F32, SHAPE(6, 70)), *y = zeros(QV_F32, SHAPE(6, 6));
    REFUSED(QV_ERROR_ARGUMENT, "previous",
            qv_weight_quantize_into(context, in(matrix), borrow_fourbit(&other), NULL, weight));
    REFUSED(QV_ERROR_SHAPE, "weight",
            qv_weight_quantize_into(context, in(transposed(matrix)), NULL, NULL, weight));
    qv_int8_options options = qv_int8_defaults();
    options.mode = QV_INT8_LLM_INT8;
    REFUSED(QV_ERROR_ARGUMENT, "options.mode",
            qv_int8_linear(context, in(matrix), weight, NULL, &options, out(y), NULL));
}
