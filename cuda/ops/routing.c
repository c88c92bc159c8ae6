#include "kernels/experts.h"
#include "ops/ops.h"

qv_status qv_cuda_choose_experts(qv_call *call, const qv_choose_experts_args *args) {
    QV_LAUNCH(call, qv_launch_choose_experts, args);
    return QV_OK;
}

qv_status qv_cuda_sort_choices(qv_call *call, const qv_choices *args) {
    QV_LAUNCH(call, qv_launch_sort_choices, args);
    return QV_OK;
}

qv_status qv_cuda_mix_rows(qv_call *call, const qv_mix_rows_args *args) {
    QV_LAUNCH(call, qv_launch_mix_rows, args);
    return QV_OK;
}

qv_status qv_cuda_weigh_rows(qv_call *call, const qv_weigh_rows_args *args) {
    QV_LAUNCH(call, qv_launch_weigh_rows, args);
    return QV_OK;
}
