/* How a changed NF4 or FP4 weight is rounded, as docs/numerics.md says; shared by CPU and GPU code.
 */
#ifndef QV_BACKEND_FOURBIT_ROUNDING_H
#define QV_BACKEND_FOURBIT_ROUNDING_H

#include "backend/fourbit_table.h"
#include "backend/step_random.h"

/* What a block's values are divided by. bitsandbytes divides by no less than 1e-38. */
QV_HOST_DEVICE float qv_fourbit_divisor(float absmax) {
    return absmax < 1e-38f ? 1e-38f : absmax;
}

/* How a block differs from what the previous weight stands for. */
typedef enum qv_block_change {
    QV_BLOCK_UNCHANGED,
    QV_BLOCK_NUDGED,
    QV_BLOCK_REPLACED
} qv_block_change;

QV_HOST_DEVICE float qv_mean_gap(float scale) {
    return scale / 8;
}

QV_HOST_DEVICE bool qv_moved_far(float value, float old, float scale) {
    return !(fabsf(value - old) < qv_mean_gap(scale));
}

/* From how many of its `count` values have changed at all, and how many have moved far. */
QV_HOST_DEVICE qv_block_change qv_block_change_of(int64_t count, int64_t changed, int64_t far) {
    if (changed == 0) return QV_BLOCK_UNCHANGED;
    return 2 * far <= count ? QV_BLOCK_NUDGED : QV_BLOCK_REPLACED;
}

/* A nudged block keeps its scale if it can, as a new one would move all of its values. */
QV_HOST_DEVICE float qv_scale_after(qv_block_change change, float scale, float old_scale) {
    const bool fits = scale <= old_scale && scale + qv_mean_gap(scale) >= old_scale;
    const bool keeps = change == QV_BLOCK_UNCHANGED || (change == QV_BLOCK_NUDGED && fits);
    return keeps && scale <= FLT_MAX ? old_scale : scale;
}

/* One of the two codes around `ratio`, each as often as makes their mean right. The draws keep
 * clear of 0 and 1, so a value that stands on a code never leaves it. */
QV_HOST_DEVICE uint8_t qv_random_fourbit_code(const qv_fourbit_table *table, float ratio,
                                              uint32_t counter) {
    const uint8_t *by_rank = table->by_rank;
    int rank = 0;
    for (int step = QV_FOURBIT_CODES / 2; step > 0; step /= 2)
        rank += table->values[by_rank[rank + step]] < ratio ? step : 0;
    if (rank == QV_FOURBIT_CODES - 1) return by_rank[rank];
    const float below = table->values[by_rank[rank]], above = table->values[by_rank[rank + 1]];
    const float draw = ((float)(qv_random_mix(counter) >> 19) + 0.5f) * 0x1p-13f;
    return by_rank[rank + (ratio - below > draw * (above - below))];
}

/* Nested scales keep their offset, and a run of them its own scale, as long as those fit. A scale
 * that hasn't changed then keeps its code. */
QV_HOST_DEVICE bool qv_offset_fits(float old_offset, float mean) {
    return fabsf(mean - old_offset) <= mean / 16;
}

QV_HOST_DEVICE bool qv_nested_scale_covers(float nested_scale, float deviation) {
    return fabsf(deviation) < nested_scale + nested_scale / 128;
}

QV_HOST_DEVICE uint8_t qv_nearest_in_book(const float *book, float value) {
    int code = 0;
    for (int step = QV_CODE_BOOK_SIZE / 2; step > 0; step /= 2)
        code += value > (book[code + step - 1] + book[code + step]) / 2 ? step : 0;
    return (uint8_t)code;
}

#endif
