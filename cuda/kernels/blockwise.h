/* Launchers of block-wise quantization. `book` is the dynamic book that the format names. */
#ifndef QV_CUDA_KERNELS_BLOCKWISE_H
#define QV_CUDA_KERNELS_BLOCKWISE_H

#include "kernels/blocks/books.h"

QV_LAUNCHER qv_launch_blockwise_quantize(const qv_gpu *gpu, const qv_blockwise_quantize_args *args,
                                         const qv_gpu_book *book);

QV_LAUNCHER qv_launch_blockwise_dequantize(const qv_gpu *gpu,
                                           const qv_blockwise_dequantize_args *args,
                                           const qv_gpu_book *book);

/* The same on every GPU, so that the order of the sum is too. */
#define QV_MEAN_PARTS 256

typedef struct qv_mean_part {
    double sum;
    int64_t count;
} qv_mean_part;

/* `parts` is scratch for QV_MEAN_PARTS. */
QV_LAUNCHER qv_launch_finite_mean(const qv_gpu *gpu, const qv_finite_mean_args *args,
                                  qv_mean_part *parts);

#endif
