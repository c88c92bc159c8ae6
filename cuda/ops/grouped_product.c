/* Products by a stack of matrices: what becomes of x in each format, and which kernel then runs. */
#include "kernels/experts.h"
#include "kernels/rotated.h"
#include "ops/fourbit.h"
#include "ops/layer_output.h"
#include "ops/ops.h"

/* Up to this many rows an expert on average, streaming its weights for every 8 rows beats tiles. */
#define FEW_ROWS_AN_EXPERT 12

static int64_t rows_of(const qv_choices *choices) {
    return choices->tokens * choices->top_k;
}

static int64_t rows_of_x(const qv_grouped_product_args *args) {
    return args->x_by_token ? args->choices.tokens : rows_of(&args->choices);
}

static bool has_few_rows(const qv_choices *choices) {
    return !choices->starts || rows_of(choices) <= FEW_ROWS_AN_EXPERT * choices->experts;
}

static bool fits_tensor_cores(const qv_grouped_product_args *args) {
    const qv_stack *stack = &args->stack;
    const int64_t depth = args->backward ? stack->n : stack->k;
    const bool types_fit = args->x_dtype == QV_I8
                               ? depth <= QV_INT8_MAX_DEPTH
                               : args->x_dtype != QV_F32 && args->y_dtype == args->x_dtype;
    const bool stack_fits =
        stack->kind != QV_STACK_FLOAT || (stack->dtype == args->x_dtype && !args->backward);
    return types_fit && stack_fits && args->scale == 1.0f && !args->adds_to_y &&
           (depth | stack->k) % QV_GROUPED_PIECE == 0 && max64(stack->n, stack->k) <= 1 << 23 &&
           is_aligned(args->x, 16) && is_aligned(stack->values, 16);
}

/* For a kernel that applies no activation. */
static qv_status multiply_and_activate(qv_call *call, qv_grouped_job job,
                                       qv_grouped_kernel kernel) {
    qv_grouped_product_args *args = &job.args;
    qv_activate_args activation = {.dtype = args->y_dtype,
                                   .m = rows_of(&args->choices),
                                   .n = args->stack.n,
                                   .activation = args->options.activation,
                                   .y = args->y};
    const bool gated = qv_is_gated(args);
    if (gated && !args->z)
        args->z = qv_scratch(call, activation.m * activation.n, (size_t)dtype_bytes(args->y_dtype));
    if (gated) activation.z = args->y = args->z;
    args->z = NULL;
    args->options.activation = QV_ACTIVATION_NONE;
    QV_LAUNCH(call, kernel, &job);
    if (gated) QV_LAUNCH(call, qv_launch_activate, &activation, NULL);
    return QV_OK;
}

static qv_status multiply_floats(qv_call *call, const qv_grouped_product_args *args) {
    qv_grouped_job job = {.args = *args};
    if (args->stack.kind == QV_STACK_FOURBIT)
        QV_TRY(qv_cuda_bind_fourbit(call, &args->stack.fourbit, &job.fourbit));
    const bool fits_tiles = qv_grouped_width(args) % (QV_GROUPED_PIECE << qv_is_gated(args)) == 0 &&
                            is_aligned(args->y, 16);
    const bool can_stream = !args->backward && (args->stack.kind != QV_STACK_FOURBIT ||
                                                args->stack.k % QV_STREAMED_FOURBIT_RUN == 0);
    if (!fits_tensor_cores(args) || !(fits_tiles || can_stream))
        return multiply_and_activate(call, job, qv_launch_grouped_plain);
    const bool streams = can_stream && (has_few_rows(&args->choices) || !fits_tiles);
    const qv_grouped_kernel kernel =
        streams ? qv_launch_grouped_few_rows : qv_cuda_kernels(call)->grouped.floats;
    QV_LAUNCH(call, kernel, &job);
    return QV_OK;
}

/* Gives each choice its token's row of `width` words. */
static qv_status gather_words(qv_call *call, const qv_choices *choices, int64_t width,
                              const void *by_token, void **by_choice) {
    *by_choice = qv_scratch(call, rows_of(choices) * width, sizeof(float));
    const qv_embedding_args args = {QV_F32,    rows_of(choices),    choices->tokens,
                                    width,     choices->row_tokens, by_token,
                                    *by_choice};
    return qv_cuda_embedding(call, &args);
}

/* Every way gives the same bits. */
static qv_status multiply_codes(qv_call *call, const qv_grouped_product_args *given,
                                const int8_t *codes, const float *scales) {
    qv_grouped_job job = {.args = *given, .x_scales = scales};
    qv_grouped_product_args *args = &job.args;
    args->x = codes;
    args->x_dtype = QV_I8;
    if (!fits_tensor_cores(args)) return multiply_and_activate(call, job, qv_launch_grouped_plain);
    if (has_few_rows(&args->choices) || args->y_dtype == QV_F32) {
        QV_LAUNCH(call, qv_launch_grouped_few_rows, &job);
        return QV_OK;
    }
    if (args->x_by_token) {
        void *row_codes, *row_scales;
        QV_TRY(gather_words(call, &args->choices, 1, scales, &row_scales));
        QV_TRY(gather_words(call, &args->choices, args->stack.k / 4, codes, &row_codes));
        args->x = row_codes;
        job.x_scales = row_scales;
        args->x_by_token = false;
    }
    return multiply_and_activate(call, job, qv_cuda_kernels(call)->grouped.codes);
}

static qv_status multiply_rotated(qv_call *call, const qv_grouped_product_args *args) {
    qv_rotated_quantization rows = {.dtype = args->x_dtype,
                                    .rows = rows_of_x(args),
                                    .columns = args->stack.k,
                                    .x = args->x,
                                    .pitch = args->stack.k};
    rows.codes = qv_scratch(call, rows.rows, (size_t)rows.pitch);
    rows.scales = qv_scratch(call, rows.rows, sizeof(float));
    QV_LAUNCH(call, qv_launch_quantize_rotated, &rows);
    return multiply_codes(call, args, rows.codes, rows.scales);
}

static qv_status multiply_by_llm_int8(qv_call *call, qv_grouped_product_args args) {
    const int64_t k = args.stack.k;
    qv_row_quantization rows = {.dtype = args.x_dtype,
                                .rows = rows_of_x(&args),
                                .columns = k,
                                .x = args.x,
                                .threshold = args.options.threshold,
                                .pitch = k};
    const bool has_outliers = rows.threshold > 0.0f;
    rows.codes = qv_scratch(call, rows.rows, (size_t)k);
    rows.scales = qv_scratch(call, rows.rows, sizeof(float));
    if (has_outliers) rows.outlier_bits = qv_scratch(call, ceil_div(k, 32), sizeof(uint32_t));
    QV_LAUNCH(call, qv_launch_quantize_rows, &rows);
    if (!has_outliers) return multiply_codes(call, &args, rows.codes, rows.scales);
    void *rounded = qv_scratch(call, rows_of(&args.choices) * k, (size_t)dtype_bytes(args.x_dtype));
    QV_LAUNCH(call, qv_launch_round_inliers, &args, rows.scales, rounded);
    args.x = rounded;
    args.x_by_token = false;
    return multiply_floats(call, &args);
}

/* The input gradient as a rotated layer over each expert's transpose. */
static qv_status multiply_by_transposes(qv_call *call, qv_grouped_product_args args) {
    const qv_stack stack = args.stack;
    const int64_t experts = args.choices.experts, lines = experts * stack.k;
    qv_rotated_transpose transpose = {.layer = {.codes = stack.values,
                                                .scales = stack.scales,
                                                .rotated = stack.kind == QV_STACK_INT8_ROTATED},
                                      .pitch = stack.n,
                                      .further = experts - 1};
    transpose.codes = qv_scratch(call, lines, (size_t)stack.n);
    transpose.scales = qv_scratch(call, lines, sizeof(float));
    const size_t mark = call->scratch_used;
    transpose.largest = qv_scratch(call, lines, sizeof(uint32_t));
    if (stack.kind == QV_STACK_FOURBIT)
        QV_TRY(qv_cuda_widen_fourbit(call, &stack.fourbit, &transpose.layer));
    transpose.layer.n = stack.n;
    transpose.layer.k = stack.k;
    if (!call->sizing)
        QV_TRY(qv_cuda_runtime.zero(call, transpose.largest, (size_t)lines * sizeof(uint32_t)));
    QV_LAUNCH(call, qv_launch_transpose_rotated, &transpose);
    call->scratch_used = mark;
    args.backward = false;
    args.stack = (qv_stack){.kind = QV_STACK_INT8_ROTATED,
                            .n = stack.k,
                            .k = stack.n,
                            .dtype = QV_I8,
                            .values = transpose.codes,
                            .scales = transpose.scales};
    return multiply_rotated(call, &args);
}

qv_status qv_cuda_grouped_product(qv_call *call, const qv_grouped_product_args *args) {
    const qv_int8_options *options = &args->options;
    const qv_stack_kind kind = args->stack.kind;
    if (rows_of(&args->choices) == 0) return QV_OK;
    if (kind == QV_STACK_FLOAT) return multiply_floats(call, args);
    if (args->backward) {
        return options->backward == QV_INT8_BACKWARD_INT8 ? multiply_by_transposes(call, *args)
                                                          : multiply_floats(call, args);
    }
    if (kind == QV_STACK_INT8_ROTATED) return multiply_rotated(call, args);
    /* Each expert would have outlier columns of its own, so `auto` leaves x float unless there are
     * none to look for. */
    const bool integers_are_faster = options->threshold == 0.0f && !has_few_rows(&args->choices);
    const bool quantizes =
        options->mode == QV_INT8_AUTO ? integers_are_faster : options->mode == QV_INT8_LLM_INT8;
    return kind == QV_STACK_INT8 && quantizes ? multiply_by_llm_int8(call, *args)
                                              : multiply_floats(call, args);
}

qv_status qv_cuda_grouped_gradient(qv_call *call, const qv_grouped_gradient_args *args) {
    QV_LAUNCH(call, qv_launch_grouped_gradient, args);
    return QV_OK;
}
