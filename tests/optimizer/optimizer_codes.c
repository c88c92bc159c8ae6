/* What 8-bit state's codes mean: zeroed ones, other programs', and converting them on the host. */
#include "optimizer/reference.h"

enum { LENGTH = 4096 + 77 };

static parameter new_undecayed(qv_optimizer_method method, int64_t block_size) {
    qv_optimizer_options *options = lively_options(method);
    options->weight_decay = 0;
    options->block_size = block_size;
    return new_parameter(options, QV_F32, SHAPE(LENGTH), 8);
}

/* As schemes that restart an optimizer do, leaving the scales. Those values must then stay put. */
static void expect_a_reset(parameter *p, int64_t stride) {
    for (int moment = 0; moment < MOMENT_COUNT; moment++)
        for (int64_t i = 0; p->moments[moment] && i < LENGTH; i += stride)
            set(p->moments[moment], i, 0);
    fill(p->grad, 0);
    const array *before = copy_of(p->param);
    run_step(p, 1, NULL);
    run_step(p, 1, NULL);
    for (int64_t i = 0; i < LENGTH; i += stride)
        if (!EXPECT(get(p->param, i) == get(before, i), "value %lld moved", (long long)i)) return;
}

TEST(zeroed_codes_count_as_zero_moments) {
    const int64_t strides[] = {1, 2, 1001};
    EACH_METHOD(method) EACH_BLOCK_SIZE(size) CASE("%s, block %d", method_name(method), (int)size) {
        parameter p = new_undecayed(method, size);
        for (size_t i = 0; i < COUNT(strides); i++) {
            draw_gradient(&p, 1);
            run_step(&p, 1, NULL);
            expect_a_reset(&p, strides[i]);
        }
    }
}

TEST(the_values_beside_zeroed_codes_step_as_usual) {
    EACH_METHOD(method) CASE("%s", method_name(method)) {
        parameter p = new_undecayed(method, 256);
        run_step(&p, 1, NULL);
        for (int64_t i = 0; p.moments[FIRST] && i < LENGTH; i += 3) set(p.moments[FIRST], i, 0);
        check_steps(&p, 1, NULL, 1);
    }
}

/* Random codes by the dynamic books. A block is in turn bitsandbytes', whose scale is positive, and
 * 0.1.0's, whose scale may be negative but which has the last code. Both have code 0 too. */
static parameter new_foreign(qv_optimizer_method method, int64_t size) {
    parameter p = new_undecayed(method, size);
    set(p.step, 0, 10);
    for (int moment = 0; moment < MOMENT_COUNT; moment++) {
        for (int64_t i = 0; p.moments[moment] && i < LENGTH; i++) {
            const bool is_old = moment != SECOND && i / size % 2 == 0;
            const double code = moment != SECOND && i % 7 == 1 ? 0 : 1 + (double)random_below(254);
            set(p.moments[moment], i, is_old && i % size == 0 ? 255 : code);
            set(p.scales[moment], i / size, is_old ? -0.3 : 0.2);
        }
    }
    return p;
}

TEST(state_from_elsewhere_means_its_entries_times_its_scales) {
    EACH_METHOD(method) EACH_BLOCK_SIZE(size) CASE("%s, block %d", method_name(method), (int)size) {
        if (target.small && method != QV_OPTIMIZER_ADEMAMIX && method != QV_OPTIMIZER_SGD) continue;
        parameter p = new_foreign(method, size);
        for (int moment = 0; moment < MOMENT_COUNT; moment++) {
            const float *book =
                book_values(moment == SECOND ? QV_CODE_BOOK_UNSIGNED : QV_CODE_BOOK_SIGNED);
            for (int64_t i = 0; p.moments[moment] && i < LENGTH; i++)
                CHECK(moment_at(&p, moment, i) ==
                      book[(int)get(p.moments[moment], i)] * get(p.scales[moment], i / size));
        }
        check_step(&p, 1, NULL);
    }
}

TEST(state_from_elsewhere_is_reset_whole_or_with_its_second_moment) {
    EACH_METHOD(method) EACH_BLOCK_SIZE(size) CASE("%s, block %d", method_name(method), (int)size) {
        parameter whole = new_foreign(method, size), partly = new_foreign(method, size);
        expect_a_reset(&whole, 1);
        if (partly.moments[SECOND]) expect_a_reset(&partly, 3);
    }
}

static array *on_host(const array *a) {
    return on_device(copy_of(a), QV_DEVICE_CPU);
}

static void expect_decoded(const parameter *p, int moment) {
    array *values = on_device(zeros(QV_F32, SHAPE(LENGTH)), QV_DEVICE_CPU);
    RUN(qv_moment_decode(context, in(on_host(p->moments[moment])), in(on_host(p->scales[moment])),
                         moment == SECOND, p->options->block_size, out(values)));
    for (int64_t i = 0; i < LENGTH; i++) CHECK(get(values, i) == (float)moment_at(p, moment, i));
}

TEST(decoding_gives_what_a_step_reads) {
    EACH_BLOCK_SIZE(size) CASE("block %d", (int)size) {
        parameter p = new_foreign(QV_OPTIMIZER_ADAM, size);
        for (int step = 0; step < 2; step++) {
            expect_decoded(&p, FIRST);
            expect_decoded(&p, SECOND);
            run_step(&p, 1, NULL);
            for (int64_t i = 0; i < LENGTH; i += 5) set(p.moments[FIRST], i, 0);
        }
    }
}

static void expect_nearest_codes(int moment, int64_t size) {
    array *values = on_device(zeros(QV_F32, SHAPE(LENGTH)), QV_DEVICE_CPU);
    for (int64_t i = size; i < LENGTH; i++) { /* the first block stays zeros */
        const double value = i % 9 ? random_gaussian() * pow(10, -15 * random_uniform()) : 0;
        set(values, i, moment == SECOND ? fabs(value) : value);
    }
    array *codes = on_device(zeros(QV_U8, SHAPE(LENGTH)), QV_DEVICE_CPU);
    array *scales = on_device(zeros(QV_F32, SHAPE(block_count(LENGTH, size))), QV_DEVICE_CPU);
    RUN(qv_moment_encode(context, in(values), moment == SECOND, size, out(codes), out(scales)));
    const float *book = book_of(moment, -1);
    const int top = moment == SECOND ? 255 : TOP_SIGNED_CODE;
    for (int64_t start = 0; start < LENGTH; start += size) {
        const double scale = get(scales, start / size);
        double largest = 0;
        for (int64_t i = start; i < start + size && i < LENGTH; i++) {
            const double x = scale != 0 ? get(values, i) / factor_of(moment, scale) : 0;
            const int code = (int)get(codes, i), nearest = nearest_code(book, x);
            const int wanted = nearest == 0 && x > 0 ? 1 : nearest;
            CHECK(code == wanted || fabs(book[code] + book[wanted] - 2 * x) < 1e-5 * fabs(x));
            largest = fmax(largest, fabs(get(values, i)));
        }
        CHECK(fabs(scale * book[top] + largest) <= 1e-6 * largest);
    }
}

TEST(encoding_takes_the_nearest_codes_that_a_step_would_write) {
    EACH_BLOCK_SIZE(size) CASE("block %d", (int)size) {
        expect_nearest_codes(FIRST, size);
        expect_nearest_codes(SECOND, size);
    }
}

TEST(bad_moments_are_refused) {
    array *values = on_device(zeros(QV_F32, SHAPE(40)), QV_DEVICE_CPU);
    array *codes = on_device(zeros(QV_U8, SHAPE(40)), QV_DEVICE_CPU);
    array *scales = on_device(zeros(QV_F32, SHAPE(2)), QV_DEVICE_CPU);
    REFUSED(QV_ERROR_SHAPE, "scales",
            qv_moment_decode(context, in(codes), in(scales), false, 64, out(values)));
    REFUSED(QV_ERROR_ARGUMENT, "block_size",
            qv_moment_decode(context, in(codes), in(scales), false, 0, out(values)));
    set(values, 35, -1);
    REFUSED(QV_ERROR_ARGUMENT, "values[35]",
            qv_moment_encode(context, in(values), true, 32, out(codes), out(scales)));
    set(values, 35, NAN);
    REFUSED(QV_ERROR_ARGUMENT, "values[35]",
            qv_moment_encode(context, in(values), false, 32, out(codes), out(scales)));
}
