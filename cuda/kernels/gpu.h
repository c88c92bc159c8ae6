/* What a launcher knows of the GPU. Launchers queue kernels and return the launch's error. */
#ifndef QV_CUDA_KERNELS_GPU_H
#define QV_CUDA_KERNELS_GPU_H

#include <cuda_runtime_api.h>

#include "backend/op_args.h"

#ifdef __cplusplus
#define QV_LAUNCHER extern "C" cudaError_t
#else
#define QV_LAUNCHER cudaError_t
#endif

typedef struct qv_gpu {
    cudaStream_t stream;
    int device;
    int arch; /* the lowest of the device's capability, the loaded code's and the caller's cap */
    int sm_count;
    int max_shared_bytes; /* of one block */
} qv_gpu;

/* The capability that the code loaded for the current device was compiled for, as 75. */
QV_LAUNCHER qv_loaded_arch(int *arch);

#endif
