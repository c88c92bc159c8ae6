/* The ops between a transformer's linear layers, their gradients, and the choice of attention's
 * kernels. */
#include "kernels/transformer.h"

#include "backend/attention_rule.h"
#include "kernels/gradients.h"
#include "ops/ops.h"

qv_status qv_cuda_add(qv_call *call, const qv_add_args *args) {
    QV_LAUNCH(call, qv_launch_add, args);
    return QV_OK;
}

qv_status qv_cuda_norm(qv_call *call, const qv_norm_args *args) {
    QV_LAUNCH(call, qv_launch_norm, args);
    return QV_OK;
}

qv_status qv_cuda_norm_backward(qv_call *call, const qv_norm_backward_args *args) {
    enum { SLABS_AN_SM = 4 };
    if (args->columns == 0) return QV_OK;
    const int64_t slabs = min64(args->rows, (int64_t)SLABS_AN_SM * qv_cuda_gpu(call).sm_count);
    float *slab_sums =
        args->grad_weight ? qv_scratch(call, slabs * args->columns, sizeof *slab_sums) : NULL;
    if (args->rows > 0) QV_LAUNCH(call, qv_launch_norm_backward, args, slabs, slab_sums);
    if (args->grad_weight)
        QV_LAUNCH(call, qv_launch_add_slabs, slab_sums, slabs, args->columns, args->grad_weight,
                  args->weight_dtype);
    return QV_OK;
}

qv_status qv_cuda_rope(qv_call *call, const qv_rope_args *args) {
    QV_LAUNCH(call, qv_launch_rope, args);
    return QV_OK;
}

qv_status qv_cuda_rope_backward(qv_call *call, const qv_rope_backward_args *args) {
    if (args->turn.rows > 0) QV_LAUNCH(call, qv_launch_rope_backward, args);
    return QV_OK;
}

qv_status qv_cuda_pool(qv_call *call, const qv_pool_args *args) {
    QV_LAUNCH(call, qv_launch_pool, args);
    return QV_OK;
}

qv_status qv_cuda_sample(qv_call *call, const qv_sample_args *args) {
    uint64_t *leaders =
        qv_scratch(call, args->rows * ceil_div(args->classes, QV_LOGIT_CHUNK), sizeof *leaders);
    QV_LAUNCH(call, qv_launch_sample, args, leaders);
    return QV_OK;
}

static bool takes_tensor_cores(const qv_call *call, const qv_attention_args *args) {
    return qv_cuda_kernels(call)->attention.dtypes >> args->dtype & 1 && args->head_size % 8 == 0 &&
           args->head_size <= QV_MOST_MMA_HEAD_SIZE;
}

/* An array of 16-bit heads, and the one that tensor cores use for it: itself, or packed scratch.
 * That is a copy and not another kernel, so that strides change no bit of the result. */
typedef struct staged_heads {
    int64_t rows, count;
    qv_heads given, used;
    bool is_copy;
} staged_heads;

static staged_heads stage_heads(qv_call *call, const qv_attention_args *args, bool of_keys,
                                qv_heads *heads) {
    const int64_t rows = of_keys ? args->key_rows : args->query_rows;
    const int64_t count = of_keys ? args->kv_heads : args->heads, size = args->head_size;
    const bool is_copy = rows * count > 0 && !qv_heads_are_aligned(heads, args->dtype);
    const qv_heads given = *heads;
    if (is_copy) *heads = (qv_heads){qv_scratch(call, rows * count * size, 2), count * size, size};
    return (staged_heads){rows, count, given, *heads, is_copy};
}

static qv_status copy_staged(qv_call *call, const qv_attention_args *args, staged_heads staged,
                             bool is_output) {
    if (!staged.is_copy) return QV_OK;
    const qv_heads from = is_output ? staged.used : staged.given;
    const qv_heads to = is_output ? staged.given : staged.used;
    const qv_copy_args copy = {.source = from.data,
                               .destination = to.data,
                               .source_dtype = args->dtype,
                               .destination_dtype = args->dtype,
                               .rank = 3,
                               .shape = {staged.rows, staged.count, args->head_size},
                               .source_strides = {from.row_stride, from.head_stride, 1},
                               .destination_strides = {to.row_stride, to.head_stride, 1}};
    return qv_cuda_copy(call, &copy);
}

static qv_status align_inputs(qv_call *call, qv_attention_args *args) {
    QV_TRY(copy_staged(call, args, stage_heads(call, args, false, &args->q), false));
    QV_TRY(copy_staged(call, args, stage_heads(call, args, true, &args->k), false));
    return copy_staged(call, args, stage_heads(call, args, true, &args->v), false);
}

static qv_prompt_kernel prompt_kernel(const qv_call *call, const qv_attention_args *args) {
    const qv_attention_kernels *kernels = &qv_cuda_kernels(call)->attention;
    if (!takes_tensor_cores(call, args))
        return (qv_prompt_kernel){QV_PLAIN_BLOCK_ROWS, qv_launch_plain_prompt};
    /* Encoders have small heads and many short sequences, which suit small blocks. */
    return args->head_size > (args->causal ? 32 : 64) ? kernels->large : kernels->small;
}

/* Whether the sequences can all run at once without pushing each other's keys out of the L2 cache.
 */
static bool keys_stay_cached(const qv_attention_args *args) {
    enum { CACHED_BYTES = 16 << 20 };
    const int64_t rows = min64(args->key_rows, args->sequence_count * args->max_keys);
    return args->sequence_count == 1 ||
           2 * rows * args->kv_heads * args->head_size * dtype_bytes(args->cache_dtype) <=
               CACHED_BYTES;
}

static qv_status attend_prompts(qv_call *call, const qv_attention_args *args) {
    const qv_prompt_kernel kernel = prompt_kernel(call, args);
    const int block_rows = kernel.block_rows;
    const int64_t group = args->heads / args->kv_heads;
    qv_prompt_job job = {.args = *args,
                         .most_blocks = ceil_div(args->max_queries * group, block_rows),
                         .y_is_aligned = qv_heads_are_aligned(&args->y, args->dtype)};
    const int64_t enough = args->query_rows * group / block_rows + args->sequence_count;
    const bool uneven = job.most_blocks > (enough + enough / 4) / args->sequence_count;
    job.blocks = uneven ? enough : job.most_blocks * args->sequence_count;
    if (job.blocks > INT32_MAX / args->kv_heads)
        return qv_call_fail(call, QV_ERROR_OVERFLOW, "q has too many heads and rows for one call");
    job.longest_first = !uneven && keys_stay_cached(args);
    if (uneven) {
        job.places = qv_scratch(call, job.blocks, sizeof *job.places);
        QV_LAUNCH(call, qv_launch_place_blocks, &job, block_rows);
    }
    QV_LAUNCH(call, kernel.launch, &job);
    return QV_OK;
}

static qv_status attend_steps(qv_call *call, const qv_attention_args *args, bool tensor_cores) {
    const int64_t item_heads = tensor_cores ? QV_MMA_STEP_HEADS : QV_PLAIN_STEP_HEADS;
    qv_step_job job = {.args = *args, .tensor_cores = tensor_cores};
    job.items =
        args->sequence_count * args->kv_heads * ceil_div(args->heads / args->kv_heads, item_heads);
    job.most_parts = (int)min64(ceil_div(args->max_keys, QV_PART_KEYS), QV_MOST_PARTS);
    job.splits = (int)max64(1, min64(job.most_parts, 2 * qv_cuda_gpu(call).sm_count / job.items));
    if (job.splits > 1)
        job.partials = qv_scratch(call, args->sequence_count * args->heads * job.most_parts,
                                  QV_PARTIAL_FLOATS * sizeof(float));
    QV_LAUNCH(call, qv_launch_step_attention, &job);
    return QV_OK;
}

/* All ones is a NaN in every float dtype. */
static qv_status fill_with_nan(qv_call *call, void *memory, int64_t bytes) {
    if (!call->sizing && memory)
        QV_CUDA_TRY(call, cudaMemsetAsync(memory, 0xff, (size_t)bytes, call->stream));
    return QV_OK;
}

qv_status qv_cuda_attention(qv_call *call, const qv_attention_args *given) {
    const bool tensor_cores = takes_tensor_cores(call, given);
    qv_attention_args args = *given;
    if (args.mark_uncovered) {
        const int64_t heads = args.query_rows * args.heads;
        QV_TRY(fill_with_nan(call, args.y.data, heads * args.head_size * dtype_bytes(args.dtype)));
        QV_TRY(fill_with_nan(call, args.log_sum_exp, heads * dtype_bytes(QV_F32)));
    }
    if (args.sequence_count == 0) return QV_OK;
    if (tensor_cores) QV_TRY(align_inputs(call, &args));
    if (args.max_queries > 1) QV_TRY(attend_prompts(call, &args));
    if (args.max_queries == 1 || args.sequences) QV_TRY(attend_steps(call, &args, tensor_cores));
    return QV_OK;
}

qv_status qv_cuda_attention_backward(qv_call *call, const qv_attention_backward_args *args) {
    qv_attention_backward_job job = {.args = *args};
    qv_attention_args *forward = &job.args.forward;
    const int64_t query_heads = forward->query_rows * forward->heads;
    if (query_heads == 0 && forward->key_rows * forward->kv_heads == 0) return QV_OK;
    job.row_terms = qv_scratch(call, 2 * query_heads, sizeof *job.row_terms);
    job.query_spans =
        qv_scratch(call, ceil_div(forward->query_rows, QV_SPAN_ROWS), sizeof *job.query_spans);
    job.key_spans =
        qv_scratch(call, ceil_div(forward->key_rows, QV_SPAN_ROWS), sizeof *job.key_spans);
    if (query_heads == 0) forward->sequence_count = 0; /* which leaves the keys zeros */
    QV_LAUNCH(call, qv_launch_prepare_attention_backward, &job);
    if (!takes_tensor_cores(call, forward)) {
        QV_LAUNCH(call, qv_launch_plain_attention_backward, &job);
        return QV_OK;
    }
    if (qv_may_share_keys(forward))
        job.parked_sums = qv_scratch(
            call, forward->key_rows * forward->kv_heads * forward->head_size, 2 * sizeof(float));
    QV_TRY(align_inputs(call, forward));
    QV_TRY(copy_staged(call, forward, stage_heads(call, forward, false, &job.args.grad_y), false));
    const staged_heads grad_q = stage_heads(call, forward, false, &job.args.grad_q);
    const staged_heads grad_k = stage_heads(call, forward, true, &job.args.grad_k);
    const staged_heads grad_v = stage_heads(call, forward, true, &job.args.grad_v);
    QV_LAUNCH(call, qv_cuda_kernels(call)->attention.backward, &job);
    QV_TRY(copy_staged(call, forward, grad_q, true));
    QV_TRY(copy_staged(call, forward, grad_k, true));
    return copy_staged(call, forward, grad_v, true);
}
