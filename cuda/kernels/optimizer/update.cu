// The optimizers' passes over the elements: LAMB's measuring pass, and every method's update.
#include "backend/state_rounding.h"
#include "backend/step_rule.h"
#include "kernels/common/reduce.cuh"
#include "kernels/optimizer/operands.cuh"

namespace {

// Adam and LAMB have kernels of their own, with fewer registers and no choices left. Adam's rule
// is LAMB's, with update_decay 0.
struct AdamFamily {
    static constexpr int MOMENTS = 2;

    __device__ static uint32_t moments(const qv_step_batch &) { return (1 << MOMENTS) - 1; }

    template <class Body>
    __device__ static void with_method(const qv_step_batch &, Body body) {
        return body(QV_OPTIMIZER_LAMB);
    }
};

struct OtherFamily {
    static constexpr int MOMENTS = QV_MOMENT_COUNT;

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

// CTAs on a multiprocessor: as many as leave a thread the registers for its values.
template <class Stored, class Family>
constexpr int RESIDENT_CTAS = sizeof(Stored) == 1 && std::is_same_v<Family, AdamFamily> ? 3 : 2;

// The tensor that has `tile`, which is `tensor` or a later one. A warp tries 32 at a time.
__device__ uint32_t advance_to_tile(const qv_step_plan &plan, uint32_t tensor, uint32_t tile) {
    for (;;) {
        const uint32_t next = min(tensor + 1 + threadIdx.x % WARP, plan.tensor_count);
        const uint32_t started = __ballot_sync(ALL_LANES, plan.first_tiles[next] <= tile);
        tensor += __popc(started);
        if (started != ALL_LANES) return tensor;
    }
}

// Calls body(operands, rule, tile) for this CTA's tiles, with a barrier before each. CTAs stay, to
// load their tables once, and draw tickets, as multiprocessors get unequal shares of the bandwidth.
template <class T, class Stored, class Family, class Body>
__device__ void for_drawn_tiles(const qv_step_plan &plan, const qv_step_batch &batch, Body body) {
    __shared__ uint32_t tickets[2];
    const uint32_t last_ticket = batch.end_tile - batch.first_tile - 1;
    uint32_t tensor = batch.first_tensor, tile = batch.first_tile + blockIdx.x;
    __syncthreads();
    for (int turn = 0; tile < batch.end_tile; turn ^= 1) {
        tensor = advance_to_tile(plan, tensor, tile);
        const qv_tensor_rule rule = plan.rules[tensor];
        Operands<T, Stored, Family::MOMENTS> operands(plan, batch, Family::moments(batch), tensor,
                                                      tile);
        if (threadIdx.x == 0) tickets[turn] = atomicInc(&plan.totals->tickets, last_ticket);
        if constexpr (sizeof(Stored) == 1) operands.settle_code_0(batch.block_size);
        body(operands, rule, tile);
        __syncthreads();
        tile = batch.first_tile + gridDim.x + tickets[turn];
    }
}

// Whether a thread is sure to skip none of its elements, and eps hides the root of a subnormal
// second moment, which is below 2^-63. Clipping only shrinks a gradient.
template <class Operands>
__device__ bool is_ordinary(qv_optimizer_method method, const Operands &operands,
                            const qv_step_coefficients &c) {
    const float bound = c.unscale * c.unscale * operands.gradient.rough_sum_of_squares() +
                        c.coupled_decay * c.coupled_decay * operands.param.rough_sum_of_squares();
    const bool has_root = method != QV_OPTIMIZER_SGD && method != QV_OPTIMIZER_LION;
    return bound <= FLT_MAX / 4 && !c.skip_zeros && (!has_root || c.eps > c.root_weight * 0x1p-37f);
}

// What a thread's elements need: the tests for skipping, only the rule, or the rule on gradients
// as they are stored, with no scaling, clipping or coupled decay.
enum class Path { CAREFUL, ORDINARY, BARE };

// Steps a thread's elements, handing each to take(i, element, update at rate 1). Returns whether
// one of its gradients, not counting the padding, has a square that isn't finite.
template <Path PATH, class Operands, class Take>
__device__ bool step_each(qv_optimizer_method method, qv_step_coefficients c,
                          const Operands &operands, const StateBooks &books, Take take) {
    constexpr bool MAY_SKIP = PATH == Path::CAREFUL;
    const float first_scale = operands.scale(QV_MOMENT_FIRST),
                second_scale = operands.scale(QV_MOMENT_SECOND),
                slow_scale = operands.scale(QV_MOMENT_SLOW);
    qv_step_fold_scales(method, &c, first_scale, second_scale, slow_scale);
    c.clip *= c.unscale;
    c.flushes_second = !MAY_SKIP;
    bool non_finite = false;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        qv_step_element e = operands.element(books, i);
        const qv_step_element kept = {e.param, e.first * first_scale,
                                      fmaf(e.second, second_scale, c.initial_second),
                                      e.slow * slow_scale};
        if (method == QV_OPTIMIZER_ADAGRAD) e.second = kept.second;
        const float stored = operands.gradient[i];
        const float g = PATH == Path::BARE ? stored : qv_step_gradient(&c, stored, e.param);
        const float update = qv_step_advance(method, &c, g, &e);
        e.param = qv_step_descend(&c, e.param, update);

        // Testing g too keeps a non-finite parameter out of its block's scales.
        const float unscaled = c.unscale * stored;
        const bool finite = unscaled * unscaled <= FLT_MAX;
        const bool skipped =
            MAY_SKIP && (!finite | !(g * g <= FLT_MAX) | (c.skip_zeros & (stored == 0.0f)));
        non_finite |= MAY_SKIP & !finite & (operands.place.of(i) < operands.length);
        take(i, skipped ? kept : e, skipped ? 0.0f : update);
    }
    return non_finite;
}

// The tests for skipping would take a third of the instructions, so most threads go without.
template <class Operands, class Take>
__device__ bool step_elements(qv_optimizer_method method, const qv_step_coefficients &c,
                              const Operands &operands, const StateBooks &books, Take take) {
    if (!is_ordinary(method, operands, c))
        return step_each<Path::CAREFUL>(method, c, operands, books, take);
    // Only Adam on 16-bit parameters is bound by instructions enough to be worth a third copy.
    if (method == QV_OPTIMIZER_ADAM && c.clip * c.unscale == 1.0f && c.coupled_decay == 0.0f)
        return step_each<Path::BARE>(method, c, operands, books, take);
    return step_each<Path::ORDINARY>(method, c, operands, books, take);
}

template <class T, class Stored>
__global__ void __launch_bounds__(THREADS, RESIDENT_CTAS<Stored, AdamFamily>)
    measure_updates(const qv_step_plan plan, const qv_step_batch batch) {
    __shared__ StateBooks books;
    __shared__ float2 of_warp[WARPS];
    if (qv_step_is_skipped(&plan)) return;
    if constexpr (sizeof(Stored) == 1) books.fill(plan.books);

    for_drawn_tiles<T, Stored, AdamFamily>(
        plan, batch, [&](auto &operands, const qv_tensor_rule &rule, uint32_t tile) {
            const float param = operands.param.sum_of_squares();
            float update = 0.0f;
            step_elements(
                QV_OPTIMIZER_LAMB, rule.coefficients, operands, books,
                [&](int, const qv_step_element &, float u) { update = fmaf(u, u, update); });
            const float2 sums = {reduce_warp(param, Sum{}), reduce_warp(update, Sum{})};
            if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = sums;
            __syncthreads();
            if (threadIdx.x == 0) {
                qv_squares squares{};
                for (const float2 part : of_warp) {
                    squares.param += part.x;
                    squares.other += part.y;
                }
                plan.tile_squares[tile] = squares;
            }
        });
}

// As bits, which order as the magnitudes do.
__device__ uint32_t largest_magnitude(const float (&x)[HELD]) {
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < HELD; i++) largest = fmaxf(largest, fabsf(x[i]));
    return __float_as_uint(largest);
}

// One block of a moment as codes of a dynamic book, by backend/state_rounding.h. A signed moment's
// scale is negative.
__device__ Codes encode_moment(const qv_gpu_state_book &book, bool is_signed,
                               const float (&x)[HELD], float inverse_magnitude, int32_t threshold) {
    // Times this, a sum below 256 becomes a number whose bits count 65536ths, so byte 2 is its
    // whole part.
    constexpr float TO_BYTE_2 = 0x1p-133f;
    const float start =
        __int_as_float((is_signed ? QV_SIGNED_ZERO_CODE * QV_CODE_UNIT : 0) + threshold);
    uint32_t unit = __float_as_uint(is_signed ? -TO_BYTE_2 : TO_BYTE_2);
    asm("" : "+r"(unit)); // from a register, it takes each value's sign in one instruction
    return gather_levels([&](int i) {
        const float magnitude = __saturatef(fabsf(x[i]) * inverse_magnitude);
        const qv_book_segment s = at_byte_offset(
            book.segments, __dp4a(__float_as_uint(magnitude), uint32_t(sizeof s) << 24, 0u));
        const float position = qv_book_position(magnitude, s.stretch, s.shift, s.level, s.lift);
        const uint32_t sign = is_signed ? __float_as_uint(x[i]) & 0x80000000u : 0;
        return __float_as_uint(fmaf(position, __uint_as_float(unit ^ sign), start));
    });
}

template <class Operands, int MOMENTS>
__device__ void requantize(Operands &operands, const float (&moments)[MOMENTS][HELD],
                           const qv_tensor_rule &rule, const StateBooks &books, int block_size) {
    uint32_t largest[MOMENTS] = {};
    operands.for_moments([&](int k) { largest[k] = largest_magnitude(moments[k]); });
    block_maxima(largest, block_size);
    const int64_t block_start = operands.offset + (operands.place.first & -block_size);
    operands.for_moments([&](int k) {
        const bool is_signed = book_of(k) == QV_CODE_BOOK_SIGNED;
        const qv_gpu_state_book &book = books.dynamic[book_of(k)];
        const float scale = qv_state_scale(__uint_as_float(largest[k]),
                                           is_signed ? book.values[QV_TOP_SIGNED_CODE] : 1.0f);
        const float inverse = qv_inverse_scale(fabsf(scale));
        const int32_t threshold = qv_state_threshold(&rule.draws, block_start, k);
        operands.scales[k] = !is_signed && rule.unsigned_second ? fabsf(scale) : scale;
        if (is_signed || rule.unsigned_second) {
            operands.moments[k] = encode_moment(book, is_signed, moments[k], inverse, threshold);
        } else {
            operands.moments[k] = gather_levels([&](int i) -> uint32_t {
                return qv_wide_position(moments[k][i] * inverse, threshold);
            });
        }
    });
}

// An f16 next to `value`, as a float, whose mean over the noise is that value.
__device__ float round_f16_stochastically(float value, uint32_t noise) {
    const float lift = fabsf(value) < QV_LEAST_NORMAL_F16 ? QV_LEAST_NORMAL_F16 : 0.0f;
    const uint32_t noisy =
        __float_as_uint(fabsf(value) + lift) + (noise >> (32 - QV_BITS_BEYOND_F16));
    const float rounded = __uint_as_float(noisy >> QV_BITS_BEYOND_F16 << QV_BITS_BEYOND_F16) - lift;
    return value != value ? value : copysignf(rounded, value);
}

// Each value to one of its two neighbours in the 16-bit type T. mixed(i) is a new moment, which
// stands in for the gradient in the draw, since keeping the gradient would take more registers.
template <class T, class Operands, class Mixed>
__device__ void round_stochastically(Operands &operands, float (&params)[HELD],
                                     const qv_step_draws &draws, Mixed mixed) {
    // A run's elements share a random term, and differ by a hash of their moment and value. Early
    // moments are evenly spaced, and without the square some elements' draws would bunch up.
    constexpr int RUN = Operands::RUN;
    uint32_t of_run[HELD / RUN];
#pragma unroll
    for (int run = 0; run < HELD / RUN; run++) {
        of_run[run] = qv_noise_at(&draws, operands.offset + operands.place.of(run * RUN));
        asm volatile("" : "+r"(of_run[run])); // or it is computed again for each element
    }
    const auto noise = [&](int i) -> uint32_t {
        const uint32_t hash = __float_as_uint(mixed(i)) * (QV_GRADIENT_MIX * (i % RUN * 2 + 1)) +
                              __float_as_uint(params[i]);
        return of_run[i / RUN] + hash * hash;
    };
    if constexpr (std::is_same_v<T, bf16>) {
        // The NaN that arithmetic gives has all its low bits set, which would carry into the sign.
        const auto noisy = [&](int i) -> uint32_t {
            return uint32_t(min(__float_as_int(params[i]), 0x7FFF0000)) + (noise(i) >> 16);
        };
#pragma unroll
        for (int i = 0; i < HELD; i += 2)
            operands.param.words[i / 2] = __byte_perm(noisy(i), noisy(i + 1), 0x7632);
    } else {
#pragma unroll
        for (int i = 0; i < HELD; i++) params[i] = round_f16_stochastically(params[i], noise(i));
        operands.param.round_from(params);
    }
}

template <class T, class Stored, class Family>
__global__ void __launch_bounds__(THREADS, RESIDENT_CTAS<Stored, Family>)
    update(const qv_step_plan plan, const qv_step_batch batch) {
    using Tile = Operands<T, Stored, Family::MOMENTS>;
    __shared__ StateBooks books;
    if (qv_step_is_skipped(&plan)) return;
    if constexpr (Tile::QUANTIZED) books.fill(plan.books);

    for_drawn_tiles<T, Stored, Family>(
        plan, batch, [&](Tile &operands, const qv_tensor_rule &rule, uint32_t) {
            float params[HELD], moments[Family::MOMENTS][HELD];
            const auto keep = [&](int i, const qv_step_element &e, float) {
                const float of_element[QV_MOMENT_COUNT] = {e.first, e.second, e.slow};
                params[i] = e.param;
#pragma unroll
                for (int k = 0; k < Family::MOMENTS; k++) moments[k][i] = of_element[k];
            };
            Family::with_method(batch, [&](qv_optimizer_method method) {
                qv_step_coefficients c = rule.coefficients;
                if (sizeof(T) == 2 && method == QV_OPTIMIZER_LAMB) { // precise enough for 16 bits
                    method = QV_OPTIMIZER_ADAM;
                    c.retention -= c.rate * c.update_decay;
                }
                if (step_elements(method, c, operands, books, keep) && plan.non_finite)
                    *plan.non_finite = 1.0f;
            });

            if (sizeof(T) == 2 && rule.stochastic_rounding) {
                const bool has_first = Family::MOMENTS == 2 || batch.method != QV_OPTIMIZER_ADAGRAD;
                round_stochastically<T>(operands, params, rule.draws, [&](int i) {
                    return has_first ? moments[QV_MOMENT_FIRST][i] : moments[QV_MOMENT_SECOND][i];
                });
            } else {
                operands.param.round_from(params);
            }
            if constexpr (Tile::QUANTIZED) {
                requantize(operands, moments, rule, books, batch.block_size);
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
        return launch_resident(gpu, RESIDENT_CTAS<decltype(stored), AdamFamily>,
                               measure_updates<decltype(type), decltype(stored)>, *plan, *batch);
    });
}

QV_LAUNCHER qv_launch_update(const qv_gpu *gpu, const qv_step_plan *plan,
                             const qv_step_batch *batch) {
    const auto launch_family = [&](auto family) {
        using Family = decltype(family);
        return with_types(*batch, [&](auto type, auto stored) {
            return launch_resident(gpu, RESIDENT_CTAS<decltype(stored), Family>,
                                   update<decltype(type), decltype(stored), Family>, *plan, *batch);
        });
    };
    const bool is_adam = batch->method == QV_OPTIMIZER_ADAM || batch->method == QV_OPTIMIZER_LAMB;
    return is_adam ? launch_family(AdamFamily{}) : launch_family(OtherFamily{});
}
