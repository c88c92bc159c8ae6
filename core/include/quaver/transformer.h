/* What stands between a transformer's linear layers: addition, norms, RoPE, attention and pooling.
 *
 * They compute in f32 and round once. Heads may be views, of a joined product or of a cache: with a
 * packed last dimension they aren't copied. Positions, slots and sequences are tensors, so that one
 * recorded CUDA graph serves every token. A GPU can't refuse their values without a wait, so each
 * contract says what a bad one does.
 */
#ifndef QUAVER_TRANSFORMER_H
#define QUAVER_TRANSFORMER_H

#include "quaver/tensor.h"

#define QV_MAX_HEAD_SIZE 256 /* the greatest D that attention takes */

/* y = a + b, all of one float dtype. y has a's shape. b has that shape too, or only its last sizes,
 * and then repeats. y may be a or b. */
QV_API qv_status qv_add(qv_context *context, const qv_tensor *a, const qv_tensor *b, qv_tensor *y);

typedef struct qv_norm_options {
    size_t size;
    float eps; /* added under the square root */
} qv_norm_options;

static inline qv_norm_options qv_norm_defaults(void) {
    qv_norm_options options = {sizeof options, 1e-5f};
    return options;
}

/* y = s / sqrt(mean(s^2) + eps) * weight for each row of float x [..., K], where s is x or,
 * with the optional residual, x + residual rounded to their dtype. sum (optional) gets s. weight is
 * optional, any float [K]; the others are like x. y and sum may each be x or residual. */
QV_API qv_status qv_rms_norm(qv_context *context, const qv_tensor *x, const qv_tensor *weight,
                             const qv_tensor *residual, const qv_norm_options *options,
                             qv_tensor *y, qv_tensor *sum);

/* The gradients of qv_rms_norm. `sum` is what that normed: its output `sum`, or its x if it had no
 * residual. grad_sum (optional) is the gradient of that output. grad_x gets the gradient of x,
 * which is also the residual's. All have grad_y's dtype and shape, and grad_x may be grad_y or
 * grad_sum. grad_weight (optional, like weight) gets the weight's gradient. */
QV_API qv_status qv_rms_norm_backward(qv_context *context, const qv_tensor *grad_y,
                                      const qv_tensor *sum, const qv_tensor *weight,
                                      const qv_tensor *grad_sum, const qv_norm_options *options,
                                      qv_tensor *grad_x, qv_tensor *grad_weight);

/* qv_rms_norm for y = (s - mean(s)) / sqrt(variance(s) + eps) * weight + bias. bias is
 * optional, float [K], and has the weight's dtype if there is one. */
QV_API qv_status qv_layer_norm(qv_context *context, const qv_tensor *x, const qv_tensor *weight,
                               const qv_tensor *bias, const qv_tensor *residual,
                               const qv_norm_options *options, qv_tensor *y, qv_tensor *sum);

typedef struct qv_rope_options {
    size_t size;
    bool interleaved; /* pair i is elements 2i and 2i + 1 (GPT-J), not i and i + P (Llama) */
    float factor;     /* multiplies cos and sin, as YaRN's attention factor does */
    float eps;        /* of qv_rope_and_cache's norms, as in qv_norm_options */
} qv_rope_options;

static inline qv_rope_options qv_rope_defaults(void) {
    qv_rope_options options = {sizeof options, false, 1.0f, 1e-5f};
    return options;
}

/* Turns pair i of each head of float x [..., H, D] by the f32 product position * frequencies[i]:
 * (a, b) becomes (a cos - b sin, b cos + a sin). positions is i32 [...], and frequencies f32 [P]
 * with 2P <= D; the elements from 2P on are copied. y is like x, and may be x. */
QV_API qv_status qv_rope(qv_context *context, const qv_tensor *x, const qv_tensor *positions,
                         const qv_tensor *frequencies, const qv_rope_options *options,
                         qv_tensor *y);

/* The gradient of qv_rope's x: grad_y turned back. grad_x is like grad_y, and may be grad_y. */
QV_API qv_status qv_rope_backward(qv_context *context, const qv_tensor *grad_y,
                                  const qv_tensor *positions, const qv_tensor *frequencies,
                                  const qv_rope_options *options, qv_tensor *grad_x);

/* One pass that prepares q [..., H, D] and k and v [..., G, D], of one float dtype, for attention.
 * Each head of q and k gets an RMSNorm, if q_norm or k_norm gives its weight (optional, [D], of one
 * float dtype), and then qv_rope. q goes to turned_q, which may be q. A row of k and of v goes to
 * the row of keys and values [C, G, D] that slots (i32 [...]) names, and other rows of those stay.
 * They have q's dtype, or f16 if that is f32. A slot outside [0, C) is skipped; no two may be
 * equal.
 */
QV_API qv_status qv_rope_and_cache(qv_context *context, const qv_tensor *q, const qv_tensor *k,
                                   const qv_tensor *v, const qv_tensor *positions,
                                   const qv_tensor *frequencies, const qv_tensor *slots,
                                   const qv_tensor *q_norm, const qv_tensor *k_norm,
                                   const qv_rope_options *options, qv_tensor *turned_q,
                                   qv_tensor *keys, qv_tensor *values);

/* A row of an i32 [S, 4] table of sequences: its rows of q, and its rows of k and v. The queries
 * stand at the positions of the last query_count keys. Two sequences may share keys, not queries.
 */
typedef struct qv_sequence {
    int32_t first_query, query_count, first_key, key_count;
} qv_sequence;

typedef struct qv_attention_options {
    size_t size;
    bool causal;    /* a query sees no key after its own position */
    int32_t window; /* above 0, it sees only keys fewer than this many positions away */
    float scale;    /* of the scores; 0 means 1 / sqrt(D) */
} qv_attention_options;

static inline qv_attention_options qv_attention_defaults(void) {
    qv_attention_options options = {sizeof options, false, 0, 0.0f};
    return options;
}

/* y = softmax(scale q k^T) v for each sequence and head, without ever holding the scores.
 *
 * q and y are float [..., T, H, D], and k and v [..., C, G, D], where G divides H and head h uses
 * their head h / (H / G). They have q's dtype, or f16 if that is f32. Without `sequences`, each
 * index of the leading sizes is a sequence. With it there are no leading sizes, and rows of k and v
 * that it doesn't name aren't read. A row of y is NaN if no sequence has it, or only one that
 * reaches outside the tensors; it is 0 if it sees no key. log_sum_exp (optional, f32 [..., T, H])
 * gets the logarithm of the softmax's denominator. */
QV_API qv_status qv_attention(qv_context *context, const qv_tensor *q, const qv_tensor *k,
                              const qv_tensor *v, const qv_tensor *sequences,
                              const qv_attention_options *options, qv_tensor *y,
                              qv_tensor *log_sum_exp);

/* qv_attention's gradients, each like its tensor, from the arguments and both results of a forward
 * pass. All the float tensors but log_sum_exp have one dtype. It never holds the scores either.
 * Rows that no sequence has get zeros. */
QV_API qv_status qv_attention_backward(qv_context *context, const qv_tensor *grad_y,
                                       const qv_tensor *q, const qv_tensor *k, const qv_tensor *v,
                                       const qv_tensor *sequences, const qv_tensor *y,
                                       const qv_tensor *log_sum_exp,
                                       const qv_attention_options *options, qv_tensor *grad_q,
                                       qv_tensor *grad_k, qv_tensor *grad_v);

typedef enum qv_pooling {
    QV_POOLING_MEAN = 0,
    QV_POOLING_FIRST,
    QV_POOLING_LAST,
    QV_POOLING_MAX
} qv_pooling;

typedef struct qv_pool_options {
    size_t size;
    qv_pooling pooling;
    bool normalize; /* divides the result by its length, or by 1e-12 if that is more */
} qv_pool_options;

static inline qv_pool_options qv_pool_defaults(void) {
    qv_pool_options options = {sizeof options, QV_POOLING_MEAN, false};
    return options;
}

/* Makes one row of each sequence's rows. Without `sequences`, float x [..., T, K] gives y [..., K].
 * With attention's table, x [T, K] gives y [S, K], from the rows that are each one's queries. y has
 * any float dtype. An empty sequence gives zeros, and one that reaches outside x gives NaN. */
QV_API qv_status qv_pool(qv_context *context, const qv_tensor *x, const qv_tensor *sequences,
                         const qv_pool_options *options, qv_tensor *y);

#endif
