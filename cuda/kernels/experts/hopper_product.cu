// The grouped product with x in floats, on Hopper. wgmma multiplies a stage while the next is
// decoded.
#include "kernels/experts/decoding_tile.cuh"
#include "kernels/hopper/wgmma.cuh"

namespace {

static_assert(STAGE_ROW == ROW_BYTES && TILE_HALF == BOX_SIDE);

// Each of the two warp groups takes half of the rows.
template <class T, bool BACKWARD>
struct GroupMultiplier {
    int group;
    bool has_rows;
    float sums[TILE_SIDE / 2] = {};

    DEVICE GroupMultiplier(int rows)
        : group(__shfl_sync(ALL_LANES, threadIdx.x / (4 * WARP), 0)),
          has_rows(group * TILE_HALF < __shfl_sync(ALL_LANES, rows, 0)) {}

    DEVICE void publish() const { publish_to_tma(); }

    DEVICE void wait() {
        wgmma_wait<0>();
        pin_sums(sums);
    }

    DEVICE void multiply(const DecodedStage &stage) {
        if (!has_rows) return;
        const uint64_t x = tile_descriptor(shared_address(stage.x) + group * BOX_BYTES);
        const uint32_t weights = shared_address(stage.weights);
        wgmma_begin();
#pragma unroll
        for (int part = 0; part < ROW_BYTES / MMA_BYTES; part++) {
            const uint64_t b =
                BACKWARD ? boxes_descriptor(weights) + part * (MMA_BYTES / 2 * ROW_BYTES >> 4)
                         : tile_descriptor(weights) + part * (MMA_BYTES >> 4);
            wgmma<T, BACKWARD>(sums, x + part * (MMA_BYTES >> 4), b);
        }
        wgmma_commit();
    }

    template <class Body>
    DEVICE void for_each_pair(int half, Body body) const {
        if (half != group) return;
        const int lane = threadIdx.x % WARP, top = threadIdx.x / WARP * 16 + lane / 4;
#pragma unroll
        for (int i = 0; i < TILE_SIDE / 4; i++)
            body(top + i % 2 * 8, i / 2 * 8 + lane % 4 * 2, sums[2 * i], sums[2 * i + 1]);
    }
};

template <class T, bool BACKWARD>
__global__ void __launch_bounds__(TILE_THREADS, 2)
    hopper_product(const __grid_constant__ qv_grouped_job job, int across) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    run_decoding_tile<T, BACKWARD, GroupMultiplier<T, BACKWARD>>(job, across);
#endif
}

} // namespace

QV_LAUNCHER qv_launch_grouped_hopper_floats(const qv_gpu *gpu, const qv_grouped_job *job) {
    return with_16_bit_type(job->args.x_dtype, [&](auto type) {
        using T = decltype(type);
        return launch_decoding_tiles(
            gpu, *job, job->args.backward ? hopper_product<T, true> : hopper_product<T, false>);
    });
}
