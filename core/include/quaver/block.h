/* A decoder's block over the caller's tensors, forward or backward in one call:
 *
 *   h = x + out(causal_attention(rope(q(n)), rope(k(n)), v(n))),  where n = rms_norm(x)
 *   y = h + down(silu(gate(m)) up(m)),                            where m = rms_norm(h)
 *
 * Its weights, biases and norms are frozen. Each linear layer may have an adapter, as in lora.h.
 */
#ifndef QUAVER_BLOCK_H
#define QUAVER_BLOCK_H

#include "quaver/lora.h"

/* A block's list of layers is q, k, v, out, gate, up and down. */
#define QV_BLOCK_LAYERS 7

typedef struct qv_block_layer {
    size_t size;                    /* also the distance between the layers of a list */
    const qv_weight *weight;        /* W [N, K] is exactly one of this and `matrix` */
    const qv_tensor *matrix;        /* float */
    const qv_tensor *bias;          /* optional */
    const qv_tensor *a, *b;         /* the adapter's matrices: both or neither */
    const qv_lora_options *options; /* optional, of the adapter and a quantized weight */
    qv_tensor *grad_a, *grad_b;     /* for the backward pass, which needs them of each adapter */
} qv_block_layer;

typedef struct qv_block_options {
    size_t size;
    float eps;         /* of every norm */
    float rope_factor; /* as qv_rope_options.factor */
    int32_t window;    /* as in qv_attention_options */
    uint64_t seed;     /* of this call's dropout: each layer mixes it with its place and own seed */
    /* Where the weights of q, k and v, or of gate and up, follow one another in memory, and their
     * biases too, take them as one product. That is faster, and may round differently. */
    bool join;
    /* Above 0, it promises that each sequence has so many queries, and that no row is left out. A
     * GPU then launches less. If that is untrue, the outputs' values are unspecified. */
    int32_t queries;
} qv_block_options;

static inline qv_block_options qv_block_defaults(void) {
    qv_block_options options = {sizeof options, 1e-5f, 1.0f, 0, 0, false, 0};
    return options;
}

/* y = the block above, of QV_BLOCK_LAYERS layers. x and y are float [T, width], a row for each
 * token. The norms' weights and the biases share a float dtype. frequencies is f32 [D / 2], which
 * gives the size of a head, and q_norm and k_norm [D] are optional. positions is i32 [T], and
 * `sequences` is qv_attention's table. A row that no sequence has, such as padding, attends to
 * nothing and takes zeros from the attention.
 *
 * With a cache, give keys, values and slots as for qv_rope_and_cache; the table's keys are then its
 * rows. Without one they are rows of x. `saved` (optional, an i32 vector, never with a cache) gets
 * what the backward pass reads, and qv_op_describe_outputs gives its size. */
QV_API qv_status qv_decoder_block(qv_context *context, const qv_tensor *x,
                                  const qv_block_layer *layers, size_t layer_count,
                                  const qv_tensor *attention_norm, const qv_tensor *mlp_norm,
                                  const qv_tensor *q_norm, const qv_tensor *k_norm,
                                  const qv_tensor *positions, const qv_tensor *frequencies,
                                  const qv_tensor *sequences, const qv_tensor *slots,
                                  const qv_block_options *options, qv_tensor *keys,
                                  qv_tensor *values, qv_tensor *y, qv_tensor *saved);

/* Writes the layers' grad_a and grad_b, and grad_x (optional), given the arguments of a forward
 * pass without a cache. Without `saved` it runs that pass again, to the same bits. */
QV_API qv_status qv_decoder_block_backward(qv_context *context, const qv_tensor *grad_y,
                                           const qv_tensor *x, const qv_block_layer *layers,
                                           size_t layer_count, const qv_tensor *attention_norm,
                                           const qv_tensor *mlp_norm, const qv_tensor *q_norm,
                                           const qv_tensor *k_norm, const qv_tensor *positions,
                                           const qv_tensor *frequencies, const qv_tensor *sequences,
                                           const qv_tensor *saved, const qv_block_options *options,
                                           qv_tensor *grad_x);

#endif
