/* The arguments of the back-end ops that fine-tune a decoder, under the rules of op_args.h.
 * Arithmetic is in f32, and no result depends on the thread count. */
#ifndef QV_BACKEND_TRAINING_ARGS_H
#define QV_BACKEND_TRAINING_ARGS_H

#include "backend/host_device.h"
#include "backend/op_args.h"
#include "backend/transformer_args.h"

/* The gradients of an RMSNorm of s. grad_s may be grad_y or grad_sum. rows may be 0. */
typedef struct qv_norm_backward_args {
    qv_dtype dtype, weight_dtype;
    int64_t rows, columns;
    float epsilon;
    const void *grad_y, *s;
    const void *weight;   /* optional */
    const void *grad_sum; /* optional: added to grad_s */
    void *grad_s;
    void *grad_weight; /* optional */
} qv_norm_backward_args;

/* Takes the gradient `turn.q` back through the rotation and the optional `turn.q_norm`, into
 * `turn.turned_q`, which may be the same. There are no k and v. */
typedef struct qv_rope_backward_args {
    qv_rope_args turn;
    qv_heads x; /* with a norm: the forward pass's input */
} qv_rope_backward_args;

/* `forward` has been run with a log_sum_exp, and its cache_dtype is its dtype. Every row of the
 * three gradients is written, with zeros if no sequence has it. */
typedef struct qv_attention_backward_args {
    qv_attention_args forward;
    qv_heads grad_y, grad_q, grad_k, grad_v;
} qv_attention_backward_args;

/* A low-rank adapter of a weight [n, k]. */
typedef struct qv_lora {
    qv_dtype dtype; /* of a, b and their gradients */
    int64_t rank;
    const void *a, *b; /* [rank, k] and [n, rank]; NULL: there is no adapter */
    float scale, dropout;
    uint64_t seed; /* backend/dropout_rule.h says which values it drops */
} qv_lora;

/* What its products are multiplied by, which makes up for the dropped values too. */
QV_HOST_DEVICE float qv_lora_scale(const qv_lora *lora) {
    return lora->scale / (1.0f - lora->dropout);
}

QV_HOST_DEVICE int64_t qv_low_width(const qv_lora *lora) {
    return lora->rank > 0 ? lora->rank + 1 : 0;
}

enum { QV_MAX_LORA_PARTS = 3 };

/* One of the layers that read the same x, and so `n` columns of their joined output. */
typedef struct qv_lora_part {
    int64_t first_column, n;
    qv_lora lora;
    /* Optional, m qv_low_width values in the back end's own order: dropout(x) A^T, and what it
     * keeps of the norm. The forward pass writes it for the backward pass. */
    float *low;
    void *grad_a, *grad_b; /* for the backward pass */
    float loss_scale;      /* above 0: those two are divided by it */
} qv_lora_part;

/* For each part, its columns of z [m, n] += scale dropout(x) A^T B^T. A row's bits depend on that
 * row alone, but for its dropout. */
typedef struct qv_lora_args {
    qv_dtype dtype;
    int64_t m, n, k;
    int part_count;
    qv_lora_part parts[QV_MAX_LORA_PARTS];
    const void *x;
    qv_input_norm norm; /* optional, of x. The backward pass then needs each part's `low`. */
    void *z;            /* NULL: only each part's `low` is wanted */
    void *gated;        /* optional [m, n / 2], for two parts of one size: gets SwiGLU(z) */
} qv_lora_args;

/* `forward.z` holds its gradient, and is only read. Any size may be 0. */
typedef struct qv_lora_backward_args {
    qv_lora_args forward;
    void *grad_x;    /* optional, of x after its norm; is added to */
    bool accumulate; /* adds to the parts' gradients as well */
    /* Optional, both [m, 2 k], with grad_x and each part's `low`, and in place of forward.x: x is
     * SwiGLU(gates). The op writes the gates' gradient, and leaves anything in grad_x. */
    const void *gates;
    void *grad_gates;
} qv_lora_backward_args;

/* matrix [n, k] += scale B A */
typedef struct qv_lora_merge_args {
    int64_t n, k;
    qv_lora lora;
    float *matrix;
} qv_lora_merge_args;

typedef struct qv_float_array {
    const float *values;
    int64_t count;
} qv_float_array;

/* As backend/digest_rule.h gives it. */
typedef struct qv_digest {
    uint64_t sum; /* changes with any value */
    uint64_t non_finite;
} qv_digest;

/* A digest of each array. `arrays` is a host array that lasts for the call only. */
typedef struct qv_digest_args {
    size_t count;
    const qv_float_array *arrays;
    qv_digest *digests;
} qv_digest_args;

/* This file's part of QV_BACKEND_OPS in backend.h. row_losses is cross_entropy without the mean:
 * `loss` has a value for each row, and grad_logits may be the logits. */
#define QV_TRAINING_OPS(X)                                                                         \
    X(norm_backward, qv_norm_backward_args)                                                        \
    X(rope_backward, qv_rope_backward_args)                                                        \
    X(attention_backward, qv_attention_backward_args)                                              \
    X(lora, qv_lora_args)                                                                          \
    X(lora_backward, qv_lora_backward_args)                                                        \
    X(lora_merge, qv_lora_merge_args)                                                              \
    X(digest, qv_digest_args)                                                                      \
    X(row_losses, qv_cross_entropy_args)

#endif
