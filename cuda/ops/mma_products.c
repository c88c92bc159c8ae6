#include "ops/mma_products.h"

#include "plans/mma_plan.h"

static qv_mma_plan plan_product(qv_call *call, const qv_scaled_product *product, int rate) {
    const qv_gpu gpu = qv_cuda_gpu(call);
    qv_mma_plan plan = qv_plan_mma_product(&gpu, product, rate);
    const int64_t values = (int64_t)plan.tiles * plan.shares * plan.tile_m * plan.tile_n;
    if (plan.shares > 1) plan.partial_sums = qv_scratch(call, values, sizeof(float));
    return plan;
}

qv_status qv_run_ampere_product(qv_call *call, const qv_scaled_product *product) {
    const qv_mma_plan plan = plan_product(call, product, QV_AMPERE_PRODUCTS_A_CLOCK);
    QV_LAUNCH(call, qv_launch_ampere_product, product, &plan);
    return QV_OK;
}

qv_status qv_run_turing_product(qv_call *call, const qv_scaled_product *product) {
    qv_mma_plan plan = plan_product(call, product, QV_TURING_PRODUCTS_A_CLOCK);
    if (product->dtype == QV_BF16 && product->outliers.x) {
        plan.narrowing_units = qv_scratch(call, product->m, sizeof(float));
        QV_LAUNCH(call, qv_launch_narrow_gathered, product, plan.narrowing_units);
    }
    QV_LAUNCH(call, qv_launch_turing_product, product, &plan);
    return QV_OK;
}

static qv_batch_job plan_batch(qv_call *call, const qv_int8_linear_args *args) {
    const qv_gpu gpu = qv_cuda_gpu(call);
    const qv_int8_layer *layer = &args->layer;
    qv_batch_job job = {.args = *args, .shares = qv_plan_batch_shares(&gpu, layer)};
    if (job.shares > 1) {
        job.partial_sums =
            qv_scratch(call, job.shares * layer->m * round_up(layer->n, 4), sizeof(float));
    }
    return job;
}

qv_status qv_run_ampere_batch(qv_call *call, const qv_int8_linear_args *args) {
    const qv_batch_job job = plan_batch(call, args);
    QV_LAUNCH(call, qv_launch_ampere_batch, &job);
    return QV_OK;
}

static qv_status narrow_input(qv_call *call, qv_batch_job *job) {
    const qv_int8_layer *layer = &job->args.layer;
    if (layer->dtype != QV_BF16) return QV_OK;
    const qv_stored_matrix x = {job->args.x, layer->m, layer->k, layer->k};
    void *narrowed = qv_scratch(call, layer->m * layer->k, (size_t)dtype_bytes(QV_F16));
    float *units = qv_scratch(call, layer->m, sizeof(float));
    QV_LAUNCH(call, qv_launch_narrow_rows, &x, units, narrowed);
    job->args.x = narrowed;
    job->narrowing_units = units;
    return QV_OK;
}

qv_status qv_run_turing_batch(qv_call *call, const qv_int8_linear_args *args) {
    qv_batch_job job = plan_batch(call, args);
    QV_TRY(narrow_input(call, &job));
    QV_LAUNCH(call, qv_launch_turing_batch, &job);
    return QV_OK;
}

qv_status qv_run_turing_small_batch(qv_call *call, const qv_int8_linear_args *args) {
    qv_batch_job job = {.args = *args, .shares = 1};
    QV_TRY(narrow_input(call, &job));
    QV_LAUNCH(call, qv_launch_turing_small_batch, &job);
    return QV_OK;
}
