#include "plans/generations.h"

#include "kernels/mma/launchers.h"
#include "kernels/rotated.h"
#include "ops/mma_products.h"
#include "plans/hopper_plan.h"
#include "runtime/session.h"

enum { TAKES_ANY_FLOAT = QV_TAKES_16_BIT | 1 << QV_F32, KIB = 1 << 10, MIB = 1 << 20 };

static qv_status run_hopper_product(qv_call *call, const qv_scaled_product *product) {
    if (call->sizing) return QV_OK;
    const qv_gpu gpu = qv_cuda_gpu(call);
    const qv_hopper_plan plan = qv_plan_hopper_product(&gpu, product);
    QV_LAUNCH(call, qv_launch_hopper_product, product, &plan);
    return QV_OK;
}

static cudaError_t launch_hopper_weight_only(const qv_gpu *gpu, const qv_int8_linear_args *args) {
    const qv_hopper_plan plan = qv_plan_hopper_weight_only(gpu, &args->layer);
    return qv_launch_hopper_weight_only(gpu, args, &plan);
}

static const qv_kernel_set turing = {
    .needs = {.arch = 75},
    .grouped = {qv_launch_grouped_mma_floats, qv_launch_grouped_turing_codes},
    .weight_only = {{QV_SMALL_BATCH_ROWS, QV_TAKES_16_BIT, true, .run = qv_run_turing_small_batch},
                    {QV_MMA_BATCH_ROWS, QV_TAKES_16_BIT, true, .run = qv_run_turing_batch},
                    {QV_FEW_ROWS, TAKES_ANY_FLOAT, false, .launch = qv_launch_few_rows}},
    .weight_only_rows = 64,
    .weight_only_products = INT64_C(5) << 27,
    .rotated_few_rows = QV_ROTATED_FEW_ROWS,
    .product = {QV_TAKES_16_BIT, QV_MMA_DEPTH_STEP, true, .run = qv_run_turing_product},
    .attention = {QV_TAKES_16_BIT,
                  {QV_MMA_BLOCK_ROWS, qv_launch_turing_prompt},
                  {QV_MMA_BLOCK_ROWS, qv_launch_turing_prompt},
                  qv_launch_turing_attention_backward},
    .prefers_own_igemm = true,
    .narrows_bf16 = true,
};

static const qv_kernel_set ampere = {
    .needs = {.arch = 80},
    .older = &turing,
    .grouped = {qv_launch_grouped_mma_floats, qv_launch_grouped_ampere_codes},
    .weight_only = {{QV_SMALL_BATCH_ROWS, QV_TAKES_16_BIT, true, .launch = qv_launch_small_batch},
                    {QV_MMA_BATCH_ROWS, QV_TAKES_16_BIT, true, .run = qv_run_ampere_batch},
                    {QV_FEW_ROWS, TAKES_ANY_FLOAT, false, .launch = qv_launch_few_rows}},
    .weight_only_rows = 64,
    .weight_only_products = INT64_C(5) << 27,
    .rotated_few_rows = QV_ROTATED_FEW_ROWS,
    .product = {QV_TAKES_16_BIT, QV_MMA_DEPTH_STEP, true, .run = qv_run_ampere_product},
    .attention = {QV_TAKES_16_BIT,
                  {QV_MMA_BLOCK_ROWS, qv_launch_ampere_prompt},
                  {QV_MMA_BLOCK_ROWS, qv_launch_ampere_prompt},
                  qv_launch_ampere_attention_backward},
};

static const qv_dense_kernel hopper_dense = {qv_plan_hopper_dense, qv_launch_hopper_dense,
                                             qv_launch_hopper_dense_backward};

static const qv_kernel_set hopper = {
    .needs = {.arch = 90, .has_wgmma = true},
    .older = &ampere,
    .grouped = {qv_launch_grouped_hopper_floats, qv_launch_grouped_ampere_codes},
    /* Up to 16 rows, loading x straight into registers beats staging it by TMA. */
    .weight_only = {{QV_SMALL_BATCH_ROWS, QV_TAKES_16_BIT, true, .launch = qv_launch_small_batch},
                    {QV_HOPPER_BATCH_ROWS, QV_TAKES_16_BIT, true,
                     .launch = launch_hopper_weight_only},
                    {QV_FEW_ROWS, TAKES_ANY_FLOAT, false, .launch = qv_launch_few_rows}},
    .weight_only_rows = 64,
    .weight_only_products = INT64_C(1) << 29,
    .rotated_few_rows = 16,
    .small_weight_rows = 9,
    .product = {QV_TAKES_16_BIT, 1, false, run_hopper_product, qv_hopper_product_gathers},
    .attention = {QV_TAKES_16_BIT,
                  {QV_MMA_BLOCK_ROWS, qv_launch_ampere_prompt},
                  {QV_HOPPER_BLOCK_ROWS, qv_launch_hopper_prompt},
                  qv_launch_hopper_attention_backward},
    .dense = &hopper_dense,
};

/* Without a large workspace, cuBLASLt's int8 kernels run at little more than half their speed from
 * Hopper on. */
static const qv_generation generations[] = {
    {75, 64 * KIB, false, INT64_C(4) * MIB, &turing},
    {80, 163 * KIB, false, INT64_C(4) * MIB, &ampere},
    {86, 99 * KIB, false, INT64_C(4) * MIB, &ampere},
    {89, 99 * KIB, false, INT64_C(4) * MIB, &ampere},
    {90, 227 * KIB, true, INT64_C(32) * MIB, &hopper},
    {100, 227 * KIB, true, INT64_C(32) * MIB, &ampere},
    {120, 99 * KIB, true, INT64_C(32) * MIB, &ampere},
};

/* A cap above the GPU's own capability counts if it names a generation whose kernels the GPU can
 * run, so that one card can test the limits of a later one. */
const qv_generation *qv_find_generation(int capability, int cap) {
    const int arch = cap != 0 && cap < capability ? cap : capability;
    const qv_generation *found = generations;
    for (size_t i = 0; i < sizeof generations / sizeof generations[0]; i++) {
        const qv_generation *each = &generations[i];
        const bool stands_in = each->arch == cap && each->kernels->needs.arch <= capability;
        if (each->arch <= arch || stands_in) found = each;
    }
    return found;
}

const qv_kernel_set *qv_runnable_kernels(const qv_generation *generation, qv_loaded_code code) {
    const qv_kernel_set *kernels = generation->kernels;
    while (kernels->needs.arch > code.arch || (kernels->needs.has_wgmma && !code.has_wgmma))
        kernels = kernels->older;
    return kernels;
}
