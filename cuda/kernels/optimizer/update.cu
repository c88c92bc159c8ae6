// The optimizers' passes over the elements: LAMB's measuring pass, and every method's update.
#include "backend/step_random.h"
#include "backend/step_scalar.h"
#include "kernels/common/reduce.cuh"
#include "kernels/optimizer/operands.cuh"

namespace {

// Adam and LAMB have kernels of their own, with fewer registers and no choices left. Adam's rule
// is LAMB's, with update_decay 0.
struct AdamFamily {
    static constexpr int MOMENTS = 2;
    static constexpr int RESIDENT_CTAS = 3;

    __device__ static uint32_t moments(const qv_step_batch &) { return (1 << MOMENTS) - 1; }

    template <class Body>
    __device__ static void with_method(const qv_step_batch &, Body body) {
        body(QV_OPTIMIZER_LAMB);
    }
};

struct OtherFamily {
    static constexpr int MOMENTS = QV_MOMENT_COUNT;
    static constexpr int RESIDENT_CTAS = 2;

    __device__ static uint32_t moments(const qv_step_batch &batch) { return batch.moments; }

    // Each inlined call sees a constant. LARS's rule is SGD's, with other coefficients.
    template <class Body>
    __device__ static void with_method(const qv_step_batch &batch, Body body) {
        switch (batch.method) {
        case QV_OPTIMIZER_LION:
            return body(QV_OPTIMIZER_LION);
        case QV_OPTIMIZER_RMSPROP:
            return body(QV_OPTIMIZER_RMSPROP);
        case QV_OPTIMIZER_ADAGRAD:
            return body(QV_OPTIMIZER_ADAGRAD);
        case QV_OPTIMIZER_ADEMAMIX:
            return body(QV_OPTIMIZER_ADEMAMIX);
        default:
            return body(QV_OPTIMIZER_SGD);
        }
    }
};

// The tensor that has `tile`, which is `tensor` or a later one. A warp tries 32 at a time.
__device__ uint32_t advance_to_tile(const qv_step_plan &plan, uint32_t tensor, uint32_t tile) {
    for (;;) {
        const uint32_t next = min(tensor + 1 + threadIdx.x % WARP, plan.tensor_count);
        const uint32_t started = __ballot_sync(ALL_LANES, plan.first_tiles[next] <= tile);
        tensor += __popc(started);
        if (started != ALL_LANES) return tensor;
    }
}

// Calls body(tensor, tile) for this CTA's tiles, with a barrier before each. CTAs stay, to load
// their tables once, and draw tickets, since multiprocessors get unequal shares of the bandwidth.
template <class Body>
__device__ void for_drawn_tiles(const qv_step_plan &plan, const qv_step_batch &batch, Body body) {
    __shared__ uint32_t tickets[2];
    const uint32_t last_ticket = batch.end_tile - batch.first_tile - 1;
    uint32_t tensor = batch.first_tensor, tile = batch.first_tile + blockIdx.x;
    __syncthreads();
    for (int turn = 0; tile < batch.end_tile; turn ^= 1) {
        uint32_t ticket = 0;
        if (threadIdx.x == 0) ticket = atomicInc(&plan.totals->tickets, last_ticket);
        tensor = advance_to_tile(plan, tensor, tile);
        body(tensor, tile);
        if (threadIdx.x == 0) tickets[turn] = ticket;
        __syncthreads();
        tile = batch.first_tile + gridDim.x + tickets[turn];
    }
}

template <class Operands, class Book>
__device__ qv_step_element element_at(const Operands &operands, const Book *books, int i) {
    return {operands.param[i], operands.moment(books, QV_MOMENT_FIRST, i),
            operands.moment(books, QV_MOMENT_SECOND, i), operands.moment(books, QV_MOMENT_SLOW, i)};
}

constexpr int MEASURING_CTAS = 4;

template <class T, class Stored>
__global__ void __launch_bounds__(THREADS, MEASURING_CTAS)
    measure_updates(const qv_step_plan plan, const qv_step_batch batch) {
    __shared__ struct alignas(16) {
        float values[QV_CODE_BOOK_SIZE];
    } books[QV_BOOK_COUNT];
    __shared__ float2 of_warp[WARPS];
    if (qv_step_is_skipped(&plan)) return;
    for (int b = 0; b < QV_BOOK_COUNT; b++) copy_table(books[b].values, plan.books[b].values);

    for_drawn_tiles(plan, batch, [&](uint32_t tensor, uint32_t tile) {
        const qv_step_coefficients c = plan.rules[tensor].coefficients;
        const Operands<T, Stored, AdamFamily::MOMENTS> operands(
            plan, batch, AdamFamily::moments(batch), tensor, tile);
        float param = 0.0f, update = 0.0f;
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            qv_step_element e = element_at(operands, books, i);
            param = fmaf(e.param, e.param, param);
            const float u = qv_step_scalar(QV_OPTIMIZER_LAMB, &c, operands.gradient[i], &e).update;
            update = fmaf(u, u, update);
        }
        const float2 sums = {reduce_warp(param, Sum{}), reduce_warp(update, Sum{})};
        if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = sums;
        __syncthreads();
        if (threadIdx.x == 0) {
            qv_squares squares{};
            for (const float2 part : of_warp)
                squares = {squares.param + part.x, squares.other + part.y};
            plan.tile_squares[tile] = squares;
        }
    });
}

// Orders a signed moment's candidates for a block's scale as qv_signed_block_scale() does: by
// magnitude, then positive first.
__device__ uint32_t scale_key(const float (&x)[HELD], bool is_signed) {
    float lowest = 0.0f, highest = 0.0f;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        if (is_signed) lowest = fminf(lowest, x[i]);
        highest = fmaxf(highest, x[i]);
    }
    const uint32_t positive = __float_as_uint(highest) << 1 | 1;
    return is_signed ? max(positive, __float_as_uint(lowest) << 1) : positive;
}

__device__ float scale_of_key(uint32_t key) {
    const float magnitude = __uint_as_float(key >> 1);
    return qv_block_scale(key & 1 ? magnitude : -magnitude);
}

// Bit i of `stopped`: value i of the first moment rounds toward zero.
template <class Operands, int MOMENTS>
__device__ void requantize(Operands &operands, const float (&moments)[MOMENTS][HELD],
                           uint32_t stopped, const qv_gpu_book *books, int block_size) {
    uint32_t keys[MOMENTS] = {};
    operands.for_moments(
        [&](int k) { keys[k] = scale_key(moments[k], book_of(k) == QV_CODE_BOOK_SIGNED); });
    block_maxima(keys, block_size);
    operands.for_moments([&](int k) {
        const qv_gpu_book &book = books[book_of(k)];
        operands.scales[k] = scale_of_key(keys[k]);
        const float inverse = qv_inverse_scale(operands.scales[k]);
        if (k == QV_MOMENT_SECOND) {
            operands.moments[k] = second_moment_codes(book.bins, moments[k], inverse);
            return;
        }
        Codes levels = magnitude_levels(book.bins, moments[k], inverse);
        if (k == QV_MOMENT_FIRST && stopped) {
            round_toward_zero(levels, book.values, moments[k], inverse, stopped);
        }
        operands.moments[k] = signed_codes(levels, moments[k], inverse);
    });
}

template <class Operands>
__device__ void round_stochastically(Operands &operands, const float (&params)[HELD],
                                     uint32_t key) {
    const uint32_t counter = qv_random_counter(key, operands.offset);
    const auto rounded = [&](int i) -> uint32_t {
        return qv_round_bf16_stochastic(params[i], counter + operands.place.of(i));
    };
#pragma unroll
    for (int i = 0; i < HELD; i += 2)
        operands.param.words[i / 2] = rounded(i) | rounded(i + 1) << 16;
}

template <class T, class Stored, class Family>
__global__ void __launch_bounds__(THREADS, Family::RESIDENT_CTAS)
    update(const qv_step_plan plan, const qv_step_batch batch) {
    using Tile = Operands<T, Stored, Family::MOMENTS>;
    __shared__ __align__(16) qv_gpu_book books[QV_BOOK_COUNT];
    if (qv_step_is_skipped(&plan)) return;
    if constexpr (Tile::QUANTIZED) {
        for (int b = 0; b < QV_BOOK_COUNT; b++) copy_table(books[b], plan.books[b]);
    }

    for_drawn_tiles(plan, batch, [&](uint32_t tensor, uint32_t tile) {
        const qv_tensor_rule rule = plan.rules[tensor];
        Tile operands(plan, batch, Family::moments(batch), tensor, tile);
        qv_step_element elements[HELD];
#pragma unroll
        for (int i = 0; i < HELD; i++) elements[i] = element_at(operands, books, i);

        uint32_t stopped = 0;
        Family::with_method(batch, [&](qv_optimizer_method method) {
#pragma unroll
            for (int i = 0; i < HELD; i++) {
                const qv_step_outcome outcome =
                    qv_step_scalar(method, &rule.coefficients, operands.gradient[i], &elements[i]);
                if (outcome.toward_zero) stopped |= 1u << i;
            }
        });

        float params[HELD], moments[Family::MOMENTS][HELD];
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            const qv_step_element &e = elements[i];
            const float of_element[QV_MOMENT_COUNT] = {e.first, e.second, e.slow};
            params[i] = e.param;
#pragma unroll
            for (int k = 0; k < Family::MOMENTS; k++) moments[k][i] = of_element[k];
        }
        operands.param.round_from(params);
        if constexpr (std::is_same_v<T, bf16>) {
            if (rule.stochastic_rounding) round_stochastically(operands, params, rule.random_key);
        }
        if constexpr (Tile::QUANTIZED) {
            requantize(operands, moments, stopped, books, batch.block_size);
        } else {
            operands.for_moments([&](int k) { operands.moments[k].round_from(moments[k]); });
        }
        operands.store(batch.block_size);
    });
}

// Calls body(T{}, Stored{}).
template <class Body>
cudaError_t with_types(const qv_step_batch &batch, Body body) {
    return with_float_type(batch.dtype, [&](auto type) {
        return batch.quantized ? body(type, uint8_t{}) : body(type, float{});
    });
}

template <class Kernel>
cudaError_t launch_resident(const qv_gpu *gpu, int ctas, Kernel kernel, const qv_step_plan &plan,
                            const qv_step_batch &batch) {
    const int64_t grid = min64(batch.end_tile - batch.first_tile, ctas * gpu->sm_count);
    return launch(gpu, {unsigned(grid), THREADS}, kernel, plan, batch);
}

} // namespace

QV_LAUNCHER qv_launch_measure_updates(const qv_gpu *gpu, const qv_step_plan *plan,
                                      const qv_step_batch *batch) {
    return with_types(*batch, [&](auto type, auto stored) {
        return launch_resident(gpu, MEASURING_CTAS,
                               measure_updates<decltype(type), decltype(stored)>, *plan, *batch);
    });
}

QV_LAUNCHER qv_launch_update(const qv_gpu *gpu, const qv_step_plan *plan,
                             const qv_step_batch *batch) {
    const auto launch_family = [&](auto family) {
        using Family = decltype(family);
        return with_types(*batch, [&](auto type, auto stored) {
            return launch_resident(gpu, Family::RESIDENT_CTAS,
                                   update<decltype(type), decltype(stored), Family>, *plan, *batch);
        });
    };
    const bool is_adam = batch->method == QV_OPTIMIZER_ADAM || batch->method == QV_OPTIMIZER_LAMB;
    return is_adam ? launch_family(AdamFamily{}) : launch_family(OtherFamily{});
}
