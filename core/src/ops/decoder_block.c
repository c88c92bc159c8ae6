/* The decoder block over a caller's tensors: its checks, and joining the layers that can be. */
#include <inttypes.h>

#include "backend/dropout_rule.h"
#include "blocks/training.h"
#include "ops/attention.h"
#include "ops/lora.h"
#include "options.h"

enum { Q, K, V, OUT, GATE, UP, DOWN };

/* A layer has its weight's parts, a bias, and an adapter's two matrices with their gradients. */
enum { MOST_OPERANDS = QV_MAX_OP_ARGUMENTS + QV_BLOCK_LAYERS * (QV_MAX_WEIGHT_PARTS + 5) };

/* What the two passes are both given. */
typedef struct block_inputs {
    const qv_tensor *x;
    const qv_block_layer *layers;
    size_t layer_count;
    const qv_tensor *attention_norm, *mlp_norm, *q_norm, *k_norm;
    const qv_tensor *positions, *frequencies, *sequences;
    const qv_block_options *options;
    bool is_backward;
} block_inputs;

typedef struct block_job {
    qv_block_rules rules;
    qv_linear_part parts[QV_BLOCK_LAYERS];
    qv_block block;
    qv_batch batch;
    qv_block_cache cache;
    bool joins;
    const void *x, *grad_y;
    void *y, *grad_x, *saved;
    qv_operand operands[MOST_OPERANDS];
} block_job;

/* The sizes of a layer that those before it decide. */
static void expected_sizes(const block_job *job, int place, int64_t *n, int64_t *k) {
    const qv_linear_part *parts = job->parts;
    const int64_t width = job->rules.width;
    *n = place == OUT || place == DOWN ? width
         : place == V || place == UP   ? parts[place - 1].weight.n
                                       : QV_ANY;
    *k = place == OUT ? parts[Q].weight.n : place == DOWN ? parts[GATE].weight.n : width;
}

static qv_status add_layer(qv_operation *op, const block_inputs *given, int place, uint64_t seed,
                           block_job *job) {
    qv_linear_part *part = &job->parts[place];
    qv_block_layer layer = {.size = sizeof layer};
    int64_t n, k;
    QV_TRY(qv_read_struct("layer",
                          (const char *)given->layers + (size_t)place * given->layers->size, &layer,
                          sizeof layer));
    expected_sizes(job, place, &n, &k);
    QV_TRY(qv_add_adapted_layer(op, &layer, n, k, part));
    if (part->weight.n == 0) return QV_FAIL(QV_ERROR_SHAPE, "its weight has no rows");
    part->lora.seed = qv_branch_seed(qv_branch_seed(seed, part->lora.seed), (uint64_t)place);
    QV_TRY(qv_input(op, "bias", layer.bias, qv_like(given->attention_norm) | QV_OPTIONAL,
                    qv_vector(part->weight.n), (void *)&part->bias));
    return given->is_backward ? qv_add_adapter_gradients(op, &layer, part) : QV_OK;
}

static qv_status add_layers(qv_operation *op, const block_inputs *given, uint64_t seed,
                            block_job *job) {
    static const char *const names[] = {"q", "k", "v", "out", "gate", "up", "down"};
    if (given->layer_count != QV_BLOCK_LAYERS)
        return QV_FAIL(QV_ERROR_ARGUMENT,
                       "there are %zu layers; expected q, k, v, out, gate, up and down",
                       given->layer_count);
    QV_TRY(qv_require("layers", given->layers));
    for (int place = 0; place < QV_BLOCK_LAYERS; place++) {
        op->entry = (size_t)place;
        const qv_status status = add_layer(op, given, place, seed, job);
        if (status != QV_OK) qv_prefix_error("layers[%d] (%s): ", place, names[place]);
        QV_TRY(status);
    }
    op->entry = QV_NO_ENTRY;
    return QV_OK;
}

static qv_status count_heads(block_job *job) {
    qv_block_rules *rules = &job->rules;
    const int64_t q = job->parts[Q].weight.n, k = job->parts[K].weight.n, size = rules->head_size;
    if (q % k != 0 || k % size != 0)
        return QV_FAIL(QV_ERROR_SHAPE,
                       "the layers q and k have %" PRId64 " and %" PRId64
                       " rows; expected whole heads of %" PRId64
                       ", twice the length of frequencies, and a multiple of k's in q",
                       q, k, size);
    rules->heads = q / size;
    rules->kv_heads = k / size;
    rules->hidden = job->parts[GATE].weight.n;
    return QV_OK;
}

static qv_status add_norms(qv_operation *op, const block_inputs *given, block_job *job) {
    const qv_pattern row = qv_vector(job->rules.width), head = qv_vector(job->rules.head_size);
    qv_block *block = &job->block;
    QV_TRY(qv_input(op, "attention_norm", given->attention_norm, QV_ANY_FLOAT, row,
                    (void *)&block->attention_norm.weight));
    const qv_accepted same = qv_like(given->attention_norm);
    job->rules.vector_dtype = given->attention_norm->dtype;
    QV_TRY(qv_input(op, "mlp_norm", given->mlp_norm, same, row, (void *)&block->mlp_norm.weight));
    QV_TRY(qv_input(op, "q_norm", given->q_norm, same | QV_OPTIONAL, head,
                    (void *)&block->q_norm.weight));
    return qv_input(op, "k_norm", given->k_norm, same | QV_OPTIONAL, head,
                    (void *)&block->k_norm.weight);
}

static qv_status add_rows(qv_operation *op, const block_inputs *given, block_job *job) {
    const qv_tensor *x = given->x;
    qv_batch *batch = &job->batch;
    QV_TRY(qv_input(op, "x", x, QV_ANY_FLOAT, qv_matrix(QV_ANY, QV_ANY), (void *)&job->x));
    QV_TRY(qv_check_row_count("x", x->shape[0]));
    if (x->shape[1] == 0) return QV_FAIL(QV_ERROR_SHAPE, "x has no columns");
    QV_TRY(qv_input(op, "positions", given->positions, QV_ONLY_I32, qv_one_per_row(x),
                    (void *)&batch->positions));
    QV_TRY(qv_input(op, "frequencies", given->frequencies, QV_ONLY_F32, qv_vector(QV_ANY),
                    (void *)&job->rules.frequencies));
    const int64_t pairs = given->frequencies->count;
    if (pairs < 1 || pairs > QV_MAX_HEAD_SIZE / 2)
        return QV_FAIL(QV_ERROR_SHAPE, "frequencies has %" PRId64 " values; expected 1 to %d",
                       pairs, QV_MAX_HEAD_SIZE / 2);
    QV_TRY(qv_input(op, "sequences", given->sequences, QV_ONLY_I32, qv_matrix(QV_ANY, 4),
                    (void *)&batch->sequences));
    job->rules.dtype = job->rules.cache_dtype = x->dtype;
    job->rules.width = x->shape[1];
    job->rules.head_size = 2 * pairs;
    batch->rows = batch->max_queries = batch->max_keys = x->shape[0];
    batch->sequence_count = given->sequences->shape[0];
    batch->has_gaps = true;
    return QV_OK;
}

static qv_status take_query_count(int32_t queries, qv_batch *batch) {
    QV_TRY(qv_check_amount("queries", queries));
    if (queries == 0) return QV_OK;
    if (batch->rows % queries != 0 || batch->rows / queries != batch->sequence_count)
        return QV_FAIL(QV_ERROR_SHAPE,
                       "x has %" PRId64 " rows; expected options.queries, %d, for each of %" PRId64
                       " sequences",
                       batch->rows, queries, batch->sequence_count);
    batch->max_queries = queries;
    batch->has_gaps = false;
    return QV_OK;
}

static qv_status begin(qv_operation *op, qv_context *context, const block_inputs *given,
                       block_job *job) {
    qv_block_options options = qv_block_defaults();
    QV_TRY(qv_begin(op, context));
    op->operands = job->operands;
    op->operand_room = MOST_OPERANDS;
    QV_TRY(qv_read_struct("options", given->options, &options, sizeof options));
    QV_TRY(qv_check_amount("eps", options.eps));
    QV_TRY(qv_check_amount("rope_factor", options.rope_factor));
    QV_TRY(qv_check_amount("window", options.window));
    job->rules.epsilon = options.eps;
    job->rules.rope_factor = options.rope_factor;
    job->rules.activation = QV_ACTIVATION_SWIGLU;
    job->block.window = options.window;
    job->joins = options.join;
    QV_TRY(add_rows(op, given, job));
    QV_TRY(take_query_count(options.queries, &job->batch));
    QV_TRY(add_norms(op, given, job));
    QV_TRY(add_layers(op, given, options.seed, job));
    return count_heads(job);
}

static qv_status add_saved(qv_operation *op, qv_access access, const qv_tensor *saved,
                           block_job *job) {
    qv_attach_parts(&job->block, job->parts);
    return qv_add_operand(op, access, "saved", saved, QV_ONLY_I32 | QV_OPTIONAL,
                          qv_vector(qv_saved_words(&job->rules, &job->block, job->batch.rows)),
                          (void *)&job->saved);
}

/* Whether `next` goes on where the weights and biases joined so far end, with the same options. */
static bool join(qv_dtype bias_dtype, const qv_linear_part *next, qv_block_linear *linear) {
    const qv_int8_options *ours = &linear->parts->int8, *theirs = &next->int8;
    const void *bias_end =
        linear->bias ? qv_advanced(linear->bias, bias_dtype, linear->weight.n) : NULL;
    const qv_bound_weight so_far = linear->weight;
    return next->bias == bias_end && ours->threshold == theirs->threshold &&
           ours->mode == theirs->mode && ours->backward == theirs->backward &&
           qv_join_weights(&so_far, &next->weight, &linear->weight);
}

/* For the body, which is the first to see where staged tensors are. Their addresses differ between
 * its two passes, so nothing is joined then. */
static qv_block assemble(const qv_operation *op, const block_job *job) {
    qv_block block = job->block;
    qv_attach_parts(&block, job->parts);
    for (int i = 0; i < QV_BLOCK_LINEARS; i++) {
        qv_block_linear *linear = qv_linear_of(&block, i);
        const qv_linear_part *parts = linear->parts;
        linear->weight = parts->weight;
        linear->bias = parts->bias;
        for (const qv_linear_part *next = parts + 1; next < parts + linear->part_count; next++) {
            if (job->joins && op->staged_count == 0 && linear->weight.format &&
                join(job->rules.vector_dtype, next, linear))
                continue;
            linear->weight =
                (qv_bound_weight){.n = linear->weight.n + next->weight.n, .k = next->weight.k};
        }
    }
    return block;
}

static qv_status run_forward(qv_operation *op, const void *args) {
    const block_job *job = args;
    const qv_block block = assemble(op, job);
    if (job->batch.rows == 0) return QV_OK;
    if (job->batch.slots)
        return qv_run_decoder_block(op, &job->rules, &block, &job->batch, job->cache, NULL, job->x,
                                    job->y);
    return qv_run_block_forward(
        op, (qv_block_pass){&job->rules, &block, &job->batch, job->x, job->saved}, job->y);
}

qv_status qv_decoder_block(qv_context *context, const qv_tensor *x, const qv_block_layer *layers,
                           size_t layer_count, const qv_tensor *attention_norm,
                           const qv_tensor *mlp_norm, const qv_tensor *q_norm,
                           const qv_tensor *k_norm, const qv_tensor *positions,
                           const qv_tensor *frequencies, const qv_tensor *sequences,
                           const qv_tensor *slots, const qv_block_options *options, qv_tensor *keys,
                           qv_tensor *values, qv_tensor *y, qv_tensor *saved) {
    const block_inputs given = {x,      layers,    layer_count, attention_norm, mlp_norm, q_norm,
                                k_norm, positions, frequencies, sequences,      options,  false};
    qv_operation op;
    block_job job = {0};
    QV_TRY(begin(&op, context, &given, &job));
    if (slots || keys || values) {
        QV_TRY(qv_expect_absent("saved", saved, "there is a cache"));
        QV_TRY(qv_input(&op, "slots", slots, QV_ONLY_I32, qv_one_per_row(x),
                        (void *)&job.batch.slots));
        QV_TRY(qv_require("keys", keys));
        QV_TRY(qv_add_cache(&op, x, job.rules.kv_heads, job.rules.head_size, keys, values,
                            &job.cache.keys, &job.cache.values));
        job.rules.cache_dtype = keys->dtype;
        job.batch.max_keys = job.cache.rows = keys->shape[0];
        QV_TRY(qv_check_row_count("keys", job.cache.rows));
    }
    QV_TRY(qv_output(&op, "y", y, qv_like(x), qv_shape_of(x), (void *)&job.y));
    QV_TRY(add_saved(&op, QV_WRITE, saved, &job));
    return qv_run(&op, run_forward, &job);
}

static qv_status run_backward(qv_operation *op, const void *args) {
    const block_job *job = args;
    const qv_block block = assemble(op, job);
    const qv_block_pass pass = {&job->rules, &block, &job->batch, job->x, job->saved};
    if (job->batch.rows > 0)
        return qv_run_block_backward(op, pass, job->grad_y, job->grad_x, false);
    for (int i = 0; i < QV_BLOCK_LAYERS; i++) QV_TRY(qv_run_zero_gradients(op, &job->parts[i]));
    return QV_OK;
}

qv_status qv_decoder_block_backward(qv_context *context, const qv_tensor *grad_y,
                                    const qv_tensor *x, const qv_block_layer *layers,
                                    size_t layer_count, const qv_tensor *attention_norm,
                                    const qv_tensor *mlp_norm, const qv_tensor *q_norm,
                                    const qv_tensor *k_norm, const qv_tensor *positions,
                                    const qv_tensor *frequencies, const qv_tensor *sequences,
                                    const qv_tensor *saved, const qv_block_options *options,
                                    qv_tensor *grad_x) {
    const block_inputs given = {x,      layers,    layer_count, attention_norm, mlp_norm, q_norm,
                                k_norm, positions, frequencies, sequences,      options,  true};
    qv_operation op;
    block_job job = {0};
    QV_TRY(begin(&op, context, &given, &job));
    QV_TRY(qv_input(&op, "grad_y", grad_y, qv_like(x), qv_shape_of(x), (void *)&job.grad_y));
    QV_TRY(add_saved(&op, QV_READ, saved, &job));
    QV_TRY(qv_output(&op, "grad_x", grad_x, qv_like(x) | QV_OPTIONAL, qv_shape_of(x),
                     (void *)&job.grad_x));
    return qv_run(&op, run_backward, &job);
}
