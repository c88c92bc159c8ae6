/* Copies between any strides, converting between float dtypes. */
#include <string.h>

#include "kernels/rows.h"
#include "ops/spans.h"

static inline void move_each(const char *source, int64_t source_stride, int64_t count,
                             int64_t bytes, char *destination, int64_t destination_stride) {
    for (int64_t i = 0; i < count; i++)
        memcpy(destination + i * destination_stride * bytes, source + i * source_stride * bytes,
               (size_t)bytes);
}

static void move(const void *source, int64_t source_stride, int64_t count, qv_dtype dtype,
                 void *destination, int64_t destination_stride) {
    const int64_t bytes = qv_element_bytes(dtype);
    if (source_stride == 1 && destination_stride == 1)
        memcpy(destination, source, (size_t)(count * bytes));
    else if (bytes == 4)
        move_each(source, source_stride, count, 4, destination, destination_stride);
    else if (bytes == 2)
        move_each(source, source_stride, count, 2, destination, destination_stride);
    else
        move_each(source, source_stride, count, 1, destination, destination_stride);
}

/* The last dimension is a span's columns, and all the others make up its row. */
static void copy_span(const void *job, qv_span span) {
    const qv_copy_args *args = job;
    const int32_t last = args->rank - 1;
    const int64_t source_stride = args->source_strides[last];
    const int64_t destination_stride = args->destination_strides[last];
    int64_t from = span.column * source_stride, to = span.column * destination_stride;
    for (int32_t axis = last - 1; axis >= 0; axis--) {
        from += span.row % args->shape[axis] * args->source_strides[axis];
        to += span.row % args->shape[axis] * args->destination_strides[axis];
        span.row /= args->shape[axis];
    }
    const void *source = qv_element(args->source, args->source_dtype, from);
    void *destination = qv_element(args->destination, args->destination_dtype, to);
    if (args->source_dtype == args->destination_dtype) {
        move(source, source_stride, span.count, args->source_dtype, destination,
             destination_stride);
        return;
    }
    float gathered[QV_SPAN_COLUMNS], converted[QV_SPAN_COLUMNS];
    if (source_stride != 1) {
        move(source, source_stride, span.count, args->source_dtype, gathered, 1);
        source = gathered;
    }
    span.kernels->rows->convert(args->source_dtype, source, span.count, args->destination_dtype,
                                destination_stride == 1 ? destination : converted);
    if (destination_stride != 1)
        move(converted, 1, span.count, args->destination_dtype, destination, destination_stride);
}

qv_status qv_cpu_copy(qv_call *call, const qv_copy_args *args) {
    int64_t rows = 1;
    for (int32_t axis = 0; axis < args->rank - 1; axis++) rows *= args->shape[axis];
    qv_each_span(call, rows, args->shape[args->rank - 1], 1, copy_span, args);
    return QV_OK;
}
