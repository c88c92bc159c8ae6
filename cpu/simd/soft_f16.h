/* f16 loads and stores for instruction sets that can't convert. */
#ifndef QV_CPU_SIMD_SOFT_F16_H
#define QV_CPU_SIMD_SOFT_F16_H

QV_INLINE vf vf_load_f16(const void *p) {
    const vi half = vi_load_u16(p);
    const vi magnitude = half & 0x7fff;
    const vi normal = (magnitude << 13) + ((127 - 15) << 23);
    const vi subnormal = (vi)(vf_from_int(magnitude) * 0x1p-24f);
    const vi bits = vi_select(magnitude < 0x400, subnormal, normal);
    return (vf)((vu)(bits | ((magnitude >= 0x7c00) & 0x7f800000)) | (vu)(half & 0x8000) << 16);
}

/* Rounds to nearest even. */
QV_INLINE void vf_store_f16(void *p, vf v) {
    const vi magnitude = (vi)vf_abs(v);
    const vi rebased = magnitude - ((127 - 15) << 23);
    const vi normal = vi_min((rebased + 0xfff + ((rebased >> 13) & 1)) >> 13, vi_splat(0x7c00));
    /* Floats from 0.5 up are 2^-24 apart, as subnormal f16 are, so the addition rounds. */
    const vi subnormal = (vi)(vf_abs(v) + 0.5f) - 0x3f000000;
    const vi half = vi_select(magnitude < ((127 - 14) << 23), subnormal, normal);
    vi_store_16(p, half | ((magnitude > 0x7f800000) & 0x200) | (((vi)v >> 16) & 0x8000));
}

#endif
