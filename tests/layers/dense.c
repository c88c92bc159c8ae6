/* The float linear layer and its gradients. */
#include "fixtures/layer_output.h"
#include "fixtures/sizes.h"
#include "reference/estimate.h"

static qv_dense_options options_for(qv_activation activation) {
    qv_dense_options options = qv_dense_defaults();
    options.activation = activation;
    return options;
}

static array *random_bias(int64_t n) {
    return random_below(4) ? gaussian((qv_dtype)random_below(3), SHAPE(n), 0.5) : NULL;
}

static double unit_weight(int64_t depth) {
    return 1 / sqrt((double)depth + 1);
}

/* x and the weight hold their distinct rows. */
static layer_output check_forward_of(layer_size size, const array *x, const array *weight,
                                     const qv_dense_options *options, saved_kind saved) {
    const array *bias = random_bias(weight->rows);
    array *all_x = repeated(x, SHAPE(size.m, size.k)), *all_bias = repeated(bias, SHAPE(size.n));
    array *all_weight = repeated(weight, SHAPE(size.n, size.k));
    const layer_output output = new_layer_output(all_x, size.n, options->activation, saved);
    RUN(qv_dense(context, in(all_x), in(all_weight), in(all_bias), options, out(output.y),
                 out(output.saved)));
    const matrix z = plus_bias(times_transpose(to_matrix(x), to_matrix(weight)), bias);
    expect_layer_output(output, z, options->activation);
    return output;
}

static layer_output check_forward(layer_size size, qv_dtype dtype, qv_dense_options options,
                                  saved_kind saved) {
    const array *x = gaussian(dtype, SHAPE(distinct_rows(size.m), size.k), 1);
    const array *weight =
        gaussian(dtype, SHAPE(distinct_columns(size.n), size.k), unit_weight(size.k));
    return check_forward_of(size, x, weight, &options, saved);
}

static void check_input_gradient(layer_size size, qv_dtype dtype, qv_dense_options options,
                                 saved_kind saved) {
    const int64_t rows = distinct_rows(size.m);
    const bool gated = options.activation == QV_ACTIVATION_SWIGLU;
    const int64_t width = gated ? 2 * size.k : size.k;
    const array *grad_z = gaussian(dtype, SHAPE(rows, size.n), 1);
    const array *weight =
        gaussian(dtype, SHAPE(size.n, distinct_columns(size.k)), unit_weight(size.n));
    const array *z = gaussian(dtype, SHAPE(rows, saved ? width : weight->columns), 1.5);
    array *all_z = saved ? repeated(z, SHAPE(size.m, width)) : NULL;
    array *kept = saved == SAVE_MASK ? relu_mask(all_z) : all_z;
    array *all_grad_z = repeated(grad_z, SHAPE(size.m, size.n));
    array *all_weight = repeated(weight, SHAPE(size.n, size.k));
    array *grad_x = zeros(dtype, SHAPE(size.m, width)), *grad_bias = random_bias(width);
    RUN(qv_dense_backward_input(context, in(all_grad_z), in(all_weight), in(kept), &options,
                                out(grad_x), out(grad_bias)));
    matrix product = times_transpose(to_matrix(grad_z), transpose(to_matrix(weight)));
    if (saved) product = extended(product, rows, size.k);
    expect_gradient(grad_x, grad_bias,
                    activation_gradient(product, to_matrix(z), options.activation));
}

static void check_weight_gradient(layer_size size, qv_dtype dtype, qv_dense_options options) {
    const array *grad_z = gaussian(dtype, SHAPE(size.m, distinct_rows(size.n)), 1);
    const array *x = gaussian(dtype, SHAPE(size.m, distinct_columns(size.k)), 1);
    array *all_grad_z = repeated(grad_z, SHAPE(size.m, size.n));
    array *all_x = repeated(x, SHAPE(size.m, size.k));
    array *grad_weight = zeros(dtype, SHAPE(size.n, size.k)), *grad_bias = random_bias(size.n);
    RUN(qv_dense_backward_weight(context, in(all_grad_z), in(all_x), &options, out(grad_weight),
                                 out(grad_bias)));
    expect_close("grad_weight", grad_weight,
                 times_transpose(transpose(to_matrix(grad_z)), transpose(to_matrix(x))));
    expect_column_sums(grad_bias, grad_z);
}

static void check_all_passes(layer_size size, qv_dtype dtype, qv_dense_options options,
                             saved_kind saved) {
    check_forward(size, dtype, options, saved);
    check_input_gradient(size, dtype, options, saved);
    check_weight_gradient(size, dtype, options);
}

TEST(the_forward_pass_follows_its_formula) {
    EACH_LAYER(size, dtype, all_sizes)
        check_forward(*size, dtype, qv_dense_defaults(), SAVE_NOTHING);
}

TEST(the_input_gradient_follows_its_formula) {
    EACH_LAYER(size, dtype, all_sizes)
        check_input_gradient(*size, dtype, qv_dense_defaults(), SAVE_NOTHING);
}

TEST(the_weight_gradient_follows_its_formula) {
    EACH_LAYER(size, dtype, all_sizes) check_weight_gradient(*size, dtype, qv_dense_defaults());
}

/* Rows that lie in turn far above and far below what f16 holds. */
static array *far_apart(int64_t rows, int64_t columns) {
    array *a = gaussian(QV_BF16, SHAPE(rows, columns), 1);
    for (int64_t i = 0; i < a->count; i++)
        set(a, i, get(a, i) * (i / columns % 3 ? 0x1p-45 : 0x1p50));
    return a;
}

/* Turing multiplies bf16 as f16. Each output is checked at its own size. */
TEST(bf16_keeps_its_range_in_every_pass) {
    static const layer_size sizes[] = {{5, 37, 19}, {136, 72, 144}};
    for (const layer_size *size = sizes; size < sizes + COUNT(sizes); size++) {
        const int64_t m = size->m, k = size->k, n = size->n;
        array *a = far_apart(m, k), *b = far_apart(n, k);
        array *c = zeros(QV_BF16, SHAPE(m, n));
        const estimate wanted = estimate_product(exactly_known(to_matrix(a)),
                                                 exactly_known(to_matrix(b)), NULL, QV_BF16);
        RUN(qv_dense(context, in(a), in(b), NULL, NULL, out(c), NULL));
        expect_estimate("y", c, wanted);
        RUN(qv_dense_backward_input(context, in(a), in(transposed(b)), NULL, NULL, out(c), NULL));
        expect_estimate("grad_x", c, wanted);
        RUN(qv_dense_backward_weight(context, in(transposed(a)), in(transposed(b)), NULL, out(c),
                                     NULL));
        expect_estimate("grad_weight", c, wanted);
    }
}

static void check_fused(layer_size size, qv_dtype dtype, qv_activation activation,
                        saved_kind saved) {
    const layer_output output = check_forward(size, dtype, options_for(activation), saved);
    if (saved) check_input_gradient(size, dtype, options_for(activation), saved);
    if (saved != SAVE_Z) return;
    qv_activation_options alone = qv_activation_defaults();
    alone.activation = activation;
    array *again = zeros_like(output.y);
    RUN(qv_activate(context, in(output.saved), &alone, out(again)));
    expect_same("qv_activate of the saved z", again, output.y);
}

TEST(activations_are_fused_into_both_passes) {
    EACH_LAYER(size, dtype, family_sizes)
        EACH_ACTIVATION(activation)
            EACH_SAVED(saved, SAVE_NOTHING, activation)
                check_fused(*size, dtype, activation, saved);
}

/* The larger two fill an H100's last wave well enough for its fused kernel. */
TEST(activations_are_fused_over_many_tiles) {
    static const layer_size sizes[] = {{140, 136, 528}, {2040, 2048, 2048}, {1400, 3064, 3064}};
    EACH_LAYER(size, dtype, ((size_list){sizes, COUNT(sizes), 4}))
        EACH_ACTIVATION(activation) {
            if ((activation + dtype) % 3 == 0 ||
                (dtype != QV_F32 && activation == QV_ACTIVATION_RELU))
                check_fused(*size, dtype, activation,
                            activation == QV_ACTIVATION_RELU ? SAVE_MASK : SAVE_Z);
        }
}

/* The smallest layer that gives each block of Hopper's fused kernel two tiles. Sanitizers get it
 * too. */
TEST_ON(ON_GPUS, activations_are_fused_in_a_tall_layer) {
    const layer_size size = {33000, 200, 200};
    CASE("f16") check_fused(size, QV_F16, QV_ACTIVATION_RELU, SAVE_MASK);
    CASE("bf16") check_fused(size, QV_BF16, QV_ACTIVATION_GELU_APPROX, SAVE_Z);
}

TEST(any_strides_and_alignment_work) {
    static const layer_size sizes[] = {{1, 64, 48}, {7, 35, 18}, {136, 64, 48}};
    EACH_LAYER(size, dtype, ((size_list){sizes, COUNT(sizes), 2}))
        EACH_PLACEMENT(how)
            CASE("%s", placement_name(how)) {
                use_placement(how);
                check_all_passes(*size, dtype, options_for(QV_ACTIVATION_RELU),
                                 how % 2 ? SAVE_Z : SAVE_MASK);
            }
}

TEST(empty_dimensions_work) {
    EACH_LAYER(size, dtype, empty_sizes) {
        check_all_passes(*size, dtype, qv_dense_defaults(), SAVE_NOTHING);
        check_all_passes(*size, dtype, options_for(QV_ACTIVATION_RELU), SAVE_MASK);
    }
}

TEST(long_reductions_keep_their_precision) {
    EACH_FLOAT(dtype)
        CASE("%s", qv_dtype_name(dtype)) {
            const int64_t length = target.small ? 20000 : 140000;
            check_forward((layer_size){4, length, 8}, dtype, qv_dense_defaults(), SAVE_NOTHING);
            check_input_gradient((layer_size){2, 4, length}, dtype, qv_dense_defaults(),
                                 SAVE_NOTHING);
            check_weight_gradient((layer_size){length, 2, 2}, dtype, qv_dense_defaults());
        }
}

TEST(bf16_outside_f16s_range_and_nan_rows_work) {
    EACH_LAYER(size, dtype, family_sizes) {
        const double reach = dtype == QV_F16 ? 0x1p6 : 0x1p50;
        array *x = gaussian(dtype, SHAPE(distinct_rows(size->m), size->k), reach);
        const array *weight = gaussian(dtype, SHAPE(distinct_columns(size->n), size->k), 1 / reach);
        if (size->m > 1) set(x, x->count - 1, NAN);
        const qv_dense_options options = options_for(QV_ACTIVATION_RELU);
        check_forward_of(*size, x, weight, &options, SAVE_MASK);
    }
}

TEST(every_heuristic_gives_a_right_result) {
    qv_dense_options options = options_for(QV_ACTIVATION_GELU_APPROX);
    for (options.heuristic = 0; options.heuristic < 8; options.heuristic++)
        EACH_FLOAT(dtype)
            CASE("heuristic %d %s", options.heuristic, qv_dtype_name(dtype))
                check_all_passes((layer_size){24, target.cuda ? 1024 : 64, 40}, dtype, options,
                                 SAVE_Z);
}

TEST(tf32_is_near_when_allowed) {
    array *x = gaussian(QV_F32, SHAPE(2, 32, 128), 1),
          *weight = gaussian(QV_F32, SHAPE(64, 128), 1);
    array *y = zeros(QV_F32, SHAPE(2, 32, 64));
    const matrix wanted = times_transpose(to_matrix(x), to_matrix(weight));
    qv_dense_options options = qv_dense_defaults();
    options.allow_tf32 = true;
    RUN(qv_dense(context, in(x), in(weight), NULL, &options, out(y), NULL));
    expect_within("y with TF32", y, wanted, error_bound(target.cuda ? QV_F16 : QV_F32));
    RUN(qv_dense(context, in(x), in(weight), NULL, NULL, out(y), NULL));
    expect_close("y without it, afterwards", y, wanted);
}
