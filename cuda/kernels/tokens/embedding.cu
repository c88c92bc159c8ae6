// Embedding lookup and its gradient.
#include "kernels/common/map_packs.cuh"
#include "kernels/tokens.h"

namespace {

constexpr int THREADS = 256, LANE_COLUMNS = 8, WARP_COLUMNS = WARP * LANE_COLUMNS;

template <class T, bool WHOLE>
__global__ void __launch_bounds__(MAP_THREADS) look_up(qv_embedding_args args) {
    let_next_kernel_start();
    map_packs(
        args.count, args.width,
        [&](int64_t row, int64_t column) {
            const int64_t index = args.indices[row];
            const T *values = static_cast<const T *>(args.source) + index * args.width + column;
            if (index >= 0 && index < args.vocabulary)
                return load_pack<T, PACK>(values, args.width - column, WHOLE);
            Pack<T, PACK> nans;
#pragma unroll
            for (T &value : nans.values) value = from_float<T>(quiet_nan());
            return nans;
        },
        [&](int64_t row, int64_t column, const Pack<T, PACK> &pack) {
            store_pack(static_cast<T *>(args.destination) + row * args.width + column, pack,
                       args.width - column, WHOLE);
        });
}

// A warp owns part of a table row and scans the indices for it: no atomics, so one order of sums.
template <class T>
__global__ void gather_gradient(qv_embedding_args args) {
    const int lane = threadIdx.x % WARP;
    const int64_t parts = ceil_div(args.width, WARP_COLUMNS);
    for (int64_t job = grid_thread() / WARP; job < args.vocabulary * parts;
         job += grid_threads() / WARP) {
        const int64_t row = job / parts, column = job % parts * WARP_COLUMNS + lane;
        float sums[LANE_COLUMNS] = {};
        for (int64_t first = 0; first < args.count; first += WARP) {
            const bool hit = first + lane < args.count && args.indices[first + lane] == row;
            for (unsigned hits = __ballot_sync(ALL_LANES, hit); hits; hits &= hits - 1) {
                const T *grad =
                    static_cast<const T *>(args.source) + (first + __ffs(hits) - 1) * args.width;
#pragma unroll
                for (int i = 0; i < LANE_COLUMNS; i++) {
                    if (column + i * WARP < args.width)
                        sums[i] += to_float(grad[column + i * WARP]);
                }
            }
        }
        T *table_row = static_cast<T *>(args.destination) + row * args.width;
#pragma unroll
        for (int i = 0; i < LANE_COLUMNS; i++) {
            if (column + i * WARP < args.width)
                table_row[column + i * WARP] = from_float<T>(sums[i]);
        }
    }
}

} // namespace

QV_LAUNCHER qv_launch_embedding(const qv_gpu *gpu, const qv_embedding_args *args) {
    if (args->width == 0) return cudaSuccess;
    const bool whole = packs_are_whole(args->width, args->source, args->destination);
    return with_float_type(args->dtype, [&](auto type) {
        using T = decltype(type);
        return launch(gpu, map_launch(args->count, args->width),
                      whole ? look_up<T, true> : look_up<T, false>, *args);
    });
}

QV_LAUNCHER qv_launch_embedding_backward(const qv_gpu *gpu, const qv_embedding_args *args) {
    const int64_t warps = args->vocabulary * ceil_div(args->width, WARP_COLUMNS);
    const Launch shape{strided_grid(ceil_div(warps, THREADS / WARP)), THREADS};
    return with_float_type(args->dtype, [&](auto type) {
        return launch(gpu, shape, gather_gradient<decltype(type)>, *args);
    });
}
