/* A frozen layer with an adapter, and a frozen head with its loss. */
#include "fixtures/draw.h"
#include "fixtures/int8_layer.h"
#include "reference/slopes.h"

/* A float matrix of any dtype, or a weight that leaves its input float, with its values. */
typedef struct frozen {
    qv_weight *weight;
    array *matrix;
    matrix values;
    qv_int8_options options;
} frozen;

static frozen draw_frozen(qv_dtype dtype, int64_t n, int64_t k) {
    array *values = gaussian(dtype, SHAPE(n, k), 1 / sqrt((double)k + 1));
    frozen made = {.options = qv_int8_defaults()};
    if (draw_choice("quantized", 2)) {
        made.weight = quantize_weight(values);
        made.options.mode = QV_INT8_WEIGHT_ONLY;
        values = zeros(QV_F32, values->shape);
        RUN(qv_int8_weight_dequantize(context, made.weight, out(values)));
    } else {
        made.matrix = values;
    }
    made.values = to_matrix(values);
    return made;
}

/* What dropout multiplies each value by: the output of identity adapters on an input of ones. */
static array *dropout_factors(int64_t m, int64_t k, qv_lora_options options) {
    array *identity = zeros(QV_F32, SHAPE(k, k)), *factors = zeros(QV_F32, SHAPE(m, k));
    for (int64_t i = 0; i < k; i++) set(identity, i * k + i, 1);
    options.scale = 1;
    options.layer = NULL;
    RUN(qv_lora_linear(context, in(filled(QV_F32, factors->shape, 1)), NULL,
                       in(zeros_like(identity)), NULL, in(identity), in(identity), &options,
                       out(factors)));
    return factors;
}

static matrix times_elements(matrix a, double factor, const array *factors) {
    for (int64_t i = 0; i < a.rows * a.columns; i++)
        a.at[i] *= factor * (factors ? get(factors, i) : 1);
    return a;
}

static matrix plus(matrix a, matrix b) {
    for (int64_t i = 0; i < a.rows * a.columns; i++) a.at[i] += b.at[i];
    a.typical = 1;
    return a;
}

static matrix product(matrix a, matrix b) {
    matrix result = times_transpose(a, transpose(b));
    result.typical = 1;
    return result;
}

static void check_adapted_layer(qv_dtype dtype, int64_t m, int64_t n, int64_t k, int64_t rank,
                                float dropout) {
    const qv_dtype adapter_dtype = one_in(2) ? QV_F32 : dtype;
    frozen base = draw_frozen(dtype, n, k);
    array *x = gaussian(dtype, SHAPE(m, k), 1), *grad_y = gaussian(dtype, SHAPE(m, n), 1);
    array *a = gaussian(adapter_dtype, SHAPE(rank, k), 1 / sqrt((double)k + 1));
    array *b = gaussian(adapter_dtype, SHAPE(n, rank), 0.3);
    array *bias = one_in(2) ? gaussian(draw_float_type(), SHAPE(n), 1) : NULL;
    const qv_lora_options options = {sizeof options, 0.75f, dropout, random_bits(), &base.options};
    const array *kept = options.dropout > 0 ? dropout_factors(m, k, options) : NULL;
    const matrix seen = times_elements(to_matrix(x), options.scale, kept);
    const matrix low = times_transpose(seen, to_matrix(a));
    const matrix grad_low = product(to_matrix(grad_y), to_matrix(b));

    array *y = zeros_like(grad_y);
    RUN(qv_lora_linear(context, in(x), base.weight, in(base.matrix), in(bias), in(a), in(b),
                       &options, out(y)));
    expect_close("y", y,
                 plus(plus_bias(times_transpose(to_matrix(x), base.values), bias),
                      times_transpose(low, to_matrix(b))));
    array *grad_x = one_in(4) ? NULL : zeros_like(x), *grad_a = zeros_like(a),
          *grad_b = zeros_like(b);
    RUN(qv_lora_linear_backward(context, in(grad_y), in(x), base.weight, in(base.matrix), in(a),
                                in(b), &options, out(grad_x), out(grad_a), out(grad_b)));
    expect_close("grad_a", grad_a, product(transpose(grad_low), seen));
    expect_close("grad_b", grad_b, product(transpose(to_matrix(grad_y)), low));
    if (grad_x)
        expect_close("grad_x", grad_x,
                     plus(product(to_matrix(grad_y), base.values),
                          times_elements(product(grad_low, to_matrix(a)), options.scale, kept)));
}

PROPERTY(lora_linear, "lora_linear lora_linear_backward") {
    const qv_dtype dtype = draw_float_type();
    const int64_t most = target.small ? 70 : 300;
    const int64_t m = draw_size(most), n = draw_size(most), k = draw_size(most),
                  rank = draw_size(33);
    check_adapted_layer(dtype, m, n, k, rank, draw_choice("dropout", 2) ? 0.3f : 0);
}

/* A GPU sums a row in slices of 1024 columns, and has other kernels for up to 64 rows. */
TEST_ON(ON_GPUS, long_rows_many_rows_and_high_ranks_are_as_accurate) {
    static const struct {
        int64_t m, n, k, rank;
        float dropout;
    } sizes[] = {{1, 1096, 3080, 16, 0},   {19, 40, 17416, 20, 0},  {8, 72, 2051, 8, 0},
                 {9, 2056, 64, 4, 0.1f},   {70, 1027, 1032, 20, 0}, {3000, 40, 136, 16, 0.1f},
                 {33, 264, 264, 130, 0.1f}};
    for (size_t i = 0; i < 3 * COUNT(sizes); i++)
        CASE("size %zu in %s", i / 3, qv_dtype_name((qv_dtype)(i % 3))) {
            const size_t at = i / 3;
            check_adapted_layer((qv_dtype)(i % 3), sizes[at].m, sizes[at].n, sizes[at].k,
                                sizes[at].rank, sizes[at].dropout);
        }
}

TEST(dropout_drops_its_share_by_the_seed_alone) {
    qv_lora_options options = {sizeof options, 1, 0.25f, 5, NULL};
    const array *first = dropout_factors(200, 50, options);
    options.seed++;
    const array *second = dropout_factors(200, 50, options);
    double dropped = 0, by_both = 0;
    uint32_t checksum = 0;
    for (int64_t i = 0; i < first->count; i++) {
        const double factor = get(first, i);
        if (!CHECK(factor == 0 || factor == 1 / 0.75f)) break;
        dropped += factor == 0;
        by_both += factor == 0 && get(second, i) == 0;
        checksum = 31 * checksum + (factor == 0);
    }
    CHECK(fabs(dropped / 10000 - 0.25) < 0.02 && fabs(by_both / 10000 - 0.0625) < 0.01);
    EXPECT(checksum == 2875865672u, "the mask has the checksum %u on this target", checksum);
}

TEST(an_adapted_row_has_the_same_bits_in_any_batch) {
    for (int64_t rank = 8; rank <= 32; rank *= 2)
        CASE("rank %d", (int)rank) {
            const qv_dtype dtype = !target.cuda || rank == 8 ? QV_F32
                                   : rank == 16              ? QV_BF16
                                                             : QV_F16;
            /* A GPU has other kernels for up to 64 rows, whose widths are multiples of 8. */
            const int64_t m = target.cuda ? 80 : 45, n = target.cuda ? 72 : 70;
            const int64_t k = target.small && !target.cuda ? 300 : 3000;
            array *x = gaussian(dtype, SHAPE(m, k), 1), *y = zeros(dtype, SHAPE(m, n));
            array *a = gaussian(QV_F32, SHAPE(rank, k), 0.1),
                  *b = gaussian(QV_F32, SHAPE(n, rank), 0.1);
            const qv_weight *weight =
                quantize_weight_as(QV_FORMAT_INT8_ROTATED, gaussian(QV_F32, SHAPE(n, k), 0.1));
            RUN(qv_lora_linear(context, in(x), weight, NULL, NULL, in(a), in(b), NULL, out(y)));
            for (int64_t count = 1; count <= 7; count += 3) {
                array *few = zeros(dtype, SHAPE(count, n));
                RUN(qv_lora_linear(context, in(rows_of(x, 38, count)), weight, NULL, NULL, in(a),
                                   in(b), NULL, out(few)));
                expect_same("some rows alone", few, rows_of(y, 38, count));
            }
        }
}

/* On a GPU, few rows read the matrix where it is, and more convert it a piece at a time. */
TEST(a_matrix_of_another_dtype_serves_both_passes) {
    static const layer_size sizes[] = {
        {1, 64, 40}, {9, 77, 131}, {16, 40, 8}, {17, 301, 70}, {40, 264, 96}};
    static const qv_dtype dtypes[] = {QV_F32, QV_F16, QV_BF16};
    for (size_t i = 0; i < COUNT(sizes); i++)
        for (int pair = 0; pair < 6; pair++) {
            const qv_dtype dtype = dtypes[pair % 3], stored = dtypes[(pair + 1 + pair / 3) % 3];
            const int64_t m = sizes[i].m, k = sizes[i].k, n = sizes[i].n;
            CASE("m=%d, %s by %s", (int)m, qv_dtype_name(dtype), qv_dtype_name(stored)) {
                array *weight = gaussian(stored, SHAPE(n, k), 1 / sqrt((double)(n + k)));
                array *x = gaussian(dtype, SHAPE(m, k), 1), *grad_x = zeros_like(x);
                array *grad_y = gaussian(dtype, SHAPE(m, n), 1), *y = zeros_like(grad_y);
                array *a = zeros(QV_F32, SHAPE(4, k)), *b = zeros(QV_F32, SHAPE(n, 4));
                RUN(qv_lora_linear(context, in(x), NULL, in(weight), NULL, in(a), in(b), NULL,
                                   out(y)));
                expect_close("y", y, product(to_matrix(x), transpose(to_matrix(weight))));
                RUN(qv_lora_linear_backward(context, in(grad_y), in(x), NULL, in(weight), in(a),
                                            in(b), NULL, out(grad_x), out(zeros_like(a)),
                                            out(zeros_like(b))));
                expect_close("grad_x", grad_x, product(to_matrix(grad_y), to_matrix(weight)));
            }
        }
}

TEST_ON(ON_ONE_CPU_TIER, a_frozen_layer_takes_one_weight_and_sane_options) {
    array *x = gaussian(QV_F32, SHAPE(3, 8), 1), *matrix = gaussian(QV_F32, SHAPE(8, 8), 1);
    array *y = zeros_like(x);
    qv_int8_options layer = qv_int8_defaults();
    qv_lora_options options = {sizeof options, 1, 1, 0, &layer};
    const qv_weight *weight = quantize_weight_as(QV_FORMAT_INT8_ROTATED, matrix);
#define ADAPTED(weight, base)                                                                      \
    qv_lora_linear(context, in(x), weight, base, NULL, in(matrix), in(matrix), &options, out(y))
    REFUSED(QV_ERROR_ARGUMENT, "dropout", ADAPTED(weight, NULL));
    options.dropout = 0;
    REFUSED(QV_ERROR_ARGUMENT, "matrix", ADAPTED(weight, in(matrix)));
    layer.threshold = 3;
    REFUSED(QV_ERROR_ARGUMENT, "threshold", ADAPTED(weight, NULL));
    layer.activation = QV_ACTIVATION_RELU;
    REFUSED(QV_ERROR_ARGUMENT, "activation", ADAPTED(NULL, in(matrix)));
#undef ADAPTED
}

PROPERTY(head_loss, "head_loss") {
    const qv_dtype dtype = draw_float_type();
    const int64_t m = draw_size(40), k = draw_size(100),
                  classes = 1 + draw_size(target.small ? 100 : 600);
    frozen head = draw_frozen(dtype, classes, k);
    array *x = gaussian(dtype, SHAPE(m, k), 1), *losses = zeros(QV_F32, SHAPE(m));
    array *targets = integers(QV_I32, SHAPE(m), -1, classes - 1), *grad_x = zeros_like(x);
    if (m > 0 && one_in(3)) set(targets, 0, (double)classes);
    const qv_head_loss_options options = {sizeof options, -1, 3, draw_choice("chunk_rows", 12),
                                          &head.options};
    matrix logits = times_transpose(to_matrix(x), head.values), wanted = new_matrix(1, m);
    const matrix grad_logits = new_matrix(m, classes);
    for (int64_t row = 0; row < m; row++) {
        const int64_t target_class = (int64_t)get(targets, row);
        if (target_class < 0) continue;
        const double log_sum = reference_loss(logits, row, 0) + logits.at[row * classes];
        wanted.at[row] = target_class < classes ? reference_loss(logits, row, target_class) : NAN;
        for (int64_t i = 0, at = row * classes; i < classes; i++, at++)
            grad_logits.at[at] = target_class < classes
                                     ? 3 * (exp(logits.at[at] - log_sum) - (i == target_class))
                                     : NAN;
    }
    wanted.typical = 1;
    RUN(qv_head_loss(context, in(x), head.weight, in(head.matrix), in(targets), &options,
                     out(losses), out(grad_x)));
    expect_within("losses", losses, wanted, error_bound(dtype));
    matrix wanted_x = product(grad_logits, head.values);
    wanted_x.typical = 3 / sqrt((double)k + 1);
    expect_close("grad_x", grad_x, wanted_x);
    array *alone = zeros_like(losses);
    RUN(qv_head_loss(context, in(x), head.weight, in(head.matrix), in(targets), &options,
                     out(alone), NULL));
    expect_same("losses without the gradient", alone, losses);
}

TEST_ON(ON_ONE_CPU_TIER, the_head_never_holds_all_the_logits) {
    enum { ROWS = 1024, CLASSES = 20000 };
    if (target.small) skip_test("its logits take long to emulate");
    array *x = gaussian(QV_F32, SHAPE(ROWS, 4), 1), *losses = zeros(QV_F32, SHAPE(ROWS));
    array *head = gaussian(QV_F32, SHAPE(CLASSES, 4), 1), *targets = zeros(QV_I32, SHAPE(ROWS));
    qv_tensor *tensors[] = {in(x), in(head), in(targets), out(losses), out(zeros_like(x))};
    const allocations *counter = count_allocations();
    RUN(qv_head_loss(context, tensors[0], NULL, tensors[1], tensors[2], NULL, tensors[3],
                     tensors[4]));
    CHECK(counter->peak_bytes < sizeof(float) * ROWS * CLASSES / 4);
}
