/* For tests: AVX-512's intrinsics on an AVX2 CPU. SIMDe has most; the rest run on each half. */
#ifndef QV_CPU_SIMD_AVX512_EMULATED_H
#define QV_CPU_SIMD_AVX512_EMULATED_H

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* Applies `operation` to each half of `value`, and joins the results. */
#define QV_BY_HALVES(result_type, half_type, value, operation)                                     \
    __extension__({                                                                                \
        const __auto_type whole_ = (value);                                                        \
        result_type joined_ = {0};                                                                 \
        for (size_t i_ = 0; i_ < 2; i_++) {                                                        \
            half_type half;                                                                        \
            memset(&half, 0, sizeof half);                                                         \
            memcpy(&half, (const char *)&whole_ + i_ * sizeof whole_ / 2, sizeof whole_ / 2);      \
            const __auto_type result_ = (operation);                                               \
            memcpy((char *)&joined_ + i_ * sizeof joined_ / 2, &result_, sizeof joined_ / 2);      \
        }                                                                                          \
        joined_;                                                                                   \
    })

typedef int8_t qv_16_bytes __attribute__((vector_size(16)));
typedef int16_t qv_16_shorts __attribute__((vector_size(32)));
typedef uint16_t qv_32_shorts __attribute__((vector_size(64)));
typedef uint32_t qv_32_words __attribute__((vector_size(128)));

#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtps_ph
#undef _mm512_i32gather_epi32
#undef _mm512_madd_epi16 /* SIMDe 0.7.4 misdeclares this alias */
#undef _mm512_mulhi_epu16
#undef _mm512_shuffle_epi32

#define _mm512_cvtepi32_epi16(v) ((__m256i) __builtin_convertvector((vi)(v), qv_16_shorts))
#define _mm512_cvtepi32_epi8(v) ((__m128i) __builtin_convertvector((vi)(v), qv_16_bytes))
#define _mm512_cvtepi8_epi32(v) QV_BY_HALVES(__m512i, __m128i, v, _mm256_cvtepi8_epi32(half))
#define _mm512_cvtepu16_epi32(v) QV_BY_HALVES(__m512i, __m128i, v, _mm256_cvtepu16_epi32(half))
#define _mm512_cvtepu8_epi32(v) QV_BY_HALVES(__m512i, __m128i, v, _mm256_cvtepu8_epi32(half))
#define _mm512_cvtph_ps(v) QV_BY_HALVES(__m512, __m128i, v, _mm256_cvtph_ps(half))
#define _mm512_cvtps_epi32(v) QV_BY_HALVES(__m512i, __m256, v, _mm256_cvtps_epi32(half))
#define _mm512_cvtps_ph(v, mode) QV_BY_HALVES(__m256i, __m256, v, _mm256_cvtps_ph(half, mode))
#define _mm512_i32gather_epi32(v, table, scale)                                                    \
    QV_BY_HALVES(__m512i, __m256i, v, _mm256_i32gather_epi32(table, half, scale))
#define _mm512_shuffle_epi32(v, order)                                                             \
    QV_BY_HALVES(__m512i, __m256i, v, _mm256_shuffle_epi32(half, order))
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_mulhi_epu16(a, b)                                                                   \
    ((__m512i) __builtin_convertvector(                                                            \
        __builtin_convertvector((qv_32_shorts)(a), qv_32_words) *                                  \
                __builtin_convertvector((qv_32_shorts)(b), qv_32_words) >>                         \
            16,                                                                                    \
        qv_32_shorts))

#endif
