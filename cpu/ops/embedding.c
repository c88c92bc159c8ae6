/* Looking up rows of a float table, and its gradient. */
#include "kernels/rows.h"
#include "ops/fill.h"
#include "ops/spans.h"

static bool in_table(const qv_embedding_args *args, int64_t position) {
    return args->indices[position] >= 0 && args->indices[position] < args->vocabulary;
}

static void look_up_span(const void *job, qv_span span) {
    const qv_embedding_args *args = job;
    void *y = qv_element(args->destination, args->dtype, span.row * args->width + span.column);
    if (!in_table(args, span.row)) {
        qv_fill_zero_or_nan(y, args->dtype, span.count, true);
        return;
    }
    const int64_t first = args->indices[span.row] * args->width + span.column;
    memcpy(y, qv_element(args->source, args->dtype, first),
           (size_t)(span.count * qv_element_bytes(args->dtype)));
}

qv_status qv_cpu_embedding(qv_call *call, const qv_embedding_args *args) {
    qv_each_span(call, args->count, args->width, 1, look_up_span, args);
    return QV_OK;
}

/* The positions that use each table row, as linked lists in ascending order; -1 ends one. */
typedef struct table_uses {
    const qv_embedding_args *args;
    int64_t *first, *next;
} table_uses;

static void sum_uses_span(const void *job, qv_span span) {
    const table_uses *uses = job;
    const qv_embedding_args *args = uses->args;
    float sums[QV_SPAN_COLUMNS];
    qv_fill_zero_or_nan(sums, QV_F32, span.count, false);
    for (int64_t use = uses->first[span.row]; use >= 0; use = uses->next[use])
        span.kernels->rows->accumulate(
            args->dtype, qv_element(args->source, args->dtype, use * args->width + span.column),
            span.count, sums);
    span.kernels->rows->convert(
        QV_F32, sums, span.count, args->dtype,
        qv_element(args->destination, args->dtype, span.row * args->width + span.column));
}

qv_status qv_cpu_embedding_backward(qv_call *call, const qv_embedding_args *args) {
    table_uses uses = {.args = args};
    uses.first = qv_scratch(call, args->vocabulary, sizeof *uses.first);
    uses.next = qv_scratch(call, args->count, sizeof *uses.next);
    if (call->sizing) return QV_OK;
    for (int64_t row = 0; row < args->vocabulary; row++) uses.first[row] = -1;
    for (int64_t position = args->count - 1; position >= 0; position--) {
        if (!in_table(args, position)) continue;
        uses.next[position] = uses.first[args->indices[position]];
        uses.first[args->indices[position]] = position;
    }
    const int64_t uses_per_row = args->count / qv_max(args->vocabulary, 1);
    qv_each_span(call, args->vocabulary, args->width, 1 + uses_per_row, sum_uses_span, &uses);
    return QV_OK;
}
