/* Attention's gradients. Sequences take turns, as they may share keys. */
#include <string.h>

#include "kernels/attention.h"
#include "ops/ops.h"

typedef struct backward_job {
    const qv_attention_kernels *kernels;
    const qv_attention_backward_args *args;
    float *offsets;
    qv_dtype key_dtype;
    char *rooms;
    size_t room_bytes;
    qv_sequence sequence;
    int64_t key_panels, query_panels; /* for each key-value head */
} backward_job;

static void clear_row(const qv_heads *grad, qv_dtype dtype, int64_t row, int64_t heads,
                      int64_t head_size) {
    for (int64_t head = 0; head < heads; head++)
        memset(qv_element(grad->data, dtype, row * grad->row_stride + head * grad->head_stride), 0,
               (size_t)(head_size * qv_element_bytes(dtype)));
}

static void prepare_rows(const void *shared, int32_t worker, int64_t begin, int64_t end) {
    const backward_job *job = shared;
    const qv_attention_args *args = &job->args->forward;
    (void)worker;
    for (int64_t row = begin; row < qv_min(end, args->query_rows); row++) {
        clear_row(&job->args->grad_q, args->dtype, row, args->heads, args->head_size);
        for (int64_t head = 0; head < args->heads; head++)
            job->offsets[row * args->heads + head] =
                job->kernels->output_offset(job->args, row, head);
    }
    for (int64_t row = begin; row < qv_min(end, args->key_rows); row++) {
        clear_row(&job->args->grad_k, job->key_dtype, row, args->kv_heads, args->head_size);
        clear_row(&job->args->grad_v, job->key_dtype, row, args->kv_heads, args->head_size);
    }
}

/* Under a causal mask the first keys and the last queries have the most work, so they go first. */
static void run_panels(const void *shared, int32_t worker, int64_t begin, int64_t end) {
    const backward_job *job = shared;
    const int64_t kv_heads = job->args->forward.kv_heads;
    qv_backward_group group = {job->args,    job->sequence,  0,
                               job->offsets, job->key_dtype, job->rooms + worker * job->room_bytes};
    for (int64_t task = begin; task < end; task++) {
        const int64_t panel = task / kv_heads;
        const bool of_keys = panel < job->key_panels;
        const int64_t index = of_keys ? panel : job->key_panels + job->query_panels - 1 - panel;
        group.kv_head = task % kv_heads;
        job->kernels->backward_panel(&group, of_keys, index * job->kernels->panel_rows);
    }
}

static void add_sequences(qv_call *call, const qv_attention_backward_args *args,
                          qv_dtype key_dtype) {
    const qv_attention_args *forward = &args->forward;
    const qv_attention_kernels *kernels = qv_kernels(call)->attention;
    backward_job job = {.kernels = kernels,
                        .args = args,
                        .key_dtype = key_dtype,
                        .room_bytes = kernels->backward_room_bytes(forward->head_size)};
    job.offsets = qv_scratch(call, forward->query_rows * forward->heads, sizeof(float));
    job.rooms = qv_scratch(call, qv_parallel_workers(call, INT32_MAX, INT32_MAX), job.room_bytes);
    if (call->sizing) return;
    qv_parallel(call, qv_max(forward->query_rows, forward->key_rows),
                3 * forward->heads * forward->head_size, prepare_rows, &job);
    for (int64_t i = 0; forward->heads > 0 && i < forward->sequence_count; i++) {
        job.sequence = qv_sequence_at(forward, i);
        const int64_t rows = job.sequence.query_count * (forward->heads / forward->kv_heads);
        job.key_panels = qv_divide_up(job.sequence.key_count, kernels->panel_rows);
        job.query_panels = qv_divide_up(rows, kernels->panel_rows);
        const int64_t cost =
            kernels->panel_rows * forward->head_size * (job.sequence.key_count / 2 + 8);
        qv_parallel(call, (job.key_panels + job.query_panels) * forward->kv_heads, cost, run_panels,
                    &job);
    }
}

static qv_heads new_key_sums(qv_call *call, const qv_attention_args *args) {
    const int64_t width = args->kv_heads * args->head_size;
    return (qv_heads){qv_scratch(call, args->key_rows * width, sizeof(float)), width,
                      args->head_size};
}

static qv_status round_key_sums(qv_call *call, const qv_attention_args *args, qv_heads sums,
                                qv_heads grad) {
    const qv_copy_args copy = {.source = sums.data,
                               .destination = grad.data,
                               .source_dtype = QV_F32,
                               .destination_dtype = args->dtype,
                               .rank = 3,
                               .shape = {args->key_rows, args->kv_heads, args->head_size},
                               .source_strides = {sums.row_stride, sums.head_stride, 1},
                               .destination_strides = {grad.row_stride, grad.head_stride, 1}};
    return qv_cpu_copy(call, &copy);
}

qv_status qv_cpu_attention_backward(qv_call *call, const qv_attention_backward_args *args) {
    const qv_attention_args *forward = &args->forward;
    if (forward->dtype == QV_F32 || !qv_may_share_keys(forward)) {
        add_sequences(call, args, forward->dtype);
        return QV_OK;
    }
    /* Rounding after each sequence would add up to more than the dtype's error. */
    qv_attention_backward_args wide = *args;
    wide.grad_k = new_key_sums(call, forward);
    wide.grad_v = new_key_sums(call, forward);
    add_sequences(call, &wide, QV_F32);
    QV_TRY(round_key_sums(call, forward, wide.grad_k, args->grad_k));
    return round_key_sums(call, forward, wide.grad_v, args->grad_v);
}
