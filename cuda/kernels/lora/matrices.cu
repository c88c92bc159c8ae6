// Passes over the adapters' own matrices: padded copies, and digests.
#include "backend/digest_rule.h"
#include "kernels/common/reduce.cuh"
#include "kernels/lora/fragments.cuh"

namespace {

constexpr int THREADS = 256, DIGEST_THREADS = 1024;

__global__ void __launch_bounds__(THREADS) pad_thin(const __grid_constant__ qv_paddings job) {
    const qv_padding &padding = job.list[blockIdx.y];
    const qv_thin &source = padding.source;
    const int64_t first = 4 * grid_thread();
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (first >= padding.rows * padding.columns) return;
    const int64_t row = first / padding.columns, column = first % padding.columns;
    Pack<float, 4> four{};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (row < source.rows && column + i < source.columns)
            four.values[i] =
                load_float(source.data, source.dtype,
                           row * source.row_stride + (column + i) * source.column_stride);
    }
    store_pack(padding.padded + first, four);
}

// As many as a kernel's arguments hold with room to spare.
struct Arrays {
    static constexpr size_t MOST = 192;
    qv_float_array list[MOST];
};

__global__ void __launch_bounds__(DIGEST_THREADS)
    digest_arrays(const __grid_constant__ Arrays arrays, qv_digest *digests) {
    const qv_float_array &array = arrays.list[blockIdx.x];
    qv_digest digest{};
#pragma unroll 8
    for (int64_t i = threadIdx.x; i < array.count; i += DIGEST_THREADS)
        qv_digest_value(&digest, i, __float_as_uint(array.values[i]));
    digest.sum = reduce_block(digest.sum, Sum{});
    digest.non_finite = reduce_block(digest.non_finite, Sum{});
    if (threadIdx.x == 0) digests[blockIdx.x] = digest;
}

} // namespace

QV_LAUNCHER qv_launch_pad_thin(const qv_gpu *gpu, const qv_paddings *job) {
    const dim3 grid = grid_for(*job, [](const qv_padding &padding) {
        return ceil_div(padding.rows * padding.columns, 4 * THREADS);
    });
    return launch(gpu, {grid, THREADS, 0, true}, pad_thin, *job);
}

QV_LAUNCHER qv_launch_digest(const qv_gpu *gpu, const qv_digest_args *args) {
    for (size_t first = 0; first < args->count; first += Arrays::MOST) {
        const unsigned count = unsigned(min64(args->count - first, Arrays::MOST));
        Arrays arrays{};
        memcpy(arrays.list, args->arrays + first, count * sizeof *arrays.list);
        QV_RETURN_ON_ERROR(
            launch(gpu, {count, DIGEST_THREADS}, digest_arrays, arrays, args->digests + first));
    }
    return cudaSuccess;
}
