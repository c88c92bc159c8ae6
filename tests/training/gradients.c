/* The gradients of RMSNorm, RoPE and attention. */
#include "fixtures/draw.h"
#include "reference/attention.h"

static void check_norm(qv_dtype dtype, int64_t rows, int64_t width) {
    const double size = dtype != QV_F16 && one_in(4) ? 1e25 : 1; /* whose squares overflow */
    array *s = gaussian(dtype, SHAPE(rows, width), size), *grad_y = gaussian(dtype, s->shape, 1);
    array *weight = draw_bias("weight", width);
    array *grad_sum = one_in(2) ? gaussian(dtype, s->shape, 1 / size) : NULL;
    array *grad_weight = zeros_like(weight);
    const qv_norm_options options = {sizeof options, one_in(2) ? 1e-5f : 0.5f};
    matrix wanted = new_matrix(rows, width), wanted_weight = new_matrix(1, width);
    for (int64_t first = 0; first < s->count; first += width) {
        double square = options.eps, product = 0;
        for (int64_t i = 0; i < width; i++) {
            square += pow(get(s, first + i), 2) / (double)width;
            product += get(s, first + i) * get(grad_y, first + i) * (weight ? get(weight, i) : 1);
        }
        for (int64_t i = 0, at = first; i < width; i++, at++) {
            wanted.at[at] = get(grad_y, at) * (weight ? get(weight, i) : 1) / sqrt(square) -
                            get(s, at) * product / (double)width / pow(square, 1.5) +
                            (grad_sum ? get(grad_sum, at) : 0);
            wanted_weight.at[i] += get(grad_y, at) * get(s, at) / sqrt(square);
        }
    }
    wanted.typical = 1 / size;
    wanted_weight.typical = 1;
    const bool in_place = draw_choice("in place", 2);
    array *grad_x = in_place ? grad_y : zeros_like(s);
    RUN(qv_rms_norm_backward(context, in(grad_y), in(s), in(weight), in(grad_sum), &options,
                             in_place ? in_out(grad_x) : out(grad_x), out(grad_weight)));
    expect_close("grad_x", grad_x, wanted);
    if (weight) expect_close("grad_weight", grad_weight, wanted_weight);
}

PROPERTY(rms_norm_backward, "rms_norm_backward") {
    const qv_dtype dtype = draw_float_type();
    const int64_t width = draw_size(1100);
    check_norm(dtype, draw_size(40), width);
}

/* A GPU holds only so much of a row in registers, and gives a block several of many rows. */
TEST(the_norms_gradients_take_long_rows_and_many) {
    static const int64_t sizes[][2] = {{3, 4096}, {2, 9000}, {2, 9001}, {1500, 24}, {1500, 9}};
    for (size_t i = 0; i < COUNT(sizes); i++)
        EACH_FLOAT(dtype)
            CASE("%d by %d, %s", (int)sizes[i][0], (int)sizes[i][1], qv_dtype_name(dtype))
                check_norm(dtype, sizes[i][0], sizes[i][1]);
}

PROPERTY(rope_backward, "rope_backward") {
    const int64_t size = 1 + draw_size(255), rows = draw_size(20), heads = draw_size(5);
    const int64_t pairs = one_in(2) ? size / 2 : draw_size(size / 2);
    array *grad_y = gaussian(draw_float_type(), SHAPE(rows, heads, size), 1);
    array *positions = integers(QV_I32, SHAPE(rows), 0, 100000);
    array *frequencies = uniform(QV_F32, SHAPE(pairs), 0, 1), *grad_x = zeros_like(grad_y);
    qv_rope_options options = qv_rope_defaults();
    options.interleaved = draw_choice("interleaved", 2);
    options.factor = one_in(2) ? 1.0f : 1.3f;
    matrix wanted = to_matrix(grad_y);
    for (int64_t head = 0; head < rows * heads; head++)
        for (int64_t i = 0; i < pairs; i++) {
            const double angle = (float)get(positions, head / heads) * (float)get(frequencies, i);
            double *first = wanted.at + head * size + (options.interleaved ? 2 * i : i);
            double *second = first + (options.interleaved ? 1 : pairs);
            const double a = *first * options.factor, b = *second * options.factor;
            *first = a * cos(angle) + b * sin(angle);
            *second = b * cos(angle) - a * sin(angle);
        }
    wanted.typical = 1;
    RUN(qv_rope_backward(context, in(grad_y), in(positions), in(frequencies), &options,
                         out(grad_x)));
    expect_close("grad_x", grad_x, wanted);
}

typedef struct head_gradients {
    matrix q, k, v;
} head_gradients;

static double dot(const double *a, const double *b, int64_t size) {
    double sum = 0;
    for (int64_t i = 0; i < size; i++) sum += a[i] * b[i];
    return sum;
}

static bool sees(const qv_attention_options *options, int64_t position, int64_t key) {
    return !(options->causal && key > position) &&
           (options->window == 0 || llabs(position - key) < options->window);
}

/* Adds what one sequence gives. A matrix has a row for each head of each token. The softmax's mean
 * slope is the dot product of grad_y with `y` if that is given, and else with the exact output. */
static void add_sequence(const attention_call *call, qv_sequence sequence, matrix grad_y,
                         const matrix *y, head_gradients total) {
    const matrix q = to_matrix(call->q), k = to_matrix(call->k), v = to_matrix(call->v);
    const int64_t size = q.columns, heads = call->q->shape.sizes[1];
    const int64_t kv_heads = call->k->shape.sizes[1], count = sequence.key_count;
    const double scale = call->options.scale > 0 ? call->options.scale : 1 / sqrt((double)size);
    double *shares = new_matrix(2, count).at, *slopes = shares + count;
    for (int64_t index = 0; index < sequence.query_count * heads; index++) {
        const int64_t at = (sequence.first_query * heads + index) * size;
        const int64_t position = count - sequence.query_count + index / heads;
        const int64_t first =
            (sequence.first_key * kv_heads + index % heads / (heads / kv_heads)) * size;
        double sum = 0, mean = 0;
        for (int64_t key = 0, from = first; key < count; key++, from += kv_heads * size) {
            const bool seen = sees(&call->options, position, key);
            shares[key] = seen ? exp(scale * dot(q.at + at, k.at + from, size)) : 0;
            slopes[key] = seen ? dot(grad_y.at + at, v.at + from, size) : 0;
            sum += shares[key];
            mean += shares[key] * slopes[key];
        }
        if (y) mean = sum * dot(grad_y.at + at, y->at + at, size);
        for (int64_t key = 0, from = first; sum > 0 && key < count;
             key++, from += kv_heads * size) {
            const double share = shares[key] / sum,
                         score = share * (slopes[key] - mean / sum) * scale;
            for (int64_t i = 0; share != 0 && i < size; i++) {
                total.q.at[at + i] += score * k.at[from + i];
                total.k.at[from + i] += score * q.at[at + i];
                total.v.at[from + i] += share * grad_y.at[at + i];
            }
        }
    }
}

typedef struct attention_gradients {
    array *q, *k, *v;
    array *y; /* of the forward pass */
} attention_gradients;

static attention_gradients run_both_passes(const attention_call *call, array *grad_y) {
    array *q = call->q, *k = call->k, *y = zeros_like(q);
    array *log_sum_exp = zeros(QV_F32, without_last(q->shape));
    const attention_gradients grad = {zeros_like(q), zeros_like(k), zeros_like(k), y};
    RUN(qv_attention(context, in(q), in(k), in(call->v), in(call->sequences), &call->options,
                     out(y), out(log_sum_exp)));
    RUN(qv_attention_backward(context, in(grad_y), in(q), in(k), in(call->v), in(call->sequences),
                              in(y), in(log_sum_exp), &call->options, out(grad.q), out(grad.k),
                              out(grad.v)));
    return grad;
}

static head_gradients reference_gradients(const attention_call *call, matrix grad_y,
                                          const matrix *y) {
    const array *q = call->q, *k = call->k;
    head_gradients wanted = {new_matrix(q->rows, q->columns), new_matrix(k->rows, k->columns),
                             new_matrix(k->rows, k->columns)};
    const qv_sequence whole = {0, (int32_t)q->shape.sizes[0], 0, (int32_t)k->shape.sizes[0]};
    for (int64_t i = 0; i < (call->sequences ? call->sequences->rows : 1); i++)
        add_sequence(call, call->sequences ? sequence_in(call->sequences, i) : whole, grad_y, y,
                     wanted);
    /* A row that sees one key has no gradient but its rounding, on the scale of the others'. */
    wanted.q.typical = wanted.k.typical = wanted.v.typical = 1;
    return wanted;
}

/* Each element follows the formula for the rounded y that the pass is given. As a whole, the
 * gradients are also those of the exact attention. */
static void check_attention(const attention_call *call) {
    array *grad_y = gaussian(call->q->dtype, call->q->shape, 1);
    const attention_gradients grad = run_both_passes(call, grad_y);
    const matrix y = to_matrix(grad.y);
    const head_gradients wanted = reference_gradients(call, to_matrix(grad_y), &y);
    expect_close("grad_q", grad.q, wanted.q);
    expect_close("grad_k", grad.k, wanted.k);
    expect_close("grad_v", grad.v, wanted.v);
    const head_gradients exact = reference_gradients(call, to_matrix(grad_y), NULL);
    CHECK(relative_error(grad.q, exact.q) <= error_bound(grad.q->dtype));
    CHECK(relative_error(grad.k, exact.k) <= error_bound(grad.k->dtype));
}

static attention_call random_call(qv_dtype dtype, shape queries, int64_t keys, int64_t kv_heads) {
    const shape cache = SHAPE(keys, kv_heads, queries.sizes[2]);
    return (attention_call){gaussian(dtype, queries, 1), gaussian(dtype, cache, 1),
                            gaussian(dtype, cache, 1), NULL, qv_attention_defaults()};
}

PROPERTY(attention_backward, "attention_backward") {
    const int64_t size = one_in(2) ? 32 << random_below(2) : 1 + draw_size(255);
    const int64_t kv_heads = 1 + random_below(2), heads = kv_heads * (1 + random_below(3));
    const int64_t queries = draw_size(target.small ? 12 : 50), keys = draw_size(80);
    attention_call call =
        random_call(draw_float_type(), SHAPE(queries, heads, size), keys, kv_heads);
    qv_sequence table[3];
    for (int32_t i = 0, row = 0; i < 3; i++) { /* with gaps, and keys that they may share */
        row += row < queries && one_in(3);
        const int32_t first_key = (int32_t)random_below(keys / 2 + 1);
        table[i] = (qv_sequence){row, (int32_t)random_below(queries - row + 1), first_key,
                                 (int32_t)random_below(keys - first_key + 1)};
        row += table[i].query_count;
    }
    call.sequences = draw_choice("table", 2) ? table_of(table, 3) : NULL;
    call.options.causal = draw_choice("causal", 2);
    call.options.window = one_in(2) ? 0 : draw_choice("window", 40);
    call.options.scale = one_in(2) ? 0 : 0.02f;
    check_attention(&call);
}

TEST(attentions_gradients_span_many_tiles) {
    const int64_t rows = target.small ? 140 : 300;
    for (int32_t window = 0; window <= 70; window += 70)
        CASE("window %d", window) {
            attention_call call = random_call(QV_F32, SHAPE(rows, 3, 8), rows, 1);
            call.options.causal = true;
            call.options.window = window;
            check_attention(&call);
        }
}

/* Sequences start anywhere within a GPU's blocks of rows, and come back to keys that others had. */
TEST_ON(ON_GPUS, attentions_gradients_cross_blocks_and_sequences) {
    static const qv_sequence table[] = {{0, 150, 0, 150},    {150, 1, 150, 1}, {155, 70, 160, 200},
                                        {225, 45, 100, 30},  {270, 0, 0, 360}, {270, 9, 5, 0},
                                        {279, 140, 120, 190}};
    static const qv_dtype dtypes[] = {QV_F32, QV_F16, QV_BF16, QV_F16, QV_F16, QV_BF16};
    static const int64_t sizes[] = {24, 64, 72, 128, 160};
    for (size_t i = 0; i < COUNT(sizes); i++)
        for (int kind = 0; kind < 6; kind++)
            CASE("D=%d kind %d", (int)sizes[i], kind) {
                if (target.small && (kind != 1 || sizes[i] % 64 != 0)) continue;
                attention_call call = random_call(dtypes[kind], SHAPE(421, 4, sizes[i]), 390, 2);
                call.sequences = kind < 4 ? table_of(table, COUNT(table)) : NULL;
                call.options.causal = kind % 3 != 0;
                call.options.window = kind == 2 || kind == 3 ? 75 : 0;
                check_attention(&call);
            }
}

/* Every second sequence has the first keys, so a sum that was rounded between them would drift. */
TEST(keys_that_many_sequences_share_get_their_gradients_rounded_once) {
    enum { SEQUENCES = 1000, KEYS = 4 };
    qv_sequence *table = allocate_zeroed(SEQUENCES, sizeof *table);
    for (int32_t i = 0; i < SEQUENCES; i++) table[i] = (qv_sequence){i, 1, i % 2 * KEYS, KEYS};
    attention_call call = random_call(QV_BF16, SHAPE(SEQUENCES, 1, 8), 2 * (int64_t)KEYS, 1);
    call.sequences = table_of(table, target.small ? 10 : SEQUENCES);
    check_attention(&call);
}

static array *sequence_rows(const array *heads, int64_t first, int64_t count) {
    const int64_t each = heads->shape.sizes[1];
    return reshaped(rows_of(heads, first * each, count * each), SHAPE(count, each, heads->columns));
}

TEST(a_sequences_gradients_owe_no_bit_to_its_neighbours_nor_to_their_nans) {
    enum { FIRST = 37, ROWS = 100, ALL = FIRST + ROWS + 9 };
    static const qv_sequence table[] = {
        {0, FIRST, 0, FIRST}, {FIRST, ROWS, FIRST, ROWS}, {FIRST + ROWS, 5, FIRST + ROWS, 5}};
    EACH_FLOAT(dtype)
        CASE("%s", qv_dtype_name(dtype)) {
            attention_call call = random_call(dtype, SHAPE(ALL, 2, 16), ALL, 1);
            array *grad_y = gaussian(dtype, call.q->shape, 1);
            array *const inputs[] = {call.q, call.k, call.v, grad_y};
            for (size_t i = 0; i < COUNT(inputs); i++)
                for (int64_t row = 0; row < inputs[i]->rows; row++) {
                    const int64_t token = row / inputs[i]->shape.sizes[1];
                    if (token < FIRST || token >= FIRST + ROWS) fill_row(inputs[i], row, NAN);
                }
            call.options.causal = true;
            const attention_call alone = {sequence_rows(call.q, FIRST, ROWS),
                                          sequence_rows(call.k, FIRST, ROWS),
                                          sequence_rows(call.v, FIRST, ROWS), NULL, call.options};
            call.sequences = table_of(table, COUNT(table));
            const attention_gradients grad = run_both_passes(&call, grad_y);
            const attention_gradients wanted =
                run_both_passes(&alone, sequence_rows(grad_y, FIRST, ROWS));
            expect_equal("grad_q", sequence_rows(grad.q, FIRST, ROWS), to_matrix(wanted.q));
            expect_equal("grad_k", sequence_rows(grad.k, FIRST, ROWS), to_matrix(wanted.k));
            expect_equal("grad_v", sequence_rows(grad.v, FIRST, ROWS), to_matrix(wanted.v));
        }
}
