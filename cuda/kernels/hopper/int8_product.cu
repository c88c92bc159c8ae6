// The int8 product on Hopper, in one kernel. A tile's int32 sums are scaled by row in their
// registers, 16-bit instructions add the gathered outlier columns to them (codes are exact in f16
// and bf16), and the row's unit, the weight scale, bias and activation come just before the only
// store.
#include "kernels/common/row_unit.cuh"
#include "kernels/hopper/handoff.cuh"
#include "kernels/hopper/main_loop.cuh"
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
    int early_columns;
};

// ROTATED has kernels of its own: one with both endings was some microseconds slower.
template <class T, bool ROTATED, int TILE_M, int TILE_N, int STAGES>
struct Block {
    using Loop = MainLoop<TILE_M, TILE_N, STAGES>;
    using Sums = float[TILE_N / 2];
    static constexpr int CONSUMER_WARPS = Loop::CONSUMER_WARPS;
    // The widest tile needs the registers of a whole warp group's worth of helpers to be handed
    // over.
    static constexpr bool TRADES_REGISTERS = TILE_N == 256;
    static constexpr int PRODUCERS = TRADES_REGISTERS ? 1 : TILE_M == 128 ? 2 : 4;
    static constexpr int THREADS = (CONSUMER_WARPS + (TRADES_REGISTERS ? 4 : PRODUCERS + 1)) * WARP;

    struct Shared {
        typename Loop::Storage ring;
        WarpSlots slots[CONSUMER_WARPS];
        ColumnTerms<TILE_N> columns;
        typename Loop::Barriers barriers;
    };

    const Job &job;
    Shared &shared;
    Loop loop;

    DEVICE Block(const Job &job, Shared &shared)
        : job(job), shared(shared), loop(shared.ring, shared.barriers, job.schedule) {}

    // The stages of the integer product, and the 16-bit instructions after it.
    struct Work {
        int integer_stages, float_steps;
    };

    DEVICE Work work() const {
        const ProductDepths depths = depths_of(job.product);
        return {(depths.codes + ROW_BYTES - 1) / ROW_BYTES, depths.floats / QV_PANEL_STEP};
    }

    // While x is still being quantized. The top patch of each column of tiles asks for its codes.
    DEVICE void prefetch_weight() const {
        const Schedule &schedule = job.schedule;
        const Tile tile = schedule.tile_of(schedule.first_patch());
        if (tile.top >= TILE_M * schedule.cluster_m) return;
        const int row = tile.left + schedule.rank_m() * (TILE_N / schedule.cluster_m);
        for (int column = 0; column < job.early_columns; column += ROW_BYTES)
            tma_prefetch(job.b, column, row);
    }

    DEVICE void fetch_operands(int producer) {
        prefetch_tensor_map(job.a);
        prefetch_tensor_map(job.b);
        if (producer == 0) prefetch_weight();
        wait_for_previous_kernel();
        const Work todo = work();
        job.schedule.for_each_tile([&](Tile tile, uint32_t) {
            loop.template fill<PRODUCERS>(job.a, tile.top, 0, job.b, tile.left, 0, ROW_BYTES,
                                          todo.integer_stages, producer);
            loop.template fill<PRODUCERS>(job.gathered_x, tile.top, int(job.product.m),
                                          job.gathered_weight, tile.left, int(job.product.n), 0,
                                          (todo.float_steps + PANEL_STEPS - 1) / PANEL_STEPS,
                                          producer);
        });
    }

    DEVICE void fetch_terms() const {
        const qv_scaled_product &product = job.product;
        wait_for_previous_kernel();
        job.schedule.for_each_tile([&](Tile tile, uint32_t parity) {
            shared.columns.fetch(threadIdx.x % WARP, WARP, product.b.scales, product.output,
                                 tile.left, product.n, parity);
        });
    }

    DEVICE void compute(int warp) {
        const qv_scaled_product &product = job.product;
        const int lane = threadIdx.x % WARP, group = warp / 4;
        TileWriter<T, TILE_N> writer(shared.slots[warp], job.y, product.output, int(product.m),
                                     int(product.n), ROTATED && product.accumulates);
        wait_for_previous_kernel();
        const Work todo = work();
        const int stages = __shfl_sync(ALL_LANES, todo.integer_stages, 0);
        const int steps = __shfl_sync(ALL_LANES, todo.float_steps, 0);
        job.schedule.for_each_tile([&](Tile tile, uint32_t parity) {
            const int top = tile.top + warp * SLOT_ROWS;
            const int64_t rows[2] = {min64(top + lane / 4, product.m - 1),
                                     min64(top + lane / 4 + 8, product.m - 1)};
            const float scales[2] = {product.a.scales[rows[0]], product.a.scales[rows[1]]};
            int32_t exact[TILE_N / 2] = {};
            loop.template multiply<int8_t>(exact, group, stages);
            Sums sums;
            const RowUnit units[2] = {{product.outliers, scales[0]}, {product.outliers, scales[1]}};
#pragma unroll
            for (int i = 0; i < TILE_N / 2; i++)
                sums[i] = float(exact[i]) * units[i / 2 % 2].code_worth;

            if constexpr (!ROTATED) {
                loop.template multiply<T>(sums, group, steps / PANEL_STEPS);
                if (steps % PANEL_STEPS)
                    loop.template multiply_partly<T>(sums, group, steps % PANEL_STEPS);
            }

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
    if (product.outliers.x) {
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

template <class T, bool ROTATED>
cudaError_t launch_tiles(const qv_gpu *gpu, const Job &job, const qv_hopper_plan &plan) {
    const auto is = [&](int m, int n) { return plan.tile_m == m && plan.tile_n == n; };
    if (is(128, 256)) return launch_blocks<Block<T, ROTATED, 128, 256, 4>>(gpu, job);
    if (is(128, 128)) return launch_blocks<Block<T, ROTATED, 128, 128, 6>>(gpu, job);
    if (is(128, 64)) return launch_blocks<Block<T, ROTATED, 128, 64, 7>>(gpu, job);
    if (is(64, 128)) return launch_blocks<Block<T, ROTATED, 64, 128, 7>>(gpu, job);
    if (is(64, 64)) return launch_blocks<Block<T, ROTATED, 64, 64, 10>>(gpu, job);
    if (is(64, 32)) return launch_blocks<Block<T, ROTATED, 64, 32, 14>>(gpu, job);
    return cudaErrorInvalidConfiguration;
}

} // namespace

QV_LAUNCHER qv_launch_hopper_product(const qv_gpu *gpu, const qv_scaled_product *product,
                                     const qv_hopper_plan *plan) {
    Job job{
        {}, {}, {}, {}, {}, *product, Schedule(*plan, product->m, product->n), plan->early_columns};
    QV_RETURN_ON_ERROR(map_operands(job, *plan));
    return with_16_bit_type(product->dtype, [&](auto type) {
        return with_flag(product->rotated, [&](auto rotated) {
            return launch_tiles<decltype(type), rotated.value>(gpu, job, *plan);
        });
    });
}
