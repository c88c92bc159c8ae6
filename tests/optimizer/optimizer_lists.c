/* What spans a step: lists of tensors, clipping, loss scaling, resuming, offload and refusals. */
#include "optimizer/reference.h"

typedef struct model {
    parameter *list;
    size_t count;
} model;

/* Every method, dtype and kind of state, with empty tensors and missing gradients among them. */
static model mixed_model(size_t count, int64_t largest) {
    enum { GROUPS = 19 };
    qv_optimizer_options *groups[GROUPS];
    for (int group = 0; group < GROUPS; group++) {
        groups[group] = lively_options((qv_optimizer_method)(group % (QV_OPTIMIZER_ADEMAMIX + 1)));
        groups[group]->lr *= 1 + random_uniform();
        groups[group]->block_size = QV_MIN_BLOCK_SIZE << random_below(8);
        groups[group]->stochastic_rounding = group % 2;
        if (group % 3 == 0) groups[group]->clip_percentile = 5;
    }
    const model m = {allocate_zeroed((int64_t)count, sizeof(parameter)), count};
    for (size_t i = 0; i < count; i++) {
        const int64_t size =
            i % 11 == 3 ? 0 : (int64_t)pow((double)largest, sqrt(random_uniform()));
        m.list[i] = new_parameter(groups[i % GROUPS], (qv_dtype)random_below(3), SHAPE(size),
                                  random_below(4) ? 8 : 32);
        if (i % 13 == 5) m.list[i].grad = NULL;
    }
    return m;
}

static model copy_model(model m) {
    const model copy = {allocate_zeroed((int64_t)m.count, sizeof(parameter)), m.count};
    for (size_t i = 0; i < m.count; i++) copy.list[i] = copy_parameter(&m.list[i]);
    return copy;
}

static void expect_same_model(model m, model wanted) {
    for (size_t i = 0; i < m.count; i++)
        EXPECT(expect_same_parameter(&m.list[i], &wanted.list[i]), "that is entry %zu", i);
}

/* Steps with gradients that depend on the step's number alone. */
static void train(model m, int from, int to, const step_controls *controls) {
    for (int step = from; step < to; step++) {
        for (size_t i = 0; i < m.count; i++)
            for (int64_t j = 0; m.list[i].grad && j < m.list[i].grad->count; j++)
                set(m.list[i].grad, j, (double)((j * j + 7 * j) * (step + 3) % 1009 - 504) / 512);
        run_step(m.list, m.count, controls);
    }
}

static array *one_float(double value) {
    return filled(QV_F32, SHAPE(1), value);
}

TEST(a_mixed_list) {
    const model m = mixed_model(40, 50000);
    check_steps(m.list, m.count, NULL, 2);
}

TEST(more_than_a_thousand_tensors) {
    const model m = mixed_model(1100, 300);
    check_steps(m.list, m.count, &(step_controls){.max_grad_norm = 2, .grad_norm = one_float(0)},
                2);
}

TEST(tensors_of_many_blocks) {
    for (qv_optimizer_method method = QV_OPTIMIZER_ADAM; method <= QV_OPTIMIZER_LARS; method++)
        CASE("%s", method_name(method)) {
            const int64_t count = target.cuda ? 1500007 : 150001;
            parameter p = new_parameter(lively_options(method), QV_F32, SHAPE(count), 8);
            check_steps(&p, 1, &(step_controls){.max_grad_norm = 50}, 2);
        }
}

TEST(nothing_to_step) {
    const step_controls controls = {
        .overflow = one_float(1), .grad_norm = one_float(9), .detect_overflow = true};
    check_step(NULL, 0, &controls);
    parameter p = new_parameter(lively_options(QV_OPTIMIZER_ADAM), QV_F32, SHAPE(9), 8);
    p.grad = NULL;
    check_step(&p, 1, &controls);
}

TEST(global_clipping_and_loss_scale) {
    const double limits[] = {0, 0.01, 1e6}, loss_scales[] = {1, 1024, 0.3};
    for (size_t i = 0; i < COUNT(limits) * COUNT(loss_scales); i++)
        CASE("max_grad_norm %g loss scale %g", limits[i % 3], loss_scales[i / 3]) {
            const model m = mixed_model(19, 3000);
            const step_controls controls = {limits[i % 3], one_float(loss_scales[i / 3]),
                                            one_float(0),  i % 2 ? one_float(0) : NULL,
                                            i % 4 == 1,    0,
                                            NULL};
            check_steps(m.list, m.count, &controls, 2);
        }
}

TEST(an_overflow_changes_nothing) {
    const double values[] = {NAN, INFINITY, -INFINITY};
    EACH_FLOAT(dtype)
        for (int detect = 0; detect < 2; detect++) {
            CASE("%s detect_overflow %d", qv_dtype_name(dtype), detect) {
                const model m = mixed_model(20, 3000);
                m.list[19] = new_parameter(m.list[0].options, dtype, SHAPE(20001), 8);
                train(m, 0, 1, NULL);
                const model before = copy_model(m);
                const step_controls controls = {.loss_scale = one_float(8),
                                                .overflow = one_float(!detect),
                                                .detect_overflow = detect,
                                                .non_finite = one_float(0)};
                for (int i = 0; i < 3; i++) {
                    draw_gradient(&m.list[19], 1);
                    if (detect) set(m.list[19].grad, 10000 * i, values[i]);
                    set(controls.overflow, 0, !detect);
                    run_step(m.list, m.count, &controls);
                    CHECK(get(controls.overflow, 0) == 1 && get(controls.non_finite, 0) == 0);
                    expect_same_model(m, before);
                }
                if (detect) check_steps(m.list, m.count, &controls, 1); /* clears the flag */
            }
        }
}

TEST(a_finite_gradient_is_no_overflow) {
    parameter p = new_parameter(lively_options(QV_OPTIMIZER_ADAM), QV_F32, SHAPE(900), 8);
    set(p.grad, 77, 1e30);
    check_step(&p, 1, &(step_controls){.overflow = one_float(1), .detect_overflow = true});
}

TEST(non_finite_gradients_show_in_the_norm_and_clipping_goes_by_the_rest) {
    const double values[] = {NAN, INFINITY, -INFINITY, 1e30};
    for (size_t i = 0; i < COUNT(values); i++)
        CASE("%g", values[i]) {
            const model m = mixed_model(20, 3000);
            m.list[19] = new_parameter(m.list[0].options, QV_F32, SHAPE(20001), 8);
            set(m.list[19].grad, 12345, values[i]);
            const step_controls controls = {.max_grad_norm = 1, .grad_norm = one_float(0)};
            check_step(m.list, m.count, &controls);
            const double norm = get(controls.grad_norm, 0);
            CHECK(isnan(values[i]) ? isnan(norm) : norm == INFINITY);
        }
}

TEST(a_flag_shows_non_finite_gradients_until_it_is_cleared) {
    EACH_METHOD(method) EACH_FLOAT(dtype) CASE("%s %s", method_name(method), qv_dtype_name(dtype)) {
        qv_optimizer_options *options = lively_options(method);
        options->skip_zeros = random_below(2);
        parameter p = new_parameter(options, dtype, SHAPE(4099), random_below(2) ? 8 : 32);
        const step_controls controls = {.non_finite = one_float(0)};
        set(p.grad, 5, 0);
        run_step(&p, 1, &controls);
        CHECK(get(controls.non_finite, 0) == 0);
        set(p.grad, random_below(2) ? 4098 : 77, random_below(2) ? NAN : -INFINITY);
        run_step(&p, 1, &controls);
        CHECK(get(controls.non_finite, 0) == 1);
        draw_gradient(&p, 1);
        run_step(&p, 1, &controls);
        CHECK(get(controls.non_finite, 0) == 1);
    }
}

TEST(percentile_clipping_past_a_full_history) {
    const int32_t percentiles[] = {0, 5, 50, 99};
    const qv_optimizer_method methods[] = {QV_OPTIMIZER_ADAM, QV_OPTIMIZER_SGD, QV_OPTIMIZER_LARS,
                                           QV_OPTIMIZER_LAMB};
    parameter list[COUNT(percentiles)];
    for (size_t i = 0; i < COUNT(list); i++) {
        qv_optimizer_options *options = lively_options(methods[i]);
        options->clip_percentile = percentiles[i];
        list[i] = new_parameter(options, QV_F32, SHAPE(70), 8);
    }
    check_steps(list, COUNT(list), &(step_controls){.max_grad_norm = 9}, 130);
}

/* As a LoRA adapter's first gradient is. */
TEST(a_zero_gradient_in_the_history_freezes_nothing) {
    qv_optimizer_options *options = lively_options(QV_OPTIMIZER_ADAM);
    options->clip_percentile = 5;
    options->weight_decay = 0;
    parameter p = new_parameter(options, QV_F32, SHAPE(70), 8);
    fill(p.grad, 0);
    check_step(&p, 1, NULL);
    const double before = get(p.param, 0);
    fill(p.grad, 1);
    check_step(&p, 1, NULL);
    CHECK(get(p.param, 0) < before);
}

TEST(the_rate_tensor_is_read_at_each_step) {
    qv_optimizer_options *options = lively_options(QV_OPTIMIZER_ADAM);
    array *lr = one_float(0);
    parameter p = new_parameter(options, QV_F32, SHAPE(600), 8);
    for (int step = 1; step <= 3; step++) {
        set(lr, 0, 0.1 / step);
        options->lr_tensor = in(lr);
        check_steps(&p, 1, NULL, 1);
    }
}

TEST(resuming_equals_an_unbroken_run) {
    const step_controls controls = {.max_grad_norm = 3};
    const int64_t counts[] = {100, 4096, 4097};
    const model unbroken = mixed_model(22, 3000);
    for (size_t i = 0; i < COUNT(counts); i++)
        unbroken.list[19 + i] =
            new_parameter(lively_options(QV_OPTIMIZER_ADAM), QV_BF16, SHAPE(counts[i]), i ? 8 : 32);
    const model first_half = copy_model(unbroken);
    train(unbroken, 0, 10, &controls);
    train(first_half, 0, 5, &controls);

    use_context(&target.options);
    use_placement(PLACE_OFFSET);
    const model resumed = copy_model(first_half);
    train(resumed, 5, 10, &controls);
    expect_same_model(resumed, unbroken);
}

TEST(an_entry_does_not_depend_on_its_list) {
    const model together = mixed_model(24, 20000), apart = copy_model(together);
    train(together, 0, 2, NULL);
    for (size_t i = 0; i < apart.count; i++) train((model){&apart.list[i], 1}, 0, 2, NULL);
    expect_same_model(apart, together);
}

TEST_ON(ON_CPU_TIERS, thread_count_changes_no_bit) {
    const step_controls controls = {.max_grad_norm = 3};
    const model start = mixed_model(19, 200000), alone = copy_model(start);
    use_threads(1);
    train(alone, 0, 2, &controls);
    for (int32_t threads = 2; threads <= 5; threads += 3)
        CASE("%d threads", threads) {
            use_threads(threads);
            const model m = copy_model(start);
            train(m, 0, 2, &controls);
            expect_same_model(m, alone);
        }
}

TEST_ON(ON_GPUS, offloaded_state_changes_no_bit) {
    const int64_t chunk_sizes[] = {1, 4096, 5000, 70001, INT64_C(1) << 24};
    const model start = mixed_model(40, 200000), resident = copy_model(start);
    train(resident, 0, 3, &(step_controls){.max_grad_norm = 3});
    for (size_t c = 0; c < COUNT(chunk_sizes); c++)
        CASE("chunk %d", (int)chunk_sizes[c]) {
            const model m = copy_model(start);
            for (size_t i = 0; i < m.count; i++)
                if (c % 2 || i % 3) offload(&m.list[i]);
            step_controls controls = {.max_grad_norm = 3, .chunk_size = chunk_sizes[c]};
            train(m, 0, 3, &controls);
            expect_same_model(m, resident);
            controls.overflow = one_float(1);
            train(m, 3, 4, &controls);
            expect_same_model(m, resident);
        }
}

/* The scratch of one step of a tensor whose state the library made. */
static size_t scratch_bytes(qv_optimizer_method method, int64_t count, bool offloaded) {
    size_t peak = 0;
    CASE("%lld values", (long long)count) {
        const qv_optimizer_options options = qv_optimizer_defaults(method);
        qv_optimizer_state_options state = qv_optimizer_state_defaults();
        state.offload = offloaded;
        qv_optimizer_entry entry = {.size = sizeof entry,
                                    .options = &options,
                                    .param = big_zeros(QV_BF16, count),
                                    .grad = big_zeros(QV_BF16, count)};
        MUST(qv_optimizer_state_create(context, &state, &entry));
        const allocations *counter = count_allocations();
        const qv_step_options step =
            step_options_of(&(step_controls){.max_grad_norm = 1, .chunk_size = 1 << 16});
        RUN(qv_optimizer_step(context, &entry, 1, &step));
        peak = counter->peak_bytes;
        qv_optimizer_state_destroy(&entry);
    }
    return peak;
}

TEST(scratch_grows_by_block_sums_only) {
    enum { SMALL = 1 << 20, BIG = 1 << 21, SUM_BYTES_A_BLOCK = 16 };
    for (qv_optimizer_method method = QV_OPTIMIZER_ADAM; method <= QV_OPTIMIZER_LAMB; method++)
        for (int offloaded = 0; offloaded <= target.cuda; offloaded++) {
            const size_t small = scratch_bytes(method, SMALL, offloaded);
            const size_t big = scratch_bytes(method, BIG, offloaded);
            EXPECT(big <= small + (size_t)(BIG - SMALL) / 256 * SUM_BYTES_A_BLOCK,
                   "%s, offload %d: %zu bytes, then %zu", method_name(method), offloaded, small,
                   big);
        }
}

/* Steps `bad` after a sound entry; REFUSED checks that neither changes. */
static void expect_refused(qv_status status, const char *argument, parameter bad,
                           const step_controls *controls) {
    const parameter sound = new_parameter(lively_options(QV_OPTIMIZER_ADAM), QV_F32, SHAPE(99), 8);
    const qv_optimizer_entry entries[] = {entry_of(&sound, in_out), entry_of(&bad, in_out)};
    const qv_step_options options = step_options_of(controls);
    REFUSED(status, argument, qv_optimizer_step(context, entries, COUNT(entries), &options));
}

#define BAD_OPTION(method, field, value)                                                           \
    CASE("%s %s %s", method_name(method), #field, #value) {                                        \
        qv_optimizer_options *options = lively_options(method);                                    \
        const parameter p = new_parameter(options, QV_F32, SHAPE(600), 8);                         \
        options->field = value;                                                                    \
        expect_refused(QV_ERROR_ARGUMENT, #field, p, NULL);                                        \
    }

#define BAD_TENSOR(status, argument, field, value)                                                 \
    CASE("%s %s", #field, #value) {                                                                \
        parameter p = new_parameter(lively_options(QV_OPTIMIZER_LAMB), QV_F32, SHAPE(600), 8);     \
        p.field = value;                                                                           \
        expect_refused(status, argument, p, NULL);                                                 \
    }

TEST(bad_options_are_refused) {
    BAD_OPTION(QV_OPTIMIZER_ADAM, lr, -1);
    BAD_OPTION(QV_OPTIMIZER_ADAM, lr, NAN);
    BAD_OPTION(QV_OPTIMIZER_ADAM, beta1, 1);
    BAD_OPTION(QV_OPTIMIZER_ADAM, beta2, -0.1);
    BAD_OPTION(QV_OPTIMIZER_ADAM, eps, -1);
    BAD_OPTION(QV_OPTIMIZER_ADAM, weight_decay, INFINITY);
    BAD_OPTION(QV_OPTIMIZER_ADAM, block_size, 100);
    BAD_OPTION(QV_OPTIMIZER_ADAM, clip_percentile, -1);
    BAD_OPTION(QV_OPTIMIZER_ADAM, method, (qv_optimizer_method)99);
    BAD_OPTION(QV_OPTIMIZER_ADAM, nesterov, true); /* it would have no effect */
    BAD_OPTION(QV_OPTIMIZER_LION, max_trust_ratio, 2);
    BAD_OPTION(QV_OPTIMIZER_LARS, decoupled_decay, true);
    BAD_OPTION(QV_OPTIMIZER_ADEMAMIX, beta3_warmup, -1);
    const parameter p = new_parameter(lively_options(QV_OPTIMIZER_SGD), QV_F32, SHAPE(9), 32);
    expect_refused(QV_ERROR_ARGUMENT, "max_grad_norm", p, &(step_controls){.max_grad_norm = -1});
    expect_refused(QV_ERROR_ARGUMENT, "overflow|detect_overflow", p,
                   &(step_controls){.detect_overflow = true});
}

TEST(state_that_does_not_fit_is_refused) {
    BAD_TENSOR(QV_ERROR_SHAPE, "grad", grad, zeros(QV_F32, SHAPE(599)));
    BAD_TENSOR(QV_ERROR_DTYPE, "grad", grad, zeros(QV_F16, SHAPE(600)));
    BAD_TENSOR(QV_ERROR_SHAPE, "first", moments[FIRST], zeros(QV_U8, SHAPE(601)));
    BAD_TENSOR(QV_ERROR_SHAPE, "second_scales", scales[SECOND], zeros(QV_F32, SHAPE(2)));
    BAD_TENSOR(QV_ERROR_ARGUMENT, "second", moments[SECOND], NULL);
    BAD_TENSOR(QV_ERROR_DTYPE, "step", step, zeros(QV_F32, SHAPE(1)));
    BAD_TENSOR(QV_ERROR_SHAPE, "trust", trust, zeros(QV_F32, SHAPE(2)));
    BAD_TENSOR(QV_ERROR_SHAPE, "gradient_sums", gradient_sums, zeros(QV_F32, SHAPE(2)));
    BAD_TENSOR(QV_ERROR_DTYPE, "trust_sums", trust_sums, zeros(QV_F16, SHAPE(2)));
}

TEST_ON(ON_REQUEST, a_tensor_past_two_to_the_31) {
    const int64_t count = (INT64_C(1) << 31) + 65536, last = count - 1;
    qv_optimizer_options options = qv_optimizer_defaults(QV_OPTIMIZER_ADAM);
    options.lr = 0.5;
    options.stochastic_rounding = false;
    const qv_optimizer_state_options state = qv_optimizer_state_defaults();
    qv_tensor *grad = big_zeros(QV_BF16, count);
    qv_optimizer_entry entry = {.size = sizeof entry,
                                .options = &options,
                                .param = big_zeros(QV_BF16, count),
                                .grad = grad};
    MUST(qv_optimizer_state_create(context, &state, &entry));
    write_element(grad, last, 3);
    const step_controls controls = {.grad_norm = one_float(0)};
    const qv_step_options step = step_options_of(&controls);
    RUN(qv_optimizer_step(context, &entry, 1, &step));
    CHECK(get(controls.grad_norm, 0) == 3);
    CHECK(read_element(entry.param, last) == -0.5 && read_element(entry.param, last - 1) == 0);
    const double scale = read_element(entry.first_scales, last / options.block_size);
    CHECK(fabs(scale * book_of(FIRST, scale)[(int)read_element(entry.first, last)] - 0.3) < 1e-6);
    qv_optimizer_state_destroy(&entry);
}
