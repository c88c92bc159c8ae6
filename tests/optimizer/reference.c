#include "reference.h"

#include <float.h>

/* What one operation may lose, with its rounded coefficient or a GPU's approximate root. */
static const double rounding = 2 * FLT_EPSILON;

/* What a clipping factor or a trust ratio may lose in its f32 partial sums. */
static const double norm_rounding = 2e-6;

static bounded exactly(double value) {
    return (bounded){value, 0};
}

static bounded times(double factor, bounded x) {
    if (x.value == 0 && x.slack == 0) return x;
    return (bounded){factor * x.value,
                     fabs(factor) * (x.slack + rounding * fabs(x.value)) + 2 * FLT_TRUE_MIN};
}

static bounded mix(double a, bounded x, double b, bounded y) {
    const bounded ax = times(a, x), by = times(b, y);
    return (bounded){ax.value + by.value, ax.slack + by.slack};
}

static bounded by_norms(double factor, bounded x) {
    if (factor != 1) x.slack += norm_rounding * fabs(x.value);
    return times(factor, x);
}

static bounded squared(bounded x) {
    return times(1, (bounded){x.value * x.value, x.slack * (2 * fabs(x.value) + x.slack)});
}

/* x / (sqrt(v) / c2 + eps) */
static bounded over_root(bounded x, bounded v, double c2, double eps) {
    const double divisor = sqrt(v.value) / c2 + eps;
    const double least = (sqrt(fmax(0, v.value - v.slack)) / c2 + eps) * (1 - 2 * rounding);
    return (bounded){x.value / divisor,
                     (fabs(x.value) + x.slack) / least - fabs(x.value) / divisor};
}

/* All that is the same for a tensor's elements. */
typedef struct schedule {
    const qv_optimizer_options *options;
    double t, lr, loss_scale, clip, ratio;
    double rate, c1, c2, alpha, beta3;
} schedule;

static schedule schedule_of(const parameter *p, double loss_scale) {
    const qv_optimizer_options *o = p->options;
    const double t = get(p->step, 0) + 1;
    const double lr = o->lr_tensor ? read_element(o->lr_tensor, 0) : o->lr;
    schedule s = {o, t, lr, loss_scale, 1, 1, lr, 1, 1, o->alpha, o->beta3};
    const double c1 = 1 - pow(o->beta1, t), c2 = sqrt(1 - pow(o->beta2, t));
    if (o->bias_correction == QV_BIAS_CORRECTION_MOMENTS) {
        s.c1 = c1;
        s.c2 = c2;
    }
    if (o->bias_correction == QV_BIAS_CORRECTION_RATE) s.rate *= c2 / c1;
    if (o->method == QV_OPTIMIZER_ADAGRAD) s.rate /= 1 + (t - 1) * o->lr_decay;
    if (t < (double)o->alpha_warmup) s.alpha *= t / (double)o->alpha_warmup;
    if (t < (double)o->beta3_warmup) {
        const double share = t / (double)o->beta3_warmup, from = log(o->beta1), to = log(o->beta3);
        s.beta3 = exp(from * to / ((1 - share) * to + share * from));
    }
    return s;
}

/* Advances e's moments by its gradient, and gives the update at rate 1. */
static bounded apply_method(const schedule *s, wanted_element *e) {
    const qv_optimizer_options *o = s->options;
    const bounded g = e->gradient;
    bounded *m = &e->moments[FIRST], *v = &e->moments[SECOND], *slow = &e->moments[SLOW];
    switch (o->method) {
    case QV_OPTIMIZER_LARS:
        return *m = mix(o->beta1, *m, s->lr, by_norms(s->ratio, g));
    case QV_OPTIMIZER_LION: {
        const bounded blend = mix(o->beta1, *m, 1 - o->beta1, g);
        const bool unsure = fabs(blend.value) < blend.slack;
        *m = mix(o->beta2, *m, 1 - o->beta2, g);
        return (bounded){(blend.value > 0) - (blend.value < 0), unsure ? 2 : 0};
    }
    case QV_OPTIMIZER_SGD:
        if (o->beta1 == 0) return g;
        *m = s->t == 1 ? g : mix(o->beta1, *m, 1 - o->dampening, g);
        return o->nesterov ? mix(1, g, o->beta1, *m) : *m;
    case QV_OPTIMIZER_RMSPROP:
        *v = mix(o->beta2, *v, 1 - o->beta2, squared(g));
        return *m = mix(o->beta1, *m, 1, over_root(g, *v, 1, o->eps));
    case QV_OPTIMIZER_ADAGRAD:
        *v = mix(1, *v, 1, squared(g));
        return over_root(g, *v, 1, o->eps);
    default:
        *m = mix(o->beta1, *m, 1 - o->beta1, g);
        *v = mix(o->beta2, *v, 1 - o->beta2, squared(g));
        if (o->method != QV_OPTIMIZER_ADEMAMIX)
            return over_root(times(1 / s->c1, *m), *v, s->c2, o->eps);
        *slow = mix(s->beta3, *slow, 1 - s->beta3, g);
        return over_root(mix(1 / s->c1, *m, s->alpha, *slow), *v, s->c2, o->eps);
    }
}

static wanted_element step_element(const schedule *s, const parameter *p, int64_t i) {
    const qv_optimizer_options *o = s->options;
    wanted_element e = {.param = exactly(get(p->param, i))};
    for (int moment = 0; moment < MOMENT_COUNT; moment++) {
        const bounded stored = exactly(moment_at(p, moment, i));
        e.moments[moment] = p->scales[moment] ? times(1, stored) : stored;
    }
    if (o->initial_accumulator != 0 && s->t == 1)
        e.moments[SECOND] = times(1, exactly(o->initial_accumulator));

    const double raw = get(p->grad, i) / s->loss_scale;
    e.skipped = !(raw * raw <= FLT_MAX) || (o->skip_zeros && raw == 0);
    if (e.skipped) return e;
    e.gradient = mix(o->maximize ? -1 : 1, by_norms(s->clip, exactly(raw)),
                     o->decoupled_decay ? 0 : o->weight_decay, e.param);
    e.update = apply_method(s, &e);

    const double decay = o->decoupled_decay ? o->weight_decay : 0;
    if (o->method == QV_OPTIMIZER_LAMB) {
        e.update = mix(1, e.update, decay, e.param);
        e.param = mix(1, e.param, -s->rate, by_norms(s->ratio, e.update));
    } else if (o->method == QV_OPTIMIZER_LARS) {
        e.param = mix(1, e.param, -1, e.update);
    } else {
        e.param = mix(1 - s->lr * decay, e.param, -s->rate, e.update);
    }
    return e;
}

double gradient_squares(const parameter *p, double loss_scale) {
    double sum = 0;
    for (int64_t i = 0; p->grad && i < p->grad->count; i++) {
        const double g = get(p->grad, i) / loss_scale;
        if (g * g <= FLT_MAX) sum += g * g;
    }
    return sum;
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Records `squares` in the history, and gives the factor for the gradient. */
static double clip_by_percentile(const schedule *s, double squares, matrix history) {
    double sorted[QV_NORM_HISTORY_LENGTH];
    for (int slot = 0; slot < QV_NORM_HISTORY_LENGTH; slot++) {
        if (s->t == 1 || fmod(s->t, QV_NORM_HISTORY_LENGTH) == slot) history.at[slot] = squares;
        sorted[slot] = history.at[slot];
    }
    qsort(sorted, COUNT(sorted), sizeof *sorted, compare_doubles);
    const double limit = sorted[s->options->clip_percentile];
    return limit > 0 ? fmin(1, sqrt(limit / squares)) : 1;
}

static matrix trust_of(const schedule *s, const parameter *p) {
    const qv_optimizer_options *o = s->options;
    double weight_norm = 0, update_norm = 0;
    for (int64_t i = 0; i < p->param->count; i++) {
        const double value = get(p->param, i), update = step_element(s, p, i).update.value;
        weight_norm += value * value;
        update_norm += update * update;
    }
    weight_norm = sqrt(weight_norm);
    const double divisor =
        o->method == QV_OPTIMIZER_LAMB
            ? sqrt(update_norm)
            : s->clip * sqrt(gradient_squares(p, s->loss_scale)) + o->weight_decay * weight_norm;
    if (o->max_weight_norm > 0) weight_norm = fmin(weight_norm, o->max_weight_norm);
    const double ratio =
        weight_norm == 0 || divisor == 0 ? 1 : o->trust_coefficient * weight_norm / divisor;
    const matrix trust = new_matrix(1, 3);
    trust.at[0] = weight_norm;
    trust.at[1] = divisor;
    trust.at[2] = o->max_trust_ratio > 0 ? fmin(ratio, o->max_trust_ratio) : ratio;
    return trust;
}

wanted_step reference_step(const parameter *before, double loss_scale, double global_clip) {
    wanted_step wanted = {.elements =
                              allocate_zeroed(before->param->count, sizeof(wanted_element))};
    schedule s = schedule_of(before, loss_scale);
    s.clip = global_clip;
    if (before->norm_history) {
        const double squares = gradient_squares(before, loss_scale) * global_clip * global_clip;
        wanted.norm_history = to_matrix(before->norm_history);
        s.clip *= clip_by_percentile(&s, squares, wanted.norm_history);
    }
    if (s.options->method == QV_OPTIMIZER_LAMB || s.options->method == QV_OPTIMIZER_LARS) {
        wanted.trust = trust_of(&s, before);
        s.ratio = wanted.trust.at[2];
    }
    for (int64_t i = 0; i < before->param->count; i++)
        wanted.elements[i] = step_element(&s, before, i);
    return wanted;
}
