/* Launchers of the embedding and loss kernels. */
#ifndef QV_CUDA_KERNELS_TOKENS_H
#define QV_CUDA_KERNELS_TOKENS_H

#include "backend/transformer_args.h"
#include "kernels/gpu.h"

QV_LAUNCHER qv_launch_embedding(const qv_gpu *gpu, const qv_embedding_args *args);
QV_LAUNCHER qv_launch_embedding_backward(const qv_gpu *gpu, const qv_embedding_args *args);

/* `counted` (one value) and `row_losses` are scratch. */
QV_LAUNCHER qv_launch_cross_entropy(const qv_gpu *gpu, const qv_cross_entropy_args *args,
                                    int64_t *counted, float *row_losses);
QV_LAUNCHER qv_launch_row_losses(const qv_gpu *gpu, const qv_cross_entropy_args *args);

QV_LAUNCHER qv_launch_advance(const qv_gpu *gpu, const qv_advance_args *args);

#endif
