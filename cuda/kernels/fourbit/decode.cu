// A window of a 4-bit weight, or of a float one, as a matrix of another dtype.
#include "kernels/fourbit/foreign_weight.cuh"

namespace {

// A warp takes a piece of a row at a time.
constexpr int WARPS = 8, DEPTH = 4, PIECE = DEPTH * WARP * PACK;

struct Job {
    qv_foreign_weight weight;
    qv_window window;
    const int32_t *indices;
    void *matrix;
    int64_t row_pieces;
    bool whole;
};

// All loads go out before the first is used, which decode_pack alone wouldn't do.
template <class T>
DEVICE void decode_words(const qv_gpu_fourbit &weight, const float *table, int64_t index,
                         int64_t count, T *destination) {
    uint32_t codes[DEPTH];
    StoredScale scales[DEPTH];
    const float offset = weight.book ? *weight.parts.offset : 0.0f;
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        const int64_t at = index + (i * WARP * PACK < count ? i * WARP * PACK : 0);
        codes[i] = reinterpret_cast<const uint32_t *>(weight.parts.codes)[at >> 3];
        scales[i] = load_scale(weight, at >> weight.block_shift);
    }
#pragma unroll
    for (StoredScale &scale : scales) {
        if (weight.book) scale.factor = nested_scale(weight.book[scale.code], scale.factor, offset);
    }
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        store_pack(destination + i * WARP * PACK,
                   from_floats<T>(decode_word(table, codes[i], scales[i].factor)),
                   count - i * WARP * PACK, true);
    }
}

template <class T>
__global__ void __launch_bounds__(WARPS *WARP, 4) decode_window(const __grid_constant__ Job job) {
    __shared__ float table[QV_FOURBIT_CODES];
    const qv_foreign_weight &weight = job.weight;
    const qv_window &window = job.window;
    share_table(weight.fourbit, table);
    __syncthreads();
    wait_for_previous_kernel();
    for (int64_t piece = grid_thread() / WARP; piece < window.rows * job.row_pieces;
         piece += grid_threads() / WARP) {
        const int64_t row = window.rows == 1 ? 0 : piece / job.row_pieces;
        const int64_t column = (piece - row * job.row_pieces) * PIECE + threadIdx.x % WARP * PACK;
        const int64_t line = job.indices ? job.indices[row] : window.top + row;
        const int64_t index = line * weight.k + window.left + column;
        const int64_t count = window.columns - column;
        const bool is_inside = line >= 0 && line < weight.n;
        T *destination = static_cast<T *>(job.matrix) + row * window.columns + column;
        if (count > 0 && is_inside && job.whole && !weight.floats) {
            decode_words(weight.fourbit, table, weight.fourbit.parts.first + index, count,
                         destination);
            continue;
        }
#pragma unroll 1
        for (int at = 0; at < min64(count, PIECE); at += WARP * PACK) {
            Floats values;
#pragma unroll
            for (float &value : values.values) value = quiet_nan();
            if (is_inside) values = load_weights(weight, table, index + at, count - at, job.whole);
            store_pack(destination + at, from_floats<T>(values), count - at, job.whole);
        }
    }
}

} // namespace

QV_LAUNCHER qv_launch_decode_window(const qv_gpu *gpu, const qv_foreign_weight *weight,
                                    const qv_window *window, const int32_t *indices, qv_dtype dtype,
                                    void *matrix) {
    Job job{*weight, *window, indices, matrix};
    job.whole = has_whole_packs(*weight) && packs_are_whole(window->left | window->columns, matrix);
    // Whole rows lie one after another, and so can go as one long row.
    if (!indices && window->columns == weight->k)
        job.window = {window->top, 1, 0, window->rows * window->columns};
    job.row_pieces = ceil_div(job.window.columns, PIECE);
    const unsigned grid = strided_grid(ceil_div(job.window.rows * job.row_pieces, WARPS));
    return with_float_type(dtype, [&](auto type) {
        return launch(gpu, {grid, WARPS * WARP, 0, true}, decode_window<decltype(type)>, job);
    });
}
