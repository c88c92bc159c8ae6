// The int8 product on Hopper, in one kernel. A tile's int32 sums are scaled by row in their
// registers, 16-bit instructions add the outlier columns to them (codes are exact in f16
// and bf16), and the row's unit, the weight scale, bias and activation come just before the only
// store.
#include <algorithm>

#include "kernels/common/row_unit.cuh"
#include "kernels/hopper/handoff.cuh"
#include "kernels/hopper/main_loop.cuh"
#include "kernels/hopper/outlier_panel.cuh"
#include "kernels/hopper/shared_depth.cuh"
#include "kernels/hopper/tensor_map.cuh"
#include "kernels/hopper/tile_writer.cuh"
#include "kernels/int8.h"

namespace {

static_assert(QV_PANEL_COLUMNS * 2 == ROW_BYTES && QV_PANEL_STEP * 2 == MMA_BYTES);
constexpr int PANEL_STEPS = QV_PANEL_COLUMNS / QV_PANEL_STEP;

struct Job {
    CUtensorMap a, b, gathered_x, gathered_weight, y;
    qv_scaled_product product;
    Schedule schedule;
};

// What follows the integer product. Each has kernels of its own: one with two endings was some
// microseconds slower.
enum class Ending { ROTATED, GATHERED_OUTLIERS, OWN_OUTLIERS };

template <class T, Ending ENDING, int TILE_M, int TILE_N, int STAGES>
struct Block {
    static constexpr bool ROTATED = ENDING == Ending::ROTATED,
                          GATHERED = ENDING == Ending::GATHERED_OUTLIERS,
                          GATHERS = ENDING == Ending::OWN_OUTLIERS;
    using Loop = MainLoop<TILE_M, TILE_N, STAGES>;
    using Panel = OutlierPanel<T, TILE_M, TILE_N>;
    static constexpr int CONSUMER_WARPS = Loop::CONSUMER_WARPS;
    // The widest tile needs the registers of a whole warp group's worth of helpers to be handed
    // over.
    static constexpr bool TRADES_REGISTERS = TILE_N == 256;
    static constexpr bool SHARES_DEPTH = TILE_M == 64 && TILE_N == 64;
    static constexpr int PRODUCERS = TRADES_REGISTERS ? 1 : TILE_M == 128 ? 2 : 4;
    static constexpr int HELPERS = TRADES_REGISTERS ? 4 : PRODUCERS + 1 + GATHERS * Panel::WARPS;
    static constexpr int THREADS = (CONSUMER_WARPS + HELPERS) * WARP;
    // 80 to 128 registers a thread. Those that a tile doesn't need go to the quantizers' blocks.
    static constexpr int THREADS_BOUND = TRADES_REGISTERS              ? THREADS
                                         : GATHERS                     ? std::max(THREADS, 512)
                                         : TILE_N == 64                ? 768
                                         : TILE_M * TILE_N < 128 * 128 ? 640
                                                                       : 512;

    struct Shared {
        typename Loop::Storage ring;
        WarpSlots slots[CONSUMER_WARPS];
        std::conditional_t<GATHERS, Panel, char> panel;
        ColumnTerms<TILE_N> columns;
        typename Loop::Barriers barriers;
        SharedDepth<CONSUMER_WARPS> depth;
    };

    const Job &job;
    Shared &shared;
    Loop loop;

    DEVICE Block(const Job &job, Shared &shared)
        : job(job), shared(shared), loop(shared.ring, shared.barriers, job.schedule) {}

    // This block's share of some stages.
    struct Run {
        int first, count;
    };

    DEVICE Run share_of(int stages) const {
        if (!SHARES_DEPTH) return {0, stages};
        const int share = job.schedule.share(), first = job.schedule.edge(stages, share);
        return {first, job.schedule.edge(stages, share + 1) - first};
    }

    // The stages of the integer product, then whole gathered panels, then the instructions that one
    // more panel has columns for.
    struct Work {
        Run integers, panels;
        int last_steps;
    };

    // With gathered outliers, only after the wait for them.
    DEVICE Work work() const {
        const ProductDepths depths =
            GATHERED ? depths_of(job.product) : ProductDepths{int(job.product.k), 0};
        const int steps = depths.floats / QV_PANEL_STEP;
        const bool is_last = !SHARES_DEPTH || job.schedule.share() == job.schedule.shares - 1;
        return {share_of((depths.codes + ROW_BYTES - 1) / ROW_BYTES), share_of(steps / PANEL_STEPS),
                is_last ? steps % PANEL_STEPS : 0};
    }

    DEVICE void fetch_operands(int producer) {
        const int m = int(job.product.m), n = int(job.product.n);
        prefetch_tensor_map(job.a);
        prefetch_tensor_map(job.b);
        const bool has_panels = GATHERED && job.product.outliers.x;
        if (has_panels) {
            prefetch_tensor_map(job.gathered_x);
            prefetch_tensor_map(job.gathered_weight);
            wait_for_previous_kernel();
        }
        const Work todo = work();
        const FillStart start{todo.integers.first * ROW_BYTES, true};
        job.schedule.for_each_tile([&](Tile tile, uint32_t) {
            loop.template fill<PRODUCERS>(job.a, tile.top, 0, job.b, tile.left, 0, ROW_BYTES,
                                          todo.integers.count, producer, start);
            if (!has_panels) return;
            loop.template fill<PRODUCERS>(job.gathered_x, tile.top + todo.panels.first * m, m,
                                          job.gathered_weight, tile.left + todo.panels.first * n, n,
                                          0, todo.panels.count + (todo.last_steps > 0), producer);
        });
    }

    DEVICE void fetch_terms() const {
        const qv_scaled_product &product = job.product;
        if (stores_by_tma(product.output, product.n, TILE_N) && is_elected())
            prefetch_tensor_map(job.y);
        job.schedule.for_each_tile([&](Tile tile, uint32_t parity) {
            const int column = tile.left + threadIdx.x % WARP * (TILE_N / WARP);
            if (column < product.n) prefetch_line(product.b.scales + column);
            wait_for_previous_kernel();
            shared.columns.fetch(product.b.scales, product.output, tile.left, int(product.n),
                                 parity);
        });
    }

    DEVICE void gather_outliers(int thread) const {
        uint32_t parity = 0;
        job.schedule.for_each_tile([&](Tile tile, uint32_t) {
            shared.panel.gather(job.product, job.schedule, tile, thread, parity);
        });
    }

    // Whether this warp has whole sums to finish.
    template <class Sum>
    DEVICE bool join_shares(Sum (&sums)[TILE_N / 2], int warp) const {
        if constexpr (SHARES_DEPTH) {
            static_assert(sizeof shared.ring >= TILE_M * TILE_N * sizeof(Sum));
            if (job.schedule.shares > 1)
                return shared.depth.join(sums, warp, job.schedule, shared.ring.stages[0]);
        }
        return true;
    }

    DEVICE void compute(int warp) {
        const qv_scaled_product &product = job.product;
        const int lane = threadIdx.x % WARP, group = warp / 4;
        TileWriter<T, TILE_N> writer(shared.slots[warp], job.y, product.output, int(product.m),
                                     int(product.n), ROTATED && product.accumulates);
        if (GATHERED) wait_for_previous_kernel();
        const Work todo = work();
        const int stages = __shfl_sync(ALL_LANES, todo.integers.count, 0);
        const int panels = __shfl_sync(ALL_LANES, todo.panels.count, 0);
        const int last_steps = __shfl_sync(ALL_LANES, todo.last_steps, 0);
        [[maybe_unused]] uint32_t panel_parity = 0;
        job.schedule.for_each_tile([&](Tile tile, uint32_t parity) {
            const int top = tile.top + warp * SLOT_ROWS;
            const int64_t rows[2] = {min64(top + lane / 4, product.m - 1),
                                     min64(top + lane / 4 + 8, product.m - 1)};
            if (!GATHERED) wait_for_previous_kernel();
            const float scales[2] = {product.a.scales[rows[0]], product.a.scales[rows[1]]};
            int32_t exact[TILE_N / 2] = {};
            loop.template multiply<int8_t>(exact, group, stages);
            if (ROTATED && !join_shares(exact, warp)) return;
            float sums[TILE_N / 2];
            const RowUnit units[2] = {{product.outliers, scales[0]}, {product.outliers, scales[1]}};
#pragma unroll
            for (int i = 0; i < TILE_N / 2; i++)
                sums[i] = float(exact[i]) * units[i / 2 % 2].code_worth;

            if constexpr (GATHERED) {
                loop.template multiply<T>(sums, group, panels);
                if (last_steps) loop.template multiply_partly<T>(sums, group, last_steps);
            }
            if constexpr (GATHERS) shared.panel.multiply(sums, group, panel_parity);
            if (!ROTATED && !join_shares(sums, warp)) return;

            shared.columns.begin_reading(parity);
            writer.write(top, tile.left, [&](int j, int h) {
                return ROTATED ? shared.columns.template apply_unfused<T>(sums, j, h)
                               : shared.columns.template apply<T>(sums, j, h, units[h].size);
            });
            shared.columns.end_reading();
        });
        writer.drain();
    }

    DEVICE void run() {
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
        if (threadIdx.x == 0) {
            loop.init();
            shared.columns.init(1, CONSUMER_WARPS);
            if constexpr (SHARES_DEPTH) shared.depth.init(job.schedule.shares);
            if constexpr (GATHERS) shared.panel.init(CONSUMER_WARPS);
        }
        let_next_kernel_start();
        publish_barriers();
        if (warp < CONSUMER_WARPS) {
            if constexpr (TRADES_REGISTERS) grow_registers<224>();
            compute(warp);
        } else {
            if constexpr (TRADES_REGISTERS) shrink_registers<56>();
            const int helper = warp - CONSUMER_WARPS;
            if (helper < PRODUCERS && is_elected()) fetch_operands(helper);
            if (helper == PRODUCERS) fetch_terms();
            if constexpr (GATHERS) {
                if (helper > PRODUCERS)
                    gather_outliers(threadIdx.x - (THREADS - Panel::WARPS * WARP));
            }
        }
    }
};

cudaError_t map_operands(Job &job, const qv_hopper_plan &plan) {
    const qv_scaled_product &product = job.product;
    const int a_rows = plan.tile_m / plan.cluster_n, b_rows = plan.tile_n / plan.cluster_m;
    QV_RETURN_ON_ERROR(map_matrix(&job.a, product.a.codes, product.m + product.spare_rows,
                                  product.k, product.a.pitch, a_rows));
    QV_RETURN_ON_ERROR(
        map_matrix(&job.b, product.b.codes, product.n, product.k, product.b.pitch, b_rows));
    if (product.outliers.gathered_x) {
        const int64_t panels = ceil_div(product.k, QV_PANEL_COLUMNS);
        QV_RETURN_ON_ERROR(map_matrix(&job.gathered_x, product.outliers.gathered_x,
                                      panels * product.m, ROW_BYTES, ROW_BYTES, a_rows));
        QV_RETURN_ON_ERROR(map_matrix(&job.gathered_weight, product.outliers.gathered_weight,
                                      panels * product.n, ROW_BYTES, ROW_BYTES, b_rows));
    }
    if (!stores_by_tma(product.output, product.n, plan.tile_n)) return cudaSuccess;
    return map_matrix(&job.y, product.output.y, product.m, 2 * product.n, 2 * product.n, SLOT_ROWS,
                      product.accumulates ? product.dtype : QV_U8);
}

template <class T, Ending ENDING>
cudaError_t launch_tiles(const qv_gpu *gpu, const Job &job, const qv_hopper_plan &plan) {
    // An outlier panel takes a stage's room. Most rings leave some for a quantizer's blocks too.
    constexpr bool GATHERS = ENDING == Ending::OWN_OUTLIERS;
    const auto is = [&](int m, int n) { return plan.tile_m == m && plan.tile_n == n; };
    if constexpr (!GATHERS) {
        if (is(128, 256)) return launch_blocks<Block<T, ENDING, 128, 256, 4>>(gpu, job);
    }
    if (is(128, 160)) return launch_blocks<Block<T, ENDING, 128, 160, GATHERS ? 4 : 5>>(gpu, job);
    if (is(128, 128)) return launch_blocks<Block<T, ENDING, 128, 128, GATHERS ? 4 : 6>>(gpu, job);
    if (is(128, 96)) return launch_blocks<Block<T, ENDING, 128, 96, GATHERS ? 5 : 6>>(gpu, job);
    if (is(128, 64)) return launch_blocks<Block<T, ENDING, 128, 64, GATHERS ? 6 : 7>>(gpu, job);
    if (is(64, 128)) return launch_blocks<Block<T, ENDING, 64, 128, GATHERS ? 7 : 8>>(gpu, job);
    if (is(64, 64)) return launch_blocks<Block<T, ENDING, 64, 64, GATHERS ? 11 : 12>>(gpu, job);
    return cudaErrorInvalidConfiguration;
}

} // namespace

QV_LAUNCHER qv_launch_hopper_product(const qv_gpu *gpu, const qv_scaled_product *product,
                                     const qv_hopper_plan *plan) {
    Job job{{}, {}, {}, {}, {}, *product, Schedule(*plan, product->m, product->n)};
    QV_RETURN_ON_ERROR(map_operands(job, *plan));
    return with_16_bit_type(product->dtype, [&](auto type) {
        using T = decltype(type);
        if (product->rotated) return launch_tiles<T, Ending::ROTATED>(gpu, job, *plan);
        if (product->outliers.pack_flags)
            return launch_tiles<T, Ending::OWN_OUTLIERS>(gpu, job, *plan);
        return launch_tiles<T, Ending::GATHERED_OUTLIERS>(gpu, job, *plan);
    });
}
