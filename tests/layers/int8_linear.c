/* The int8 layer's forward pass on ordinary inputs. */
#include "fixtures/int8_layer.h"

static void check_every_size(qv_int8_mode mode) {
    EACH_LAYER(size, dtype, all_sizes) {
        int8_layer layer = new_int8_layer(*size, dtype, size->k < 64 ? size->k / 8 : 8);
        layer.options.mode = mode;
        check_int8_layer(&layer, SAVE_NOTHING);
    }
}

TEST(llm_int8_follows_its_formula) {
    check_every_size(QV_INT8_LLM_INT8);
}

TEST(weight_only_follows_its_formula) {
    check_every_size(QV_INT8_WEIGHT_ONLY);
}

TEST(auto_follows_its_formula) {
    check_every_size(QV_INT8_AUTO);
}

TEST(the_bias_is_optional_and_of_any_float_type) {
    EACH_LAYER(size, dtype, family_sizes) {
        int8_layer layer = new_int8_layer(*size, dtype, 3);
        const shape sizes = layer.bias->shape;
        array *biases[] = {NULL, gaussian((dtype + 1) % 3, sizes, 1),
                           gaussian((dtype + 2) % 3, sizes, 1)};
        for (size_t i = 0; i < COUNT(biases); i++) {
            layer.bias = biases[i];
            CASE("bias %s", layer.bias ? qv_dtype_name(layer.bias->dtype) : "absent")
                EACH_MODE(layer.options) check_int8_layer(&layer, SAVE_NOTHING);
        }
    }
}

TEST(activations_are_fused) {
    EACH_LAYER(size, dtype, family_sizes) {
        int8_layer layer = new_int8_layer(*size, dtype, 8);
        EACH_ACTIVATION(activation)
            EACH_SAVED(saved, SAVE_NOTHING, activation) {
                layer.options.activation = activation;
                EACH_MODE(layer.options) check_int8_layer(&layer, saved);
            }
    }
}

TEST(activations_are_fused_over_many_tiles) {
    static const layer_size sizes[] = {
        {3, 80, 2052}, {200, 48, 1040}, {24, 2048, 2064}, {1500, 144, 3088}};
    const size_list list = {sizes, COUNT(sizes), 2};
    static const qv_activation activations[] = {QV_ACTIVATION_RELU, QV_ACTIVATION_GELU_APPROX,
                                                QV_ACTIVATION_SWIGLU};
    EACH_LAYER(size, dtype, list) {
        int8_layer layer = new_int8_layer(*size, dtype, 5);
        const qv_activation activation = activations[(dtype + (size - sizes)) % 3];
        layer.options.activation = activation;
        CASE("%s", activation_name(activation))
            EACH_MODE(layer.options) {
                check_int8_layer(&layer, activation == QV_ACTIVATION_RELU ? SAVE_MASK : SAVE_Z);
            }
    }
}

TEST(any_strides_and_alignment_work) {
    EACH_LAYER(size, dtype, family_sizes) {
        int8_layer layer = new_int8_layer(*size, dtype, 8);
        layer.options.activation = QV_ACTIVATION_RELU;
        EACH_PLACEMENT(how)
            CASE("%s", placement_name(how))
                EACH_MODE(layer.options) {
                    use_placement(how);
                    check_int8_layer(&layer, random_below(2) ? SAVE_MASK : SAVE_Z);
                }
    }
}

TEST(leading_dimensions_count_as_rows) {
    const shape shapes[] = {SHAPE(32), SHAPE(2, 3, 32), SHAPE(2, 5, 5, 32),
                            SHAPE(1, 2, 1, 3, 2, 32)};
    array *codes = random_codes(16, 32), *scales = random_scales(16);
    const qv_int8_weight *weight = borrow_weight(codes, scales);
    qv_int8_options options = qv_int8_defaults();
    options.activation = QV_ACTIVATION_RELU;
    for (size_t i = 0; i < COUNT(shapes); i++)
        CASE("rank %d", shapes[i].rank)
            EACH_MODE(options) {
                use_placement(PLACE_MIXED);
                array *x = standard_input(QV_F16, shapes[i], 2);
                const layer_output output = new_layer_output(x, 16, options.activation, SAVE_MASK);
                RUN(qv_int8_linear(context, in(x), weight, NULL, &options, out(output.y),
                                   out(output.saved)));
                expect_layer_output(
                    output,
                    int8_forward(x, codes, scales,
                                 formula_for(&options, (layer_size){x->rows, 32, 16}, QV_F16)),
                    options.activation);
            }
}

TEST(empty_dimensions_work) {
    EACH_LAYER(size, dtype, empty_sizes) {
        int8_layer layer = new_int8_layer(*size, dtype, 0);
        EACH_MODE(layer.options) {
            layer.options.activation = QV_ACTIVATION_NONE;
            check_int8_layer(&layer, SAVE_NOTHING);
            layer.options.activation = QV_ACTIVATION_RELU;
            check_int8_layer(&layer, SAVE_MASK);
        }
    }
}

TEST(null_options_mean_the_defaults) {
    const int8_layer layer = new_int8_layer((layer_size){30, 64, 24}, QV_F32, 4);
    array *y = zeros(QV_F32, SHAPE(30, 24));
    RUN(qv_int8_linear(context, in(layer.x), borrow_weight(layer.codes, layer.scales),
                       in(layer.bias), NULL, out(y), NULL));
    expect_same("y", y, run_int8_layer(&layer, SAVE_NOTHING).y);
}

/* The layer against the float one that it came from, on the standard input. */
TEST(a_quantized_layer_stays_near_the_float_one) {
    EACH_FLOAT(dtype)
        CASE("%s", qv_dtype_name(dtype)) {
            array *matrix = gaussian(dtype, SHAPE(48, 512), 0.02);
            array *x = standard_input(dtype, SHAPE(20, 512), 8), *y = zeros(dtype, SHAPE(20, 48));
            const qv_int8_weight *weight = quantize_weight(matrix);
            qv_int8_options options = qv_int8_defaults();
            EACH_MODE(options) {
                RUN(qv_int8_linear(context, in(x), weight, NULL, &options, out(y), NULL));
                expect_within("y", y, times_transpose(to_matrix(x), to_matrix(matrix)), 0.014);
            }
        }
}

enum { REWRITES = 3 };

typedef struct rewritten_layer {
    const qv_weight *weight;
    qv_tensor *x, *matrices[REWRITES], *outputs[REWRITES];
} rewritten_layer;

static qv_status rewrite_and_multiply(void *user) {
    const rewritten_layer *layer = user;
    qv_status status = QV_OK;
    for (int i = 0; i < REWRITES && status == QV_OK; i++) {
        status = qv_weight_quantize_into(context, layer->matrices[i], NULL, NULL, layer->weight);
        if (status == QV_OK)
            status = qv_int8_linear(context, layer->x, layer->weight, NULL, NULL, layer->outputs[i],
                                    NULL);
    }
    return status;
}

static void check_rewritten_layer(qv_format format, layer_size size) {
    array *x = repeated(standard_input(QV_BF16, SHAPE(distinct_rows(size.m), size.k), 8),
                        SHAPE(size.m, size.k));
    array *wanted[REWRITES], *found[REWRITES];
    rewritten_layer layer = {.x = in(x)};
    for (int i = 0; i < REWRITES; i++) {
        array *values = repeated(gaussian(QV_BF16, SHAPE(distinct_columns(size.n), size.k), 0.02),
                                 SHAPE(size.n, size.k));
        wanted[i] = zeros(QV_BF16, SHAPE(size.m, size.n));
        found[i] = zeros_like(wanted[i]);
        layer.weight = quantize_weight_as(format, values);
        layer.matrices[i] = in(values);
        layer.outputs[i] = in(found[i]);
        RUN(qv_int8_linear(context, layer.x, layer.weight, NULL, NULL, out(wanted[i]), NULL));
    }
    qv_graph *graph = NULL;
    if (target.cuda) {
        MUST(qv_graph_record(context, rewrite_and_multiply, &layer, &graph));
        RUN(qv_graph_replay(context, graph));
    } else {
        RUN(rewrite_and_multiply(&layer));
    }
    qv_graph_destroy(graph);
    for (int i = 0; i < REWRITES; i++) expect_same("y", fetch(found[i]), wanted[i]);
}

/* A GPU may start a kernel before the previous one has ended, and in a graph it gets no delay. */
TEST(a_product_sees_the_weight_that_the_call_before_wrote) {
    static const layer_size sizes[] = {{3, 272, 80},     {1, 2048, 2048},  {12, 1024, 2048},
                                       {40, 2048, 1024}, {130, 8208, 520}, {1100, 528, 4200}};
    const size_list list = {sizes, COUNT(sizes), 12};
    for (const layer_size *size = NULL; (size = next_size(&list, size));)
        CASE("m=%d k=%d n=%d", (int)size->m, (int)size->k, (int)size->n)
            EACH_FORMAT(format) check_rewritten_layer(format, *size);
}
