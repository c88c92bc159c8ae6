// Passing a buffer in shared memory from some warps to others, once for each tile.
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/hopper/ptx.cuh"

// Every thread of either side calls its pair of methods, with the tile's parity.
struct Handoff {
    uint64_t filled, drained;

    DEVICE void init(int writing_warps, int reading_warps) {
        barrier_init(shared_address(&filled), writing_warps * WARP);
        barrier_init(shared_address(&drained), reading_warps * WARP);
    }

    DEVICE void begin_writing(uint32_t parity) {
        barrier_wait(shared_address(&drained), parity ^ 1);
    }
    DEVICE void end_writing() { barrier_arrive(shared_address(&filled)); }
    DEVICE void begin_reading(uint32_t parity) { barrier_wait(shared_address(&filled), parity); }
    DEVICE void end_reading() { barrier_arrive(shared_address(&drained)); }
};

// The factor and bias of a tile's columns, which spare warps fetch during the main loop.
template <int TILE_N>
struct ColumnTerms : Handoff {
    alignas(16) float2 terms[TILE_N];

    // `scales` are those of int8 codes, or NULL for no factor. `thread` counts through the fetching
    // warps.
    DEVICE void fetch(int thread, int threads, const float *scales, const qv_layer_output &output,
                      int left, int64_t n, uint32_t parity) {
        begin_writing(parity);
#pragma unroll 1
        for (int i = thread; i < TILE_N; i += threads) {
            const int64_t column = min64(left + i, n - 1);
            terms[i] = {scales ? code_step(scales[column]) : 1.0f, bias_of(output, column)};
        }
        end_writing();
    }

    // The same by one warp, which asks for all of them at once.
    DEVICE void fetch(const float *scales, const qv_layer_output &output, int left, int n,
                      uint32_t parity) {
        const int lane = threadIdx.x % WARP;
        float2 loaded[TILE_N / WARP];
#pragma unroll
        for (int i = 0; i < TILE_N / WARP; i++)
            loaded[i] = {scales[min(left + i * WARP + lane, n - 1)], -0.0f};
#pragma unroll
        for (int i = 0; i < TILE_N / WARP; i++)
            loaded[i].y = bias_of(output, min(left + i * WARP + lane, n - 1));
        begin_writing(parity);
#pragma unroll
        for (int i = 0; i < TILE_N / WARP; i++)
            terms[i * WARP + lane] = {code_step(loaded[i].x), loaded[i].y};
        end_writing();
    }

    // This lane's sums 4 j + 2 h and the next as pre-activations, rounded and packed.
    template <class T>
    DEVICE uint32_t apply(const float (&sums)[TILE_N / 2], int j, int h,
                          float row_factor = 1.0f) const {
        const float4 two = reinterpret_cast<const float4 *>(terms)[4 * j + threadIdx.x % 4];
        return pack_pair<T>(fmaf(sums[4 * j + 2 * h] * row_factor, two.x, two.y),
                            fmaf(sums[4 * j + 2 * h + 1] * row_factor, two.z, two.w));
    }

    // The same with the product rounded before the bias is added, as the rotated format asks.
    template <class T>
    DEVICE uint32_t apply_unfused(const float (&sums)[TILE_N / 2], int j, int h) const {
        const float4 two = reinterpret_cast<const float4 *>(terms)[4 * j + threadIdx.x % 4];
        return pack_pair<T>(__fmul_rn(sums[4 * j + 2 * h], two.x) + two.y,
                            __fmul_rn(sums[4 * j + 2 * h + 1], two.z) + two.w);
    }
};
