/* The dynamic code books and block scales, shared by CPU and GPU code.
 *
 * Each back end encodes a value times qv_inverse_scale() by the level nearest to its magnitude.
 * Anything past 1, NaN too, gets the top level. The signed book has no -1, so its negative side
 * ends one level early. A positive second moment never takes code 0, which would leave eps alone as
 * the divisor; it is tested before scaling, as the product may underflow. */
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
