/* The decoder block over a caller's tensors. */
#include "fixtures/draw.h"
#include "fixtures/sample_call.h"
#include "reference/attention.h"
#include "reference/models.h"
#include "reference/slopes.h"

/* The first block of a tiny model, on two sequences with a row of padding between them. */
typedef struct block_call {
    tiny_model *tiny;
    qv_block_layer layers[QV_BLOCK_LAYERS];
    array *a[QV_BLOCK_LAYERS], *b[QV_BLOCK_LAYERS];
    qv_int8_options int8;
    qv_lora_options lora;
    qv_block_options options;
    qv_sequence table[2];
    array *x, *grad_y, *positions, *frequencies, *sequences;
    matrix exact_x;
} block_call;

static array *tensor_in(const block_call *call, const char *module, const char *key) {
    return (array *)tiny_tensor(call->tiny, "model.layers.0.%s.%s", module, key);
}

static tiny_adapter *adapter_at(const block_call *call, int place) {
    return adapter_of(call->tiny, tensor_in(call, tiny_linear_names[place], "weight"));
}

static void add_layer(block_call *call, int place, bool quantized, int64_t rank) {
    array *weight = tensor_in(call, tiny_linear_names[place], "weight");
    qv_block_layer *layer = &call->layers[place];
    *layer = (qv_block_layer){.size = sizeof *layer,
                              .bias = in(tensor_in(call, tiny_linear_names[place], "bias")),
                              .options = &call->lora};
    if (quantized) {
        layer->weight = quantize_weight(weight);
        RUN(qv_int8_weight_dequantize(context, layer->weight, out(weight)));
    } else {
        layer->matrix = in(weight);
    }
    if (rank == 0) return;
    layer->a = in(call->a[place] = gaussian(QV_F32, SHAPE(rank, weight->columns), 0.1));
    layer->b = in(call->b[place] = gaussian(QV_F32, SHAPE(weight->rows, rank), 0.1));
    *adapter_at(call, place) =
        (tiny_adapter){to_matrix(call->a[place]), to_matrix(call->b[place]), call->lora.scale};
}

static block_call *new_call(tiny_design design, qv_dtype dtype, int32_t first, int32_t second) {
    block_call *call = allocate_zeroed(1, sizeof *call);
    const int32_t rows = first + 1 + second;
    call->tiny = draw_model(design, dtype);
    call->int8 = qv_int8_defaults();
    call->int8.mode = QV_INT8_WEIGHT_ONLY;
    call->lora = (qv_lora_options){sizeof call->lora, 2, 0, 0, &call->int8};
    call->options = qv_block_defaults();
    call->options.eps = TINY_EPSILON;
    call->options.window = design.window;
    call->table[0] = (qv_sequence){0, first, 0, first};
    call->table[1] = (qv_sequence){first + 1, second, first + 1, second};
    call->sequences = table_of(call->table, 2);
    call->x = gaussian(dtype, SHAPE(rows, TINY_WIDTH), 1);
    call->exact_x = to_matrix(call->x);
    call->grad_y = gaussian(dtype, call->x->shape, 1);
    fill_row(call->grad_y, first, 0);
    call->positions = zeros(QV_I32, SHAPE(rows));
    for (int32_t i = 0; i < rows; i++) set(call->positions, i, i <= first ? i : i - first - 1);
    call->frequencies = zeros(QV_F32, SHAPE(design.head_size / 2));
    for (int64_t i = 0; i < call->frequencies->count; i++)
        set(call->frequencies, i, pow(TINY_THETA, -2.0 * (double)i / design.head_size));
    return call;
}

#define NORMS_AND_ROWS(call)                                                                       \
    in(tensor_in(call, "input_layernorm", "weight")),                                              \
        in(tensor_in(call, "post_attention_layernorm", "weight")),                                 \
        in(tensor_in(call, "self_attn.q_norm", "weight")),                                         \
        in(tensor_in(call, "self_attn.k_norm", "weight")), in((call)->positions),                  \
        in((call)->frequencies), in((call)->sequences)

#define FORWARD(call, y, saved)                                                                    \
    qv_decoder_block(context, in((call)->x), (call)->layers, QV_BLOCK_LAYERS,                      \
                     NORMS_AND_ROWS(call), NULL, &(call)->options, NULL, NULL, y, saved)

static array *new_saved(block_call *call) {
    qv_output_info y = {0}, saved = {0};
    const qv_list layers = {call->layers, QV_BLOCK_LAYERS};
    const void *arguments[] = {
        in(call->x), &layers, NORMS_AND_ROWS(call), NULL, &call->options, NULL, NULL, &y, &saved};
    MUST(qv_op_describe_outputs(find_op("decoder_block"), (void *const *)arguments));
    return zeros(saved.dtype, SHAPE(saved.shape[0]));
}

static array *forward(block_call *call, array *saved) {
    array *y = zeros_like(call->x);
    RUN(qv_decoder_block(context, in(call->x), call->layers, QV_BLOCK_LAYERS, NORMS_AND_ROWS(call),
                         NULL, &call->options, NULL, NULL, out(y), out(saved)));
    return y;
}

typedef struct block_gradients {
    array *x, *a[QV_BLOCK_LAYERS], *b[QV_BLOCK_LAYERS];
} block_gradients;

static block_gradients backward(block_call *call, array *saved) {
    block_gradients grad = {.x = zeros_like(call->x)};
    for (int i = 0; i < QV_BLOCK_LAYERS; i++) {
        call->layers[i].grad_a = out(grad.a[i] = zeros_like(call->a[i]));
        call->layers[i].grad_b = out(grad.b[i] = zeros_like(call->b[i]));
    }
    RUN(qv_decoder_block_backward(context, in(call->grad_y), in(call->x), call->layers,
                                  QV_BLOCK_LAYERS, NORMS_AND_ROWS(call), in(saved), &call->options,
                                  out(grad.x)));
    return grad;
}

static matrix reference_rows(const block_call *call, qv_sequence sequence) {
    const matrix x = {sequence.query_count, TINY_WIDTH,
                      call->exact_x.at + (ptrdiff_t)sequence.first_query * TINY_WIDTH, 0};
    return reference_block(call->tiny, 0, x);
}

static double weighted_output(const void *job) {
    const block_call *call = job;
    double sum = 0;
    for (const qv_sequence *sequence = call->table; sequence < call->table + 2; sequence++) {
        const matrix y = reference_rows(call, *sequence);
        for (int64_t i = 0; i < y.rows * y.columns; i++)
            sum += y.at[i] * get(call->grad_y, (int64_t)sequence->first_query * TINY_WIDTH + i);
    }
    return sum;
}

static void expect_same_gradients(block_gradients found, block_gradients wanted) {
    expect_same("grad_x", found.x, wanted.x);
    for (int i = 0; i < QV_BLOCK_LAYERS; i++) {
        expect_same("grad_a", found.a[i], wanted.a[i]);
        expect_same("grad_b", found.b[i], wanted.b[i]);
    }
}

PROPERTY(decoder_block, "decoder_block decoder_block_backward") {
    const tiny_design designs[] = {tiny_llama, tiny_mistral, tiny_qwen2, tiny_qwen3};
    const qv_dtype dtype = draw_float_type();
    block_call *call = new_call(designs[draw_choice("design", COUNT(designs))], dtype,
                                3 + draw_choice("more rows", 6), draw_choice("second rows", 3));
    const int checked = draw_choice("checked layer", QV_BLOCK_LAYERS);
    for (int i = 0; i < QV_BLOCK_LAYERS; i++)
        add_layer(call, i, one_in(2), i == checked || one_in(2) ? 1 + random_below(9) : 0);
    array *saved = new_saved(call);
    const array *y = forward(call, saved);
    const double bound = 2 * error_bound(dtype); /* of a chain of layers */
    for (int i = 0; i < 2; i++)
        expect_within("y", rows_of(y, call->table[i].first_query, call->table[i].query_count),
                      reference_rows(call, call->table[i]), bound);
    expect_same("y without saved", forward(call, NULL), y);
    const block_gradients grad = backward(call, saved);
    const objective output = {weighted_output, call};
    expect_slope("grad_x", grad.x, call->exact_x, output, bound);
    if (one_in(2))
        expect_slope("grad_a", grad.a[checked], adapter_at(call, checked)->a, output, bound);
    else
        expect_slope("grad_b", grad.b[checked], adapter_at(call, checked)->b, output, bound);
    CASE("recomputed") expect_same_gradients(backward(call, NULL), grad);
}

static block_call *adapted_call_in(qv_dtype dtype, tiny_design design) {
    block_call *call = new_call(design, dtype, 9, 4);
    for (int i = 0; i < QV_BLOCK_LAYERS; i++) add_layer(call, i, false, 4);
    return call;
}

static block_call *adapted_call(tiny_design design) {
    return adapted_call_in(QV_F32, design);
}

static double library_output(block_call *call) {
    const array *y = forward(call, NULL);
    double sum = 0;
    for (int64_t i = 0; i < y->count; i++) sum += get(y, i) * get(call->grad_y, i);
    return sum;
}

TEST_ON(ON_EACH_BACK_END, both_passes_drop_the_same_values) {
    block_call *call = adapted_call(tiny_llama);
    const array *whole = forward(call, NULL);
    call->lora.dropout = 0.5f;
    const array *dropped = forward(call, NULL);
    call->options.seed++;
    CHECK(relative_error(dropped, to_matrix(whole)) > 0.03);
    CHECK(relative_error(forward(call, NULL), to_matrix(dropped)) > 0.03);
    const block_gradients grad = backward(call, NULL);
    for (int i = 0; i < QV_BLOCK_LAYERS; i++) { /* a small step along each gradient */
        double squares = 0, rise = 0;
        for (int64_t at = 0; at < grad.a[i]->count; at++) squares += pow(get(grad.a[i], at), 2);
        for (int sign = 1; sign >= -1; sign -= 2) {
            array *moved = copy_of(call->a[i]);
            for (int64_t at = 0; at < moved->count; at++)
                set(moved, at, get(moved, at) + sign * 0.1 * get(grad.a[i], at) / squares);
            call->layers[i].a = in(moved);
            rise += sign * library_output(call);
        }
        call->layers[i].a = in(call->a[i]);
        EXPECT(fabs(rise / 0.2 - 1) < 0.005, "layer %d rose by %g; expected 0.2", i, rise);
    }
}

/* Replaces some layers' matrices and biases by views of one matrix and one vector. */
static void lay_out_together(block_call *call, int first, int count, const char *key) {
    int64_t total = 0, offset = 0;
    if (!tensor_in(call, tiny_linear_names[first], key)) return;
    for (int i = first; i < first + count; i++)
        total += tensor_in(call, tiny_linear_names[i], key)->count;
    qv_tensor *joined = in(zeros(QV_F32, SHAPE(total)));
    for (int i = first; i < first + count; i++) {
        array *own = tensor_in(call, tiny_linear_names[i], key);
        qv_tensor *view = NULL;
        MUST(qv_tensor_view(joined, offset, own->shape.rank, own->shape.sizes, NULL, &view));
        MUST(qv_tensor_copy(context, in(own), keep_tensor(view)));
        *(own->shape.rank == 2 ? &call->layers[i].matrix : &call->layers[i].bias) = view;
        offset += own->count;
    }
}

TEST_ON(ON_EACH_BACK_END, neighbouring_weights_are_joined_only_on_request) {
    block_call *call = adapted_call(tiny_qwen2);
    const array *y = forward(call, NULL);
    const block_gradients apart = backward(call, NULL);
    lay_out_together(call, 0, 3, "weight");
    lay_out_together(call, 4, 2, "weight");
    expect_same_gradients(backward(call, NULL), apart);
    call->options.join = true;
    for (int with_biases = 0; with_biases < 2; with_biases++)
        CASE("biases %s", with_biases ? "together" : "apart") {
            if (with_biases) lay_out_together(call, 0, 3, "bias");
            expect_close("y", forward(call, NULL), to_matrix(y));
            const array *grad_x = backward(call, NULL).x;
            expect_close("grad_x", grad_x, to_matrix(apart.x));
            CHECK(memcmp(grad_x->data, apart.x->data, grad_x->bytes) != 0); /* in another order */
        }
}

static void check_cache(qv_dtype dtype) {
    block_call *call = adapted_call_in(dtype, tiny_qwen3);
    const array *whole = forward(call, NULL), *x = call->x, *positions = call->positions;
    array *keys = zeros(dtype, SHAPE(12, tiny_qwen3.kv_heads, tiny_qwen3.head_size));
    array *values = zeros_like(keys);
    for (int32_t first = 0, count = 7; first < 9; first += count, count = 1) {
        array *y = zeros(dtype, SHAPE(count, TINY_WIDTH)), *slots = zeros(QV_I32, SHAPE(count));
        call->positions = zeros_like(slots);
        for (int32_t i = 0; i < count; i++) {
            set(call->positions, i, get(positions, first + i));
            set(slots, i, 2 + first + i);
        }
        call->sequences = table_of(&(qv_sequence){0, count, 2, first + count}, 1);
        RUN(qv_decoder_block(context, in(rows_of(x, first, count)), call->layers, QV_BLOCK_LAYERS,
                             NORMS_AND_ROWS(call), in(slots), &call->options, in_out(keys),
                             in_out(values), out(y), NULL));
        expect_close("y", y, to_matrix(rows_of(whole, first, count)));
    }
}

TEST(a_cache_gives_the_rows_of_the_whole_sequence) {
    for (qv_dtype dtype = QV_F32; dtype <= QV_BF16; dtype++)
        CASE("%s", qv_dtype_name(dtype)) check_cache(dtype);
}

TEST_ON(ON_EACH_BACK_END, no_rows_give_gradients_of_zero) {
    block_call *call = adapted_call(tiny_llama);
    call->x = call->grad_y = zeros(QV_F32, SHAPE(0, TINY_WIDTH));
    call->positions = zeros(QV_I32, SHAPE(0));
    forward(call, new_saved(call));
    const block_gradients grad = backward(call, NULL);
    for (int i = 0; i < QV_BLOCK_LAYERS; i++) {
        expect_same("grad_a", grad.a[i], zeros_like(call->a[i]));
        expect_same("grad_b", grad.b[i], zeros_like(call->b[i]));
    }
}

TEST_ON(ON_ONE_CPU_TIER, a_block_that_does_not_fit_together_is_refused) {
    block_call *call = adapted_call(tiny_llama);
    array *y = zeros_like(call->x);
    for (int i = 0; i < QV_BLOCK_LAYERS; i++)
        CASE("layer %d", i) {
            const qv_block_layer right = call->layers[i];
            call->layers[i].matrix = in(zeros(QV_F32, SHAPE(8, 8)));
            REFUSED(QV_ERROR_SHAPE, "matrix", FORWARD(call, out(y), NULL));
            call->layers[i] = right;
            call->layers[i].b = NULL;
            REFUSED(QV_ERROR_ARGUMENT, "b", FORWARD(call, out(y), NULL));
            call->layers[i] = right;
        }
    REFUSED(QV_ERROR_ARGUMENT, "overlaps", FORWARD(call, in(call->x), NULL));
    REFUSED(QV_ERROR_SHAPE, "saved", FORWARD(call, out(y), out(zeros(QV_I32, SHAPE(5)))));
    REFUSED(QV_ERROR_ARGUMENT, "layers",
            qv_decoder_block(context, in(call->x), call->layers, 6, NORMS_AND_ROWS(call), NULL,
                             NULL, NULL, NULL, out(y), NULL));
    REFUSED(QV_ERROR_ARGUMENT, "grad_a",
            qv_decoder_block_backward(context, in(call->grad_y), in(call->x), call->layers,
                                      QV_BLOCK_LAYERS, NORMS_AND_ROWS(call), NULL, NULL, out(y)));
    call->frequencies = zeros(QV_F32, SHAPE(7));
    REFUSED(QV_ERROR_SHAPE, "frequencies", FORWARD(call, out(y), NULL));
}
