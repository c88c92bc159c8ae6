/* vi_dot_quads(sum, a, b): adds to each lane the dot product of a's and b's four bytes. a's are
 * signed. b's are too, and are passed with the bits QV_QUAD_FLIP inverted: x86 reads them as
 * unsigned, that is as b + 128, and leaves it to the caller to take 128 times a's sum back out. */
#ifndef QV_CPU_SIMD_DOT_QUADS_H
#define QV_CPU_SIMD_DOT_QUADS_H

#include "simd/vector.h"

#ifdef QV_INT8_DOTPROD

#define QV_QUAD_FLIP 0
QV_INLINE vu vi_dot_quads(vu sum, vu a, vu b) {
    return (vu)vdotq_s32((vi)sum, (int8x16_t)a, (int8x16_t)b);
}

#else

#define QV_QUAD_FLIP (-0x7f7f7f80) /* 0x80 in each byte */

#ifdef QV_EMULATED
#include <simde/x86/avx512/dpbusd.h>

static __attribute__((noinline)) vu vi_dot_quads(vu sum, vu a, vu b) {
    simde__m256i sums[QV_LANES / 8], signed_bytes[QV_LANES / 8], unsigned_bytes[QV_LANES / 8];
    vi_store(sums, (vi)sum);
    vi_store(signed_bytes, (vi)a);
    vi_store(unsigned_bytes, (vi)b);
    for (int i = 0; i < QV_LANES / 8; i++)
        sums[i] = simde_mm256_dpbusd_epi32(sums[i], unsigned_bytes[i], signed_bytes[i]);
    return (vu)vi_load(sums);
}
#else
/* With the intrinsic, GCC copies every accumulator to another register and back. */
QV_INLINE vu vi_dot_quads(vu sum, vu a, vu b) {
#if QV_LANES == 16
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(b), "v"(a));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(b), "x"(a));
#endif
    return sum;
}
#endif

#endif

#endif
