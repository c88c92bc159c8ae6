// An element-wise pass over a matrix, eight columns a thread, with several loads in flight.
#pragma once

#include <type_traits>

#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"

constexpr int PACK = 8;
constexpr int MAP_THREADS = 256;
constexpr int MAP_DEPTH = 4;

inline Launch map_launch(int64_t rows, int64_t columns) {
    const int64_t packs = rows * ceil_div(columns, PACK);
    return {strided_grid(ceil_div(packs, MAP_THREADS * MAP_DEPTH)), MAP_THREADS, 0, true};
}

// Calls store(row, column, load(row, column)) for each pack's first column.
template <class Load, class Store>
__device__ __forceinline__ void map_packs(int64_t rows, int64_t columns, Load load, Store store) {
    const int64_t row_packs = ceil_div(columns, PACK);
    const int64_t packs = rows * row_packs;
    wait_for_previous_kernel();
    for (int64_t first = int64_t(blockIdx.x) * MAP_THREADS * MAP_DEPTH + threadIdx.x; first < packs;
         first += grid_threads() * MAP_DEPTH) {
        decltype(load(0, 0)) loaded[MAP_DEPTH];
        int64_t row[MAP_DEPTH], column[MAP_DEPTH];
#pragma unroll
        for (int i = 0; i < MAP_DEPTH; i++) {
            const int64_t pack = first + i * MAP_THREADS;
            row[i] = rows == 1 ? pack >= packs : pack / row_packs;
            column[i] = (pack - row[i] * row_packs) * PACK;
            if (row[i] < rows) loaded[i] = load(row[i], column[i]);
        }
#pragma unroll
        for (int i = 0; i < MAP_DEPTH; i++) {
            if (row[i] < rows) store(row[i], column[i], loaded[i]);
        }
    }
}

// Whether each pack of these matrices (NULL ones aside) can move in one piece.
template <class... Pointers>
__host__ __device__ bool packs_are_whole(int64_t columns, Pointers... matrices) {
    return columns % PACK == 0 && (is_aligned(matrices, 16) && ...);
}

// Calls body(std::true_type{}) or body(std::false_type{}).
template <class Body>
cudaError_t with_flag(bool flag, Body body) {
    return flag ? body(std::true_type{}) : body(std::false_type{});
}
