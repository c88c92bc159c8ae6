/* The primitives on SSE4.1, which SIMDe carries to any other 128-bit instruction set. */
#ifndef QV_CPU_SIMD_SIMD128_H
#define QV_CPU_SIMD_SIMD128_H

#include <simde/x86/sse4.1.h>

typedef simde__m128 qv_f128;
typedef simde__m128i qv_i128;

QV_INLINE vf vf_fma(vf a, vf b, vf c) {
    return a * b + c;
}
QV_INLINE vf vf_sqrt(vf v) {
    return (vf)simde_mm_sqrt_ps((qv_f128)v);
}
QV_INLINE vf vf_max(vf a, vf b) {
    return (vf)simde_mm_max_ps((qv_f128)a, (qv_f128)b);
}
QV_INLINE vf vf_min(vf a, vf b) {
    return (vf)simde_mm_min_ps((qv_f128)a, (qv_f128)b);
}
QV_INLINE vi vi_max(vi a, vi b) {
    return (vi)simde_mm_max_epi32((qv_i128)a, (qv_i128)b);
}
QV_INLINE vi vi_min(vi a, vi b) {
    return (vi)simde_mm_min_epi32((qv_i128)a, (qv_i128)b);
}

/* Away from x86, SIMDe's own conversion is a loop over the lanes. */
QV_INLINE vi vi_round(vf v) {
    return (vi)((vu)(v + 0x1.8p23f) - 0x4b400000);
}
QV_INLINE uint32_t vi_mask_bits(vi mask) {
    return (uint32_t)simde_mm_movemask_ps((qv_f128)mask);
}

QV_INLINE vi vi_fold_lanes(vi v, int distance) {
    return distance == 2 ? (vi){v[2], v[3], v[2], v[3]} : (vi){v[1], v[1], v[3], v[3]};
}

QV_INLINE vi vi_gather(const void *table, vi indices) {
    typedef int32_t __attribute__((may_alias)) item;
    const item *items = table;
    return (vi){items[indices[0]], items[indices[1]], items[indices[2]], items[indices[3]]};
}

QV_INLINE qv_i128 qv_load_4_bytes(const void *p) {
    int32_t low;
    memcpy(&low, p, sizeof low);
    return simde_mm_cvtsi32_si128(low);
}

QV_INLINE qv_i128 qv_load_8_bytes(const void *p) {
    int64_t low;
    memcpy(&low, p, sizeof low);
    return simde_mm_cvtsi64_si128(low);
}

QV_INLINE vi vi_load_i8(const void *p) {
    return (vi)simde_mm_cvtepi8_epi32(qv_load_4_bytes(p));
}
QV_INLINE vi vi_load_u8(const void *p) {
    return (vi)simde_mm_cvtepu8_epi32(qv_load_4_bytes(p));
}
QV_INLINE vi vi_load_u16(const void *p) {
    return (vi)simde_mm_cvtepu16_epi32(qv_load_8_bytes(p));
}

QV_INLINE void vi_store_8(void *p, vi v) {
    const qv_i128 low = simde_mm_shuffle_epi8((qv_i128)v, (qv_i128)vi_splat(0x0c080400));
    memcpy(p, &low, 4);
}

QV_INLINE void vi_store_16(void *p, vi v) {
    const qv_i128 low = simde_mm_shuffle_epi8((qv_i128)v, (qv_i128)(vi){0x05040100, 0x0d0c0908});
    memcpy(p, &low, 8);
}

QV_INLINE vi vi_load_i8_pairs(const void *p) {
    return (vi)simde_mm_cvtepi8_epi16(qv_load_8_bytes(p));
}

QV_INLINE vi vi_dot_pairs(vi a, vi b) {
    return (vi)simde_mm_madd_epi16((qv_i128)a, (qv_i128)b);
}

QV_INLINE vi vi_zip_low(vi a, vi b) {
    return (vi)simde_mm_unpacklo_epi32((qv_i128)a, (qv_i128)b);
}
QV_INLINE vi vi_zip_high(vi a, vi b) {
    return (vi)simde_mm_unpackhi_epi32((qv_i128)a, (qv_i128)b);
}

#include "simd/soft_f16.h"
#include "simd/zip_transpose.h"

#endif
