/* Launchers of the backward passes of RMSNorm, RoPE and attention. */
#ifndef QV_CUDA_KERNELS_GRADIENTS_H
#define QV_CUDA_KERNELS_GRADIENTS_H

#include "backend/training_args.h"
#include "kernels/transformer.h"

/* `slab_sums` (optional, [slabs, columns]) gets parts of the weight's gradient, each from at least
 * one row. The kernel doesn't write args->grad_weight. */
QV_LAUNCHER qv_launch_norm_backward(const qv_gpu *gpu, const qv_norm_backward_args *args,
                                    int64_t slabs, float *slab_sums);

QV_LAUNCHER qv_launch_rope_backward(const qv_gpu *gpu, const qv_rope_backward_args *args);

/* The first and the last sequence that has any of QV_SPAN_ROWS neighbouring rows. */
enum { QV_SPAN_ROWS = 128 };

typedef struct qv_sequence_span {
    long long first, last;
} qv_sequence_span;

typedef struct qv_attention_backward_job {
    qv_attention_backward_args args;
    /* [2, heads, query_rows]: log_sum_exp to the base 2, then the dot products of y and grad_y */
    float *row_terms;
    qv_sequence_span *query_spans, *key_spans;
    /* For tensor cores, if sequences may share keys: [key_rows, kv_heads, 2, head_size]. It holds a
     * key's two gradients, unrounded, from one sequence that has it to the next. */
    float *parked_sums;
} qv_attention_backward_job;

/* Fills the job's row terms and spans, which the other kernels read. */
QV_LAUNCHER qv_launch_prepare_attention_backward(const qv_gpu *gpu,
                                                 const qv_attention_backward_job *job);
QV_LAUNCHER qv_launch_plain_attention_backward(const qv_gpu *gpu,
                                               const qv_attention_backward_job *job);

/* These take what the forward pass's tensor cores do, with grad_y and the gradients aligned too. */
QV_LAUNCHER qv_launch_turing_attention_backward(const qv_gpu *gpu,
                                                const qv_attention_backward_job *job);
QV_LAUNCHER qv_launch_ampere_attention_backward(const qv_gpu *gpu,
                                                const qv_attention_backward_job *job);
QV_LAUNCHER qv_launch_hopper_attention_backward(const qv_gpu *gpu,
                                                const qv_attention_backward_job *job);

#endif
