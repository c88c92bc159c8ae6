// Choosing experts, sorting the choices, and bringing their rows together again.
#include "kernels/common/map_packs.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/experts.h"
#include "kernels/experts/arrays.cuh"

namespace {

constexpr int THREADS = 128, WARPS = THREADS / WARP;

DEVICE void begin() {
    let_next_kernel_start();
    wait_for_previous_kernel();
}

// A token's logits, shared out among a warp's lanes. The first of them stay in registers.
struct Logits {
    static constexpr int HELD = 4;
    const qv_choose_experts_args &args;
    int64_t first;
    float held[HELD];

    DEVICE Logits(const qv_choose_experts_args &args, int64_t token)
        : args(args), first(token * args.experts) {
        with_array(args.logits, args.dtype, [&](auto *logits) {
#pragma unroll
            for (int i = 0; i < HELD; i++)
                held[i] = to_float(logits[first + min64(expert_at(i), args.experts - 1)]);
        });
    }

    static DEVICE int expert_at(int i) { return i * WARP + threadIdx.x % WARP; }

    template <class Body>
    DEVICE void for_each(Body body) const {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            if (expert_at(i) < args.experts) body(uint32_t(expert_at(i)), held[i]);
        }
#pragma unroll 1
        for (uint32_t expert = expert_at(HELD); expert < args.experts; expert += WARP)
            body(expert, load_float(args.logits, args.dtype, first + expert));
    }
};

// A number that is larger for a likelier expert, and for the first of equals. NaN counts as -Inf.
DEVICE uint64_t standing_of(uint32_t expert, float logit) {
    const uint32_t bits = __float_as_uint(__fadd_rn(fmaxf(logit, -INFINITY), 0.0f));
    return uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~expert;
}

DEVICE float logit_in(uint64_t standing) {
    const uint32_t bits = uint32_t(standing >> 32);
    return __uint_as_float(bits >> 31 ? bits & ~(1u << 31) : ~bits);
}

DEVICE uint64_t largest_in_warp(uint64_t value) {
#if __CUDA_ARCH__ >= 800
    const uint32_t high = __reduce_max_sync(ALL_LANES, uint32_t(value >> 32));
    return uint64_t(high) << 32 |
           __reduce_max_sync(ALL_LANES, value >> 32 == high ? uint32_t(value) : 0u);
#else
    return reduce_warp(value, Max{});
#endif
}

// A warp takes a token, and finds each expert as the best of those below the one before.
__global__ void __launch_bounds__(THREADS)
    choose_experts(const __grid_constant__ qv_choose_experts_args args) {
    const int lane = threadIdx.x % WARP;
    begin();
    for (int64_t token = grid_thread() / WARP; token < args.tokens;
         token += grid_threads() / WARP) {
        const Logits logits(args, token);
        float *weights = args.weights + token * args.top_k;
        float largest = 0.0f, taken = 0.0f, sum = 0.0f, first_weight = 0.0f;
        uint64_t previous = UINT64_MAX;
        for (int64_t j = 0; j < args.top_k; j++) {
            uint64_t best = 0;
            logits.for_each([&](uint32_t expert, float logit) {
                const uint64_t standing = standing_of(expert, logit);
                if (standing < previous && standing > best) best = standing;
            });
            previous = largest_in_warp(best);
            if (j == 0) largest = logit_in(previous);
            const float weight = expf(logit_in(previous) - largest);
            taken += weight;
            if (j % WARP != lane) continue;
            args.indices[token * args.top_k + j] = int32_t(~uint32_t(previous));
            if (j == lane) first_weight = weight;
            if (j > lane) weights[j] = weight;
        }
        logits.for_each([&](uint32_t, float logit) { sum += expf(logit - largest); });
        sum = reduce_warp(sum, Sum{});
        const float total = args.normalize && !isnan(sum) ? taken : sum;
        for (int64_t j = lane; j < args.top_k; j += WARP)
            weights[j] = (j == lane ? first_weight : weights[j]) / total;
    }
}

constexpr int SORT_DEPTH = 4, MAX_SORT_WARPS = 32;

// A block takes an expert, or the choices without one, and each of its warps a run of the choices.
// It counts those that come before its own, and then numbers its own in their order.
__global__ void __launch_bounds__(MAX_SORT_WARPS *WARP)
    sort_choices(const __grid_constant__ qv_choices choices) {
    __shared__ uint32_t earlier[MAX_SORT_WARPS], own[MAX_SORT_WARPS];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    const uint32_t count = uint32_t(choices.tokens * choices.top_k), expert = blockIdx.x;
    const uint32_t run = (count + warps - 1) / warps, end = min(run * (warp + 1), count);
    // Calls body(choice, its expert) in whole warps. Past the run, that is above every block's.
    const auto for_each_choice = [&](auto body) {
        for (uint32_t first = run * warp; first < end; first += SORT_DEPTH * WARP) {
            uint32_t indices[SORT_DEPTH];
#pragma unroll
            for (int i = 0; i < SORT_DEPTH; i++)
                indices[i] = choices.indices[min(first + i * WARP + lane, end - 1)];
#pragma unroll
            for (int i = 0; i < SORT_DEPTH; i++) {
                const uint32_t choice = first + i * WARP + lane;
                body(choice, choice < end ? min(indices[i], uint32_t(choices.experts)) : ~0u);
            }
        }
    };
    begin();
    uint32_t before = 0, here = 0;
    for_each_choice([&](uint32_t, uint32_t chosen) {
        before += __popc(__ballot_sync(ALL_LANES, chosen < expert));
        here += __popc(__ballot_sync(ALL_LANES, chosen == expert));
    });
    if (lane == 0) earlier[warp] = before, own[warp] = here;
    __syncthreads();
    uint32_t row = 0;
    for (int other = 0; other < warps; other++)
        row += earlier[other] + (other < warp ? own[other] : 0);
    if (threadIdx.x == 0) choices.starts[expert] = int32_t(row);
    if (here == 0) return;
    for_each_choice([&](uint32_t choice, uint32_t chosen) {
        const unsigned lanes = __ballot_sync(ALL_LANES, chosen == expert);
        if (chosen == expert) {
            const uint32_t own_row = row + __popc(lanes & ((1u << lane) - 1));
            choices.rows[choice] = int32_t(own_row);
            choices.row_tokens[own_row] = int32_t(choice / uint32_t(choices.top_k));
        }
        row += __popc(lanes);
    });
}

struct Choice {
    int32_t row;  // below 0 if the choice is skipped
    float weight; // NaN for an index that is neither an expert's nor the one that skips
    bool is_outside;

    DEVICE Choice(const qv_choices &choices, int64_t choice) {
        const uint32_t index = choices.indices[choice];
        row = choices.rows[choice];
        weight =
            choices.weights ? load_float(choices.weights, choices.weights_dtype, choice) : 1.0f;
        is_outside = index > choices.experts;
        if (is_outside) weight = quiet_nan();
        if (index == choices.experts) row = -1;
    }
};

// A warp takes some columns of a token. Its lanes read a choice each, and then a pack of each row.
template <class T, bool WHOLE>
__global__ void __launch_bounds__(THREADS) mix_rows(const __grid_constant__ qv_mix_rows_args args) {
    constexpr int DEPTH = WHOLE ? 8 : 1;
    const qv_choices &choices = args.choices;
    const int lane = threadIdx.x % WARP;
    const int64_t parts = ceil_div(args.width, WARP * PACK);
    begin();
    for (int64_t job = grid_thread() / WARP; job < choices.tokens * parts;
         job += grid_threads() / WARP) {
        const int64_t token = job / parts, column = (job % parts * WARP + lane) * PACK;
        const int64_t count = args.width - column, index = token * args.width + column;
        const Pack<T, PACK> residual = load_pack<T, PACK>(
            static_cast<const T *>(args.residual) + index, args.residual ? count : 0, WHOLE);
        Pack<float, PACK> sums = {};
        for (int64_t first = 0; first < choices.top_k; first += DEPTH) {
            Choice own(choices,
                       token * choices.top_k + min64(first + lane % DEPTH, choices.top_k - 1));
            if (first + lane % DEPTH >= choices.top_k) own.row = -1;
            if (own.row < 0) own.weight = 0.0f;
            Pack<T, PACK> loaded[DEPTH];
#pragma unroll
            for (int j = 0; j < DEPTH; j++) {
                const int32_t row = __shfl_sync(ALL_LANES, own.row, j);
                loaded[j] = load_pack<T, PACK>(static_cast<const T *>(args.rows) +
                                                   row * args.width + column,
                                               row < 0 ? 0 : count, WHOLE);
            }
#pragma unroll
            for (int j = 0; j < DEPTH; j++) {
                const float weight = __shfl_sync(ALL_LANES, own.weight, j);
                const Pack<float, PACK> values = to_floats(loaded[j]);
#pragma unroll
                for (int i = 0; i < PACK; i++)
                    sums.values[i] = fmaf(weight, values.values[i], sums.values[i]);
            }
        }
#pragma unroll
        for (int i = 0; i < PACK; i++) sums.values[i] += to_float(residual.values[i]);
        store_pack(static_cast<T *>(args.y) + index, from_floats<T>(sums), count, WHOLE);
    }
}

// A warp takes a choice.
template <class T>
__global__ void __launch_bounds__(THREADS)
    weigh_rows(const __grid_constant__ qv_weigh_rows_args args) {
    const qv_choices &choices = args.choices;
    const bool whole = packs_are_whole(args.width, args.hidden, args.grad_hidden);
    begin();
    for (int64_t index = grid_thread() / WARP; index < choices.tokens * choices.top_k;
         index += grid_threads() / WARP) {
        const Choice choice(choices, index);
        float dot = choice.is_outside ? quiet_nan() : 0.0f;
        for (int64_t column = threadIdx.x % WARP * PACK; choice.row >= 0 && column < args.width;
             column += WARP * PACK) {
            const int64_t first = choice.row * args.width + column, count = args.width - column;
            T *hidden = static_cast<T *>(args.hidden) + first;
            T *grad = static_cast<T *>(args.grad_hidden) + first;
            const Pack<T, PACK> loaded[] = {load_pack<T, PACK>(hidden, count, whole),
                                            load_pack<T, PACK>(grad, count, whole)};
            Pack<float, PACK> hiddens = to_floats(loaded[0]), grads = to_floats(loaded[1]);
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                dot = fmaf(hiddens.values[i], grads.values[i], dot);
                hiddens.values[i] *= choice.weight;
                grads.values[i] *= choice.weight;
            }
            store_pack(hidden, from_floats<T>(hiddens), count, whole);
            store_pack(grad, from_floats<T>(grads), count, whole);
        }
        dot = reduce_warp(dot, Sum{});
        if (args.grad_weights && threadIdx.x % WARP == 0)
            store_float(args.grad_weights, choices.weights_dtype, index, dot);
    }
}

Launch warp_for_each(int64_t jobs) {
    return {strided_grid(ceil_div(jobs, WARPS)), THREADS, 0, true};
}

} // namespace

QV_LAUNCHER qv_launch_choose_experts(const qv_gpu *gpu, const qv_choose_experts_args *args) {
    return launch(gpu, warp_for_each(args->tokens), choose_experts, *args);
}

QV_LAUNCHER qv_launch_sort_choices(const qv_gpu *gpu, const qv_choices *choices) {
    const int64_t wanted = ceil_div(choices->tokens * choices->top_k, SORT_DEPTH * WARP);
    const int warps = int(min64(max64(wanted, 1), MAX_SORT_WARPS));
    return launch(gpu, {dim3(choices->experts + 1), warps * WARP, 0, true}, sort_choices, *choices);
}

QV_LAUNCHER qv_launch_mix_rows(const qv_gpu *gpu, const qv_mix_rows_args *args) {
    const Launch shape = warp_for_each(args->choices.tokens * ceil_div(args->width, WARP * PACK));
    const bool whole = packs_are_whole(args->width, args->rows, args->residual, args->y);
    return with_float_type(args->dtype, [&](auto type) {
        using T = decltype(type);
        return launch(gpu, shape, whole ? mix_rows<T, true> : mix_rows<T, false>, *args);
    });
}

QV_LAUNCHER qv_launch_weigh_rows(const qv_gpu *gpu, const qv_weigh_rows_args *args) {
    const Launch shape = warp_for_each(args->choices.tokens * args->choices.top_k);
    return with_float_type(args->dtype, [&](auto type) {
        return launch(gpu, shape, weigh_rows<decltype(type)>, *args);
    });
}
