/* Gradient clipping factors; shared by CPU and GPU code. Sums of squares are over the unscaled
 * gradients whose square is finite. A tensor's `clip` is the global factor times its own. */
#ifndef QV_BACKEND_STEP_CLIPPING_H
#define QV_BACKEND_STEP_CLIPPING_H

#include <float.h>
#include <math.h>

#include "backend/host_device.h"
#include "backend/op_args.h"

QV_HOST_DEVICE double qv_global_clip(double max_grad_norm, double all_squares) {
    return max_grad_norm > 0.0 ? fmin(1.0, max_grad_norm / (sqrt(all_squares) + 1e-6)) : 1.0;
}

QV_HOST_DEVICE bool qv_clips_percentile(const qv_optimizer_options *options) {
    return options->clip_percentile < QV_NORM_HISTORY_LENGTH;
}

/* What a tensor's history gets: its squared norm after global clipping. */
QV_HOST_DEVICE float qv_history_entry(double squares, double global_clip) {
    return (float)fmin(squares * global_clip * global_clip, (double)FLT_MAX);
}

/* Whether step `step` writes its entry to `slot`; the first step fills them all. */
QV_HOST_DEVICE bool qv_history_writes(int32_t step, int32_t slot) {
    return step == 1 || step % QV_NORM_HISTORY_LENGTH == slot;
}

/* Where `slot` would come, from 0, in the sorted history. Equal entries go by slot, so exactly one
 * slot has each rank, and a GPU can give each slot a thread. */
QV_HOST_DEVICE int32_t qv_history_rank(const float *history, int32_t slot) {
    int32_t rank = 0;
    for (int32_t other = 0; other < QV_NORM_HISTORY_LENGTH; other++) {
        rank += history[other] < history[slot] || (history[other] == history[slot] && other < slot);
    }
    return rank;
}

/* `limit` is the entry of rank clip_percentile, once this step's `entry` is in the history. A
 * limit of 0, from zero gradients or a history begun late, would freeze the tensor. */
QV_HOST_DEVICE double qv_percentile_clip(float entry, float limit) {
    return limit > 0.0f && entry > limit ? sqrt((double)limit / (double)entry) : 1.0;
}

#endif
