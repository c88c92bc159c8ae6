/* 8-bit optimizer state to and from the workspace, a block at a time. */
#ifndef QV_CPU_KERNELS_STEP_STATE_H
#define QV_CPU_KERNELS_STEP_STATE_H

#include "kernels/optimizer.h"
#include "kernels/state_codec.h"
#include "kernels/step_lanes.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares its argument */
#define QV_EACH_MOMENT(moment)                                                                     \
    QV_UNROLL for (int moment = 0; (moment) < QV_MOMENT_COUNT; (moment)++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* The largest magnitudes among a block's advanced moments, lane by lane. */
typedef struct qv_block_summary {
    vf largest[QV_MOMENT_COUNT];
} qv_block_summary;

/* One moment's block on its way into the workspace. Meanwhile the first moment prefetches that
 * block's gradient, and the others its parameter. */
typedef struct qv_block_load {
    qv_state_decoder book;
    bool is_wide; /* in place of `book` */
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

/* What the decoded entries of the block that has `index` are to be multiplied by. */
QV_INLINE float qv_old_scale(const qv_tensor_step *step, int moment, int64_t index) {
    const float scale = *qv_scale_at(step, moment, index);
    return moment == QV_MOMENT_SECOND ? fabsf(scale) : scale;
}

QV_INLINE qv_block_load qv_block_load_at(const qv_tensor_step *step, int moment, int64_t start,
                                         qv_step_workspace *workspace) {
    const qv_step_tensor *t = step->tensor;
    const void *upcoming = moment == QV_MOMENT_FIRST ? t->grad : t->param;
    return (qv_block_load){
        qv_state_decoder_for(step->books[qv_book_of(moment)], moment != QV_MOMENT_SECOND),
        moment == QV_MOMENT_SECOND && qv_is_wide(*qv_scale_at(step, moment, start)),
        (const uint8_t *)t->moments[moment] + start,
        workspace->decoded[moment],
        qv_element(upcoming, t->dtype, start),
        qv_element_bytes(t->dtype)};
}

QV_INLINE void qv_prefetch_values(const qv_block_load *load, int64_t i, int count) {
    enum { FLOATS_A_LINE = 16 };
    QV_UNROLL
    for (int k = 0; k < count; k += FLOATS_A_LINE)
        __builtin_prefetch((const char *)load->upcoming + (i + k) * load->upcoming_bytes);
}

/* Decodes a run of codes as the block's elements from `i`. */
QV_INLINE void qv_load_run(const qv_block_load *load, const uint8_t *codes, int64_t i) {
    if (load->is_wide)
        qv_decode_wide_run(codes, load->decoded + i);
    else
        qv_decode_run(load->book, codes, load->decoded + i);
}

/* Decodes `count` elements from `start`, all in one block, and leaves their scale to the rule. */
static void qv_load_block(const qv_tensor_step *step, int64_t start, int64_t count,
                          qv_step_workspace *workspace) {
    const int64_t whole = count & -QV_CODE_RUN;
    QV_EACH_MOMENT(moment) {
        if (!step->tensor->moments[moment]) continue;
        const qv_block_load load = qv_block_load_at(step, moment, start, workspace);
        for (int64_t i = 0; i < whole; i += QV_CODE_RUN) {
            qv_prefetch_values(&load, i, QV_CODE_RUN);
            qv_load_run(&load, load.codes + i, i);
        }
        if (whole == count) continue;
        uint8_t padded[QV_CODE_RUN] = {0};
        memcpy(padded, load.codes + whole, (size_t)(count - whole));
        qv_load_run(&load, padded, whole);
    }
}

/* Zeroes a signed moment's decoded entries where code 0 stands for zero. No step writes that code.
 */
static __attribute__((noinline)) void qv_settle_code_0(const qv_tensor_step *step, int moment,
                                                       int64_t start, int64_t count,
                                                       float *decoded) {
    const qv_step_tensor *t = step->tensor;
    const uint8_t *codes = t->moments[moment], *second = t->moments[QV_MOMENT_SECOND];
    const int64_t size = step->options->block_size, first = start & -size;
    const bool is_zero =
        qv_code_0_is_zero(*qv_scale_at(step, moment, start),
                          qv_top_code(codes + first, qv_min(size, t->count - first)));
    for (int64_t i = start; i < start + count; i++)
        if (codes[i] == 0 && (is_zero || (second && second[i] == 0))) decoded[i - start] = 0.0f;
}

enum { QV_STRIP_RUNS = 8 };

/* Encodes `runs` runs from `start`, at most a strip of them, and decodes as much of `next`. It
 * takes three loops, since one long chain of dependent operations would leave the core idle. */
QV_INLINE void qv_encode_strip(qv_state_encoder encoder, const float *values, int64_t start,
                               int64_t runs, uint8_t *codes, qv_block_load next) {
    enum { VECTORS = QV_STRIP_RUNS * QV_RUN_VECTORS };
    vf x[VECTORS], n[VECTORS], s[VECTORS];
    for (int64_t pair = 0; pair < runs * QV_RUN_VECTORS; pair += 2) {
        QV_UNROLL
        for (int64_t k = 0; k < 2; k++) {
            const qv_located at =
                qv_locate(encoder, vf_load(values + start + (pair + k) * QV_LANES));
            x[pair + k] = at.x, n[pair + k] = at.n, s[pair + k] = at.s;
        }
        qv_prefetch_values(&next, start + pair * QV_LANES, 2 * QV_LANES);
    }
    for (int64_t pair = 0; pair < runs * QV_RUN_VECTORS; pair += 2) {
        QV_UNROLL
        for (int64_t k = 0; k < 2; k++)
            x[pair + k] = vf_place(encoder, (qv_located){x[pair + k], n[pair + k], s[pair + k]});
    }
    for (int64_t run = 0, i = start; run < runs; run++, i += QV_CODE_RUN) {
        vi placed[QV_RUN_VECTORS];
        QV_UNROLL
        for (int64_t k = 0; k < QV_RUN_VECTORS; k++)
            placed[k] = vi_truncate(x[run * QV_RUN_VECTORS + k]);
        qv_store_code_run(codes + i, placed);
        qv_load_run(&next, next.codes + i, i);
    }
}

QV_INLINE void qv_store_short_run(uint8_t *codes, int64_t count, const vi placed[QV_RUN_VECTORS]) {
    uint8_t padded[QV_CODE_RUN];
    qv_store_code_run(padded, placed);
    memcpy(codes, padded, (size_t)count);
}

QV_INLINE void qv_encode_moment(qv_state_encoder encoder, const float *values, int64_t count,
                                uint8_t *codes, qv_block_load next) {
    const int64_t runs = count / QV_CODE_RUN, whole = runs * QV_CODE_RUN;
    for (int64_t run = 0; run < runs; run += QV_STRIP_RUNS)
        qv_encode_strip(encoder, values, run * QV_CODE_RUN, qv_min(QV_STRIP_RUNS, runs - run),
                        codes, next);
    if (whole == count) return;

    vi placed[QV_RUN_VECTORS] = {0};
    for (int64_t i = whole, k = 0; i < count; i += QV_LANES, k++)
        placed[k] = vi_truncate(
            vf_place(encoder, qv_locate(encoder, vf_load_as(QV_F32, values, i, count - i))));
    qv_store_short_run(codes + whole, count - whole, placed);
}

QV_INLINE void qv_encode_wide_moment(float inverse_scale, int32_t threshold, const float *values,
                                     int64_t count, uint8_t *codes, qv_block_load next) {
    const int64_t whole = count & -QV_CODE_RUN;
    for (int64_t i = 0; i < whole; i += QV_CODE_RUN) {
        vi placed[QV_RUN_VECTORS];
        QV_UNROLL
        for (int64_t k = 0; k < QV_RUN_VECTORS; k++)
            placed[k] =
                vi_wide_codes(vf_load(values + i + k * QV_LANES) * inverse_scale, threshold);
        qv_store_code_run(codes + i, placed);
        qv_prefetch_values(&next, i, QV_CODE_RUN);
        qv_load_run(&next, next.codes + i, i);
    }
    if (whole == count) return;

    vi placed[QV_RUN_VECTORS] = {0};
    for (int64_t i = whole, k = 0; i < count; i += QV_LANES, k++)
        placed[k] =
            vi_wide_codes(vf_load_as(QV_F32, values, i, count - i) * inverse_scale, threshold);
    qv_store_short_run(codes + whole, count - whole, placed);
}

/* Encodes the advanced moments as the block at `start`, and meanwhile decodes the block at `next`,
 * which must be as long (it may be the same one, if no other is wanted). */
static void qv_store_block(const qv_tensor_step *step, int64_t start, int64_t count, int64_t next,
                           const qv_block_summary *summary, qv_step_workspace *workspace) {
    const qv_step_tensor *t = step->tensor;
    float inverses[QV_MOMENT_COUNT] = {0};
    QV_EACH_MOMENT(moment) {
        if (!t->moments[moment]) continue;
        const bool is_second = moment == QV_MOMENT_SECOND;
        const float top =
            is_second ? 1 : step->books[QV_CODE_BOOK_SIGNED]->values[QV_TOP_SIGNED_CODE];
        const float scale = qv_state_scale(vf_max_lanes(summary->largest[moment]), top);
        *qv_scale_at(step, moment, start) = is_second && t->unsigned_second ? fabsf(scale) : scale;
        inverses[moment] = qv_inverse_scale(is_second ? fabsf(scale) : scale);
    }
    QV_EACH_MOMENT(moment) {
        if (!t->moments[moment]) continue;
        const int32_t threshold = qv_state_threshold(&step->draws, start, moment);
        const float *values = workspace->advanced[moment];
        uint8_t *codes = (uint8_t *)t->moments[moment] + start;
        const qv_block_load load = qv_block_load_at(step, moment, next, workspace);
        if (moment == QV_MOMENT_SECOND && !t->unsigned_second) {
            qv_encode_wide_moment(inverses[moment], threshold, values, count, codes, load);
            continue;
        }
        const bool is_signed = qv_book_of(moment) == QV_CODE_BOOK_SIGNED;
        const float *entries = step->books[qv_book_of(moment)]->values;
        const qv_state_encoder encoder = {is_signed,
                                          entries[is_signed ? QV_SIGNED_ZERO_CODE + 1 : 1],
                                          inverses[moment], (float)threshold / QV_CODE_UNIT};
        qv_encode_moment(encoder, values, count, codes, load);
    }
}

#endif
