/* A tile of sums in registers, for a source that has defined TILE_ROWS, TILE_VECTORS, the type
 * sum_vector and multiply_add(sum, left words, right words). */
#ifndef QV_CPU_KERNELS_GEMM_TILE_H
#define QV_CPU_KERNELS_GEMM_TILE_H

#define EACH_TILE_VECTOR(row, vector)                                                              \
    QV_UNROLL for (int64_t row = 0; (row) < TILE_ROWS; (row)++)                                    \
        QV_UNROLL for (int64_t vector = 0; (vector) < TILE_VECTORS; (vector)++)

typedef sum_vector tile_sums[TILE_ROWS][TILE_VECTORS];

/* Also asks for the sums that store_tile will need. */
QV_INLINE void clear_tile(tile_sums tile, qv_sums sums) {
    EACH_TILE_VECTOR(row, vector) {
        tile[row][vector] = (sum_vector){0};
        if (vector * QV_LANES % 16 == 0)
            __builtin_prefetch(sums.words + row * sums.stride + vector * QV_LANES, 1);
    }
}

QV_INLINE void store_tile(tile_sums tile, qv_sums sums) {
    if (sums.add) {
        EACH_TILE_VECTOR(row, vector) {
            tile[row][vector] +=
                (sum_vector)vi_load(sums.words + row * sums.stride + vector * QV_LANES);
        }
    }
    EACH_TILE_VECTOR(row, vector) {
        vi_store(sums.words + row * sums.stride + vector * QV_LANES, (vi)tile[row][vector]);
    }
}

/* The plain micro-kernel: an outer product for each word. */
QV_INLINE void add_outer_products(tile_sums tile, const int32_t *left, const int32_t *right,
                                  int64_t words) {
    _Pragma("GCC unroll 2") for (int64_t word = 0; word < words; word++, right += TILE_COLUMNS) {
        EACH_TILE_VECTOR(row, vector) {
            tile[row][vector] =
                multiply_add(tile[row][vector], splat_word(left + row * LEFT_STRIDE + word),
                             (sum_vector)vi_load(right + vector * QV_LANES));
        }
    }
}

#endif
