#include "blocks/block.h"

#include <math.h>

#include "ops/experts_passes.h"

void qv_attach_parts(qv_block *block, const qv_linear_part *parts) {
    static const int counts[QV_BLOCK_LINEARS] = {3, 1, 2, 1};
    for (int i = 0; i < QV_BLOCK_LINEARS; parts += counts[i++]) {
        qv_linear_of(block, i)->parts = parts;
        qv_linear_of(block, i)->part_count = counts[i];
    }
}

qv_status qv_run_layer_norm(qv_operation *op, const qv_block_rules *rules, int64_t rows,
                            const qv_block_norm *norm, const void *addend, void *x) {
    const qv_norm_args args = {.dtype = rules->dtype,
                               .weight_dtype = rules->vector_dtype,
                               .rows = rows,
                               .columns = rules->width,
                               .centered = true,
                               .epsilon = rules->epsilon,
                               .x = x,
                               .residual = addend,
                               .weight = norm->weight,
                               .bias = norm->bias,
                               .y = x};
    return QV_DISPATCH(op, norm, &args);
}

qv_attention_args qv_attention_of(const qv_block_rules *rules, const qv_batch *batch,
                                  const void *qkv, void *y) {
    const int64_t size = rules->head_size, heads = rules->heads, kv_heads = rules->kv_heads;
    const int64_t joined = (heads + 2 * kv_heads) * size;
    return (qv_attention_args){
        .dtype = rules->dtype,
        .cache_dtype = rules->dtype,
        .query_rows = batch->rows,
        .key_rows = batch->rows,
        .heads = heads,
        .kv_heads = kv_heads,
        .head_size = size,
        .q = {(void *)qkv, joined, size},
        .k = {qv_advanced(qkv, rules->dtype, heads * size), joined, size},
        .v = {qv_advanced(qkv, rules->dtype, (heads + kv_heads) * size), joined, size},
        .y = {y, heads * size, size},
        .sequences = batch->sequences,
        .sequence_count = batch->sequence_count,
        .max_queries = batch->max_queries,
        .max_keys = batch->max_keys,
        .scale = 1 / sqrtf((float)size)};
}

qv_status qv_run_attention(qv_operation *op, const qv_batch *batch, const qv_attention_args *args) {
    const int64_t heads = batch->has_gaps ? batch->rows * args->heads : 0;
    QV_TRY(qv_run_zero(op, args->y.data, args->dtype, heads * args->head_size));
    if (args->log_sum_exp) QV_TRY(qv_run_zero(op, args->log_sum_exp, QV_F32, heads));
    return QV_DISPATCH(op, attention, args);
}

qv_rope_args qv_rope_of(const qv_block_rules *rules, const qv_batch *batch) {
    return (qv_rope_args){.dtype = rules->dtype,
                          .cache_dtype = rules->cache_dtype,
                          .norm_dtype = rules->vector_dtype,
                          .rows = batch->rows,
                          .head_size = rules->head_size,
                          .positions = batch->positions,
                          .frequencies = rules->frequencies,
                          .pairs = rules->head_size / 2,
                          .factor = rules->rope_factor,
                          .epsilon = rules->epsilon};
}

/* Turns q in place, stores the turned k and v in the cache, and points the attention there. */
static qv_status store_in_cache(qv_operation *op, const qv_block_rules *rules,
                                const qv_block *block, const qv_batch *batch, qv_block_cache cache,
                                qv_attention_args *attention) {
    qv_rope_args rope = qv_rope_of(rules, batch);
    rope.heads = rules->heads;
    rope.kv_heads = rules->kv_heads;
    rope.q = rope.turned_q = attention->q;
    rope.k = attention->k;
    rope.v = attention->v;
    rope.keys = cache.keys;
    rope.values = cache.values;
    rope.cache_rows = cache.rows;
    rope.slots = batch->slots;
    rope.q_norm = block->q_norm.weight;
    rope.k_norm = block->k_norm.weight;
    attention->cache_dtype = rules->cache_dtype;
    attention->key_rows = cache.rows;
    attention->k = rope.keys;
    attention->v = rope.values;
    attention->causal = true;
    attention->window = block->window;
    return QV_DISPATCH(op, rope, &rope);
}

/* Replaces a matrix [batch.rows, columns] by a temporary with some of its rows. */
static qv_status keep_rows(qv_operation *op, qv_dtype dtype, const qv_batch *batch,
                           const qv_last_rows *kept, int64_t columns, const void **matrix) {
    const qv_pool_args args = {.dtype = dtype,
                               .y_dtype = dtype,
                               .rows = batch->rows,
                               .columns = columns,
                               .sequence_count = kept->count,
                               .sequences = kept->sequences,
                               .pooling = QV_POOLING_LAST,
                               .x = *matrix,
                               .y = qv_temporary(op, dtype, kept->count, columns)};
    *matrix = args.y;
    return QV_DISPATCH(op, pool, &args);
}

static qv_status add_causal_attention(qv_operation *op, const qv_block_rules *rules,
                                      const qv_block *block, const qv_batch *batch,
                                      qv_block_cache cache, const qv_last_rows *only, const void *x,
                                      void *y) {
    void *qkv = qv_temporary(op, rules->dtype, batch->rows, block->qkv.weight.n);
    qv_attention_args attention = qv_attention_of(
        rules, batch, qkv, qv_temporary(op, rules->dtype, batch->rows, block->out.weight.k));
    QV_TRY(
        qv_run_projection(op, rules, batch->rows,
                          (qv_projection){&block->qkv, &block->attention_norm, .x = x, .y = qkv}));
    QV_TRY(store_in_cache(op, rules, block, batch, cache, &attention));
    if (only && only->count == 0) return QV_OK;
    QV_TRY(qv_run_attention(op, batch, &attention));
    const void *mixed = attention.y.data;
    if (only) {
        QV_TRY(keep_rows(op, rules->dtype, batch, only, block->out.weight.k, &mixed));
        QV_TRY(keep_rows(op, rules->dtype, batch, only, rules->width, &x));
    }
    return qv_run_projection(op, rules, only ? only->count : batch->rows,
                             (qv_projection){&block->out, .x = mixed, .residual = x, .y = y});
}

static qv_status add_mlp(qv_operation *op, const qv_block_rules *rules, const qv_block *block,
                         int64_t rows, void *y) {
    void *hidden = qv_temporary(op, rules->dtype, rows, rules->hidden);
    QV_TRY(qv_run_projection(
        op, rules, rows,
        (qv_projection){&block->up, &block->mlp_norm, rules->activation, .x = y, .y = hidden}));
    return qv_run_projection(op, rules, rows,
                             (qv_projection){&block->down, .x = hidden, .residual = y, .y = y});
}

/* A float layer's order of summing depends on how many rows it has. Beside rotated experts the
 * router's must not, so that a row's bits still depend on that row alone. */
static qv_status run_router(qv_operation *op, const qv_block_rules *rules, const qv_block *block,
                            int64_t rows, const void *x, void *logits) {
    if (block->up.weight.format == &qv_int8_rotated_format)
        return qv_run_rows_apart(op, &block->router.weight, rules->dtype, rows, x, logits);
    return qv_run_projection(op, rules, rows, (qv_projection){&block->router, .x = x, .y = logits});
}

static qv_status add_experts(qv_operation *op, const qv_block_rules *rules, const qv_block *block,
                             int64_t rows, void *y) {
    if (rows == 0) return QV_OK;
    const int64_t experts = block->router.weight.n, top_k = rules->top_k;
    void *x = qv_temporary(op, rules->dtype, rows, rules->width);
    void *logits = qv_temporary(op, rules->dtype, rows, experts);
    int32_t *indices = qv_temporary(op, QV_I32, rows, top_k);
    float *weights = qv_temporary(op, QV_F32, rows, top_k);
    QV_TRY(qv_run_rms_norm(op, rules, rows, &block->mlp_norm, y, x));
    QV_TRY(run_router(op, rules, block, rows, x, logits));
    const qv_choose_experts_args routing = {
        rules->dtype, rows, experts, top_k, rules->normalizes_routing, logits, indices, weights};
    QV_TRY(QV_DISPATCH(op, choose_experts, &routing));
    const qv_experts_pass pass = {
        .choices = {rows, top_k, experts, indices, weights, .weights_dtype = QV_F32},
        .gate_up.weight = block->up.weight,
        .down.weight = block->down.weight,
        .options = rules->int8,
        .dtype = rules->dtype,
        .x = x,
        .residual = y,
        .y = y};
    return qv_run_experts(op, &pass);
}

qv_status qv_run_decoder_block(qv_operation *op, const qv_block_rules *rules, const qv_block *block,
                               const qv_batch *batch, qv_block_cache cache,
                               const qv_last_rows *only, const void *x, void *y) {
    const int64_t rows = only ? only->count : batch->rows;
    const size_t held = op->scratch_held;
    QV_TRY(add_causal_attention(op, rules, block, batch, cache, only, x, y));
    qv_release_temporaries(op, held);
    QV_TRY((block->router.weight.n > 0 ? add_experts : add_mlp)(op, rules, block, rows, y));
    qv_release_temporaries(op, held);
    return QV_OK;
}

qv_status qv_run_encoder_block(qv_operation *op, const qv_block_rules *rules, const qv_block *block,
                               const qv_batch *batch, void *x) {
    const int64_t rows = batch->rows;
    const size_t held = op->scratch_held;
    void *update = qv_temporary(op, rules->dtype, rows, rules->width);
    const size_t held_with_update = op->scratch_held;
    void *qkv = qv_temporary(op, rules->dtype, rows, block->qkv.weight.n);
    void *mixed = qv_temporary(op, rules->dtype, rows, block->out.weight.k);
    const qv_attention_args attention = qv_attention_of(rules, batch, qkv, mixed);
    QV_TRY(qv_run_projection(op, rules, rows, (qv_projection){&block->qkv, .x = x, .y = qkv}));
    QV_TRY(QV_DISPATCH(op, attention, &attention));
    QV_TRY(
        qv_run_projection(op, rules, rows, (qv_projection){&block->out, .x = mixed, .y = update}));
    QV_TRY(qv_run_layer_norm(op, rules, rows, &block->attention_norm, update, x));

    qv_release_temporaries(op, held_with_update);
    void *hidden = qv_temporary(op, rules->dtype, rows, rules->hidden);
    QV_TRY(qv_run_projection(
        op, rules, rows,
        (qv_projection){&block->up, .activation = rules->activation, .x = x, .y = hidden}));
    QV_TRY(qv_run_projection(op, rules, rows,
                             (qv_projection){&block->down, .x = hidden, .y = update}));
    QV_TRY(qv_run_layer_norm(op, rules, rows, &block->mlp_norm, update, x));
    qv_release_temporaries(op, held);
    return QV_OK;
}
