/* The dynamic code books, and how a value finds its code; shared by CPU and GPU code. */
#ifndef QV_BACKEND_CODE_BOOK_H
#define QV_BACKEND_CODE_BOOK_H

#include <float.h>
#include <math.h>
#include <string.h>

#include "backend/host_device.h"
#include "backend/op_args.h"

#define QV_SIGNED_ZERO_CODE 127

/* A bin holds the floats that share their top 16 bits, from 2^-24 to 1. */
#define QV_FIRST_BIN 0x3380u
#define QV_LAST_BIN 0x3F80u
#define QV_BIN_COUNT (QV_LAST_BIN - QV_FIRST_BIN + 1)

/* A value that is a book entry but for f32 rounding isn't rounded toward zero. */
#define QV_TOWARD_ZERO_SLACK (1.0f + 0x1p-20f)

/* A magnitude's level is how many codes it lies above zero's. No bin holds two midpoints between
 * levels, so its word is (its first level << 16), plus 65535 less its midpoint's low 16 bits if it
 * has one: adding a magnitude's low 16 bits carries exactly when it is past the midpoint. */
typedef struct qv_book_tables {
    float values[QV_CODE_BOOK_SIZE];
    uint32_t bins[QV_BIN_COUNT];
} qv_book_tables;

/* Host memory, built on first use; any thread may call it. */
#ifdef __cplusplus
extern "C"
#endif
    const qv_book_tables *qv_dynamic_book(qv_code_book book);

QV_HOST_DEVICE uint32_t qv_book_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* The level nearest to |x|. Anything past 1, NaN too, gets the top level. */
QV_HOST_DEVICE uint32_t qv_nearest_level(const uint32_t *bins, float x) {
    const uint32_t bits = qv_book_float_bits(fmaxf(fminf(fabsf(x), 1.0f), 0x1p-24f));
    return (bins[(bits >> 16) - QV_FIRST_BIN] + (bits & 0xFFFFu)) >> 16;
}

/* The signed book has no -1, so its negative side ends one level early. */
QV_HOST_DEVICE uint32_t qv_signed_code(uint32_t level, float x) {
    if (!(x < 0.0f)) return QV_SIGNED_ZERO_CODE + level;
    return level < QV_SIGNED_ZERO_CODE ? QV_SIGNED_ZERO_CODE - level : 0;
}

/* In the encoders, x is a value times qv_inverse_scale() of its block's scale. */
QV_HOST_DEVICE uint32_t qv_encode_signed(const uint32_t *bins, float x) {
    return qv_signed_code(qv_nearest_level(bins, x), x);
}

QV_HOST_DEVICE uint32_t qv_encode_unsigned(const uint32_t *bins, float x) {
    return qv_nearest_level(bins, fmaxf(x, 0.0f));
}

/* A first moment whose gradient has all but stopped: the nearest code would never decay. */
QV_HOST_DEVICE uint32_t qv_encode_toward_zero(const uint32_t *bins, const float *values, float x) {
    const uint32_t level = qv_nearest_level(bins, x);
    const bool overshoots = values[QV_SIGNED_ZERO_CODE + level] > fabsf(x) * QV_TOWARD_ZERO_SLACK;
    return qv_signed_code(level - overshoots, x);
}

/* A positive second moment never takes code 0, which would leave eps alone as the divisor. It is
 * scaled here, as the product may underflow. */
QV_HOST_DEVICE uint32_t qv_encode_second_moment(const uint32_t *bins, float moment,
                                                float inverse_scale) {
    const uint32_t level = qv_nearest_level(bins, moment * inverse_scale);
    return level == 0 && moment > 0.0f && inverse_scale > 0.0f ? 1 : level;
}

/* The stored scale of a finite block whose entry of largest magnitude is `extreme`. */
QV_HOST_DEVICE float qv_block_scale(float extreme) {
    return fabsf(extreme) < QV_MIN_SCALE ? 0.0f : extreme;
}

/* That of a signed moment, which takes the sign of that entry; positive at a tie. */
QV_HOST_DEVICE float qv_signed_block_scale(float lowest, float highest) {
    return qv_block_scale(highest >= -lowest ? highest : lowest);
}

QV_HOST_DEVICE float qv_inverse_scale(float scale) {
    return scale == 0.0f ? 0.0f : 1.0f / scale;
}

#endif
