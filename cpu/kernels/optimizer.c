/* One loop steps every method, over floats: a tensor's own, or a run of it in the workspace where
 * it has 16-bit values or 8-bit state. */
#include "kernels/optimizer.h"

#include "kernels/kernels.h"
#include "kernels/step_lanes.h"
#include "kernels/step_state.h"

/* Values whose squares are summed in f32, before that sum goes on in double. */
enum { PARTIAL_SUM_LENGTH = 32 * QV_LANES };

/* Of 32-bit state: short, to keep the workspace in the first cache. */
enum { FLOAT_RUN_LENGTH = 512 };

/* Part of a tensor that fits the workspace. Indices count from its start. */
typedef struct run {
    int64_t count;
    float *param;
    const float *grad;
    const float *old_moments[QV_MOMENT_COUNT]; /* to be multiplied by old_scales */
    float old_scales[QV_MOMENT_COUNT];
    float *new_moments[QV_MOMENT_COUNT];
} run;

/* A vector of elements, before and after their moments have advanced. */
typedef struct lanes {
    qv_step_element element;
    vf stored_gradient, gradient, update;
    vi skipped, non_finite; /* the second: because of the stored gradient's square */
} lanes;

/* Decides by the method wherever it can, since that is a constant in the inner loops. */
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

QV_INLINE void widen(qv_dtype dtype, const void *values, int64_t count, float *floats) {
    int64_t i = 0;
    for (; i + QV_LANES <= count; i += QV_LANES)
        vf_store(floats + i, vf_load_as(dtype, values, i, QV_LANES));
    if (i < count) vf_store(floats + i, vf_load_as(dtype, values, i, count - i));
}

/* `count` values from `start` as floats, in place or in `room`. */
static float *as_floats(qv_dtype dtype, const void *values, int64_t start, int64_t count,
                        float *room) {
    void *first = qv_element(values, dtype, start);
    if (dtype == QV_F32) return first;
    if (dtype == QV_BF16)
        widen(QV_BF16, first, count, room);
    else
        widen(QV_F16, first, count, room);
    return room;
}

QV_INLINE void narrow_stochastically(qv_dtype dtype, const qv_tensor_step *step, int64_t start,
                                     run r, void *param) {
    const float unscale = step->coefficients.unscale;
    const uint32_t stride = step->draws.noise_stride;
    vu by_index = qv_noise_at(&step->draws, start) + (vu)vi_lane_numbers() * stride;
    for (int64_t i = 0; i < r.count; i += QV_LANES, by_index += QV_LANES * stride) {
        const vu noise = by_index + (vu)(vf_load(r.grad + i) * unscale) * QV_GRADIENT_MIX;
        const vf values = vf_load(r.param + i);
        if (dtype == QV_F16) {
            vf_store_as(QV_F16, param, i, r.count - i, vf_round_f16_stochastic(values, noise));
            continue;
        }
        const vi bits = vi_round_bf16_stochastic(values, noise);
        if (__builtin_expect(i + QV_LANES <= r.count, 1))
            vi_store_16((uint16_t *)param + i, bits);
        else
            vf_store_as(QV_BF16, param, i, r.count - i, (vf)((vu)bits << 16));
    }
}

/* Rounds a run's new values to a 16-bit parameter. */
QV_INLINE void narrow(qv_dtype dtype, const qv_tensor_step *step, int64_t start, run r) {
    void *param = qv_element(step->tensor->param, dtype, start);
    if (step->options->stochastic_rounding) {
        narrow_stochastically(dtype, step, start, r, param);
        return;
    }
    for (int64_t i = 0; i < r.count; i += QV_LANES)
        vf_store_as(dtype, param, i, r.count - i, vf_load(r.param + i));
}

/* 8-bit state must be in the workspace already. */
QV_INLINE run load_run(const qv_tensor_step *step, int64_t start, int64_t count,
                       qv_step_workspace *workspace) {
    const qv_step_tensor *t = step->tensor;
    run r;
    r.count = count;
    r.param = as_floats(t->dtype, t->param, start, count, workspace->param);
    r.grad = as_floats(t->dtype, t->grad, start, count, workspace->grad);
    QV_EACH_MOMENT(moment) {
        r.old_scales[moment] = 1.0f;
        if (!t->moments[moment]) {
            r.old_moments[moment] = r.new_moments[moment] = NULL;
        } else if (t->quantized) {
            if (moment != QV_MOMENT_SECOND &&
                memchr((const uint8_t *)t->moments[moment] + start, 0, (size_t)count))
                qv_settle_code_0(step, moment, start, count, workspace->decoded[moment]);
            r.old_moments[moment] = workspace->decoded[moment];
            r.old_scales[moment] = qv_old_scale(step, moment, start);
            r.new_moments[moment] = workspace->advanced[moment];
        } else {
            r.old_moments[moment] = r.new_moments[moment] = (float *)t->moments[moment] + start;
        }
    }
    return r;
}

QV_INLINE lanes load_lanes(qv_optimizer_method method, qv_step_coefficients c, const run *r,
                           int64_t i, int64_t left) {
    lanes l = {.element.param = vf_load_as(QV_F32, r->param, i, left),
               .stored_gradient = vf_load_as(QV_F32, r->grad, i, left)};
    QV_EACH_MOMENT(moment) {
        if (has_moment(method, r, moment))
            *moment_of(&l.element, moment) = vf_load_as(QV_F32, r->old_moments[moment], i, left);
    }
    c.clip *= c.unscale;
    l.gradient = qv_step_gradient(&c, l.stored_gradient, l.element.param);
    return l;
}

/* A quick test, which fails for every vector with an element to skip and for hardly any other. */
QV_INLINE bool is_ordinary(const qv_step_coefficients *c, const lanes *l) {
    const float growth = c->unscale * c->unscale;
    const float limit = FLT_MAX / 2 / (growth < 1.0f ? 1.0f : growth);
    const vf size = vf_fma(l->stored_gradient, l->stored_gradient, l->gradient * l->gradient);
    return vi_mask_bits(size < limit) == (1u << QV_LANES) - 1;
}

/* The old moments still lack their scales. */
QV_INLINE void advance(qv_optimizer_method method, qv_step_coefficients c, const run *r, lanes *l) {
    qv_step_fold_scales(method, &c, r->old_scales[QV_MOMENT_FIRST], r->old_scales[QV_MOMENT_SECOND],
                        r->old_scales[QV_MOMENT_SLOW]);
    if (method == QV_OPTIMIZER_ADAGRAD)
        l->element.second = l->element.second * r->old_scales[QV_MOMENT_SECOND] + c.initial_second;
    l->update = qv_step_advance(method, &c, l->gradient, &l->element);
}

/* The same for any vector; lanes past `left` are skipped zeros. Testing g too keeps a non-finite
 * parameter out of its block's scales. */
QV_INLINE void advance_or_skip(qv_optimizer_method method, const qv_step_coefficients *c,
                               const run *r, int64_t left, lanes *l) {
    qv_step_element old = l->element;
    advance(method, *c, r, l);
    const vi present = vi_first_lanes(left);
    const vf unscaled = c->unscale * l->stored_gradient, g = l->gradient;
    l->non_finite = present & ~(unscaled * unscaled <= FLT_MAX);
    l->skipped = l->non_finite | ~(present & (g * g <= FLT_MAX));
    if (c->skip_zeros) l->skipped |= l->stored_gradient == 0.0f;
    QV_EACH_MOMENT(moment) {
        vf kept = *moment_of(&old, moment) * r->old_scales[moment];
        if (moment == QV_MOMENT_SECOND) kept += vf_keep(present, vf_splat(c->initial_second));
        vf *value = moment_of(&l->element, moment);
        *value = vf_select(l->skipped, kept, *value);
    }
    l->update = vf_keep(~l->skipped, l->update);
}

QV_INLINE void store_lanes(qv_optimizer_method method, const qv_step_coefficients *c, const run *r,
                           int64_t i, int64_t left, lanes *l, qv_block_summary *summary) {
    QV_EACH_MOMENT(moment) {
        if (!has_moment(method, r, moment)) continue;
        const vf value = *moment_of(&l->element, moment);
        vf_store_as(QV_F32, r->new_moments[moment], i, left, value);
        summary->largest[moment] =
            vf_max(summary->largest[moment], moment == QV_MOMENT_SECOND ? value : vf_abs(value));
    }
    const vf param = qv_step_descend(c, l->element.param, l->update);
    vf_store_as(QV_F32, r->param, i, left, vf_select(l->skipped, l->element.param, param));
}

/* Steps whole vectors for as long as they are ordinary, and gives where it stopped. */
QV_INLINE int64_t update_ordinary(qv_optimizer_method method, qv_step_coefficients c, run r,
                                  qv_block_summary *summary) {
    qv_block_summary in_registers;
    QV_EACH_MOMENT(moment) in_registers.largest[moment] = vf_splat(0);
    int64_t i = 0;
    for (; !c.skip_zeros && i + QV_LANES <= r.count; i += QV_LANES) {
        lanes l = load_lanes(method, c, &r, i, QV_LANES);
        if (__builtin_expect(!is_ordinary(&c, &l), 0)) break;
        advance(method, c, &r, &l);
        store_lanes(method, &c, &r, i, QV_LANES, &l, &in_registers);
    }
    *summary = in_registers;
    return i;
}

/* Returns whether a gradient's square wasn't finite. */
static __attribute__((noinline)) bool update_run(const qv_tensor_step *step, int64_t start,
                                                 int64_t count, qv_step_workspace *workspace,
                                                 qv_block_summary *summary) {
    const run r = load_run(step, start, count, workspace);
    const qv_optimizer_method method = step->options->method;
    int64_t done = 0;
    switch (method) { /* each gets a loop of its own */
#define UPDATE_BY(constant)                                                                        \
    case constant:                                                                                 \
        done = update_ordinary(constant, step->coefficients, r, summary);                          \
        break
        UPDATE_BY(QV_OPTIMIZER_ADAM);
        UPDATE_BY(QV_OPTIMIZER_LAMB);
        UPDATE_BY(QV_OPTIMIZER_LARS);
        UPDATE_BY(QV_OPTIMIZER_LION);
        UPDATE_BY(QV_OPTIMIZER_SGD);
        UPDATE_BY(QV_OPTIMIZER_RMSPROP);
        UPDATE_BY(QV_OPTIMIZER_ADAGRAD);
        UPDATE_BY(QV_OPTIMIZER_ADEMAMIX);
#undef UPDATE_BY
    }
    bool non_finite = false;
    for (int64_t i = done; i < count; i += QV_LANES) {
        lanes l = load_lanes(method, step->coefficients, &r, i, count - i);
        advance_or_skip(method, &step->coefficients, &r, count - i, &l);
        store_lanes(method, &step->coefficients, &r, i, count - i, &l, summary);
        non_finite |= vi_any(l.non_finite);
    }
    if (step->tensor->dtype == QV_BF16) narrow(QV_BF16, step, start, r);
    if (step->tensor->dtype == QV_F16) narrow(QV_F16, step, start, r);
    return non_finite;
}

static bool update(const qv_tensor_step *step, int64_t begin, int64_t end,
                   qv_step_workspace *workspace) {
    const bool quantized = step->tensor->quantized;
    const int64_t length = quantized ? step->options->block_size : FLOAT_RUN_LENGTH;
    bool non_finite = false;
    for (int64_t start = begin; start < end; start += length) {
        const int64_t count = qv_min(length, end - start);
        /* Storing a block loads the next, if that is a whole one. */
        const int64_t next = start + 2 * length <= end ? start + length : start;
        if (quantized && (start == begin || count < length))
            qv_load_block(step, start, count, workspace);
        qv_block_summary summary;
        non_finite |= update_run(step, start, count, workspace, &summary);
        if (quantized) qv_store_block(step, start, count, next, &summary, workspace);
    }
    return non_finite;
}

/* What a gradient's sum of squares passes over, lane by lane. */
typedef struct omissions {
    vf squares;
    vi stored_is_finite;
} omissions;

/* Sums the squares of `factor` times elements [begin, end); with `omitted`, the finite ones. */
QV_INLINE double sum_squares(qv_dtype dtype, const void *values, int64_t begin, int64_t end,
                             float factor, omissions *omitted) {
    double sum = 0;
    for (int64_t start = begin; start < end; start += PARTIAL_SUM_LENGTH) {
        const int64_t stop = qv_min(end, start + PARTIAL_SUM_LENGTH);
        vf squares = {0};
        for (int64_t i = start; i < stop; i += QV_LANES) {
            const vf stored = vf_load_as(dtype, values, i, stop - i), x = factor * stored;
            if (omitted) {
                omitted->stored_is_finite &= vf_is_finite(stored);
                omitted->squares += vf_keep(~(x * x <= FLT_MAX), x * x);
            }
            squares += omitted ? vf_keep(x * x <= FLT_MAX, x * x) : x * x;
        }
        sum += vf_sum_lanes(squares);
    }
    return sum;
}

static void measure_gradient(const qv_tensor_step *step, int64_t begin, int64_t end,
                             qv_step_sums *sums) {
    omissions omitted = {vf_splat(0), vi_splat(-1)};
    sums->gradient = sum_squares(step->tensor->dtype, step->tensor->grad, begin, end,
                                 step->coefficients.unscale, &omitted);
    sums->left_out = vf_sum_lanes(omitted.squares);
    sums->overflow = vi_any(~omitted.stored_is_finite);
}

/* Sums the squares of LAMB's update over a run. */
static float measure_run(qv_step_coefficients c, run r) {
    vf squares = {0};
    int64_t i = 0;
    for (; !c.skip_zeros && i + QV_LANES <= r.count; i += QV_LANES) {
        lanes l = load_lanes(QV_OPTIMIZER_LAMB, c, &r, i, QV_LANES);
        if (__builtin_expect(!is_ordinary(&c, &l), 0)) break;
        advance(QV_OPTIMIZER_LAMB, c, &r, &l);
        squares = vf_fma(l.update, l.update, squares);
    }
    for (; i < r.count; i += QV_LANES) {
        lanes l = load_lanes(QV_OPTIMIZER_LAMB, c, &r, i, r.count - i);
        advance_or_skip(QV_OPTIMIZER_LAMB, &c, &r, r.count - i, &l);
        squares = vf_fma(l.update, l.update, squares);
    }
    return vf_sum_lanes(squares);
}

static void measure_trust(const qv_tensor_step *step, int64_t begin, int64_t end,
                          qv_step_workspace *workspace, qv_step_sums *sums) {
    const qv_step_tensor *t = step->tensor;
    const int64_t length = qv_min(step->options->block_size, PARTIAL_SUM_LENGTH);
    double update_squares = 0;
    for (int64_t start = begin; step->options->method == QV_OPTIMIZER_LAMB && start < end;
         start += length) {
        const int64_t count = qv_min(length, end - start);
        if (t->quantized) qv_load_block(step, start, count, workspace);
        update_squares += measure_run(step->coefficients, load_run(step, start, count, workspace));
    }
    sums->update = update_squares;
    sums->param = sum_squares(t->dtype, t->param, begin, end, 1.0f, NULL);
}

const qv_optimizer_kernels QV_TIERED(qv_optimizer_kernels) = {measure_gradient, measure_trust,
                                                              update};
