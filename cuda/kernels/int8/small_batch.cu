// weight_only for small batches, at the speed that the weights can be read.
//
// The weights go from memory straight into registers and are the MMA's wide (16-row) operand; x is
// its narrow one. A lane takes 16 neighbouring codes of a row, which isn't the MMA's order of k,
// but any order does as long as x follows it. A block's warps share out k and add up at the end.
#include "kernels/common/epilogue.cuh"
#include "kernels/common/int8_codes.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/widen.cuh"
#include "kernels/mma/instructions.cuh"
#include "kernels/mma/launchers.h"

namespace {

constexpr int MAX_WARPS = 16;
constexpr int STEP = 64; // columns that one load of a warp covers

// A block takes 16 WEIGHT_TILES features against 8 X_TILES rows; a warp, STEPS steps at a time.
template <class T, int X_TILES, int WEIGHT_TILES, int STEPS>
__global__ void __launch_bounds__(MAX_WARPS *WARP)
    small_batch(const __grid_constant__ qv_int8_linear_args args, int prefetch_bytes,
                const float *narrowing_units) {
    constexpr int FEATURES = 16 * WEIGHT_TILES, PITCH = FEATURES + 4, ROWS = 8 * X_TILES;
    extern __shared__ float of_warp[]; // [warps][ROWS][PITCH]
    const qv_int8_layer &layer = args.layer;
    const int warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    const int line = threadIdx.x % WARP / 4, quarter = threadIdx.x % 4;
    const int64_t first_feature = int64_t(blockIdx.x) * FEATURES;
    const int k = int(layer.k), stride = warps * STEPS * STEP;

    const int8_t *rows[2 * WEIGHT_TILES];
#pragma unroll
    for (int r = 0; r < 2 * WEIGHT_TILES; r++) {
        rows[r] = layer.codes + min64(first_feature + 8 * r + line, layer.n - 1) * k;
    }
    const T *x = static_cast<const T *>(args.x) + int64_t(line) * k;
    float sums[X_TILES][WEIGHT_TILES][4] = {};
    Codes codes[STEPS][2 * WEIGHT_TILES];
    const auto fetch = [&](int step, int at) {
#pragma unroll
        for (int r = 0; r < 2 * WEIGHT_TILES; r++)
            codes[step][r] = stream_codes(rows[r] + at, at < k);
    };

    let_next_kernel_start();
    if (prefetch_bytes > 0 && threadIdx.x < min64(FEATURES, layer.n - first_feature)) {
        prefetch_to_l2(layer.codes + (first_feature + threadIdx.x) * k, prefetch_bytes);
    }
    wait_for_previous_kernel();

    // A warp's steps come in pairs, so that it asks for whole 128-byte lines.
    const auto column_of = [&](int step) {
        return (step / 2 * warps + warp) * 2 * STEP + step % 2 * STEP + quarter * 16;
    };
#pragma unroll
    for (int s = 0; s < STEPS; s++) fetch(s, column_of(s));
    const int64_t feature = min64(first_feature + threadIdx.x % FEATURES, layer.n - 1);
    const float scale = layer.scales[feature], bias = bias_of(args.output, feature);

    for (int start = 0; start < k; start += stride) {
#pragma unroll
        for (int pair = 0; pair < STEPS; pair += 2) {
            Pack<uint32_t, 8> inputs[2][X_TILES];
#pragma unroll
            for (int i = 0; i < 2 * X_TILES; i++) {
                const int at = start + column_of(pair + i / X_TILES), tile = i % X_TILES;
                inputs[i / X_TILES][tile] = load_pack<uint32_t, 8>(
                    reinterpret_cast<const uint32_t *>(x + int64_t(8 * tile) * k + at),
                    at < k && 8 * tile + line < layer.m, true);
            }
#pragma unroll
            for (int s = 0; s < 2; s++) {
#pragma unroll
                for (int i = 0; i < 4 * WEIGHT_TILES; i++) {
                    const int word = i / WEIGHT_TILES, w = i % WEIGHT_TILES;
                    const WidenedCodes upper = widen_codes<T>(codes[pair + s][2 * w].values[word]);
                    const WidenedCodes lower =
                        widen_codes<T>(codes[pair + s][2 * w + 1].values[word]);
                    const uint32_t weights[4] = {upper.low, lower.low, upper.high, lower.high};
#pragma unroll
                    for (int t = 0; t < X_TILES; t++)
                        mma<T>(sums[t][w], weights, inputs[s][t].values + 2 * word);
                }
            }
            fetch(pair, start + stride + column_of(pair));
            fetch(pair + 1, start + stride + column_of(pair + 1));
        }
    }

#pragma unroll
    for (int i = 0; i < X_TILES * WEIGHT_TILES * 4; i++) {
        const int t = i / 4 / WEIGHT_TILES, w = i / 4 % WEIGHT_TILES, c = i % 4;
        of_warp[(warp * ROWS + 8 * t + 2 * quarter + c % 2) * PITCH + 16 * w + 8 * (c / 2) + line] =
            sums[t][w][c];
    }
    __syncthreads();
    if (first_feature + threadIdx.x % FEATURES >= layer.n) return;
    for (int row = threadIdx.x / FEATURES; row < layer.m; row += blockDim.x / FEATURES) {
        float sum = 0.0f;
        for (int other = 0; other < warps; other++)
            sum += of_warp[(other * ROWS + row) * PITCH + threadIdx.x % FEATURES];
        const int64_t index = row * layer.n + feature;
        if (std::is_same_v<T, f16> && narrowing_units) {
            store_output<bf16>(args.output, index,
                               weight_only_z(sum * narrowing_units[row], code_step(scale), bias));
        } else {
            store_output<T>(args.output, index, weight_only_z(sum, code_step(scale), bias));
        }
    }
}

template <class T, int X_TILES, int WEIGHT_TILES, int STEPS>
cudaError_t launch_tiles(const qv_gpu *gpu, const qv_int8_linear_args &args,
                         const float *narrowing_units) {
    constexpr int FEATURES = 16 * WEIGHT_TILES;
    constexpr size_t WARP_BYTES = 8 * X_TILES * (FEATURES + 4) * sizeof(float);
    static_assert(MAX_WARPS * WARP_BYTES <= DEFAULT_SHARED_BYTES);
    const qv_int8_layer &layer = args.layer;
    const int64_t blocks = ceil_div(layer.n, FEATURES);
    // As many warps as let all blocks run at once, and as k has work for.
    int warps = MAX_WARPS;
    const int64_t resident_warps = int64_t(gpu->sm_count) * warps;
    while (warps > 2 && (blocks * warps > resident_warps || warps * STEP >= layer.k)) warps /= 2;

    const int64_t prefetch_bytes = min64(layer.k, EARLY_WEIGHT_BYTES / layer.n / 128 * 128);
    return launch(gpu, {dim3(blocks), warps * WARP, warps * WARP_BYTES, true},
                  small_batch<T, X_TILES, WEIGHT_TILES, STEPS>, args, int(prefetch_bytes),
                  narrowing_units);
}

template <class T>
cudaError_t launch_rows(const qv_gpu *gpu, const qv_int8_linear_args &args,
                        const float *narrowing_units) {
    if (args.layer.m <= 8) return launch_tiles<T, 1, 1, 8>(gpu, args, narrowing_units);
    return launch_tiles<T, 2, 2, 2>(gpu, args, narrowing_units);
}

} // namespace

QV_LAUNCHER qv_launch_small_batch(const qv_gpu *gpu, const qv_int8_linear_args *args) {
    return with_16_bit_type(args->layer.dtype, [&](auto type) {
        return launch_rows<decltype(type)>(gpu, *args, nullptr);
    });
}

QV_LAUNCHER qv_launch_turing_small_batch(const qv_gpu *gpu, const qv_batch_job *job) {
    return launch_rows<f16>(gpu, job->args, job->narrowing_units);
}
