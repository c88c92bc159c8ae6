#include "ops/foreign_weight.h"

#include "gemm/gemm.h"
#include "ops/int8_product.h"
#include "ops/layer_output.h"
#include "ops/ops.h"

#define PIECE_BYTES (INT64_C(128) << 20)
#define PIECE_MULTIPLE 256 /* lines, so that a piece is whole tiles of the product */

/* How many of a weight's `lines`, which are its rows or its columns, to decode at a time. */
static int64_t piece_lines(qv_dtype dtype, int64_t lines, int64_t length) {
    const int64_t pieces = max64(ceil_div(lines * length * dtype_bytes(dtype), PIECE_BYTES), 1);
    return min64(round_up(ceil_div(lines, pieces), PIECE_MULTIPLE),
                 qv_float_weight_step(dtype, lines));
}

static bool takes_plain_kernel(const qv_foreign_weight *weight, int64_t m) {
    /* Those kernels read the weight once for every 8 rows, which only 4 bits make cheap. */
    return m <= (weight->floats ? 16 : QV_PLAIN_FOREIGN_ROWS);
}

static qv_status rows_in_place(qv_call *call, const void *job, int64_t first, int64_t rows,
                               const qv_layer_output *output) {
    qv_foreign_layer part = *(const qv_foreign_layer *)job;
    part.m = rows;
    part.x = qv_element_at(part.x, part.dtype, first * part.weight.k);
    part.output = *output;
    QV_LAUNCH(call, qv_launch_plain_foreign_layer, &part);
    return QV_OK;
}

static qv_status rows_by_decoding(qv_call *call, const void *job, int64_t first, int64_t rows,
                                  const qv_layer_output *output) {
    const qv_foreign_layer *layer = job;
    const qv_dtype dtype = layer->dtype;
    const int64_t n = layer->weight.n, k = layer->weight.k, step = piece_lines(dtype, n, k);
    void *piece = qv_scratch(call, step * k, (size_t)dtype_bytes(dtype));
    for (int64_t top = 0; top < n; top += step) {
        const qv_window window = {top, min64(step, n - top), 0, k};
        const qv_gemm gemm = {
            .dtype = dtype,
            .m = rows,
            .n = window.rows,
            .k = k,
            .a = qv_element_at(layer->x, dtype, first * k),
            .a_pitch = k,
            .b = piece,
            .b_pitch = k,
            .b_transposed = true,
            .c = qv_element_at(output->y, dtype, top),
            .c_pitch = n,
            .bias = qv_element_at(output->bias, dtype, top),
        };
        QV_LAUNCH(call, qv_launch_decode_window, &layer->weight, &window, NULL, dtype, piece);
        QV_TRY(qv_cuda_gemm(call, &gemm, -1, false));
    }
    return QV_OK;
}

qv_status qv_cuda_foreign_layer(qv_call *call, const qv_foreign_layer *layer) {
    const bool is_plain = takes_plain_kernel(&layer->weight, layer->m);
    const qv_layer_plan plan = {.dtype = layer->dtype,
                                .m = layer->m,
                                .n = layer->weight.n,
                                .product = is_plain ? rows_in_place : rows_by_decoding,
                                .job = layer,
                                .activates = is_plain};
    return qv_cuda_run_layer(call, &plan, &layer->output);
}

qv_status qv_cuda_foreign_gradient(qv_call *call, const qv_foreign_gradient *job) {
    if (takes_plain_kernel(&job->weight, job->m)) {
        QV_LAUNCH(call, qv_launch_plain_foreign_gradient, job);
        return QV_OK;
    }
    const qv_dtype dtype = job->dtype;
    const int64_t n = job->weight.n, k = job->weight.k, step = piece_lines(dtype, k, n);
    const size_t mark = call->scratch_used;
    void *piece = qv_scratch(call, n * step, (size_t)dtype_bytes(dtype));
    for (int64_t left = 0; left < k; left += step) {
        const qv_window window = {0, n, left, min64(step, k - left)};
        const qv_gemm gemm = {
            .dtype = dtype,
            .m = job->m,
            .n = window.columns,
            .k = n,
            .a = job->grad_z,
            .a_pitch = n,
            .b = piece,
            .b_pitch = window.columns,
            .c = qv_element_at(job->grad_x, dtype, left),
            .c_pitch = k,
        };
        QV_LAUNCH(call, qv_launch_decode_window, &job->weight, &window, NULL, dtype, piece);
        QV_TRY(qv_cuda_gemm(call, &gemm, -1, false));
    }
    call->scratch_used = mark;
    return QV_OK;
}

static qv_foreign_weight float_weight(const qv_dense_shape *shape, const void *floats,
                                      qv_dtype dtype) {
    return (qv_foreign_weight){.n = shape->n, .k = shape->k, .floats = floats, .dtype = dtype};
}

qv_status qv_cuda_mixed_dense(qv_call *call, const qv_mixed_dense_args *args) {
    const qv_dense_args *dense = &args->dense;
    const qv_foreign_layer layer = {
        .weight = float_weight(&dense->shape, dense->weight, args->weight_dtype),
        .dtype = dense->shape.dtype,
        .m = dense->shape.m,
        .x = dense->x,
        .output = dense->output};
    return qv_cuda_foreign_layer(call, &layer);
}

qv_status qv_cuda_mixed_dense_backward_input(qv_call *call,
                                             const qv_mixed_dense_backward_input_args *args) {
    const qv_dense_shape *shape = &args->dense.shape;
    const qv_activation_gradient *output = &args->dense.output;
    void *grad_y = output->activation == QV_ACTIVATION_SWIGLU
                       ? qv_scratch(call, shape->m * shape->k, (size_t)dtype_bytes(shape->dtype))
                       : output->grad_z;
    const qv_foreign_gradient job = {float_weight(shape, args->dense.weight, args->weight_dtype),
                                     shape->dtype, shape->m, args->dense.grad_z, grad_y};
    QV_TRY(qv_cuda_foreign_gradient(call, &job));
    qv_activate_backward_args rest = {shape->dtype, shape->m, shape->k, grad_y, *output};
    if (output->activation == QV_ACTIVATION_NONE) {
        if (!output->grad_bias) return QV_OK;
        rest.output.grad_z = NULL;
    }
    return qv_cuda_activate_backward(call, &rest);
}
