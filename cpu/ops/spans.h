/* Element-wise work on a matrix, spread over threads in runs that lie within one row. */
#ifndef QV_CPU_OPS_SPANS_H
#define QV_CPU_OPS_SPANS_H

#include "ops/ops.h"

/* The longest run, and what every run's first column is a multiple of. */
#define QV_SPAN_COLUMNS 1024

typedef struct qv_span {
    const qv_cpu_kernels *kernels;
    int64_t row, column, count;
} qv_span;

/* `value_cost` is as for qv_parallel. Does nothing in the sizing pass. */
void qv_each_span(const qv_call *call, int64_t rows, int64_t columns, int64_t value_cost,
                  void (*work)(const void *job, qv_span span), const void *job);

#endif
