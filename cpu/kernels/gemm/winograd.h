/* The int8 micro-kernel for tiers that only multiply int16 pairs. Winograd's inner product,
 *
 *     a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1,
 *
 * trades every second multiplication for an addition, of which CPUs can start more at once. It is
 * exact in integers, and the last two terms are summed once a row or column, while packing.
 */
#ifndef QV_CPU_KERNELS_GEMM_WINOGRAD_H
#define QV_CPU_KERNELS_GEMM_WINOGRAD_H

#define WINOGRAD
#define FINISHES_PANELS

/* In place, a weight's own term costs as much as one more row. V8 would spill a sum as well. */
#ifdef QV_SIMD_WASM
enum { FEWEST_WINOGRAD_ROWS = INT32_MAX };
#else
enum { FEWEST_WINOGRAD_ROWS = 8 };
#endif

QV_INLINE vi add_crossed(vi sum, vi a0, vi a1, vi b0, vi b1) {
    typedef int16_t pairs __attribute__((vector_size(4 * QV_LANES)));
    return multiply_add(sum, (vi)((pairs)a0 + (pairs)b1), (vi)((pairs)a1 + (pairs)b0));
}

/* A tile crosses neighbouring words, and the direct product neighbouring whole vectors. */
QV_INLINE void finish_row(int32_t *row, int64_t depth) {
    typedef uint64_t couples __attribute__((vector_size(4 * QV_LANES)));
    vi words = {0}, vectors = {0};
    for (const int32_t *at = row; at < row + packed_words(depth); at += QV_LANES)
        words += vi_dot_pairs(vi_load(at), (vi)((couples)vi_load(at) >> 32));
    for (const int32_t *at = row; depth >= 2 * VECTOR_VALUES; depth -= 2 * VECTOR_VALUES) {
        vectors += vi_dot_pairs(vi_load(at), vi_load(at + QV_LANES));
        at += 2 * QV_LANES;
    }
    row[QV_TILE_OFFSET] = -vi_sum_lanes(words);
    row[QV_DIRECT_OFFSET] = -vi_sum_lanes(vectors);
}

QV_INLINE void finish_panel(int32_t *panel, int64_t words) {
    vi offsets[TILE_VECTORS] = {0};
    for (int64_t word = 0; word < words; word += 2, panel += 2 * TILE_COLUMNS) {
        QV_UNROLL
        for (int i = 0; i < TILE_VECTORS; i++)
            offsets[i] -= vi_dot_pairs(vi_load(panel + i * QV_LANES),
                                       vi_load(panel + TILE_COLUMNS + i * QV_LANES));
    }
    memcpy(panel, offsets, sizeof offsets);
}

QV_INLINE void multiply_panel(const int32_t *left, const int32_t *right, int64_t depth,
                              qv_sums sums) {
    const int32_t *const offsets = left + QV_TILE_OFFSET;
    const int32_t *const end = left + packed_words(depth);
    tile_sums tile;
    clear_tile(tile, sums);
    for (; left < end; left += 2, right += 2 * TILE_COLUMNS) {
        EACH_TILE_VECTOR(row, vector) {
            const int32_t *a = left + row * LEFT_STRIDE, *b = right + vector * QV_LANES;
            tile[row][vector] = add_crossed(tile[row][vector], vi_splat(a[0]), vi_splat(a[1]),
                                            vi_load(b), vi_load(b + TILE_COLUMNS));
        }
    }
    EACH_TILE_VECTOR(row, vector) {
        tile[row][vector] +=
            splat_word(offsets + row * LEFT_STRIDE) + vi_load(right + vector * QV_LANES);
    }
    store_tile(tile, sums);
}

static void multiply_tile(const int32_t *left, const int32_t *right, int64_t depth, qv_sums sums) {
    multiply_panel(left, right, depth, sums);
}

#endif
