#include "parameter.h"

const char *method_name(qv_optimizer_method method) {
    static const char *const names[] = {"adam", "lamb",    "lars",    "lion",
                                        "sgd",  "rmsprop", "adagrad", "ademamix"};
    return names[method];
}

qv_optimizer_options *lively_options(qv_optimizer_method method) {
    qv_optimizer_options *options = allocate_zeroed(1, sizeof *options);
    *options = qv_optimizer_defaults(method);
    options->lr = 0.02;
    options->weight_decay = 0.1;
    if (method != QV_OPTIMIZER_ADAGRAD) options->beta1 = 0.8;
    if (method == QV_OPTIMIZER_LARS) options->trust_coefficient = 0.7;
    return options;
}

static bool has_moment(const qv_optimizer_options *options, int moment) {
    switch (options->method) {
    case QV_OPTIMIZER_ADEMAMIX:
        return true;
    case QV_OPTIMIZER_ADAM:
    case QV_OPTIMIZER_LAMB:
        return moment != SLOW;
    case QV_OPTIMIZER_SGD:
        return moment == FIRST && options->beta1 != 0;
    case QV_OPTIMIZER_RMSPROP:
        return moment == SECOND || (moment == FIRST && options->beta1 != 0);
    case QV_OPTIMIZER_ADAGRAD:
        return moment == SECOND;
    default:
        return moment == FIRST;
    }
}

parameter new_parameter(const qv_optimizer_options *options, qv_dtype dtype, shape sizes,
                        int bits) {
    parameter p = {.options = options, .seed = random_bits()};
    p.param = gaussian(dtype, sizes, 0.2);
    p.grad = gaussian(dtype, sizes, 0.5);
    p.step = zeros(QV_I32, SHAPE(1));
    const int64_t blocks = block_count(p.param->count, options->block_size);
    for (int moment = 0; moment < MOMENT_COUNT; moment++) {
        if (!has_moment(options, moment)) continue;
        p.moments[moment] = zeros(bits == 8 ? QV_U8 : QV_F32, sizes);
        if (bits == 8) p.scales[moment] = zeros(QV_F32, SHAPE(blocks));
    }
    if (options->method == QV_OPTIMIZER_LAMB || options->method == QV_OPTIMIZER_LARS)
        p.trust = zeros(QV_F32, SHAPE(3));
    if (options->clip_percentile < 100)
        p.norm_history = zeros(QV_F32, SHAPE(QV_NORM_HISTORY_LENGTH));
    return p;
}

parameter copy_parameter(const parameter *p) {
    parameter copy = *p;
    copy.param = copy_of(p->param);
    copy.grad = copy_of(p->grad);
    copy.step = copy_of(p->step);
    copy.trust = copy_of(p->trust);
    copy.norm_history = copy_of(p->norm_history);
    for (int moment = 0; moment < MOMENT_COUNT; moment++) {
        copy.moments[moment] = copy_of(p->moments[moment]);
        copy.scales[moment] = copy_of(p->scales[moment]);
    }
    return copy;
}

void offload(parameter *p) {
    for (int moment = 0; moment < MOMENT_COUNT; moment++) {
        on_device(p->moments[moment], QV_DEVICE_PINNED);
        on_device(p->scales[moment], QV_DEVICE_PINNED);
    }
}

void draw_gradient(parameter *p, double deviation) {
    for (int64_t i = 0; p->grad && i < p->grad->count; i++)
        set(p->grad, i, deviation * random_gaussian());
}

void fill(array *a, double value) {
    for (int64_t row = 0; row < a->rows; row++) fill_row(a, row, value);
}

/* Whether a signed moment's code 0 at `index` is the book's lowest entry, and no reset. */
static bool is_lowest_entry(const parameter *p, int moment, int64_t index, double scale) {
    if (p->moments[SECOND] && get(p->moments[SECOND], index) == 0) return false;
    const int64_t size = p->options->block_size, start = index - index % size;
    for (int64_t i = start; i < start + size && i < p->param->count; i++)
        if (get(p->moments[moment], i) >= (scale > 0 ? 1 : 255)) return true;
    return false;
}

double moment_at(const parameter *p, int moment, int64_t index) {
    if (!p->moments[moment]) return 0;
    const double stored = get(p->moments[moment], index);
    if (!p->scales[moment]) return stored;
    const double scale = get(p->scales[moment], index / p->options->block_size);
    if (scale == 0 || (stored == 0 && !is_lowest_entry(p, moment, index, scale))) return 0;
    return book_of(moment, scale)[(int)stored] * factor_of(moment, scale);
}

qv_optimizer_entry entry_of(const parameter *p, qv_tensor *(*output)(array *)) {
    return (qv_optimizer_entry){.size = sizeof(qv_optimizer_entry),
                                .options = p->options,
                                .param = output(p->param),
                                .grad = in(p->grad),
                                .step = output(p->step),
                                .first = output(p->moments[FIRST]),
                                .first_scales = output(p->scales[FIRST]),
                                .second = output(p->moments[SECOND]),
                                .second_scales = output(p->scales[SECOND]),
                                .slow = output(p->moments[SLOW]),
                                .slow_scales = output(p->scales[SLOW]),
                                .trust = output(p->trust),
                                .norm_history = output(p->norm_history),
                                .seed = p->seed,
                                .offset = p->offset,
                                .gradient_sums = output(p->gradient_sums),
                                .trust_sums = output(p->trust_sums),
                                .unsigned_second = p->unsigned_second};
}

qv_step_options step_options_of(const step_controls *controls) {
    qv_step_options options = qv_step_defaults();
    if (!controls) return options;
    options.max_grad_norm = controls->max_grad_norm;
    options.loss_scale = in(controls->loss_scale);
    options.overflow = in_out(controls->overflow);
    options.detect_overflow = controls->detect_overflow;
    options.grad_norm = out(controls->grad_norm);
    options.non_finite = in_out(controls->non_finite);
    if (controls->chunk_size) options.chunk_size = controls->chunk_size;
    return options;
}

static qv_tensor *read_back(array *a) {
    return a ? in(fetch(a)) : NULL;
}

static bool call_part(step_part part, const qv_optimizer_entry *entries, size_t count,
                      const qv_step_options *options) {
    if (part == MEASURE_GRADIENTS)
        return RUN(qv_optimizer_measure_gradients(context, entries, count, options));
    if (part == MEASURE_TRUST)
        return RUN(qv_optimizer_measure_trust(context, entries, count, options));
    return RUN(qv_optimizer_step(context, entries, count, options));
}

/* A long list has more outputs than RUN keeps track of, so they are read back here. */
bool run_part(step_part part, const parameter *list, size_t count, const step_controls *controls) {
    qv_optimizer_entry *entries = allocate_zeroed((int64_t)count, sizeof *entries);
    for (size_t i = 0; i < count; i++) entries[i] = entry_of(&list[i], in);
    const qv_step_options options = step_options_of(controls);
    const bool ok = call_part(part, entries, count, &options);
    for (size_t i = 0; i < count; i++) {
        entry_of(&list[i], read_back);
        read_back(list[i].grad);
    }
    return ok;
}

bool run_step(const parameter *list, size_t count, const step_controls *controls) {
    return run_part(APPLY, list, count, controls);
}

bool expect_same_parameter(const parameter *p, const parameter *wanted) {
    bool same = expect_same("param", p->param, wanted->param) &&
                expect_same("step", p->step, wanted->step) &&
                expect_same("trust", p->trust, wanted->trust) &&
                expect_same("norm_history", p->norm_history, wanted->norm_history);
    for (int moment = 0; moment < MOMENT_COUNT; moment++)
        same = same && expect_same("a moment", p->moments[moment], wanted->moments[moment]) &&
               expect_same("a moment's scales", p->scales[moment], wanted->scales[moment]);
    return same;
}
