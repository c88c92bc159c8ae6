/* The code-book primitives of kernels/book_codec.h on AVX2, where gathers are slow. */
#ifndef QV_CPU_SIMD_BOOK_AVX2_H
#define QV_CPU_SIMD_BOOK_AVX2_H

#include "backend/code_book.h"
#include "simd/vector.h"

QV_INLINE __m128 qv_look_up_four(const float *values, uint32_t codes) {
    return _mm_setr_ps(values[codes & 255], values[codes >> 8 & 255], values[codes >> 16 & 255],
                       values[codes >> 24]);
}

QV_INLINE vf vf_look_up(const float *values, const uint8_t *codes) {
    uint32_t halves[2];
    memcpy(halves, codes, sizeof halves);
    return _mm256_set_m128(qv_look_up_four(values, halves[1]), qv_look_up_four(values, halves[0]));
}

QV_INLINE __m256i qv_shorts(int value) {
    return _mm256_set1_epi16((short)value);
}

/* The books' closed form, in 16-bit lanes. Each magnitude is taken to its nearest power of ten,
 * edge d = 10^(d - 7), above which a decade of n = 2^d equal steps begins (twice as many in the
 * unsigned book); below it, steps are a fifth as wide. Counted in 180ths of a step, the edge lies
 * at 20 n and every midpoint at a whole number, so after one product the rest is exact.
 *
 * Gives the level in the signed book, and one more than the level in the unsigned one. */
QV_INLINE __m256i qv_closed_form_levels(qv_code_book book, __m256i top_bits, vf x0, vf x1) {
    enum { EDGE_ORIGIN = 13080, EDGES_IN_65536 = 154 }; /* d moves on near 3.6 times an edge */
    const int doubled = book == QV_CODE_BOOK_UNSIGNED;
    const __m256i magnitude_bits = doubled ? _mm256_max_epi16(top_bits, qv_shorts(0))
                                           : _mm256_and_si256(top_bits, qv_shorts(0x7fff));
    const __m256i d = _mm256_mulhi_epu16(_mm256_subs_epu16(magnitude_bits, qv_shorts(EDGE_ORIGIN)),
                                         qv_shorts(EDGES_IN_65536));

    /* The first factor is stretched, as the midpoint above zero is off the pattern. */
    const vf signed_units = {2e8f * 56 / 55, 4e7f, 8e6f, 16e5f, 32e4f, 64e3f, 12800, 2560};
    const vf unsigned_units = {4e8f * 76 / 65, 8e7f, 16e6f, 32e5f, 64e4f, 128e3f, 25600, 5120};
    const vf units = doubled ? unsigned_units : signed_units;
    const vi y0 = vi_truncate(x0 * _mm256_permutevar8x32_ps(units, _mm256_unpacklo_epi16(d, d)));
    const vi y1 = vi_truncate(x1 * _mm256_permutevar8x32_ps(units, _mm256_unpackhi_epi16(d, d)));
    const __m256i y = doubled ? _mm256_packus_epi32((__m256i)y0, (__m256i)y1)
                              : _mm256_abs_epi16(_mm256_packs_epi32((__m256i)y0, (__m256i)y1));

    const __m256i powers = _mm256_set1_epi64x((int64_t)0x8040201008040201u);
    const __m256i power = _mm256_shuffle_epi8(powers, _mm256_or_si256(d, qv_shorts(0x8000)));
    const __m256i n = doubled ? _mm256_add_epi16(power, power) : power;
    const __m256i position = _mm256_add_epi16(y, _mm256_mullo_epi16(n, qv_shorts(160)));
    const __m256i fifths = _mm256_srli_epi16(_mm256_mulhi_epu16(position, qv_shorts(58255)), 5);
    const __m256i above = _mm256_mulhi_epu16(fifths, qv_shorts(13108)); /* / 36, then / 5 */
    const __m256i below = _mm256_sub_epi16(fifths, _mm256_slli_epi16(n, 2));
    /* The midpoint between two decades is one narrow step past the edge. */
    const __m256i level =
        _mm256_min_epi16(above, _mm256_add_epi16(below, _mm256_cmpeq_epi16(below, n)));
    /* The one under 1 is a quarter of a narrow step short of it. */
    const __m256i past_top = _mm256_subs_epu16(position, qv_shorts((180 * 128 << doubled) - 10));
    return _mm256_add_epi16(level, _mm256_min_epu16(past_top, qv_shorts(1)));
}

QV_INLINE void qv_encode_pair(qv_code_book book, const uint32_t *bins, bool keeps_positive, vf v0,
                              vf v1, float inverse_scale, uint8_t *codes) {
    (void)bins;
    const vf x0 = v0 * inverse_scale, x1 = v1 * inverse_scale;
    const __m256i top_bits = _mm256_packs_epi32((__m256i)((vi)x0 >> 16), (__m256i)((vi)x1 >> 16));
    const __m256i level = qv_closed_form_levels(book, top_bits, x0, x1);
    __m256i code =
        book == QV_CODE_BOOK_UNSIGNED
            ? _mm256_sub_epi16(level, qv_shorts(1))
            : _mm256_add_epi16(_mm256_sign_epi16(level, top_bits), qv_shorts(QV_SIGNED_ZERO_CODE));
    if (keeps_positive) {
        const __m256i positive = _mm256_packs_epi32((__m256i)v0, (__m256i)v1);
        code = _mm256_max_epi16(code, _mm256_min_epi16(positive, qv_shorts(1)));
    }
    /* Saturation turns -1 into code 0. The shuffle undoes the packs' interleaving. */
    const __m128i bytes =
        _mm_packus_epi16(_mm256_castsi256_si128(code), _mm256_extracti128_si256(code, 1));
    _mm_storeu_si128((void *)codes, _mm_shuffle_epi32(bytes, 0xd8));
}

#endif
