/* Embedding lookup and the loss. */
#include "kernels/training.h"
#include "ops.h"

qv_status qv_cuda_embedding(qv_call *call, const qv_embedding_args *args) {
    QV_LAUNCH(call, qv_launch_embedding, args);
    return QV_OK;
}

qv_status qv_cuda_embedding_backward(qv_call *call, const qv_embedding_args *args) {
    QV_LAUNCH(call, qv_launch_embedding_backward, args);
    return QV_OK;
}

qv_status qv_cuda_cross_entropy(qv_call *call, const qv_cross_entropy_args *args) {
    int64_t *counted = qv_scratch(call, 1, sizeof *counted);
    float *row_losses = qv_scratch(call, args->rows, sizeof *row_losses);
    QV_LAUNCH(call, qv_launch_cross_entropy, args, counted, row_losses);
    return QV_OK;
}
