// The cross-entropy loss of each row, their mean, and the gradient.
#include <float.h>

#include "kernels/common/activation.cuh"
#include "kernels/common/map_packs.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/tokens.h"

namespace {

constexpr int MOST_ROW_THREADS = 1024;

DEVICE float exponential(float logit, float largest) {
    return fast_exp2(__fmul_rn(logit - largest, LOG2_E));
}

// A block's row. It goes in rounds, in each of which a thread has DEPTH loads in flight.
template <class T, bool WHOLE>
struct LogitRow {
    static constexpr int DEPTH = 8 / sizeof(T);
    const T *logits;
    int64_t classes;

    DEVICE int64_t rounds() const { return ceil_div(classes, blockDim.x * DEPTH * PACK); }

    // Calls body(column, values) for each of the thread's packs. Past the end lies -infinity.
    template <class Body>
    DEVICE void for_each_pack(int64_t round, Body body) const {
        const int64_t first = (round * DEPTH * blockDim.x + threadIdx.x) * PACK;
        Pack<T, PACK> packs[DEPTH];
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            const int64_t column = first + d * blockDim.x * PACK;
            packs[d] = load_pack<T, PACK>(logits + column, classes - column, WHOLE);
        }
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            const int64_t column = first + d * blockDim.x * PACK;
            Pack<float, PACK> values = to_floats(packs[d]);
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                if (!WHOLE && i >= classes - column) values.values[i] = -INFINITY;
            }
            if (column < classes) body(column, values);
        }
    }

    // The greatest logit, and the sum of the exponentials that are taken against it.
    DEVICE float2 measure() const {
        float largest = -FLT_MAX, sum = 0.0f;
        for (int64_t round = 0, count = rounds(); round < count; round++) {
            for_each_pack(round, [&](int64_t, const Pack<float, PACK> &values) {
                const float before = largest;
                float own = 0.0f;
#pragma unroll
                for (float value : values.values) largest = fmaxf(largest, value);
#pragma unroll
                for (float value : values.values) own += exponential(value, largest);
                sum = fmaf(sum, exponential(before, largest), own);
            });
        }
        const float of_row = reduce_block(largest, Max{});
        return {of_row, reduce_block(__fmul_rn(sum, exponential(largest, of_row)), Sum{})};
    }

    // From the end back, as what was read last is the likeliest to be still cached.
    DEVICE void write_gradient(float2 softmax, int32_t target, float weight, T *grad) const {
        const float inverse = 1.0f / softmax.y;
        for (int64_t round = rounds() - 1; round >= 0; round--) {
            for_each_pack(round, [&](int64_t column, Pack<float, PACK> values) {
                const int chosen = target / PACK == column / PACK ? target % PACK : -1;
#pragma unroll
                for (int i = 0; i < PACK; i++)
                    values.values[i] = weight * fmaf(exponential(values.values[i], softmax.x),
                                                     inverse, i == chosen ? -1.0f : 0.0f);
                store_pack(grad + column, from_floats<T>(values), classes - column, WHOLE);
            });
        }
    }

    DEVICE void fill(T *grad, float value) const {
        Pack<T, PACK> pack;
#pragma unroll
        for (T &each : pack.values) each = from_float<T>(value);
        for (int64_t column = threadIdx.x * PACK; column < classes; column += blockDim.x * PACK)
            store_pack(grad + column, pack, classes - column, WHOLE);
    }
};

// The gradient may replace the logits. It is divided by *counted, if that is given.
template <class T, bool WHOLE>
__global__ void __launch_bounds__(MOST_ROW_THREADS, 1)
    score_rows(qv_cross_entropy_args args, const int64_t *counted, float *row_losses) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    for (int64_t index = blockIdx.x; index < args.rows; index += gridDim.x) {
        const int64_t first = index * args.classes;
        const LogitRow<T, WHOLE> row{static_cast<const T *>(args.logits) + first, args.classes};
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
    const int64_t threads = round_up(args.classes / CLASSES_A_THREAD + 1, WARP);
    const Launch shape{strided_grid(args.rows), int(min64(threads, MOST_ROW_THREADS)), 0, true};
    const bool whole = packs_are_whole(args.classes, args.logits, args.grad_logits);
    return with_float_type(args.dtype, [&](auto type) {
        using T = decltype(type);
        return launch(gpu, shape, whole ? score_rows<T, true> : score_rows<T, false>, args, counted,
                      row_losses);
    });
}

} // namespace

QV_LAUNCHER qv_launch_row_losses(const qv_gpu *gpu, const qv_cross_entropy_args *args) {
    return launch_rows(gpu, *args, nullptr, args->loss);
}
