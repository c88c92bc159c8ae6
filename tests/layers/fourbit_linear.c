/* The layer, the MLP and their gradients over NF4 and FP4, by each of their kernels. */
#include "fixtures/draw.h"
#include "fixtures/int8_layer.h"
#include "reference/estimate.h"
#include "reference/fourbit.h"

static qv_weight_spec any_spec(int64_t n, int64_t k) {
    const qv_format format = one_in(3) ? QV_FORMAT_FP4 : QV_FORMAT_NF4;
    const int64_t block_size = one_in(2) ? 64 : 32 << random_below(8);
    return fourbit_spec(format, n, k, block_size, one_in(2));
}

static bool rounds_to_integers(const qv_int8_options *options) {
    return options->mode == QV_INT8_AUTO && !target.cuda;
}

static bool is_widened(int64_t m, const array *weight, const qv_int8_options *options) {
    return rounds_to_integers(options) && m > 16 && weight->rows >= 128 && weight->columns >= 128;
}

/* With few rows, each operand is off by half a step of its 16-bit integers. */
static estimate estimate_z(const array *x, const fourbit *weight, const array *bias,
                           const qv_int8_options *options) {
    const array *values = fourbit_values(weight);
    const int64_t k = x->columns;
    const estimate a = exactly_known(to_matrix(x)), b = exactly_known(to_matrix(values));
    if (rounds_to_integers(options) && x->rows <= 16 && k >= 128 && k % 32 == 0) {
        for (int64_t row = 0; row < x->rows; row++) {
            double largest = 0;
            for (int64_t i = 0; i < k; i++) largest = fmax(largest, fabs(get(x, row * k + i)));
            for (int64_t i = 0; i < k; i++) a.slack.at[row * k + i] = largest / 65000;
        }
        for (int64_t i = 0; i < values->count; i++)
            b.slack.at[i] = fourbit_scale(weight, i / weight->spec.block_size) / 16000;
    }
    return estimate_product(a, b, bias, x->dtype);
}

static void check_layer(array *x, const fourbit *weight, array *bias, qv_int8_options options) {
    const array *values = fourbit_values(weight);
    const layer_output output = new_layer_output(x, values->rows, options.activation,
                                                 options.activation ? SAVE_Z : SAVE_NOTHING);
    RUN(qv_int8_linear(context, in(x), borrow_fourbit(weight), in(bias), &options, out(output.y),
                       out(output.saved)));
    const array *z = output.saved ? output.saved : output.y;
    if (is_widened(x->rows, values, &options)) {
        const quantized widened = quantize_as(QV_FORMAT_INT8_ROTATED, values);
        expect_equal("z", z, to_matrix(rotated_output(x, widened.codes, widened.scales, bias)));
    } else {
        expect_estimate("z", z, estimate_z(x, weight, bias, &options));
    }
    expect_estimate("y", output.y,
                    estimate_activated(observed(to_matrix(z)), options.activation, x->dtype));
}

static void check_gradient(array *grad_z, const fourbit *weight, qv_int8_options options) {
    const array *values = fourbit_values(weight);
    array *grad_x = zeros(grad_z->dtype, with_columns(grad_z->shape, values->columns));
    RUN(qv_int8_linear_backward_input(context, in(grad_z), borrow_fourbit(weight), &options,
                                      out(grad_x)));
    if (options.backward == QV_INT8_BACKWARD_FLOAT) {
        expect_estimate("grad_x", grad_x,
                        estimate_product(exactly_known(to_matrix(grad_z)),
                                         exactly_known(transpose(to_matrix(values))), NULL,
                                         grad_z->dtype));
        return;
    }
    const qv_format rotated = QV_FORMAT_INT8_ROTATED;
    const quantized widened = quantize_as(rotated, values);
    expect_close("grad_x", grad_x,
                 input_gradient(rotated, grad_z, widened.codes, widened.scales, &options));
}

/* Depths end within a vector, a block and a slice of the float kernels. */
static const layer_size sizes[] = {{1, 576, 200},  {2, 128, 70},  {3, 160, 18}, {7, 224, 130},
                                   {16, 352, 66},  {1, 4128, 10}, {5, 131, 34}, {17, 128, 128},
                                   {40, 301, 130}, {35, 77, 302}, {0, 128, 8},  {3, 0, 8},
                                   {3, 128, 0}};

TEST(each_kernel_follows_its_formula) {
    for (size_t i = 0; i < COUNT(sizes); i++)
        for (int exact = 0; exact < 2; exact++)
            CASE("m=%d k=%d n=%d%s", (int)sizes[i].m, (int)sizes[i].k, (int)sizes[i].n,
                 exact ? " weight_only" : "") {
                const layer_size size = sizes[i];
                const qv_dtype dtype = draw_float_type();
                const fourbit weight = random_fourbit(any_spec(size.n, size.k));
                qv_int8_options options = qv_int8_defaults();
                options.mode = exact ? QV_INT8_WEIGHT_ONLY : QV_INT8_AUTO;
                options.activation = i % 2 ? QV_ACTIVATION_SWIGLU : (qv_activation)random_below(3);
                options.backward = exact ? QV_INT8_BACKWARD_FLOAT : QV_INT8_BACKWARD_INT8;
                check_layer(gaussian(dtype, SHAPE(size.m, size.k), 1), &weight,
                            gaussian(draw_float_type(), SHAPE(size.n), 0.5), options);
                check_gradient(gaussian(dtype, SHAPE(size.m, size.n), 1), &weight, options);
            }
}

/* Each tile of rows, and the rows around it; depths that end within a span, or take several turns
 * or blocks; and outputs that end within a tile, or take several rounds. */
static const layer_size gpu_sizes[] = {
    {1, 32, 2},      {1, 4352, 330},    {2, 8992, 70},    {4, 96, 9000},    {3, 2304, 9100},
    {8, 1120, 520},  {9, 2048, 258},    {16, 4128, 136},  {17, 64, 17000},  {32, 1056, 200},
    {33, 2560, 132}, {64, 1024, 392},   {65, 800, 260},   {128, 2048, 128}, {129, 544, 262},
    {256, 1280, 72}, {300, 256, 520},   {1100, 288, 264}, {2100, 64, 136},  {8, 2816, 96},
    {1, 64, 70000},  {1000, 1056, 8440}};

/* x repeats after a few rows, which keeps the reference small. */
static void check_on_gpu(layer_size size, qv_dtype dtype, qv_activation activation) {
    const fourbit weight = random_fourbit(any_spec(size.n, size.k));
    const array *few = gaussian(dtype, SHAPE(size.m < 7 ? size.m : 7, size.k), 1);
    array *x = repeated(few, SHAPE(size.m, size.k));
    array *bias = gaussian(draw_float_type(), SHAPE(size.n), 0.5);
    qv_int8_options options = qv_int8_defaults();
    options.activation = activation;
    const saved_kind saved = activation && one_in(2) ? SAVE_Z : SAVE_NOTHING;
    const layer_output output = new_layer_output(x, size.n, activation, saved);
    RUN(qv_int8_linear(context, in(x), borrow_fourbit(&weight), in(bias), &options, out(output.y),
                       out(output.saved)));
    expect_layer_output(output, estimate_z(few, &weight, bias, &options).value, activation);
}

TEST_ON(ON_GPUS, tensor_cores_take_every_edge_of_their_tiles) {
    static const qv_activation activations[] = {QV_ACTIVATION_NONE, QV_ACTIVATION_GELU,
                                                QV_ACTIVATION_SWIGLU};
    for (size_t i = 0; i < COUNT(gpu_sizes); i++)
        for (size_t j = 0; j < COUNT(activations); j++) {
            const layer_size size = gpu_sizes[i];
            if (size.n * size.k > 1 << 22 && (target.small || j == 1)) continue;
            CASE("m=%d k=%d n=%d %s", (int)size.m, (int)size.k, (int)size.n,
                 activation_name(activations[j])) {
                check_on_gpu(size, (i + j) % 2 ? QV_F16 : QV_BF16, activations[j]);
            }
        }
}

/* On Hopper, these take one and two tiles a block. */
TEST_ON(ON_GPUS, the_gradient_of_many_rows_ends_within_its_tiles) {
    static const layer_size large[] = {{500, 8416, 520}, {1000, 8416, 1064}};
    for (size_t i = 0; i < COUNT(large) - target.small; i++)
        CASE("m=%d", (int)large[i].m) {
            const layer_size size = large[i];
            const fourbit weight = random_fourbit(any_spec(size.n, size.k));
            const array *few = gaussian(i ? QV_BF16 : QV_F16, SHAPE(7, size.n), 1);
            array *grad_x = zeros(few->dtype, SHAPE(size.m, size.k));
            RUN(qv_int8_linear_backward_input(context, in(repeated(few, SHAPE(size.m, size.n))),
                                              borrow_fourbit(&weight), NULL, out(grad_x)));
            const matrix values = to_matrix(fourbit_values(&weight));
            expect_close("grad_x", grad_x, times_transpose(to_matrix(few), transpose(values)));
        }
}

/* A block with one head, which is the way to a layer's norm and residual. */
static void check_block(int64_t rows, int64_t width, int64_t hidden, qv_dtype dtype) {
    enum { HEAD = 64 };
    const int64_t shapes[QV_BLOCK_LAYERS][2] = {{HEAD, width},  {HEAD, width},   {HEAD, width},
                                                {width, HEAD},  {hidden, width}, {hidden, width},
                                                {width, hidden}};
    qv_block_layer layers[2][QV_BLOCK_LAYERS];
    for (int i = 0; i < QV_BLOCK_LAYERS; i++) {
        const fourbit weight = random_fourbit(any_spec(shapes[i][0], shapes[i][1]));
        array *rounded = zeros(dtype, SHAPE(shapes[i][0], shapes[i][1]));
        RUN(qv_int8_weight_dequantize(context, borrow_fourbit(&weight), out(rounded)));
        layers[0][i] = (qv_block_layer){sizeof(qv_block_layer), .weight = borrow_fourbit(&weight)};
        layers[1][i] = (qv_block_layer){sizeof(qv_block_layer), .matrix = in(rounded)};
    }
    /* Gains that keep the products near 1, beside which x is small. */
    const double gain = 30 / sqrt((double)width);
    array *gains = uniform(draw_float_type(), SHAPE(width), gain / 2, gain * 1.5);
    array *x = gaussian(dtype, SHAPE(rows, width), 0.1), *y[2] = {zeros_like(x), zeros_like(x)};
    array *positions = zeros(QV_I32, SHAPE(rows)), *frequencies = zeros(QV_F32, SHAPE(HEAD / 2));
    const double table[] = {0, (double)rows, 0, (double)rows};
    array *sequences = from_doubles(QV_I32, SHAPE(1, 4), table);
    for (int i = 0; i < 2; i++)
        RUN(qv_decoder_block(context, in(x), layers[i], QV_BLOCK_LAYERS, in(gains), in(gains), NULL,
                             NULL, in(positions), in(frequencies), in(sequences), NULL, NULL, NULL,
                             NULL, out(y[i]), NULL));
    expect_within("y", y[0], to_matrix(y[1]), 3 * error_bound(dtype));
}

TEST_ON(ON_GPUS, a_block_gives_what_its_decoded_weights_give) {
    static const layer_size blocks[] = {{1, 4096, 96},    {1, 8480, 32},     {1, 16640, 32},
                                        {3, 288, 96},     {4, 4096, 64},     {20, 512, 1024},
                                        {200, 544, 1024}, {1000, 8416, 1056}};
    for (size_t i = 0; i < COUNT(blocks) - target.small; i++)
        CASE("%d rows of %d", (int)blocks[i].m, (int)blocks[i].k) {
            check_block(blocks[i].m, blocks[i].k, blocks[i].n, i % 2 ? QV_F16 : QV_BF16);
        }
}

TEST(a_relu_saves_its_mask) {
    const fourbit weight = random_fourbit(any_spec(70, 96));
    qv_int8_options options = qv_int8_defaults();
    options.mode = QV_INT8_WEIGHT_ONLY;
    options.activation = QV_ACTIVATION_RELU;
    EACH_FLOAT(dtype) {
        array *x = gaussian(dtype, SHAPE(3 + 20 * (int64_t)dtype, 96), 1);
        const layer_output output = new_layer_output(x, 70, options.activation, SAVE_MASK);
        RUN(qv_int8_linear(context, in(x), borrow_fourbit(&weight), NULL, &options, out(output.y),
                           out(output.saved)));
        expect_layer_output(output, estimate_z(x, &weight, NULL, &options).value,
                            options.activation);
    }
}

PROPERTY(fourbit_layers, "int8_linear int8_linear_backward_input") {
    drawn_layer size = draw_layer();
    if (one_in(2)) size.k = 128 + 32 * draw_choice("runs of 32", 8);
    const qv_dtype dtype = draw_float_type();
    const fourbit weight = random_fourbit(any_spec(size.n, size.k));
    qv_int8_options options = qv_int8_defaults();
    if (draw_choice("weight_only", 2)) options.mode = QV_INT8_WEIGHT_ONLY;
    array *x = draw_values("x", dtype, with_last(size.rows, size.k), VALUES_PLAIN);
    check_layer(x, &weight, draw_bias("bias", size.n), options);
    check_gradient(draw_values("grad_z", dtype, with_last(size.rows, size.n), VALUES_PLAIN),
                   &weight, options);
}

static array *run_layer(array *x, const fourbit *weight) {
    array *y = zeros(x->dtype, SHAPE(x->rows, weight->spec.out_features));
    RUN(qv_int8_linear(context, in(x), borrow_fourbit(weight), NULL, NULL, out(y), NULL));
    return y;
}

TEST(the_rounding_errors_are_the_documented_ones) {
    const fourbit weight = encode_fourbit(fourbit_spec(QV_FORMAT_NF4, 128, 576, 64, false),
                                          gaussian(QV_F32, SHAPE(128, 576), 0.02), NULL, 0);
    array *x = standard_input(QV_F32, SHAPE(17, 576), 6), *few = rows_of(x, 0, 16);
    const matrix values = to_matrix(fourbit_values(&weight));
    CHECK(relative_error(run_layer(few, &weight), times_transpose(to_matrix(few), values)) < 2e-4);
    CHECK(relative_error(run_layer(x, &weight), times_transpose(to_matrix(x), values)) < 0.012);
}

TEST(the_largest_sums_fit_and_a_nan_stays_in_its_row_and_column) {
    const fourbit weight = blank_fourbit(fourbit_spec(QV_FORMAT_NF4, 4, 160, 32, false));
    for (int64_t i = 0; i < 20; i++) set(weight.parts[1], i, i == 5 ? NAN : 1);
    array *x = filled(QV_F32, SHAPE(4, 160), -1e30);
    set(x, 160 + 159, target.cuda ? NAN : INFINITY); /* a float product keeps an infinity */
    fill_row(x, 2, 0);
    fill_row(x, 3, 1e-30);
    const array *y = run_layer(x, &weight);
    const double wanted[] = {160e30, NAN, 0, -160e-30};
    for (int64_t i = 0; i < 16; i++)
        CHECK(i / 4 == 1 || i % 4 == 1
                  ? isnan(get(y, i))
                  : fabs(get(y, i) - wanted[i / 4]) <= 1e-6 * fabs(wanted[i / 4]));
}

TEST(neither_threads_nor_a_few_other_rows_change_a_bit) {
    const fourbit weight = random_fourbit(fourbit_spec(QV_FORMAT_NF4, 520, 416, 64, true));
    array *x = gaussian(QV_F32, SHAPE(7, 416), 1);
    use_threads(1);
    const array *y = run_layer(x, &weight);
    expect_same("one row", run_layer(rows_of(x, 2, 1), &weight), rows_of(y, 2, 1));
    use_threads(5);
    expect_same("y", run_layer(x, &weight), y);
}

TEST(the_mlp_and_its_gradient_take_four_bits) {
    const fourbit first = random_fourbit(any_spec(90, 67)),
                  second = random_fourbit(any_spec(24, 45));
    const matrix w1 = to_matrix(fourbit_values(&first)), w2 = to_matrix(fourbit_values(&second));
    array *x = gaussian(QV_F32, SHAPE(9, 67), 1), *grad_y = gaussian(QV_F32, SHAPE(9, 24), 1);
    array *y = zeros_like(grad_y), *grad_x = zeros_like(x);
    qv_int8_options options = qv_int8_defaults();
    options.activation = QV_ACTIVATION_SWIGLU;
    RUN(qv_int8_mlp(context, in(x), borrow_fourbit(&first), NULL, borrow_fourbit(&second), NULL,
                    &options, out(y), NULL));
    const matrix z = times_transpose(to_matrix(x), w1);
    expect_close("y", y, times_transpose(activated(z, options.activation), w2));
    RUN(qv_int8_mlp_backward(context, in(grad_y), in(x), borrow_fourbit(&first), NULL,
                             borrow_fourbit(&second), NULL, &options, out(grad_x), NULL, NULL));
    const matrix grad_z = activation_gradient(times_transpose(to_matrix(grad_y), transpose(w2)), z,
                                              options.activation);
    expect_close("grad_x", grad_x, times_transpose(grad_z, transpose(w1)));
}

TEST_ON(ON_GPUS, small_batches_make_no_float_copy_of_the_weight) {
    enum { N = 2048, K = 2048 };
    const fourbit weight = blank_fourbit(fourbit_spec(QV_FORMAT_NF4, N, K, 64, true));
    const qv_weight *handle = borrow_fourbit(&weight);
    allocations *counter = count_allocations();
    EACH_FLOAT(dtype)
        for (int64_t m = 1; m <= 32; m += 31) {
            array *x = zeros(dtype, SHAPE(m, K)), *y = zeros_like(x);
            RUN(qv_int8_linear(context, in(x), handle, NULL, NULL, out(y), NULL));
            RUN(qv_int8_linear_backward_input(context, in(x), handle, NULL, out(y)));
        }
    CHECK(counter->peak_bytes < N * K / 2);
}

TEST_ON(ON_CPU_TIERS, no_kernel_makes_a_float_copy_of_the_weight) {
    enum { N = 2048, K = 2048 };
    const fourbit weight = blank_fourbit(fourbit_spec(QV_FORMAT_NF4, N, K, 64, true));
    const qv_weight *handle = borrow_fourbit(&weight);
    allocations *counter = count_allocations();
    MUST(qv_context_set_threads(context, 2));
    qv_int8_options options = qv_int8_defaults();
    for (int64_t m = 2; m < 20; m += 15) {
        array *x = zeros(QV_F32, SHAPE(m, K)), *y = zeros_like(x);
        options.mode = QV_INT8_WEIGHT_ONLY;
        counter->peak_bytes = 0;
        RUN(qv_int8_linear(context, in(x), handle, NULL, &options, out(y), NULL));
        RUN(qv_int8_linear_backward_input(context, in(x), handle, NULL, out(y)));
        CHECK(counter->peak_bytes < N * K / 2);
        RUN(qv_int8_linear(context, in(x), handle, NULL, NULL, out(y), NULL));
        CHECK(counter->peak_bytes < (m > 16 ? N * K * 3 / 2 : N * K / 2));
    }
}
