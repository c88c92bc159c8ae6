/* The primitives on AVX-512 F, BW, DQ and VL. */
#ifndef QV_CPU_SIMD_AVX512_H
#define QV_CPU_SIMD_AVX512_H

#ifdef QV_EMULATED
#include "simd/avx512_emulated.h"
#else
#include <immintrin.h>
#endif

QV_INLINE vf vf_fma(vf a, vf b, vf c) {
    return _mm512_fmadd_ps(a, b, c);
}
QV_INLINE vf vf_sqrt(vf v) {
    return _mm512_sqrt_ps(v);
}
QV_INLINE vf vf_max(vf a, vf b) {
    return _mm512_max_ps(a, b);
}
QV_INLINE vf vf_min(vf a, vf b) {
    return _mm512_min_ps(a, b);
}
QV_INLINE vi vi_max(vi a, vi b) {
    return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b);
}
QV_INLINE vi vi_min(vi a, vi b) {
    return (vi)_mm512_min_epi32((__m512i)a, (__m512i)b);
}
QV_INLINE vi vi_round(vf v) {
    return (vi)_mm512_cvtps_epi32(v);
}
QV_INLINE uint32_t vi_mask_bits(vi mask) {
    return _mm512_movepi32_mask((__m512i)mask);
}

QV_INLINE vi vi_fold_lanes(vi v, int distance) {
    if (distance == 8) return (vi)_mm512_shuffle_i32x4((__m512i)v, (__m512i)v, 0x4e);
    if (distance == 4) return (vi)_mm512_shuffle_i32x4((__m512i)v, (__m512i)v, 0xb1);
    if (distance == 2) return (vi)_mm512_shuffle_epi32((__m512i)v, _MM_PERM_BADC);
    return (vi)_mm512_shuffle_epi32((__m512i)v, _MM_PERM_CDAB);
}

QV_INLINE vi vi_gather(const void *table, vi indices) {
    return (vi)_mm512_i32gather_epi32((__m512i)indices, table, 4);
}

QV_INLINE vi vi_load_i8(const void *p) {
    return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(p));
}
QV_INLINE vi vi_load_u8(const void *p) {
    return (vi)_mm512_cvtepu8_epi32(_mm_loadu_si128(p));
}
QV_INLINE vi vi_load_u16(const void *p) {
    return (vi)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p));
}
QV_INLINE vf vf_load_f16(const void *p) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(p));
}
QV_INLINE void vi_store_8(void *p, vi v) {
    _mm_storeu_si128(p, _mm512_cvtepi32_epi8((__m512i)v));
}

QV_INLINE void vi_store_16(void *p, vi v) {
    _mm256_storeu_si256(p, _mm512_cvtepi32_epi16((__m512i)v));
}

QV_INLINE void vf_store_f16(void *p, vf v) {
    _mm256_storeu_si256(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

QV_INLINE vi vi_load_i8_pairs(const void *p) {
    return (vi)_mm512_cvtepi8_epi16(_mm256_loadu_si256(p));
}

QV_INLINE vi vi_dot_pairs(vi a, vi b) {
    return (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

QV_INLINE vi vi_zip_low(vi a, vi b) {
    const vi order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    return (vi)_mm512_permutex2var_epi32((__m512i)a, (__m512i)order, (__m512i)b);
}

QV_INLINE vi vi_zip_high(vi a, vi b) {
    const vi order = {8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (vi)_mm512_permutex2var_epi32((__m512i)a, (__m512i)order, (__m512i)b);
}

#include "simd/zip_transpose.h"

#endif
