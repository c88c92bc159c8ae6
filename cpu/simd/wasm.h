/* The primitives on WebAssembly's SIMD128. */
#ifndef QV_CPU_SIMD_WASM_H
#define QV_CPU_SIMD_WASM_H

#include <wasm_simd128.h>

QV_INLINE vf vf_fma(vf a, vf b, vf c) {
    return a * b + c;
}
QV_INLINE vf vf_sqrt(vf v) {
    return (vf)wasm_f32x4_sqrt((v128_t)v);
}

/* The pseudo-maximum is one x86 instruction, and gives its first operand if either is NaN. */
QV_INLINE vf vf_max(vf a, vf b) {
    return (vf)wasm_f32x4_pmax((v128_t)b, (v128_t)a);
}
QV_INLINE vf vf_min(vf a, vf b) {
    return (vf)wasm_f32x4_pmin((v128_t)b, (v128_t)a);
}
QV_INLINE vi vi_max(vi a, vi b) {
    return wasm_i32x4_max(a, b);
}
QV_INLINE vi vi_min(vi a, vi b) {
    return wasm_i32x4_min(a, b);
}

/* The conversion instructions saturate, which takes several steps on x86. */
QV_INLINE vi vi_round(vf v) {
    return (vi)((vu)(v + 0x1.8p23f) - 0x4b400000);
}
QV_INLINE uint32_t vi_mask_bits(vi mask) {
    return wasm_i32x4_bitmask(mask);
}

QV_INLINE vi vi_fold_lanes(vi v, int distance) {
    return distance == 2 ? wasm_i32x4_shuffle(v, v, 2, 3, 0, 1)
                         : wasm_i32x4_shuffle(v, v, 1, 0, 3, 2);
}

QV_INLINE vi vi_gather(const void *table, vi indices) {
    const int32_t *items = table;
    vi v = wasm_v128_load32_zero(items + indices[0]);
    v = wasm_v128_load32_lane(items + indices[1], v, 1);
    v = wasm_v128_load32_lane(items + indices[2], v, 2);
    return wasm_v128_load32_lane(items + indices[3], v, 3);
}

QV_INLINE vi vi_load_i8(const void *p) {
    return wasm_i32x4_extend_low_i16x8(wasm_i16x8_extend_low_i8x16(wasm_v128_load32_zero(p)));
}
QV_INLINE vi vi_load_u8(const void *p) {
    return wasm_u32x4_extend_low_u16x8(wasm_u16x8_extend_low_u8x16(wasm_v128_load32_zero(p)));
}
QV_INLINE vi vi_load_u16(const void *p) {
    return wasm_u32x4_load16x4(p);
}

QV_INLINE void vi_store_8(void *p, vi v) {
    wasm_v128_store32_lane(p, wasm_i8x16_swizzle(v, vi_splat(0x0c080400)), 0);
}
QV_INLINE void vi_store_16(void *p, vi v) {
    wasm_v128_store64_lane(p, wasm_i8x16_swizzle(v, (vi){0x05040100, 0x0d0c0908}), 0);
}

QV_INLINE vi vi_load_i8_pairs(const void *p) {
    return wasm_i16x8_load8x8(p);
}
QV_INLINE vi vi_dot_pairs(vi a, vi b) {
    return wasm_i32x4_dot_i16x8(a, b);
}

QV_INLINE vi vi_zip_low(vi a, vi b) {
    return wasm_i32x4_shuffle(a, b, 0, 4, 1, 5);
}
QV_INLINE vi vi_zip_high(vi a, vi b) {
    return wasm_i32x4_shuffle(a, b, 2, 6, 3, 7);
}

#include "simd/soft_f16.h"
#include "simd/zip_transpose.h"

#endif
