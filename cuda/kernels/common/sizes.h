/* Arithmetic on counts and addresses, for host and device. */
#ifndef QV_CUDA_KERNELS_COMMON_SIZES_H
#define QV_CUDA_KERNELS_COMMON_SIZES_H

#include "backend/host_device.h"
#include "backend/op_args.h"

QV_HOST_DEVICE int64_t ceil_div(int64_t value, int64_t unit) {
    return (value + unit - 1) / unit;
}

QV_HOST_DEVICE int64_t round_up(int64_t value, int64_t unit) {
    return ceil_div(value, unit) * unit;
}

QV_HOST_DEVICE int64_t min64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

QV_HOST_DEVICE int64_t max64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

QV_HOST_DEVICE bool is_aligned(const void *pointer, size_t bytes) {
    return (uintptr_t)pointer % bytes == 0;
}

QV_HOST_DEVICE int64_t dtype_bytes(qv_dtype dtype) {
    if (dtype == QV_F32 || dtype == QV_I32) return 4;
    return dtype == QV_F16 || dtype == QV_BF16 ? 2 : 1;
}

#endif
