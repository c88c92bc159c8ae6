// From a bit a column to a list of outlier columns and their gathered values.
#include "kernels/common/epilogue.cuh"
#include "kernels/common/int8_codes.cuh"
#include "kernels/common/map_packs.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/common/row_unit.cuh"
#include "kernels/common/widen.cuh"
#include "kernels/int8.h"

namespace {

constexpr int THREADS = 1024, FEWEST_ROWS = 16; // of a block
constexpr int WINDOW = THREADS * 16;            // columns listed at a time
constexpr int DEPTH = 4;

struct Gather {
    qv_row_quantization rows;
    qv_outliers outliers;
    uint8_t *flags;
    const int8_t *weight_codes;
    int64_t n;
    int block_rows; // of x and then the weight, taken as one matrix
    bool zeroes_codes;
};

// Lists the flagged columns of a window, as offsets from its start, and returns their number.
__device__ int list_window(const qv_row_quantization &rows, int64_t start, uint16_t *list) {
    static_assert(THREADS == WARP * WARP);
    __shared__ int warp_counts[WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int64_t first = start + threadIdx.x * 16;
    uint32_t bits = first < rows.columns ? rows.outlier_bits[first / 32] >> first % 32 & 0xffff : 0;

    int through_here = __popc(bits);
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int lower = __shfl_up_sync(ALL_LANES, through_here, distance);
        if (lane >= distance) through_here += lower;
    }
    __syncthreads(); // the last window's list may still be in use
    if (lane == WARP - 1) warp_counts[warp] = through_here;
    __syncthreads();
    const int count = reduce_warp(warp_counts[lane], Sum{});
    int position =
        reduce_warp(lane < warp ? warp_counts[lane] : 0, Sum{}) + through_here - __popc(bits);
    for (; bits; bits &= bits - 1) list[position++] = uint16_t(threadIdx.x * 16 + __ffs(bits) - 1);
    __syncthreads();
    return count;
}

// Where a row of x or the weight has its `place`th gathered column.
template <class T>
__device__ T *gathered(const Gather &job, int64_t row, int64_t place) {
    const int64_t m = job.rows.rows, panel = place / QV_PANEL_COLUMNS;
    void *matrix = row < m ? job.outliers.gathered_x : job.outliers.gathered_weight;
    const int64_t line = row < m ? panel * m + row : panel * job.n + row - m;
    return static_cast<T *>(matrix) + line * QV_PANEL_COLUMNS + place % QV_PANEL_COLUMNS;
}

__device__ int count_outliers(const qv_row_quantization &rows) {
    int count = 0;
    for (int64_t word = threadIdx.x; word * 32 < rows.columns; word += THREADS)
        count += __popc(rows.outlier_bits[word]);
    return reduce_block(count, Sum{});
}

// Calls store(column, load(column)) for each pack of a row, a warp taking the row.
template <class Load, class Store>
__device__ void map_row(int columns, Load load, Store store) {
    constexpr int STRIDE = WARP * PACK;
    for (int first = threadIdx.x % WARP * PACK; first < columns; first += STRIDE * DEPTH) {
        decltype(load(0)) loaded[DEPTH] = {};
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            if (first + d * STRIDE < columns) loaded[d] = load(first + d * STRIDE);
        }
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            if (first + d * STRIDE < columns) store(first + d * STRIDE, loaded[d]);
        }
    }
}

// The codes are computed again, because this overwrites them.
template <class T>
__device__ void take_whole_x_row(const Gather &job, int64_t row) {
    const T *x = static_cast<const T *>(job.rows.x) + row * job.rows.columns;
    const float per_unit = codes_per_unit(job.rows.scales[row]);
    const RowUnit unit(job.outliers, job.rows.scales[row]);
    map_row(
        int(job.rows.columns),
        [&](int column) { return load_pack<T, PACK>(x + column, PACK, is_aligned(x, 16)); },
        [&](int column, const Pack<T, PACK> &pack) {
            const uint32_t outliers = job.rows.outlier_bits[column / 32] >> column % 32;
            Pack<float, PACK> values = to_floats(pack);
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                float &value = values.values[i];
                value = (outliers >> i & 1) && fabsf(value) >= job.outliers.entry_threshold
                            ? unit.units_in(value)
                            : float_code(value, per_unit) * unit.code_worth;
            }
            store_pack(gathered<T>(job, row, column), from_floats<T>(values));
        });
}

template <class T>
__device__ void take_whole_weight_row(const Gather &job, int64_t row) {
    const int8_t *codes = job.weight_codes + (row - job.rows.rows) * job.rows.columns;
    map_row(
        int(job.rows.columns),
        [&](int column) { return *reinterpret_cast<const uint2 *>(codes + column); },
        [&](int column, uint2 words) {
            const WidenedCodes low = widen_codes<T>(words.x), high = widen_codes<T>(words.y);
            *reinterpret_cast<uint4 *>(gathered<T>(job, row, column)) = {low.low, low.high,
                                                                         high.low, high.high};
        });
}

template <class T>
__device__ void take_all_columns(const Gather &job) {
    const int64_t m = job.rows.rows;
    for (int64_t row = grid_thread() / WARP; row < m + job.n; row += grid_threads() / WARP) {
        if (row < m) {
            take_whole_x_row<T>(job, row);
        } else {
            take_whole_weight_row<T>(job, row);
        }
    }
}

// Takes this block's rows through `width` places from `listed` on: `count` columns, then padding.
template <class T>
__device__ void gather_window(const Gather &job, int64_t start, const uint16_t *list, int count,
                              int64_t listed, unsigned width) {
    const int64_t m = job.rows.rows, k = job.rows.columns;
    const int64_t top = int64_t(blockIdx.x) * job.block_rows;
    const unsigned items = unsigned(min64(job.block_rows, m + job.n - top)) * width;
    for (unsigned first = threadIdx.x; first < items; first += THREADS * DEPTH) {
        T value[DEPTH] = {};
        int code[DEPTH] = {};
        float scale[DEPTH] = {};
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            const unsigned item = first + d * THREADS, place = item % width;
            if (item >= items || place >= count || !job.outliers.gathered_x) continue;
            const int64_t row = top + item / width, column = start + list[place];
            if (row < m) {
                value[d] = static_cast<const T *>(job.rows.x)[row * k + column];
                scale[d] = job.rows.scales[row];
            } else {
                code[d] = job.weight_codes[(row - m) * k + column];
            }
        }
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            const unsigned item = first + d * THREADS, place = item % width;
            if (item >= items) continue;
            const int64_t row = top + item / width, at = listed + place;
            if (row < m && place < count && job.zeroes_codes) {
                job.rows.codes[row * job.rows.pitch + start + list[place]] = 0;
            }
            if (!job.outliers.gathered_x) continue;
            const float x = to_float(value[d]);
            const float kept = fabsf(x) < job.outliers.entry_threshold
                                   ? 0.0f
                                   : RowUnit(job.outliers, scale[d]).units_in(x);
            *gathered<T>(job, row, at) = from_float<T>(row < m ? kept : float(code[d]));
        }
    }
}

// Every block makes the list for itself: that is quicker than another launch.
template <class T>
__global__ void __launch_bounds__(THREADS, 1) gather_outliers(const __grid_constant__ Gather job) {
    extern __shared__ uint16_t list[];
    const int64_t k = job.rows.columns;
    let_next_kernel_start();
    wait_for_previous_kernel();
    int64_t listed = 0;
    for (int64_t start = 0; start < k; start += WINDOW) {
        const int count = list_window(job.rows, start, list);
        const int64_t end = listed + count;
        const bool last = start + WINDOW >= k;
        if (start == 0 && job.outliers.gathered_x) {
            const int all = last ? count : count_outliers(job.rows);
            if (all > job.outliers.capacity) {
                if (grid_thread() == 0) *job.outliers.count = all;
                return take_all_columns<T>(job);
            }
        }
        gather_window<T>(job, start, list, count, listed,
                         unsigned((last ? round_up(end, QV_PANEL_STEP) : end) - listed));
        for (int i = threadIdx.x; blockIdx.x == 0 && i < count; i += THREADS) {
            job.outliers.columns[listed + i] = uint32_t(start + list[i]);
        }
        listed = end;
    }
    if (grid_thread() == 0) *job.outliers.count = listed;
    for (int64_t column = grid_thread(); job.flags && column < k; column += grid_threads()) {
        job.flags[column] = job.rows.outlier_bits[column / 32] >> column % 32 & 1;
    }
}

} // namespace

QV_LAUNCHER qv_launch_gather_outliers(const qv_gpu *gpu, const qv_row_quantization *rows,
                                      const qv_outliers *outliers, uint8_t *flags,
                                      const int8_t *weight_codes, int64_t n) {
    if (!outliers->gathered_x) n = 0;
    const bool zeroes_codes = rows->codes && outliers->entry_threshold == 0.0f;
    const int64_t lines = zeroes_codes || outliers->gathered_x ? max64(rows->rows + n, 1) : 1;
    // At the most, 32-bit item numbers.
    const int64_t block_rows = min64(max64(ceil_div(lines, gpu->sm_count), FEWEST_ROWS), 1 << 16);
    const Gather job{*rows, *outliers, flags, weight_codes, n, int(block_rows), zeroes_codes};
    const Launch shape{dim3(ceil_div(lines, block_rows)), THREADS,
                       size_t(min64(rows->columns, WINDOW)) * sizeof(uint16_t), true};
    // Without gathered matrices nothing is read from x, so any dtype will do.
    return with_16_bit_type(rows->dtype, [&](auto type) {
        return launch(gpu, shape, gather_outliers<decltype(type)>, job);
    });
}
