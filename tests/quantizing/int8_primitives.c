/* Int8 weights, and the steps of LLM.int8() one at a time. */
#include "fixtures/draw.h"
#include "fixtures/int8_layer.h"

/* m rows of k columns; short rows, long rows and many of them take different kernels. */
static const layer_size matrices[] = {{1, 1, 1},      {1, 7, 1},      {3, 16, 1},    {5, 33, 1},
                                      {2, 128, 1},    {17, 259, 1},   {64, 256, 1},  {300, 24, 1},
                                      {9, 1040, 1},   {3, 4096, 1},   {2, 14336, 1}, {1, 70001, 1},
                                      {70, 130, 1},   {2051, 3, 1},   {0, 8, 1},     {4, 0, 1},
                                      {130, 1030, 1}, {1030, 528, 1}, {3, 40960, 1}, {70001, 4, 1}};
static const size_list matrix_sizes = {matrices, COUNT(matrices), 400};

/* Puts the rows that need care into the first few, as far as there are any. */
static array *with_special_rows(array *x) {
    const int64_t k = x->columns;
    if (x->rows < 9 || k < 3) return x;
    fill_row(x, 1, 0);
    fill_row(x, 2, 0x1p-121);
    fill_row(x, 3, -0x1p-120);
    fill_row(x, 4, 50);
    set(x, 5 * k - 1, NAN);
    set(x, 5 * k + 1, -INFINITY);
    set(x, 6 * k + 2, 6);
    for (int64_t c = 0; c < k; c++) set(x, 7 * k + c, ((double)(c % 254) - 126.5) / 32);
    set(x, 7 * k, 127.0 / 32); /* so the rest of the row are ties */
    return x;
}

static array *awkward_input(const layer_size *size, qv_dtype dtype) {
    return with_special_rows(standard_input(dtype, SHAPE(size->m, size->k), (size->k + 14) / 16));
}

static quantized room_for(quantized wanted) {
    return (quantized){zeros_like(wanted.codes), zeros_like(wanted.scales),
                       zeros_like(wanted.outliers)};
}

static void expect_quantized(quantized result, quantized wanted) {
    expect_equal("scales", result.scales, to_matrix(wanted.scales));
    expect_same("codes", result.codes, wanted.codes);
    if (result.outliers) expect_same("outliers", result.outliers, wanted.outliers);
}

static void check_quantizers(array *x, float threshold) {
    qv_int8_quantize_options options = qv_int8_quantize_defaults();
    options.threshold = threshold;
    const quantized by_row = quantize_rows(x, threshold);
    const quantized by_column = quantize_columns(x, threshold);
    quantized rows = room_for(by_row);
    const quantized columns = room_for(by_column);
    CASE("threshold %g, double", threshold) {
        RUN(qv_int8_quantize_double(context, in(x), &options, out(rows.codes), out(rows.scales),
                                    out(columns.codes), out(columns.scales), out(rows.outliers)));
        expect_quantized(rows, by_row);
        CASE("by column") expect_quantized(columns, by_column);
    }
    for (int pass = 0; pass < 2; pass++, rows.outliers = NULL)
        CASE("threshold %g, by row%s", threshold, pass ? " without flags" : "") {
            RUN(qv_int8_quantize_rows(context, in(x), &options, out(rows.codes), out(rows.scales),
                                      out(rows.outliers)));
            expect_quantized(rows, by_row);
        }
}

TEST(quantizers_give_the_formulas_codes) {
    EACH_LAYER(size, dtype, matrix_sizes) {
        array *x = awkward_input(size, dtype);
        check_quantizers(x, 0);
        check_quantizers(x, 6);
    }
}

TEST(ties_round_to_even) {
    static const double values[] = {127, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 126.5, -125.5};
    static const double codes[] = {127, 0, 2, 2, 0, -2, -2, 126, -126};
    EACH_FLOAT(dtype)
        CASE("%s", qv_dtype_name(dtype)) {
            array *x = repeated(from_doubles(dtype, SHAPE(9), values), SHAPE(144));
            array *result = zeros(QV_I8, x->shape), *scale = zeros(QV_F32, SCALAR);
            RUN(qv_int8_quantize_rows(context, in(x), NULL, out(result), out(scale), NULL));
            expect_equal("codes", result, to_matrix(from_doubles(QV_I8, SHAPE(9), codes)));
            CHECK(get(scale, 0) == 127);
        }
}

static void check_weight(array *weights) {
    const quantized wanted = quantize_rows(weights, 0);
    const qv_int8_weight *weight = quantize_weight(weights);
    qv_int8_weight_info info = {.size = sizeof info};
    MUST(qv_int8_weight_describe(weight, &info));
    CHECK(info.out_features == weights->rows && info.in_features == weights->columns);
    CHECK(info.device.kind == target.options.device.kind);
    CHECK(info.bytes == wanted.codes->bytes + wanted.scales->bytes);
    const quantized result = {zeros_like(wanted.codes), zeros_like(wanted.scales), NULL};
    RUN(qv_int8_weight_export(context, weight, out(result.codes), out(result.scales)));
    expect_quantized(result, wanted);
}

TEST(a_weight_exports_the_formulas_codes) {
    EACH_LAYER(size, dtype, matrix_sizes) check_weight(awkward_input(size, dtype));
}

static void check_dequantizers(int64_t rows, int64_t columns, qv_dtype dtype) {
    array *codes = random_codes(rows, columns), *scales = random_scales(rows);
    if (rows > 2) {
        set(scales, 1, 0);
        set(scales, 2, NAN);
    }
    array *x = zeros(dtype, codes->shape);
    const matrix wanted = dequantized(codes, scales);
    RUN(qv_int8_dequantize_rows(context, in(codes), in(scales), out(x)));
    expect_elements("dequantize_rows", x, wanted, 0x1p-22, 0);
    RUN(qv_int8_weight_dequantize(context, borrow_weight(codes, scales), out(x)));
    expect_elements("weight_dequantize", x, wanted, 0x1p-22, 0);
}

TEST(codes_dequantize) {
    EACH_LAYER(size, dtype, matrix_sizes) check_dequantizers(size->m, size->k, dtype);
}

TEST(a_borrowed_weight_reads_its_memory_afresh_and_keeps_it_alive) {
    qv_tensor *codes = NULL, *scales = NULL;
    MUST(qv_tensor_create(context, QV_I8, 2, (int64_t[]){8, 32}, &codes));
    MUST(qv_tensor_create(context, QV_F32, 1, (int64_t[]){8}, &scales));
    qv_int8_weight *weight = NULL;
    MUST(qv_int8_weight_borrow(codes, scales, &weight));
    keep_weight(weight);
    int8_layer layer = new_int8_layer((layer_size){4, 32, 8}, QV_F32, 1);
    layer.options.mode = QV_INT8_LLM_INT8;
    array *y = zeros(QV_F32, SHAPE(4, 8));
    RUN(qv_int8_linear(context, in(layer.x), weight, NULL, &layer.options, out(y), NULL));
    expect_equal("y of a zero weight", y, new_matrix(1, 1));
    MUST(qv_tensor_copy(context, in(layer.codes), codes));
    MUST(qv_tensor_copy(context, in(layer.scales), scales));
    qv_tensor_destroy(codes);
    qv_tensor_destroy(scales);
    RUN(qv_int8_linear(context, in(layer.x), weight, NULL, &layer.options, out(y), NULL));
    expect_close("y", y, int8_forward(layer.x, layer.codes, layer.scales, &layer.options));
}

/* a and b hold their distinct rows. */
static void check_matmul(layer_size size, const array *a, const array *b) {
    array *all_a = repeated(a, SHAPE(size.m, size.k)), *all_b = repeated(b, SHAPE(size.n, size.k));
    array *product = zeros(QV_I32, SHAPE(size.m, size.n));
    RUN(qv_int8_matmul(context, in(all_a), in(all_b), out(product)));
    expect_equal("the product", product, times_transpose(to_matrix(a), to_matrix(b)));
}

static void check_random_matmul(layer_size size) {
    array *a = random_codes(distinct_rows(size.m), size.k);
    array *b = random_codes(distinct_columns(size.n), size.k);
    if (a->rows > 1) fill_row(a, 1, -128);
    if (b->rows > 2) {
        fill_row(b, 1, -128);
        fill_row(b, 2, 127);
    }
    check_matmul(size, a, b);
}

TEST(integer_products_are_exact) {
    const size_list *lists[] = {&all_sizes, &empty_sizes};
    for (size_t i = 0; i < COUNT(lists); i++)
        for (const layer_size *size = NULL; (size = next_size(lists[i], size));)
            CASE("m=%d k=%d n=%d", (int)size->m, (int)size->k, (int)size->n)
                check_random_matmul(*size);
}

/* Some releases of cuBLASLt decline these, as for a large vocabulary. */
TEST(integer_products_of_more_than_65536_columns_are_exact) {
    check_random_matmul((layer_size){3, 32, 65540});
}

TEST(the_longest_integer_product_is_exact_and_a_longer_one_is_refused) {
    const array *lowest = filled(QV_I8, SHAPE(1, QV_INT8_MAX_DEPTH), -128);
    check_matmul((layer_size){2, QV_INT8_MAX_DEPTH, 3}, lowest, lowest);
    const array *aligned = filled(QV_I8, SHAPE(1, 131056), -128);
    if (affordable(20, 131056, 8)) check_matmul((layer_size){20, 131056, 8}, aligned, aligned);
    array *a = zeros(QV_I8, SHAPE(1, QV_INT8_MAX_DEPTH + 1)), *product = zeros(QV_I32, SHAPE(1, 1));
    REFUSED(QV_ERROR_OVERFLOW, "131071", qv_int8_matmul(context, in(a), in(a), out(product)));
}

static void check_product_dequantizer(int64_t m, int64_t n, qv_dtype dtype, array *bias) {
    array *product = integers(QV_I32, SHAPE(m, n), INT32_MIN, INT32_MAX);
    array *row_scales = uniform(QV_F32, SHAPE(m), 0.001, 0.002), *scales = random_scales(n);
    array *y = zeros(dtype, SHAPE(m, n));
    const matrix wanted = dequantized(product, row_scales);
    for (int64_t i = 0; i < m * n; i++) wanted.at[i] *= get(scales, i % n) / 127;
    RUN(qv_int8_dequantize_product(context, in(product), in(row_scales), in(scales), in(bias),
                                   out(y)));
    expect_elements("y", y, plus_bias(wanted, bias), 0x1p-21, bias ? 0x1p-19 : 0);
}

TEST(products_dequantize) {
    EACH_LAYER(size, dtype, matrix_sizes) {
        check_product_dequantizer(size->m, size->k, dtype, NULL);
        array *bias = gaussian((qv_dtype)random_below(3), SHAPE(size->k), 1);
        CASE("%s bias", qv_dtype_name(bias->dtype))
            check_product_dequantizer(size->m, size->k, dtype, bias);
    }
}

TEST(any_strides_alignment_and_rank_work) {
    EACH_PLACEMENT(how)
        EACH_FLOAT(dtype)
            CASE("%s %s", placement_name(how), qv_dtype_name(dtype)) {
                use_placement(how);
                check_quantizers(with_special_rows(standard_input(dtype, SHAPE(2, 5, 48), 3)), 6);
                check_quantizers(standard_input(dtype, SHAPE(48), 3), 6);
                check_weight(gaussian(dtype, SHAPE(10, 48), 0.02));
                check_dequantizers(10, 48, dtype);
                check_random_matmul((layer_size){3 + 40 * dtype, 48, 24});
                check_product_dequantizer(10, 48, dtype, gaussian(dtype, SHAPE(48), 1));
            }
}

static shape draw_rows(void) {
    return draw_shape(1, target.small ? 2000 : 20000);
}

PROPERTY(quantizers, "int8_quantize_rows int8_quantize_double") {
    const shape sizes = draw_rows();
    array *x = draw_values("x", draw_float_type(), sizes, VALUES_ANY);
    check_quantizers(x, draw_threshold());
}

static array *draw_scales(const char *name, shape sizes, int range) {
    array *scales = reshaped(draw_values(name, QV_F32, with_last(sizes, 1), range), sizes);
    for (int64_t i = 0; i < scales->count; i++) {
        const double scale = fabs(get(scales, i));
        set(scales, i, scale < 0x1p-120 ? 0 : scale); /* as a quantizer stores it */
    }
    return scales;
}

PROPERTY(weights, "int8_weight_export int8_weight_dequantize weight_embedding") {
    const drawn_layer size = draw_layer();
    array *weights = draw_values("matrix", draw_float_type(), SHAPE(size.n, size.k), VALUES_ANY);
    check_weight(weights);
    const quantized q = quantize_rows(weights, 0);
    array *back = zeros(draw_float_type(), weights->shape);
    RUN(qv_int8_weight_dequantize(context, borrow_weight(q.codes, q.scales), out(back)));
    expect_elements("the weight", back, dequantized(q.codes, q.scales), 0x1p-22, 0x1p-149);
    array *indices = draw_indices("indices", size.rows, size.n);
    array *rows = zeros(back->dtype, with_last(size.rows, size.k)), *wanted = zeros_like(rows);
    RUN(qv_weight_embedding(context, borrow_weight(q.codes, q.scales), in(indices), out(rows)));
    RUN(qv_embedding(context, in(back), in(indices), out(wanted)));
    expect_equal("its rows", rows, to_matrix(wanted));
}

PROPERTY(dequantized_rows, "int8_dequantize_rows") {
    array *codes = draw_integers("codes", QV_I8, draw_rows());
    array *scales = draw_scales("scales", without_last(codes->shape), VALUES_WIDE | VALUES_NAN);
    array *x = zeros(draw_float_type(), codes->shape);
    RUN(qv_int8_dequantize_rows(context, in(codes), in(scales), out(x)));
    expect_elements("x", x, dequantized(codes, scales), 0x1p-22, 0x1p-149);
}

PROPERTY(integer_products, "int8_matmul") {
    const drawn_layer size = draw_layer();
    array *a = draw_integers("a", QV_I8, with_last(size.rows, size.k));
    array *b = draw_integers("b", QV_I8, SHAPE(size.n, size.k));
    array *product = zeros(QV_I32, with_last(size.rows, size.n));
    RUN(qv_int8_matmul(context, in(a), in(b), out(product)));
    expect_equal("the product", product, times_transpose(to_matrix(a), to_matrix(b)));
}

PROPERTY(dequantized_products, "int8_dequantize_product") {
    array *product = draw_integers("product", QV_I32, draw_rows());
    const int64_t n = product->columns;
    array *row_scales =
        draw_scales("row_scales", without_last(product->shape), VALUES_WIDE | VALUES_NAN);
    array *scales = draw_scales("column_scales", SHAPE(n), VALUES_NAN);
    array *bias = draw_bias("bias", n), *y = zeros(draw_float_type(), product->shape);
    RUN(qv_int8_dequantize_product(context, in(product), in(row_scales), in(scales), in(bias),
                                   out(y)));
    const matrix wanted = dequantized(product, row_scales), slack = new_matrix(y->rows, n);
    for (int64_t i = 0; i < y->count; i++) {
        const double added = bias ? get(bias, i % n) : 0;
        wanted.at[i] *= get(scales, i % n) / 127;
        /* The two scales may be multiplied first, and that be subnormal. */
        slack.at[i] =
            0x1p-21 * (fabs(wanted.at[i]) + fabs(added)) + 0x1p-149 * fabs(get(product, i));
        wanted.at[i] += added;
    }
    expect_inside("y", y, wanted, slack);
}
