/* Vectors to and from 8-bit codes, for the block-wise and optimizer kernels. */
#ifndef QV_CPU_KERNELS_BOOK_CODEC_H
#define QV_CPU_KERNELS_BOOK_CODEC_H

#include "backend/code_book.h"
#include "simd/elements.h"

enum { QV_PAIR_LANES = 2 * QV_LANES };

#ifdef QV_SIMD_AVX2
#include "simd/book_avx2.h"
#elif defined(QV_SIMD_AVX512)
QV_INLINE vf vf_look_up(const float *values, const uint8_t *codes) {
    return vf_gather(values, vi_load_u8(codes));
}
#else
QV_INLINE vf vf_look_up(const float *values, const uint8_t *codes) {
    vf v = {0};
    QV_UNROLL
    for (int lane = 0; lane < QV_LANES; lane++) v[lane] = values[codes[lane]];
    return v;
}
#endif

#ifndef QV_SIMD_AVX2
/* backend/code_book.h's encoders, a vector at a time. */
QV_INLINE vi vi_encode(qv_code_book book, const uint32_t *bins, bool keeps_positive, vf v,
                       float inverse_scale) {
    const vf x = v * inverse_scale;
    const vi magnitude = (vi)(book == QV_CODE_BOOK_SIGNED ? vf_abs(x) : x);
    const vi bits =
        vi_min(vi_max(magnitude, vi_splat(QV_FIRST_BIN << 16)), vi_splat(QV_LAST_BIN << 16));
    const vi level =
        (vi_gather(bins, (bits >> 16) - (int32_t)QV_FIRST_BIN) + (bits & 0xffff)) >> 16;
    if (book == QV_CODE_BOOK_UNSIGNED)
        return keeps_positive ? vi_max(level, vi_min((vi)v, vi_splat(1))) : level;
    const vi negative = (vi)x >> 31;
    return vi_max(QV_SIGNED_ZERO_CODE + ((level ^ negative) - negative), vi_splat(0));
}

/* Stores the codes of v0, then v1, whose products with inverse_scale are at most 1 but for
 * rounding. With `keeps_positive` (unsigned book only), a positive value never takes code 0. */
QV_INLINE void qv_encode_pair(qv_code_book book, const uint32_t *bins, bool keeps_positive, vf v0,
                              vf v1, float inverse_scale, uint8_t *codes) {
    vi_store_8(codes, vi_encode(book, bins, keeps_positive, v0, inverse_scale));
    vi_store_8(codes + QV_LANES, vi_encode(book, bins, keeps_positive, v1, inverse_scale));
}
#endif

/* The book's entries for the next `count` codes, as vf_load_as would give them. */
QV_INLINE vf vf_decode(const float *values, const uint8_t *codes, int64_t count) {
    if (__builtin_expect(count >= QV_LANES, 1)) return vf_look_up(values, codes);
    return vf_keep(vi_first_lanes(count), vf_gather(values, vi_load_as(QV_U8, codes, 0, count)));
}

/* One block on its way to a dynamic book's codes. */
typedef struct qv_block_source {
    qv_dtype dtype;
    const void *values;
    int64_t count;
    float offset; /* subtracted from each value */
    float scale;  /* 0 or NaN: every value takes the code for zero */
} qv_block_source;

QV_INLINE void qv_encode_block(qv_code_book book, const uint32_t *bins, bool keeps_positive,
                               qv_block_source block, uint8_t *codes) {
    if (!(fabsf(block.scale) > 0)) {
        memset(codes, book == QV_CODE_BOOK_SIGNED ? QV_SIGNED_ZERO_CODE : 0, (size_t)block.count);
        return;
    }
    const float inverse = qv_inverse_scale(block.scale);
    int64_t i = 0;
    for (; i + QV_PAIR_LANES <= block.count; i += QV_PAIR_LANES) {
        const vf v0 = vf_load_as(block.dtype, block.values, i, QV_LANES) - block.offset;
        const vf v1 = vf_load_as(block.dtype, block.values, i + QV_LANES, QV_LANES) - block.offset;
        qv_encode_pair(book, bins, keeps_positive, v0, v1, inverse, codes + i);
    }
    for (; i < block.count; i += QV_LANES) {
        const vf v = vf_load_as(block.dtype, block.values, i, block.count - i) - block.offset;
        uint8_t pair[QV_PAIR_LANES];
        qv_encode_pair(book, bins, keeps_positive, v, v, inverse, pair);
        memcpy(codes + i, pair, (size_t)qv_min(QV_LANES, block.count - i));
    }
}

/* Asks for `bytes` from `start`, which may run past the array, while other work hides the wait. */
QV_INLINE void qv_prefetch_bytes(const void *start, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch((const char *)start + i);
}

#endif
