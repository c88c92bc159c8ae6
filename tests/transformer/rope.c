/* RoPE, alone and on its way into a cache. */
#include "fixtures/draw.h"

typedef struct rope_call {
    array *positions, *frequencies;
    qv_rope_options options;
} rope_call;

static rope_call new_rope(shape rows, int64_t pairs, int64_t last_position) {
    array *frequencies = zeros(QV_F32, SHAPE(pairs));
    for (int64_t i = 0; i < pairs; i++) set(frequencies, i, pow(5e5, -(double)i / (double)pairs));
    return (rope_call){integers(QV_I32, rows, 0, last_position), frequencies, qv_rope_defaults()};
}

typedef struct estimate {
    matrix value, slack;
} estimate;

static estimate turned(const rope_call *call, const array *x, const array *norm) {
    const estimate result = {to_matrix(x), new_matrix(x->rows, x->columns)};
    const int64_t size = x->columns, pairs = call->frequencies->count;
    for (int64_t r = 0; r < x->rows; r++) {
        double *head = result.value.at + r * size, *slack = result.slack.at + r * size, squares = 0;
        for (int64_t i = 0; i < size; i++) squares += head[i] * head[i];
        for (int64_t i = 0; norm && i < size; i++) {
            head[i] *= get(norm, i) / sqrt(squares / (double)size + call->options.eps);
            slack[i] = 1e-6 * fabs(head[i]) + 1e-30;
        }
        const double position = get(call->positions, r / (x->rows / call->positions->count));
        for (int64_t i = 0; i < pairs; i++) {
            const float angle = (float)position * (float)get(call->frequencies, i);
            const int64_t first = call->options.interleaved ? 2 * i : i;
            const int64_t second = first + (call->options.interleaved ? 1 : pairs);
            const double a = head[first] * call->options.factor,
                         b = head[second] * call->options.factor;
            head[first] = a * cos((double)angle) - b * sin((double)angle);
            head[second] = b * cos((double)angle) + a * sin((double)angle);
            slack[first] = slack[second] = 1e-6 * (fabs(a) + fabs(b)) + 1e-30;
        }
    }
    return result;
}

/* What is too large for f16 is wanted as NaN. */
static void expect_stored(const char *what, const array *y, estimate wanted) {
    for (int64_t i = 0; y->dtype == QV_F16 && i < y->count; i++)
        if (isinf(round_to(QV_F16, wanted.value.at[i]))) wanted.value.at[i] = NAN;
    expect_inside(what, y, wanted.value, wanted.slack);
}

static void check_rope(const rope_call *call, array *x) {
    const estimate wanted = turned(call, x, NULL);
    array *y = zeros_like(x), *same = copy_of(x);
    RUN(qv_rope(context, in(x), in(call->positions), in(call->frequencies), &call->options,
                out(y)));
    expect_stored("y", y, wanted);
    RUN(qv_rope(context, in(same), in(call->positions), in(call->frequencies), &call->options,
                in_out(same)));
    expect_equal("y in place", same, to_matrix(y));
}

TEST(rope_is_as_accurate_late_as_early) {
    static const int64_t sizes[][2] = {{2, 1},   {7, 3},   {32, 16},  {64, 32},
                                       {80, 16}, {96, 48}, {128, 64}, {256, 128}};
    for (size_t i = 0; i < COUNT(sizes); i++)
        EACH_FLOAT(dtype)
            for (int64_t last = 100; last < INT32_MAX; last *= 2000)
                CASE("D=%d %s up to %d", (int)sizes[i][0], qv_dtype_name(dtype), (int)last) {
                    rope_call call = new_rope(SHAPE(9), sizes[i][1], last);
                    array *x = gaussian(dtype, SHAPE(9, 3, sizes[i][0]), 1);
                    check_rope(&call, x);
                    call.options.interleaved = true;
                    call.options.factor = 1.25f;
                    check_rope(&call, x);
                }
}

static void expect_cached(const char *what, const array *cache, const array *before,
                          const array *slots, estimate fresh) {
    const estimate wanted = {to_matrix(before), new_matrix(cache->rows, cache->columns)};
    const int64_t width = cache->shape.sizes[1] * cache->columns;
    for (int64_t i = 0; i < slots->count * width; i++) {
        const int64_t slot = (int64_t)get(slots, i / width);
        if (slot < 0 || slot >= cache->shape.sizes[0]) continue;
        wanted.value.at[slot * width + i % width] = fresh.value.at[i];
        wanted.slack.at[slot * width + i % width] = fresh.slack.at[i];
    }
    expect_stored(what, cache, wanted);
}

/* Distinct, and some of them outside the cache. */
static array *draw_slots(shape rows, int64_t capacity) {
    array *slots = zeros(QV_I32, rows);
    const int64_t first = random_below(5) - 2, step = 1 + random_below(2);
    for (int64_t i = 0; i < slots->count; i++) set(slots, i, (double)(capacity - first - i * step));
    return slots;
}

PROPERTY(rope, "rope rope_and_cache") {
    const int64_t size = one_in(2) ? 32 << random_below(3) : 1 + draw_size(255);
    const shape rows = draw_shape(0, target.small ? 12 : 80);
    const qv_dtype dtype = draw_float_type(), norm_dtype = draw_float_type();
    rope_call call = new_rope(rows, one_in(3) ? random_below(size / 2 + 1) : size / 2, 130000);
    call.options.interleaved = draw_choice("interleaved", 2);
    call.options.factor = one_in(2) ? 1.0f : 1.3f;
    const shape q_shape = with_last(with_last(rows, random_below(10)), size);
    const int64_t kv_heads = random_below(4), capacity = draw_size(100);
    const shape kv_shape = with_last(with_last(rows, kv_heads), size);
    const int range = VALUES_WIDE | VALUES_NAN;
    array *q = draw_values("q", dtype, q_shape, range),
          *k = draw_values("k", dtype, kv_shape, range);
    array *v = draw_values("v", dtype, kv_shape, VALUES_ANY), *slots = draw_slots(rows, capacity);
    array *q_norm = one_in(2) ? NULL : gaussian(norm_dtype, SHAPE(size), 1);
    array *k_norm = one_in(2) ? NULL : gaussian(norm_dtype, SHAPE(size), 1);
    const array *before =
        gaussian(dtype == QV_F32 && one_in(2) ? QV_F16 : dtype, SHAPE(capacity, kv_heads, size), 1);
    check_rope(&call, q);

    const estimate wanted = turned(&call, q, q_norm);
    array *keys = copy_of(before), *values = copy_of(before);
    RUN(qv_rope_and_cache(context, in(q), in(k), in(v), in(call.positions), in(call.frequencies),
                          in(slots), in(q_norm), in(k_norm), &call.options, in_out(q), in_out(keys),
                          in_out(values)));
    expect_stored("turned_q", q, wanted);
    expect_cached("keys", keys, before, slots, turned(&call, k, k_norm));
    expect_cached("values", values, before, slots,
                  (estimate){to_matrix(v), new_matrix(v->rows, size)});
}

/* As an infinity, the key would get a score of -infinity, and the others all the weight. */
TEST(a_key_that_outgrows_an_f16_cache_makes_attention_nan) {
    enum { T = 3, D = 16 };
    static const double keys_given[] = {65519, 65520, 1e6};
    for (size_t i = 0; i < COUNT(keys_given); i++)
        CASE("%g", keys_given[i]) {
            const rope_call call = new_rope(SHAPE(T), D / 2, 0);
            array *q = filled(QV_F32, SHAPE(T, 1, D), -1e-7), *k = zeros_like(q),
                  *y = zeros_like(q);
            array *v = filled(QV_F32, q->shape, 1), *keys = zeros(QV_F16, q->shape);
            array *values = zeros_like(keys);
            array *slots = from_doubles(QV_I32, SHAPE(T), (double[]){0, 1, 2});
            set(k, D, keys_given[i]);
            RUN(qv_rope_and_cache(context, in(q), in(k), in(v), in(call.positions),
                                  in(call.frequencies), in(slots), NULL, NULL, NULL, in_out(q),
                                  in_out(keys), in_out(values)));
            RUN(qv_attention(context, in(q), in(keys), in(values), NULL, NULL, out(y), NULL));
            expect_close("y", y, to_matrix(filled(QV_F32, y->shape, i == 0 ? 1 : NAN)));
        }
}

static qv_tensor *view_of(const qv_tensor *base, int64_t offset, shape sizes, shape strides) {
    qv_tensor *view = NULL;
    MUST(qv_tensor_view(base, offset, sizes.rank, sizes.sizes, strides.sizes, &view));
    return keep_tensor(view);
}

TEST(a_joined_product_goes_through_a_head_major_cache_without_a_copy) {
    enum { T = 5, H = 4, G = 2, D = 64, WIDTH = (H + 2 * G) * D };
    EACH_FLOAT(dtype)
        CASE("%s", qv_dtype_name(dtype)) {
            const rope_call call = new_rope(SHAPE(T), D / 2, 1000);
            array *joined = gaussian(dtype, SHAPE(T, WIDTH), 1),
                  *cache = zeros(dtype, SHAPE(2, G, T, D));
            array *slots = from_doubles(QV_I32, SHAPE(T), (double[]){0, 1, 2, 3, 4});
            array *packed[3], *y = zeros(dtype, SHAPE(T, H, D)), *wanted = zeros_like(y);
            qv_tensor *parts[3], *cached[2];
            for (int i = 0; i < 3; i++) {
                packed[i] = zeros(dtype, SHAPE(T, i ? G : H, D));
                parts[i] = view_of(in(joined), i ? (H + (i - 1) * G) * D : 0, packed[i]->shape,
                                   SHAPE(WIDTH, D, 1));
                RUN(qv_tensor_copy(context, parts[i], out(packed[i])));
                if (i == 2) continue;
                cached[i] = view_of(in(cache), i * G * T * D, SHAPE(T, G, D), SHAPE(D, T * D, 1));
                RUN(qv_rope(context, in(packed[i]), in(call.positions), in(call.frequencies), NULL,
                            in_out(packed[i])));
            }
            RUN(qv_attention(context, in(packed[0]), in(packed[1]), in(packed[2]), NULL, NULL,
                             out(wanted), NULL));
            const allocations *counter = count_allocations();
            RUN(qv_rope_and_cache(context, parts[0], parts[1], parts[2], in(call.positions),
                                  in(call.frequencies), in(slots), NULL, NULL, NULL, parts[0],
                                  cached[0], cached[1]));
            CHECK(counter->requests == 0);
            RUN(qv_attention(context, parts[0], cached[0], cached[1], NULL, NULL, out(y), NULL));
            expect_same("y", y, wanted);
        }
}

TEST_ON(ON_ONE_TARGET, rope_refuses_more_frequencies_than_pairs) {
    const rope_call call = new_rope(SHAPE(2), 5, 9);
    array *x = zeros(QV_F32, SHAPE(2, 1, 9));
    REFUSED(QV_ERROR_SHAPE, "frequencies",
            qv_rope(context, in(x), in(call.positions), in(call.frequencies), NULL, in_out(x)));
}
