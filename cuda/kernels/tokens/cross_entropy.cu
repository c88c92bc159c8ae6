// The cross-entropy loss of each row, their mean, and the gradient.
#include <float.h>

#include "kernels/common/activation.cuh"
#include "kernels/common/map_packs.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/tokens.h"

namespace {

constexpr int THREADS = 256, MOST_ROW_THREADS = 1024;

__global__ void count_rows(qv_cross_entropy_args args, int64_t *counted) {
    long long count = 0;
    for (int64_t row = threadIdx.x; row < args.rows; row += THREADS) {
        count += args.targets[row] != args.ignore_index;
    }
    count = reduce_block(count, Sum{});
    if (threadIdx.x == 0) *counted = count;
}

DEVICE float exponential(float logit, float largest) {
    return fast_exp2(__fmul_rn(logit - largest, LOG2_E));
}

// The kernel's shared memory. The gradient needs the logits again, and a vocabulary's row is gone
// from the L2 cache by then, so as many rounds as fit are kept after this.
struct WarpSums {
    float2 of_warp[MOST_ROW_THREADS / WARP];
};

// Values that are loaded one by one take a register each.
template <bool WHOLE>
constexpr int THREAD_ROUND_BYTES = WHOLE ? 64 : 32;

// A block's row. It goes in rounds, in each of which a thread has DEPTH packs in flight.
template <class T, bool WHOLE>
struct LogitRow {
    static constexpr int DEPTH = THREAD_ROUND_BYTES<WHOLE> / sizeof(T) / PACK;
    using Packs = Pack<T, PACK>[DEPTH];
    const T *logits;
    int64_t classes;
    WarpSums &shared;
    int kept_rounds;

    DEVICE int64_t rounds() const { return ceil_div(classes, blockDim.x * DEPTH * PACK); }

    // Where rows can't be aligned, a pack's values lie a warp apart, so that accesses coalesce.
    DEVICE int spacing() const { return WHOLE || classes % PACK == 0 ? 1 : WARP; }

    DEVICE int64_t column_of(int64_t round, int d) const {
        const int lane = threadIdx.x % WARP;
        return ((round * DEPTH + d) * blockDim.x + threadIdx.x - lane) * PACK +
               lane * (spacing() == 1 ? PACK : 1);
    }

    DEVICE int left_from(int64_t column) const { return int(min64(classes - column, PACK * WARP)); }

    DEVICE Pack<T, PACK> &kept(int64_t round, int d) const {
        return reinterpret_cast<Pack<T, PACK> *>(
            &shared + 1)[(int(round) * DEPTH + d) * blockDim.x + threadIdx.x];
    }

    // Past the row's end lies -infinity.
    DEVICE void load(int64_t round, Packs &packs) const {
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            const int64_t column = column_of(round, d);
            const int left = left_from(column);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                packs[d].values[i] = !WHOLE && i * spacing() < left ? logits[column + i * spacing()]
                                                                    : from_float<T>(-INFINITY);
            if (WHOLE && left > 0) packs[d] = load_pack<T, PACK>(logits + column);
        }
    }

    DEVICE void store(T *row, int64_t column, const Pack<float, PACK> &values) const {
        const Pack<T, PACK> pack = from_floats<T>(values);
        const int left = left_from(column);
        if (WHOLE && left > 0) store_pack(row + column, pack);
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            if (!WHOLE && i * spacing() < left) row[column + i * spacing()] = pack.values[i];
        }
    }

    // From each lane's greatest logit and the sum of its exponentials to the warp's.
    static DEVICE float2 join_lanes(float2 own) {
        const float largest = reduce_warp(own.x, Max{});
        return {largest, reduce_warp(__fmul_rn(own.y, exponential(own.x, largest)), Sum{})};
    }

    // The greatest logit, and the sum of the exponentials that are taken against it.
    DEVICE float2 measure() const {
        float largest = -FLT_MAX, sum = 0.0f;
        for (int64_t round = 0, count = rounds(); round < count; round++) {
            Packs packs;
            load(round, packs);
#pragma unroll
            for (int d = 0; d < DEPTH; d++) {
                if (round < kept_rounds) kept(round, d) = packs[d];
                const Pack<float, PACK> values = to_floats(packs[d]);
                const float before = largest;
                float own = 0.0f;
#pragma unroll
                for (float value : values.values) largest = fmaxf(largest, value);
#pragma unroll
                for (float value : values.values) own += exponential(value, largest);
                sum = fmaf(sum, exponential(before, largest), own);
            }
        }
        const float2 of_warp = join_lanes({largest, sum});
        const uint32_t lane = threadIdx.x % WARP;
        __syncthreads(); // the row before may still be reading
        if (lane == 0) shared.of_warp[threadIdx.x / WARP] = of_warp;
        __syncthreads();
        return join_lanes(lane < blockDim.x / WARP ? shared.of_warp[lane] : float2{-FLT_MAX, 0.0f});
    }

    // From the end back, as what was read last is the likeliest to be still cached.
    DEVICE void write_gradient(float2 softmax, int32_t target, float weight, T *grad) const {
        const float inverse = 1.0f / softmax.y;
        for (int64_t round = rounds() - 1; round >= 0; round--) {
            Packs packs;
            if (round >= kept_rounds) load(round, packs);
#pragma unroll
            for (int d = 0; d < DEPTH; d++) {
                const int64_t column = column_of(round, d);
                const uint64_t to_target = target - column;
                if (round < kept_rounds) packs[d] = kept(round, d);
                Pack<float, PACK> values = to_floats(packs[d]);
#pragma unroll
                for (float &value : values.values)
                    value = __fmul_rn(exponential(value, softmax.x), inverse);
                if (to_target < uint64_t(PACK * spacing())) {
#pragma unroll
                    for (int i = 0; i < PACK; i++)
                        values.values[i] -= float(int(to_target) == i * spacing());
                }
#pragma unroll
                for (float &value : values.values) value *= weight;
                store(grad, column, values);
            }
        }
    }

    DEVICE void fill(T *grad, float value) const {
        Pack<float, PACK> values;
#pragma unroll
        for (float &each : values.values) each = value;
        for (int64_t pack = 0, count = rounds() * DEPTH; pack < count; pack++)
            store(grad, column_of(pack / DEPTH, int(pack % DEPTH)), values);
    }
};

// The gradient may replace the logits. It is divided by *counted, if that is given.
template <class T, bool WHOLE>
__global__ void __launch_bounds__(MOST_ROW_THREADS, 1)
    score_rows(qv_cross_entropy_args args, const int64_t *counted, float *row_losses,
               int kept_rounds) {
    extern __shared__ __align__(16) uint8_t bytes[];
    let_next_kernel_start();
    wait_for_previous_kernel();
    for (int64_t index = blockIdx.x; index < args.rows; index += gridDim.x) {
        const int64_t first = index * args.classes;
        const LogitRow<T, WHOLE> row{static_cast<const T *>(args.logits) + first, args.classes,
                                     *reinterpret_cast<WarpSums *>(bytes), kept_rounds};
        T *grad = args.grad_logits ? static_cast<T *>(args.grad_logits) + first : nullptr;
        const int32_t target = args.targets[index];
        if (target == args.ignore_index || target < 0 || target >= args.classes) {
            const float result = target == args.ignore_index ? 0.0f : quiet_nan();
            if (threadIdx.x == 0) row_losses[index] = result;
            if (grad) row.fill(grad, result);
            continue;
        }
        const float chosen = to_float(row.logits[target]);
        const float2 softmax = row.measure();
        if (threadIdx.x == 0) row_losses[index] = logf(softmax.y) + (softmax.x - chosen);
        if (grad)
            row.write_gradient(softmax, target,
                               counted ? args.grad_scale / float(*counted) : args.grad_scale, grad);
    }
}

cudaError_t launch_rows(const qv_gpu *gpu, const qv_cross_entropy_args &args,
                        const int64_t *counted, float *row_losses) {
    constexpr int CLASSES_A_THREAD = 8 * PACK;
    const int threads =
        int(min64(round_up(args.classes / CLASSES_A_THREAD + 1, WARP), MOST_ROW_THREADS));
    const bool whole = packs_are_whole(args.classes, args.logits, args.grad_logits);
    const int64_t round_bytes =
        threads * (whole ? THREAD_ROUND_BYTES<true> : THREAD_ROUND_BYTES<false>);
    const int64_t wanted_bytes = args.grad_logits ? args.classes * dtype_bytes(args.dtype) : 0;
    const int kept_rounds = int(min64(ceil_div(wanted_bytes, round_bytes),
                                      (gpu->max_shared_bytes - sizeof(WarpSums)) / round_bytes));
    const Launch shape{strided_grid(args.rows), threads,
                       sizeof(WarpSums) + kept_rounds * round_bytes, true};
    return with_float_type(args.dtype, [&](auto type) {
        using T = decltype(type);
        return launch(gpu, shape, whole ? score_rows<T, true> : score_rows<T, false>, args, counted,
                      row_losses, kept_rounds);
    });
}

__global__ void average_rows(qv_cross_entropy_args args, const int64_t *counted,
                             const float *row_losses) {
    double sum = 0.0;
    for (int64_t row = threadIdx.x; row < args.rows; row += THREADS) sum += row_losses[row];
    sum = reduce_block(sum, Sum{});
    if (threadIdx.x == 0) *args.loss = float(sum / double(*counted));
}

} // namespace

QV_LAUNCHER qv_launch_cross_entropy(const qv_gpu *gpu, const qv_cross_entropy_args *args,
                                    int64_t *counted, float *row_losses) {
    QV_RETURN_ON_ERROR(launch(gpu, {1, THREADS}, count_rows, *args, counted));
    QV_RETURN_ON_ERROR(launch_rows(gpu, *args, counted, row_losses));
    return launch(gpu, {1, THREADS}, average_rows, *args, counted, row_losses);
}

QV_LAUNCHER qv_launch_row_losses(const qv_gpu *gpu, const qv_cross_entropy_args *args) {
    return launch_rows(gpu, *args, nullptr, args->loss);
}
