/* How a moment becomes an 8-bit code of quaver/moments.h; shared by CPU and GPU code.
 *
 * A step may change a moment by far less than the gap between two codes, so the nearest code would
 * never change. Instead, a value's *position* in the book, which runs linearly from each code to
 * the next, is added to a random threshold from 0 to 1 and rounded down. The mean of what is stored
 * is then the value itself. */
#ifndef QV_BACKEND_STATE_ROUNDING_H
#define QV_BACKEND_STATE_ROUNDING_H

#include "backend/code_book.h"
#include "backend/step_random.h"

/* The position of `magnitude`, in levels above zero's, from the fields of its qv_book_segment. The
 * CPU, whose look-ups cost more, computes the same from the books' closed form. */
QV_HOST_DEVICE float qv_book_position(float magnitude, float stretch, float shift, float level,
                                      float lift) {
    const float t = fmaf(magnitude, stretch, shift);
    const float mean = (QV_SLOPE_BELOW + QV_SLOPE_ABOVE) / 2;
    const float bent = fmaf(QV_SLOPE_ABOVE - mean, fabsf(t), fmaf(mean, t, level));
#ifdef __CUDA_ARCH__
    return fmaf(lift, __saturatef(t), bent);
#else
    return fmaf(lift, fminf(fmaxf(t, 0.0f), 1.0f), bent);
#endif
}

/* Thresholds, and positions in the wide book, are integers that count this much to a code. */
enum { QV_CODE_UNIT_BITS = 16, QV_CODE_UNIT = 1 << QV_CODE_UNIT_BITS };

/* The threshold of one moment of the block whose first element is `start`. From a random beginning,
 * each step adds an irrational share. Such thresholds spread more evenly than independent draws, so
 * no unlucky run of them holds a moment up. They stay further from 0 and 1 than a position's f32
 * error, so a value that is a book entry keeps its code. */
QV_HOST_DEVICE int32_t qv_state_threshold(const qv_step_draws *draws, int64_t start, int moment) {
    enum { MARGIN = 4 };
    const uint32_t golden_ratio = 0x9E3779B9u, root_of_two = 0x6A09E667u; /* their fractions */
    const uint32_t turned = qv_random_mix(draws->offset + (uint32_t)start + (uint32_t)moment) +
                            draws->step * (moment == QV_MOMENT_SECOND ? root_of_two : golden_ratio);
    const int32_t drawn = (int32_t)(turned >> (32 - QV_CODE_UNIT_BITS));
    const int32_t raised = drawn > MARGIN ? drawn : MARGIN;
    return raised < QV_CODE_UNIT - MARGIN ? raised : QV_CODE_UNIT - MARGIN;
}

/* The scale that gives a block's largest magnitude the book's entry `top`. It is negative, which
 * tells the block from those of other programs. Dividing keeps an unchanged block's scale, where a
 * product with the reciprocal would let it drift. */
QV_HOST_DEVICE float qv_state_scale(float largest, float top) {
    return largest < QV_MIN_SCALE ? 0.0f : fmaxf(-largest / top, -FLT_MAX);
}

/* A signed moment uses as many codes above zero's as it can below it without code 0. */
enum { QV_TOP_SIGNED_CODE = 2 * QV_SIGNED_ZERO_CODE - 1 };

/* Restart schemes write code 0 to reset a moment, though the signed book has nearly -1 there. Does
 * it stand for zero in a block with this scale and highest code? It does unless the block is
 * another program's, or 0.1.0's, whose largest entry always took the last code. */
QV_HOST_DEVICE bool qv_code_0_is_zero(float scale, uint32_t top_code) {
    return top_code == 0 || (scale < 0.0f && top_code < QV_CODE_BOOK_SIZE - 1);
}

QV_HOST_DEVICE uint8_t qv_top_code(const uint8_t *codes, int64_t count) {
    uint8_t top = 0;
    for (int64_t i = 0; i < count; i++) top = codes[i] > top ? codes[i] : top;
    return top;
}

/* A second moment spans twice the decades of its gradients, and the unsigned book has only six. The
 * wide book has ten. Going down from 1, a binade has 16 evenly spaced entries, from 2^-5 on it has
 * 8, and from 2^-19 on 4. So an entry's bits are the least of three lines in its code.
 *
 * It goes no lower, since the first moments there are among the signed book's last few entries. A
 * true divisor would turn their noise into updates of many times the rate. */
enum {
    QV_FINE_SHIFT = 23 - 4,
    QV_MIDDLE_SHIFT = 23 - 3,
    QV_COARSE_SHIFT = 23 - 2,
    QV_FINE_ORIGIN = (127 << 23) - (255 << QV_FINE_SHIFT),
    QV_MIDDLE_ORIGIN = ((127 - 5) << 23) - (175 << QV_MIDDLE_SHIFT),
    QV_COARSE_ORIGIN = ((127 - 19) << 23) - (63 << QV_COARSE_SHIFT)
};

/* One of those lines, and its inverse as a position plus `threshold`. Macros, to take vectors too.
 */
#define QV_WIDE_BITS(line, code) (((code) << QV_##line##_SHIFT) + QV_##line##_ORIGIN)
#define QV_WIDE_PLACE(line, bits, threshold)                                                       \
    (((bits) >> (QV_##line##_SHIFT - QV_CODE_UNIT_BITS)) +                                         \
     ((threshold) - (QV_##line##_ORIGIN >> (QV_##line##_SHIFT - QV_CODE_UNIT_BITS))))

QV_HOST_DEVICE int32_t qv_lesser(int32_t a, int32_t b) {
    return a < b ? a : b;
}

QV_HOST_DEVICE int32_t qv_greater(int32_t a, int32_t b) {
    return a > b ? a : b;
}

/* Whether a second moment's block with this scale goes by the wide book. */
QV_HOST_DEVICE bool qv_is_wide(float scale) {
    return scale < 0.0f;
}

QV_HOST_DEVICE float qv_wide_entry(int32_t code) {
    const int32_t bits = qv_lesser(qv_lesser(QV_WIDE_BITS(FINE, code), QV_WIDE_BITS(MIDDLE, code)),
                                   QV_WIDE_BITS(COARSE, code));
    float entry;
    memcpy(&entry, &bits, sizeof entry);
    return code ? entry : 0.0f;
}

/* The position of x, from 0 to 1, plus `threshold`. A positive x gets code 1 at least, or Adam
 * would divide by little more than eps. The bits of any normal number exceed its position; zero's
 * don't. */
QV_HOST_DEVICE int32_t qv_wide_position(float x, int32_t threshold) {
    const int32_t bits = (int32_t)qv_book_float_bits(x);
    const int32_t upper =
        qv_greater(QV_WIDE_PLACE(FINE, bits, threshold), QV_WIDE_PLACE(MIDDLE, bits, threshold));
    const int32_t lower = qv_greater(QV_WIDE_PLACE(COARSE, bits, threshold), QV_CODE_UNIT);
    return qv_lesser(qv_greater(upper, lower), bits);
}

#endif
