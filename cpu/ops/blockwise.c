/* Block-wise quantization: whole blocks go to the threads. */
#include "kernels/blockwise.h"

#include "backend/code_book.h"
#include "ops/ops.h"

enum { ENCODE_COST = 2, SEARCH_COST = 16 }; /* a value */

typedef struct quantize_job {
    const qv_blockwise_kernels *kernels;
    const qv_blockwise_quantize_args *args;
    const qv_sorted_book *custom;
} quantize_job;

typedef struct dequantize_job {
    const qv_blockwise_kernels *kernels;
    const qv_blockwise_dequantize_args *args;
} dequantize_job;

/* By insertion, since most books come sorted. */
static void sort_book(const float *values, qv_sorted_book *book) {
    for (int32_t code = 0; code < QV_CODE_BOOK_SIZE; code++) {
        int32_t rank = code;
        for (; rank > 0 && values[book->codes[rank - 1]] > values[code]; rank--)
            book->codes[rank] = book->codes[rank - 1];
        book->codes[rank] = code;
    }
    for (int32_t rank = 0; rank + 1 < QV_CODE_BOOK_SIZE; rank++)
        book->midpoints[rank] = values[book->codes[rank]] / 2 + values[book->codes[rank + 1]] / 2;
}

/* Programs written for bitsandbytes pass a dynamic book as their own, and its encoder is faster. */
static void recognize_dynamic_book(qv_blockwise_format *format) {
    for (qv_code_book book = QV_CODE_BOOK_SIGNED; book <= QV_CODE_BOOK_UNSIGNED; book++) {
        const float *values = qv_dynamic_book(book)->values;
        int equal = 0;
        while (equal < QV_CODE_BOOK_SIZE && values[equal] == format->custom_book[equal]) equal++;
        if (equal < QV_CODE_BOOK_SIZE) continue;
        format->book = book;
        format->custom_book = NULL;
        return;
    }
}

static void quantize_blocks(const void *shared, int32_t worker, int64_t begin, int64_t end) {
    (void)worker;
    const quantize_job *job = shared;
    const qv_blockwise_format *format = &job->args->format;
    job->kernels->quantize(job->args, job->custom, begin * format->block_size,
                           qv_min(end * format->block_size, format->count));
}

static void dequantize_blocks(const void *shared, int32_t worker, int64_t begin, int64_t end) {
    (void)worker;
    const dequantize_job *job = shared;
    const qv_blockwise_format *format = &job->args->format;
    job->kernels->dequantize(job->args, begin * format->block_size,
                             qv_min(end * format->block_size, format->count));
}

qv_status qv_cpu_blockwise_quantize(qv_call *call, const qv_blockwise_quantize_args *args) {
    if (call->sizing) return QV_OK;
    qv_blockwise_quantize_args chosen = *args;
    qv_blockwise_format *format = &chosen.format;
    qv_sorted_book sorted;
    if (format->custom_book) recognize_dynamic_book(format);
    if (format->custom_book) sort_book(format->custom_book, &sorted);
    const quantize_job job = {qv_kernels(call)->blockwise, &chosen,
                              format->custom_book ? &sorted : NULL};
    qv_parallel(call, qv_divide_up(format->count, format->block_size),
                format->block_size * (job.custom ? SEARCH_COST : ENCODE_COST), quantize_blocks,
                &job);
    return QV_OK;
}

qv_status qv_cpu_blockwise_dequantize(qv_call *call, const qv_blockwise_dequantize_args *args) {
    const dequantize_job job = {qv_kernels(call)->blockwise, args};
    qv_parallel(call, qv_divide_up(args->format.count, args->format.block_size),
                args->format.block_size, dequantize_blocks, &job);
    return QV_OK;
}

/* It only sees scales, at most one in 32 of a tensor's values, so one thread does. */
qv_status qv_cpu_finite_mean(qv_call *call, const qv_finite_mean_args *args) {
    if (call->sizing) return QV_OK;
    double sum = 0;
    int64_t finite = 0;
    for (int64_t i = 0; i < args->count; i++) {
        if (!isfinite(args->values[i])) continue;
        sum += args->values[i];
        finite++;
    }
    *args->mean = finite ? (float)(sum / (double)finite) : 0.0f;
    return QV_OK;
}
