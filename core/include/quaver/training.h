/* The two ends of a training loop: embedding lookup and cross-entropy loss.
 * A bad index shows as NaN rather than as a status, which a GPU couldn't give without a wait. */
#ifndef QUAVER_TRAINING_H
#define QUAVER_TRAINING_H

#include "quaver/int8_linear.h"

/* y [..., D] = table[indices], for a float table [V, D] of y's dtype and i32 indices [...].
 * An index outside the table gives a row of NaN. */
QV_API qv_status qv_embedding(qv_context *context, const qv_tensor *table, const qv_tensor *indices,
                              qv_tensor *y);

/* grad_table [V, D] = for each index, the f32 sum of its rows of grad_y [..., D] in a fixed order,
 * and zeros for unused ones. The two share a dtype. An index outside the table adds nothing. */
QV_API qv_status qv_embedding_backward(qv_context *context, const qv_tensor *grad_y,
                                       const qv_tensor *indices, qv_tensor *grad_table);

typedef struct qv_cross_entropy_options {
    size_t size;
    int32_t ignore_index; /* rows with this target don't count, and get a zero gradient */
    float grad_scale;     /* multiplies the gradient, as a loss scale does */
} qv_cross_entropy_options;

static inline qv_cross_entropy_options qv_cross_entropy_defaults(void) {
    qv_cross_entropy_options options = {sizeof options, -100, 1.0f};
    return options;
}

/* loss (f32, one element) = the mean of -log softmax(logits)[target] over the rows that count (NaN
 * if none does), for float logits [..., V] and i32 targets [...]. grad_logits (optional, like
 * logits) gets its gradient. A target outside [0, V) makes the loss and its row's gradient NaN. */
QV_API qv_status qv_cross_entropy(qv_context *context, const qv_tensor *logits,
                                  const qv_tensor *targets, const qv_cross_entropy_options *options,
                                  qv_tensor *loss, qv_tensor *grad_logits);

typedef struct qv_head_loss_options {
    size_t size;
    int32_t ignore_index;         /* a row with this target has loss 0 and a zero gradient */
    float grad_scale;             /* multiplies the gradient: 1 / the rows that count, for a mean */
    int32_t chunk_rows;           /* whose logits are held at a time; 0: by the vocabulary */
    const qv_int8_options *layer; /* optional, for a quantized weight; without an activation */
} qv_head_loss_options;

static inline qv_head_loss_options qv_head_loss_defaults(void) {
    qv_head_loss_options options = {sizeof options, -100, 1.0f, 0, NULL};
    return options;
}

/* A frozen head and its loss, without ever holding all the logits x W^T. W [V, K] is exactly one of
 * `weight` and the float `matrix`. x is float [..., K] and targets i32 [...]. losses (f32 [...])
 * gets -log softmax(logits)[target] of each row, and grad_x (optional, like x) the gradient of
 * their sum. A target outside [0, V) makes its row of both NaN. */
QV_API qv_status qv_head_loss(qv_context *context, const qv_tensor *x, const qv_weight *weight,
                              const qv_tensor *matrix, const qv_tensor *targets,
                              const qv_head_loss_options *options, qv_tensor *losses,
                              qv_tensor *grad_x);

#endif
