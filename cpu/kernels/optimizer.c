/* One loop steps every method. Its body takes a `step_form`, whose members the compiler folds where
 * they are constants. */
#include "kernels/optimizer.h"

#include "kernels/book_codec.h"
#include "kernels/kernels.h"
#include "kernels/step_lanes.h"

/* Values whose squares are summed in f32, before that sum goes on in double. */
enum { PARTIAL_SUM_LENGTH = 32 * QV_LANES };

typedef struct step_form {
    qv_optimizer_method method;
    qv_dtype dtype;
    bool quantized;
} step_form;

/* Part of a tensor, within one block if its state is quantized. Indices count from its start. */
typedef struct run {
    void *param;
    const void *grad;
    void *moments[QV_MOMENT_COUNT];
    float scales[QV_MOMENT_COUNT];
    const float *books[QV_MOMENT_COUNT];
    int64_t count;
    bool stochastic;
    uint32_t random_counter;
} run;

/* A vector of elements after their moments have advanced. */
typedef struct advanced {
    qv_step_element element;
    vf update;
    vi skipped, toward_zero;
    bool any_skipped;
} advanced;

/* Over a block's new moments, lane by lane. */
typedef struct block_summary {
    vf lowest[QV_MOMENT_COUNT], highest[QV_MOMENT_COUNT];
    vi toward_zero;
} block_summary;

#define EACH_MOMENT(moment) QV_UNROLL for (int moment = 0; moment < QV_MOMENT_COUNT; moment++)

QV_INLINE qv_code_book book_of(int moment) {
    return moment == QV_MOMENT_SECOND ? QV_CODE_BOOK_UNSIGNED : QV_CODE_BOOK_SIGNED;
}

/* Says as much as the method alone can, for the compiler's sake. */
QV_INLINE bool has_moment(qv_optimizer_method method, const run *r, int moment) {
    if (method == QV_OPTIMIZER_ADEMAMIX) return true;
    if (moment == QV_MOMENT_SLOW) return false;
    if (method == QV_OPTIMIZER_ADAM || method == QV_OPTIMIZER_LAMB) return true;
    if (moment == QV_MOMENT_FIRST) return r->moments[moment] != NULL;
    return method == QV_OPTIMIZER_RMSPROP || method == QV_OPTIMIZER_ADAGRAD;
}

QV_INLINE vf *moment_of(qv_step_element *e, int moment) {
    if (moment == QV_MOMENT_FIRST) return &e->first;
    return moment == QV_MOMENT_SECOND ? &e->second : &e->slow;
}

/* `length` elements from `start`. */
QV_INLINE run run_at(const qv_tensor_step *step, int64_t start, int64_t length) {
    const qv_step_tensor *t = step->tensor;
    run r = {.param = qv_element(t->param, t->dtype, start),
             .grad = qv_element(t->grad, t->dtype, start),
             .count = length,
             .stochastic = step->options->stochastic_rounding,
             .random_counter = qv_random_counter(step->random_key, start)};
    const int64_t block = start >> __builtin_ctzll((uint64_t)step->options->block_size);
    EACH_MOMENT(moment) {
        if (!t->moments[moment]) continue;
        r.moments[moment] = qv_element(t->moments[moment], t->quantized ? QV_U8 : QV_F32, start);
        r.books[moment] = step->books[book_of(moment)]->values;
        if (t->quantized) r.scales[moment] = t->scales[moment][block];
    }
    return r;
}

/* qv_step_scalar() up to the parameter's own step, for the vector at `i` with `left` elements. */
QV_INLINE advanced advance(step_form form, const qv_step_coefficients *c, const run *r, int64_t i,
                           int64_t left) {
    qv_step_element old = {.param = vf_load_as(form.dtype, r->param, i, left)};
    EACH_MOMENT(moment) {
        if (!has_moment(form.method, r, moment)) continue;
        *moment_of(&old, moment) =
            form.quantized
                ? vf_decode(r->books[moment], (const uint8_t *)r->moments[moment] + i, left) *
                      r->scales[moment]
                : vf_load_as(QV_F32, r->moments[moment], i, left);
    }
    if (form.method == QV_OPTIMIZER_ADAGRAD)
        old.second += vf_keep(vi_first_lanes(left), vf_splat(c->initial_second));

    const vf stored = vf_load_as(form.dtype, r->grad, i, left);
    const vf unscaled = c->unscale * stored, g = qv_step_gradient(c, unscaled, old.param);
    advanced a = {.element = old, .skipped = vf_square_overflows(unscaled, g)};
    if (c->skip_zeros) a.skipped |= stored == 0.0f;
    if (left < QV_LANES) a.skipped |= ~vi_first_lanes(left);
    a.update = qv_step_advance(form.method, c, g, &a.element);
    a.toward_zero = vf_abs(g) <= QV_STOPPED_GRADIENT * vf_abs(a.element.first);
    a.any_skipped = vi_any(a.skipped);
    if (__builtin_expect(a.any_skipped, 0)) {
        EACH_MOMENT(moment) {
            vf *value = moment_of(&a.element, moment);
            *value = vf_select(a.skipped, *moment_of(&old, moment), *value);
        }
        a.update = vf_keep(~a.skipped, a.update);
        a.toward_zero &= ~a.skipped;
    }
    return a;
}

QV_INLINE void store_param(qv_dtype dtype, const run *r, int64_t i, int64_t left, vf param) {
    if (dtype == QV_BF16 && r->stochastic) {
        const vi bits = vi_round_bf16_stochastic(param, r->random_counter + (uint32_t)i);
        if (left >= QV_LANES) {
            vi_store_16(qv_element(r->param, QV_BF16, i), bits);
            return;
        }
        param = (vf)((vu)bits << 16);
    }
    vf_store_as(dtype, r->param, i, left, param);
}

/* Steps a vector. Quantized moments go to the workspace, and into the summary. */
QV_INLINE void update_vector(step_form form, const qv_step_coefficients *c, const run *r, int64_t i,
                             int64_t left, qv_step_workspace *workspace, block_summary *summary) {
    advanced a = advance(form, c, r, i, left);
    vf param = qv_step_descend(c, a.element.param, a.update);
    if (__builtin_expect(a.any_skipped, 0)) param = vf_select(a.skipped, a.element.param, param);
    store_param(form.dtype, r, i, left, param);
    EACH_MOMENT(moment) {
        if (!has_moment(form.method, r, moment)) continue;
        const vf value = *moment_of(&a.element, moment);
        if (!form.quantized) {
            vf_store_as(QV_F32, r->moments[moment], i, left, value);
            continue;
        }
        vf_store(workspace->moments[moment] + i, value);
        summary->highest[moment] = vf_max(value, summary->highest[moment]);
        if (moment != QV_MOMENT_SECOND)
            summary->lowest[moment] = vf_min(value, summary->lowest[moment]);
    }
    if (form.quantized && qv_step_rounds_toward_zero(form.method)) {
        vi_store(workspace->toward_zero + i, a.toward_zero);
        summary->toward_zero |= a.toward_zero;
    }
}

QV_INLINE step_form form_of(const qv_tensor_step *step) {
    return (step_form){step->options->method, step->tensor->dtype, step->tensor->quantized};
}

/* A tensor's last, short vector, for every form. */
static __attribute__((noinline)) block_summary update_tail(const qv_tensor_step *step,
                                                           int64_t start, int64_t count,
                                                           qv_step_workspace *workspace) {
    const run r = run_at(step, start, count);
    const int64_t left = count % QV_LANES;
    block_summary summary = {0};
    update_vector(form_of(step), &step->coefficients, &r, count - left, left, workspace, &summary);
    return summary;
}

/* Moves the marked codes that lie further from zero than their values one step in. */
static void round_toward_zero(const float *book, const qv_step_workspace *workspace, int64_t count,
                              float inverse_scale, uint8_t *codes) {
    for (int64_t i = 0; i < count; i += QV_LANES) {
        const vi marked = vi_load(workspace->toward_zero + i);
        if (!vi_any(marked)) continue;
        const vf x = vf_load(workspace->moments[QV_MOMENT_FIRST] + i) * inverse_scale;
        const vf entry = vf_decode(book, codes + i, count - i);
        const vi overshoots = marked & (vf_abs(entry) > vf_abs(x) * QV_TOWARD_ZERO_SLACK);
        const vi outward = (x < 0.0f) | 1;
        vi_store_as(QV_U8, codes, i, count - i,
                    vi_load_as(QV_U8, codes, i, count - i) - (overshoots & outward));
    }
}

static void store_block(const qv_tensor_step *step, int64_t start, int64_t count,
                        const qv_step_workspace *workspace, const block_summary *summary) {
    const qv_step_tensor *t = step->tensor;
    const int64_t block = start >> __builtin_ctzll((uint64_t)step->options->block_size);
    EACH_MOMENT(moment) {
        if (!t->moments[moment]) continue;
        const float highest = vf_max_lanes(summary->highest[moment]);
        const float scale =
            moment == QV_MOMENT_SECOND
                ? qv_block_scale(highest)
                : qv_signed_block_scale(-vf_max_lanes(-summary->lowest[moment]), highest);
        t->scales[moment][block] = scale;
        const qv_book_tables *book = step->books[book_of(moment)];
        uint8_t *codes = (uint8_t *)t->moments[moment] + start;
        const qv_block_source source = {QV_F32, workspace->moments[moment], count, 0.0f, scale};
        qv_encode_block(book_of(moment), book->bins, moment == QV_MOMENT_SECOND, source, codes);
        if (moment == QV_MOMENT_FIRST && scale != 0 && vi_any(summary->toward_zero))
            round_toward_zero(book->values, workspace, count, qv_inverse_scale(scale), codes);
    }
}

QV_INLINE void update_as(step_form form, const qv_tensor_step *step, int64_t begin, int64_t end,
                         qv_step_workspace *workspace) {
    const qv_step_coefficients c = step->coefficients;
    const int64_t length = form.quantized ? step->options->block_size : QV_MAX_BLOCK_SIZE;
    for (int64_t start = begin; start < end; start += length) {
        const int64_t count = qv_min(length, end - start);
        block_summary summary = {0};
        if (count % QV_LANES) summary = update_tail(step, start, count, workspace);
        const run r = run_at(step, start, count);
        for (int64_t i = 0; i + QV_LANES <= count; i += QV_LANES)
            update_vector(form, &c, &r, i, QV_LANES, workspace, &summary);
        const block_summary whole = summary; /* lets `summary` stay in registers */
        if (form.quantized) store_block(step, start, count, workspace, &whole);
    }
}

static void update(const qv_tensor_step *step, int64_t begin, int64_t end,
                   qv_step_workspace *workspace) {
    const step_form form = form_of(step);
#define UPDATE_AS(method, dtype, quantized)                                                        \
    update_as((step_form){method, dtype, quantized}, step, begin, end, workspace)
    if (!form.quantized) /* 32-bit state waits for memory whatever the code */
        UPDATE_AS(form.method, form.dtype, false);
    else if (form.method == QV_OPTIMIZER_ADAM && form.dtype == QV_F32)
        UPDATE_AS(QV_OPTIMIZER_ADAM, QV_F32, true);
    else if (form.method == QV_OPTIMIZER_ADAM)
        UPDATE_AS(QV_OPTIMIZER_ADAM, form.dtype, true);
    else if (form.method == QV_OPTIMIZER_LAMB)
        UPDATE_AS(QV_OPTIMIZER_LAMB, form.dtype, true);
    else
        UPDATE_AS(form.method, form.dtype, true);
#undef UPDATE_AS
}

static void measure_gradient(const qv_tensor_step *step, int64_t begin, int64_t end,
                             qv_step_sums *sums) {
    const qv_step_tensor t = *step->tensor;
    const float unscale = step->coefficients.unscale;
    vi finite = vi_splat(-1);
    sums->gradient = 0;
    for (int64_t start = begin; start < end; start += PARTIAL_SUM_LENGTH) {
        const int64_t stop = qv_min(end, start + PARTIAL_SUM_LENGTH);
        vf squares = {0};
        for (int64_t i = start; i < stop; i += QV_LANES) {
            const vf stored = vf_load_as(t.dtype, t.grad, i, stop - i), g = unscale * stored;
            finite &= vf_is_finite(stored);
            squares += vf_keep(g * g <= FLT_MAX, g * g);
        }
        sums->gradient += vf_sum_lanes(squares);
    }
    sums->overflow = vi_any(~finite);
}

/* Adds the squares of the vector at `i`. */
QV_INLINE void measure_vector(step_form form, const qv_step_coefficients *c, const run *r,
                              int64_t i, int64_t left, vf *param_squares, vf *update_squares) {
    const vf param = vf_load_as(form.dtype, r->param, i, left);
    *param_squares = vf_fma(param, param, *param_squares);
    if (form.method != QV_OPTIMIZER_LAMB) return;
    const vf update = advance(form, c, r, i, left).update;
    *update_squares = vf_fma(update, update, *update_squares);
}

QV_INLINE void measure_trust_as(qv_optimizer_method method, const qv_tensor_step *step,
                                int64_t begin, int64_t end, qv_step_sums *sums) {
    const step_form form = {method, step->tensor->dtype, step->tensor->quantized};
    const qv_step_coefficients c = step->coefficients;
    const int64_t length = qv_min(step->options->block_size, PARTIAL_SUM_LENGTH);
    sums->param = sums->update = 0;
    for (int64_t start = begin; start < end; start += length) {
        const run r = run_at(step, start, qv_min(length, end - start));
        vf param_squares = {0}, update_squares = {0};
        int64_t i = 0;
        for (; i + QV_LANES <= r.count; i += QV_LANES)
            measure_vector(form, &c, &r, i, QV_LANES, &param_squares, &update_squares);
        if (i < r.count)
            measure_vector(form, &c, &r, i, r.count - i, &param_squares, &update_squares);
        sums->param += vf_sum_lanes(param_squares);
        sums->update += vf_sum_lanes(update_squares);
    }
}

static void measure_trust(const qv_tensor_step *step, int64_t begin, int64_t end,
                          qv_step_sums *sums) {
    if (step->options->method == QV_OPTIMIZER_LAMB)
        measure_trust_as(QV_OPTIMIZER_LAMB, step, begin, end, sums);
    else
        measure_trust_as(QV_OPTIMIZER_LARS, step, begin, end, sums);
}

const qv_optimizer_kernels QV_TIERED(qv_optimizer_kernels) = {measure_gradient, measure_trust,
                                                              update};
