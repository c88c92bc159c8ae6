/* Products by a stack of matrices, as the linear layer's own products, an expert at a time. */
#include <string.h>

#include "ops/epilogue.h"

enum { LONGEST_RUN = 512 };

/* Some rows of one expert. */
typedef struct run {
    int64_t expert, first, count;
} run;

typedef qv_status run_work(qv_call *call, const void *job, run rows);

/* Scratch is sized before the routing is known, and a product's doesn't grow steadily with its
 * rows. So a run's length is bounded, and the sizing pass tries each length. */
static qv_status each_run(qv_call *call, const qv_choices *choices, int64_t expert, run_work *work,
                          const void *job) {
    const int64_t longest = qv_min(choices->tokens, LONGEST_RUN);
    const size_t scratch_mark = call->scratch_used;
    if (call->sizing) {
        for (int64_t count = 1; expert == 0 && count <= longest; count++) {
            QV_TRY(work(call, job, (run){0, 0, count}));
            call->scratch_used = scratch_mark;
        }
        return QV_OK;
    }
    const int64_t end = choices->starts[expert + 1];
    for (int64_t first = choices->starts[expert]; first < end; first += longest) {
        QV_TRY(work(call, job, (run){expert, first, qv_min(end - first, longest)}));
        call->scratch_used = scratch_mark;
    }
    return QV_OK;
}

static int64_t z_width(const qv_grouped_product_args *args) {
    return args->backward ? args->stack.k : args->stack.n;
}

static int64_t y_width(const qv_grouped_product_args *args) {
    return z_width(args) / (args->options.activation == QV_ACTIVATION_SWIGLU ? 2 : 1);
}

static void multiply_floats(qv_call *call, const qv_grouped_product_args *args, int64_t m,
                            qv_term term, qv_layer_output output) {
    const int64_t n = z_width(args);
    float *scales = args->scale == 1.0f ? NULL : qv_scratch(call, n, sizeof *scales);
    for (int64_t i = 0; scales && !call->sizing && i < n; i++) scales[i] = 127.0f * args->scale;
    qv_multiply_into_layer(call, (qv_product){.m = m, .main = term},
                           (qv_layer_epilogue){.dtype = args->y_dtype,
                                               .n = n,
                                               .scales = scales,
                                               .output = output,
                                               .residual = args->adds_to_y ? output.y : NULL});
}

static const void *input_of(qv_call *call, const qv_grouped_product_args *args, run rows) {
    const int64_t depth = args->backward ? args->stack.n : args->stack.k;
    if (!args->x_by_token) return qv_element(args->x, args->x_dtype, rows.first * depth);
    const size_t row_bytes = (size_t)(depth * qv_element_bytes(args->x_dtype));
    void *gathered = qv_scratch(call, rows.count, row_bytes);
    for (int64_t i = 0; !call->sizing && i < rows.count; i++) {
        const int64_t token = args->choices.row_tokens[rows.first + i];
        memcpy(qv_element(gathered, args->x_dtype, i * depth),
               qv_element(args->x, args->x_dtype, token * depth), row_bytes);
    }
    return gathered;
}

static qv_status multiply_run(qv_call *call, const void *job, run rows) {
    const qv_grouped_product_args *args = job;
    const qv_stack *stack = &args->stack;
    const qv_int8_options *options = &args->options;
    const int64_t n = stack->n, k = stack->k, depth = args->backward ? n : k;
    const void *x = input_of(call, args, rows);
    const qv_layer_output output = {
        .activation = options->activation,
        .y = qv_element(args->y, args->y_dtype, rows.first * y_width(args)),
        .z = args->z ? qv_element(args->z, args->y_dtype, rows.first * n) : NULL};
    if (stack->kind == QV_STACK_FOURBIT) {
        qv_fourbit_weight weight = stack->fourbit;
        weight.n = n;
        weight.first += rows.expert * n * k;
        if (args->backward)
            return qv_cpu_fourbit_backward_input(
                call, &(qv_fourbit_backward_input_args){weight, args->x_dtype, rows.count,
                                                        options->backward, x, output.y});
        return qv_cpu_fourbit_linear(call,
                                     &(qv_fourbit_linear_args){weight, args->x_dtype, rows.count,
                                                               options->mode, x, .output = output});
    }
    const void *values = qv_element(stack->values, stack->dtype, rows.expert * n * k);
    if (stack->kind == QV_STACK_FLOAT) {
        const qv_term term = {
            qv_by_rows(x, args->x_dtype, depth),
            (args->backward ? qv_by_columns : qv_by_rows)(values, stack->dtype, k), depth};
        multiply_floats(call, args, rows.count, term, output);
        return QV_OK;
    }
    const qv_int8_layer layer = {args->x_dtype,
                                 rows.count,
                                 n,
                                 k,
                                 values,
                                 stack->scales + rows.expert * n,
                                 stack->kind == QV_STACK_INT8_ROTATED};
    if (args->backward)
        return qv_cpu_int8_backward_input(
            call, &(qv_int8_backward_input_args){layer, options->backward, x, output.y});
    return qv_cpu_int8_linear(call, &(qv_int8_linear_args){layer, options->mode, options->threshold,
                                                           x, .output = output});
}

static void zero_unrouted_rows(const qv_choices *choices, void *matrix, qv_dtype dtype,
                               int64_t width) {
    const int64_t first = choices->starts[choices->experts];
    const int64_t count = choices->tokens * choices->top_k - first;
    memset(qv_element(matrix, dtype, first * width), 0,
           (size_t)(count * width * qv_element_bytes(dtype)));
}

static qv_status multiply_row_by_row(qv_call *call, const qv_grouped_product_args *args) {
    const size_t scratch_mark = call->scratch_used;
    for (int64_t row = 0; row < args->choices.tokens; row++) {
        QV_TRY(multiply_run(call, args, (run){0, row, 1}));
        call->scratch_used = scratch_mark;
    }
    return QV_OK;
}

qv_status qv_cpu_grouped_product(qv_call *call, const qv_grouped_product_args *args) {
    if (!args->choices.starts) return multiply_row_by_row(call, args);
    for (int64_t expert = 0; expert < args->choices.experts; expert++)
        QV_TRY(each_run(call, &args->choices, expert, multiply_run, args));
    if (call->sizing || args->adds_to_y) return QV_OK;
    zero_unrouted_rows(&args->choices, args->y, args->y_dtype, y_width(args));
    if (args->z) zero_unrouted_rows(&args->choices, args->z, args->y_dtype, z_width(args));
    return QV_OK;
}

typedef struct gradient_job {
    const qv_grouped_gradient_args *args;
    float *sums;
} gradient_job;

static qv_status add_run_to_gradient(qv_call *call, const void *job, run rows) {
    const qv_grouped_gradient_args *args = ((const gradient_job *)job)->args;
    float *sums = ((const gradient_job *)job)->sums;
    const void *left = qv_element(args->left, args->left_dtype, rows.first * args->n);
    const void *right = qv_element(args->right, args->right_dtype, rows.first * args->k);
    const qv_product product = {.m = args->n,
                                .main = {qv_by_columns(left, args->left_dtype, args->n),
                                         qv_by_columns(right, args->right_dtype, args->k),
                                         rows.count}};
    qv_multiply_into_layer(
        call, product,
        (qv_layer_epilogue){.dtype = QV_F32, .n = args->k, .output.y = sums, .residual = sums});
    return QV_OK;
}

qv_status qv_cpu_grouped_gradient(qv_call *call, const qv_grouped_gradient_args *args) {
    const int64_t count = args->n * args->k;
    const gradient_job job = {args, qv_scratch(call, count, sizeof(float))};
    if (call->sizing) return each_run(call, &args->choices, 0, add_run_to_gradient, &job);
    for (int64_t expert = 0; expert < args->choices.experts; expert++) {
        memset(job.sums, 0, (size_t)count * sizeof(float));
        QV_TRY(each_run(call, &args->choices, expert, add_run_to_gradient, &job));
        qv_kernels(call)->rows->convert(QV_F32, job.sums, count, args->grad_dtype,
                                        qv_element(args->grad, args->grad_dtype, expert * count));
    }
    return QV_OK;
}
