/* A batch's loss and gradients: the checks, and cutting the batch into chunks. */
#include <stdlib.h>

#include "backend/dropout_rule.h"
#include "models/running/inference.h"
#include "models/training/adapter.h"
#include "models/training/loss_pass.h"
#include "options.h"

static const char *const recompute_names[] = {"auto", "never", "always", NULL};

/* The arrays of all chunks lie in one table, written on the host and sent in one piece. */
typedef struct table {
    qv_sequence *sequences;
    int32_t *ids, *positions, *picked, *targets;
    float *losses;
} table;

typedef struct loss_call {
    const qv_model *model;
    qv_id_lists batch;
    qv_loss_options options;
    int64_t sequences, rows, counted; /* without what follows a sequence's last counted id */
    int32_t *host;
    qv_tensor *device;
    qv_loss_chunk *chunks;
    qv_linear_part *parts;
} loss_call;

static bool counts(const loss_call *call, size_t index) {
    return !call->options.counted || call->options.counted[index];
}

/* The rows that a sequence needs: one for each id before the last that counts. */
static int32_t rows_needed(const loss_call *call, size_t first, int32_t length) {
    int32_t rows = length - 1;
    while (rows > 0 && !counts(call, first + (size_t)rows)) rows--;
    return rows;
}

static void measure(loss_call *call) {
    for (size_t i = 0, first = 0; i < call->batch.count;
         first += (size_t)call->batch.lengths[i++]) {
        const int32_t rows = rows_needed(call, first, call->batch.lengths[i]);
        call->sequences += rows > 0;
        call->rows += rows;
        for (int32_t row = 1; row <= rows; row++)
            call->counted += counts(call, first + (size_t)row);
    }
}

static table table_at(const loss_call *call, int32_t *words) {
    int32_t *ids = words + 4 * call->sequences, *picked = ids + 2 * call->rows;
    return (table){(qv_sequence *)words,   ids,
                   ids + call->rows,       picked,
                   picked + call->counted, (float *)(picked + 2 * call->counted)};
}

/* Fills the host's table and the chunks, and gives their number. */
static size_t cut_into_chunks(const loss_call *call) {
    const table host = table_at(call, call->host), device = table_at(call, call->device->data);
    size_t count = 0;
    int64_t sequence = 0, row = 0, pick = 0;
    for (size_t i = 0, first = 0; i < call->batch.count;
         first += (size_t)call->batch.lengths[i++]) {
        const int32_t rows = rows_needed(call, first, call->batch.lengths[i]);
        if (rows == 0) continue;
        if (count == 0 || call->chunks[count - 1].batch.rows + rows > call->options.chunk_tokens)
            call->chunks[count++] = (qv_loss_chunk){{.ids = device.ids + row,
                                                     .positions = device.positions + row,
                                                     .sequences = device.sequences + sequence},
                                                    0,
                                                    device.picked + pick,
                                                    device.targets + pick,
                                                    device.losses + pick};
        qv_loss_chunk *chunk = &call->chunks[count - 1];
        qv_batch *batch = &chunk->batch;
        const int32_t start = (int32_t)batch->rows, *ids = call->batch.ids + first;
        host.sequences[sequence++] = (qv_sequence){start, rows, start, rows};
        for (int32_t position = 0; position < rows; position++, row++) {
            host.ids[row] = ids[position];
            host.positions[row] = position;
            if (!counts(call, first + (size_t)position + 1)) continue;
            host.picked[pick] = start + position;
            host.targets[pick++] = ids[position + 1];
            chunk->counted++;
        }
        batch->sequence_count++;
        batch->rows += rows;
        if (batch->max_keys < rows) batch->max_queries = batch->max_keys = rows;
    }
    return count;
}

/* A GPU's backward pass decodes each weight once a chunk, which needs many rows not to show. A
 * 32-bit address space, as in a browser, gets half a CPU's activations at a time. */
static int32_t default_chunk(const qv_model *model) {
    if (qv_on_gpu(model->device)) return 2048;
    return sizeof(void *) < 8 ? 256 : 512;
}

static qv_status read_options(const qv_model *model, const qv_loss_options *given,
                              qv_loss_options *options) {
    *options = qv_loss_defaults();
    QV_TRY(qv_read_struct("options", given, options, sizeof *options));
    QV_TRY(qv_check_amount("divisor", (double)options->divisor));
    QV_TRY(qv_check_amount("chunk_tokens", options->chunk_tokens));
    if (options->chunk_tokens == 0) options->chunk_tokens = default_chunk(model);
    return qv_check_choice("options.recompute", (int)options->recompute, recompute_names);
}

static qv_status check_gradient(const qv_adapter_matrix *matrix, const qv_tensor *gradient) {
    const qv_tensor *parameter = matrix->tensor;
    qv_text name = {""};
    qv_append(&name, "the gradient of %s", matrix->name);
    QV_TRY(qv_expect(name.chars, gradient, QV_ONLY_F32, qv_shape_of(parameter)));
    QV_TRY(qv_expect_writable(name.chars, gradient));
    if (!qv_computed_together(gradient->device, parameter->device))
        return QV_FAIL(QV_ERROR_DEVICE, "%s is on %s; expected %s", name.chars,
                       qv_device_text(gradient->device).chars,
                       qv_device_text(parameter->device).chars);
    if (gradient->packed && (gradient->high <= parameter->low || parameter->high <= gradient->low))
        return QV_OK;
    return QV_FAIL(QV_ERROR_ARGUMENT, "%s needs packed memory of its own", name.chars);
}

static qv_status add_gradients(loss_call *call, qv_tensor *const *gradients, size_t count) {
    const qv_adapter *adapter = call->model->adapter;
    const size_t total = qv_part_total(call->model);
    QV_TRY(qv_expect_adapter(call->model));
    if (count != adapter->matrix_count)
        return QV_FAIL(QV_ERROR_ARGUMENT, "there are %zu gradients; expected %zu, one a parameter",
                       count, adapter->matrix_count);
    QV_TRY(qv_require("gradients", (const void *)gradients));
    call->parts = malloc(total * sizeof *call->parts);
    if (!call->parts) return QV_FAIL(QV_ERROR_MEMORY, "no memory for the list of gradients");
    const uint64_t draws = atomic_load(&((qv_adapter *)adapter)->draws);
    for (size_t i = 0; i < total; i++) {
        call->parts[i] = adapter->parts[i];
        call->parts[i].lora.dropout = adapter->dropout;
        call->parts[i].lora.seed = qv_branch_seed(draws, i);
    }
    for (size_t i = 0; i < count; i++) {
        qv_linear_part *part = &call->parts[adapter->matrices[i].part];
        QV_TRY(check_gradient(&adapter->matrices[i], gradients[i]));
        *(i % 2 ? &part->grad_b : &part->grad_a) = gradients[i]->data;
    }
    return QV_OK;
}

/* What the summed loss's gradient is multiplied by. In f16, dividing by thousands of tokens would
 * leave mostly zeros, so there the adapters' own gradients are divided instead, in f32. */
static float scale_gradients(const loss_call *call, int64_t divisor) {
    if (call->model->rules.dtype != QV_F16) return (float)(1.0 / (double)divisor);
    for (size_t i = 0; call->parts && i < qv_part_total(call->model); i++)
        call->parts[i].loss_scale = (float)divisor;
    return 1;
}

static qv_status run(qv_context *context, loss_call *call, qv_loss *loss) {
    const qv_device device = call->model->device;
    measure(call);
    const int64_t divisor = call->options.divisor ? call->options.divisor : call->counted;
    if (divisor == 0)
        return QV_FAIL(QV_ERROR_ARGUMENT,
                       "no id of the batch counts towards the loss; a sequence's first never does");
    const int64_t words = 4 * call->sequences + 2 * call->rows + 3 * call->counted + 1;
    QV_TRY(qv_create_uninitialized(context, device, QV_I32, 1, &words, &call->device));
    call->host = calloc((size_t)words, sizeof *call->host);
    call->chunks = calloc((size_t)call->sequences + 1, sizeof *call->chunks);
    if (!call->host || !call->chunks) return QV_FAIL(QV_ERROR_MEMORY, "no memory for the batch");
    const qv_loss_pass pass = {call->model,
                               call->chunks,
                               cut_into_chunks(call),
                               call->parts,
                               scale_gradients(call, divisor),
                               call->options.accumulate,
                               call->options.recompute};
    float *losses = table_at(call, call->host).losses;
    QV_TRY(qv_transfer(context, device, call->host, call->device->data,
                       qv_packed_bytes(call->device), false));
    QV_TRY(qv_run_on(context, device, qv_run_loss, &pass));
    QV_TRY(qv_transfer(context, device, table_at(call, call->device->data).losses, losses,
                       (size_t)call->counted * sizeof *losses, true));
    qv_loss found = {.token_count = call->counted};
    for (int64_t i = 0; i < call->counted; i++) found.value += losses[i];
    found.value /= (double)divisor;
    if (call->parts) atomic_fetch_add(&call->model->adapter->draws, 1);
    return qv_write_struct("loss", loss, &found, sizeof found);
}

static qv_status begin(qv_context *context, const qv_loss_options *options, qv_loss *loss,
                       loss_call *call) {
    QV_TRY(qv_expect_trainable(context, call->model));
    QV_TRY(read_options(call->model, options, &call->options));
    QV_TRY(qv_write_struct("loss", loss, &(qv_loss){0}, sizeof *loss)); /* checks its size */
    return qv_check_input(call->model, call->batch, "sequence", 0);
}

/* Runs the call unless `status` is a failure, and cleans up. */
static qv_status finish(qv_context *context, loss_call *call, qv_status status, qv_loss *loss) {
    if (status == QV_OK) status = run(context, call, loss);
    qv_tensor_destroy(call->device);
    free(call->host);
    free(call->chunks);
    free(call->parts);
    qv_leave_model(call->model);
    return status;
}

qv_status qv_model_loss(qv_context *context, const qv_model *model, qv_id_lists batch,
                        const qv_loss_options *options, qv_loss *loss) {
    loss_call call = {.model = model, .batch = batch};
    QV_TRY(qv_enter_model(model));
    return finish(context, &call, begin(context, options, loss, &call), loss);
}

qv_status qv_model_loss_with_grad(qv_context *context, qv_model *model, qv_id_lists batch,
                                  const qv_loss_options *options, qv_loss *loss,
                                  qv_tensor *const *gradients, size_t gradient_count) {
    loss_call call = {.model = model, .batch = batch};
    QV_TRY(qv_enter_model(model));
    qv_status status = begin(context, options, loss, &call);
    if (status == QV_OK) status = add_gradients(&call, gradients, gradient_count);
    return finish(context, &call, status, loss);
}
