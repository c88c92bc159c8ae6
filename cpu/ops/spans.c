#include "ops/spans.h"

typedef struct span_job {
    const qv_cpu_kernels *kernels;
    int64_t columns;
    void (*work)(const void *job, qv_span span);
    const void *job;
} span_job;

static void run_spans(const void *job, int32_t worker, int64_t begin, int64_t end) {
    const span_job *spans = job;
    const int64_t per_row = qv_divide_up(spans->columns, QV_SPAN_COLUMNS);
    qv_span span = {spans->kernels, begin / per_row, begin % per_row * QV_SPAN_COLUMNS, 0};
    (void)worker;
    for (int64_t index = begin; index < end; index++) {
        span.count = qv_min(spans->columns - span.column, QV_SPAN_COLUMNS);
        spans->work(spans->job, span);
        span.column += span.count;
        if (span.column == spans->columns) {
            span.column = 0;
            span.row++;
        }
    }
}

void qv_each_span(const qv_call *call, int64_t rows, int64_t columns, int64_t value_cost,
                  void (*work)(const void *job, qv_span span), const void *job) {
    const span_job spans = {qv_kernels(call), columns, work, job};
    qv_parallel(call, rows * qv_divide_up(columns, QV_SPAN_COLUMNS),
                qv_min(columns, QV_SPAN_COLUMNS) * value_cost, run_spans, &spans);
}
