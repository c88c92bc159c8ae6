// All of an optimizer step but its elements' rule: the list's upload, norms, clipping and trust.
#include "kernels/optimizer.h"

#include <cstring>

#include "backend/step_clipping.h"
#include "kernels/blocks/tile.cuh"
#include "kernels/common/reduce.cuh"

namespace {

// A launch costs the host more the larger its parameters, which may take 32,764 bytes in all.
constexpr size_t SMALL_PARCEL = 2048, LARGE_PARCEL = 32736;

template <size_t BYTES>
struct Parcel {
    uint4 pieces[BYTES / sizeof(uint4)];
};

template <size_t BYTES>
__global__ void unpack(uint4 *destination, int pieces,
                       const __grid_constant__ Parcel<BYTES> parcel) {
    const int i = blockIdx.x * WARP + threadIdx.x;
    if (i < pieces) destination[i] = parcel.pieces[i];
}

template <size_t BYTES>
cudaError_t send(const qv_gpu *gpu, const char *source, char *destination, size_t bytes) {
    Parcel<BYTES> parcel{};
    std::memcpy(&parcel, source, bytes);
    const int pieces = int(bytes / sizeof(uint4));
    return launch(gpu, {unsigned(ceil_div(pieces, WARP)), WARP}, unpack<BYTES>,
                  reinterpret_cast<uint4 *>(destination), pieces, parcel);
}

// The last tensor that starts at or before `tile`, which passes over empty ones.
__device__ uint32_t tensor_of_tile(const qv_step_plan &plan, uint32_t tile) {
    uint32_t low = 0, high = plan.tensor_count;
    while (high - low > 1) {
        const uint32_t middle = low + (high - low) / 2;
        (plan.first_tiles[middle] <= tile ? low : high) = middle;
    }
    return low;
}

// A warp's sum of (factor x)^2 over a tile. With `omitted`, x is a gradient: squares that
// aren't finite go to that thread's `left_out` instead, and a NaN or Inf to its `overflow`.
template <class T>
__device__ double sum_tile_squares(const T *tile, uint32_t length, float factor,
                                   qv_squares *omitted) {
    double sum = 0.0;
#pragma unroll 1
    for (uint32_t thread = threadIdx.x % WARP; thread / WARP * WARP_VALUES < length;
         thread += WARP) {
        const Place<RUN_OF<T>> place(thread, WARP_VALUES);
        Held<T> x;
        x.load(tile, place, length);
        float part = 0.0f;
#pragma unroll
        for (int i = 0; i < HELD; i++) part = fmaf(factor * x[i], factor * x[i], part);
        if (part <= FLT_MAX) {
            sum += part;
            continue;
        }
#pragma unroll 1
        for (int i = 0; i < HELD && place.of(i) < length; i++) {
            const float value = to_float(tile[place.of(i)]);
            const float square = (factor * value) * (factor * value);
            if (!omitted) {
                sum += double(value) * value;
            } else if (square <= FLT_MAX) {
                sum += square;
            } else {
                omitted->left_out += square;
                if (!isfinite(value)) omitted->overflow = 1.0f;
            }
        }
    }
    return reduce_warp(sum, Sum{});
}

__device__ double sum_tile_squares(const qv_step_tensor &tensor, const void *array, int64_t offset,
                                   float factor, qv_squares *omitted) {
    const auto sum = [&](auto type) {
        return sum_tile_squares(static_cast<const decltype(type) *>(array) + offset,
                                tile_length(tensor.count, offset), factor, omitted);
    };
    if (tensor.dtype == QV_F32) return sum(float{});
    return tensor.dtype == QV_F16 ? sum(f16{}) : sum(bf16{});
}

// A warp a tile.
__global__ void __launch_bounds__(THREADS) measure_tiles(const qv_step_plan plan) {
    const uint32_t tile = blockIdx.x * WARPS + threadIdx.x / WARP;
    if (tile >= plan.tile_count) return;
    const uint32_t index = tensor_of_tile(plan, tile);
    const qv_step_tensor &tensor = plan.tensors[index];
    const int64_t offset = int64_t(tile - plan.first_tiles[index]) * TILE;

    qv_squares squares{};
    if (qv_measures_gradient(plan.part, &tensor)) {
        squares.other = sum_tile_squares(tensor, tensor.grad, offset,
                                         qv_step_unscale(plan.loss_scale), &squares);
        squares.left_out = reduce_warp(squares.left_out, Sum{});
        squares.overflow = reduce_warp(squares.overflow, Sum{});
    }
    if (plan.groups[tensor.group].options.method == QV_OPTIMIZER_LARS &&
        qv_measures_trust(plan.part, &tensor)) {
        squares.param = sum_tile_squares(tensor, tensor.param, offset, 1.0f, nullptr);
    }
    if (threadIdx.x % WARP == 0) plan.tile_squares[tile] = squares;
}

constexpr int SUM_THREADS = 512;

__device__ qv_squares add_up(const qv_squares *parts, uint32_t first, uint32_t end) {
    qv_squares sum{};
#pragma unroll 8
    for (uint32_t i = first + threadIdx.x; i < end; i += SUM_THREADS) {
        sum = {sum.param + parts[i].param, sum.other + parts[i].other,
               sum.left_out + parts[i].left_out, sum.overflow + parts[i].overflow};
    }
    return {reduce_block(sum.param, Sum{}), reduce_block(sum.other, Sum{}),
            reduce_block(sum.left_out, Sum{}), reduce_block(sum.overflow, Sum{})};
}

__device__ qv_squares add_up_tiles(const qv_step_plan &plan, uint32_t tensor) {
    return add_up(plan.tile_squares, plan.first_tiles[tensor], plan.first_tiles[tensor + 1]);
}

// A CTA a tensor.
__global__ void __launch_bounds__(SUM_THREADS) measure_tensors(const qv_step_plan plan) {
    qv_squares squares = add_up_tiles(plan, blockIdx.x);
    if (threadIdx.x != 0) return;
    float *sums = plan.tensors[blockIdx.x].gradient_sums;
    if (sums && plan.part == QV_STEP_MEASURE_GRADIENTS) {
        sums[QV_SUM_FINITE] = float(squares.other);
        sums[QV_SUM_LEFT_OUT] = squares.left_out;
        sums[QV_SUM_OVERFLOW] = squares.overflow;
    } else if (sums) {
        squares = {squares.param, sums[QV_SUM_FINITE], sums[QV_SUM_LEFT_OUT],
                   sums[QV_SUM_OVERFLOW]};
    }
    plan.tensor_squares[blockIdx.x] = squares;
}

__global__ void __launch_bounds__(SUM_THREADS) measure_list(const qv_step_plan plan) {
    const qv_squares squares = add_up(plan.tensor_squares, 0, plan.tensor_count);
    if (threadIdx.x != 0) return;
    plan.totals->gradient_squares = squares.other;
    if (plan.grad_norm) *plan.grad_norm = float(sqrt(squares.other)) + squares.left_out;
    if (plan.detect_overflow) *plan.overflow = squares.overflow > 0.0f ? 1.0f : 0.0f;
}

constexpr int RULE_THREADS = 128;
static_assert(RULE_THREADS >= QV_NORM_HISTORY_LENGTH);

// Enters this step's norm in the tensor's history, a thread a slot, and returns its clipping. The
// history is kept if `applies`.
__device__ double clip_by_history(float *stored, int32_t rank, int32_t step, float entry,
                                  bool applies) {
    __shared__ float history[QV_NORM_HISTORY_LENGTH];
    __shared__ float limit;
    const int slot = threadIdx.x;
    const bool has_slot = slot < QV_NORM_HISTORY_LENGTH;
    if (has_slot) history[slot] = qv_history_writes(step, slot) ? entry : stored[slot];
    if (has_slot && applies) stored[slot] = history[slot];
    if (slot == 0) limit = entry; // stays if NaNs in the history leave the rank unfilled
    __syncthreads();
    if (has_slot && !isnan(history[slot]) && qv_history_rank(history, slot) == rank) {
        limit = history[slot];
    }
    __syncthreads();
    return qv_percentile_clip(entry, limit);
}

// A call that only measures hands the squares over instead. LARS's `other` is its gradient's.
__device__ void fold_in_trust(const qv_step_plan &plan, uint32_t index, qv_squares squares) {
    const qv_step_tensor &tensor = plan.tensors[index];
    const qv_optimizer_options &options = plan.groups[tensor.group].options;
    const bool is_lamb = options.method == QV_OPTIMIZER_LAMB;
    float *sums = tensor.trust_sums;
    if (plan.part != QV_STEP_APPLY) {
        if (sums) sums[QV_SUM_PARAM] = float(squares.param);
        if (sums) sums[QV_SUM_UPDATE] = is_lamb ? float(squares.other) : 0.0f;
        return;
    }
    if (sums) squares.param = sums[QV_SUM_PARAM];
    if (sums && is_lamb) squares.other = sums[QV_SUM_UPDATE];
    const qv_trust trust =
        qv_step_trust(&plan.rules[index].coefficients, &options, squares.param, squares.other);
    if (tensor.trust) *reinterpret_cast<qv_trust *>(tensor.trust) = trust;
}

// A CTA a tensor.
__global__ void __launch_bounds__(RULE_THREADS) prepare_rules(const qv_step_plan plan) {
    if (qv_step_is_skipped(&plan)) return;
    const uint32_t index = blockIdx.x;
    const qv_step_tensor &tensor = plan.tensors[index];
    const qv_step_group &group = plan.groups[tensor.group];
    const qv_optimizer_options &options = group.options;
    const int32_t step = qv_step_number(*tensor.step);
    const qv_squares squares = plan.tensor_squares ? plan.tensor_squares[index] : qv_squares{};

    double clip = qv_global_clip(plan.max_grad_norm, plan.totals->gradient_squares);
    if (qv_clips_percentile(&options)) {
        clip *= clip_by_history(tensor.norm_history, options.clip_percentile, step,
                                qv_history_entry(squares.other, clip), plan.part == QV_STEP_APPLY);
    }
    if (threadIdx.x != 0) return;

    qv_step_coefficients c =
        qv_step_coefficients_for(&options, step, group.lr ? double(*group.lr) : options.lr,
                                 qv_step_unscale(plan.loss_scale));
    c.clip = float(clip);
    if (c.eps > 0.0f) c.eps = fmaxf(c.eps, FLT_MIN); // the reciprocal takes a subnormal for 0
    plan.rules[index] = {c, qv_step_draws_for(tensor.seed, step, tensor.offset),
                         options.stochastic_rounding, tensor.unsigned_second};
    if (options.method == QV_OPTIMIZER_LARS) fold_in_trust(plan, index, squares);
    if (plan.part == QV_STEP_APPLY) *tensor.step = step;
}

// A CTA a tensor.
__global__ void __launch_bounds__(SUM_THREADS)
    apply_trust(const qv_step_plan plan, uint32_t first_tensor) {
    if (qv_step_is_skipped(&plan)) return;
    const uint32_t index = first_tensor + blockIdx.x;
    const bool measured = qv_measures_trust(plan.part, &plan.tensors[index]);
    const qv_squares squares = measured ? add_up_tiles(plan, index) : qv_squares{};
    if (threadIdx.x == 0) fold_in_trust(plan, index, squares);
}

} // namespace

QV_LAUNCHER qv_launch_upload(const qv_gpu *gpu, const void *source, void *destination,
                             size_t bytes) {
    cudaError_t error = cudaSuccess;
    for (size_t sent = 0; sent < bytes && error == cudaSuccess; sent += LARGE_PARCEL) {
        const size_t size = size_t(min64(bytes - sent, LARGE_PARCEL));
        error = (size <= SMALL_PARCEL
                     ? send<SMALL_PARCEL>
                     : send<LARGE_PARCEL>)(gpu, static_cast<const char *>(source) + sent,
                                           static_cast<char *>(destination) + sent, size);
    }
    return error;
}

QV_LAUNCHER qv_launch_measure_gradients(const qv_gpu *gpu, const qv_step_plan *plan) {
    if (plan->tile_count > 0) {
        const unsigned grid = unsigned(ceil_div(plan->tile_count, WARPS));
        QV_RETURN_ON_ERROR(launch(gpu, {grid, THREADS}, measure_tiles, *plan));
    }
    if (plan->tensor_count > 0) {
        QV_RETURN_ON_ERROR(launch(gpu, {plan->tensor_count, SUM_THREADS}, measure_tensors, *plan));
    }
    return launch(gpu, {1, SUM_THREADS}, measure_list, *plan);
}

QV_LAUNCHER qv_launch_prepare_rules(const qv_gpu *gpu, const qv_step_plan *plan) {
    return launch(gpu, {plan->tensor_count, RULE_THREADS}, prepare_rules, *plan);
}

QV_LAUNCHER qv_launch_apply_trust(const qv_gpu *gpu, const qv_step_plan *plan,
                                  const qv_step_batch *batch) {
    return launch(gpu, {batch->end_tensor - batch->first_tensor, SUM_THREADS}, apply_trust, *plan,
                  batch->first_tensor);
}
