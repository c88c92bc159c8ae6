#include "blocks/training.h"

/* What is costly to make again. Norms and the activation are cheap, and are run twice. The
 * wide matrices come first, so that they are as well aligned as their widths allow. */
typedef struct activations {
    void *qkv;    /* after RoPE; but before it if the heads have norms, whose gradients need that */
    void *mixed;  /* attention's output */
    void *z;      /* the gate and up */
    void *middle; /* x after attention */
    float *log_sum_exp;
    float *qkv_lows, *out_lows, *up_lows, *down_lows;
} activations;

static int64_t joined_width(const qv_block_rules *rules) {
    return (rules->heads + 2 * rules->kv_heads) * rules->head_size;
}

/* Of the four wide matrices. */
static int64_t wide_values(const qv_block_rules *rules, int64_t rows) {
    return rows * (joined_width(rules) + rules->heads * rules->head_size + 2 * rules->hidden +
                   rules->width);
}

static int64_t wide_words(const qv_block_rules *rules, int64_t rows) {
    return qv_divide_up(wide_values(rules, rows), rules->dtype == QV_F32 ? 1 : 2);
}

int64_t qv_saved_words(const qv_block_rules *rules, const qv_block *block, int64_t rows) {
    int64_t floats = rules->heads;
    for (int i = 0; i < QV_BLOCK_LINEARS; i++) floats += qv_lows_width(qv_linear_of(block, i));
    return wide_words(rules, rows) + rows * floats;
}

static activations activations_in(qv_block_pass pass) {
    const qv_block_rules *rules = pass.rules;
    const qv_block *block = pass.block;
    const int64_t rows = pass.batch->rows;
    activations kept = {.qkv = pass.saved};
    kept.mixed = qv_advanced(kept.qkv, rules->dtype, rows * joined_width(rules));
    kept.z = qv_advanced(kept.mixed, rules->dtype, rows * rules->heads * rules->head_size);
    kept.middle = qv_advanced(kept.z, rules->dtype, rows * 2 * rules->hidden);
    kept.log_sum_exp = qv_advanced(pass.saved, QV_I32, wide_words(rules, rows));
    kept.qkv_lows = qv_advanced(kept.log_sum_exp, QV_F32, rows * rules->heads);
    kept.out_lows = qv_advanced(kept.qkv_lows, QV_F32, rows * qv_lows_width(&block->qkv));
    kept.up_lows = qv_advanced(kept.out_lows, QV_F32, rows * qv_lows_width(&block->out));
    kept.down_lows = qv_advanced(kept.up_lows, QV_F32, rows * qv_lows_width(&block->up));
    return kept;
}

static bool has_head_norms(const qv_block *block) {
    return block->q_norm.weight || block->k_norm.weight;
}

/* RoPE takes the queries and then the keys, or without norms both at once, as they lie together. */
static int turn_count(const qv_block *block) {
    return has_head_norms(block) ? 2 : 1;
}

/* One of those turns, from one joined matrix's heads to another's. */
static qv_rope_args turning(qv_block_pass pass, bool of_keys, const qv_attention_args *from,
                            const qv_attention_args *to) {
    qv_rope_args args = qv_rope_of(pass.rules, pass.batch);
    args.cache_dtype = args.dtype;
    args.heads = of_keys ? pass.rules->kv_heads : pass.rules->heads;
    if (!has_head_norms(pass.block)) args.heads += pass.rules->kv_heads;
    args.q_norm = of_keys ? pass.block->k_norm.weight : pass.block->q_norm.weight;
    args.q = of_keys ? from->k : from->q;
    args.turned_q = of_keys ? to->k : to->q;
    return args;
}

/* Describes the attention over turned queries and keys. With norms those are a new temporary, and
 * otherwise the forward pass turns the kept ones in place. */
static qv_status prepare_attention(qv_operation *op, qv_block_pass pass, bool is_forward,
                                   qv_attention_args *attention) {
    const qv_block_rules *rules = pass.rules;
    const activations kept = activations_in(pass);
    const qv_attention_args raw = qv_attention_of(rules, pass.batch, kept.qkv, NULL);
    const bool in_place = !has_head_norms(pass.block);
    void *turned =
        in_place ? kept.qkv : qv_temporary(op, rules->dtype, pass.batch->rows, joined_width(rules));
    *attention = qv_attention_of(rules, pass.batch, turned, kept.mixed);
    attention->v = raw.v;
    attention->causal = true;
    attention->window = pass.block->window;
    attention->log_sum_exp = kept.log_sum_exp;
    if (in_place && !is_forward) return QV_OK;
    for (int of_keys = 0; of_keys < turn_count(pass.block); of_keys++) {
        const qv_rope_args rope = turning(pass, of_keys, &raw, attention);
        QV_TRY(QV_DISPATCH(op, rope, &rope));
    }
    return QV_OK;
}

/* Fills pass.saved, and y if it is given. */
static qv_status run_forward(qv_operation *op, qv_block_pass pass, void *y) {
    const qv_block_rules *rules = pass.rules;
    const qv_block *block = pass.block;
    const int64_t rows = pass.batch->rows;
    const activations kept = activations_in(pass);
    const size_t held = op->scratch_held;
    qv_attention_args attention;
    /* An odd number of 16-bit values leaves half of their last word unwritten. */
    if (wide_values(rules, rows) % 2)
        QV_TRY(qv_run_zero(op, qv_advanced(pass.saved, QV_I32, wide_words(rules, rows) - 1), QV_I32,
                           1));
    QV_TRY(qv_run_projection(op, rules, rows,
                             (qv_projection){&block->qkv, &block->attention_norm, .x = pass.x,
                                             .y = kept.qkv, .lows = kept.qkv_lows}));
    QV_TRY(prepare_attention(op, pass, true, &attention));
    QV_TRY(qv_run_attention(op, pass.batch, &attention));
    qv_release_temporaries(op, held);
    QV_TRY(qv_run_projection(op, rules, rows,
                             (qv_projection){&block->out, .x = kept.mixed, .residual = pass.x,
                                             .y = kept.middle, .lows = kept.out_lows}));

    void *hidden = qv_temporary(op, rules->dtype, rows, rules->hidden);
    QV_TRY(qv_run_projection(op, rules, rows,
                             (qv_projection){&block->up, &block->mlp_norm, rules->activation,
                                             .x = kept.middle, .y = hidden, .z = kept.z,
                                             .lows = kept.up_lows}));
    const qv_projection down = {&block->down, .x = hidden, .residual = kept.middle, .y = y,
                                .lows = kept.down_lows};
    QV_TRY((y ? qv_run_projection : qv_run_lows)(op, rules, rows, down));
    qv_release_temporaries(op, held);
    return QV_OK;
}

static void *new_saved(qv_operation *op, qv_block_pass pass) {
    return qv_temporary(op, QV_I32, 1, qv_saved_words(pass.rules, pass.block, pass.batch->rows));
}

qv_status qv_run_block_forward(qv_operation *op, qv_block_pass pass, void *y) {
    const size_t held = op->scratch_held;
    if (!pass.saved) pass.saved = new_saved(op, pass);
    QV_TRY(run_forward(op, pass, y));
    qv_release_temporaries(op, held);
    return QV_OK;
}

static qv_status run_mlp_backward(qv_operation *op, qv_block_pass pass, const void *grad_y,
                                  void *grad_middle, bool accumulate) {
    const qv_block_rules *rules = pass.rules;
    const qv_block *block = pass.block;
    const int64_t rows = pass.batch->rows;
    const activations kept = activations_in(pass);
    const size_t held = op->scratch_held;
    void *grad_z = qv_temporary(op, rules->dtype, rows, 2 * rules->hidden);
    QV_TRY(qv_run_projection_backward(op, rules, rows,
                                      (qv_projection_gradient){&block->down, NULL, NULL, grad_y,
                                                               NULL, grad_z, accumulate,
                                                               kept.down_lows, kept.z}));
    QV_TRY(qv_run_projection_backward(
        op, rules, rows,
        (qv_projection_gradient){&block->up, &block->mlp_norm, kept.middle, grad_z, grad_y,
                                 grad_middle, accumulate, .lows = kept.up_lows}));
    qv_release_temporaries(op, held);
    return QV_OK;
}

/* From the gradient of attention's output to that of the joined q, k and v. */
static qv_status run_attention_backward(qv_operation *op, qv_block_pass pass, void *grad_mixed,
                                        void *grad_qkv) {
    const activations kept = activations_in(pass);
    const qv_attention_args raw = qv_attention_of(pass.rules, pass.batch, kept.qkv, NULL);
    const qv_attention_args grad = qv_attention_of(pass.rules, pass.batch, grad_qkv, grad_mixed);
    const size_t held = op->scratch_held;
    qv_attention_backward_args attention = {
        .grad_y = grad.y, .grad_q = grad.q, .grad_k = grad.k, .grad_v = grad.v};
    QV_TRY(prepare_attention(op, pass, false, &attention.forward));
    QV_TRY(QV_DISPATCH(op, attention_backward, &attention));
    for (int of_keys = 0; of_keys < turn_count(pass.block); of_keys++) {
        const qv_rope_backward_args rope = {turning(pass, of_keys, &grad, &grad),
                                            of_keys ? raw.k : raw.q};
        QV_TRY(QV_DISPATCH(op, rope_backward, &rope));
    }
    qv_release_temporaries(op, held);
    return QV_OK;
}

qv_status qv_run_block_backward(qv_operation *op, qv_block_pass pass, const void *grad_y,
                                void *grad_x, bool accumulate) {
    const qv_block_rules *rules = pass.rules;
    const qv_block *block = pass.block;
    const int64_t rows = pass.batch->rows;
    const size_t held = op->scratch_held;
    if (!pass.saved) {
        pass.saved = new_saved(op, pass);
        QV_TRY(run_forward(op, pass, NULL));
    }
    const activations kept = activations_in(pass);
    void *grad_middle = qv_temporary(op, rules->dtype, rows, rules->width);
    QV_TRY(run_mlp_backward(op, pass, grad_y, grad_middle, accumulate));

    void *grad_mixed = qv_temporary(op, rules->dtype, rows, block->out.weight.k);
    void *grad_qkv = qv_temporary(op, rules->dtype, rows, joined_width(rules));
    QV_TRY(qv_run_projection_backward(op, rules, rows,
                                      (qv_projection_gradient){&block->out, NULL, kept.mixed,
                                                               grad_middle, NULL, grad_mixed,
                                                               accumulate, .lows = kept.out_lows}));
    QV_TRY(run_attention_backward(op, pass, grad_mixed, grad_qkv));
    QV_TRY(qv_run_projection_backward(
        op, rules, rows,
        (qv_projection_gradient){&block->qkv, &block->attention_norm, pass.x, grad_qkv, grad_middle,
                                 grad_x, accumulate, .lows = kept.qkv_lows}));
    qv_release_temporaries(op, held);
    return QV_OK;
}
