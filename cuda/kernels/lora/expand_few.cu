// An expansion for few rows, whose time is that of waiting for memory. So a warp takes one tile of
// 8 rows, asks for everything at once, and adds up the slices itself.
#include "kernels/lora/expansion.cuh"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP;
constexpr int SLICES_AT_ONCE = 8;

// Where it is gated, half of a block's warps have the gate, and the others the up.
QV_HOST_DEVICE int block_tiles(qv_expansion_kind kind) {
    return kind == QV_EXPAND_GATED ? WARPS / 2 : WARPS;
}

// Four ranks of a row, as qv_launch_sum_slices gives them.
DEVICE Four total_of(const qv_low &low, int64_t m, int64_t row, int64_t rank) {
    Four total{};
    float total_squares = 0.0f;
    const int slices = row < m && rank < low.rank ? int(low.slices) : 0;
    const float *sums = low.sums + row * low.rank + rank, *squares = low.squares + row;
#pragma unroll 1
    for (int first = 0; first < slices; first += SLICES_AT_ONCE) {
        Four parts[SLICES_AT_ONCE];
        float part_squares[SLICES_AT_ONCE];
#pragma unroll
        for (int i = 0; i < SLICES_AT_ONCE; i++, sums += m * low.rank, squares += m) {
            parts[i] = load_pack<float, 4>(sums, first + i < slices, true);
            part_squares[i] = low.squares && first + i < slices ? *squares : 0.0f;
        }
#pragma unroll
        for (int i = 0; i < SLICES_AT_ONCE; i++) {
            total = plus(total, parts[i]);
            total_squares += part_squares[i];
        }
    }
    const float factor = slices > 0 ? norm_factor(low, total_squares) : 0.0f;
    return times(total, Four{{factor, factor, factor, factor}});
}

template <class T>
__global__ void __launch_bounds__(THREADS, 4)
    expand_few(const __grid_constant__ qv_expansions job) {
    __shared__ Unit<T> ups[THREADS / 2];
    const bool gated = job.kind == QV_EXPAND_GATED;
    const int warp = threadIdx.x / WARP, tiles = block_tiles(job.kind);
    const qv_expansion &term = job.list[gated ? warp / tiles : blockIdx.y];
    const int64_t m = job.rows.m, rank = term.low.rank;
    const int64_t left = (int64_t(blockIdx.x) * tiles + warp % tiles) * TILE_COLUMNS;
    const Places places{blockIdx.z * 8 + lane_group(), left + lane_member() * UNIT, 0};
    const int columns = count_within(left, term.wide.columns, TILE_COLUMNS);
    let_next_kernel_start();
    if (blockIdx.z == 0 && threadIdx.x % WARP == 0 && columns > 0 && rank > 0)
        prefetch_to_l2(term.up + left * rank, uint32_t(columns * rank * sizeof(float)));
    wait_for_previous_kernel();

    Unit<T> unit = load_whole<T>(term.wide, m, places);
    RowPairSums sums = {};
#pragma unroll 1
    for (int64_t first_rank = 0; first_rank < rank && columns > 0; first_rank += RANK_STEP) {
        const int64_t own = first_rank + 4 * lane_member();
        Up up;
        load_up(up, term, left, own);
        multiply_row_pair<true>(sums, total_of(term.low, m, places.row, own), {}, term.scale, up);
    }
    unit = plus_sums<T>(unit, sums, 0);
    store_whole<T>(unit, term.wide, m, places);
    if (!gated) return;
    if (warp >= tiles) ups[threadIdx.x - THREADS / 2] = unit;
    __syncthreads();
    if (warp < tiles) store_whole<T>(swiglu<T>(unit, ups[threadIdx.x]), job.gated, m, places);
}

} // namespace

QV_LAUNCHER qv_launch_expand_few(const qv_gpu *gpu, const qv_expansions *job) {
    dim3 grid = grid_for(*job, [&](const qv_expansion &term) {
        return ceil_div(term.wide.columns, block_tiles(job->kind) * TILE_COLUMNS);
    });
    if (job->kind == QV_EXPAND_GATED) grid.y = 1;
    grid.z = unsigned(ceil_div(job->rows.m, 8));
    return with_16_bit_type(job->rows.dtype, [&](auto type) {
        return launch(gpu, {grid, THREADS, 0, true}, expand_few<decltype(type)>, *job);
    });
}
