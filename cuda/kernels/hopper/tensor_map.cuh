// Describes a matrix to the tensor copy engine.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <atomic>

#include "kernels/common/launch.cuh"
#include "runtime/driver.h"

// A matrix that is moved in swizzled boxes of 128 or 64 bytes by `box_rows`. Reads outside it give
// zeros. Its coordinates count bytes, unless it is given a 16-bit `dtype`, which additions need.
inline cudaError_t map_matrix(CUtensorMap *map, const void *data, int64_t rows, int64_t row_bytes,
                              int64_t pitch_bytes, int box_rows, qv_dtype dtype = QV_U8,
                              int box_bytes = 128) {
    static std::atomic<void *> encoder;
    void *function = encoder.load(std::memory_order_relaxed);
    if (!function) {
        function = qv_driver_function("cuTensorMapEncodeTiled");
        if (!function) return cudaErrorNotSupported;
        encoder.store(function, std::memory_order_relaxed);
    }
    const int64_t bytes = dtype_bytes(dtype);
    const CUtensorMapDataType type = dtype == QV_U8    ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                     : dtype == QV_F16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                                       : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    const cuuint64_t extents[2] = {cuuint64_t(row_bytes / bytes), cuuint64_t(rows)},
                     pitch = pitch_bytes;
    const cuuint32_t box[2] = {cuuint32_t(box_bytes / bytes), cuuint32_t(box_rows)},
                     steps[2] = {1, 1};
    const CUresult result = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function)(
        map, type, 2, const_cast<void *>(data), extents, &pitch, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE,
        box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}
