/* Vectors to and from arrays of any dtype, tails included.
 *
 * `index` counts elements, and `count` is how many are left from there. Below QV_LANES, only that
 * many are touched and a load fills the other lanes with 0. Constant arguments fold away.
 */
#ifndef QV_CPU_SIMD_ELEMENTS_H
#define QV_CPU_SIMD_ELEMENTS_H

#include "runtime/sizes.h"
#include "simd/vector.h"

/* Rounds to nearest even, and keeps NaN a NaN. */
QV_INLINE vf vf_round_bf16(vf v) {
    const vu bits = (vu)v;
    const vu rounded = bits + 0x7fff + ((bits >> 16) & 1);
    return (vf)(vi_select(v != v, (vi)bits | 0x400000, (vi)rounded) & ~0xffff);
}

/* The value that a store in a float dtype would hold. */
QV_INLINE vf vf_round_as(qv_dtype dtype, vf v) {
    if (dtype == QV_F32) return v;
    if (dtype == QV_BF16) return vf_round_bf16(v);
    uint16_t halves[QV_LANES];
    vf_store_f16(halves, v);
    return vf_load_f16(halves);
}

/* Out of line, to keep the loops that have a tail small. */
static __attribute__((noinline, unused)) vi vi_load_bytes(const void *source, int64_t bytes) {
    vi v = {0};
    memcpy(&v, source, (size_t)bytes);
    return v;
}

static __attribute__((noinline, unused)) void vi_store_bytes(void *destination, int64_t bytes,
                                                             vi v) {
    memcpy(destination, &v, (size_t)bytes);
}

/* Integer dtypes give their value, float dtypes the bits of their value as f32. */
QV_INLINE vi vi_widen(qv_dtype dtype, const void *source) {
    if (dtype == QV_F32 || dtype == QV_I32) return vi_load(source);
    if (dtype == QV_BF16) return (vi)((vu)vi_load_u16(source) << 16);
    if (dtype == QV_F16) return (vi)vf_load_f16(source);
    return dtype == QV_I8 ? vi_load_i8(source) : vi_load_u8(source);
}

QV_INLINE void vi_narrow(qv_dtype dtype, void *destination, vi v) {
    if (dtype == QV_F32 || dtype == QV_I32)
        vi_store(destination, v);
    else if (dtype == QV_BF16)
        vi_store_16(destination, (vi)vf_round_bf16((vf)v) >> 16);
    else if (dtype == QV_F16)
        vf_store_f16(destination, (vf)v);
    else
        vi_store_8(destination, v);
}

/* For i8, u8 and i32. */
QV_INLINE vi vi_load_as(qv_dtype dtype, const void *array, int64_t index, int64_t count) {
    const void *source = qv_element(array, dtype, index);
    if (__builtin_expect(count >= QV_LANES, 1)) return vi_widen(dtype, source);
    const vi tail = vi_load_bytes(source, count * qv_element_bytes(dtype));
    return vi_widen(dtype, &tail);
}

QV_INLINE void vi_store_as(qv_dtype dtype, void *array, int64_t index, int64_t count, vi v) {
    void *destination = qv_element(array, dtype, index);
    if (__builtin_expect(count >= QV_LANES, 1)) {
        vi_narrow(dtype, destination, v);
        return;
    }
    vi tail = {0};
    vi_narrow(dtype, &tail, v);
    vi_store_bytes(destination, count * qv_element_bytes(dtype), tail);
}

/* For f32, f16 and bf16. A store rounds to nearest even. */
QV_INLINE vf vf_load_as(qv_dtype dtype, const void *array, int64_t index, int64_t count) {
    if (dtype == QV_F32) return (vf)vi_load_as(QV_F32, array, index, count);
    if (dtype == QV_BF16) return (vf)vi_load_as(QV_BF16, array, index, count);
    return (vf)vi_load_as(QV_F16, array, index, count);
}

QV_INLINE void vf_store_as(qv_dtype dtype, void *array, int64_t index, int64_t count, vf v) {
    if (dtype == QV_F32)
        vi_store_as(QV_F32, array, index, count, (vi)v);
    else if (dtype == QV_BF16)
        vi_store_as(QV_BF16, array, index, count, (vi)v);
    else
        vi_store_as(QV_F16, array, index, count, (vi)v);
}

/* The mask of the lanes that hold an element. */
QV_INLINE vi vi_first_lanes(int64_t count) {
    return vi_lane_numbers() < (int32_t)qv_min(count, QV_LANES);
}

#endif
