/* Attention over sequences, and pooling. */
#include "reference/attention.h"

#include "fixtures/draw.h"

typedef struct head_sizes {
    int64_t heads, kv_heads, size;
} head_sizes;

/* Of q, and of k and v. */
static const qv_dtype dtype_pairs[][2] = {
    {QV_F32, QV_F32}, {QV_F32, QV_F16}, {QV_F16, QV_F16}, {QV_BF16, QV_BF16}};

/* Scores have a deviation of 2, so that a few keys matter most and a lost one shows. */
static attention_call new_call(size_t pair, head_sizes sizes, int64_t queries, int64_t keys) {
    const shape cache = SHAPE(keys, sizes.kv_heads, sizes.size);
    attention_call call = {.options = qv_attention_defaults()};
    call.q = gaussian(dtype_pairs[pair][0], SHAPE(queries, sizes.heads, sizes.size), 2);
    call.k = gaussian(dtype_pairs[pair][1], cache, 1);
    call.v = gaussian(dtype_pairs[pair][1], cache, 1);
    return call;
}

static array *run(const attention_call *call, array *log_sum_exp) {
    array *y = zeros_like(call->q);
    RUN(qv_attention(context, in(call->q), in(call->k), in(call->v), in(call->sequences),
                     &call->options, out(y), out(log_sum_exp)));
    return y;
}

static array *check(const attention_call *call) {
    array *log_sum_exp = zeros(QV_F32, without_last(call->q->shape)), *y = run(call, log_sum_exp);
    expect_attention(call, y, log_sum_exp);
    return y;
}

static void check_masks(attention_call call, int32_t window) {
    for (int kind = 0; kind < 4; kind++) {
        call.options.causal = kind % 2;
        call.options.window = kind / 2 * window;
        CASE("causal=%d window=%d", kind % 2, call.options.window) check(&call);
    }
}

TEST(attention_follows_its_formula) {
    static const struct {
        head_sizes sizes;
        int64_t queries, keys;
    } cases[] = {{{1, 1, 1}, 1, 1},       {{2, 1, 5}, 3, 3},       {{3, 3, 32}, 33, 33},
                 {{9, 3, 64}, 70, 70},    {{4, 1, 128}, 130, 195}, {{2, 2, 80}, 17, 129},
                 {{2, 1, 256}, 40, 70},   {{7, 1, 64}, 9, 4},      {{2, 2, 64}, 5, 0},
                 {{1, 1, 128}, 300, 300}, {{2, 2, 32}, 257, 257},  {{9, 3, 64}, 1, 513},
                 {{8, 2, 128}, 1, 2100},  {{14, 2, 64}, 1, 65},    {{20, 1, 32}, 1, 300},
                 {{2, 2, 100}, 1, 270},   {{2, 1, 256}, 1, 140},   {{2, 1, 64}, 1, 0},
                 {{1, 1, 64}, 1, 20000},  {{4, 2, 128}, 700, 700}, {{2, 1, 64}, 0, 5}};
    for (size_t i = 0; i < COUNT(cases); i++)
        for (size_t pair = 0; pair < COUNT(dtype_pairs); pair++) {
            const head_sizes sizes = cases[i].sizes;
            const int64_t queries = cases[i].queries, keys = cases[i].keys;
            if (!affordable((queries + 8) * sizes.heads, keys, 4 * sizes.size)) continue;
            CASE("H=%d G=%d D=%d T=%d C=%d dtypes %zu", (int)sizes.heads, (int)sizes.kv_heads,
                 (int)sizes.size, (int)queries, (int)keys, pair)
                check_masks(new_call(pair, sizes, queries, keys), (int32_t)(keys * 2 / 3 + 1));
        }
}

static void scale_all(array *a, double factor) {
    for (int64_t i = 0; i < a->count; i++) set(a, i, get(a, i) * factor);
}

/* Turing multiplies bf16 as f16. */
TEST(bf16_heads_far_outside_f16s_range_work) {
    for (int64_t queries = 1; queries <= 70; queries += 69)
        for (int power = -60; power <= 60; power += 120)
            CASE("T=%d, times 2^%d", (int)queries, power) {
                const attention_call call = new_call(3, (head_sizes){2, 1, 64}, queries, 70);
                scale_all(call.q, ldexp(1, power));
                scale_all(call.k, ldexp(1, -power));
                scale_all(call.v, ldexp(1, power));
                check(&call);
            }
}

/* On Hopper a thread block then takes several blocks of rows, of which some see no key. */
TEST_ON(ON_GPUS, a_prompt_may_have_more_blocks_than_a_gpu_runs_at_once) {
    for (size_t pair = 2; pair < COUNT(dtype_pairs); pair++)
        CASE("dtypes %zu", pair) {
            attention_call call =
                new_call(pair, (head_sizes){32, 8, pair == 2 ? 64 : 128}, 1200, 300);
            call.options.causal = true;
            check(&call);
        }
}

static void fill_rows(array *a, int64_t first, int64_t count, double value) {
    for (int64_t r = 0; r < count * a->shape.sizes[1]; r++)
        fill_row(a, first * a->shape.sizes[1] + r, value);
}

/* A cache of another capacity, with NaN in all but the sequence's rows. */
static array *only_keys_of(const array *cache, qv_sequence own) {
    const int64_t end = own.first_key + own.key_count, heads = cache->shape.sizes[1];
    array *kept = repeated(cache, SHAPE(end + 9, heads, cache->columns));
    fill_rows(kept, 0, own.first_key, NAN);
    fill_rows(kept, end, 9, NAN);
    return kept;
}

static void expect_same_rows(const array *y, const array *wanted, int64_t first, int64_t count) {
    const int64_t heads = y->shape.sizes[1];
    expect_same("y", rows_of(y, first * heads, count * heads),
                rows_of(wanted, first * heads, count * heads));
}

TEST(a_sequence_owes_no_bit_to_its_batch_nor_to_unused_rows) {
    static const qv_sequence batch[] = {
        {0, 1, 3, 300}, {1, 40, 310, 75}, {41, 1, 400, 1}, {42, 0, 0, 0}, {42, 3, 3, 130}};
    for (size_t pair = 0; pair < COUNT(dtype_pairs); pair++)
        for (int64_t size = 24; size <= 128; size = size < 64 ? 64 : 2 * size)
            CASE("D=%d dtypes %zu", (int)size, pair) {
                attention_call call = new_call(pair, (head_sizes){4, 2, size}, 45, 401);
                call.options.causal = true;
                call.sequences = table_of(batch, COUNT(batch));
                const array *together = check(&call);
                for (size_t i = 0; i < COUNT(batch); i++) {
                    attention_call alone = call;
                    alone.sequences = table_of(&batch[i], 1);
                    alone.k = only_keys_of(call.k, batch[i]);
                    alone.v = only_keys_of(call.v, batch[i]);
                    CASE("sequence %zu", i)
                        expect_same_rows(run(&alone, NULL), together, batch[i].first_query,
                                         batch[i].query_count);
                }
            }
}

/* A GPU spreads one sequence's keys over many blocks, and gives a crowd one block each. */
TEST(a_single_query_gives_the_same_bits_alone_and_in_a_crowd) {
    const int32_t count = target.cuda ? 1100 : 20, keys = target.small ? 600 : 4500;
    qv_sequence *crowd = allocate_zeroed(count, sizeof *crowd);
    for (int32_t i = 0; i < count; i++) crowd[i] = (qv_sequence){i, 1, 0, keys / (1 + i % 50)};
    for (size_t pair = 0; pair < COUNT(dtype_pairs); pair++)
        CASE("dtypes %zu", pair) {
            attention_call call = new_call(pair, (head_sizes){3, 1, 128}, count, keys);
            call.sequences = table_of(crowd, count);
            const array *together = check(&call);
            for (int32_t i = 0; i < count; i += i < 3 ? 1 : count - 4) {
                call.sequences = table_of(&crowd[i], 1);
                expect_same_rows(run(&call, NULL), together, i, 1);
            }
        }
}

TEST(a_prompt_gives_the_same_bits_in_any_chunks) {
    static const qv_sequence chunks[] = {
        {0, 2, 0, 2}, {2, 67, 0, 69}, {69, 7, 0, 76}, {76, 74, 0, 150}};
    for (size_t pair = 0; pair < COUNT(dtype_pairs); pair++)
        for (int64_t size = 64; size <= 128; size *= 2)
            for (int32_t window = 0; window <= 50; window += 50)
                CASE("D=%d dtypes %zu window=%d", (int)size, pair, window) {
                    attention_call call = new_call(pair, (head_sizes){3, 1, size}, 150, 150);
                    call.options.causal = true;
                    call.options.window = window;
                    const array *whole = run(&call, NULL);
                    call.sequences = table_of(chunks, COUNT(chunks));
                    expect_same("y", run(&call, NULL), whole);
                }
}

TEST(attention_takes_extreme_scores_and_keeps_nan_in_its_head) {
    for (size_t pair = 0; pair < COUNT(dtype_pairs); pair++)
        for (int64_t queries = 1; queries <= 20; queries += 19)
            CASE("T=%d dtypes %zu", (int)queries, pair) {
                attention_call call = new_call(pair, (head_sizes){4, 2, 64}, queries, 300);
                call.options.scale = 40;
                CASE("scores in the thousands") check(&call);
                call.options.scale = 0;
                fill_rows(call.k, 0, 300, -3);
                fill_row(call.q, 0, 100);
                CASE("all scores far below 0") check(&call);
                set(call.q, 64 + 5, NAN);
                CASE("a NaN in a query") check(&call);
                set(call.k, (2 * 150 + 1) * 64, NAN);
                CASE("a NaN in a key") check(&call);
            }
}

/* A hidden key's weight is 0, and 0 times such a value is NaN. */
TEST(a_value_that_is_not_finite_leaves_each_result_right_or_not_finite) {
    enum { T = 150, BAD_KEY = 70, BAD_ELEMENT = 5, HEADS = 2, SIZE = 64 };
    static const qv_sequence table[] = {{0, 100, 0, 100}, {100, 49, 100, 49}, {149, 1, 71, 20}};
    for (size_t pair = 0; pair < COUNT(dtype_pairs); pair++)
        for (int infinite = 0; infinite < 2; infinite++)
            CASE("dtypes %zu infinite=%d", pair, infinite) {
                attention_call call = new_call(pair, (head_sizes){HEADS, HEADS, SIZE}, T, T);
                call.sequences = table_of(table, COUNT(table));
                call.options.causal = true;
                const array *clean = run(&call, NULL);
                set(call.v, BAD_KEY * HEADS * SIZE + BAD_ELEMENT, infinite ? INFINITY : NAN);
                const array *y = run(&call, NULL);
                int64_t wrong = 0;
                for (int64_t i = 0; i < y->count; i++) {
                    const int64_t query = i / SIZE / HEADS;
                    const bool shares = query < 100 && i % ((int64_t)HEADS * SIZE) == BAD_ELEMENT;
                    const bool right = get(y, i) == get(clean, i) && !(shares && query >= BAD_KEY);
                    wrong += !right && !(shares && !isfinite(get(y, i)));
                }
                CHECK(wrong == 0);
            }
}

/* Disjoint queries with some gaps, any keys, and now and then a sequence that reaches outside. */
static array *draw_table(int64_t queries, int64_t keys) {
    enum { MOST = 40 };
    qv_sequence table[MOST];
    int32_t count = 0;
    for (int32_t next = 0; next < queries && count < MOST; count++) {
        qv_sequence *own = &table[count];
        own->first_query = next + one_in(8);
        own->query_count = one_in(2) ? 1 : (int32_t)draw_size(queries - next);
        own->key_count = (int32_t)draw_size(keys);
        own->first_key = (int32_t)random_below(keys - own->key_count + 1);
        next = own->first_query + own->query_count;
        const int32_t bad = one_in(2) ? -1 : INT32_MAX;
        int32_t *const fields[] = {&own->first_query, &own->query_count, &own->first_key,
                                   &own->key_count};
        if (one_in(12)) *fields[random_below(4)] = bad;
    }
    describe_case("%d sequences", count);
    return table_of(table, count);
}

PROPERTY(attention, "attention") {
    const int64_t size = one_in(2) ? 32 << random_below(3) : 1 + draw_size(255);
    const int64_t kv_heads = 1 + random_below(3), heads = kv_heads * (1 + random_below(5));
    const int64_t queries = draw_size(target.small ? 12 : 80),
                  keys = draw_size(target.small ? 80 : 330);
    const size_t pair = (size_t)random_below(COUNT(dtype_pairs));
    const bool batched = one_in(3);
    const shape leading = batched ? draw_shape(0, 3) : SCALAR;
    const shape rows = leading.rank > 2 ? SCALAR : leading;
    const shape cache = with_last(with_last(with_last(rows, keys), kv_heads), size);
    attention_call call = {.options = qv_attention_defaults()};
    call.q = draw_values("q", dtype_pairs[pair][0],
                         with_last(with_last(with_last(rows, queries), heads), size), VALUES_NAN);
    call.k = draw_values("k", dtype_pairs[pair][1], cache, VALUES_PLAIN);
    call.v = draw_values("v", dtype_pairs[pair][1], cache, VALUES_PLAIN);
    call.sequences = batched ? NULL : draw_table(queries, keys);
    call.options.causal = draw_choice("causal", 2);
    call.options.window = one_in(2) ? 0 : one_in(8) ? INT32_MAX : draw_choice("window", 100);
    call.options.scale = one_in(2) ? 0 : 0.02f;
    check(&call);
}

TEST_ON(ON_ONE_TARGET, attention_refuses_heads_and_options_that_make_no_sense) {
    attention_call call = new_call(0, (head_sizes){4, 3, 8}, 2, 2);
    array *y = zeros_like(call.q), *wide = zeros(QV_F32, SHAPE(1, 1, QV_MAX_HEAD_SIZE + 1));
    array *batch = zeros(QV_F32, SHAPE(2, 2, 1, 8)), *table = zeros(QV_I32, SHAPE(1, 4));
    REFUSED(QV_ERROR_SHAPE, "divisor",
            qv_attention(context, in(call.q), in(call.k), in(call.v), NULL, NULL, out(y), NULL));
    REFUSED(QV_ERROR_SHAPE, "256",
            qv_attention(context, in(wide), in(wide), in(wide), NULL, NULL, out(y), NULL));
    REFUSED(QV_ERROR_SHAPE, "sequences",
            qv_attention(context, in(batch), in(batch), in(batch), in(table), NULL, out(y), NULL));
}

TEST(attention_needs_memory_in_proportion_to_its_tokens) {
    size_t peaks[2] = {0, 0};
    for (int i = 0; i < 2; i++)
        CASE("%d", i) {
            const int64_t tokens = (target.small ? 40 : 150) * (i ? 10 : 1);
            const attention_call call = new_call(2, (head_sizes){1, 1, 32}, tokens, tokens);
            const allocations *counter = count_allocations();
            run(&call, NULL);
            peaks[i] = counter->peak_bytes;
        }
    CHECK(peaks[1] <= 10 * peaks[0]);
}

static void pool_rows(const array *x, qv_sequence own, qv_pool_options options, double *pooled,
                      double *slack) {
    const int64_t first = own.first_query, count = own.query_count;
    const bool inside = first >= 0 && count >= 0 && first + count <= x->rows;
    double squares = 0;
    for (int64_t c = 0; c < x->columns; c++) {
        pooled[c] = inside ? 0 : NAN;
        for (int64_t r = 0; inside && r < count; r++) {
            const double value = get(x, (first + r) * x->columns + c);
            if (options.pooling == QV_POOLING_MEAN)
                pooled[c] += value;
            else if (r == 0 || options.pooling == QV_POOLING_LAST ||
                     (options.pooling == QV_POOLING_MAX && (value > pooled[c] || isnan(value))))
                pooled[c] = value;
            if (options.pooling == QV_POOLING_MEAN) slack[c] += 1e-15 * fabs(value);
        }
        if (options.pooling == QV_POOLING_MEAN && count > 0) pooled[c] /= (double)count;
        squares += pooled[c] * pooled[c];
    }
    const double length = !options.normalize ? 1 : sqrt(squares) < 1e-12 ? 1e-12 : sqrt(squares);
    for (int64_t c = 0; c < x->columns; c++) {
        pooled[c] /= length;
        slack[c] = slack[c] / length + 2e-7 * fabs(pooled[c]) + 1e-44;
    }
}

PROPERTY(pool, "pool") {
    const bool batched = one_in(2);
    const int64_t most = target.small ? 2000 : 30000, width = draw_size(1100);
    const shape sizes = batched ? draw_shape(2, most) : SHAPE(draw_size(most / (width + 1)), width);
    array *x = draw_values("x", draw_float_type(), sizes, VALUES_ANY);
    array *table = batched ? NULL : draw_table(x->rows, 0);
    const int32_t length = (int32_t)sizes.sizes[sizes.rank - 2];
    const shape rows = batched ? without_last(without_last(sizes)) : SHAPE(table->rows);
    for (qv_pooling pooling = QV_POOLING_MEAN; pooling <= QV_POOLING_MAX; pooling++) {
        const qv_pool_options options = {sizeof options, pooling, draw_choice("normalize", 2)};
        array *y = zeros(draw_float_type(), with_last(rows, x->columns));
        const matrix wanted = new_matrix(y->rows, y->columns),
                     slack = new_matrix(y->rows, y->columns);
        for (int32_t i = 0; i < y->rows; i++)
            pool_rows(x, table ? sequence_in(table, i) : (qv_sequence){i * length, length, 0, 0},
                      options, wanted.at + i * y->columns, slack.at + i * y->columns);
        RUN(qv_pool(context, in(x), in(table), &options, out(y)));
        expect_inside("y", y, wanted, slack);
    }
}
