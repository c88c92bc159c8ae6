/* The int8 micro-kernel for tiers that only multiply int16 pairs. Winograd's inner product,
 *
 *     a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1,
 *
 * trades every second multiplication for an addition, of which CPUs can start more at once. It is
 * exact in integers, and the last two terms are summed once a row or column, while packing.
 */
#ifndef QV_CPU_KERNELS_GEMM_TILE_WINOGRAD_H
#define QV_CPU_KERNELS_GEMM_TILE_WINOGRAD_H

#define WINOGRAD
#define FINISHES_PANELS

typedef int16_t pairs __attribute__((vector_size(4 * QV_LANES)));

QV_INLINE int32_t row_offset(const int32_t *row, int64_t words) {
    vi products = {0};
    for (int64_t word = 0; word < words; word += QV_LANES) {
        typedef uint64_t couples __attribute__((vector_size(4 * QV_LANES)));
        const vi both = vi_load(row + word);
        products += vi_dot_pairs(both, (vi)((couples)both >> 32));
    }
    return -vi_sum_lanes(products);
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

static void multiply_tile(const int32_t *left, const int32_t *right, int64_t depth, qv_sums sums) {
    const int32_t *const offsets = left + QV_BLOCK_WORDS;
    const int32_t *const end = left + packed_words(depth);
    tile_sums tile;
    clear_tile(tile, sums);
    for (; left < end; left += 2, right += 2 * TILE_COLUMNS) {
        EACH_TILE_VECTOR(row, vector) {
            const pairs a0 = (pairs)splat_word(left + row * QV_LEFT_STRIDE);
            const pairs a1 = (pairs)splat_word(left + row * QV_LEFT_STRIDE + 1);
            const pairs b0 = (pairs)vi_load(right + vector * QV_LANES);
            const pairs b1 = (pairs)vi_load(right + TILE_COLUMNS + vector * QV_LANES);
            tile[row][vector] = multiply_add(tile[row][vector], (vu)(a0 + b1), (vu)(a1 + b0));
            QV_KEEP_IN_REGISTER(tile[row][vector]);
        }
    }
    EACH_TILE_VECTOR(row, vector) {
        tile[row][vector] +=
            splat_word(offsets + row * QV_LEFT_STRIDE) + (vu)vi_load(right + vector * QV_LANES);
    }
    store_tile(tile, sums);
}

#endif
