// Which output tiles a persistent block takes. A cluster of blocks takes a patch of neighbouring
// tiles, so that each operand tile is fetched once for all of them. Where tiles are few, a
// cluster has several such patches of blocks, which share out the depth of one patch of tiles.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/hopper/divisor.cuh"
#include "kernels/hopper/plan.h"

constexpr int BAND_ROWS = 2048;

struct Tile {
    int top, left;
};

struct Schedule {
    int tile_m, tile_n, cluster_m, cluster_n, shares;
    int patches_down, patches_across;
    int band; // patches are taken down bands this high, which keeps a wave's operands in L2
    Divisor by_cluster_m, by_cluster_n, by_shares, by_band_patches, by_band, by_last_band;

    Schedule(const qv_hopper_plan &plan, int64_t m, int64_t n)
        : tile_m(plan.tile_m), tile_n(plan.tile_n), cluster_m(plan.cluster_m),
          cluster_n(plan.cluster_n), shares(plan.shares > 1 ? plan.shares : 1),
          patches_down(int(ceil_div(m, tile_m * cluster_m))),
          patches_across(int(ceil_div(n, tile_n * cluster_n))),
          band(BAND_ROWS / (tile_m * cluster_m)), by_cluster_m(cluster_m), by_cluster_n(cluster_n),
          by_shares(shares), by_band_patches(int64_t(band) * patches_across), by_band(band),
          by_last_band(patches_down % band) {}

    __host__ __device__ int cluster_size() const { return cluster_m * cluster_n; }
    __host__ __device__ int patches() const { return patches_down * patches_across; }
    __host__ __device__ int cluster_blocks() const { return cluster_size() * shares; }
    int blocks(int sm_count) const {
        if (shares > 1) return patches() * cluster_blocks();
        return int(min64(patches(), sm_count / cluster_size())) * cluster_size();
    }

    // This block's place in its cluster.
    __device__ int rank_m() const { return by_cluster_m.remainder(blockIdx.x); }
    __device__ int rank_n() const {
        return by_cluster_n.remainder(by_cluster_m.quotient(blockIdx.x));
    }
    __device__ int share() const { return by_shares.remainder(patches_of(blockIdx.x)); }

    // The rank in the cluster of the block that has this one's tile and that share.
    __device__ int rank_with(int share) const {
        return (share * cluster_n + rank_n()) * cluster_m + rank_m();
    }

    // Where a share of `count` things starts.
    __device__ int edge(int count, int share) const { return by_shares.quotient(count * share); }

    __device__ int patches_of(int blocks) const {
        return by_cluster_n.quotient(by_cluster_m.quotient(blocks));
    }
    __device__ int first_patch() const { return by_shares.quotient(patches_of(blockIdx.x)); }
    __device__ int patch_stride() const { return by_shares.quotient(patches_of(gridDim.x)); }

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
        const int band_top = by_band_patches.quotient(patch) * band;
        const int within = patch - band_top * patches_across;
        const Divisor &by_height = band_top + band <= patches_down ? by_band : by_last_band;
        return {((band_top + by_height.remainder(within)) * cluster_m + rank_m()) * tile_m,
                (by_height.quotient(within) * cluster_n + rank_n()) * tile_n};
    }
};
