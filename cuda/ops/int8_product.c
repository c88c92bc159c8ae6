#include "ops/int8_product.h"

#include "gemm/gemm.h"
#include "ops/layer_output.h"

#define MIN_CHUNK_BYTES (INT64_C(128) << 10)
/* The longest part of a reduction that can't overflow and leaves the next part aligned. */
#define PART_DEPTH ((int64_t)QV_INT8_MAX_DEPTH / 128 * 128)

qv_status qv_cuda_prepare_outliers(qv_call *call, qv_row_quantization *rows,
                                   qv_outliers *outliers) {
    *outliers = (qv_outliers){0};
    if (rows->threshold == 0.0f || rows->columns == 0) return QV_OK;
    if (rows->columns > UINT32_MAX) {
        return qv_call_fail(call, QV_ERROR_OVERFLOW,
                            "x has %lld columns; with a threshold, a GPU takes fewer than 2^32",
                            (long long)rows->columns);
    }
    rows->outlier_bits = qv_scratch(call, ceil_div(rows->columns, 32), sizeof(uint32_t));
    outliers->x = rows->x;
    outliers->count = qv_scratch(call, 1, sizeof(int64_t));
    outliers->columns = qv_scratch(call, rows->columns, sizeof(uint32_t));
    return QV_OK;
}

qv_status qv_cuda_igemmlt(qv_call *call, const qv_scaled_product *product, int64_t first,
                          int64_t depth, int32_t *sums, int64_t pitch) {
    /* cuBLASLt takes columns in fours; the rest, as of an odd vocabulary, go on their own. */
    const int64_t edges[] = {0, pitch % 4 == 0 ? product->n / 4 * 4 : 0, product->n};
    for (int i = 0; i < 2; i++) {
        const qv_gemm gemm = {
            .dtype = QV_I8,
            .m = product->m,
            .n = edges[i + 1] - edges[i],
            .k = depth,
            .a = qv_element_at(product->a.codes, QV_I8, first),
            .a_pitch = product->a.pitch,
            .b = qv_element_at(product->b.codes, QV_I8, edges[i] * product->b.pitch + first),
            .b_pitch = product->b.pitch,
            .b_transposed = true,
            .c = sums + edges[i],
            .c_pitch = pitch,
        };
        QV_TRY(qv_cuda_gemm(call, &gemm, -1, false));
    }
    return QV_OK;
}

/* The same product for `rows` rows from `first` on; not for gathered outliers. */
static qv_scaled_product product_rows(const qv_scaled_product *product, int64_t first,
                                      int64_t rows) {
    qv_scaled_product part = *product;
    part.m = rows;
    part.a.codes += first * product->a.pitch;
    part.a.scales += first;
    part.outliers.x = qv_element_at(product->outliers.x, product->dtype, first * product->k);
    part.output.y = qv_element_at(product->output.y, product->dtype, first * product->n);
    part.output.z = qv_element_at(product->output.z, product->dtype, first * product->n);
    return part;
}

static qv_status product_in_chunks(qv_call *call, const qv_scaled_product *product, int64_t limit) {
    const int64_t parts = max64(ceil_div(product->k, PART_DEPTH), 1);
    const int64_t pitch = product->n < 4 ? product->n : round_up(product->n, 4);
    const int64_t fitting = max64(limit - (int64_t)call->scratch_used, MIN_CHUNK_BYTES) /
                            (parts * pitch * (int64_t)sizeof(int32_t));
    const int64_t step = ceil_div(product->m, ceil_div(product->m, max64(fitting, 1)));
    int32_t *sums = qv_scratch(call, parts * step * pitch, sizeof *sums);
    for (int64_t first = 0; first < product->m; first += step) {
        const qv_scaled_product chunk =
            product_rows(product, first, min64(step, product->m - first));
        for (int64_t part = 0; part < parts; part++) {
            const int64_t start = part * PART_DEPTH;
            QV_TRY(qv_cuda_igemmlt(call, &chunk, start, min64(PART_DEPTH, product->k - start),
                                   sums + part * chunk.m * pitch, pitch));
        }
        QV_LAUNCH(call, qv_launch_scale_product, &chunk, sums, pitch, parts);
    }
    return QV_OK;
}

const qv_product_kernel *qv_fused_product_kernel(const qv_call *call,
                                                 const qv_scaled_product *product) {
    const qv_product_kernel *kernel = &qv_cuda_kernels(call)->product;
    const bool takes =
        kernel->dtypes >> product->dtype & 1 && product->k % kernel->depth_step == 0 &&
        qv_fits_tiled_kernels(product->m, product->n, product->k, product->a, product->b);
    return takes ? kernel : NULL;
}

qv_status qv_cuda_scaled_product(qv_call *call, const qv_scaled_product *product, int64_t limit) {
    const qv_outliers *outliers = &product->outliers;
    const bool ungathered = outliers->x && !outliers->gathered_x && !outliers->pack_flags;
    const qv_product_kernel *kernel = ungathered ? NULL : qv_fused_product_kernel(call, product);
    return kernel ? kernel->run(call, product) : product_in_chunks(call, product, limit);
}

typedef struct integer_job {
    const qv_scaled_product *product;
    int64_t limit;
} integer_job;

static qv_status multiply_rows(qv_call *call, const void *job, int64_t first, int64_t rows,
                               const qv_layer_output *output) {
    const integer_job *whole = job;
    qv_scaled_product part = product_rows(whole->product, first, rows);
    part.output = *output;
    return qv_cuda_scaled_product(call, &part, whole->limit);
}

qv_status qv_cuda_integer_layer(qv_call *call, const qv_scaled_product *product, int64_t limit) {
    const integer_job job = {product, limit};
    const qv_layer_plan plan = {product->dtype, product->m, product->n, multiply_rows, &job, true};
    return qv_cuda_run_layer(call, &plan, &product->output);
}

uint32_t *qv_cuda_arrivals(qv_call *call, const qv_scaled_product *product) {
    const qv_product_kernel *fused = qv_fused_product_kernel(call, product);
    const bool leaves_sms_idle =
        product->m * product->n / (INT64_C(128) * 128) <= qv_cuda_gpu(call).sm_count;
    if (!fused || !fused->shares_depth || !leaves_sms_idle) return NULL;
    return qv_scratch(call, QV_ARRIVALS, sizeof(uint32_t));
}

/* Up to how many rows fetching the start of a weight early gains more than it delays x. */
static int64_t rows_that_look_ahead(int64_t weight_bytes) {
    if (weight_bytes <= QV_SMALL_WEIGHT_BYTES) return 1024;
    return weight_bytes <= 4 * QV_SMALL_WEIGHT_BYTES ? 128 : 16;
}

qv_lookahead qv_cuda_look_ahead(const qv_call *call, const qv_scaled_product *product) {
    if (!qv_cuda_gpu(call).overlaps_launches || !qv_fused_product_kernel(call, product))
        return (qv_lookahead){0};
    const int64_t bytes = (product->n - 1) * product->b.pitch + product->k / 16 * 16;
    if (product->m > rows_that_look_ahead(bytes)) return (qv_lookahead){0};
    /* A few rows' blocks would take too long to ask for it all. */
    const int64_t most = QV_SMALL_WEIGHT_BYTES / 16 * min64(product->m, 16);
    return (qv_lookahead){product->b.codes, (int)min64(bytes, most)};
}
