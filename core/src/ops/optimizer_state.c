/* Making and destroying the state tensors of an optimizer entry. */
#include <inttypes.h>

#include "expect.h"
#include "ops/optimizer_options.h"

enum { STATE_FIELDS = 9 };

typedef struct state_fields {
    struct {
        const char *name;
        qv_tensor **tensor;
    } at[STATE_FIELDS];
} state_fields;

static state_fields state_of(qv_optimizer_entry *entry) {
    return (state_fields){{
        {"entry.step", &entry->step},
        {"entry.first", &entry->first},
        {"entry.first_scales", &entry->first_scales},
        {"entry.second", &entry->second},
        {"entry.second_scales", &entry->second_scales},
        {"entry.slow", &entry->slow},
        {"entry.slow_scales", &entry->slow_scales},
        {"entry.trust", &entry->trust},
        {"entry.norm_history", &entry->norm_history},
    }};
}

void qv_optimizer_state_destroy(qv_optimizer_entry *entry) {
    if (!entry) return;
    const state_fields state = state_of(entry);
    for (int i = 0; i < STATE_FIELDS; i++) {
        qv_tensor **tensor = state.at[i].tensor;
        if ((size_t)((char *)(tensor + 1) - (char *)entry) > entry->size) return;
        qv_tensor_destroy(*tensor);
        *tensor = NULL;
    }
}

static qv_status read_state_options(const qv_optimizer_state_options *given,
                                    qv_optimizer_state_options *options) {
    *options = qv_optimizer_state_defaults();
    QV_TRY(qv_read_struct("options", given, options, sizeof *options));
    if (options->bits != 8 && options->bits != 32)
        return QV_FAIL(QV_ERROR_ARGUMENT, "options.bits is %d; expected 8 or 32", options->bits);
    if (options->min_8bit_size < 0)
        return QV_FAIL(QV_ERROR_ARGUMENT,
                       "options.min_8bit_size is %" PRId64 "; expected 0 or more",
                       options->min_8bit_size);
    return QV_OK;
}

static qv_status create_vector(qv_context *context, qv_device device, int64_t length,
                               qv_tensor **tensor) {
    return qv_tensor_create_on(context, device, QV_F32, 1, &length, tensor);
}

static qv_status create_state(qv_context *context, const qv_optimizer_state_options *storage,
                              const qv_optimizer_options *options, qv_optimizer_entry *entry) {
    const qv_tensor *param = entry->param;
    const qv_device device = qv_compute_device(param->device);
    const qv_device home =
        storage->offload && qv_on_gpu(device) ? (qv_device){QV_DEVICE_PINNED, 0} : device;
    const bool quantized = storage->bits == 8 && param->count >= storage->min_8bit_size;
    qv_tensor **moments[] = {&entry->first, &entry->second, &entry->slow};
    qv_tensor **scales[] = {&entry->first_scales, &entry->second_scales, &entry->slow_scales};

    QV_TRY(qv_tensor_create_on(context, device, QV_I32, 0, NULL, &entry->step));
    for (int i = 0; i < QV_MOMENT_COUNT; i++) {
        if (!qv_keeps_moment(options, i)) continue;
        QV_TRY(qv_tensor_create_on(context, home, quantized ? QV_U8 : QV_F32, param->rank,
                                   param->shape, moments[i]));
        if (quantized)
            QV_TRY(create_vector(context, home, qv_divide_up(param->count, options->block_size),
                                 scales[i]));
    }
    if (qv_has_trust_ratio(options))
        QV_TRY(create_vector(context, device, QV_TRUST_LENGTH, &entry->trust));
    if (qv_clips_by_percentile(options))
        QV_TRY(create_vector(context, device, QV_NORM_HISTORY_LENGTH, &entry->norm_history));
    return QV_OK;
}

qv_status qv_optimizer_state_create(qv_context *context, const qv_optimizer_state_options *options,
                                    qv_optimizer_entry *entry) {
    qv_optimizer_state_options storage;
    qv_optimizer_options hyperparameters;
    QV_TRY(qv_require("context", context));
    QV_TRY(qv_require("entry", entry));
    if (entry->size < offsetof(qv_optimizer_entry, seed) || entry->size > sizeof *entry)
        return QV_FAIL(QV_ERROR_ARGUMENT, "entry.size is %zu; expected the struct's size, %zu",
                       entry->size, sizeof *entry);
    QV_TRY(read_state_options(options, &storage));
    const qv_status options_status = qv_read_optimizer_options(entry->options, &hyperparameters);
    if (options_status != QV_OK) qv_prefix_error("entry.");
    QV_TRY(options_status);
    QV_TRY(qv_expect("entry.param", entry->param, QV_ANY_FLOAT, qv_any_shape()));
    QV_TRY(qv_check_reach(context, "entry.param", entry->param->device));
    const state_fields state = state_of(entry);
    for (int i = 0; i < STATE_FIELDS; i++)
        QV_TRY(
            qv_expect_absent(state.at[i].name, *state.at[i].tensor, "this call makes the state"));

    const qv_status status = create_state(context, &storage, &hyperparameters, entry);
    if (status != QV_OK) qv_optimizer_state_destroy(entry);
    return status;
}
