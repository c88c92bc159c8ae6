#include "operation.h"

#include <stdlib.h>
#include <string.h>

#include "allocation.h"
#include "graph.h"
#include "overlap.h"

/* A context keeps CPU scratch up to this size: fresh pages cost more than a small op does. */
#define KEPT_SCRATCH_BYTES ((size_t)64 << 20)

/* Stands in for the data of an empty tensor, so that NULL only ever means "absent". */
static _Alignas(QV_SCRATCH_ALIGNMENT) char no_elements[1];

static void set_slot(void *slot, const void *data) {
    memcpy(slot, (const void *)&data, sizeof data);
}

qv_status qv_bind(qv_operation *op, const char *name, const qv_tensor *tensor, qv_access access,
                  void *slot) {
    if (op->operand_count == op->operand_room)
        return QV_FAIL(QV_ERROR_OVERFLOW, "a fault in Quaver: the op has no room for %s", name);
    if (access & QV_WRITE) {
        QV_TRY(qv_expect_writable(name, tensor));
        if (!tensor->packed) QV_TRY(qv_expect_distinct_elements(name, tensor));
        op->has_output |= tensor->count > 0;
    }
    if (slot) set_slot(slot, tensor->count > 0 ? tensor->data : no_elements);
    const bool staged = slot && !tensor->packed;
    op->staged_count += staged;
    op->operands[op->operand_count++] =
        (qv_operand){tensor, name, slot, op->entry, access, staged, false};
    return QV_OK;
}

qv_status qv_bind_local(qv_operation *op, const char *name, const qv_tensor *tensor,
                        qv_access access, void *slot) {
    const qv_device device = qv_compute_device(tensor->device);
    if (op->context->describes) {
        const bool is_first_input = access & QV_READ && op->context->device.kind == QV_DEVICE_AUTO;
        if (is_first_input) op->context->device = device;
    } else if (op->operand_count == 0) {
        QV_TRY(qv_check_reach(op->context, name, device));
        op->device = device;
    } else if (!qv_computed_together(device, op->device)) {
        return QV_FAIL(QV_ERROR_DEVICE, "%s is on %s; expected %s, where %s is", name,
                       qv_device_text(tensor->device).chars, qv_device_text(op->device).chars,
                       qv_operand_text(&op->operands[0]).chars);
    }
    return qv_bind(op, name, tensor, access, slot);
}

static bool continues(int64_t outer_stride, int64_t inner_stride, int64_t inner_size) {
    int64_t span;
    return !__builtin_mul_overflow(inner_stride, inner_size, &span) && span == outer_stride;
}

/* Fills `slots` for `tensor`'s shape laid out by `strides`; false if they can't express that. */
static bool fill_strides(const qv_tensor *tensor, const int64_t *strides, qv_stride_slots slots) {
    const int32_t last = tensor->rank - 1;
    memset(slots.values, 0, (size_t)slots.count * sizeof *slots.values);
    if (last < 0 || tensor->count == 0) return true;
    if (tensor->shape[last] > 1 && strides[last] != 1) return false;
    int64_t merged_size = 1;
    for (int32_t i = last - 1; i >= 0; i--) {
        if (tensor->shape[i] == 1) continue;
        if (strides[i] < 0) return false;
        const int32_t at = slots.count - (last - i);
        if (at > 0) {
            slots.values[at] = strides[i];
            continue;
        }
        if (merged_size == 1) slots.values[0] = strides[i];
        if (!continues(strides[i], slots.values[0], merged_size)) return false;
        merged_size *= tensor->shape[i];
    }
    return true;
}

qv_status qv_add_strided(qv_operation *op, qv_access access, const char *name,
                         const qv_tensor *tensor, qv_accepted accepted, qv_pattern pattern,
                         void *slot, qv_stride_slots strides) {
    QV_TRY(qv_add_operand(op, access, name, tensor, accepted, pattern, slot));
    if (!tensor) return QV_OK;
    qv_operand *operand = &op->operands[op->operand_count - 1];
    const bool aligned = (uintptr_t)tensor->data % qv_dtype_size(tensor->dtype) == 0;
    if (aligned && fill_strides(tensor, qv_strides(tensor), strides)) {
        op->staged_count -= operand->staged;
        operand->staged = false;
    } else {
        int64_t packed[QV_MAX_RANK];
        qv_packed_strides(tensor->rank, tensor->shape, packed);
        fill_strides(tensor, packed, strides);
    }
    return QV_OK;
}

qv_dtype qv_usual_dtype(const qv_operation *op) {
    for (size_t i = 0; i < op->operand_count; i++)
        if (qv_like(op->operands[i].tensor) & QV_ANY_FLOAT) return op->operands[i].tensor->dtype;
    return QV_F32;
}

void qv_explain_operands(const qv_operation *op) {
    qv_text text = {""};
    const char *previous = "";
    for (size_t i = 0; i < op->operand_count; i++) {
        const qv_operand *operand = &op->operands[i];
        /* An int8 weight is two operands of one name. */
        if (operand->entry != op->entry || strcmp(operand->name, previous) == 0) continue;
        qv_append(&text, "%s%s %s [%s]", *previous ? ", " : "", operand->name,
                  qv_dtype_name(operand->tensor->dtype), qv_shape_text(operand->tensor).chars);
        previous = operand->name;
    }
    if (*previous) qv_suffix_error(" (given %s)", text.chars);
}

qv_status qv_missing_op(const qv_operation *op, const char *name) {
    return QV_FAIL(QV_ERROR_UNAVAILABLE, "the back end of %s doesn't have the op %s",
                   qv_device_text(op->device).chars, name);
}

void *qv_temporary(qv_operation *op, qv_dtype dtype, int64_t rows, int64_t columns) {
    int64_t count;
    if (__builtin_mul_overflow(rows, columns, &count)) {
        op->call.scratch_peak = SIZE_MAX;
        count = 0;
    }
    op->call.scratch_used = op->scratch_held;
    void *memory = qv_scratch(&op->call, count, qv_dtype_size(dtype));
    op->scratch_held = op->call.scratch_used;
    return memory;
}

qv_status qv_run_zero(qv_operation *op, void *data, qv_dtype dtype, int64_t count) {
    const qv_device_runtime *runtime = op->backend->runtime;
    const size_t bytes = (size_t)count * qv_dtype_size(dtype);
    if (op->call.sizing || bytes == 0) return QV_OK;
    if (runtime) return qv_report(&op->call, runtime->zero(&op->call, data, bytes));
    memset(data, 0, bytes);
    return QV_OK;
}

/* Lists the dimensions longer than 1, the destination's widest stride first. */
static void order_dimensions(const qv_tensor *shaped, const int64_t *source_strides,
                             const int64_t *destination_strides, qv_copy_args *args) {
    args->rank = 0;
    for (int32_t i = 0; i < shaped->rank; i++) {
        if (shaped->shape[i] == 1) continue;
        int32_t at = args->rank++;
        for (; at > 0 && llabs(args->destination_strides[at - 1]) < llabs(destination_strides[i]);
             at--) {
            args->shape[at] = args->shape[at - 1];
            args->source_strides[at] = args->source_strides[at - 1];
            args->destination_strides[at] = args->destination_strides[at - 1];
        }
        args->shape[at] = shaped->shape[i];
        args->source_strides[at] = source_strides[i];
        args->destination_strides[at] = destination_strides[i];
    }
}

static void merge_dimensions(qv_copy_args *args) {
    if (args->rank == 0) {
        args->rank = 1;
        args->shape[0] = args->source_strides[0] = args->destination_strides[0] = 1;
    }
    int32_t last = 0;
    for (int32_t i = 1; i < args->rank; i++) {
        const int64_t size = args->shape[i];
        if (continues(args->source_strides[last], args->source_strides[i], size) &&
            continues(args->destination_strides[last], args->destination_strides[i], size))
            args->shape[last] *= size;
        else
            args->shape[++last] = size;
        args->source_strides[last] = args->source_strides[i];
        args->destination_strides[last] = args->destination_strides[i];
    }
    args->rank = last + 1;
}

qv_status qv_copy_elements(qv_operation *op, const qv_tensor *shaped, qv_elements source,
                           qv_elements destination) {
    if (shaped->count == 0) return QV_OK;
    int64_t packed[QV_MAX_RANK];
    qv_packed_strides(shaped->rank, shaped->shape, packed);
    qv_copy_args args = {.source = source.data,
                         .destination = destination.data,
                         .source_dtype = source.dtype,
                         .destination_dtype = destination.dtype};
    order_dimensions(shaped, source.strides ? source.strides : packed,
                     destination.strides ? destination.strides : packed, &args);
    merge_dimensions(&args);
    return QV_DISPATCH(op, copy, &args);
}

/* Gives each tensor that a kernel can't take a packed stand-in, filled if the op reads it. */
static qv_status stage(qv_operation *op) {
    for (size_t i = 0; i < op->operand_count; i++) {
        const qv_operand *operand = &op->operands[i];
        if (!operand->staged) continue;
        const qv_tensor *tensor = operand->tensor;
        const qv_elements packed = {qv_temporary(op, tensor->dtype, 1, tensor->count),
                                    tensor->dtype, NULL};
        set_slot(operand->slot, packed.data);
        if (operand->access & QV_READ)
            QV_TRY(qv_copy_elements(op, tensor, qv_elements_of(tensor), packed));
    }
    return QV_OK;
}

static qv_status write_through(qv_operation *op) {
    for (size_t i = 0; i < op->operand_count; i++) {
        const qv_operand *operand = &op->operands[i];
        if (!operand->staged || !(operand->access & QV_WRITE)) continue;
        qv_elements packed = {NULL, operand->tensor->dtype, NULL};
        memcpy((void *)&packed.data, operand->slot, sizeof packed.data);
        QV_TRY(qv_copy_elements(op, operand->tensor, packed, qv_elements_of(operand->tensor)));
    }
    return QV_OK;
}

static qv_status run_pass(qv_operation *op, const void *scratch) {
    op->call.scratch = (uintptr_t)scratch;
    op->call.scratch_used = op->scratch_held = 0;
    if (op->staged_count > 0) QV_TRY(stage(op));
    QV_TRY(op->body(op, op->args));
    return op->staged_count > 0 ? write_through(op) : QV_OK;
}

static qv_status run_for_real(qv_operation *op, const void *scratch) {
    op->call.sizing = false;
    QV_TRY(run_pass(op, scratch));
    if (!op->call.sizing) return QV_OK;
    return QV_FAIL(QV_ERROR_OVERFLOW, "a fault in Quaver: the op took more scratch than it sized");
}

static qv_status run_both_passes(void *job) {
    qv_operation *op = job;
    qv_context *context = op->context;
    op->call.sizing = true;
    QV_TRY(run_pass(op, no_elements));
    const size_t bytes = op->call.scratch_peak;
    if (bytes == 0) return run_for_real(op, no_elements);
    if (bytes > PTRDIFF_MAX)
        return QV_FAIL(QV_ERROR_OVERFLOW,
                       "the op's scratch size overflows: its shapes are too large");
    if (!qv_on_gpu(op->device) && !context->allocator.allocate && bytes <= KEPT_SCRATCH_BYTES) {
        QV_TRY(qv_reserve(&context->scratch, bytes, 1));
        return run_for_real(op, context->scratch.data);
    }
    if (context->graph) {
        void *kept;
        QV_TRY(qv_graph_scratch(op, bytes, &kept));
        return run_for_real(op, kept);
    }
    qv_memory scratch;
    QV_TRY(qv_allocate(context, &op->call, op->device, bytes, false, &scratch));
    const qv_status status = run_for_real(op, scratch.data);
    qv_release(&scratch);
    return status;
}

qv_status qv_run(qv_operation *op, qv_body body, const void *args) {
    if (!op->has_output || op->context->describes) return QV_OK;
    QV_TRY(qv_expect_no_overlap(op));
    op->body = body;
    op->args = args;
    op->backend = qv_prepare_call(op->context, op->device, &op->call);
    if (op->context->graph) QV_TRY(qv_join_graph(op));
    return qv_with_device(op->backend, &op->call, run_both_passes, op);
}
