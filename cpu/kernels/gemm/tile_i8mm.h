/* The int8 micro-kernel for Arm's smmla, which multiplies two rows by two columns, 8 deep. */
#ifndef QV_CPU_KERNELS_GEMM_TILE_I8MM_H
#define QV_CPU_KERNELS_GEMM_TILE_I8MM_H

#define FINISHES_PANELS

QV_INLINE vi low_halves(vi a, vi b) {
    return (vi)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b);
}
QV_INLINE vi high_halves(vi a, vi b) {
    return (vi)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b);
}

/* Puts each column's two words side by side. */
QV_INLINE void finish_panel(int32_t *panel, int64_t words) {
    for (int64_t word = 0; word < words; word += 2, panel += 2 * TILE_COLUMNS) {
        QV_UNROLL
        for (int32_t *first = panel; first < panel + TILE_COLUMNS; first += QV_LANES) {
            const vi upper = vi_load(first), lower = vi_load(first + TILE_COLUMNS);
            vi_store(first, vi_zip_low(upper, lower));
            vi_store(first + TILE_COLUMNS, vi_zip_high(upper, lower));
        }
    }
}

/* While summing, tile[row][vector] is a 2 x 2 square: of the pair of rows that `row` belongs to,
 * and of the vector's first two columns for an even row, its last two for an odd one. */
static void multiply_tile(const int32_t *left, const int32_t *right, int64_t depth, qv_sums sums) {
    tile_sums tile;
    clear_tile(tile, sums);
    for (int64_t word = 0; word < packed_words(depth); word += 2, right += 2 * TILE_COLUMNS) {
        EACH_TILE_VECTOR(row, vector) {
            const int32_t *upper = left + (row & ~1) * LEFT_STRIDE + word;
            const vi rows = vcombine_s32(vld1_s32(upper), vld1_s32(upper + LEFT_STRIDE));
            const vi columns = vi_load(right + (row & 1) * TILE_COLUMNS + vector * QV_LANES);
            tile[row][vector] = vmmlaq_s32(tile[row][vector], (int8x16_t)rows, (int8x16_t)columns);
        }
    }
    EACH_TILE_VECTOR(row, vector) {
        if (row & 1) continue;
        const vi first = tile[row][vector], last = tile[row + 1][vector];
        tile[row][vector] = low_halves(first, last);
        tile[row + 1][vector] = high_halves(first, last);
    }
    store_tile(tile, sums);
}

#endif
