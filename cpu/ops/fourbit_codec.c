/* Between floats and NF4 or FP4. docs/numerics.md has the rules for rounding a changed weight. */
#include "backend/fourbit_rounding.h"
#include "kernels/fourbit.h"
#include "kernels/rows.h"
#include "ops/spans.h"

enum { ENCODE_COST = 8, CHANGE_COST = 32 }; /* a value */

typedef struct encode_job {
    const qv_cpu_kernels *kernels;
    const qv_fourbit_encode_args *args;
    float *scales;    /* of each block, before they are nested */
    uint8_t *changes; /* with a previous weight: each block's qv_block_change */
} encode_job;

/* Returns how many values the block has. */
static int64_t load_block(const encode_job *job, int64_t block, float *values) {
    const qv_fourbit_encode_args *args = job->args;
    const int64_t start = block * args->weight.block_size;
    const int64_t count = qv_min(args->weight.block_size, args->weight.n * args->weight.k - start);
    job->kernels->rows->convert(args->dtype, qv_element(args->matrix, args->dtype, start), count,
                                QV_F32, values);
    return count;
}

static float scale_of(const qv_fourbit_weight *weight, int64_t block) {
    return qv_fourbit_scale(weight, qv_scale_book(weight), block);
}

static void compare_block(const encode_job *job, int64_t block, const float *values, int64_t count,
                          float *scale) {
    const qv_fourbit_encode_args *args = job->args;
    float old[QV_MAX_BLOCK_SIZE];
    uint16_t narrow[QV_MAX_BLOCK_SIZE];
    job->kernels->fourbit->decode(&args->previous, block * args->weight.block_size, count, old);
    if (args->dtype != QV_F32) {
        job->kernels->rows->convert(QV_F32, old, count, args->dtype, narrow);
        job->kernels->rows->convert(args->dtype, narrow, count, QV_F32, old);
    }
    int64_t changed = 0, far = 0;
    for (int64_t i = 0; i < count; i++) {
        changed += values[i] != old[i];
        far += qv_moved_far(values[i], old[i], *scale);
    }
    const qv_block_change change = qv_block_change_of(count, changed, far);
    *scale = qv_scale_after(change, *scale, scale_of(&args->previous, block));
    job->changes[block] = (uint8_t)change;
}

static void round_to_nearest(const void *shared, int32_t worker, int64_t begin, int64_t end) {
    const encode_job *job = shared;
    const qv_fourbit_weight *weight = &job->args->weight;
    float values[QV_MAX_BLOCK_SIZE];
    (void)worker;
    for (int64_t block = begin; block < end; block++) {
        const int64_t count = load_block(job, block, values);
        float scale = job->kernels->fourbit->absmax(values, count);
        const float divisor = qv_fourbit_divisor(scale);
        /* bitsandbytes divides a short block by the divisor, and stores that as its scale. */
        const bool is_short = count < weight->block_size;
        if (is_short) scale = divisor;
        if (job->changes) compare_block(job, block, values, count, &scale);
        if (isnan(divisor)) memset(values, 0, (size_t)count * sizeof *values);
        const bool divides = is_short && !isnan(divisor);
        for (int64_t i = 0; divides && i < count; i++) values[i] /= divisor;
        job->kernels->fourbit->encode(qv_fourbit_table_of(weight->format), values, count,
                                      divides || isnan(divisor) ? 1.0f : 1.0f / divisor,
                                      weight->codes + block * weight->block_size / 2);
        job->scales[block] = scale;
    }
}

/* Against the scales as they are stored, so that nesting them costs nothing of a change. */
static void round_at_random(const void *shared, int32_t worker, int64_t begin, int64_t end) {
    const encode_job *job = shared;
    const qv_fourbit_weight *weight = &job->args->weight, *previous = &job->args->previous;
    const qv_fourbit_table *table = qv_fourbit_table_of(weight->format);
    const uint32_t key = qv_random_key(job->args->seed, 0);
    float values[QV_MAX_BLOCK_SIZE + 1];
    (void)worker;
    for (int64_t block = begin; block < end; block++) {
        if (job->changes[block] == QV_BLOCK_REPLACED) continue;
        const int64_t start = block * weight->block_size, count = load_block(job, block, values);
        const float scale = scale_of(weight, block);
        uint8_t *codes = weight->codes + start / 2;
        if (job->changes[block] == QV_BLOCK_UNCHANGED && scale == scale_of(previous, block)) {
            memcpy(codes, previous->codes + start / 2, (size_t)(count + 1) / 2);
            continue;
        }
        values[count] = 0.0f;
        for (int64_t i = 0; scale > 0.0f && i < count; i += 2) {
            const uint32_t counter = qv_random_counter(key, start + i);
            codes[i / 2] =
                (uint8_t)(qv_random_fourbit_code(table, values[i] / scale, counter) << 4 |
                          qv_random_fourbit_code(table, values[i + 1] / scale, counter + 1));
        }
    }
}

/* Gives a run of scales its previous nested scale if that covers them, so that a scale that hasn't
 * changed keeps its code. The offset is the previous one already. */
static void keep_nested_scale(const encode_job *job, int64_t first, int64_t end) {
    const qv_fourbit_weight *weight = &job->args->weight;
    const float old = job->args->previous.scales[first / QV_NESTED_BLOCKS];
    const float offset = *weight->offset, *book = qv_scale_book(weight);
    for (int64_t i = first; i < end; i++)
        if (!qv_nested_scale_covers(old, job->scales[i] - offset)) return;
    weight->scales[first / QV_NESTED_BLOCKS] = old;
    for (int64_t i = first; i < end; i++)
        weight->scale_codes[i] = qv_nearest_in_book(book, (job->scales[i] - offset) / old);
}

static qv_status nest_scales(qv_call *call, const encode_job *job, int64_t blocks) {
    const qv_fourbit_weight *weight = &job->args->weight;
    const float *old_offset = job->args->previous.offset;
    QV_TRY(qv_cpu_finite_mean(call, &(qv_finite_mean_args){blocks, job->scales, weight->offset}));
    const bool keeps_offset = old_offset && qv_offset_fits(*old_offset, *weight->offset);
    if (keeps_offset) *weight->offset = *old_offset;
    const qv_blockwise_quantize_args nested = {
        {QV_F32, blocks, QV_NESTED_BLOCKS, QV_CODE_BOOK_SIGNED, NULL, weight->offset},
        job->scales,
        weight->scale_codes,
        weight->scales};
    QV_TRY(qv_cpu_blockwise_quantize(call, &nested));
    for (int64_t first = 0; keeps_offset && first < blocks; first += QV_NESTED_BLOCKS)
        keep_nested_scale(job, first, qv_min(first + QV_NESTED_BLOCKS, blocks));
    return QV_OK;
}

qv_status qv_cpu_fourbit_encode(qv_call *call, const qv_fourbit_encode_args *args) {
    const qv_fourbit_weight *weight = &args->weight;
    const int64_t blocks = qv_divide_up(weight->n * weight->k, weight->block_size);
    encode_job job = {qv_kernels(call), args, weight->scales, NULL};
    if (weight->scale_codes) job.scales = qv_scratch(call, blocks, sizeof(float));
    if (args->previous.codes) job.changes = qv_scratch(call, blocks, 1);
    if (call->sizing) return QV_OK;
    qv_parallel(call, blocks, ENCODE_COST * weight->block_size, round_to_nearest, &job);
    if (weight->scale_codes) QV_TRY(nest_scales(call, &job, blocks));
    if (job.changes)
        qv_parallel(call, blocks, CHANGE_COST * weight->block_size, round_at_random, &job);
    return QV_OK;
}

static void decode_span(const void *job, qv_span span) {
    const qv_fourbit_decode_args *args = job;
    const qv_fourbit_weight *weight = &args->weight;
    const int64_t row = args->indices ? args->indices[span.row] : span.row;
    void *place = qv_element(args->matrix, args->dtype, span.row * weight->k + span.column);
    float room[QV_SPAN_COLUMNS];
    float *values = args->dtype == QV_F32 ? place : room;
    if (row >= 0 && row < weight->n)
        span.kernels->fourbit->decode(weight, row * weight->k + span.column, span.count, values);
    else
        for (int64_t i = 0; i < span.count; i++) values[i] = NAN;
    if (values == room) span.kernels->rows->convert(QV_F32, room, span.count, args->dtype, place);
}

qv_status qv_cpu_fourbit_decode(qv_call *call, const qv_fourbit_decode_args *args) {
    qv_each_span(call, args->rows, args->weight.k, 2, decode_span, args);
    return QV_OK;
}
