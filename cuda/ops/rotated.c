#include "ops/rotated.h"

#include "kernels/rotated.h"
#include "ops/int8_product.h"
#include "ops/layer_output.h"
#include "ops/ops.h"

qv_status qv_cuda_rotate(qv_call *call, const qv_rotate_args *args) {
    QV_LAUNCH(call, qv_launch_rotate, args);
    return QV_OK;
}

static qv_status quantize_input(qv_call *call, const qv_int8_linear_args *args,
                                qv_scaled_product *product, bool looks_ahead) {
    const qv_int8_layer *layer = &args->layer;
    const qv_rotated_quantization job = {
        .dtype = layer->dtype,
        .rows = layer->m,
        .columns = layer->k,
        .x = args->x,
        .norm = args->norm,
        .codes = qv_scratch(call, layer->m + product->spare_rows, (size_t)product->a.pitch),
        .pitch = product->a.pitch,
        .scales = qv_scratch(call, layer->m, sizeof(float)),
        .arrivals = product->arrivals,
        .ahead = looks_ahead ? qv_cuda_look_ahead(call, product) : (qv_lookahead){0},
    };
    product->a = (qv_code_rows){job.codes, job.pitch, job.scales};
    QV_LAUNCH(call, qv_launch_quantize_rotated, &job);
    return QV_OK;
}

static bool has_small_weight(const qv_scaled_product *product) {
    return product->n * product->k <= QV_SMALL_WEIGHT_BYTES;
}

static bool has_few_rows(const qv_call *call, const qv_scaled_product *product) {
    const qv_kernel_set *kernels = qv_cuda_kernels(call);
    const bool tiles_are_faster =
        kernels->small_weight_rows > 0 && product->m >= kernels->small_weight_rows &&
        has_small_weight(product) && product->output.activation != QV_ACTIVATION_SWIGLU &&
        qv_fused_product_kernel(call, product);
    return product->m <= kernels->rotated_few_rows && !tiles_are_faster && !product->output.mask &&
           product->b.pitch == product->k &&
           qv_fits_tiled_kernels(product->m, product->n, product->k, product->a, product->b);
}

/* Every way gives the same bits, so addresses may decide among them. */
qv_status qv_cuda_rotated_linear(qv_call *call, const qv_int8_linear_args *args, int64_t pitch,
                                 int64_t limit) {
    const qv_int8_layer *layer = &args->layer;
    qv_scaled_product product = {.dtype = layer->dtype,
                                 .m = layer->m,
                                 .n = layer->n,
                                 .k = layer->k,
                                 .a = {.pitch = qv_code_pitch(layer->k)},
                                 .b = {layer->codes, pitch, layer->scales},
                                 .output = args->output,
                                 .rotated = true,
                                 .accumulates = args->residual != NULL};
    if (has_few_rows(call, &product)) {
        /* That kernel asks for all of a small weight itself. */
        if (!qv_few_rows_quantize(args))
            QV_TRY(quantize_input(call, args, &product, !has_small_weight(&product)));
        QV_LAUNCH(call, qv_launch_rotated_few_rows, args, &product.a);
        return QV_OK;
    }
    product.spare_rows = qv_spare_rows(layer->m, layer->n);
    product.arrivals = qv_cuda_arrivals(call, &product);
    QV_TRY(quantize_input(call, args, &product, true));
    if (args->residual && args->residual != args->output.y && !call->sizing) {
        const int64_t bytes = layer->m * layer->n * dtype_bytes(layer->dtype);
        QV_TRY(qv_cuda_runtime.transfer(call, args->residual, args->output.y, (size_t)bytes));
    }
    return qv_cuda_integer_layer(call, &product, limit);
}
