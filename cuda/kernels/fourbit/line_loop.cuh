// Hopper's main loop over a 4-bit weight. Codes come by TMA, are looked up into registers and form
// the wide operand of wgmma; x stays in shared memory as the other one.
#pragma once

#include "kernels/fourbit/pairs.cuh"
#include "kernels/hopper/ring.cuh"
#include "kernels/hopper/tensor_map.cuh"
#include "kernels/hopper/wgmma.cuh"

#define SUMS_8(as, i) SUMS_4(as, i), SUMS_4(as, i + 4)
DEFINE_WGMMA_FROM_REGISTERS("m64n16", 8,
                            "{%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, %13, 1, 1, %14",
                            SUMS_8)
DEFINE_WGMMA_FROM_REGISTERS("m64n256", 128,
                            "{" NAMES_128 "}, {%128,%129,%130,%131}, %132, %133, 1, 1, %134",
                            SUMS_128)

static_assert(SPAN_COLUMNS == 2 * ROW_BYTES && QUARTER_COLUMNS == BOX_SIDE);

// A lane's weights for the four instructions that take a quarter of a span.
using Quarter = uint32_t[QUARTER_COLUMNS / 16][4];

// Plain zeros would be moved into the loop, where the compiler then waits for each product.
template <int COUNT>
DEVICE void clear_sums(float (&sums)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("mov.f32 %0, 0f00000000;" : "=f"(sums[i]));
}

// Returns once the products before these have ended, so the next quarter is decoded under these.
template <class T, int COUNT>
DEVICE void multiply_quarter(float (&sums)[COUNT], Quarter &weights, uint32_t x_tile) {
#pragma unroll
    for (auto &step : weights) pin_sums(step);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4; step++)
        wgmma<T>(sums, weights[step], tile_descriptor(x_tile) + step * (MMA_BYTES >> 4));
    wgmma_commit();
    wgmma_wait<1>();
}

// A barrier of the whole block, at which the warps that fetch needn't wait for the table.
template <int THREADS>
DEVICE void arrive_at_start() {
    asm volatile("barrier.arrive 2, %0;" ::"n"(THREADS) : "memory");
}

template <int THREADS>
DEVICE void wait_at_start() {
    asm volatile("barrier.sync 2, %0;" ::"n"(THREADS) : "memory");
}

// A team has a warp for every 16 lines. A stage of codes has a span, and one of x X_QUARTERS
// quarters of a span.
template <int ROWS_, int LINES_, int CODE_STAGES_, int X_STAGES_, int X_QUARTERS_>
struct LoopShape {
    static constexpr int ROWS = ROWS_, LINES = LINES_, CODE_STAGES = CODE_STAGES_,
                         X_STAGES = X_STAGES_, X_QUARTERS = X_QUARTERS_;
    static constexpr int BOX_LINES = LINES / 2, WARPS = LINES / 16;
};

struct LineMaps {
    CUtensorMap codes, x;

    template <class S>
    cudaError_t describe(const qv_foreign_layer &layer) {
        const qv_fourbit_weight &parts = layer.weight.fourbit.parts;
        const int64_t k = parts.k;
        QV_RETURN_ON_ERROR(
            map_matrix(&codes, parts.codes + parts.first / 2, parts.n, k / 2, k / 2, S::BOX_LINES));
        return map_matrix(&x, layer.x, layer.m, 2 * k, 2 * k, S::ROWS);
    }
};

// Rows of x from `top` on, times two boxes of lines, over every `span_step`th span of k.
struct LineTile {
    int top, first_box, second_box, first_span, span_step, end_span;
};

// One thread fetches, and a team of warps multiplies.
template <class T, class S>
class LineLoop {
    static constexpr int QUARTER_BYTES = S::ROWS * ROW_BYTES;
    using CodeRing = Ring<S::LINES * ROW_BYTES, S::CODE_STAGES>;
    using XRing = Ring<S::X_QUARTERS * QUARTER_BYTES, S::X_STAGES>;

  public:
    struct Storage {
        typename CodeRing::Storage codes;
        typename XRing::Storage x;
    };

    struct Barriers {
        typename CodeRing::Barriers codes;
        typename XRing::Barriers x;
    };

    DEVICE LineLoop(const LineMaps &maps, const qv_gpu_fourbit &weight, Storage &storage,
                    Barriers &barriers)
        : maps(maps), weight(weight), storage(storage), codes(storage.codes, barriers.codes),
          x(storage.x, barriers.x) {}

    // By one thread, before the block synchronizes.
    DEVICE void init() const {
        codes.init(S::WARPS);
        x.init(S::WARPS);
        publish_to_tma();
    }

    // Hints, for the time before the previous kernel ends: those among the first `spans` of k.
    DEVICE void prefetch(const LineTile &tile, int spans) const {
        prefetch_tensor_map(maps.x);
        for (int span = tile.first_span; span < spans; span += tile.span_step) {
            tma_prefetch(maps.codes, span * ROW_BYTES, tile.first_box);
            tma_prefetch(maps.codes, span * ROW_BYTES, tile.second_box);
        }
    }

    DEVICE void fetch(const LineTile &tile) {
#pragma unroll 1
        for (int span = tile.first_span; span < tile.end_span;
             span += tile.span_step, codes.advance()) {
            codes.begin_filling();
            const uint32_t filled = codes.filled(codes.stage);
            tma_load(codes.address(), maps.codes, span * ROW_BYTES, tile.first_box, filled);
            tma_load(codes.address() + S::BOX_LINES * ROW_BYTES, maps.codes, span * ROW_BYTES,
                     tile.second_box, filled);
            for (int quarter = 0; quarter < 4; x.advance()) {
                x.begin_filling();
                for (int i = 0; i < S::X_QUARTERS; i++, quarter++) {
                    tma_load(x.address() + i * QUARTER_BYTES, maps.x,
                             (4 * span + quarter) * ROW_BYTES, tile.top, x.filled(x.stage));
                }
            }
        }
    }

    static DEVICE int upper_line() {
        return threadIdx.x / WARP % S::WARPS * 16 + threadIdx.x % WARP / 4;
    }

    // Which row of the weight a line of the tile is. It may lie outside.
    static DEVICE int feature_of(const LineTile &tile, int line) {
        return line + (line < S::BOX_LINES ? tile.first_box : tile.second_box - S::BOX_LINES);
    }

    // The next three are the team's steps for a tile. The first may precede the wait for the
    // previous kernel, and the table is needed only by the last.
    DEVICE void aim_at(const LineTile &tile) {
        const int feature = feature_of(tile, upper_line()), last = int(weight.parts.n) - 1;
        starts[0] = first_run_of(weight, min(feature, last));
        starts[1] = first_run_of(weight, min(feature + 8, last));
        if (tile.first_span < tile.end_span) {
            prefetch_scale(weight, (threadIdx.x % 2 ? starts[1] : starts[0]) +
                                       tile.first_span * (SPAN_COLUMNS / RUN_COLUMNS));
        }
    }

    DEVICE void begin(const LineTile &tile) {
        scales.fetch(weight, starts, tile.first_span * SPAN_COLUMNS);
        offset = fetch_offset(weight);
    }

    DEVICE void multiply(float (&sums)[S::ROWS / 2], const LineTile &tile, const PairTable &table) {
        const bool is_leader = threadIdx.x % WARP == 0;
        const uint32_t own_column = table.own_column();
        uint32_t read_x = 0; // the barrier of the last stage of x that was multiplied in full
        clear_sums(sums);
#pragma unroll 1
        for (int span = tile.first_span; span < tile.end_span;
             span += tile.span_step, codes.advance()) {
            uint32_t run_scales[4][2];
            decode_scales(span, table, run_scales);
            scales.fetch(weight, starts, (span + tile.span_step) * SPAN_COLUMNS);
            codes.wait_until_filled();
#pragma unroll
            for (int quarter = 0; quarter < 4; quarter++) {
                const int place = quarter % S::X_QUARTERS;
                Quarter weights;
                decode_quarter(weights, quarter, own_column, run_scales[quarter]);
                if (place == 0) x.wait_until_filled();
                multiply_quarter<T>(sums, weights, x.address() + place * QUARTER_BYTES);
                if (quarter == 3 && is_leader) barrier_arrive(codes.drained(codes.stage));
                if (place == 0 && read_x && is_leader) barrier_arrive(read_x);
                if (place == S::X_QUARTERS - 1) read_x = x.drained(x.stage), x.advance();
            }
        }
        wgmma_wait<0>();
        pin_sums(sums);
        if (read_x && is_leader) barrier_arrive(read_x);
    }

  private:
    const LineMaps &maps;
    const qv_gpu_fourbit &weight;
    Storage &storage;
    CodeRing codes;
    XRing x;
    uint32_t starts[2];
    SpanScales scales;
    float offset;

    // By quarter and run.
    DEVICE void decode_scales(int span, const PairTable &table, uint32_t (&of_run)[4][2]) {
        const uint32_t held = scales.decode<T>(weight, table, offset);
#pragma unroll
        for (int i = 0; i < 4; i++)
            of_run[i][0] = of_run[i][1] = __shfl_sync(ALL_LANES, held, i, 4);
        if (!runs_differ(weight)) return;
        scales.fetch(weight, starts, span * SPAN_COLUMNS + RUN_COLUMNS);
        const uint32_t later = scales.decode<T>(weight, table, offset);
#pragma unroll
        for (int i = 0; i < 4; i++) of_run[i][1] = __shfl_sync(ALL_LANES, later, i, 4);
    }

    // In the MMA's order of k, a lane has the same byte of every word of its lines.
    DEVICE void decode_quarter(Quarter &weights, int quarter, uint32_t own_column,
                               const uint32_t (&run_scales)[2]) const {
        const uint8_t *own_line = storage.codes.stages[codes.stage] + upper_line() * ROW_BYTES;
        const uint32_t picker = byte_picker(threadIdx.x % 4);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int run = i / 2, lower = i % 2;
            const int swizzled = (2 * quarter + run) ^ threadIdx.x % WARP / 4;
            const auto words = load_pack<uint32_t, 4>(reinterpret_cast<const uint32_t *>(
                own_line + lower * 8 * ROW_BYTES + swizzled * 16));
#pragma unroll
            for (int word = 0; word < 4; word++) {
                weights[2 * run + word / 2][word % 2 * 2 + lower] = scale_pair<T>(
                    look_up_pair(own_column, words.values[word], picker), run_scales[run], lower);
            }
        }
    }
};
