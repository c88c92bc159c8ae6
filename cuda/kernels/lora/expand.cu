// From the rank to wide rows, which are added to. A warp takes two tiles of 32 rows by 32 columns:
// neighbours, or the same columns of a gate and of an up.
#include "kernels/lora/expansion.cuh"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP;
constexpr int UNITS = 4; // of a tile that a lane has, 8 rows apart
constexpr int ROWS = 8 * UNITS;

QV_HOST_DEVICE int block_columns(qv_expansion_kind kind) {
    return WARPS * TILE_COLUMNS * (kind == QV_EXPAND_GATED ? 1 : 2);
}

using Sums = RowPairSums[UNITS / 2];

template <bool TENSOR_CORES>
DEVICE void multiply_term(Sums &sums, const qv_expansion &term, int64_t m, Places places) {
    const int64_t rank = term.low.rank;
    const int rows = count_within(places.row, m, ROWS);
#pragma unroll 1
    for (int64_t first_rank = 0; first_rank < rank; first_rank += RANK_STEP) {
        const int64_t own = first_rank + 4 * lane_member();
        const float *source = term.low.sums + places.row * rank + own;
        Four low[UNITS];
        Up up;
        load_up(up, term, places.column - lane_member() * UNIT, own);
#pragma unroll
        for (int i = 0; i < UNITS; i++, source += 8 * rank)
            low[i] = load_pack<float, 4>(source, own < rank && 8 * i < rows, true);
#pragma unroll
        for (int i = 0; i < UNITS; i += 2) {
            if (!TENSOR_CORES && places.row - lane_group() + 8 * i >= m) break;
            multiply_row_pair<TENSOR_CORES>(sums[i / 2], low[i], low[i + 1], term.scale, up);
        }
    }
}

DEVICE void drop_sums(Sums &sums, const qv_wide &wide, Places places) {
    uint32_t dropped = 0;
#pragma unroll 1
    for (int i = 0; i < UNITS; i++) dropped |= dropped_bits(wide, places, i) << UNIT * i;
#pragma unroll
    for (int i = 0; i < UNITS * UNIT; i++) {
        if (dropped >> i & 1) sum_at(sums[i / UNIT / 2], i / UNIT % 2, i % UNIT) = 0.0f;
    }
}

// With dropout, each term has a mask of its own, and so is added on its own.
template <class T, bool TENSOR_CORES>
DEVICE void add_terms(Unit<T> (&tile)[UNITS], const qv_expansions &job, int term, int end,
                      Places places) {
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
        for (int i = 0; i < UNITS; i++) tile[i] = plus_sums<T>(tile[i], sums[i / 2], i % 2);
    }
}

template <class T>
DEVICE void store_gated(const Unit<T> (&tiles)[2][UNITS], const qv_expansions &job, Places places) {
    Unit<T> gated[UNITS];
#pragma unroll
    for (int i = 0; i < UNITS; i++) gated[i] = swiglu<T>(tiles[0][i], tiles[1][i]);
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
    wait_for_previous_kernel();
    if (top >= m || left >= columns) return;

    Unit<T> tiles[2][UNITS];
#pragma unroll
    for (int tile = 0; tile < 2; tile++)
        load_units<T>(tiles[tile], job.list[term_of(tile)].wide, m, places_of(tile));
    // The tiles change places after each turn, so that one copy of the code serves both.
#pragma unroll 1
    for (int tile = 0; tile < 2; tile++) {
        add_terms<T, TENSOR_CORES>(tiles[0], job, term_of(tile), term_of(tile) + term_count,
                                   places_of(tile));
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
