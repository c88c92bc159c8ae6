// From wide rows to the rank. A block takes some rows, one slice of the columns and 16 ranks, and
// its warps take the slice's columns in turns. Both kernels add a row's products in the same order.
#include "kernels/lora/fragments.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int STEP = 4 * UNIT; // the columns of one load of a warp
constexpr int STEPS = QV_SLICE_COLUMNS / (WARPS * STEP);
// Of 8 rows. With fewer, fetching the thin matrix again for each block would limit the speed.
constexpr int ROW_TILES = 8;

struct Share {
    const qv_shrinking &term;
    int64_t slice, top, first_rank;
    int64_t pitch; // of the thin matrix

    DEVICE int64_t left() const { return slice * QV_SLICE_COLUMNS; }

    DEVICE bool has_squares() const {
        return term.low.squares && blockIdx.y == 0 && first_rank == 0;
    }

    DEVICE Places places(int step) const {
        return {top + lane_group(),
                left() + (step * WARPS + threadIdx.x / WARP) * STEP + lane_member() * UNIT, 8};
    }

    // The lane's ranks lie 8 apart.
    DEVICE void load_down(Floats (&down)[2], int64_t column) const {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int64_t rank = first_rank + 8 * i + lane_group();
            down[i] = load_pack<float, UNIT>(term.down + rank * pitch + column,
                                             rank < term.low.rank && column < pitch, true);
        }
    }
};

DEVICE Share share_of(const qv_shrinkings &job, int rows) {
    const qv_shrinking &term = job.list[blockIdx.y];
    const unsigned rank_steps = unsigned(ceil_div(term.low.rank, RANK_STEP));
    const unsigned piece = blockIdx.x / rank_steps, slices = unsigned(term.low.slices);
    return {term, piece % slices, int64_t(piece / slices) * rows,
            blockIdx.x % rank_steps * RANK_STEP, round_up(term.wide.columns, UNIT)};
}

// A norm's gains go into the thin matrix, and its division into the total of the slices.
template <class Gain>
DEVICE Floats load_gains(const qv_input_norm &norm, int64_t column, int64_t pitch) {
    constexpr int WORDS = sizeof(Unit<Gain>) / 4;
    const void *source = static_cast<const Gain *>(norm.gain) + column;
    return values_of<Gain>(
        load_pack<uint32_t, WORDS>(static_cast<const uint32_t *>(source), column < pitch, true));
}

DEVICE void apply_gains(Floats (&down)[2], const Floats &gains) {
#pragma unroll
    for (Floats &rank : down) rank = times(rank, gains);
}

DEVICE void add_squares(float &squares, const Floats &x) {
#pragma unroll
    for (float value : x.values) squares = fmaf(value, value, squares);
}

template <bool TENSOR_CORES>
DEVICE void multiply_unit(float (&sums)[4], const Floats (&down)[2], const Floats &x) {
    const float *first = down[0].values, *second = down[1].values;
#pragma unroll
    for (int j = 0; j < UNIT; j += 2)
        multiply<TENSOR_CORES, true>(sums, {first[j], second[j], first[j + 1], second[j + 1]},
                                     {x.values[j], x.values[j + 1]});
}

// Adds up the warps' results, and stores the slice's.
template <int TILES>
DEVICE void store_slice(const Share &share, int64_t m, const float (&sums)[TILES][4],
                        const float (&squares)[TILES]) {
    // A row's sums, its squares, and padding that sends a warp's stores to different banks.
    __shared__ alignas(16) float of_warp[WARPS][8 * TILES][RANK_STEP + 4];
    const qv_low &low = share.term.low;
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        auto *rows = of_warp[threadIdx.x / WARP] + 8 * tile;
#pragma unroll
        for (int i = 0; i < 4; i++)
            rows[2 * lane_member() + i % 2][lane_group() + i / 2 * 8] = sums[tile][i];
        rows[lane_group()][RANK_STEP + lane_member()] = squares[tile];
    }
    __syncthreads();

    static_assert(THREADS >= 4 * 8 * TILES);
    const int row = threadIdx.x / 4, rank = 4 * lane_member();
    if (row >= 8 * TILES || share.top + row >= m || share.first_rank + rank >= low.rank) return;
    const auto over_warps = [&](int first) {
        Four total = load_pack<float, 4>(&of_warp[0][row][first]);
#pragma unroll
        for (int warp = 1; warp < WARPS; warp++)
            total = plus(total, load_pack<float, 4>(&of_warp[warp][row][first]));
        return total;
    };
    const int64_t line = share.slice * m + share.top + row;
    store_pack(low.sums + line * low.rank + share.first_rank + rank, over_warps(rank));
    if (!share.has_squares() || rank > 0) return;
    const Four parts = over_warps(RANK_STEP);
    low.squares[line] = (parts.values[0] + parts.values[1]) + (parts.values[2] + parts.values[3]);
}

template <class T, bool TENSOR_CORES>
__global__ void __launch_bounds__(THREADS, TENSOR_CORES ? 2 : 1)
    shrink(const __grid_constant__ qv_shrinkings job) {
    const Share share = share_of(job, 8 * ROW_TILES);
    const qv_wide &wide = share.term.wide;
    const int64_t m = job.rows.m;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (share.top >= m) return;

    float sums[ROW_TILES][4] = {}, squares[ROW_TILES] = {};
#pragma unroll 1
    for (int step = 0; step < STEPS; step++) {
        const Places places = share.places(step);
        if (places.column - lane_member() * UNIT >= wide.columns) break;
        Unit<T> units[ROW_TILES];
        Floats down[2];
        load_units<T>(units, wide, m, places);
        share.load_down(down, places.column);
        if (job.norm.gain) {
            apply_gains(down, job.norm.gain_dtype == QV_F32
                                  ? load_gains<float>(job.norm, places.column, share.pitch)
                                  : load_gains<T>(job.norm, places.column, share.pitch));
        }
        if (share.has_squares()) {
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; tile++)
                add_squares(squares[tile], values_of<T>(units[tile]));
        }
        apply_dropout<T>(units, wide, places);
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++) {
            if (!TENSOR_CORES && share.top + 8 * tile >= m) break;
            multiply_unit<TENSOR_CORES>(sums[tile], down, values_of<T>(units[tile]));
        }
    }
    store_slice(share, m, sums, squares);
}

// Its time is that of waiting for memory, so it asks for everything at once.
template <class T>
__global__ void __launch_bounds__(THREADS, 2)
    shrink_few(const __grid_constant__ qv_shrinkings job) {
    const Share share = share_of(job, 8);
    const qv_shrinking &term = share.term;
    const int64_t m = job.rows.m, rank = share.first_rank + threadIdx.x;
    const int columns = count_within(share.left(), share.pitch, QV_SLICE_COLUMNS);
    let_next_kernel_start();
    if (share.top == 0 && threadIdx.x < RANK_STEP && rank < term.low.rank && columns > 0)
        prefetch_to_l2(term.down + rank * share.pitch + share.left(), columns * sizeof(float));
    wait_for_previous_kernel();
    if (share.top >= m) return;

    Unit<T> units[STEPS];
    Floats down[STEPS][2];
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        units[step] = load_whole<T>(term.wide, m, share.places(step));
        share.load_down(down[step], share.places(step).column);
    }
    float sums[1][4] = {}, squares[1] = {};
    const auto normalize = [&](auto gain) {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            apply_gains(down[step], load_gains<decltype(gain)>(job.norm, share.places(step).column,
                                                               share.pitch));
            add_squares(squares[0], values_of<T>(units[step]));
        }
    };
    if (job.norm.gain) job.norm.gain_dtype == QV_F32 ? normalize(float{}) : normalize(T{});
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        multiply_unit<true>(sums[0], down[step], values_of<T>(units[step]));
    store_slice(share, m, sums, squares);
}

__global__ void __launch_bounds__(THREADS) sum_slices(const __grid_constant__ qv_shrinkings job) {
    const qv_shrinking &term = job.list[blockIdx.y];
    const qv_low &low = term.low;
    const int64_t m = job.rows.m, count = m * low.rank, index = grid_thread();
    const int64_t row = index / low.rank, rank = index % low.rank;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (index >= count) return;
    float total = 0.0f, squares = 0.0f;
#pragma unroll 8
    for (int64_t slice = 0; slice < low.slices; slice++) {
        total += low.sums[slice * count + index];
        squares += low.squares ? low.squares[slice * m + row] : 0.0f;
    }
    const float factor = norm_factor(low, squares);
    low.sums[index] = total = __fmul_rn(total, factor);
    if (term.factors && rank == 0) term.factors[row] = factor;
    if (term.copy && rank < term.copied_rank)
        term.copy[row * term.copied_rank + rank] =
            term.copy_factors ? total * term.copy_factors[row] : total;
}

} // namespace

QV_LAUNCHER qv_launch_shrink(const qv_gpu *gpu, const qv_shrinkings *job) {
    const int rows = job->rows.are_few ? 8 : 8 * ROW_TILES;
    const dim3 grid = grid_for(*job, [&](const qv_shrinking &term) {
        return ceil_div(job->rows.m, rows) * term.low.slices * ceil_div(term.low.rank, RANK_STEP);
    });
    const Launch shape{grid, THREADS, 0, true};
    if (job->rows.are_few)
        return with_16_bit_type(job->rows.dtype, [&](auto type) {
            return launch(gpu, shape, shrink_few<decltype(type)>, *job);
        });
    return with_wide_type(job->rows, [&](auto type, auto tensor_cores) {
        return launch(gpu, shape, shrink<decltype(type), tensor_cores.value>, *job);
    });
}

QV_LAUNCHER qv_launch_sum_slices(const qv_gpu *gpu, const qv_shrinkings *job) {
    const dim3 grid = grid_for(*job, [&](const qv_shrinking &term) {
        return ceil_div(job->rows.m * term.low.rank, THREADS);
    });
    return launch(gpu, {grid, THREADS, 0, true}, sum_slices, *job);
}
