/* The primitives on AVX2 with FMA and F16C. */
#ifndef QV_CPU_SIMD_AVX2_H
#define QV_CPU_SIMD_AVX2_H

#include <immintrin.h>

QV_INLINE vf vf_fma(vf a, vf b, vf c) {
    return _mm256_fmadd_ps(a, b, c);
}
QV_INLINE vf vf_sqrt(vf v) {
    return _mm256_sqrt_ps(v);
}
QV_INLINE vf vf_max(vf a, vf b) {
    return _mm256_max_ps(a, b);
}
QV_INLINE vf vf_min(vf a, vf b) {
    return _mm256_min_ps(a, b);
}
QV_INLINE vi vi_max(vi a, vi b) {
    return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b);
}
QV_INLINE vi vi_min(vi a, vi b) {
    return (vi)_mm256_min_epi32((__m256i)a, (__m256i)b);
}
QV_INLINE vi vi_round(vf v) {
    return (vi)_mm256_cvtps_epi32(v);
}
QV_INLINE uint32_t vi_mask_bits(vi mask) {
    return (uint32_t)_mm256_movemask_ps((__m256)mask);
}

QV_INLINE vi vi_fold_lanes(vi v, int distance) {
    if (distance == 4) return (vi)_mm256_castsi128_si256(_mm256_extracti128_si256((__m256i)v, 1));
    if (distance == 2) return (vi)_mm256_shuffle_epi32((__m256i)v, 0x4e);
    return (vi)_mm256_shuffle_epi32((__m256i)v, 0xb1);
}

QV_INLINE vi vi_gather(const void *table, vi indices) {
    return (vi)_mm256_i32gather_epi32(table, (__m256i)indices, 4);
}

QV_INLINE vi vi_load_i8(const void *p) {
    return (vi)_mm256_cvtepi8_epi32(_mm_loadu_si64(p));
}
QV_INLINE vi vi_load_u8(const void *p) {
    return (vi)_mm256_cvtepu8_epi32(_mm_loadu_si64(p));
}
QV_INLINE vi vi_load_u16(const void *p) {
    return (vi)_mm256_cvtepu16_epi32(_mm_loadu_si128(p));
}
QV_INLINE vf vf_load_f16(const void *p) {
    return _mm256_cvtph_ps(_mm_loadu_si128(p));
}

QV_INLINE void vi_store_8(void *p, vi v) {
    const __m256i low = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
    const __m128i both =
        _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    memcpy(p, &both, 8);
}

QV_INLINE void vi_store_16(void *p, vi v) {
    const __m256i low = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi64x(0x0d0c090805040100));
    _mm_storeu_si128(p, _mm256_castsi256_si128(_mm256_permute4x64_epi64(low, 0x08)));
}

QV_INLINE void vf_store_f16(void *p, vf v) {
    _mm_storeu_si128(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

QV_INLINE vi vi_load_i8_pairs(const void *p) {
    return (vi)_mm256_cvtepi8_epi16(_mm_loadu_si128(p));
}

QV_INLINE vi vi_dot_pairs(vi a, vi b) {
    return (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

QV_INLINE void vi_transpose(vi rows[QV_LANES]) {
    __m256i pairs[8], quads[8];
    QV_UNROLL
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_epi32((__m256i)rows[i], (__m256i)rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_epi32((__m256i)rows[i], (__m256i)rows[i + 1]);
    }
    QV_UNROLL
    for (int i = 0; i < 8; i += 2) {
        const int first = (i & 4) + (i & 2) / 2;
        quads[i] = _mm256_unpacklo_epi64(pairs[first], pairs[first + 2]);
        quads[i + 1] = _mm256_unpackhi_epi64(pairs[first], pairs[first + 2]);
    }
    QV_UNROLL
    for (int i = 0; i < 4; i++) {
        rows[i] = (vi)_mm256_inserti128_si256(quads[i], _mm256_castsi256_si128(quads[i + 4]), 1);
        rows[i + 4] = (vi)_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x31);
    }
}

#endif
