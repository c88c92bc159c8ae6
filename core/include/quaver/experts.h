/* A mixture of E experts, each a gated MLP, of which every token goes through a few:
 *
 *   y = the sum over j of weights[j] down[e](silu(gate[e](x)) up[e](x)),  where e = indices[j]
 *
 * The experts' matrices are stacked by rows into two weights of any format. gate_up is [E 2I, H]:
 * for each expert, its gate's I rows and then its up's. down is [E H, I]. The routing is never
 * read on the host, so a GPU is not waited for, and a recorded graph serves any routing.
 */
#ifndef QUAVER_EXPERTS_H
#define QUAVER_EXPERTS_H

#include "quaver/int8_linear.h"

typedef struct qv_choose_experts_options {
    size_t size;
    int32_t top_k;  /* how many experts a token takes, 1 to E */
    bool normalize; /* their weights add up to 1 */
} qv_choose_experts_options;

static inline qv_choose_experts_options qv_choose_experts_defaults(void) {
    qv_choose_experts_options options = {sizeof options, 2, true};
    return options;
}

/* Takes the softmax of float logits [..., E]. indices (i32 [..., top_k]) gets each row's likeliest
 * experts, from the likeliest down and the first of equals first, and weights (f32, of that shape)
 * their probabilities. A row that has no softmax, as with a NaN, gets weights of NaN. */
QV_API qv_status qv_choose_experts(qv_context *context, const qv_tensor *logits,
                                   const qv_choose_experts_options *options, qv_tensor *indices,
                                   qv_tensor *weights);

typedef struct qv_experts_options {
    size_t size;
    float threshold; /* these three are as in qv_int8_options */
    qv_int8_mode mode;
    qv_int8_backward backward;
    /* LoRA: an expert's matrix [N, K] acts as W + lora_scale B A. Each pair is optional, and
     * stacked by rows as the weight is: A is [E R, K], and B [E N, R] of A's dtype, which may be
     * any float.
     */
    float lora_scale;
    const qv_tensor *gate_up_a, *gate_up_b, *down_a, *down_b;
} qv_experts_options;

static inline qv_experts_options qv_experts_defaults(void) {
    const qv_int8_options layer = qv_int8_defaults();
    qv_experts_options options = {
        sizeof options, layer.threshold, layer.mode, layer.backward, 1.0f, NULL, NULL, NULL, NULL};
    return options;
}

/* y = the mixture above. x and y are float [..., H]. indices is i32 [..., top_k], and weights any
 * float of that shape. An index of E is skipped, and any other outside the experts makes its
 * token's row NaN. The sum is in f32, in the order of j. `saved` (optional, [..., top_k 2I], of x's
 * dtype) gets what saves the backward pass a product, in an order of its own. */
QV_API qv_status qv_experts(qv_context *context, const qv_tensor *x, const qv_tensor *indices,
                            const qv_tensor *weights, const qv_weight *gate_up,
                            const qv_weight *down, const qv_experts_options *options, qv_tensor *y,
                            qv_tensor *saved);

/* qv_experts' gradients, given the same arguments and options. Each is optional, and like what it
 * is the gradient of. Without `saved`, that is worked out again, to the same bits. */
QV_API qv_status qv_experts_backward(qv_context *context, const qv_tensor *grad_y,
                                     const qv_tensor *x, const qv_tensor *indices,
                                     const qv_tensor *weights, const qv_weight *gate_up,
                                     const qv_weight *down, const qv_tensor *saved,
                                     const qv_experts_options *options, qv_tensor *grad_x,
                                     qv_tensor *grad_weights, qv_tensor *grad_gate_up_a,
                                     qv_tensor *grad_gate_up_b, qv_tensor *grad_down_a,
                                     qv_tensor *grad_down_b);

#endif
