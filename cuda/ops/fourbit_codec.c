/* Between floats and NF4 or FP4. */
#include "ops/fourbit.h"
#include "ops/ops.h"
#include "runtime/books.h"

qv_status qv_cuda_bind_fourbit(qv_call *call, const qv_fourbit_weight *parts,
                               qv_gpu_fourbit *weight) {
    *weight = (qv_gpu_fourbit){*parts, *qv_fourbit_table_of(parts->format), NULL,
                               __builtin_ctzll((uint64_t)parts->block_size)};
    if (!parts->scale_codes) return QV_OK;
    const qv_gpu_book *books = NULL;
    QV_TRY(qv_cuda_books(call, &books));
    weight->book = books[QV_CODE_BOOK_SIGNED].state.values;
    return QV_OK;
}

qv_status qv_cuda_bind_foreign(qv_call *call, const qv_fourbit_weight *parts,
                               qv_foreign_weight *weight) {
    *weight = (qv_foreign_weight){.n = parts->n, .k = parts->k};
    return qv_cuda_bind_fourbit(call, parts, &weight->fourbit);
}

static qv_status nest_scales(qv_call *call, const qv_fourbit_encoding *job) {
    const qv_fourbit_weight *parts = &job->weight.parts;
    const bool was_nested = job->previous.parts.offset != NULL;
    const qv_finite_mean_args mean = {job->blocks, job->scales, parts->offset};
    QV_TRY(qv_cuda_finite_mean(call, &mean));
    if (was_nested) QV_LAUNCH(call, qv_launch_keep_offset, job);
    if (job->blocks == 0) return QV_OK;
    const qv_blockwise_quantize_args nested = {
        {QV_F32, job->blocks, QV_NESTED_BLOCKS, QV_CODE_BOOK_SIGNED, NULL, parts->offset},
        job->scales,
        parts->scale_codes,
        parts->scales};
    QV_TRY(qv_cuda_blockwise_quantize(call, &nested));
    if (was_nested) QV_LAUNCH(call, qv_launch_keep_nested_scales, job);
    return QV_OK;
}

qv_status qv_cuda_fourbit_encode(qv_call *call, const qv_fourbit_encode_args *args) {
    const qv_fourbit_weight *parts = &args->weight;
    qv_fourbit_encoding job = {.dtype = args->dtype,
                               .matrix = args->matrix,
                               .seed = args->seed,
                               .blocks = ceil_div(parts->n * parts->k, parts->block_size),
                               .scales = parts->scales};
    QV_TRY(qv_cuda_bind_fourbit(call, parts, &job.weight));
    if (parts->scale_codes) job.scales = qv_scratch(call, job.blocks, sizeof(float));
    if (args->previous.codes) {
        QV_TRY(qv_cuda_bind_fourbit(call, &args->previous, &job.previous));
        job.changes = qv_scratch(call, job.blocks, 1);
    }
    QV_LAUNCH(call, qv_launch_round_to_nearest, &job);
    if (parts->scale_codes) QV_TRY(nest_scales(call, &job));
    if (args->previous.codes) QV_LAUNCH(call, qv_launch_round_at_random, &job);
    return QV_OK;
}

qv_status qv_cuda_fourbit_decode(qv_call *call, const qv_fourbit_decode_args *args) {
    qv_foreign_weight weight;
    QV_TRY(qv_cuda_bind_foreign(call, &args->weight, &weight));
    const qv_window window = {0, args->rows, 0, weight.k};
    QV_LAUNCH(call, qv_launch_decode_window, &weight, &window, args->indices, args->dtype,
              args->matrix);
    return QV_OK;
}
