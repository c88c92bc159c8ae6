/* The router, and a mixture of experts in every format. */
#include "reference/experts.h"

#include "fixtures/draw.h"
#include "fixtures/int8_layer.h"

#define EACH_STACKED_FORMAT(format)                                                                \
    for (qv_format format = 0; qv_format_describe(format); format++)                               \
        CASE("%s", qv_format_describe(format)->name)

typedef struct mixture_size {
    shape tokens;
    int64_t top_k, experts, width, inner, gate_up_rank, down_rank;
} mixture_size;

typedef struct stack {
    const qv_weight *weight;
    array *decoded, *a, *b;
} stack;

typedef struct experts {
    mixture_size size;
    array *x, *indices, *weights, *grad_y;
    stack gate_up, down;
    qv_experts_options options;
    bool quantizes_x;
} experts;

enum { Y, GRAD_X, GRAD_WEIGHTS, GATE_UP_A, GATE_UP_B, DOWN_A, DOWN_B, RESULT_COUNT };

static const char *const result_names[] = {
    "y",           "grad_x",     "grad_weights", "grad_gate_up_a", "grad_gate_up_b",
    "grad_down_a", "grad_down_b"};

typedef struct results {
    array *of[RESULT_COUNT];
} results;

static stack new_stack(qv_format format, int64_t count, int64_t n, int64_t k, int64_t rank) {
    const shape sizes = SHAPE(count * n, k);
    stack made = {quantize_weight_as(format, gaussian(QV_F32, sizes, 1 / sqrt((double)k))),
                  zeros(QV_F32, sizes), NULL, NULL};
    RUN(qv_int8_weight_dequantize(context, made.weight, out(made.decoded)));
    if (rank == 0) return made;
    made.a = gaussian(draw_float_type(), SHAPE(count * rank, k), 1 / sqrt((double)k));
    made.b = gaussian(made.a->dtype, SHAPE(count * n, rank), 1 / sqrt((double)rank));
    return made;
}

/* Some choices are skipped, and a token may take an expert twice. */
static experts new_experts(mixture_size size, qv_format format, qv_dtype dtype) {
    const shape rows = with_last(size.tokens, size.width);
    experts net = {.size = size, .options = qv_experts_defaults()};
    net.x = gaussian(dtype, rows, 1);
    net.grad_y = gaussian(dtype, rows, 1);
    net.indices = integers(QV_I32, with_last(size.tokens, size.top_k), 0, size.experts);
    net.weights = uniform(draw_float_type(), net.indices->shape, 0.1, 1);
    net.gate_up = new_stack(format, size.experts, 2 * size.inner, size.width, size.gate_up_rank);
    net.down = new_stack(format, size.experts, size.width, size.inner, size.down_rank);
    net.options.lora_scale = 0.5f;
    net.options.gate_up_a = in(net.gate_up.a);
    net.options.gate_up_b = in(net.gate_up.b);
    net.options.down_a = in(net.down.a);
    net.options.down_b = in(net.down.b);
    net.quantizes_x = format == QV_FORMAT_INT8_ROTATED;
    if (!net.quantizes_x) net.options.mode = QV_INT8_WEIGHT_ONLY;
    return net;
}

static results run_experts(const experts *net, bool saves) {
    const array *inputs[] = {net->x,         net->x,      net->weights, net->gate_up.a,
                             net->gate_up.b, net->down.a, net->down.b};
    results got;
    for (int i = 0; i < RESULT_COUNT; i++) got.of[i] = zeros_like(inputs[i]);
    const shape kept = with_last(net->size.tokens, net->size.top_k * 2 * net->size.inner);
    array *saved = saves ? zeros(net->x->dtype, kept) : NULL;
    RUN(qv_experts(context, in(net->x), in(net->indices), in(net->weights), net->gate_up.weight,
                   net->down.weight, &net->options, out(got.of[Y]), out(saved)));
    RUN(qv_experts_backward(context, in(net->grad_y), in(net->x), in(net->indices),
                            in(net->weights), net->gate_up.weight, net->down.weight, in(saved),
                            &net->options, out(got.of[GRAD_X]), out(got.of[GRAD_WEIGHTS]),
                            out(got.of[GATE_UP_A]), out(got.of[GATE_UP_B]), out(got.of[DOWN_A]),
                            out(got.of[DOWN_B])));
    return got;
}

static void expect_same_results(results got, results wanted) {
    for (int i = 0; i < RESULT_COUNT; i++) expect_same(result_names[i], got.of[i], wanted.of[i]);
}

static stacked_layer in_float64(stack layer) {
    const matrix none = new_matrix(0, 0);
    return (stacked_layer){to_matrix(layer.decoded), layer.a ? to_matrix(layer.a) : none,
                           layer.b ? to_matrix(layer.b) : none};
}

/* Where x is quantized, this checks only to the size of that step's noise. */
static void check_experts(const experts *net) {
    const mixture given = {to_matrix(net->x),       to_matrix(net->indices),
                           to_matrix(net->weights), in_float64(net->gate_up),
                           in_float64(net->down),   net->options.lora_scale};
    const mixture_results all = mix_experts(&given, to_matrix(net->grad_y));
    const matrix wanted[] = {all.y,         all.grad_x, all.grad_weights, all.gate_up.a,
                             all.gate_up.b, all.down.a, all.down.b};
    const results got = run_experts(net, true);
    for (int i = 0; i < RESULT_COUNT; i++) {
        if (!got.of[i]) continue;
        matrix expected = wanted[i];
        expected.typical = i == GRAD_WEIGHTS ? sqrt((double)net->size.width) : 1;
        const double bound = fmax(error_bound(net->x->dtype), error_bound(got.of[i]->dtype));
        expect_within(result_names[i], got.of[i], expected, net->quantizes_x ? 4e-2 : 2 * bound);
    }
    CASE("recomputed") expect_same_results(run_experts(net, false), got);
}

TEST(both_passes_follow_their_formulas) {
    const mixture_size sizes[] = {{SHAPE(1), 2, 4, 64, 32, 0, 0},
                                  {SHAPE(2, 9), 3, 5, 35, 18, 3, 2},
                                  {SHAPE(70), 2, 3, 48, 40, 0, 8},
                                  {SHAPE(6), 1, 40, 16, 8, 4, 0}};
    for (size_t i = 0; i < COUNT(sizes); i++)
        EACH_STACKED_FORMAT(format)
            EACH_FLOAT(dtype)
                CASE("size %d %s", (int)i, qv_dtype_name(dtype)) {
                    const experts net = new_experts(sizes[i], format, dtype);
                    check_experts(&net);
                }
}

TEST(one_expert_may_get_every_token_and_all_may_get_none) {
    const mixture_size size = {SHAPE(530), 2, 3, 16, 8, 2, 2};
    for (int64_t index = 1; index <= size.experts; index++)
        CASE("all choices are %d", (int)index) {
            experts net = new_experts(size, QV_FORMAT_INT8, QV_F32);
            net.indices = filled(QV_I32, net.indices->shape, (double)index);
            check_experts(&net);
        }
}

TEST(rows_may_be_wider_than_a_span) {
    const experts wide = new_experts((mixture_size){SHAPE(3), 2, 2, 1030, 8, 0, 0}, 0, QV_F32);
    const experts deep = new_experts((mixture_size){SHAPE(3), 2, 2, 8, 1030, 0, 0}, 0, QV_F32);
    check_experts(&wide);
    check_experts(&deep);
}

/* Sizes for a GPU's tensor cores: tiles with ragged edges, more experts than a warp looks through
 * at once, few rows at a great depth, an expert of several bands, and adapters of several tiles. */
TEST_ON(ON_GPUS, tiles_of_every_kind_follow_the_formulas) {
    const mixture_size sizes[] = {{SHAPE(290), 2, 3, 272, 80, 0, 0},
                                  {SHAPE(140), 9, 135, 32, 16, 0, 0},
                                  {SHAPE(14), 4, 7, 1440, 48, 0, 0},
                                  {SHAPE(2400), 2, 1, 16, 16, 0, 0},
                                  {SHAPE(100), 2, 2, 80, 144, 20, 40}};
    for (size_t i = 0; i < COUNT(sizes); i++)
        EACH_STACKED_FORMAT(format)
            CASE("size %d", (int)i) {
                const qv_dtype dtype = (i + format) % 2 ? QV_F16 : QV_BF16;
                const experts net = new_experts(sizes[i], format, dtype);
                check_experts(&net);
            }
}

/* Sends all tokens to the third expert. A CPU runs the layer's own kernels for it. A GPU's add up
 * in another order, which changes no sum of codes; the bound is far below what quantizing does. */
static void compare_with_mlp(experts net, bool has_only_codes) {
    const mixture_size size = net.size;
    net.indices = filled(QV_I32, net.indices->shape, 2);
    net.weights = filled(QV_F32, net.indices->shape, 1);
    qv_int8_options options = qv_int8_defaults();
    options.activation = QV_ACTIVATION_SWIGLU;
    options.mode = net.options.mode;
    options.threshold = net.options.threshold;
    qv_weight *gate_up = NULL, *down = NULL;
    MUST(qv_weight_view_rows(net.gate_up.weight, 4 * size.inner, 2 * size.inner, &gate_up));
    keep_weight(gate_up);
    MUST(qv_weight_view_rows(net.down.weight, 2 * size.width, size.width, &down));
    keep_weight(down);
    const double bound = fmax(1e-3, error_bound(net.x->dtype));
    EACH_BACKWARD(options) {
        net.options.backward = options.backward;
        array *y = zeros_like(net.x), *grad_x = zeros_like(net.x);
        RUN(qv_int8_mlp(context, in(net.x), gate_up, NULL, down, NULL, &options, out(y), NULL));
        RUN(qv_int8_mlp_backward(context, in(net.grad_y), in(net.x), gate_up, NULL, down, NULL,
                                 &options, out(grad_x), NULL, NULL));
        const results got = run_experts(&net, true);
        if (!target.cuda || has_only_codes)
            expect_equal("y", got.of[Y], to_matrix(y));
        else
            expect_within("y", got.of[Y], to_matrix(y), bound);
        if (!target.cuda || (has_only_codes && options.backward == QV_INT8_BACKWARD_INT8))
            expect_equal("grad_x", got.of[GRAD_X], to_matrix(grad_x));
        else
            expect_within("grad_x", got.of[GRAD_X], to_matrix(grad_x), bound);
    }
}

/* These three check the paths which quantize x or the gradient. */
TEST(an_expert_is_an_mlp_over_its_rows) {
    EACH_STACKED_FORMAT(format) {
        experts net = new_experts((mixture_size){SHAPE(20), 1, 3, 128, 64, 0, 0}, format, QV_F32);
        if (!target.cuda) net.options.mode = QV_INT8_AUTO; /* a GPU's has a rule of its own */
        compare_with_mlp(net, net.quantizes_x);
    }
}

TEST(a_rotated_expert_has_the_bits_of_the_layers_in_every_kernel) {
    const mixture_size sizes[] = {{SHAPE(11), 1, 3, 272, 80, 0, 0},
                                  {SHAPE(150), 1, 3, 272, 80, 0, 0},
                                  {SHAPE(70), 1, 3, 70, 21, 0, 0},
                                  {SHAPE(800), 1, 3, 48, 16, 0, 0}};
    for (size_t i = 0; i < COUNT(sizes) - !target.cuda; i++)
        EACH_FLOAT(dtype)
            CASE("size %d %s", (int)i, qv_dtype_name(dtype))
                compare_with_mlp(new_experts(sizes[i], QV_FORMAT_INT8_ROTATED, dtype), true);
}

TEST(an_experts_outlier_columns_are_those_of_its_rows) {
    for (int threshold = 0; threshold <= 6; threshold += 6)
        CASE("threshold %d", threshold) {
            const mixture_size size = {SHAPE(40), 1, 3, 272, 64, 0, 0};
            experts net = new_experts(size, QV_FORMAT_INT8, QV_F32);
            net.x = standard_input(QV_F32, net.x->shape, 3);
            net.options.mode = QV_INT8_LLM_INT8;
            net.options.threshold = (float)threshold;
            compare_with_mlp(net, false);

            /* The last token goes to another expert, where all of its values become outliers. */
            net.indices = filled(QV_I32, net.indices->shape, 2);
            set(net.indices, 39, 1);
            const array *before = rows_of(run_experts(&net, true).of[Y], 0, 39);
            fill_row(net.x, 39, 7);
            expect_same("y", rows_of(run_experts(&net, true).of[Y], 0, 39), before);
        }
}

typedef struct recorded_pass {
    const experts *net;
    qv_tensor *x, *indices, *weights, *grad_y, *y, *grad_x;
} recorded_pass;

static qv_status run_both_passes(void *user) {
    const recorded_pass *pass = user;
    const experts *net = pass->net;
    const qv_status status =
        qv_experts(context, pass->x, pass->indices, pass->weights, net->gate_up.weight,
                   net->down.weight, &net->options, pass->y, NULL);
    if (status != QV_OK) return status;
    return qv_experts_backward(context, pass->grad_y, pass->x, pass->indices, pass->weights,
                               net->gate_up.weight, net->down.weight, NULL, &net->options,
                               pass->grad_x, NULL, NULL, NULL, NULL, NULL);
}

static void check_replays(experts net) {
    array *y = zeros_like(net.x), *grad_x = zeros_like(net.x);
    recorded_pass pass = {&net,           in(net.x), in(net.indices), in(net.weights),
                          in(net.grad_y), in(y),     in(grad_x)};
    qv_graph *graph = NULL;
    MUST(qv_graph_record(context, run_both_passes, &pass, &graph));
    const int64_t last = net.size.experts, ranges[][2] = {{0, last}, {1, 1}, {last, last}};
    for (size_t i = 0; i < COUNT(ranges); i++) {
        net.indices = integers(QV_I32, net.indices->shape, ranges[i][0], ranges[i][1]);
        MUST(qv_tensor_copy(context, in(net.indices), pass.indices));
        MUST(qv_graph_replay(context, graph));
        const results wanted = run_experts(&net, true);
        expect_same("y", fetch(y), wanted.of[Y]);
        expect_same("grad_x", fetch(grad_x), wanted.of[GRAD_X]);
    }
    qv_graph_destroy(graph);
}

TEST_ON(ON_GPUS, a_graph_follows_the_routing_of_each_replay) {
    for (int64_t tokens = 3; tokens <= 300; tokens *= 100)
        EACH_STACKED_FORMAT(format)
            CASE("%d tokens", (int)tokens) {
                const mixture_size size = {SHAPE(tokens), 2, 5, 64, 32, 0, 4};
                check_replays(new_experts(size, format, QV_F16));
            }
}

TEST(results_depend_on_neither_threads_nor_scratch) {
    const mixture_size size = {SHAPE(90), 2, 4, 272, target.cuda ? 144 : 136, 4, 4};
    EACH_STACKED_FORMAT(format) {
        experts net = new_experts(size, format, target.cuda ? QV_BF16 : QV_F32);
        net.options.mode = QV_INT8_AUTO;
        use_threads(1);
        const results first = run_experts(&net, true);
        CASE("with scratch full of NaNs") {
            count_allocations();
            expect_same_results(run_experts(&net, true), first);
        }
        CASE("on 3 threads") {
            use_threads(3);
            expect_same_results(run_experts(&net, true), first);
        }
    }
}

TEST(an_index_outside_spoils_its_token_alone) {
    experts net = new_experts((mixture_size){SHAPE(4), 2, 3, 16, 8, 2, 2}, 0, QV_F32);
    set(net.indices, 2, 3), set(net.indices, 5, 3), set(net.indices, 0, 3);
    set(net.weights, 0, NAN); /* of a skipped choice, so it doesn't count */
    const results skipped = run_experts(&net, true);
    set(net.indices, 2, -1), set(net.indices, 5, 4);
    const results got = run_experts(&net, true);
    for (int result = Y; result <= GRAD_X; result++)
        for (int64_t i = 0; i < net.x->count; i++) {
            const double value = get(got.of[result], i);
            CHECK(i / 16 == 1 || i / 16 == 2 ? isnan(value) : value == get(skipped.of[result], i));
        }
    CHECK(isnan(get(got.of[GRAD_WEIGHTS], 2)) && get(got.of[GRAD_WEIGHTS], 0) == 0);
    for (int result = GATE_UP_A; result < RESULT_COUNT; result++)
        expect_same(result_names[result], got.of[result], skipped.of[result]);
}

TEST(an_infinity_spoils_its_token_alone) {
    for (int64_t tokens = 4; tokens <= 40; tokens *= 10)
        EACH_STACKED_FORMAT(format)
            CASE("%d tokens", (int)tokens) {
                const mixture_size size = {SHAPE(tokens), 2, 3, 32, 32, 0, 0};
                experts net = new_experts(size, format, QV_BF16);
                net.indices = integers(QV_I32, net.indices->shape, 0, size.experts - 1);
                const array *before = run_experts(&net, true).of[Y];
                set(net.x, size.width + 5, INFINITY);
                const array *y = run_experts(&net, true).of[Y];
                for (int64_t i = 0; i < y->count; i++)
                    CHECK(i / size.width == 1 ? isnan(get(y, i)) : get(y, i) == get(before, i));
            }
}

TEST_ON(ON_ONE_CPU_TIER, stacks_and_adapters_must_fit) {
    const experts net = new_experts((mixture_size){SHAPE(4), 2, 3, 16, 8, 2, 0}, 0, QV_F32);
    array *y = zeros_like(net.x);
    const qv_tensor *x = in(net.x), *indices = in(net.indices), *weights = in(net.weights);
    const qv_weight *gate_up = net.gate_up.weight, *down = net.down.weight;
    const qv_weight *of_two = quantize_weight(zeros(QV_F32, SHAPE(2 * 16, 8)));
    REFUSED(QV_ERROR_SHAPE, "down",
            qv_experts(context, x, indices, weights, gate_up, of_two, NULL, out(y), NULL));
    qv_experts_options options = net.options;
    options.gate_up_a = NULL;
    REFUSED(QV_ERROR_ARGUMENT, "gate_up_a",
            qv_experts(context, x, indices, weights, gate_up, down, &options, out(y), NULL));
    options.gate_up_a = in(zeros(net.gate_up.a->dtype, SHAPE(2, 16)));
    REFUSED(QV_ERROR_SHAPE, "gate_up_a",
            qv_experts(context, x, indices, weights, gate_up, down, &options, out(y), NULL));
    options = net.options;
    options.lora_scale = NAN;
    REFUSED(QV_ERROR_ARGUMENT, "lora_scale",
            qv_experts(context, x, indices, weights, gate_up, down, &options, out(y), NULL));
    REFUSED(QV_ERROR_ARGUMENT, "grad_down_a",
            qv_experts_backward(context, x, x, indices, weights, gate_up, down, NULL, &net.options,
                                NULL, NULL, NULL, NULL, out(y), NULL));
}

PROPERTY(experts_follow_their_formulas, "experts experts_backward") {
    const mixture_size size = {draw_shape(0, 40),
                               draw_choice("top_k", 4),
                               1 + draw_choice("experts", 6),
                               8 + draw_size(40),
                               8 + draw_size(40),
                               draw_choice("gate_up's rank", 4),
                               draw_choice("down's rank", 4)};
    const qv_format format = (qv_format)draw_choice("format", QV_FORMAT_FP4 + 1);
    const experts net = new_experts(size, format, draw_float_type());
    check_experts(&net);
}

/* One row's choices, by counting the experts that come before each. */
static void choose_in_float64(const double *logits, int64_t count,
                              qv_choose_experts_options options, double *indices, double *weights) {
    double largest = -INFINITY, sum = 0;
    for (int64_t e = 0; e < count; e++) largest = fmax(largest, logits[e]);
    for (int64_t e = 0; e < count; e++) {
        int64_t place = 0;
        for (int64_t other = 0; other < count; other++)
            place += logits[other] > logits[e] || (logits[other] == logits[e] && other < e);
        if (place < options.top_k || !options.normalize) sum += exp(logits[e] - largest);
        if (place >= options.top_k) continue;
        indices[place] = (double)e;
        weights[place] = exp(logits[e] - largest);
    }
    for (int64_t j = 0; j < options.top_k; j++) weights[j] /= sum;
}

PROPERTY(the_likeliest_experts_are_chosen, "choose_experts") {
    const shape tokens = draw_shape(0, 20);
    const int64_t count = 1 + draw_size(200);
    qv_choose_experts_options options = qv_choose_experts_defaults();
    options.top_k = 1 + draw_choice("top_k", count < 40 ? (int)count : 40);
    options.normalize = draw_choice("normalize", 2);
    array *logits =
        draw_values("logits", draw_float_type(), with_last(tokens, count), VALUES_PLAIN);
    array *indices = zeros(QV_I32, with_last(tokens, options.top_k));
    array *weights = zeros(QV_F32, indices->shape);
    RUN(qv_choose_experts(context, in(logits), &options, out(indices), out(weights)));
    const matrix values = to_matrix(logits), chosen = new_matrix(values.rows, options.top_k);
    const matrix shares = new_matrix(values.rows, options.top_k);
    for (int64_t row = 0; row < values.rows; row++)
        choose_in_float64(values.at + row * count, count, options, chosen.at + row * options.top_k,
                          shares.at + row * options.top_k);
    expect_equal("indices", indices, chosen);
    expect_elements("weights", weights, shares, 1e-5, 1e-30);
}

TEST(a_row_without_a_softmax_gets_distinct_experts_and_weights_of_nan) {
    const double values[] = {1,         NAN,       3,         INFINITY,  0, 1,
                             -INFINITY, -INFINITY, -INFINITY, -INFINITY, 0, -INFINITY};
    array *logits = from_doubles(QV_F32, SHAPE(4, 3), values);
    array *indices = zeros(QV_I32, SHAPE(4, 2)), *weights = zeros(QV_F32, SHAPE(4, 2));
    RUN(qv_choose_experts(context, in(logits), NULL, out(indices), out(weights)));
    const double chosen[] = {2, 0, 0, 2, 0, 1, 1, 0},
                 shares[] = {NAN, NAN, NAN, NAN, NAN, NAN, 1, 0};
    expect_equal("indices", indices, to_matrix(from_doubles(QV_I32, indices->shape, chosen)));
    expect_equal("weights", weights, to_matrix(from_doubles(QV_F32, weights->shape, shares)));
    qv_choose_experts_options options = qv_choose_experts_defaults();
    options.top_k = 4;
    REFUSED(QV_ERROR_ARGUMENT, "top_k",
            qv_choose_experts(context, in(logits), &options, out(indices), out(weights)));
}
