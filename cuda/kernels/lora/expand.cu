// From the rank to wide rows, which are added to. A warp takes two tiles of 32 rows by 32 columns:
// neighbours, or the same columns of a gate and of an up.
#include "kernels/common/activation.cuh"
#include "kernels/lora/fragments.cuh"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP;
constexpr int UNITS = 4; // of a tile that a lane has, 8 rows apart
constexpr int ROWS = 8 * UNITS, TILE_COLUMNS = 4 * UNIT;

using Four = Pack<float, 4>;

QV_HOST_DEVICE int block_columns(qv_expansion_kind kind) {
    return WARPS * TILE_COLUMNS * (kind == QV_EXPAND_GATED ? 1 : 2);
}

// The products for a tile. Number [i][j] has the values 2j and 2j + 1 of the units 2i and 2i + 1.
using Sums = float[UNITS / 2][UNIT / 2][4];

// Four ranks of each of the lane's rows. Only the first 8 rows can have several slices.
DEVICE void load_low(Four (&values)[UNITS], const qv_low &low, int64_t m, const float *source,
                     int rows) {
    static_assert(QV_UNSUMMED_ROWS <= 8);
#pragma unroll
    for (int i = 0; i < UNITS; i++)
        values[i] = load_pack<float, 4>(source + 8 * i * low.rank, 8 * i < rows, true);
    if (low.slices == 1 || rows == 0) return;
#pragma unroll 4
    for (int slice = 1; slice < int(low.slices); slice++) {
        const Four more = load_pack<float, 4>(source += m * low.rank);
#pragma unroll
        for (int i = 0; i < 4; i++) values[0].values[i] += more.values[i];
    }
}

template <bool TENSOR_CORES>
DEVICE void multiply_term(Sums &sums, const qv_expansion &term, int64_t m, Places places) {
    const int64_t left = places.column - lane_member() * UNIT, rank = term.low.rank;
    const int64_t column = left + lane_group() / 2 * UNIT + lane_group() % 2;
    const int rows = count_within(places.row, m, ROWS);
    const int columns = count_within(column, term.wide.columns, UNIT);
    const float *low_row = term.low.sums + places.row * rank, *up_row = term.up + column * rank;
#pragma unroll 1
    for (int64_t first_rank = 0; first_rank < rank; first_rank += RANK_STEP) {
        const int64_t own = first_rank + 4 * lane_member();
        Four low[UNITS], up[UNIT / 2];
#pragma unroll
        for (int j = 0; j < UNIT / 2; j++)
            up[j] = load_pack<float, 4>(up_row + own + 2 * j * rank, own < rank && 2 * j < columns, true);
        load_low(low, term.low, m, low_row + own, own < rank ? rows : 0);
#pragma unroll
        for (int i = 0; i < UNITS / 2; i++) {
            if (!TENSOR_CORES && places.row - lane_group() + 16 * i >= m) break;
            const float *upper = low[2 * i].values, *lower = low[2 * i + 1].values;
#pragma unroll
            for (int r = 0; r < 4; r += 2) {
                const float scaled[] = {__fmul_rn(upper[r], term.scale), __fmul_rn(lower[r], term.scale),
                                        __fmul_rn(upper[r + 1], term.scale), __fmul_rn(lower[r + 1], term.scale)};
#pragma unroll
                for (int j = 0; j < UNIT / 2; j++)
                    multiply<TENSOR_CORES, false>(sums[i][j], scaled, {up[j].values[r], up[j].values[r + 1]});
            }
        }
    }
}

DEVICE float &sum_at(Sums &sums, int unit, int value) {
    return sums[unit / 2][value / 2][unit % 2 * 2 + value % 2];
}

DEVICE void drop_sums(Sums &sums, const qv_wide &wide, Places places) {
    uint32_t dropped = 0;
#pragma unroll 1
    for (int i = 0; i < UNITS; i++) dropped |= dropped_bits(wide, places, i) << UNIT * i;
#pragma unroll
    for (int i = 0; i < UNITS * UNIT; i++) {
        if (dropped >> i & 1) sum_at(sums, i / UNIT, i % UNIT) = 0.0f;
    }
}

// With dropout, each term has a mask of its own, and so is added on its own.
template <class T, bool TENSOR_CORES>
DEVICE void add_terms(Unit<T> (&tile)[UNITS], const qv_expansions &job, int term, int end, Places places) {
#pragma unroll 1
    while (term < end) {
        const qv_wide &wide = job.list[term].wide;
        const bool drops = wide.dropout.threshold != 0;
        Sums sums = {};
#pragma unroll 1
        do {
            multiply_term<TENSOR_CORES>(sums, job.list[term++], job.rows.m, places);
        } while (!drops && term < end && job.list[term].wide.dropout.threshold == 0);
        if (drops) drop_sums(sums, wide, places);
#pragma unroll
        for (int i = 0; i < UNITS; i++) {
            Floats values = values_of<T>(tile[i]);
#pragma unroll
            for (int j = 0; j < UNIT; j++) values.values[j] += sum_at(sums, i, j);
            tile[i] = unit_of<T>(values);
        }
    }
}

DEVICE Floats times(Floats a, const Floats &b) {
#pragma unroll
    for (int i = 0; i < UNIT; i++) a.values[i] = __fmul_rn(a.values[i], b.values[i]);
    return a;
}

template <class T>
DEVICE void store_gated(const Unit<T> (&tiles)[2][UNITS], const qv_expansions &job, Places places) {
    Unit<T> gated[UNITS];
#pragma unroll
    for (int i = 0; i < UNITS; i++)
        gated[i] = unit_of<T>(times(activate(QV_ACTIVATION_SILU, values_of<T>(tiles[0][i])),
                                    values_of<T>(tiles[1][i])));
    store_units<T>(gated, job.gated, job.rows.m, places);
}

// `tile` comes with the gradient of SwiGLU's output, and leaves with that output.
template <class T>
DEVICE void store_grad_gates(Unit<T> (&tile)[UNITS], const qv_expansions &job, Places places) {
    Unit<T> gates[UNITS], ups[UNITS];
    load_units<T>(gates, job.gates[0], job.rows.m, places);
    load_units<T>(ups, job.gates[1], job.rows.m, places);
#pragma unroll
    for (int i = 0; i < UNITS; i++) {
        const Floats grad = values_of<T>(tile[i]), gate = values_of<T>(gates[i]);
        const Floats up = values_of<T>(ups[i]), open = activate(QV_ACTIVATION_SILU, gate);
        gates[i] = unit_of<T>(activate_backward(QV_ACTIVATION_SILU, times(grad, up), gate));
        ups[i] = unit_of<T>(times(grad, open));
        tile[i] = unit_of<T>(times(open, up));
    }
    store_units<T>(gates, job.grad_gates[0], job.rows.m, places);
    store_units<T>(ups, job.grad_gates[1], job.rows.m, places);
}

// With few rows, the wait for the adapter's matrix would be most of the kernel's time.
DEVICE void prefetch_up(const qv_expansion &term, int64_t left) {
    const int64_t column = left + threadIdx.x % WARP;
    for (int64_t rank = 0; column < term.wide.columns && rank < term.low.rank; rank += RANK_STEP)
        prefetch_line(term.up + column * term.low.rank + rank);
}

template <class T, bool TENSOR_CORES>
__global__ void __launch_bounds__(THREADS, TENSOR_CORES ? 4 : 2)
    expand(const __grid_constant__ qv_expansions job) {
    const bool gated = job.kind == QV_EXPAND_GATED;
    const int term_count = gated || job.kind == QV_EXPAND_APART ? 1 : job.count;
    const int64_t m = job.rows.m, columns = job.list[blockIdx.y].wide.columns;
    const unsigned across = unsigned(ceil_div(columns, block_columns(job.kind)));
    const int64_t top = across > 0 ? int64_t(blockIdx.x / across) * ROWS : m;
    const int64_t left = (int64_t(blockIdx.x % max(across, 1u)) * WARPS + threadIdx.x / WARP) *
                         (block_columns(job.kind) / WARPS);
    const auto term_of = [&](int tile) { return gated ? tile : int(blockIdx.y); };
    const auto left_of = [&](int tile) { return gated ? left : left + tile * TILE_COLUMNS; };
    const auto places_of = [&](int tile) {
        return Places{top + lane_group(), left_of(tile) + lane_member() * UNIT, 8};
    };
    let_next_kernel_start();
    for (int tile = 0; top == 0 && tile < 2; tile++)
        prefetch_up(job.list[term_of(tile)], left_of(tile));
    wait_for_previous_kernel();
    if (top >= m || left >= columns) return;

    Unit<T> tiles[2][UNITS];
#pragma unroll
    for (int tile = 0; tile < 2; tile++)
        load_units<T>(tiles[tile], job.list[term_of(tile)].wide, m, places_of(tile));
    // The tiles change places after each turn, so that one copy of the code serves both.
#pragma unroll 1
    for (int tile = 0; tile < 2; tile++) {
        add_terms<T, TENSOR_CORES>(tiles[0], job, term_of(tile), term_of(tile) + term_count, places_of(tile));
        if (job.kind == QV_EXPAND_GATED_BACKWARD)
            store_grad_gates<T>(tiles[0], job, places_of(tile));
        store_units<T>(tiles[0], job.list[term_of(tile)].wide, m, places_of(tile));
#pragma unroll
        for (int i = 0; i < UNITS; i++) {
            const Unit<T> done = tiles[0][i];
            tiles[0][i] = tiles[1][i];
            tiles[1][i] = done;
        }
    }
    if (gated) store_gated<T>(tiles, job, places_of(0));
}

} // namespace

QV_LAUNCHER qv_launch_expand(const qv_gpu *gpu, const qv_expansions *job) {
    dim3 grid = grid_for(*job, [&](const qv_expansion &term) {
        return ceil_div(job->rows.m, ROWS) * ceil_div(term.wide.columns, block_columns(job->kind));
    });
    if (job->kind != QV_EXPAND_APART) grid.y = 1;
    return with_wide_type(job->rows, [&](auto type, auto tensor_cores) {
        return launch(gpu, {grid, THREADS, 0, true}, expand<decltype(type), tensor_cores.value>,
                      *job);
    });
}
