// Few rows times a foreign weight, or its transpose, in f32 and without a copy of the weight.
#include "kernels/common/epilogue.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/fourbit/foreign_weight.cuh"

namespace {

constexpr int ROWS = 8; // of a block

// A block takes FEATURES lines of the weight, and its threads share out k.
constexpr int FEATURES = WARP / ROWS, LAYER_WARPS = 4;

template <bool WHOLE>
__global__ void __launch_bounds__(LAYER_WARPS *WARP)
    plain_layer(const __grid_constant__ qv_foreign_layer layer) {
    __shared__ float table[QV_FOURBIT_CODES], of_warp[LAYER_WARPS][WARP];
    const qv_foreign_weight &weight = layer.weight;
    const int64_t k = weight.k, top = blockIdx.y * ROWS;
    share_table(weight.fourbit, table);
    for (int64_t first = int64_t(blockIdx.x) * FEATURES; first < weight.n;
         first += int64_t(gridDim.x) * FEATURES) {
        __syncthreads();
        float sums[ROWS * FEATURES] = {};
#pragma unroll 1
        for (int64_t at = threadIdx.x * PACK; at < k; at += LAYER_WARPS * WARP * PACK) {
            Floats lines[FEATURES];
#pragma unroll
            for (int f = 0; f < FEATURES; f++) {
                const int64_t line = min64(first + f, weight.n - 1);
                lines[f] = load_weights(weight, table, line * k + at, k - at, WHOLE);
            }
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                if (top + r >= layer.m) break;
                const Floats x =
                    load_floats(layer.x, layer.dtype, (top + r) * k + at, k - at, WHOLE);
#pragma unroll
                for (int i = 0; i < FEATURES * PACK; i++) {
                    sums[r * FEATURES + i / PACK] +=
                        x.values[i % PACK] * lines[i / PACK].values[i % PACK];
                }
            }
        }
#pragma unroll
        for (int i = 0; i < ROWS * FEATURES; i++) {
            if (top + i / FEATURES >= layer.m) break;
            const float sum = reduce_warp(sums[i], Sum{});
            if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP][i] = sum;
        }
        __syncthreads();
        const int64_t row = top + threadIdx.x / FEATURES, feature = first + threadIdx.x % FEATURES;
        if (threadIdx.x >= WARP || row >= layer.m || feature >= weight.n) continue;
        const qv_layer_output &output = layer.output;
        float z = 0.0f;
        for (const auto &parts : of_warp) z += parts[threadIdx.x];
        z = rounded_to(layer.dtype, z + bias_of(output, feature));
        if (output.z) store_float(output.z, layer.dtype, row * weight.n + feature, z);
        store_float(output.y, layer.dtype, row * weight.n + feature,
                    activate(output.activation, Pack<float, 1>{z}).values[0]);
    }
}

// A block takes COLUMNS columns of the weight, and its threads share out the lines.
constexpr int COLUMNS = 32, LINE_LANES = COLUMNS / PACK, GRADIENT_WARPS = 16;

template <bool WHOLE>
__global__ void __launch_bounds__(GRADIENT_WARPS *WARP)
    plain_gradient(const __grid_constant__ qv_foreign_gradient job) {
    __shared__ float table[QV_FOURBIT_CODES], of_warp[GRADIENT_WARPS][ROWS * COLUMNS];
    const qv_foreign_weight &weight = job.weight;
    const int64_t k = weight.k, top = blockIdx.y * ROWS;
    share_table(weight.fourbit, table);
    for (int64_t left = int64_t(blockIdx.x) * COLUMNS; left < k;
         left += int64_t(gridDim.x) * COLUMNS) {
        __syncthreads();
        const int64_t at = left + threadIdx.x % LINE_LANES * PACK;
        float sums[ROWS * PACK] = {};
#pragma unroll 1
        for (int64_t line = threadIdx.x / LINE_LANES; line < weight.n;
             line += GRADIENT_WARPS * WARP / LINE_LANES) {
            float grads[ROWS];
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                grads[r] =
                    load_float(job.grad_z, job.dtype, min64(top + r, job.m - 1) * weight.n + line);
            }
            const Floats values = load_weights(weight, table, line * k + at, k - at, WHOLE);
#pragma unroll
            for (int i = 0; i < ROWS * PACK; i++)
                sums[i] += grads[i / PACK] * values.values[i % PACK];
        }
#pragma unroll
        for (int i = 0; i < ROWS * PACK; i++) {
#pragma unroll
            for (int distance = LINE_LANES; distance < WARP; distance *= 2)
                sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
            if (const int lane = threadIdx.x % WARP; lane < LINE_LANES)
                of_warp[threadIdx.x / WARP][i / PACK * COLUMNS + lane * PACK + i % PACK] = sums[i];
        }
        __syncthreads();
        const int64_t row = top + threadIdx.x / COLUMNS, column = left + threadIdx.x % COLUMNS;
        if (threadIdx.x >= ROWS * COLUMNS || row >= job.m || column >= k) continue;
        float sum = 0.0f;
        for (const auto &parts : of_warp) sum += parts[threadIdx.x];
        store_float(job.grad_x, job.dtype, row * k + column, sum);
    }
}

} // namespace

QV_LAUNCHER qv_launch_plain_foreign_layer(const qv_gpu *gpu, const qv_foreign_layer *layer) {
    const dim3 grid(strided_grid(ceil_div(layer->weight.n, FEATURES)), ceil_div(layer->m, ROWS));
    const bool whole = has_whole_packs(layer->weight) && is_aligned(layer->x, 16);
    return launch(gpu, {grid, LAYER_WARPS * WARP}, whole ? plain_layer<true> : plain_layer<false>,
                  *layer);
}

QV_LAUNCHER qv_launch_plain_foreign_gradient(const qv_gpu *gpu, const qv_foreign_gradient *job) {
    const dim3 grid(strided_grid(ceil_div(job->weight.k, COLUMNS)), ceil_div(job->m, ROWS));
    return launch(gpu, {grid, GRADIENT_WARPS * WARP},
                  has_whole_packs(job->weight) ? plain_gradient<true> : plain_gradient<false>,
                  *job);
}
