/* 8-bit optimizer state to and from the workspace, a block at a time. */
#ifndef QV_CPU_KERNELS_STEP_STATE_H
#define QV_CPU_KERNELS_STEP_STATE_H

#include "kernels/book_codec.h"
#include "kernels/optimizer.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares its argument */
#define QV_EACH_MOMENT(moment)                                                                     \
    QV_UNROLL for (int moment = 0; (moment) < QV_MOMENT_COUNT; (moment)++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Over a block's advanced moments, lane by lane. */
typedef struct qv_block_summary {
    vf lowest[QV_MOMENT_COUNT], highest[QV_MOMENT_COUNT];
    vi to_nearest;
} qv_block_summary;

/* One moment's block on its way into the workspace. Meanwhile the first moment prefetches that
 * block's gradient, and the others its parameter. */
typedef struct qv_block_load {
    const float *book;
    const uint8_t *codes;
    float *decoded;
    const void *upcoming;
    int64_t upcoming_bytes; /* an element */
} qv_block_load;

QV_INLINE qv_code_book qv_book_of(int moment) {
    return moment == QV_MOMENT_SECOND ? QV_CODE_BOOK_UNSIGNED : QV_CODE_BOOK_SIGNED;
}

QV_INLINE float *qv_scale_at(const qv_tensor_step *step, int moment, int64_t index) {
    return step->tensor->scales[moment] +
           (index >> __builtin_ctzll((uint64_t)step->options->block_size));
}

QV_INLINE qv_block_load qv_block_load_at(const qv_tensor_step *step, int moment, int64_t start,
                                         qv_step_workspace *workspace) {
    const qv_step_tensor *t = step->tensor;
    const void *upcoming = moment == QV_MOMENT_FIRST ? t->grad : t->param;
    return (qv_block_load){step->books[qv_book_of(moment)]->values,
                           (const uint8_t *)t->moments[moment] + start, workspace->decoded[moment],
                           qv_element(upcoming, t->dtype, start), qv_element_bytes(t->dtype)};
}

QV_INLINE void qv_load_pair(const void *work, int64_t i) {
    const qv_block_load *load = work;
    qv_prefetch_pair(load->upcoming, i * load->upcoming_bytes);
    qv_copy_entries(load->book, load->codes + i, load->decoded + i);
}

/* Looks up `count` elements from `start`, all in one block, and leaves their scale to the rule. */
static void qv_load_block(const qv_tensor_step *step, int64_t start, int64_t count,
                          qv_step_workspace *workspace) {
    for (int moment = 0; moment < QV_MOMENT_COUNT; moment++) {
        if (!step->tensor->moments[moment]) continue;
        const qv_block_load load = qv_block_load_at(step, moment, start, workspace);
        for (int64_t i = 0; i < count; i += QV_LANES) {
            if (i % QV_PAIR_LANES == 0) qv_prefetch_pair(load.upcoming, i * load.upcoming_bytes);
            vf_store(load.decoded + i, vf_decode(load.book, load.codes + i, count - i));
        }
    }
}

/* Moves the marked codes that lie further from zero than their values one step in. */
static void qv_round_toward_zero(const float *book, const qv_step_workspace *workspace,
                                 int64_t count, float inverse_scale, uint8_t *codes) {
    for (int64_t i = 0; i < count; i += QV_LANES) {
        const vi marked = vi_load(workspace->to_nearest + i) >= 0;
        if (!vi_any(marked)) continue;
        const vf x = vf_load(workspace->advanced[QV_MOMENT_FIRST] + i) * inverse_scale;
        const vf entry = vf_decode(book, codes + i, count - i);
        const vi overshoots = marked & (vf_abs(entry) > vf_abs(x) * QV_TOWARD_ZERO_SLACK);
        const vi outward = (x < 0.0f) | 1;
        vi_store_as(QV_U8, codes, i, count - i,
                    vi_load_as(QV_U8, codes, i, count - i) - (overshoots & outward));
    }
}

/* Encodes the advanced moments as the block at `start`, and meanwhile decodes the block at `next`,
 * which must be as long (it may be the same one, if no other is wanted). */
static void qv_store_block(const qv_tensor_step *step, int64_t start, int64_t count, int64_t next,
                           const qv_block_summary *summary, qv_step_workspace *workspace) {
    const qv_step_tensor *t = step->tensor;
    float inverses[QV_MOMENT_COUNT] = {0};
    QV_EACH_MOMENT(moment) {
        if (!t->moments[moment]) continue;
        const float highest = vf_max_lanes(summary->highest[moment]);
        const float scale =
            moment == QV_MOMENT_SECOND
                ? qv_block_scale(highest)
                : qv_signed_block_scale(-vf_max_lanes(-summary->lowest[moment]), highest);
        *qv_scale_at(step, moment, start) = scale;
        inverses[moment] = qv_inverse_scale(scale);
    }
    QV_EACH_MOMENT(moment) {
        if (!t->moments[moment]) continue;
        const qv_encoder encoder = {qv_book_of(moment), moment == QV_MOMENT_SECOND,
                                    step->books[qv_book_of(moment)]->bins, inverses[moment]};
        const qv_block_source source = {QV_F32, workspace->advanced[moment], count, 0.0f};
        const qv_block_load load = qv_block_load_at(step, moment, next, workspace);
        qv_encode_block(encoder, source, (uint8_t *)t->moments[moment] + start, qv_load_pair,
                        &load);
    }
    if (inverses[QV_MOMENT_FIRST] != 0 && vi_any(summary->to_nearest >= 0))
        qv_round_toward_zero(step->books[QV_CODE_BOOK_SIGNED]->values, workspace, count,
                             inverses[QV_MOMENT_FIRST],
                             (uint8_t *)t->moments[QV_MOMENT_FIRST] + start);
}

#endif
