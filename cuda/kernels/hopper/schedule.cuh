// Which output tiles a persistent block takes. A cluster of blocks takes a patch of neighbouring
// tiles, so that each operand tile is fetched once for all of them.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/hopper/plan.h"

constexpr int BAND_ROWS = 2048;

struct Tile {
    int top, left;
};

struct Schedule {
    int tile_m, tile_n, cluster_m, cluster_n;
    int patches_down, patches_across;
    int band; // patches are taken down bands this high, which keeps a wave's operands in L2

    Schedule(const qv_hopper_plan &plan, int64_t m, int64_t n)
        : tile_m(plan.tile_m), tile_n(plan.tile_n), cluster_m(plan.cluster_m),
          cluster_n(plan.cluster_n), patches_down(int(ceil_div(m, tile_m * cluster_m))),
          patches_across(int(ceil_div(n, tile_n * cluster_n))),
          band(BAND_ROWS / (tile_m * cluster_m)) {}

    __host__ __device__ int cluster_size() const { return cluster_m * cluster_n; }
    __host__ __device__ int patches() const { return patches_down * patches_across; }
    int blocks(int sm_count) const {
        return int(min64(patches(), sm_count / cluster_size())) * cluster_size();
    }

    // This block's place in its cluster.
    __device__ int rank_m() const { return blockIdx.x % cluster_m; }
    __device__ int rank_n() const { return blockIdx.x % cluster_size() / cluster_m; }

    __device__ int first_patch() const { return blockIdx.x / cluster_size(); }
    __device__ int patch_stride() const { return gridDim.x / cluster_size(); }

    // Calls body(tile, parity) for each of this block's tiles; the parity alternates from 0.
    template <class Body>
    __device__ __forceinline__ void for_each_tile(Body body) const {
        uint32_t parity = 0;
#pragma unroll 1
        for (int patch = first_patch(); patch < patches(); patch += patch_stride()) {
            body(tile_of(patch), parity);
            parity ^= 1;
        }
    }

    // May lie outside the matrix: its block still fetches its share for the others.
    __device__ Tile tile_of(int patch) const {
        const int band_top = patch / (band * patches_across) * band;
        const int height = min(band, patches_down - band_top),
                  within = patch - band_top * patches_across;
        return {((band_top + within % height) * cluster_m + rank_m()) * tile_m,
                (within / height * cluster_n + rank_n()) * tile_n};
    }
};
