/* The int8 micro-kernel for AMX: 2 x 2 tile registers of sums, two of rows and two of columns. */
#ifndef QV_CPU_KERNELS_GEMM_TILE_AMX_H
#define QV_CPU_KERNELS_GEMM_TILE_AMX_H

#include "simd/amx.h"

static void multiply_tile(const int32_t *left, const int32_t *right, int64_t depth, qv_sums sums) {
    int32_t *upper = sums.words, *lower = upper + QV_AMX_SIDE * sums.stride;
    if (sums.add) {
        QV_AMX_STREAM(0, upper, sums.stride);
        QV_AMX_STREAM(1, upper + QV_AMX_SIDE, sums.stride);
        QV_AMX_STREAM(2, lower, sums.stride);
        QV_AMX_STREAM(3, lower + QV_AMX_SIDE, sums.stride);
    } else {
        QV_AMX_ZERO(0);
        QV_AMX_ZERO(1);
        QV_AMX_ZERO(2);
        QV_AMX_ZERO(3);
    }
    for (int64_t word = 0; word < packed_words(depth); word += QV_AMX_SIDE) {
        QV_AMX_LOAD(4, left + word, LEFT_STRIDE);
        QV_AMX_STREAM(6, right + word * TILE_COLUMNS, TILE_COLUMNS);
        QV_AMX_MULTIPLY(0, 4, 6);
        QV_AMX_STREAM(7, right + word * TILE_COLUMNS + QV_AMX_SIDE, TILE_COLUMNS);
        QV_AMX_MULTIPLY(1, 4, 7);
        QV_AMX_LOAD(5, left + QV_AMX_SIDE * LEFT_STRIDE + word, LEFT_STRIDE);
        QV_AMX_MULTIPLY(2, 5, 6);
        QV_AMX_MULTIPLY(3, 5, 7);
    }
    QV_AMX_STORE(0, upper, sums.stride);
    QV_AMX_STORE(1, upper + QV_AMX_SIDE, sums.stride);
    QV_AMX_STORE(2, lower, sums.stride);
    QV_AMX_STORE(3, lower + QV_AMX_SIDE, sums.stride);
}

#endif
