/* Checks a list of optimizer entries and lowers it to the back end's groups and tensors. */
#include <string.h>

#include "allocation.h"
#include "operation.h"
#include "ops/optimizer_options.h"
#include "options.h"

enum {
    OPERANDS_PER_ENTRY = 14, /* its thirteen tensors, and its group's learning rate */
    RECENT_GROUPS = 16 /* how many are searched for an entry's options, before a new one is added */
};

/* The arrays have room for a group and a tensor for every entry. */
typedef struct lowered_step {
    qv_optimizer_step_args args;
    qv_step_group *groups;
    qv_step_tensor *tensors;
    const qv_optimizer_options *recent_options[RECENT_GROUPS]; /* of group g at g % RECENT_GROUPS */
} lowered_step;

static qv_status reserve_lists(qv_operation *op, size_t count, lowered_step *step) {
    if (count == 0) return QV_OK;
    /* One entry more leaves room for the step's own operands. */
    const size_t room = count < SIZE_MAX ? count + 1 : count;
    qv_buffer *lists = &op->context->step_lists;
    QV_TRY(qv_reserve(lists, room,
                      sizeof(qv_step_group) + sizeof(qv_step_tensor) +
                          OPERANDS_PER_ENTRY * sizeof(qv_operand)));
    step->args.groups = step->groups = lists->data;
    step->args.tensors = step->tensors = (qv_step_tensor *)(step->groups + room);
    op->operands = (qv_operand *)(step->tensors + room);
    op->operand_room = room * OPERANDS_PER_ENTRY;
    return QV_OK;
}

static qv_status add_group(qv_operation *op, const qv_optimizer_options *given, lowered_step *step,
                           size_t *index) {
    const size_t count = step->args.group_count;
    for (size_t age = 1; age <= count && age <= RECENT_GROUPS; age++) {
        *index = count - age;
        if (step->recent_options[*index % RECENT_GROUPS] == given) return QV_OK;
    }
    qv_step_group *group = &step->groups[count];
    QV_TRY(qv_read_optimizer_options(given, &group->options));
    const qv_tensor *lr = group->options.lr_tensor;
    group->options.lr_tensor = NULL;
    group->lr = NULL;
    step->recent_options[count % RECENT_GROUPS] = given;
    *index = step->args.group_count++;
    return qv_input(op, "options.lr_tensor", lr, QV_ONLY_F32 | QV_OPTIONAL, qv_one_element(),
                    &group->lr);
}

/* Adds a moment or its scales, which alone may live apart from the parameter. */
static qv_status add_state(qv_operation *op, const char *name, const qv_tensor *state,
                           qv_accepted dtype, qv_pattern shape, bool offloaded, void *slot) {
    if (!offloaded) return qv_add_operand(op, QV_UPDATE, name, state, dtype, shape, slot);
    QV_TRY(qv_expect(name, state, dtype, shape));
    if (state->device.kind != QV_DEVICE_PINNED)
        return QV_FAIL(QV_ERROR_DEVICE,
                       "%s is on %s; expected pinned, like the entry's other moments", name,
                       qv_device_text(state->device).chars);
    if (!state->packed)
        return QV_FAIL(QV_ERROR_ARGUMENT,
                       "%s is strided or misaligned; offloaded state must be packed", name);
    return qv_bind(op, name, state, QV_UPDATE, slot);
}

static qv_status add_moments(qv_operation *op, const qv_optimizer_entry *entry,
                             const qv_optimizer_options *options, qv_step_tensor *tensor) {
    static const char *const names[] = {"first", "second", "slow"};
    static const char *const scale_names[] = {"first_scales", "second_scales", "slow_scales"};
    const qv_tensor *moments[] = {entry->first, entry->second, entry->slow};
    const qv_tensor *scales[] = {entry->first_scales, entry->second_scales, entry->slow_scales};
    const qv_tensor *leader =
        qv_keeps_moment(options, QV_MOMENT_FIRST) && entry->first ? entry->first : entry->second;
    tensor->quantized = leader && leader->dtype == QV_U8;
    tensor->offloaded = leader && leader->device.kind == QV_DEVICE_PINNED && qv_on_gpu(op->device);
    const int64_t blocks = qv_divide_up(tensor->count, options->block_size);

    qv_accepted dtype = QV_ONLY_F32 | QV_ONLY_U8;
    for (int i = 0; i < QV_MOMENT_COUNT; i++) {
        if (!qv_keeps_moment(options, i)) {
            if (qv_is_optional_moment(options, i)) continue;
            QV_TRY(qv_expect_absent(names[i], moments[i], "this method keeps no such moment"));
            QV_TRY(qv_expect_absent(scale_names[i], scales[i], "this method keeps no such moment"));
            continue;
        }
        QV_TRY(add_state(op, names[i], moments[i], dtype, qv_shape_of(entry->param),
                         tensor->offloaded, &tensor->moments[i]));
        dtype = tensor->quantized ? QV_ONLY_U8 : QV_ONLY_F32;
        QV_TRY(tensor->quantized
                   ? add_state(op, scale_names[i], scales[i], QV_ONLY_F32, qv_vector(blocks),
                               tensor->offloaded, &tensor->scales[i])
                   : qv_expect_absent(scale_names[i], scales[i], "the moment is f32"));
    }
    return QV_OK;
}

static qv_status add_sums(qv_operation *op, const qv_optimizer_entry *entry, qv_step_part part,
                          bool has_trust, qv_step_tensor *tensor) {
    const qv_accepted dtype = QV_ONLY_F32 | QV_OPTIONAL;
    QV_TRY(qv_add_operand(op, part == QV_STEP_MEASURE_GRADIENTS ? QV_UPDATE : QV_READ,
                          "gradient_sums", entry->gradient_sums, dtype,
                          qv_vector(QV_GRADIENT_SUMS_LENGTH), &tensor->gradient_sums));
    if (!has_trust)
        return qv_expect_absent("trust_sums", entry->trust_sums,
                                "only lamb and lars have a trust ratio");
    return qv_add_operand(op, part == QV_STEP_MEASURE_TRUST ? QV_UPDATE : QV_READ, "trust_sums",
                          entry->trust_sums, dtype, qv_vector(QV_TRUST_SUMS_LENGTH),
                          &tensor->trust_sums);
}

static qv_status add_entry(qv_operation *op, const qv_optimizer_entry *entry, lowered_step *step) {
    const qv_tensor *param = entry->param;
    qv_step_tensor *tensor = &step->tensors[step->args.tensor_count++];
    *tensor = (qv_step_tensor){
        .unsigned_second = entry->unsigned_second, .seed = entry->seed, .offset = entry->offset};
    QV_TRY(qv_add_operand(op, QV_UPDATE, "param", param, QV_ANY_FLOAT, qv_any_shape(),
                          &tensor->param));
    tensor->dtype = param->dtype;
    tensor->count = param->count;
    QV_TRY(qv_input(op, "grad", entry->grad, qv_like(param), qv_shape_of(param), &tensor->grad));
    QV_TRY(add_group(op, entry->options, step, &tensor->group));
    const qv_optimizer_options *options = &step->groups[tensor->group].options;
    QV_TRY(qv_add_operand(op, QV_UPDATE, "step", entry->step, QV_ONLY_I32, qv_one_element(),
                          &tensor->step));
    QV_TRY(add_moments(op, entry, options, tensor));
    if (entry->gradient_sums || entry->trust_sums)
        QV_TRY(add_sums(op, entry, step->args.part, qv_has_trust_ratio(options), tensor));
    QV_TRY(qv_has_trust_ratio(options)
               ? qv_add_operand(op, QV_UPDATE, "trust", entry->trust, QV_ONLY_F32 | QV_OPTIONAL,
                                qv_vector(QV_TRUST_LENGTH), &tensor->trust)
               : qv_expect_absent("trust", entry->trust, "only lamb and lars have a trust ratio"));
    if (!qv_clips_by_percentile(options)) return QV_OK;
    return qv_add_operand(op, QV_UPDATE, "norm_history", entry->norm_history, QV_ONLY_F32,
                          qv_vector(QV_NORM_HISTORY_LENGTH), &tensor->norm_history);
}

/* `stride` is the size of the caller's struct, which is smaller in a program for an older release.
 */
static qv_status read_entry(qv_operation *op, const void *given, size_t stride,
                            lowered_step *step) {
    const qv_optimizer_entry *entry = given;
    qv_optimizer_entry widened;
    const size_t size = *(const size_t *)given;
    if (size != stride)
        return QV_FAIL(QV_ERROR_ARGUMENT, "size is %zu; expected %zu, like the first entry's", size,
                       stride);
    if (size != sizeof *entry) {
        widened = (qv_optimizer_entry){0};
        memcpy(&widened, given, size);
        entry = &widened;
    }
    return entry->grad ? add_entry(op, entry, step) : QV_OK;
}

static qv_status add_entries(qv_operation *op, const qv_optimizer_entry *entries, size_t count,
                             lowered_step *step) {
    if (count == 0) return QV_OK;
    QV_TRY(qv_require("entries", entries));
    const size_t stride = entries->size;
    if (stride < offsetof(qv_optimizer_entry, first) || stride > sizeof *entries ||
        stride % sizeof stride != 0)
        return QV_FAIL(QV_ERROR_ARGUMENT, "entries[0].size is %zu; expected the struct's size, %zu",
                       stride, sizeof *entries);
    QV_TRY(reserve_lists(op, count, step));
    for (op->entry = 0; op->entry < count; op->entry++) {
        const qv_status status =
            read_entry(op, (const char *)entries + op->entry * stride, stride, step);
        if (status != QV_OK) qv_prefix_error("entries[%zu].", op->entry);
        QV_TRY(status);
    }
    op->entry = QV_NO_ENTRY;
    return QV_OK;
}

static qv_status add_step_options(qv_operation *op, const qv_step_options *given,
                                  qv_optimizer_step_args *args) {
    qv_step_options options;
    QV_TRY(qv_read_step_options(given, &options));
    args->max_grad_norm = options.max_grad_norm;
    /* No tensor is this long, and a back end can round it up without overflow. */
    args->chunk_size = options.chunk_size < INT64_MAX / 2 ? options.chunk_size : INT64_MAX / 2;

    const qv_accepted scalar = QV_ONLY_F32 | QV_OPTIONAL;
    QV_TRY(qv_input(op, "options.loss_scale", options.loss_scale, scalar, qv_one_element(),
                    &args->loss_scale));
    if (args->part != QV_STEP_APPLY) return QV_OK;
    args->detect_overflow = options.detect_overflow;
    QV_TRY(qv_add_operand(op, options.detect_overflow ? QV_UPDATE : QV_READ, "options.overflow",
                          options.overflow, scalar, qv_one_element(), &args->overflow));
    QV_TRY(qv_add_operand(op, QV_UPDATE, "options.non_finite", options.non_finite, scalar,
                          qv_one_element(), &args->non_finite));
    return qv_add_operand(op, QV_UPDATE, "options.grad_norm", options.grad_norm, scalar,
                          qv_one_element(), &args->grad_norm);
}

static qv_status run_step(qv_operation *op, const void *args) {
    return QV_DISPATCH(op, optimizer_step, args);
}

static qv_status run_part(qv_step_part part, qv_context *context, const qv_optimizer_entry *entries,
                          size_t count, const qv_step_options *options) {
    qv_operation op;
    lowered_step step = {.args.part = part};
    QV_TRY(qv_begin(&op, context));
    QV_TRY(add_entries(&op, entries, count, &step));
    QV_TRY(add_step_options(&op, options, &step.args));
    return qv_run(&op, run_step, &step.args);
}

qv_status qv_optimizer_step(qv_context *context, const qv_optimizer_entry *entries, size_t count,
                            const qv_step_options *options) {
    return run_part(QV_STEP_APPLY, context, entries, count, options);
}

qv_status qv_optimizer_measure_gradients(qv_context *context, const qv_optimizer_entry *entries,
                                         size_t count, const qv_step_options *options) {
    return run_part(QV_STEP_MEASURE_GRADIENTS, context, entries, count, options);
}

qv_status qv_optimizer_measure_trust(qv_context *context, const qv_optimizer_entry *entries,
                                     size_t count, const qv_step_options *options) {
    return run_part(QV_STEP_MEASURE_TRUST, context, entries, count, options);
}
