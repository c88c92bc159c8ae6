#include "kernels/tokens.h"
#include "ops/ops.h"

qv_status qv_cuda_cross_entropy(qv_call *call, const qv_cross_entropy_args *args) {
    int64_t *counted = qv_scratch(call, 1, sizeof *counted);
    float *row_losses = qv_scratch(call, args->rows, sizeof *row_losses);
    QV_LAUNCH(call, qv_launch_cross_entropy, args, counted, row_losses);
    return QV_OK;
}

qv_status qv_cuda_row_losses(qv_call *call, const qv_cross_entropy_args *args) {
    QV_LAUNCH(call, qv_launch_row_losses, args);
    return QV_OK;
}
