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

// Four ranks of each of the lane's rows. Only the first 8 rows can have several slices.
DEVICE void load_low(Four (&values)[UNITS], const qv_low &low, int64_t m, int64_t row,
                     int64_t rank) {
    static_assert(QV_UNSUMMED_ROWS <= 8);
    const float *first = low.sums + row * low.rank + rank;
#pragma unroll
    for (int i = 0; i < UNITS; i++)
        values[i] =
            load_pack<float, 4>(first + 8 * i * low.rank, rank < low.rank && row + 8 * i < m, true);
    if (rank >= low.rank || row >= m) return;
#pragma unroll 4
    for (int64_t slice = 1; slice < low.slices; slice++) {
        const Four more = load_pack<float, 4>(first + slice * m * low.rank);
#pragma unroll
        for (int i = 0; i < 4; i++) values[0].values[i] += more.values[i];
    }
}

// Product number j gives a lane the values 2j and 2j + 1 of its units.
template <bool TENSOR_CORES>
DEVICE void add_term(Floats (&totals)[UNITS], const qv_expansion &term, int64_t m, Places places) {
    uint32_t dropped = 0;
    if (term.wide.dropout.threshold != 0) {
#pragma unroll 1
        for (int i = 0; i < UNITS; i++) dropped |= dropped_bits(term.wide, places, i) << UNIT * i;
    }
    const int64_t top = places.row - lane_group(), left = places.column - lane_member() * UNIT;
    const int64_t column = left + lane_group() / 2 * UNIT + lane_group() % 2;
#pragma unroll 1
    for (int64_t first_rank = 0; first_rank < term.low.rank; first_rank += RANK_STEP) {
        const int64_t rank = first_rank + 4 * lane_member();
        Four low[UNITS], up[UNIT / 2];
#pragma unroll
        for (int j = 0; j < UNIT / 2; j++)
            up[j] = load_pack<float, 4>(term.up + (column + 2 * j) * term.low.rank + rank,
                                        rank < term.low.rank && column + 2 * j < term.wide.columns,
                                        true);
        load_low(low, term.low, m, places.row, rank);
#pragma unroll
        for (int i = 0; i < UNITS; i += 2) {
            if (!TENSOR_CORES && top + 8 * i >= m) break;
            const float *upper = low[i].values, *lower = low[i + 1].values;
#pragma unroll
            for (int j = 0; j < UNIT / 2; j++) {
                float sums[4] = {};
#pragma unroll
                for (int r = 0; r < 4; r += 2)
                    multiply<TENSOR_CORES, false>(sums,
                                                  {upper[r], lower[r], upper[r + 1], lower[r + 1]},
                                                  {up[j].values[r], up[j].values[r + 1]});
#pragma unroll
                for (int s = 0; s < 4; s++) {
                    const int unit = i + s / 2, value = 2 * j + s % 2;
                    float &total = totals[unit].values[value];
                    if (!(dropped >> (UNIT * unit + value) & 1))
                        total = fmaf(sums[s], term.scale, total);
                }
            }
        }
    }
}

template <class T, bool TENSOR_CORES>
DEVICE void add_terms(Unit<T> (&tile)[UNITS], const qv_expansions &job, int first, int count,
                      Places places) {
    Floats totals[UNITS];
#pragma unroll
    for (int i = 0; i < UNITS; i++) totals[i] = values_of<T>(tile[i]);
#pragma unroll 1
    for (int term = first; term < first + count; term++)
        add_term<TENSOR_CORES>(totals, job.list[term], job.rows.m, places);
#pragma unroll
    for (int i = 0; i < UNITS; i++) tile[i] = unit_of<T>(totals[i]);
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

// For a warp's 64 columns, from `left` on.
template <class T>
DEVICE void prefetch_gates(const qv_expansions &job, int64_t top, int64_t left) {
    const int64_t row = top + threadIdx.x % WARP;
    if (row >= job.rows.m) return;
#pragma unroll
    for (const qv_wide &half : job.gates)
        prefetch_line(static_cast<const T *>(half.data) + row * half.stride + left);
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
    if (job.kind == QV_EXPAND_GATED_BACKWARD) prefetch_gates<T>(job, top, left);
    // The tiles change places after each turn, so that one copy of the code serves both.
#pragma unroll 1
    for (int tile = 0; tile < 2; tile++) {
        add_terms<T, TENSOR_CORES>(tiles[0], job, term_of(tile), term_count, places_of(tile));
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
