/* The primitives in plain C, a lane at a time, for the scalar tier. */
#ifndef QV_CPU_SIMD_PORTABLE_H
#define QV_CPU_SIMD_PORTABLE_H

#include <math.h>

#define QV_EACH_LANE(type, expression)                                                             \
    type result;                                                                                   \
    __typeof__(result[0]) lanes[QV_LANES];                                                         \
    for (int lane = 0; lane < QV_LANES; lane++) lanes[lane] = (expression);                        \
    memcpy(&result, lanes, sizeof result);                                                         \
    return result

/* a b + c, in one rounding where the instruction set can. */
QV_INLINE vf vf_fma(vf a, vf b, vf c) {
    return a * b + c;
}
static inline vf vf_sqrt(vf v) {
    QV_EACH_LANE(vf, sqrtf(v[lane]));
}

/* Both give b if either is NaN. */
QV_INLINE vf vf_max(vf a, vf b) {
    return vf_select(a > b, a, b);
}
QV_INLINE vf vf_min(vf a, vf b) {
    return vf_select(a < b, a, b);
}
QV_INLINE vi vi_max(vi a, vi b) {
    return vi_select(a > b, a, b);
}
QV_INLINE vi vi_min(vi a, vi b) {
    return vi_select(a < b, a, b);
}

/* To nearest, ties to even, for abs(v) < 2^22. */
QV_INLINE vi vi_round(vf v) {
    return (vi)((vu)(v + 0x1.8p23f) - 0x4b400000);
}

/* Bit i is set where lane i of the mask is. */
static inline uint32_t vi_mask_bits(vi mask) {
    uint32_t bits = 0;
    for (int lane = 0; lane < QV_LANES; lane++) bits |= (uint32_t)(mask[lane] & 1) << lane;
    return bits;
}

/* Lanes below `distance`, a constant power of two, get the lane that far above; others anything. */
static inline vi vi_fold_lanes(vi v, int distance) {
    QV_EACH_LANE(vi, v[lane ^ distance]);
}

/* From a table of 4-byte items. */
static inline vi vi_gather(const void *table, vi indices) {
    int32_t items[QV_LANES];
    for (int lane = 0; lane < QV_LANES; lane++)
        memcpy(&items[lane], (const int32_t *)table + indices[lane], sizeof *items);
    return vi_load(items);
}

/* Loads widen QV_LANES items. Stores keep each lane's low bits. */
static inline vi vi_load_i8(const void *p) {
    QV_EACH_LANE(vi, ((const int8_t *)p)[lane]);
}
static inline vi vi_load_u8(const void *p) {
    QV_EACH_LANE(vi, ((const uint8_t *)p)[lane]);
}

static inline vi vi_load_u16(const void *p) {
    uint16_t items[QV_LANES];
    memcpy(items, p, sizeof items);
    QV_EACH_LANE(vi, items[lane]);
}

static inline void vi_store_8(void *p, vi v) {
    for (int lane = 0; lane < QV_LANES; lane++) ((uint8_t *)p)[lane] = (uint8_t)v[lane];
}

static inline void vi_store_16(void *p, vi v) {
    uint16_t items[QV_LANES];
    for (int lane = 0; lane < QV_LANES; lane++) items[lane] = (uint16_t)v[lane];
    memcpy(p, items, sizeof items);
}

/* 2 QV_LANES int8 values, widened to two int16 a lane. */
static inline vi vi_load_i8_pairs(const void *p) {
    int16_t items[2 * QV_LANES];
    for (int i = 0; i < 2 * QV_LANES; i++) items[i] = (int16_t)((const int8_t *)p)[i];
    return vi_load(items);
}

/* In each lane, the dot product of a's and b's two int16. */
QV_INLINE vi vi_dot_pairs(vi a, vi b) {
    return ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16) + (a >> 16) * (b >> 16);
}

static inline void vi_transpose(vi rows[QV_LANES]) {
    for (int i = 0; i < QV_LANES; i++) {
        for (int j = 0; j < i; j++) {
            const int32_t lower = rows[i][j];
            rows[i][j] = rows[j][i];
            rows[j][i] = lower;
        }
    }
}

#include "simd/soft_f16.h"

#endif
