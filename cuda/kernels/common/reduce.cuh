// Reductions in a fixed order. Every thread takes part and gets the result.
#pragma once

#include "kernels/common/launch.cuh"

struct Sum {
    template <class T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    template <class T>
    __device__ T operator()(T a, T b) const {
        return max(a, b);
    }
};

template <class T, class Combine>
__device__ __forceinline__ T reduce_warp(T value, Combine combine) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// For blocks of whole warps.
template <class T, class Combine>
__device__ __forceinline__ T reduce_block(T value, Combine combine) {
    __shared__ T of_warp[WARP];
    value = reduce_warp(value, combine);
    __syncthreads(); // an earlier reduction may still be reading
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) value = combine(value, of_warp[warp]);
    return value;
}
