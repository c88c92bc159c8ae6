// From wide rows to the rank: a block takes 64 rows, one slice of the columns and 16 ranks.
#include "kernels/lora/fragments.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
// With fewer rows, fetching the thin matrix again for each block would be what limits the speed.
constexpr int ROW_TILES = 8, ROWS = 8 * ROW_TILES;
constexpr int STEP = 4 * UNIT; // the columns of one load of a warp

using Four = Pack<float, 4>;

DEVICE void add(Four &total, const Four &more) {
#pragma unroll
    for (int i = 0; i < 4; i++) total.values[i] += more.values[i];
}

template <class T, bool TENSOR_CORES>
DEVICE void multiply_step(float (&sums)[ROW_TILES][4], const qv_shrinking &term, int64_t m,
                          int64_t top, int64_t first_rank, int64_t left) {
    const int64_t pitch = round_up(term.wide.columns, UNIT);
    const Places places{top + lane_group(), left + lane_member() * UNIT, 8};
    Unit<T> units[ROW_TILES];
    Floats down[2];
    load_units<T>(units, term.wide, m, places);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int64_t rank = first_rank + 8 * i + lane_group();
        down[i] = load_pack<float, UNIT>(term.down + rank * pitch + places.column,
                                         rank < term.low.rank && places.column < pitch, true);
    }
    apply_dropout<T>(units, term.wide, places);
    const float *first = down[0].values, *second = down[1].values;
    const auto multiply_tile = [&](int tile) {
        const Floats x = values_of<T>(units[tile]);
#pragma unroll
        for (int j = 0; j < UNIT; j += 2)
            multiply<TENSOR_CORES, true>(sums[tile], {first[j], second[j], first[j + 1], second[j + 1]},
                                         {x.values[j], x.values[j + 1]});
    };
    multiply_tile(0);
    if (top + 8 >= m) return;
#pragma unroll
    for (int tile = 1; tile < ROW_TILES; tile++) multiply_tile(tile);
}

// With few rows, the wait for the adapter's matrix would be most of the kernel's time.
DEVICE void prefetch_down(const qv_shrinking &term, int64_t first_rank, int64_t left) {
    constexpr int LINE = 32, LINES = QV_SLICE_COLUMNS / LINE;
    const int64_t pitch = round_up(term.wide.columns, UNIT);
    for (int line = threadIdx.x; line < RANK_STEP * LINES; line += THREADS) {
        const int64_t rank = first_rank + line / LINES, column = left + line % LINES * LINE;
        if (rank < term.low.rank && column < pitch) prefetch_line(term.down + rank * pitch + column);
    }
}

template <class T, bool TENSOR_CORES>
__global__ void __launch_bounds__(THREADS, TENSOR_CORES ? 2 : 1)
    shrink(const __grid_constant__ qv_shrinkings job) {
    // Padded, so that a warp's stores go to different banks.
    __shared__ alignas(16) float of_warp[WARPS][ROWS][RANK_STEP + 4];
    const qv_shrinking &term = job.list[blockIdx.y];
    const qv_low &low = term.low;
    const unsigned rank_steps = unsigned(ceil_div(low.rank, RANK_STEP));
    const unsigned slice = blockIdx.x / rank_steps % unsigned(low.slices);
    const int64_t m = job.rows.m, top = int64_t(blockIdx.x / rank_steps / unsigned(low.slices)) * ROWS;
    const int64_t first_rank = blockIdx.x % rank_steps * RANK_STEP;
    const int64_t left = int64_t(slice) * QV_SLICE_COLUMNS;
    const int64_t right = min64(left + QV_SLICE_COLUMNS, term.wide.columns);
    let_next_kernel_start();
    if (top == 0) prefetch_down(term, first_rank, left);
    wait_for_previous_kernel();
    if (top >= m) return;

    const int warp = threadIdx.x / WARP;
    float sums[ROW_TILES][4] = {};
#pragma unroll 1
    for (int64_t column = left + warp * STEP; column < right; column += WARPS * STEP)
        multiply_step<T, TENSOR_CORES>(sums, term, m, top, first_rank, column);
#pragma unroll
    for (int i = 0; i < 4 * ROW_TILES; i++)
        of_warp[warp][i / 4 * 8 + 2 * lane_member() + i % 2][lane_group() + i % 4 / 2 * 8] =
            sums[i / 4][i % 4];
    __syncthreads();

    const int row = threadIdx.x / 4, rank = 4 * lane_member();
    static_assert(THREADS == 4 * ROWS);
    if (top + row >= m || first_rank + rank >= low.rank) return;
    Four total = load_pack<float, 4>(&of_warp[0][row][rank]);
#pragma unroll
    for (int other = 1; other < WARPS; other++)
        add(total, load_pack<float, 4>(&of_warp[other][row][rank]));
    store_pack(low.sums + (slice * m + top + row) * low.rank + first_rank + rank, total);
}

__global__ void __launch_bounds__(THREADS) sum_slices(const __grid_constant__ qv_shrinkings job) {
    const qv_shrinking &term = job.list[blockIdx.y];
    const qv_low &low = term.low;
    const int64_t count = job.rows.m * low.rank, index = grid_thread();
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (index >= count) return;
    float total = low.sums[index];
#pragma unroll 8
    for (int64_t slice = 1; slice < low.slices; slice++) total += low.sums[slice * count + index];
    low.sums[index] = total;
    const int64_t row = index / low.rank, rank = index % low.rank;
    if (term.copy && rank < term.copied_rank) term.copy[row * term.copied_rank + rank] = total;
}

} // namespace

QV_LAUNCHER qv_launch_shrink(const qv_gpu *gpu, const qv_shrinkings *job) {
    const dim3 grid = grid_for(*job, [&](const qv_shrinking &term) {
        return ceil_div(job->rows.m, ROWS) * term.low.slices * ceil_div(term.low.rank, RANK_STEP);
    });
    return with_wide_type(job->rows, [&](auto type, auto tensor_cores) {
        return launch(gpu, {grid, THREADS, 0, true}, shrink<decltype(type), tensor_cores.value>,
                      *job);
    });
}

QV_LAUNCHER qv_launch_sum_slices(const qv_gpu *gpu, const qv_shrinkings *job) {
    const dim3 grid = grid_for(*job, [&](const qv_shrinking &term) {
        return ceil_div(job->rows.m * term.low.rank, THREADS);
    });
    return launch(gpu, {grid, THREADS, 0, true}, sum_slices, *job);
}
