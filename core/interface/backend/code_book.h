/* The dynamic code books and block scales, shared by CPU and GPU code.
 *
 * Block-wise quantization encodes a value times qv_inverse_scale() by the level nearest to its
 * magnitude. Anything past 1, NaN too, gets the top level. The signed book has no -1, so its
 * negative side ends one level early. Optimizer state rounds as state_rounding.h says. */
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

/* Levels are evenly spaced within a decade. The gap across a power of ten is 3 times as wide as
 * those below it, and the gaps above it 5 times. A segment maps the magnitudes around one such gap
 * to levels: with t = magnitude stretch + shift, `level` lies at t = 0, the slope is QV_SLOPE_BELOW
 * before it and QV_SLOPE_ABOVE after, and from t = 0 to 1 it is steeper by `lift`. */
typedef struct __attribute__((aligned(16))) qv_book_segment {
    float stretch, shift, level, lift;
} qv_book_segment;

#define QV_SLOPE_BELOW 3.0f
#define QV_SLOPE_ABOVE 0.6f

/* One for the gap above zero, then one for each power of ten from 1e-6 to 1. */
enum { QV_SEGMENT_COUNT = 8 };

/* A magnitude's level is how many codes it lies above zero's. No bin holds two midpoints between
 * levels, so its word is (its first level << 16), plus 65535 less its midpoint's low 16 bits if it
 * has one: adding a magnitude's low 16 bits carries exactly when it is past the midpoint. */
typedef struct qv_book_tables {
    float values[QV_CODE_BOOK_SIZE];
    uint32_t bins[QV_BIN_COUNT];
    qv_book_segment segments[QV_SEGMENT_COUNT];
    float segment_starts[QV_SEGMENT_COUNT]; /* the least magnitude that each holds for */
    /* Within a decade an entry is slope count + intercept, where count is its level, plus 1 in the
     * unsigned book. The low three bits of the count's exponent as a float choose the line. */
    float slopes[16], intercepts[16];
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

QV_HOST_DEVICE float qv_inverse_scale(float scale) {
    return scale == 0.0f ? 0.0f : 1.0f / scale;
}

#endif
