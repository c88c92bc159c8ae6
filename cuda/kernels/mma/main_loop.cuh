// The main loop of a GEMM on mma.sync, for codes and for 16-bit floats. All warps fetch and all
// multiply. A block takes two terms one after the other, and fetches the second while it ends the
// first.
#pragma once

#include "kernels/mma/stages.cuh"

// A tile of M_ by N_ results, cut among 2 by 4 warps, and a ring of stages ROW_ bytes deep.
template <int M_, int N_, int ROW_, int STAGES_, bool TURING_ = false>
struct MmaShape {
    static constexpr int M = M_, N = N_, ROW = ROW_, STAGES = STAGES_;
    static constexpr bool TURING = TURING_;
    static constexpr bool COMPILES = TURING || !COMPILING_FOR_TURING;
    static constexpr int WARPS_ACROSS = 4, THREADS = 8 * WARP;
    static constexpr int WARP_M = M / 2, WARP_N = N / WARPS_ACROSS;
    static constexpr int STAGE_BYTES = (M + N) * ROW, RING_BYTES = STAGES * STAGE_BYTES;

    // A warp's products of 16 by 8. In each, a lane has sums 2 h and 2 h + 1 in row
    // 8 h + lane / 4, from column 2 (lane % 4) on.
    static constexpr int DOWN = WARP_M / 16, ACROSS = WARP_N / 8;
    template <class Sum>
    using Sums = Sum[DOWN][ACROSS][4];

    static DEVICE int warp_top() { return threadIdx.x / WARP / WARPS_ACROSS * WARP_M; }
    static DEVICE int warp_left() { return threadIdx.x / WARP % WARPS_ACROSS * WARP_N; }

    // Tiles are taken down bands of 2048 rows, which keeps a wave's operands in L2.
    static DEVICE TileBounds tile(int index, int m, int n) {
        constexpr int BAND = 2048 / M;
        const int down = (m + M - 1) / M, across = (n + N - 1) / N;
        const int band_top = index / (BAND * across) * BAND, within = index - band_top * across;
        const int height = min(BAND, down - band_top);
        const int top = (band_top + within % height) * M, left = within / height * N;
        return {top, left, min(M, m - top), min(N, n - left)};
    }
};

template <class Shape>
class MmaLoop {
    static constexpr int ROW = Shape::ROW, STAGES = Shape::STAGES, STEPS = ROW / STEP_BYTES;
    static_assert(!Shape::TURING || STAGES == 2);
    static constexpr int PASSES = StageFetcher<Shape>::PASSES,
                         PRODUCTS = Shape::DOWN * Shape::ACROSS;

  public:
    DEVICE MmaLoop(uint8_t *ring, TileBounds tile, const Term &first, const Term &second)
        : MmaLoop(ring, tile, first, second, [] {}) {}

    // Calls meanwhile() while the first stage is on its way. A barrier follows that.
    template <class Work>
    DEVICE MmaLoop(uint8_t *ring, TileBounds tile, const Term &first, const Term &second,
                   Work meanwhile)
        : fetcher(ring, tile), second(second), ring(shared_address(ring)) {
        fetcher.begin(first);
#pragma unroll
        for (int s = 0; s < STAGES; s++) {
            move_on_at_end();
            if (s == STAGES - 1) {
                meanwhile();
#pragma unroll
                for (int pass = 0; Shape::TURING && pass < PASSES; pass++) fetcher.store(0, pass);
                enter_stage(0);
            }
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++) fetcher.start(s, pass);
        }
    }

    // Adds the next term, which is given again for its depth.
    template <class T>
    DEVICE void multiply(typename Shape::template Sums<SumOf<T>> &sums, const Term &term) {
#pragma unroll 1
        for (int left = (term.end - term.begin + ROW - 1) / ROW; left > 0;) {
            // The inner loop stops where the fetcher changes terms, to be free of that code.
            move_on_at_end();
            const int stages = fetching_second ? left : min(left, fetcher.stages_left());
            left -= stages;
#pragma unroll 1
            for (int i = 0; i < stages; i++) multiply_stage<T>(sums);
        }
    }

    // The same for the second term, which is often less than a stage deep. Empty steps are left
    // out.
    template <class T>
    DEVICE void multiply_last(typename Shape::template Sums<SumOf<T>> &sums, Term term) {
        const int rest = max(term.end - term.begin, 0) % ROW;
        term.end -= rest;
        multiply<T>(sums, term);
#pragma unroll 1
        for (int step = 0; step * STEP_BYTES < rest; step++) {
            load_step(step, fragments[0]);
            multiply_step<T>(sums, fragments[0], [](int) {});
        }
    }

    // After this the ring's memory is free for other uses.
    DEVICE void end() const {
        if constexpr (!Shape::TURING) wait_for_copy_groups<0>();
        __syncthreads();
    }

  private:
    struct Fragments {
        uint32_t a[Shape::DOWN][4], b[Shape::ACROSS / 2][4];
    };

    StageFetcher<Shape> fetcher;
    const Term &second;
    bool fetching_second = false;
    uint32_t ring;
    int slot;
    Fragments fragments[2]; // one step's are loaded while the step before is multiplied

    DEVICE void move_on_at_end() {
        if (fetching_second || fetcher.stages_left() > 0) return;
        fetcher.begin(second);
        fetching_second = true;
    }

    DEVICE void enter_stage(int next_slot) {
        slot = next_slot;
        if constexpr (!Shape::TURING) wait_for_copy_groups<STAGES - 2>();
        __syncthreads();
        load_step(0, fragments[0]);
    }

    // Calls after(i) once product i is issued.
    template <class T, class Work>
    static DEVICE void multiply_step(typename Shape::template Sums<SumOf<T>> &sums,
                                     const Fragments &now, Work after) {
        MmaLeft<T, Shape::TURING> a;
        MmaRight<T, Shape::TURING> b[Shape::ACROSS];
#pragma unroll
        for (int i = 0; i < PRODUCTS; i++) {
            const int down = i / Shape::ACROSS, across = i % Shape::ACROSS;
            if (across == 0) a = MmaLeft<T, Shape::TURING>(now.a[down]);
            if (down == 0)
                b[across] = MmaRight<T, Shape::TURING>(now.b[across / 2] + across % 2 * 2);
            mma(sums[down][across], a, b[across]);
            after(i);
        }
    }

    // By its last step every warp has read the stage, so its slot is refilled during that. Turing
    // spends its first step on storing the next stage, and then on fetching the one after.
    template <class T>
    DEVICE void multiply_stage(typename Shape::template Sums<SumOf<T>> &sums) {
        const int spent = slot, next = spent + 1 == STAGES ? 0 : spent + 1;
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const bool last = step + 1 == STEPS;
            if (last) {
                enter_stage(next);
            } else {
                load_step(step + 1, fragments[(step + 1) % 2]);
            }
            multiply_step<T>(sums, fragments[step % 2], [&](int product) {
                constexpr int STORES = Shape::TURING ? PASSES : 0, MOVES = STORES + PASSES;
#pragma unroll
                for (int move = 0; move < MOVES; move++) {
                    if (!(Shape::TURING ? step == 0 : last) || move * PRODUCTS / MOVES != product)
                        continue;
                    if (move < STORES) {
                        fetcher.store(next, move);
                    } else {
                        fetcher.start(spent, move - STORES);
                    }
                }
            });
        }
    }

    DEVICE void load_step(int step, Fragments &next) const {
        const int lane = threadIdx.x % WARP;
        const int a_row = Shape::warp_top() + lane % 16;
        const int b_row = Shape::M + Shape::warp_left() + lane % 8 + lane / 16 * 8;
        const uint32_t stage = ring + slot * Shape::STAGE_BYTES;
        const uint32_t a = stage + (swizzled<ROW>(a_row, lane / 16) ^ step * STEP_BYTES);
        const uint32_t b = stage + (swizzled<ROW>(b_row, lane / 8 % 2) ^ step * STEP_BYTES);
#pragma unroll
        for (int i = 0; i < Shape::DOWN; i++) load_matrices(next.a[i], a + i * 16 * ROW);
#pragma unroll
        for (int i = 0; i < Shape::ACROSS / 2; i++) load_matrices(next.b[i], b + i * 16 * ROW);
    }
};
