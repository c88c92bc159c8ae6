// Attention's backward pass on mma.sync. The tiles fit 99 kB of shared memory, or Turing's 64.
#include "kernels/transformer/tiled_backward.cuh"

namespace {

template <class T, int HEAD_WIDTH, bool TURING>
struct MmaCores {
    using Element = T;
    using Sums = float[4];
    static constexpr int WIDTH = HEAD_WIDTH, OWN_ROWS = TURING ? 64 : 128, TEAM_ROWS = 16;
    // As many as there are registers for. Turing spends some on turning bf16 into f16.
    static constexpr int OTHER_ROWS = (TURING && std::is_same_v<T, bf16> ? 32 : 64) * 64 / WIDTH;
    static constexpr int STAGES = TURING ? 1 : 2;
    static constexpr bool ASYNCHRONOUS = false;
    using OwnTile = SwizzledTile<OWN_ROWS, WIDTH>;
    using OtherTile = SwizzledTile<OTHER_ROWS, WIDTH>;

    static DEVICE void publish_tiles() {}

    // Where a lane's row lies 16 rows further down and 16 elements further on, so many times each.
    // Tiles are aligned, so the swizzle is one instruction and needs no register for each step.
    template <class Tile>
    static DEVICE uint32_t moved(uint32_t address, int down, int across) {
        return (address ^ across % 4 * 32) + Tile::offset(16 * down, across / 4 * 8);
    }

    static DEVICE void multiply(float (&sums)[OTHER_ROWS / 2], uint32_t own, uint32_t other) {
        const uint32_t lane = threadIdx.x % WARP;
        own += OwnTile::offset(threadIdx.x / WARP * 16 + lane % 16, lane / 16);
        other += OtherTile::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
        for (float &sum : sums) sum = 0.0f;
#pragma unroll
        for (int step = 0; step < WIDTH / 16; step++) {
            uint32_t words[4], b[4];
            load_matrices(words, moved<OwnTile>(own, 0, step));
            const MmaLeft<T, TURING> a(words);
#pragma unroll
            for (int down = 0; down < OTHER_ROWS / 16; down++) {
                load_matrices(b, moved<OtherTile>(other, down, step));
                mma(reinterpret_cast<Sums &>(sums[8 * down]), a, b);
                mma(reinterpret_cast<Sums &>(sums[8 * down + 4]), a, b + 2);
            }
        }
    }

    static DEVICE void add_rows(float (&sums)[WIDTH / 2],
                                const uint32_t (&factors)[OTHER_ROWS / 16][4], uint32_t other) {
        other += OtherTile::offset(threadIdx.x % 16, threadIdx.x % WARP / 16);
        MmaLeft<T, TURING> a;
#pragma unroll
        for (int i = 0; i < OTHER_ROWS / 16 * (WIDTH / 16); i++) {
            const int step = i / (WIDTH / 16), across = i % (WIDTH / 16);
            if (across == 0) a = MmaLeft<T, TURING>(factors[step]);
            uint32_t b[4];
            load_transposed_matrices(b, moved<OtherTile>(other, step, across));
            mma(reinterpret_cast<Sums &>(sums[8 * across]), a, b);
            mma(reinterpret_cast<Sums &>(sums[8 * across + 4]), a, b + 2);
        }
    }

    template <int, int COUNT>
    static DEVICE void finish(float (&)[COUNT]) {}
};

template <class T, int WIDTH, bool TURING>
__global__ void __launch_bounds__(TURING ? 4 * WARP : 8 * WARP, 1)
    mma_attention_backward(const __grid_constant__ qv_attention_backward_job job) {
    if constexpr (TURING || !COMPILING_FOR_TURING)
        run_tiled_backward<MmaCores<T, WIDTH, TURING>>(job);
}

template <class T, bool TURING>
cudaError_t launch_mma(const qv_gpu *gpu, const qv_attention_backward_job &job) {
    if (job.args.forward.head_size <= 64)
        return launch_tiled_backward<MmaCores<T, 64, TURING>>(
            gpu, job, mma_attention_backward<T, 64, TURING>);
    return launch_tiled_backward<MmaCores<T, 128, TURING>>(gpu, job,
                                                           mma_attention_backward<T, 128, TURING>);
}

} // namespace

QV_LAUNCHER qv_launch_turing_attention_backward(const qv_gpu *gpu,
                                                const qv_attention_backward_job *job) {
    return with_16_bit_type(job->args.forward.dtype,
                            [&](auto type) { return launch_mma<decltype(type), true>(gpu, *job); });
}

QV_LAUNCHER qv_launch_ampere_attention_backward(const qv_gpu *gpu,
                                                const qv_attention_backward_job *job) {
    return with_16_bit_type(job->args.forward.dtype, [&](auto type) {
        return launch_mma<decltype(type), false>(gpu, *job);
    });
}
