/* The driver's own functions. They are reached through the runtime, so the library doesn't link to
 * the driver. */
#ifndef QV_CUDA_RUNTIME_DRIVER_H
#define QV_CUDA_RUNTIME_DRIVER_H

#include <cuda_runtime_api.h>

/* As CUDA 12.0 declares it; NULL if the driver lacks it. */
static inline void *qv_driver_function(const char *name) {
    void *function = NULL;
    (void)cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, NULL);
    return function;
}

#endif
