/* vi_transpose for instruction sets that interleave two vectors' halves in one step. */
#ifndef QV_CPU_SIMD_ZIP_TRANSPOSE_H
#define QV_CPU_SIMD_ZIP_TRANSPOSE_H

QV_INLINE void vi_transpose(vi rows[QV_LANES]) {
    QV_UNROLL
    for (int round = 1; round < QV_LANES; round *= 2) {
        vi zipped[QV_LANES];
        QV_UNROLL
        for (int i = 0; i < QV_LANES / 2; i++) {
            zipped[2 * i] = vi_zip_low(rows[i], rows[i + QV_LANES / 2]);
            zipped[2 * i + 1] = vi_zip_high(rows[i], rows[i + QV_LANES / 2]);
        }
        QV_UNROLL
        for (int i = 0; i < QV_LANES; i++) rows[i] = zipped[i];
    }
}

#endif
