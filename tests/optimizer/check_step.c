/* Holds what a step wrote to the reference and to the contract's rounding rules. */
#include <float.h>

#include "reference.h"

static const char *const moment_names[] = {"first", "second", "slow"};
static const double norm_bound = 5e-6;

static bool expect_between(const char *what, int64_t index, double value, double low, double high) {
    return EXPECT(value >= low && value <= high, "%s[%lld] is %.9g, not from %.9g to %.9g", what,
                  (long long)index, value, low, high);
}

static void expect_values(const parameter *p, const wanted_element *wanted) {
    const qv_dtype dtype = p->param->dtype;
    const bool stochastic = p->options->stochastic_rounding && dtype != QV_F32;
    for (int64_t i = 0; i < p->param->count; i++) {
        bounded x = wanted[i].param;
        /* Half a step of the type more lets either neighbour pass, and no other value. */
        if (stochastic && !wanted[i].skipped && x.value != 0)
            x.slack += dtype == QV_BF16 ? ldexp(1, ilogb(x.value) - 8)
                                        : fmax(ldexp(1, ilogb(x.value) - 11), 0x1p-25);
        if (!expect_between("param", i, get(p->param, i), round_to(dtype, x.value - x.slack),
                            round_to(dtype, x.value + x.slack)))
            return;
    }
}

static void expect_float_moment(const parameter *p, int moment, const wanted_element *wanted) {
    for (int64_t i = 0; i < p->param->count; i++) {
        const bounded x = wanted[i].moments[moment];
        if (!expect_between(moment_names[moment], i, moment_at(p, moment, i), x.value - x.slack,
                            x.value + x.slack))
            return;
    }
}

/* The scale gives the block's largest magnitude the top code. Only the unsigned book's is positive.
 */
static bool is_block_scale(double scale, const parameter *p, int moment,
                           const wanted_element *block, int64_t count) {
    const double top = moment == SECOND ? 1 : book_of(moment, scale)[TOP_SIGNED_CODE];
    const double largest = (moment == SECOND && p->unsigned_second ? scale : -scale) * top;
    bool reached = false;
    for (int64_t i = 0; i < count; i++) {
        const bounded x = block[i].moments[moment];
        const double slack = x.slack + (top == 1 ? 0 : FLT_EPSILON * largest);
        if (fabs(x.value) - slack > fmax(largest, 0x1p-120)) return false;
        reached |= fabs(fabs(x.value) - largest) <= slack;
    }
    return scale == 0 || (reached && largest >= 0x1p-120);
}

/* Where x lies among the codes, running linearly from each to the next. */
static double position_in(const float *book, double x) {
    const int below = code_at_most(book, x);
    if (x <= book[0] || below == QV_CODE_BOOK_SIZE - 1) return below;
    return below + (x - book[below]) / ((double)book[below + 1] - book[below]);
}

typedef struct interval {
    double low, high;
} interval;

/* The thresholds u for which `code` is the whole part of the moment's position plus u. */
static interval thresholds_giving(double code, int moment, bounded m, double scale) {
    const float *book = book_of(moment, scale);
    const double x = scale != 0 ? m.value / factor_of(moment, scale) : 0;
    const double slack = scale != 0 ? m.slack / fabs(scale) : 0;
    interval position = {position_in(book, x - slack), position_in(book, x + slack)};
    if (moment == SECOND && x - slack > 0x1p-120) position.low = fmax(position.low, 1);
    if (moment == SECOND && x + slack > 0) position.high = fmax(position.high, 1);
    const double position_error = 0x1p-15;
    return (interval){code - position.high - position_error,
                      code + 1 - position.low + position_error};
}

static void expect_coded_moment(const parameter *p, int moment, const wanted_element *wanted) {
    const int64_t count = p->param->count, size = p->options->block_size;
    for (int64_t start = 0; start < count; start += size) {
        const int64_t end = start + size < count ? start + size : count;
        const double scale = get(p->scales[moment], start / size);
        if (!EXPECT(is_block_scale(scale, p, moment, wanted + start, end - start),
                    "%s: %.9g isn't the scale of block %lld", moment_names[moment], scale,
                    (long long)(start / size)))
            return;
        interval shared = {0x1p-14, 1 - 0x1p-14};
        for (int64_t i = start; i < end; i++) {
            const double code = get(p->moments[moment], i);
            CHECK(moment == SECOND || (code >= 1 && code <= TOP_SIGNED_CODE));
            const interval own = thresholds_giving(code, moment, wanted[i].moments[moment], scale);
            shared = (interval){fmax(shared.low, own.low), fmin(shared.high, own.high)};
            if (!EXPECT(shared.low < shared.high,
                        "%s[%lld] is %g, which needs a threshold from %g to %g; its block has none",
                        moment_names[moment], (long long)i, code, own.low, own.high))
                return;
        }
    }
}

static void expect_stepped(const parameter *p, const parameter *before, double loss_scale,
                           double global_clip) {
    const wanted_step wanted = reference_step(before, loss_scale, global_clip);
    CHECK(get(p->step, 0) == get(before->step, 0) + 1);
    expect_same("grad", p->grad, before->grad);
    if (p->trust) expect_elements("trust", p->trust, wanted.trust, norm_bound, 0);
    if (p->norm_history)
        expect_elements("norm_history", p->norm_history, wanted.norm_history, norm_bound, 0);
    expect_values(p, wanted.elements);
    for (int moment = 0; moment < MOMENT_COUNT; moment++) {
        if (p->scales[moment]) {
            expect_coded_moment(p, moment, wanted.elements);
        } else if (p->moments[moment]) {
            expect_float_moment(p, moment, wanted.elements);
        }
    }
}

void check_step(const parameter *list, size_t count, const step_controls *controls) {
    const step_controls c = controls ? *controls : (step_controls){0};
    const double loss_scale = c.loss_scale ? get(c.loss_scale, 0) : 1;
    parameter *before = allocate_zeroed((int64_t)count, sizeof *before);
    double squares = 0;
    bool all_finite = true;
    for (size_t i = 0; i < count; i++) {
        before[i] = copy_parameter(&list[i]);
        squares += gradient_squares(&list[i], loss_scale);
        for (int64_t j = 0; c.grad_norm && list[i].grad && j < list[i].grad->count; j++)
            all_finite &= pow(get(list[i].grad, j) / loss_scale, 2) <= FLT_MAX;
    }
    if (!run_step(list, count, controls)) return;

    const double norm = sqrt(squares);
    if (c.grad_norm && !all_finite) CHECK(!isfinite(get(c.grad_norm, 0)));
    if (c.grad_norm && all_finite)
        expect_between("grad_norm", 0, get(c.grad_norm, 0), norm * (1 - norm_bound),
                       norm * (1 + norm_bound));
    if (c.overflow) CHECK(get(c.overflow, 0) == 0);
    const double clip = c.max_grad_norm > 0 ? fmin(1, c.max_grad_norm / (norm + 1e-6)) : 1;
    for (size_t i = 0; i < count; i++) {
        const int failures = failure_count();
        if (list[i].grad) {
            expect_stepped(&list[i], &before[i], loss_scale, clip);
        } else {
            expect_same_parameter(&list[i], &before[i]);
        }
        EXPECT(failure_count() == failures, "that is entry %zu: %s, %lld of %s, step %g", i,
               method_name(list[i].options->method), (long long)list[i].param->count,
               qv_dtype_name(list[i].param->dtype), get(before[i].step, 0) + 1);
    }
}

void check_steps(parameter *list, size_t count, const step_controls *controls, int steps) {
    const double loss_scale = controls && controls->loss_scale ? get(controls->loss_scale, 0) : 1;
    for (int step = 0; step < steps; step++) {
        for (size_t i = 0; i < count; i++)
            draw_gradient(&list[i], loss_scale * exp(-1 + 0.5 * random_gaussian()));
        check_step(list, count, controls);
    }
}
