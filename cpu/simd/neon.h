/* The primitives on 64-bit Arm's NEON. */
#ifndef QV_CPU_SIMD_NEON_H
#define QV_CPU_SIMD_NEON_H

#include <arm_neon.h>

QV_INLINE vf vf_fma(vf a, vf b, vf c) {
    return vfmaq_f32(c, a, b);
}
QV_INLINE vf vf_sqrt(vf v) {
    return vsqrtq_f32(v);
}

/* fmax and fmin treat NaN differently from the other tiers. */
QV_INLINE vf vf_max(vf a, vf b) {
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}
QV_INLINE vf vf_min(vf a, vf b) {
    return vbslq_f32(vcltq_f32(a, b), a, b);
}
QV_INLINE vi vi_max(vi a, vi b) {
    return vmaxq_s32(a, b);
}
QV_INLINE vi vi_min(vi a, vi b) {
    return vminq_s32(a, b);
}
QV_INLINE vi vi_round(vf v) {
    return vcvtnq_s32_f32(v);
}
QV_INLINE uint32_t vi_mask_bits(vi mask) {
    return vaddvq_u32((vu)mask & (vu){1, 2, 4, 8});
}

QV_INLINE vi vi_fold_lanes(vi v, int distance) {
    return distance == 2 ? vextq_s32(v, v, 2) : vrev64q_s32(v);
}

QV_INLINE vi vi_gather(const void *table, vi indices) {
    int32_t items[4];
    QV_UNROLL
    for (int lane = 0; lane < 4; lane++)
        memcpy(&items[lane], (const char *)table + 4 * (int64_t)indices[lane], 4);
    return vld1q_s32(items);
}

QV_INLINE uint8x8_t qv_load_4_bytes(const void *p) {
    uint32_t low;
    memcpy(&low, p, sizeof low);
    return (uint8x8_t)vdup_n_u32(low);
}

QV_INLINE vi vi_load_i8(const void *p) {
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)qv_load_4_bytes(p))));
}

QV_INLINE vi vi_load_u8(const void *p) {
    return (vi)vmovl_u16(vget_low_u16(vmovl_u8(qv_load_4_bytes(p))));
}

QV_INLINE vi vi_load_u16(const void *p) {
    return (vi)vmovl_u16((uint16x4_t)vld1_u8(p));
}
QV_INLINE vf vf_load_f16(const void *p) {
    return vcvt_f32_f16((float16x4_t)vld1_u8(p));
}

QV_INLINE void vi_store_8(void *p, vi v) {
    const uint32_t low = ((vu)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)vi_splat(0x0c080400)))[0];
    memcpy(p, &low, sizeof low);
}

QV_INLINE void vi_store_16(void *p, vi v) {
    vst1_u8(p, (uint8x8_t)vmovn_s32(v));
}
QV_INLINE void vf_store_f16(void *p, vf v) {
    vst1_u8(p, (uint8x8_t)vcvt_f16_f32(v));
}
QV_INLINE vi vi_load_i8_pairs(const void *p) {
    return (vi)vmovl_s8(vld1_s8(p));
}

QV_INLINE vi vi_dot_pairs(vi a, vi b) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

QV_INLINE vi vi_zip_low(vi a, vi b) {
    return vzip1q_s32(a, b);
}
QV_INLINE vi vi_zip_high(vi a, vi b) {
    return vzip2q_s32(a, b);
}

#include "simd/zip_transpose.h"

#endif
