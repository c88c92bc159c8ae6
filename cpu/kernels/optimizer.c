/* One loop steps every method, over moments that are floats: 32-bit state itself, or a block of
 * 8-bit state in the workspace. The compiler folds a `step_form`'s members where they are
 * constants. */
#include "kernels/optimizer.h"

#include "kernels/kernels.h"
#include "kernels/step_lanes.h"
#include "kernels/step_state.h"

/* Values whose squares are summed in f32, before that sum goes on in double. */
enum { PARTIAL_SUM_LENGTH = 32 * QV_LANES };

typedef struct step_form {
    qv_optimizer_method method;
    qv_dtype dtype;
} step_form;

/* Part of a tensor that fits the workspace. Indices count from its start. */
typedef struct run {
    void *param;
    const void *grad;
    const float *old_moments[QV_MOMENT_COUNT];
    float *new_moments[QV_MOMENT_COUNT];
    int32_t *toward_zero;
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

/* Says as much as the method alone can, for the compiler's sake. */
QV_INLINE bool has_moment(qv_optimizer_method method, const run *r, int moment) {
    if (method == QV_OPTIMIZER_ADEMAMIX) return true;
    if (moment == QV_MOMENT_SLOW) return false;
    if (method == QV_OPTIMIZER_ADAM || method == QV_OPTIMIZER_LAMB) return true;
    if (moment == QV_MOMENT_FIRST) return r->old_moments[moment] != NULL;
    return method == QV_OPTIMIZER_RMSPROP || method == QV_OPTIMIZER_ADAGRAD;
}

QV_INLINE vf *moment_of(qv_step_element *e, int moment) {
    if (moment == QV_MOMENT_FIRST) return &e->first;
    return moment == QV_MOMENT_SECOND ? &e->second : &e->slow;
}

QV_INLINE run run_at(const qv_tensor_step *step, int64_t start, qv_step_workspace *workspace) {
    const qv_step_tensor *t = step->tensor;
    run r;
    r.param = qv_element(t->param, t->dtype, start);
    r.grad = qv_element(t->grad, t->dtype, start);
    r.toward_zero = workspace->toward_zero;
    r.stochastic = step->options->stochastic_rounding;
    r.random_counter = qv_random_counter(step->random_key, start);
    QV_EACH_MOMENT(moment) {
        if (!t->moments[moment]) {
            r.old_moments[moment] = r.new_moments[moment] = NULL;
        } else if (t->quantized) {
            r.old_moments[moment] = workspace->decoded[moment];
            r.new_moments[moment] = workspace->advanced[moment];
        } else {
            r.old_moments[moment] = r.new_moments[moment] = (float *)t->moments[moment] + start;
        }
    }
    return r;
}

/* qv_step_scalar() up to the parameter's own step, for the vector at `i` with `left` elements. */
QV_INLINE advanced advance(step_form form, const qv_step_coefficients *c, const run *r, int64_t i,
                           int64_t left) {
    qv_step_element old = {.param = vf_load_as(form.dtype, r->param, i, left)};
    QV_EACH_MOMENT(moment) {
        if (has_moment(form.method, r, moment))
            *moment_of(&old, moment) = vf_load_as(QV_F32, r->old_moments[moment], i, left);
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
        QV_EACH_MOMENT(moment) {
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

QV_INLINE void update_vector(step_form form, const qv_step_coefficients *c, const run *r, int64_t i,
                             int64_t left, qv_block_summary *summary) {
    advanced a = advance(form, c, r, i, left);
    QV_EACH_MOMENT(moment) {
        if (!has_moment(form.method, r, moment)) continue;
        const vf value = *moment_of(&a.element, moment);
        vf_store_as(QV_F32, r->new_moments[moment], i, left, value);
        summary->highest[moment] = vf_max(summary->highest[moment], value);
        if (moment != QV_MOMENT_SECOND)
            summary->lowest[moment] = vf_min(summary->lowest[moment], value);
    }
    if (qv_step_rounds_toward_zero(form.method)) {
        vi_store(r->toward_zero + i, a.toward_zero);
        summary->toward_zero |= a.toward_zero;
    }
    vf param = qv_step_descend(c, a.element.param, a.update);
    if (__builtin_expect(a.any_skipped, 0)) param = vf_select(a.skipped, a.element.param, param);
    store_param(form.dtype, r, i, left, param);
}

/* Steps the whole vectors among `count` elements from `start`. */
QV_INLINE void update_vectors(step_form form, const qv_tensor_step *step, int64_t start,
                              int64_t count, qv_step_workspace *workspace,
                              qv_block_summary *summary) {
    const qv_step_coefficients c = step->coefficients;
    const run r = run_at(step, start, workspace);
    qv_block_summary in_registers;
    in_registers.toward_zero = vi_splat(0);
    QV_EACH_MOMENT(moment) in_registers.lowest[moment] = in_registers.highest[moment] = vf_splat(0);
    for (int64_t i = 0; i + QV_LANES <= count; i += QV_LANES)
        update_vector(form, &c, &r, i, QV_LANES, &in_registers);
    *summary = in_registers;
}

static __attribute__((noinline)) void update_run(const qv_tensor_step *step, int64_t start,
                                                 int64_t count, qv_step_workspace *workspace,
                                                 qv_block_summary *summary) {
    const step_form form = {step->options->method, step->tensor->dtype};
#define UPDATE_AS(method, dtype)                                                                   \
    update_vectors((step_form){method, dtype}, step, start, count, workspace, summary)
    if (form.method == QV_OPTIMIZER_ADAM && form.dtype == QV_F32)
        UPDATE_AS(QV_OPTIMIZER_ADAM, QV_F32);
    else if (form.method == QV_OPTIMIZER_ADAM && form.dtype == QV_BF16)
        UPDATE_AS(QV_OPTIMIZER_ADAM, QV_BF16);
    else if (form.method == QV_OPTIMIZER_LAMB && form.dtype == QV_F32)
        UPDATE_AS(QV_OPTIMIZER_LAMB, QV_F32);
    else
        UPDATE_AS(form.method, form.dtype);
#undef UPDATE_AS
    const int64_t left = count % QV_LANES;
    if (!left) return;
    const run r = run_at(step, start, workspace);
    update_vector(form, &step->coefficients, &r, count - left, left, summary);
}

static void update(const qv_tensor_step *step, int64_t begin, int64_t end,
                   qv_step_workspace *workspace) {
    const bool quantized = step->tensor->quantized;
    const int64_t length = quantized ? step->options->block_size : QV_MAX_BLOCK_SIZE;
    for (int64_t start = begin; start < end; start += length) {
        const int64_t count = qv_min(length, end - start);
        /* Storing a block loads the next, if that is a whole one. */
        const int64_t next = start + 2 * length <= end ? start + length : start;
        if (quantized && (start == begin || count < length))
            qv_load_block(step, start, count, workspace);
        qv_block_summary summary;
        update_run(step, start, count, workspace, &summary);
        if (quantized) qv_store_block(step, start, count, next, &summary, workspace);
    }
}

/* Sums the squares of `factor` times elements [begin, end), all or only the finite squares. */
QV_INLINE double sum_squares(qv_dtype dtype, const void *values, int64_t begin, int64_t end,
                             float factor, vi *finite) {
    double sum = 0;
    for (int64_t start = begin; start < end; start += PARTIAL_SUM_LENGTH) {
        const int64_t stop = qv_min(end, start + PARTIAL_SUM_LENGTH);
        vf squares = {0};
        for (int64_t i = start; i < stop; i += QV_LANES) {
            const vf stored = vf_load_as(dtype, values, i, stop - i), x = factor * stored;
            if (finite) *finite &= vf_is_finite(stored);
            squares += finite ? vf_keep(x * x <= FLT_MAX, x * x) : x * x;
        }
        sum += vf_sum_lanes(squares);
    }
    return sum;
}

static void measure_gradient(const qv_tensor_step *step, int64_t begin, int64_t end,
                             qv_step_sums *sums) {
    vi finite = vi_splat(-1);
    sums->gradient = sum_squares(step->tensor->dtype, step->tensor->grad, begin, end,
                                 step->coefficients.unscale, &finite);
    sums->overflow = vi_any(~finite);
}

/* Sums the squares of LAMB's update over a run. */
QV_INLINE float measure_run(qv_dtype dtype, const qv_step_coefficients *c, const run *r,
                            int64_t count) {
    const step_form form = {QV_OPTIMIZER_LAMB, dtype};
    vf squares = {0};
    int64_t i = 0;
    for (; i + QV_LANES <= count; i += QV_LANES) {
        const vf update = advance(form, c, r, i, QV_LANES).update;
        squares = vf_fma(update, update, squares);
    }
    const vf last = i < count ? advance(form, c, r, i, count - i).update : vf_splat(0);
    return vf_sum_lanes(vf_fma(last, last, squares));
}

static void measure_trust(const qv_tensor_step *step, int64_t begin, int64_t end,
                          qv_step_workspace *workspace, qv_step_sums *sums) {
    const qv_step_tensor *t = step->tensor;
    const qv_step_coefficients c = step->coefficients;
    const int64_t length = qv_min(step->options->block_size, PARTIAL_SUM_LENGTH);
    double update_squares = 0;
    for (int64_t start = begin; step->options->method == QV_OPTIMIZER_LAMB && start < end;
         start += length) {
        const int64_t count = qv_min(length, end - start);
        if (t->quantized) qv_load_block(step, start, count, workspace);
        const run r = run_at(step, start, workspace);
        update_squares += measure_run(t->dtype, &c, &r, count);
    }
    sums->update = update_squares;
    sums->param = sum_squares(t->dtype, t->param, begin, end, 1.0f, NULL);
}

const qv_optimizer_kernels QV_TIERED(qv_optimizer_kernels) = {measure_gradient, measure_trust,
                                                              update};
