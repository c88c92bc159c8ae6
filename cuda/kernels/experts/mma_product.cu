// The grouped product with x in floats, on mma.sync.
#include "kernels/experts/decoding_tile.cuh"

namespace {

// The warps lie 2 by 4. They take turns at the rows, 16 at a time, so that a short tile leaves all
// of them equally little to do.
template <class T, bool BACKWARD>
struct WarpMultiplier {
    static constexpr int DOWN = 4, ACROSS = 4;
    int rows;
    float sums[DOWN][ACROSS][4] = {};

    DEVICE WarpMultiplier(int rows) : rows(rows) {}
    static DEVICE int top(int down) { return 32 * down + threadIdx.x / (4 * WARP) * 16; }
    static DEVICE int left() { return threadIdx.x / WARP % 4 * 32; }
    DEVICE void publish() const {}
    DEVICE void wait() const {}

    // For 16 columns of the result.
    static DEVICE void load_weights(uint32_t (&words)[4], uint32_t weights, int column, int step) {
        const int lane = threadIdx.x % WARP;
        if constexpr (BACKWARD) {
            const int row = column / TILE_HALF * TILE_HALF + 16 * step + lane % 16;
            load_transposed_matrices(
                words, weights + swizzled<STAGE_ROW>(row, column % TILE_HALF / 8 + lane / 16));
        } else {
            const int row = column + lane % 8 + lane / 16 * 8;
            load_matrices(words,
                          weights + (swizzled<STAGE_ROW>(row, lane / 8 % 2) ^ step * STEP_BYTES));
        }
    }

    DEVICE void multiply(const DecodedStage &stage) {
        const int lane = threadIdx.x % WARP;
#pragma unroll(COMPILING_FOR_TURING ? 1 : STAGE_ROW / STEP_BYTES)
        for (int step = 0; step < STAGE_ROW / STEP_BYTES; step++) {
            uint32_t words[4];
            MmaRight<T> b[ACROSS];
#pragma unroll
            for (int i = 0; i < ACROSS; i += 2) {
                load_weights(words, shared_address(stage.weights), left() + 8 * i, step);
                b[i] = MmaRight<T>(words), b[i + 1] = MmaRight<T>(words + 2);
            }
            const uint32_t x =
                shared_address(stage.x) +
                (swizzled<STAGE_ROW>(top(0) + lane % 16, lane / 16) ^ step * STEP_BYTES);
#pragma unroll
            for (int down = 0; down < DOWN; down++) {
                if (top(down) >= rows) break;
                load_matrices(words, x + 32 * down * STAGE_ROW);
                const MmaLeft<T> a(words);
#pragma unroll
                for (int i = 0; i < ACROSS; i++) mma(sums[down][i], a, b[i]);
            }
        }
    }

    template <class Body>
    DEVICE void for_each_pair(int half, Body body) const {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < DOWN * ACROSS; i++) {
            const int down = 2 * half + i / 2 / ACROSS, across = i / 2 % ACROSS;
            const float *pair = sums[down][across] + i % 2 * 2;
            body(top(down) + i % 2 * 8 + lane / 4, left() + 8 * across + lane % 4 * 2, pair[0],
                 pair[1]);
        }
    }
};

// Only the data centres' GPUs have shared memory for two blocks.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int BLOCKS_AN_SM = 2;
#else
constexpr int BLOCKS_AN_SM = 1;
#endif

template <class T, bool BACKWARD>
__global__ void __launch_bounds__(TILE_THREADS, BLOCKS_AN_SM)
    mma_product(const __grid_constant__ qv_grouped_job job, int across) {
    run_decoding_tile<T, BACKWARD, WarpMultiplier<T, BACKWARD>>(job, across);
}

} // namespace

QV_LAUNCHER qv_launch_grouped_mma_floats(const qv_gpu *gpu, const qv_grouped_job *job) {
    return with_16_bit_type(job->args.x_dtype, [&](auto type) {
        using T = decltype(type);
        return launch_decoding_tiles(
            gpu, *job, job->args.backward ? mma_product<T, true> : mma_product<T, false>);
    });
}
