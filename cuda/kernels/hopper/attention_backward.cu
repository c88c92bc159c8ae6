// Attention's backward pass on Hopper: two warp groups of 64 own rows each share the other tiles.
#include "kernels/hopper/wgmma.cuh"
#include "kernels/transformer/tiled_backward.cuh"

namespace {

template <class T, int HEAD_WIDTH>
struct WgmmaCores {
    using Element = T;
    static constexpr int WIDTH = HEAD_WIDTH, OWN_ROWS = 128, TEAM_ROWS = 64, OTHER_ROWS = 64;
    static constexpr int STAGES = 4;
    static constexpr bool ASYNCHRONOUS = true;

    static DEVICE void publish_tiles() { publish_to_tma(); }

    // As wgmma, but the product replaces the sums.
    static DEVICE void first_step(float (&sums)[32], uint64_t a, uint64_t b) {
        constexpr bool B_IN_BOXES = false;
        if constexpr (std::is_same_v<T, f16>) {
            WGMMA("m64n64k16.f32.f16.f16", "{" NAMES_32 "}, %32, %33, 0, 1, 1, 0, %34",
                  SUMS_32("=f", 0));
        } else {
            WGMMA("m64n64k16.f32.bf16.bf16", "{" NAMES_32 "}, %32, %33, 0, 1, 1, 0, %34",
                  SUMS_32("=f", 0));
        }
    }

    // What a descriptor of a tile with so many rows gains for each step along the heads.
    static DEVICE int offset(int step, int rows) {
        return (step / 4 * rows * ROW_BYTES + step % 4 * MMA_BYTES) >> 4;
    }

    static DEVICE void multiply(float (&sums)[OTHER_ROWS / 2], uint32_t own, uint32_t other) {
        const uint32_t team = __shfl_sync(ALL_LANES, threadIdx.x / (4 * WARP), 0);
        const uint64_t a = tile_descriptor(own + team * TEAM_ROWS * ROW_BYTES);
        const uint64_t b = tile_descriptor(other);
        wgmma_begin();
        first_step(sums, a, b);
#pragma unroll
        for (int step = 1; step < WIDTH / 16; step++)
            wgmma<T, false>(sums, a + offset(step, OWN_ROWS), b + offset(step, OTHER_ROWS));
        wgmma_commit();
    }

    static DEVICE void add_rows(float (&sums)[WIDTH / 2], uint32_t (&factors)[OTHER_ROWS / 16][4],
                                uint32_t other) {
        const uint64_t b = boxes_descriptor(other, OTHER_ROWS * ROW_BYTES);
#pragma unroll
        for (auto &words : factors) pin_sums(words);
        pin_sums(sums);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < OTHER_ROWS / 16; step++)
            wgmma<T, true>(sums, factors[step], b + (step * 16 * ROW_BYTES >> 4));
        wgmma_commit();
    }

    template <int STILL_RUNNING, int COUNT>
    static DEVICE void finish(float (&sums)[COUNT]) {
        wgmma_wait<STILL_RUNNING>();
        pin_sums(sums);
    }
};

template <class T, int WIDTH>
__global__ void __launch_bounds__(8 * WARP, 1)
    hopper_attention_backward(const __grid_constant__ qv_attention_backward_job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    run_tiled_backward<WgmmaCores<T, WIDTH>>(job);
#endif
}

template <class T, int WIDTH>
cudaError_t launch_width(const qv_gpu *gpu, const qv_attention_backward_job &job) {
    return launch_tiled_backward<WgmmaCores<T, WIDTH>>(gpu, job,
                                                       hopper_attention_backward<T, WIDTH>);
}

} // namespace

QV_LAUNCHER qv_launch_hopper_attention_backward(const qv_gpu *gpu,
                                                const qv_attention_backward_job *job) {
    return with_16_bit_type(job->args.forward.dtype, [&](auto type) {
        return job->args.forward.head_size <= 64 ? launch_width<decltype(type), 64>(gpu, *job)
                                                 : launch_width<decltype(type), 128>(gpu, *job);
    });
}
