/* What rounding does over many steps: 8-bit state beside 32-bit, and stochastic rounding. */
#include "optimizer/reference.h"

enum { NARROW, WIDE }; /* a pair's 8-bit and 32-bit twins */

static qv_optimizer_options *undecayed(qv_optimizer_method method, double lr) {
    qv_optimizer_options *options = allocate_zeroed(1, sizeof *options);
    *options = qv_optimizer_defaults(method);
    options->lr = lr;
    options->weight_decay = 0;
    return options;
}

static void make_pair(parameter pair[2], const qv_optimizer_options *options, int64_t count) {
    for (int twin = NARROW; twin <= WIDE; twin++) {
        pair[twin] = new_parameter(options, QV_F32, SHAPE(count), twin == NARROW ? 8 : 32);
        fill(pair[twin].param, 0);
    }
    pair[WIDE].grad = pair[NARROW].grad;
}

/* From 1 down to 1e-6, several times within each block. */
static double gradient_size(int64_t index) {
    return pow(10, -6.0 * (double)(index % 64) / 63);
}

static void draw_spanning_gradient(parameter *p) {
    for (int64_t i = 0; i < p->grad->count; i++)
        set(p->grad, i, gradient_size(i) * random_gaussian());
}

/* The largest move of an element since `before`, which is brought up to date. */
static double largest_move(const parameter *p, matrix before) {
    double largest = 0;
    for (int64_t i = 0; i < p->param->count; i++) {
        largest = fmax(largest, fabs(get(p->param, i) - before.at[i]));
        before.at[i] = get(p->param, i);
    }
    return largest;
}

TEST(each_block_rounds_by_one_threshold_in_every_decade) {
    EACH_METHOD(method) CASE("%s", method_name(method)) {
        parameter p = new_parameter(undecayed(method, 0.01), QV_F32, SHAPE(1500), 8);
        for (int step = 0; step < 12; step++) {
            p.unsigned_second = step / 3 == 1 || step == 10; /* each book follows each */
            draw_spanning_gradient(&p);
            for (int64_t i = 0; step > 1 && i < p.grad->count; i++)
                if (i > 1000 || random_below(3) == 0)
                    set(p.grad, i, get(p.grad, i) * (step % 2) / 999);
            check_step(&p, 1, NULL);
        }
    }
}

TEST(updates_stay_bounded_on_gradients_spanning_six_decades) {
    parameter pair[2];
    make_pair(pair, undecayed(QV_OPTIMIZER_ADAM, 1e-3), 1024);
    const matrix before[2] = {to_matrix(pair[NARROW].param), to_matrix(pair[WIDE].param)};
    double largest[2] = {0, 0};
    for (int step = 0; step < 300; step++) {
        draw_spanning_gradient(pair);
        for (int64_t i = 0; i < 1024; i += 5) /* some come and go, as an embedding's rows do */
            if (random_below(4)) set(pair->grad, i, 0);
        run_step(pair, 2, NULL);
        for (int twin = NARROW; twin <= WIDE; twin++)
            largest[twin] = fmax(largest[twin], largest_move(&pair[twin], before[twin]));
    }
    EXPECT(largest[WIDE] > 0.9e-3 && largest[NARROW] <= 3 * largest[WIDE],
           "the largest update is %g, and 32-bit's %g", largest[NARROW], largest[WIDE]);
}

enum { BLOCK = 256, FOLLOWED = 16 * BLOCK, DRAWS = 1 << 16 };

/* Changes the gradients that were drawn for `step`, which counts from 1. */
typedef void gradient_change(int step, float *gradients);

/* Normal, with mean 0.3 and deviation 1. Each step takes a stretch of them as its gradients. */
static const float *new_draws(void) {
    float *draws = allocate_zeroed(DRAWS + FOLLOWED, sizeof *draws);
    for (int i = 0; i < DRAWS + FOLLOWED; i++) draws[i] = (float)(0.3 + random_gaussian());
    return draws;
}

/* Steps from fresh state through `last`, and gives how far each element descended after step
 * `first`, in learning rates. */
static const float *descents(const qv_optimizer_options *options, int bits, const float *draws,
                             gradient_change *change, int first, int last) {
    const parameter p = new_parameter(options, QV_F32, SHAPE(FOLLOWED), bits);
    const qv_optimizer_entry entry = entry_of(&p, in);
    float *values = allocate_zeroed(FOLLOWED, sizeof *values);
    const size_t bytes = FOLLOWED * sizeof *values;
    for (int step = 1; step <= last; step++) {
        if (step == first + 1)
            MUST(qv_tensor_write(context, memset(values, 0, bytes), bytes, entry.param));
        memcpy(values, draws + (uint32_t)(step * step) * 2654435761u / DRAWS, bytes);
        change(step, values);
        MUST(qv_tensor_write(context, values, bytes, in(p.grad)));
        MUST(qv_optimizer_step(context, &entry, 1, NULL));
    }
    MUST(qv_tensor_read(context, entry.param, values, bytes));
    for (int i = 0; i < FOLLOWED; i++) values[i] /= (float)-options->lr;
    return values;
}

/* The first value of each block is the loud one. */
static void spike(int step, float *gradients) {
    for (int i = 0; step == 100 && i < FOLLOWED; i += BLOCK) gradients[i] = 1000;
}

static void shrink(int step, float *gradients) {
    for (int i = 0; step >= 500 && i < FOLLOWED; i++) gradients[i] *= i % BLOCK ? 0.1f : 1;
}

static void stop_every_other(int step, float *gradients) {
    for (int i = 1; step >= 50 && i < FOLLOWED; i += 2) gradients[i] = 0;
}

/* The method keeps all the moments that it can, and they change slowly. */
static qv_optimizer_options *with_long_memory(qv_optimizer_method method) {
    qv_optimizer_options *options = undecayed(method, 1e-3);
    if (method == QV_OPTIMIZER_SGD || method == QV_OPTIMIZER_LARS) options->beta1 = 0.99;
    if (method == QV_OPTIMIZER_RMSPROP) {
        options->beta1 = 0.9;
        options->beta2 = 0.999;
    }
    if (method == QV_OPTIMIZER_LAMB || method == QV_OPTIMIZER_LARS) {
        options->trust_coefficient = 1e30; /* so that the ratio is always at its limit */
        options->max_trust_ratio = 1;
    }
    return options;
}

/* The quiet values are all but the first of each block. */
static void expect_like_mean_steps(const qv_optimizer_options *options, const float *draws,
                                   gradient_change *change, int first, int last) {
    const int size = (int)options->block_size;
    double mean_step[2] = {0, 0};
    for (int twin = NARROW; twin <= WIDE; twin++) {
        const float *descent =
            descents(options, twin == NARROW ? 8 : 32, draws, change, first, last);
        for (int i = 0; i < FOLLOWED; i++) mean_step[twin] += i % size ? descent[i] : 0;
        mean_step[twin] /= (last - first) * FOLLOWED * (1 - 1.0 / size);
    }
    EXPECT(fabs(mean_step[NARROW] / mean_step[WIDE] - 1) < 0.1,
           "the mean step is %g rates, and 32-bit's %g", mean_step[NARROW], mean_step[WIDE]);
}

static void expect_quiet_values_to_follow(gradient_change *change, int first, int last) {
    const float *draws = new_draws();
    EACH_METHOD(method) CASE("%s", method_name(method)) {
        if (target.small && method != QV_OPTIMIZER_ADAM) continue;
        expect_like_mean_steps(with_long_memory(method), draws, change, first, last);
    }
}

TEST(moments_follow_32_bit_state_beside_a_spike) {
    expect_quiet_values_to_follow(spike, 1100, 2000);
}

TEST(moments_follow_32_bit_state_when_their_gradients_shrink) {
    expect_quiet_values_to_follow(shrink, 2500, 3000);
}

/* Small blocks, as a block's values share their draws and only many blocks give a steady mean. */
static void amplify(float *gradients, float factor) {
    for (int i = 0; i < FOLLOWED; i += QV_MIN_BLOCK_SIZE) gradients[i] *= factor;
}

static void gap_of_3000(int step, float *gradients) {
    (void)step;
    amplify(gradients, 3e3f);
}

static void gap_of_100000(int step, float *gradients) {
    (void)step;
    amplify(gradients, 1e5f);
}

static void spike_of_a_million(int step, float *gradients) {
    amplify(gradients, step == 100 ? 1e6f : 1);
}

TEST(moments_follow_32_bit_state_far_below_their_blocks_largest) {
    const qv_optimizer_method methods[] = {QV_OPTIMIZER_ADAM, QV_OPTIMIZER_RMSPROP,
                                           QV_OPTIMIZER_ADAGRAD};
    gradient_change *const changes[] = {gap_of_3000, gap_of_100000, spike_of_a_million};
    const float *draws = new_draws();
    for (size_t m = 0; m < (target.small ? 1 : COUNT(methods)); m++) {
        qv_optimizer_options *options = with_long_memory(methods[m]);
        options->block_size = QV_MIN_BLOCK_SIZE;
        for (size_t i = 0; i < COUNT(changes); i++)
            CASE("%s, change %zu", method_name(methods[m]), i) {
                expect_like_mean_steps(options, draws, changes[i], 500, 1500);
            }
    }
}

/* Lion moves by the sign of any momentum, and AdEMAMix's slow moment outlasts the run. */
TEST(a_coordinate_whose_gradient_stops_comes_to_rest) {
    const float *draws = new_draws();
    EACH_METHOD(method) CASE("%s", method_name(method)) {
        if (method == QV_OPTIMIZER_LION || method == QV_OPTIMIZER_ADEMAMIX) continue;
        if (target.small && method != QV_OPTIMIZER_SGD) continue;
        const float *descent =
            descents(with_long_memory(method), 8, draws, stop_every_other, 1000, 3000);
        double largest = 0;
        for (int i = 1; i < FOLLOWED; i += 2) largest = fmax(largest, fabsf(descent[i]));
        EXPECT(largest < 1, "an element drifts by %g rates", largest);
    }
}

/* Blocks that hold every code that a step writes, at many scales. */
static void expect_unchanged_codes(bool unsigned_second) {
    qv_optimizer_options *options = undecayed(QV_OPTIMIZER_ADEMAMIX, 1e-3);
    options->skip_zeros = true;
    const int64_t blocks = target.small ? 16 : 512;
    parameter p = new_parameter(options, QV_F32, SHAPE(blocks * BLOCK), 8);
    p.unsigned_second = unsigned_second;
    fill(p.grad, 0);
    for (int moment = 0; moment < MOMENT_COUNT; moment++) {
        const double sign = moment == SECOND && unsigned_second ? 1 : -1;
        for (int64_t i = 0; i < p.param->count; i++)
            set(p.moments[moment], i,
                (double)(moment == SECOND ? i % BLOCK : 1 + i % BLOCK % TOP_SIGNED_CODE));
        for (int64_t i = 0; i < blocks; i++)
            set(p.scales[moment], i, sign * exp(5 * random_gaussian()));
    }
    const parameter first = copy_parameter(&p);
    check_step(&p, 1, NULL); /* which may move a made-up scale by its last bit */
    const parameter wanted = copy_parameter(&p);
    const qv_optimizer_entry entry = entry_of(&p, in);
    for (int step = 0; step < 200; step++) MUST(qv_optimizer_step(context, &entry, 1, NULL));
    run_step(&p, 1, NULL);
    set(wanted.step, 0, 202);
    expect_same_parameter(&p, &wanted);
    for (int moment = 0; moment < MOMENT_COUNT; moment++)
        expect_same("a moment", p.moments[moment], first.moments[moment]);
}

TEST(a_moment_that_does_not_change_keeps_its_code) {
    CASE("the wide book") expect_unchanged_codes(false);
    CASE("the unsigned book") expect_unchanged_codes(true);
}

TEST(a_shard_rounds_as_its_part_of_the_whole) {
    enum { START = 3 * BLOCK, LENGTH = 5000 };
    const qv_optimizer_options *options = lively_options(QV_OPTIMIZER_ADEMAMIX);
    parameter list[2] = {new_parameter(options, QV_BF16, SHAPE(START + LENGTH), 8),
                         new_parameter(options, QV_BF16, SHAPE(LENGTH), 8)};
    const parameter *whole = &list[0];
    parameter *shard = &list[1];
    shard->seed = whole->seed;
    shard->offset = START;
    for (int64_t i = 0; i < LENGTH; i++) {
        set(shard->param, i, get(whole->param, START + i));
        set(shard->grad, i, get(whole->grad, START + i));
    }
    for (int step = 0; step < 4; step++) run_step(list, COUNT(list), NULL);
    for (int64_t i = 0; i < LENGTH; i++) {
        CHECK(get(shard->param, i) == get(whole->param, START + i));
        for (int moment = 0; moment < MOMENT_COUNT; moment++)
            CHECK(moment_at(shard, moment, i) == moment_at(whole, moment, START + i));
    }
}

TEST(a_slow_negative_moment_does_not_decay) {
    parameter pair[2];
    make_pair(pair, undecayed(QV_OPTIMIZER_ADEMAMIX, 1e-3), 300);
    fill(pair->grad, -1);
    for (int step = 0; step < 400; step++) run_step(pair, 2, NULL);
    for (int64_t i = 0; i < 300; i++)
        CHECK(fabs(moment_at(&pair[NARROW], SLOW, i) / moment_at(&pair[WIDE], SLOW, i) - 1) < 1e-3);
}

/* A noisy regression toward 1, whose gradients and loss have gradient_size's weights. */
TEST(a_regression_tracks_32_bit_state) {
    enum { COUNT_OF_VALUES = 1024, STEPS = 500 };
    qv_optimizer_options *options = undecayed(QV_OPTIMIZER_ADAM, 0);
    options->weight_decay = 0.01;
    parameter pair[2];
    make_pair(pair, options, COUNT_OF_VALUES);
    pair[WIDE].grad = copy_of(pair[NARROW].grad);
    double start = 0;
    for (int step = 0; step <= STEPS; step++) {
        double loss[2] = {0, 0};
        for (int64_t i = 0; i < COUNT_OF_VALUES; i++) {
            const double observed = 1 + 0.3 * random_gaussian(), weight = gradient_size(i);
            for (int twin = NARROW; twin <= WIDE; twin++) {
                const double error = get(pair[twin].param, i) - observed;
                loss[twin] += weight * error * error;
                set(pair[twin].grad, i, weight * error);
            }
        }
        if (step == 0) start = loss[WIDE];
        EXPECT(fabs(loss[NARROW] / loss[WIDE] - 1) < 0.05, "step %d: loss %g, and 32-bit's %g",
               step, loss[NARROW], loss[WIDE]);
        if (step == STEPS) CHECK(loss[WIDE] < 0.2 * start);
        options->lr = 0.01 * (1 - (double)step / STEPS);
        run_step(pair, 2, NULL);
    }
}

static double mean_of(const array *a) {
    double sum = 0;
    for (int64_t i = 0; i < a->count; i++) sum += get(a, i);
    return sum / (double)a->count;
}

TEST(small_bf16_updates_add_up_unless_stochastic_rounding_is_turned_off) {
    parameter list[2];
    for (int stochastic = 0; stochastic < 2; stochastic++) {
        qv_optimizer_options *options = undecayed(QV_OPTIMIZER_ADAM, 1e-4);
        if (!stochastic) options->stochastic_rounding = false;
        list[stochastic] = new_parameter(options, QV_BF16, SHAPE(4096), 8);
        list[stochastic].seed = 0;
        fill(list[stochastic].param, 1);
        fill(list[stochastic].grad, 1);
    }
    const qv_optimizer_entry entries[] = {entry_of(&list[0], in), entry_of(&list[1], in)};
    const qv_step_options step_options = qv_step_defaults();
    for (int step = 0; step < 1000; step++)
        MUST(qv_optimizer_step(context, entries, COUNT(entries), &step_options));
    MUST(qv_context_synchronize(context));
    CHECK(mean_of(fetch(list[0].param)) == 1);
    const array *moved = fetch(list[1].param);
    EXPECT(fabs(mean_of(moved) - 0.9) < 0.002, "the mean is %g", mean_of(moved));

    /* Independent draws leave each element 1000 trials from 1, a share of which took a step. */
    const double ulp = 0x1p-8, share = 1e-4 / ulp,
                 deviation = ulp * sqrt(1000 * share * (1 - share));
    double squares = 0;
    for (int64_t i = 0; i < moved->count; i++) squares += pow(get(moved, i) - 0.9, 2);
    const double spread = sqrt(squares / (double)moved->count);
    EXPECT(fabs(spread / deviation - 1) < 0.1, "the spread is %g, not %g", spread, deviation);
}

TEST(small_f16_updates_add_up_also_among_subnormals) {
    const double starts[] = {0x1p-4, -0x1p-4, 0x1p-16};
    for (size_t i = 0; i < COUNT(starts); i++)
        CASE("from %g", starts[i]) {
            const double lr = fabs(starts[i]) * 1e-4;
            const parameter p =
                new_parameter(undecayed(QV_OPTIMIZER_ADAM, lr), QV_F16, SHAPE(4096), 8);
            fill(p.param, starts[i]);
            fill(p.grad, 1);
            const qv_optimizer_entry entry = entry_of(&p, in);
            for (int step = 0; step < 200; step++)
                MUST(qv_optimizer_step(context, &entry, 1, NULL));
            MUST(qv_context_synchronize(context));
            const double moved = (starts[i] - mean_of(fetch(p.param))) / (200 * lr);
            EXPECT(fabs(moved - 1) < 0.03, "it moved by %g of its updates", moved);
        }
}

/* As in federated training, where each round has a new optimizer with the same seed. */
TEST(an_optimizer_that_starts_anew_takes_new_draws) {
    const parameter p = new_parameter(undecayed(QV_OPTIMIZER_ADAM, 1e-3), QV_BF16, SHAPE(1024), 32);
    fill(p.param, 1);
    for (int round = 0; round < 60; round++) {
        fill(p.step, 0);
        fill(p.moments[FIRST], 0);
        fill(p.moments[SECOND], 0);
        for (int64_t i = 0; i < p.grad->count; i++) set(p.grad, i, 1 + random_uniform());
        run_step(&p, 1, NULL);
    }
    /* 60 independent trials leave a deviation of 0.013, and repeated draws one of 0.1. */
    double squares = 0;
    for (int64_t i = 0; i < p.param->count; i++) squares += pow(get(p.param, i) - 0.94, 2);
    const double spread = sqrt(squares / (double)p.param->count);
    EXPECT(spread < 0.016, "the spread is %g", spread);
}

TEST(stochastic_rounding_picks_a_neighbour_by_seed_and_step) {
    EACH_METHOD(method) EACH_FLOAT(dtype) CASE("%s %s", method_name(method), qv_dtype_name(dtype)) {
        qv_optimizer_options *options = lively_options(method);
        options->stochastic_rounding = true;
        parameter list[3] = {new_parameter(options, dtype, SHAPE(1301), 8)};
        set(list[0].grad, 9, NAN);
        list[1] = copy_parameter(&list[0]);
        list[2] = copy_parameter(&list[0]);
        list[2].seed ^= UINT64_C(1) << 40;
        check_step(list, COUNT(list), NULL);
        expect_same_parameter(&list[1], &list[0]);
        const bool differs = memcmp(list[2].param->data, list[0].param->data, list->param->bytes);
        CHECK(differs == (dtype != QV_F32));
    }
}
