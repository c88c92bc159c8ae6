/* vi_dot_quads(sum, a, b): adds to each lane the dot product of a's and b's four bytes. a's are
 * signed. b's are too, and are passed with the bits QV_QUAD_FLIP inverted: x86 reads them as
 * unsigned, that is as b + 128, and leaves it to the caller to take 128 times a's sum back out. */
#ifndef QV_CPU_SIMD_DOT_QUADS_H
#define QV_CPU_SIMD_DOT_QUADS_H

#include "simd/vector.h"

#ifdef QV_INT8_DOTPROD

#define QV_QUAD_FLIP 0
QV_INLINE vi vi_dot_quads(vi sum, vi a, vi b) {
    return vdotq_s32(sum, (int8x16_t)a, (int8x16_t)b);
}

#else

#define QV_QUAD_FLIP (-0x7f7f7f80) /* 0x80 in each byte */

#if defined(QV_EMULATED) && QV_LANES == 8
#include <simde/x86/avx512/dpbusd.h>
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#endif

QV_INLINE vi vi_dot_quads(vi sum, vi a, vi b) {
#if QV_LANES == 16
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)b, (__m512i)a);
#else
    return (vi)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)b, (__m256i)a);
#endif
}

#endif

#endif
