#include "models/training/loss_pass.h"

#include <string.h>

#include "backend/dropout_rule.h"
#include "blocks/training.h"
#include "ops/head_loss.h"

/* Past this many bytes of activations, running each block twice is the better trade. */
static int64_t most_saved_bytes(const qv_model *model) {
    if (qv_on_gpu(model->device)) return INT64_C(2) << 30;
    return sizeof(void *) < 8 ? INT64_C(192) << 20 : INT64_C(1) << 30;
}

/* The room for any block's activations, in words. It keeps the next block's aligned. */
static int64_t saved_words(const qv_model *model, int64_t rows) {
    enum { UNIT = QV_SCRATCH_ALIGNMENT / 4 };
    int64_t most = 0;
    for (int32_t i = 0; i < model->config.layers; i++) {
        const int64_t words = qv_saved_words(&model->rules, &model->blocks[i], rows);
        if (words > most) most = words;
    }
    return qv_divide_up(most, UNIT) * UNIT;
}

/* One chunk's way through the model. */
typedef struct chunk_run {
    const qv_loss_pass *pass;
    size_t index;
    int32_t first_trained; /* the first block with an adapter; past the last without gradients */
    void *inputs;          /* of each block from that one on, and then the last block's output */
    void *saved;           /* NULL: the backward pass recomputes */
    int64_t words;         /* of each block there */
} chunk_run;

/* A block with its own copy of the parts, whose dropout is the chunk's. */
typedef struct trained_block {
    qv_block block;
    qv_linear_part parts[QV_BLOCK_LAYERS];
} trained_block;

static int32_t first_trained_block(const qv_loss_pass *pass) {
    const size_t total = (size_t)pass->model->config.layers * QV_BLOCK_LAYERS;
    size_t part = pass->parts ? 0 : total;
    while (part < total && !pass->parts[part].lora.a) part++;
    return (int32_t)(part / QV_BLOCK_LAYERS);
}

/* The rows that go into a block. Before the first trained one, two matrices take turns. */
static void *input_of(const chunk_run *run, int32_t layer) {
    const qv_block_rules *rules = &run->pass->model->rules;
    const int32_t kept = layer - run->first_trained, place = kept < 0 ? kept & 1 : kept;
    return qv_advanced(run->inputs, rules->dtype,
                       place * run->pass->chunks[run->index].batch.rows * rules->width);
}

static qv_block_pass pass_through(const chunk_run *run, int32_t layer, trained_block *room) {
    const qv_model *model = run->pass->model;
    const qv_batch *batch = &run->pass->chunks[run->index].batch;
    qv_block_pass pass = {&model->rules, &model->blocks[layer], batch, input_of(run, layer), NULL};
    if (layer < run->first_trained) return pass;
    room->block = *pass.block;
    memcpy(room->parts, run->pass->parts + (size_t)layer * QV_BLOCK_LAYERS, sizeof room->parts);
    for (int i = 0; i < QV_BLOCK_LAYERS; i++)
        room->parts[i].lora.seed = qv_branch_seed(room->parts[i].lora.seed, run->index);
    qv_attach_parts(&room->block, room->parts);
    pass.block = &room->block;
    const int64_t before = (layer - run->first_trained) * run->words;
    if (run->saved) pass.saved = qv_advanced(run->saved, QV_I32, before);
    return pass;
}

/* Writes the losses from the last block's output x, and for gradients replaces x by its own. Only
 * the rows that count go through the head. */
static qv_status run_head(qv_operation *op, const qv_loss_pass *pass, const qv_loss_chunk *chunk,
                          void *x) {
    const qv_model *model = pass->model;
    const qv_block_rules *rules = &model->rules;
    const int64_t rows = chunk->counted;
    const size_t held = op->scratch_held;
    void *picked = qv_temporary(op, rules->dtype, rows, rules->width);
    void *normed = qv_temporary(op, rules->dtype, rows, rules->width);
    void *grad = pass->parts ? qv_temporary(op, rules->dtype, rows, rules->width) : NULL;
    qv_embedding_args pick = {rules->dtype, rows, chunk->batch.rows, rules->width, chunk->picked, x,
                              picked};
    qv_head_loss_job head = {
        {model->head.weight, rules->dtype, rows, rules->int8, qv_dense_defaults()},
        qv_head_loss_defaults(),
        normed,
        chunk->targets,
        chunk->losses,
        grad};
    head.options.grad_scale = pass->grad_scale;
    QV_TRY(QV_DISPATCH(op, embedding, &pick));
    QV_TRY(qv_run_rms_norm(op, rules, rows, &model->norm, picked, normed));
    QV_TRY(qv_run_head_loss(op, &head));
    if (grad) {
        QV_TRY(qv_run_rms_norm_backward(op, rules, rows, &model->norm, picked, grad, NULL, grad));
        pick.source = grad;
        pick.destination = x;
        QV_TRY(QV_DISPATCH(op, embedding_backward, &pick));
    }
    qv_release_temporaries(op, held);
    return QV_OK;
}

static qv_status run_chunk(qv_operation *op, const qv_loss_pass *pass, size_t index) {
    const qv_model *model = pass->model;
    const qv_block_rules *rules = &model->rules;
    const qv_loss_chunk *chunk = &pass->chunks[index];
    const int32_t layers = model->config.layers, first = first_trained_block(pass);
    const int64_t rows = chunk->batch.rows, words = saved_words(model, rows);
    const bool saves = pass->recompute == QV_RECOMPUTE_AUTO
                           ? 4 * words * (layers - first) <= most_saved_bytes(model)
                           : pass->recompute == QV_RECOMPUTE_NEVER;
    const size_t held = op->scratch_held;
    chunk_run run = {pass, index, first, NULL, NULL, words};
    run.inputs = qv_temporary(op, rules->dtype, first < layers ? layers - first + 1 : 2,
                              rows * rules->width);
    if (saves) run.saved = qv_temporary(op, QV_I32, layers - first, words);
    trained_block room;

    QV_TRY(qv_run_decode(op, &(qv_decoding){model->tokens.weight, rows, chunk->batch.ids,
                                            rules->dtype, input_of(&run, 0)}));
    for (int32_t i = 0; i < layers; i++)
        QV_TRY(qv_run_block_forward(op, pass_through(&run, i, &room), input_of(&run, i + 1)));
    void *grad = input_of(&run, layers);
    QV_TRY(run_head(op, pass, chunk, grad));
    for (int32_t i = layers - 1; i >= first; i--)
        QV_TRY(qv_run_block_backward(op, pass_through(&run, i, &room), grad,
                                     i > first ? grad : NULL, pass->accumulate || index > 0));
    qv_release_temporaries(op, held);
    return QV_OK;
}

qv_status qv_run_loss(qv_operation *op, const void *loss_pass) {
    const qv_loss_pass *pass = loss_pass;
    for (size_t i = 0; i < pass->chunk_count; i++) QV_TRY(run_chunk(op, pass, i));
    const bool clears = pass->parts && pass->chunk_count == 0 && !pass->accumulate;
    for (int32_t i = 0; clears && i < pass->model->config.layers * QV_BLOCK_LAYERS; i++)
        QV_TRY(qv_run_zero_gradients(op, &pass->parts[i]));
    return QV_OK;
}
