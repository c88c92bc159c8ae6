// A thread's share of one tile of a parameter, its gradient and its moments.
#pragma once

#include "backend/state_rounding.h"
#include "backend/step_rule.h"
#include "kernels/blocks/codec.cuh"
#include "kernels/optimizer.h"

__host__ __device__ constexpr int book_of(int moment) {
    return moment == QV_MOMENT_SECOND ? QV_CODE_BOOK_UNSIGNED : QV_CODE_BOOK_SIGNED;
}

// The books of 8-bit state, for shared memory.
struct alignas(16) StateBooks {
    qv_gpu_state_book dynamic[QV_BOOK_COUNT];
    float wide[QV_CODE_BOOK_SIZE];

    // In bytes, from the unsigned book's entries.
    static constexpr uint32_t WIDE_OFFSET = sizeof(qv_gpu_state_book);
    static_assert(QV_CODE_BOOK_UNSIGNED == QV_BOOK_COUNT - 1 && THREADS == QV_CODE_BOOK_SIZE);

    // The whole CTA calls it; a barrier must follow.
    __device__ void fill(const qv_gpu_book *books) {
        for (int b = 0; b < QV_BOOK_COUNT; b++) copy_table(dynamic[b], books[b].state);
        wide[threadIdx.x] = qv_wide_entry(threadIdx.x);
    }

    // As look_up(), whose dot product also adds the book's offset.
    __device__ float second_entry(const Codes &codes, int i, float scale) const {
        const uint32_t offset =
            __dp4a(codes.words[i / 4], 4u << (i % 4 * 8), qv_is_wide(scale) ? WIDE_OFFSET : 0u);
        return at_byte_offset(dynamic[QV_CODE_BOOK_UNSIGNED].values, offset);
    }
};

constexpr uint32_t EACH_BYTE = 0x01010101u;

__device__ inline bool has_code(const Codes &codes, uint32_t code) {
    uint32_t borrows = 0;
#pragma unroll
    for (const uint32_t word : codes.words) {
        const uint32_t differences = word ^ code * EACH_BYTE;
        borrows |= (differences - EACH_BYTE) & ~differences;
    }
    return borrows & EACH_BYTE << 7;
}

// `Stored` is a moment's type: uint8_t or float. They have no moment past the first MOMENTS.
template <class T, class Stored, int MOMENTS>
struct Operands {
    static constexpr int RUN = RUN_OF<T>;
    static constexpr bool QUANTIZED = sizeof(Stored) == 1;

    const Place<RUN> place;
    const uint32_t present; // bit k: there is a moment k
    int64_t offset;         // of the tile in its tensor
    uint32_t length;
    bool in_runs; // this thread's values are all there, and aligned

    T *param_tile;
    Stored *moment_tiles[MOMENTS];
    float *scale_addresses[MOMENTS];

    Held<T> param, gradient;
    Held<Stored> moments[MOMENTS];
    float scales[MOMENTS];

    // Calls body(k) for each moment that is there.
    template <class Body>
    __device__ void for_moments(Body body) const {
#pragma unroll
        for (int k = 0; k < MOMENTS; k++) {
            if (present >> k & 1) body(k);
        }
    }

    __device__ Operands(const qv_step_plan &plan, const qv_step_batch &batch, uint32_t present,
                        uint32_t index, uint32_t tile)
        : place(threadIdx.x, batch.block_size), present(present) {
        const qv_step_tensor &tensor = plan.tensors[index];
        offset = int64_t(tile - plan.first_tiles[index]) * TILE;
        length = tile_length(tensor.count, offset);
        param_tile = static_cast<T *>(tensor.param) + offset;
        const T *gradient_tile = static_cast<const T *>(tensor.grad) + offset;
        uint32_t misaligned = misalignment<RUN>(param_tile) | misalignment<RUN>(gradient_tile);

        const int64_t start = batch.offloaded ? int64_t(tile - batch.first_tile) * TILE : offset;
        const int64_t block = (start + place.first) >> (__ffs(batch.block_size) - 1);
        for_moments([&](int k) {
            void *moment = batch.offloaded ? batch.staged_moments[k] : tensor.moments[k];
            moment_tiles[k] = static_cast<Stored *>(moment) + start;
            misaligned |= misalignment<RUN>(moment_tiles[k]);
            if constexpr (QUANTIZED) {
                scale_addresses[k] =
                    (batch.offloaded ? batch.staged_scales[k] : tensor.scales[k]) + block;
            }
        });
        in_runs = place.lies_within(length) && !misaligned;
        load(gradient_tile);
    }

    // Past the end, moments are 0 (see settle_code_0), and the gradient is NaN so that they
    // stay so.
    __device__ void load(const T *gradient_tile) {
        if constexpr (QUANTIZED) {
            for_moments([&](int k) {
                scales[k] = place.first < length ? load_global(scale_addresses[k]) : 0.0f;
            });
        }
        if (in_runs) {
            for_moments([&](int k) { moments[k].load_runs(moment_tiles[k], place); });
            gradient.load_runs(gradient_tile, place);
            param.load_runs(param_tile, place);
        } else {
            for_moments([&](int k) { moments[k].load_each(moment_tiles[k], place, length, 0); });
            gradient.load_each(gradient_tile, place, length, typename Held<T>::Bits(~0u));
            param.load_each(param_tile, place, length, 0);
        }
    }

    // Gives a signed moment the code for zero where code 0 stands for it, and in the padding. No
    // step writes code 0, so that is rare. The whole CTA calls it.
    __device__ void settle_code_0(int block_size) {
        for_moments([&](int k) {
            if (book_of(k) != QV_CODE_BOOK_SIGNED) return;
            if (block_size <= WARP_VALUES && !__any_sync(ALL_LANES, has_code(moments[k], 0)))
                return;
            auto &words = moments[k].words;
            // The rule asks only whether the highest code is 0, the last, or any between.
            constexpr uint32_t LAST = QV_CODE_BOOK_SIZE - 1;
            const bool has_other = words[0] | words[1] | words[2] | words[3];
            uint32_t top[1] = {has_code(moments[k], LAST) ? LAST : has_other};
            block_maxima(top, block_size);
            if (block_size > WARP_VALUES) {
                __syncthreads();
                if (!has_code(moments[k], 0)) return;
            }
            const bool is_zero = qv_code_0_is_zero(scales[k], top[0]);
#pragma unroll
            for (int w = 0; w < HELD / 4; w++) {
                const uint32_t second =
                    has(QV_MOMENT_SECOND) ? moments[QV_MOMENT_SECOND].words[w] : ~0u;
                const uint32_t zeros = __vcmpeq4(is_zero ? words[w] : words[w] | second, 0);
                words[w] |= zeros & QV_SIGNED_ZERO_CODE * EACH_BYTE;
            }
            if (in_runs) return;
#pragma unroll
            for (int i = 0; i < HELD; i++) {
                if (place.of(i) >= length) words[i / 4] |= QV_SIGNED_ZERO_CODE << (i % 4 * 8);
            }
        });
    }

    __device__ bool has(int k) const { return k < MOMENTS && present >> k & 1; }

    // What the moments of element() are to be multiplied by.
    __device__ float scale(int k) const {
        if (!QUANTIZED || !has(k)) return 1.0f;
        return k == QV_MOMENT_SECOND ? fabsf(scales[k]) : scales[k];
    }

    // A moment that isn't there is 0.
    __device__ qv_step_element element(const StateBooks &books, int i) const {
        const auto moment = [&](int k) -> float {
            if (!has(k)) return 0.0f;
            if constexpr (QUANTIZED) {
                if (k == QV_MOMENT_SECOND) return books.second_entry(moments[k], i, scales[k]);
                return look_up(books.dynamic[QV_CODE_BOOK_SIGNED].values, moments[k], i);
            } else {
                return moments[k][i];
            }
        };
        return {param[i], moment(QV_MOMENT_FIRST), moment(QV_MOMENT_SECOND),
                moment(QV_MOMENT_SLOW)};
    }

    __device__ void store(int block_size) const {
        if (in_runs) {
            param.store_runs(param_tile, place);
            for_moments([&](int k) { moments[k].store_runs(moment_tiles[k], place); });
        } else {
            param.store_each(param_tile, place, length);
            for_moments([&](int k) { moments[k].store_each(moment_tiles[k], place, length); });
        }
        if constexpr (QUANTIZED) {
            if (place.starts_block(block_size, length)) {
                for_moments([&](int k) { store_global(scale_addresses[k], scales[k]); });
            }
        }
    }
};
