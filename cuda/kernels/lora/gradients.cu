// The adapters' gradients. A block takes 64 columns and 16 ranks over all rows, so that no sum is
// shared between blocks.
#include "kernels/lora/fragments.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int COLUMNS = 8 * UNIT;
constexpr int UNITS = 8; // that a lane loads at a time, 4 rows apart
constexpr int WARP_ROWS = 4 * UNITS;

// A product takes value j of half of the units; all of them at once would need more registers.
template <class T, bool TENSOR_CORES>
DEVICE void multiply_rows(float (&totals)[UNIT][4], const qv_thin_gradient &term, int64_t m,
                          Places places, int64_t rank) {
    Unit<T> units[UNITS];
    float low[UNITS][2];
    load_units<T>(units, term.wide, m, places);
    const float *source = term.low + places.row * term.low_stride + rank;
    const int rows = count_within(places.row, m, WARP_ROWS);
    const int ranks = count_within(rank, term.gradient.rows, RANK_STEP);
#pragma unroll
    for (int i = 0; i < UNITS; i++, source += 4 * term.low_stride) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            low[i][half] = 4 * i < rows && 8 * half < ranks ? source[8 * half] : 0.0f;
    }
    apply_dropout<T>(units, term.wide, places);
#pragma unroll
    for (int product = 0; product < 2 * UNIT; product++) {
        const int j = product % UNIT, first = product / UNIT * UNITS / 2;
        // The tensor cores round a sum towards zero, so they get only short ones.
        float sums[4] = {};
#pragma unroll
        for (int i = first; i < first + UNITS / 2; i += 2)
            multiply<TENSOR_CORES, true>(
                sums, {low[i][0], low[i][1], low[i + 1][0], low[i + 1][1]},
                {values_of<T>(units[i]).values[j], values_of<T>(units[i + 1]).values[j]});
#pragma unroll
        for (int i = 0; i < 4; i++) totals[j][i] += sums[i];
    }
}

template <class T, bool TENSOR_CORES>
__global__ void __launch_bounds__(THREADS, TENSOR_CORES ? 2 : 1)
    thin_gradients(const __grid_constant__ qv_thin_gradients job) {
    __shared__ float of_warp[WARPS][RANK_STEP][COLUMNS + 1];
    const qv_thin_gradient &term = job.list[blockIdx.y];
    const qv_thin &gradient = term.gradient;
    const unsigned rank_steps = unsigned(ceil_div(gradient.rows, RANK_STEP));
    const int64_t first_rank = blockIdx.x % rank_steps * RANK_STEP;
    const int64_t left = int64_t(blockIdx.x / rank_steps) * COLUMNS;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (left >= gradient.columns) return;

    const int warp = threadIdx.x / WARP;
    float totals[UNIT][4] = {};
#pragma unroll 1
    for (int64_t top = warp * WARP_ROWS; top < job.rows.m; top += WARPS * WARP_ROWS)
        multiply_rows<T, TENSOR_CORES>(totals, term, job.rows.m,
                                       {top + lane_member(), left + lane_group() * UNIT, 4},
                                       first_rank + lane_group());
#pragma unroll
    for (int i = 0; i < 4 * UNIT; i++)
        of_warp[warp][lane_group() + i % 4 / 2 * 8][(2 * lane_member() + i % 2) * UNIT + i / 4] =
            totals[i / 4][i % 4];
    __syncthreads();

    const bool by_columns = gradient.row_stride == 1;
#pragma unroll 1
    for (int i = threadIdx.x; i < RANK_STEP * COLUMNS; i += THREADS) {
        const int rank = by_columns ? i % RANK_STEP : i / COLUMNS;
        const int column = by_columns ? i / RANK_STEP : i % COLUMNS;
        if (first_rank + rank >= gradient.rows || left + column >= gradient.columns) continue;
        const int64_t index =
            (first_rank + rank) * gradient.row_stride + (left + column) * gradient.column_stride;
        float total = 0.0f;
#pragma unroll
        for (int other = 0; other < WARPS; other++) total += of_warp[other][rank][column];
        if (term.norm.gain)
            total *= load_float(term.norm.gain, term.norm.gain_dtype, left + column);
        const float before =
            job.accumulate ? load_float(gradient.data, gradient.dtype, index) : 0.0f;
        store_float(gradient.data, gradient.dtype, index, fmaf(total, term.scale, before));
    }
}

} // namespace

QV_LAUNCHER qv_launch_thin_gradients(const qv_gpu *gpu, const qv_thin_gradients *job) {
    const dim3 grid = grid_for(*job, [](const qv_thin_gradient &term) {
        return ceil_div(term.gradient.rows, RANK_STEP) * ceil_div(term.gradient.columns, COLUMNS);
    });
    return with_wide_type(job->rows, [&](auto type, auto tensor_cores) {
        return launch(gpu, {grid, THREADS, 0, true},
                      thin_gradients<decltype(type), tensor_cores.value>, *job);
    });
}
