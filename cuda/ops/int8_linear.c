/* The int8 layer's forward pass: which kernels each mode gets. */
#include "gemm/gemm.h"
#include "ops/int8_product.h"
#include "ops/layer_output.h"
#include "ops/ops.h"
#include "ops/rotated.h"

/* NULL if none takes the layer. */
static const qv_weight_only_kernel *one_launch_kernel(const qv_call *call,
                                                      const qv_int8_layer *layer, const void *x) {
    const bool aligned = layer->k > 0 && layer->k % 16 == 0 &&
                         max64(layer->k, layer->n) < INT32_MAX / 4 && is_aligned(x, 16) &&
                         is_aligned(layer->codes, 16);
    const qv_weight_only_kernel *kernel = qv_cuda_kernels(call)->weight_only;
    for (; kernel->most_rows > 0; kernel++) {
        if (layer->m <= kernel->most_rows && kernel->dtypes >> layer->dtype & 1 &&
            (aligned || !kernel->needs_alignment))
            return kernel;
    }
    return NULL;
}

/* Addresses must not decide this, as the two ways round differently. */
static bool weight_only_is_faster(const qv_call *call, qv_int8_layer layer) {
    const bool integer_is_slow = layer.k % 4 != 0;
    layer.codes = NULL;
    const qv_kernel_set *kernels = qv_cuda_kernels(call);
    const bool is_small = layer.m <= kernels->weight_only_rows ||
                          layer.n * layer.k <= kernels->weight_only_products / layer.m;
    return integer_is_slow || (is_small && one_launch_kernel(call, &layer, NULL));
}

static qv_int8_linear_args linear_rows(const qv_int8_linear_args *args, int64_t first, int64_t rows,
                                       const qv_layer_output *output) {
    qv_int8_linear_args part = *args;
    part.layer.m = rows;
    part.x = qv_element_at(args->x, args->layer.dtype, first * args->layer.k);
    part.output = *output;
    return part;
}

static qv_status rows_in_one_launch(qv_call *call, const void *job, int64_t first, int64_t rows,
                                    const qv_layer_output *output) {
    const qv_int8_linear_args part = linear_rows(job, first, rows, output);
    const qv_int8_linear_args *whole = job;
    const qv_weight_only_kernel *kernel = one_launch_kernel(call, &whole->layer, whole->x);
    if (kernel->run) return kernel->run(call, &part);
    QV_LAUNCH(call, kernel->launch, &part);
    return QV_OK;
}

static qv_status rows_by_float_weight(qv_call *call, const void *job, int64_t first, int64_t rows,
                                      const qv_layer_output *output) {
    const qv_int8_linear_args part = linear_rows(job, first, rows, output);
    const qv_int8_layer *layer = &part.layer;
    const int64_t step = qv_float_weight_step(layer->dtype, layer->n);
    void *weight = qv_scratch(call, step * layer->k, (size_t)dtype_bytes(layer->dtype));
    for (int64_t feature = 0; feature < layer->n; feature += step) {
        const qv_int8_dequantize_rows_args dequantize = {
            .dtype = layer->dtype,
            .rows = min64(step, layer->n - feature),
            .columns = layer->k,
            .codes = qv_element_at(layer->codes, QV_I8, feature * layer->k),
            .scales = layer->scales + feature,
            .x = weight};
        const qv_gemm gemm = {
            .dtype = layer->dtype,
            .m = rows,
            .n = dequantize.rows,
            .k = layer->k,
            .a = part.x,
            .a_pitch = layer->k,
            .b = weight,
            .b_pitch = layer->k,
            .b_transposed = true,
            .c = qv_element_at(output->y, layer->dtype, feature),
            .c_pitch = layer->n,
            .bias = qv_element_at(output->bias, layer->dtype, feature),
        };
        QV_LAUNCH(call, qv_launch_dequantize_rows, &dequantize, layer->k);
        QV_TRY(qv_cuda_gemm(call, &gemm, -1, false));
    }
    QV_LAUNCH(call, qv_launch_spread_non_finite, layer, part.x, output->y);
    return QV_OK;
}

static qv_status weight_only(qv_call *call, const qv_int8_linear_args *args) {
    const qv_int8_layer *layer = &args->layer;
    const bool one_launch = one_launch_kernel(call, layer, args->x) != NULL;
    const qv_layer_plan plan = {
        layer->dtype, layer->m,  layer->n, one_launch ? rows_in_one_launch : rows_by_float_weight,
        args,         one_launch};
    return qv_cuda_run_layer(call, &plan, &args->output);
}

/* Gathering a column costs about twice as much as multiplying by it, so past a third of them it is
 * quicker to take all. That leaves the second half of x's panels to its codes, which it returns;
 * or NULL, if the padding of a very thin layer doesn't fit below `limit`. */
static int8_t *make_room_to_gather(qv_call *call, qv_scaled_product *product, int64_t limit) {
    const int64_t columns = round_up(product->k, QV_PANEL_COLUMNS);
    if (2 * columns * (product->m + product->n) > limit - (int64_t)call->scratch_used) return NULL;
    qv_outliers *outliers = &product->outliers;
    outliers->capacity = columns / 3 / QV_PANEL_COLUMNS * QV_PANEL_COLUMNS;
    outliers->gathered_x = qv_scratch(call, product->m * columns, 2);
    outliers->gathered_weight = qv_scratch(call, product->n * columns, 2);
    return qv_element_at(outliers->gathered_x, QV_I8, product->m * columns);
}

static bool product_gathers(const qv_call *call, const qv_int8_linear_args *args,
                            const qv_scaled_product *product) {
    const qv_product_kernel *kernel = qv_fused_product_kernel(call, product);
    const qv_gpu gpu = qv_cuda_gpu(call);
    return args->mode == QV_INT8_AUTO && args->threshold > 0.0f && is_aligned(args->x, 16) &&
           product->k <= QV_MAX_FLAGGED_COLUMNS && kernel && kernel->gathers &&
           kernel->gathers(&gpu, product);
}

/* An outlier by entry concerns its own row alone, so no kernel has to collect the rows' findings.
 */
static qv_status multiply_flagged_rows(qv_call *call, qv_row_quantization *rows,
                                       qv_scaled_product *product, int64_t limit) {
    const int64_t words = ceil_div(product->k, QV_FLAG_WORD_COLUMNS);
    product->spare_rows = qv_spare_rows(product->m, product->n);
    rows->pack_flags = qv_scratch(call, words * product->m, sizeof(uint32_t));
    rows->codes = qv_scratch(call, product->m + product->spare_rows, (size_t)rows->pitch);
    rows->ahead = qv_cuda_look_ahead(call, product);
    product->a.codes = rows->codes;
    product->outliers = (qv_outliers){
        .x = rows->x, .entry_threshold = rows->threshold, .pack_flags = rows->pack_flags};
    QV_LAUNCH(call, qv_launch_quantize_rows, rows);
    return qv_cuda_integer_layer(call, product, limit);
}

static qv_status quantize_and_multiply(qv_call *call, const qv_int8_linear_args *args) {
    const qv_int8_layer *layer = &args->layer;
    const int64_t limit = qv_scratch_limit(call, layer->m, layer->n, layer->k);
    qv_row_quantization rows = {.dtype = layer->dtype,
                                .rows = layer->m,
                                .columns = layer->k,
                                .x = args->x,
                                .threshold = args->threshold,
                                .pitch = qv_code_pitch(layer->k)};

    rows.scales = qv_scratch(call, layer->m, sizeof(float));
    qv_scaled_product product = {.dtype = layer->dtype,
                                 .m = layer->m,
                                 .n = layer->n,
                                 .k = layer->k,
                                 .a = {NULL, rows.pitch, rows.scales},
                                 .b = {layer->codes, layer->k, layer->scales},
                                 .output = args->output};
    if (product_gathers(call, args, &product))
        return multiply_flagged_rows(call, &rows, &product, limit);
    qv_outliers *outliers = &product.outliers;
    QV_TRY(qv_cuda_prepare_outliers(call, &rows, outliers));
    if (args->mode == QV_INT8_AUTO) outliers->entry_threshold = args->threshold;
    product.arrivals = rows.arrivals = qv_cuda_arrivals(call, &product);
    if (outliers->x && qv_fused_product_kernel(call, &product)) {
        rows.codes = make_room_to_gather(
            call, &product,
            limit - qv_cuda_layer_scratch(layer->dtype, layer->m, layer->n, &args->output));
    }
    if (!rows.codes) rows.codes = qv_scratch(call, layer->m, (size_t)rows.pitch);
    product.a.codes = rows.codes;
    rows.ahead = qv_cuda_look_ahead(call, &product);

    QV_LAUNCH(call, qv_launch_quantize_rows, &rows);
    if (outliers->x)
        QV_LAUNCH(call, qv_launch_gather_outliers, &rows, outliers, NULL, layer->codes, layer->n);
    return qv_cuda_integer_layer(call, &product, limit);
}

qv_status qv_cuda_int8_linear(qv_call *call, const qv_int8_linear_args *args) {
    const qv_int8_layer *layer = &args->layer;
    if (layer->rotated)
        return qv_cuda_rotated_linear(call, args, layer->k,
                                      qv_scratch_limit(call, layer->m, layer->n, layer->k));
    const bool keeps_x = args->mode == QV_INT8_AUTO ? weight_only_is_faster(call, args->layer)
                                                    : args->mode == QV_INT8_WEIGHT_ONLY;
    return keeps_x ? weight_only(call, args) : quantize_and_multiply(call, args);
}
