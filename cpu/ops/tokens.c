/* The ops that take tokens' rows one by one: addition, norms, RoPE, their gradients, and pooling.
 */
#include "kernels/tokens.h"

#include <math.h>

#include "backend/attention_rule.h"
#include "kernels/rows.h"
#include "ops/spans.h"

enum { NORM_COST = 3, ROPE_COST = 3 };

static void add_span(const void *job, qv_span span) {
    const qv_add_args *args = job;
    const int64_t first = span.row * args->period + span.column;
    span.kernels->tokens->add(args->dtype, qv_element(args->a, args->dtype, first),
                              qv_element(args->b, args->dtype, span.column), span.count,
                              qv_element(args->y, args->dtype, first));
}

qv_status qv_cpu_add(qv_call *call, const qv_add_args *args) {
    qv_each_span(call, args->count / args->period, args->period, 1, add_span, args);
    return QV_OK;
}

typedef struct row_job {
    const qv_cpu_kernels *kernels;
    const void *args;
    char *rooms;
    size_t room_bytes; /* of each worker */
} row_job;

static void each_row(qv_call *call, const void *args, int64_t rows, int64_t cost,
                     int64_t room_floats, qv_range_work *work) {
    row_job job = {qv_kernels(call), args, NULL, 0};
    job.room_bytes = (size_t)qv_round_up(room_floats, QV_ROW_SLACK) * sizeof(float);
    job.rooms = qv_scratch(call, qv_parallel_workers(call, rows, cost), job.room_bytes);
    qv_parallel(call, rows, cost, work, &job);
}

static void *room_of(const row_job *job, int32_t worker) {
    return job->rooms + worker * job->room_bytes;
}

static void norm_rows(const void *shared, int32_t worker, int64_t begin, int64_t end) {
    const row_job *job = shared;
    for (int64_t row = begin; row < end; row++)
        job->kernels->tokens->norm(job->args, row, room_of(job, worker));
}

qv_status qv_cpu_norm(qv_call *call, const qv_norm_args *args) {
    each_row(call, args, args->rows, NORM_COST * args->columns, args->columns, norm_rows);
    return QV_OK;
}

typedef struct weight_gradient {
    const qv_norm_backward_args *args;
    float *factors; /* of each row */
} weight_gradient;

static void measure_rows(const void *shared, int32_t worker, int64_t begin, int64_t end) {
    const row_job *job = shared;
    const weight_gradient *gradient = job->args;
    const qv_norm_backward_args *args = gradient->args;
    for (int64_t row = begin; row < end; row++)
        gradient->factors[row] = job->kernels->tokens->inverse_rms(
            args->dtype, qv_element(args->s, args->dtype, row * args->columns), args->columns,
            args->epsilon, room_of(job, worker));
}

static void sum_weight_gradient(const void *job, qv_span span) {
    const weight_gradient *gradient = job;
    const qv_norm_backward_args *args = gradient->args;
    const qv_row_kernels *kernels = span.kernels->rows;
    float s[QV_SPAN_COLUMNS], grad[QV_SPAN_COLUMNS];
    double sums[QV_SPAN_COLUMNS] = {0};
    for (int64_t row = 0; row < args->rows; row++) {
        const int64_t first = row * args->columns + span.column;
        kernels->convert(args->dtype, qv_element(args->s, args->dtype, first), span.count, QV_F32,
                         s);
        kernels->convert(args->dtype, qv_element(args->grad_y, args->dtype, first), span.count,
                         QV_F32, grad);
        for (int64_t i = 0; i < span.count; i++) sums[i] += s[i] * gradient->factors[row] * grad[i];
    }
    for (int64_t i = 0; i < span.count; i++) grad[i] = (float)sums[i];
    kernels->convert(QV_F32, grad, span.count, args->weight_dtype,
                     qv_element(args->grad_weight, args->weight_dtype, span.column));
}

static void norm_backward_rows(const void *shared, int32_t worker, int64_t begin, int64_t end) {
    const row_job *job = shared;
    for (int64_t row = begin; row < end; row++)
        job->kernels->tokens->norm_backward(job->args, row, room_of(job, worker));
}

qv_status qv_cpu_norm_backward(qv_call *call, const qv_norm_backward_args *args) {
    const int64_t cost = NORM_COST * args->columns;
    if (args->grad_weight) { /* first, as grad_s may replace grad_y */
        const weight_gradient job = {args, qv_scratch(call, args->rows, sizeof(float))};
        each_row(call, &job, args->rows, cost, args->columns, measure_rows);
        qv_each_span(call, 1, args->columns, NORM_COST * args->rows, sum_weight_gradient, &job);
    }
    each_row(call, args, args->rows, 2 * cost, 2 * qv_round_up(args->columns, QV_ROW_SLACK),
             norm_backward_rows);
    return QV_OK;
}

static void rope_rows(const void *shared, int32_t worker, int64_t begin, int64_t end) {
    const row_job *job = shared;
    (void)worker;
    for (int64_t row = begin; row < end; row++) job->kernels->tokens->rope(job->args, row);
}

qv_status qv_cpu_rope(qv_call *call, const qv_rope_args *args) {
    const int64_t values = (args->heads + 2 * args->kv_heads) * args->head_size;
    each_row(call, args, args->rows, ROPE_COST * values, 0, rope_rows);
    return QV_OK;
}

static void rope_backward_rows(const void *shared, int32_t worker, int64_t begin, int64_t end) {
    const row_job *job = shared;
    (void)worker;
    for (int64_t row = begin; row < end; row++) job->kernels->tokens->rope_backward(job->args, row);
}

qv_status qv_cpu_rope_backward(qv_call *call, const qv_rope_backward_args *args) {
    const int64_t values = args->turn.heads * args->turn.head_size;
    each_row(call, args, args->turn.rows, ROPE_COST * values, 0, rope_backward_rows);
    return QV_OK;
}

/* `pooled` and `values` are room for a row each. */
static void pool_sequence(const qv_row_kernels *kernels, const qv_pool_args *args, int64_t index,
                          double *pooled, float *values) {
    const qv_row_range rows = qv_pooled_rows(args, index);
    const int64_t width = args->columns, count = rows.end - rows.begin;
    const bool maximum = args->pooling == QV_POOLING_MAX && count > 0;
    for (int64_t i = 0; i < width; i++)
        pooled[i] = rows.begin < 0 ? NAN : maximum ? -INFINITY : 0.0f;
    for (int64_t row = rows.begin; row < rows.end; row++) {
        kernels->convert(args->dtype, qv_element(args->x, args->dtype, row * width), width, QV_F32,
                         values);
        for (int64_t i = 0; !maximum && i < width; i++) pooled[i] += values[i];
        for (int64_t i = 0; maximum && i < width; i++)
            if (values[i] > pooled[i] || isnan(values[i])) pooled[i] = values[i];
    }
    double divisor = maximum ? 1.0 : (double)qv_max(count, 1);
    if (args->normalize) {
        double squares = 0.0;
        for (int64_t i = 0; i < width; i++) squares += pooled[i] * pooled[i];
        const double least = divisor * QV_LEAST_POOLED_LENGTH;
        divisor = sqrt(squares) < least ? least : sqrt(squares);
    }
    for (int64_t i = 0; i < width; i++) values[i] = (float)(pooled[i] / divisor);
    kernels->convert(QV_F32, values, width, args->y_dtype,
                     qv_element(args->y, args->y_dtype, index * width));
}

static void pool_sequences(const void *shared, int32_t worker, int64_t begin, int64_t end) {
    const row_job *job = shared;
    const qv_pool_args *args = job->args;
    double *pooled = room_of(job, worker);
    for (int64_t index = begin; index < end; index++)
        pool_sequence(job->kernels->rows, args, index, pooled, (void *)(pooled + args->columns));
}

qv_status qv_cpu_pool(qv_call *call, const qv_pool_args *args) {
    const int64_t cost = 4 * args->columns * (1 + args->rows / args->sequence_count);
    each_row(call, args, args->sequence_count, cost, 3 * args->columns, pool_sequences);
    return QV_OK;
}

qv_status qv_cpu_advance(qv_call *call, const qv_advance_args *args) {
    for (int64_t i = 0; !call->sizing && i < args->count; i++)
        args->values[i] = (int32_t)((uint32_t)args->values[i] + (uint32_t)args->increments[i]);
    return QV_OK;
}
