// Passes that ready bf16 matrices for Turing's f16 kernels, with a unit for each line.
#include "kernels/common/map_packs.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/common/row_unit.cuh"
#include "kernels/mma/stored_matrix.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int LANES = QV_PANEL_COLUMNS / PACK; // that take 128 bytes of a row

template <bool WHOLE>
__global__ void __launch_bounds__(THREADS)
    narrow_rows(qv_stored_matrix matrix, float *units, f16 *narrowed) {
    const int64_t columns = matrix.columns;
    for (int64_t row = blockIdx.x; row < matrix.rows; row += gridDim.x) {
        uint32_t largest = 0;
#pragma unroll 4
        for (int64_t at = threadIdx.x * PACK; at < columns; at += THREADS * PACK)
            largest = raise_exponent(largest, load_pairs<WHOLE>(matrix, row, at));
        const float unit = narrowing_unit(reduce_block(largest, Max{}));
        if (threadIdx.x == 0) units[row] = unit;
        if (!narrowed) continue;
#pragma unroll 4
        for (int64_t at = threadIdx.x * PACK; at < columns; at += THREADS * PACK) {
            store_pack(reinterpret_cast<uint32_t *>(narrowed + row * columns + at),
                       narrow_pairs(load_pairs<WHOLE>(matrix, row, at), inverse_of_unit(unit)));
        }
    }
}

// A block goes down a strip of columns.
template <bool WHOLE>
__global__ void __launch_bounds__(THREADS)
    find_column_units(qv_stored_matrix matrix, float *units) {
    __shared__ uint32_t of_column[LANES * PACK];
    const int64_t left = int64_t(blockIdx.x) * LANES * PACK;
    const int own = threadIdx.x % LANES * PACK;
    if (threadIdx.x < LANES * PACK) of_column[threadIdx.x] = 0;
    __syncthreads();
    uint32_t largest[PACK] = {};
#pragma unroll 8
    for (int64_t row = threadIdx.x / LANES; row < matrix.rows; row += THREADS / LANES) {
        const Pairs pairs = load_pairs<WHOLE>(matrix, row, left + own);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            largest[i] = max(largest[i], pairs.values[i / 2] << (i % 2 ? 0 : 16) & EXPONENT_BITS);
    }
#pragma unroll
    for (int i = 0; i < PACK; i++) atomicMax(&of_column[own + i], largest[i]);
    __syncthreads();
    if (threadIdx.x < min64(LANES * PACK, matrix.columns - left))
        units[left + threadIdx.x] = narrowing_unit(of_column[threadIdx.x]);
}

// LANES threads take a row of x or of the weight, a panel at a time. Codes need no unit. A row's
// scale counts for its unit, so that the sum of its codes can't overflow in that.
__global__ void __launch_bounds__(THREADS)
    narrow_gathered(const __grid_constant__ qv_scaled_product product, float *units) {
    const int64_t line = grid_thread() / LANES;
    const bool of_x = line < product.m;
    const int64_t row = of_x ? line : line - product.m, rows = of_x ? product.m : product.n;
    const int columns =
        row < rows ? depths_of(product).floats - int(threadIdx.x % LANES * PACK) : 0;
    const int panels = (columns + QV_PANEL_COLUMNS - 1) / QV_PANEL_COLUMNS;
    void *matrix = of_x ? product.outliers.gathered_x : product.outliers.gathered_weight;
    Pairs *packs = static_cast<Pairs *>(matrix) + row * LANES + threadIdx.x % LANES;

    uint32_t largest = of_x ? __float_as_uint(product.a.scales[row]) & EXPONENT_BITS : 0;
#pragma unroll 4
    for (int panel = 0; panel < (of_x ? panels : 0); panel++)
        largest = raise_exponent(largest, packs[panel * rows * LANES]);
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
        largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    const float unit = of_x ? narrowing_unit(largest) : 1.0f;
    if (of_x && threadIdx.x % LANES == 0) units[row] = unit;

    constexpr int AT_ONCE = 4;
    for (int first = 0; first < panels; first += AT_ONCE) {
        Pairs loaded[AT_ONCE] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (first + i < panels) loaded[i] = packs[(first + i) * rows * LANES];
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (first + i < panels)
                packs[(first + i) * rows * LANES] = narrow_pairs(loaded[i], inverse_of_unit(unit));
        }
    }
}

} // namespace

QV_LAUNCHER qv_launch_narrow_rows(const qv_gpu *gpu, const qv_stored_matrix *matrix, float *units,
                                  void *narrowed) {
    return launch(gpu, {strided_grid(matrix->rows), THREADS},
                  qv_has_whole_packs(matrix) ? narrow_rows<true> : narrow_rows<false>, *matrix,
                  units, static_cast<f16 *>(narrowed));
}

QV_LAUNCHER qv_launch_column_units(const qv_gpu *gpu, const qv_stored_matrix *matrix,
                                   float *units) {
    return launch(gpu, {dim3(ceil_div(matrix->columns, LANES * PACK)), THREADS},
                  qv_has_whole_packs(matrix) ? find_column_units<true> : find_column_units<false>,
                  *matrix, units);
}

QV_LAUNCHER qv_launch_narrow_gathered(const qv_gpu *gpu, const qv_scaled_product *product,
                                      float *units) {
    return launch(gpu, {dim3(ceil_div((product->m + product->n) * LANES, THREADS)), THREADS},
                  narrow_gathered, *product, units);
}
