#include "model.h"

#include <math.h>
#include <stdlib.h>

#include "support.h"

#define ACTIVATION QV_ACTIVATION_GELU_APPROX

enum { WARMUP_SHARE = 20 };

static const struct {
    int32_t rank;
    int64_t shape[2];
    double deviation; /* of the initial values */
} parameters[PARAMETER_COUNT] = {
    [TABLE] = {2, {VOCABULARY, EMBEDDING_WIDTH}, 0.5},
    [WEIGHT1] = {2, {HIDDEN_WIDTH, INPUT_WIDTH}, 0.07},
    [BIAS1] = {1, {HIDDEN_WIDTH}, 0.02},
    [WEIGHT2] = {2, {VOCABULARY, HIDDEN_WIDTH}, 0.05},
    [BIAS2] = {1, {VOCABULARY}, 0.02},
};

static qv_tensor *new_tensor(const model *self, qv_dtype dtype, int32_t rank,
                             const int64_t *shape) {
    qv_tensor *tensor;
    must(qv_tensor_create(self->context, dtype, rank, shape, &tensor));
    return tensor;
}

static qv_tensor *new_matrix(const model *self, qv_dtype dtype, int64_t rows, int64_t columns) {
    return new_tensor(self, dtype, 2, (int64_t[]){rows, columns});
}

/* Makes [rows, WINDOW, EMBEDDING_WIDTH] and a view of it as [rows, INPUT_WIDTH]. */
static void new_embeddings(const model *self, int64_t rows, qv_tensor **tensor, qv_tensor **view) {
    *tensor = new_tensor(self, QV_F32, 3, (int64_t[]){rows, WINDOW, EMBEDDING_WIDTH});
    must(qv_tensor_view(*tensor, 0, 2, (int64_t[]){rows, INPUT_WIDTH}, NULL, view));
}

static activations new_activations(const model *self, int64_t rows) {
    activations made = {.windows = new_matrix(self, QV_I32, rows, WINDOW),
                        .logits = new_matrix(self, QV_F32, rows, VOCABULARY)};
    new_embeddings(self, rows, &made.embedded, &made.x);
    return made;
}

static void destroy_activations(const activations *pass) {
    qv_tensor_destroy(pass->windows);
    qv_tensor_destroy(pass->embedded);
    qv_tensor_destroy(pass->x);
    qv_tensor_destroy(pass->logits);
}

static void randomize(model *self, qv_tensor *tensor, double deviation) {
    const size_t bytes = tensor_bytes(tensor);
    float *values = allocate(bytes / sizeof *values, sizeof *values);
    for (size_t i = 0; i < bytes / sizeof *values; i++)
        values[i] = (float)((next_random(&self->random) - 0.5) * sqrt(12) * deviation);
    must(qv_tensor_write(self->context, values, bytes, tensor));
    free(values);
}

model *model_create(qv_context *context, const qv_optimizer_options *optimizer, int state_bits,
                    uint64_t seed) {
    model *self = allocate(1, sizeof *self);
    self->context = context;
    self->random = seed;
    self->optimizer = *optimizer;

    qv_optimizer_state_options state = qv_optimizer_state_defaults();
    state.bits = state_bits;
    for (int i = 0; i < PARAMETER_COUNT; i++) {
        self->grads[i] = new_tensor(self, QV_F32, parameters[i].rank, parameters[i].shape);
        self->entries[i] = (qv_optimizer_entry){
            .size = sizeof(qv_optimizer_entry),
            .options = &self->optimizer,
            .param = new_tensor(self, QV_F32, parameters[i].rank, parameters[i].shape),
            .grad = self->grads[i],
        };
        randomize(self, self->entries[i].param, parameters[i].deviation);
        must(qv_optimizer_state_create(context, &state, &self->entries[i]));
    }

    self->batch = new_activations(self, BATCH);
    self->single = new_activations(self, 1);
    self->targets = new_tensor(self, QV_I32, 1, (int64_t[]){BATCH});
    self->loss = new_tensor(self, QV_F32, 0, NULL);
    self->saved = new_matrix(self, QV_F32, BATCH, HIDDEN_WIDTH);
    self->hidden = new_matrix(self, QV_F32, BATCH, HIDDEN_WIDTH);
    self->grad_logits = new_matrix(self, QV_F32, BATCH, VOCABULARY);
    new_embeddings(self, BATCH, &self->grad_embedded, &self->grad_x);
    return self;
}

void model_destroy(model *self) {
    for (int i = 0; i < PARAMETER_COUNT; i++) {
        qv_optimizer_state_destroy(&self->entries[i]);
        qv_tensor_destroy(self->entries[i].param);
        qv_tensor_destroy(self->grads[i]);
    }
    qv_int8_weight_destroy(self->int8_weight1);
    qv_int8_weight_destroy(self->int8_weight2);
    destroy_activations(&self->batch);
    destroy_activations(&self->single);
    qv_tensor *const rest[] = {self->targets,     self->loss,          self->saved, self->hidden,
                               self->grad_logits, self->grad_embedded, self->grad_x};
    for (size_t i = 0; i < sizeof rest / sizeof *rest; i++) qv_tensor_destroy(rest[i]);
    free(self);
}

double decayed_rate(double peak, int step, int steps) {
    const double warmup = fmin(1, (step + 1.0) * WARMUP_SHARE / steps);
    return peak * warmup * (1 + cos(acos(-1) * step / steps)) / 2;
}

static const qv_tensor *parameter(const model *self, int index) {
    return self->entries[index].param;
}

static qv_dense_options mlp_options(void) {
    qv_dense_options options = qv_dense_defaults();
    options.activation = ACTIVATION;
    return options;
}

/* `saved` and `hidden` are for a backward pass, and optional. */
static void forward(const model *self, const activations *pass, precision in, qv_tensor *saved,
                    qv_tensor *hidden) {
    must(qv_embedding(self->context, parameter(self, TABLE), pass->windows, pass->embedded));
    if (in == IN_INT8) {
        qv_int8_options options = qv_int8_defaults();
        options.activation = ACTIVATION;
        must(qv_int8_mlp(self->context, pass->x, self->int8_weight1, parameter(self, BIAS1),
                         self->int8_weight2, parameter(self, BIAS2), &options, pass->logits,
                         saved));
    } else {
        const qv_dense_options options = mlp_options();
        must(qv_mlp(self->context, pass->x, parameter(self, WEIGHT1), parameter(self, BIAS1),
                    parameter(self, WEIGHT2), parameter(self, BIAS2), &options, pass->logits, saved,
                    hidden));
    }
}

/* A batch of fewer than BATCH examples is filled up with rows that the loss ignores. */
static void load_batch(const model *self, const uint8_t *text, const size_t *positions,
                       size_t count) {
    int32_t windows[BATCH][WINDOW];
    int32_t targets[BATCH];
    for (size_t row = 0; row < BATCH; row++) {
        const uint8_t *next = text + positions[row % count];
        for (int i = 0; i < WINDOW; i++) windows[row][i] = next[i - WINDOW];
        targets[row] = row < count ? *next : qv_cross_entropy_defaults().ignore_index;
    }
    must(qv_tensor_write(self->context, windows, sizeof windows, self->batch.windows));
    must(qv_tensor_write(self->context, targets, sizeof targets, self->targets));
}

void model_train_step(model *self, const example_set *examples, double rate) {
    qv_context *context = self->context;
    const activations *pass = &self->batch;
    const qv_dense_options options = mlp_options();
    qv_tensor **grads = self->grads;
    size_t positions[BATCH];
    for (int i = 0; i < BATCH; i++)
        positions[i] =
            examples->positions[(size_t)(next_random(&self->random) * (double)examples->count)];
    load_batch(self, examples->text, positions, BATCH);

    forward(self, pass, IN_FLOAT, self->saved, self->hidden);
    must(qv_cross_entropy(context, pass->logits, self->targets, NULL, self->loss,
                          self->grad_logits));
    must(qv_mlp_backward(context, self->grad_logits, pass->x, parameter(self, WEIGHT1),
                         parameter(self, BIAS1), parameter(self, WEIGHT2), self->saved,
                         self->hidden, &options, self->grad_x, grads[WEIGHT1], grads[BIAS1],
                         grads[WEIGHT2], grads[BIAS2]));
    must(qv_embedding_backward(context, self->grad_embedded, pass->windows, grads[TABLE]));
    self->optimizer.lr = rate;
    must(qv_optimizer_step(context, self->entries, PARAMETER_COUNT, NULL));
}

void model_quantize(model *self) {
    qv_int8_weight_destroy(self->int8_weight1);
    qv_int8_weight_destroy(self->int8_weight2);
    must(qv_int8_weight_quantize(self->context, parameter(self, WEIGHT1), &self->int8_weight1));
    must(qv_int8_weight_quantize(self->context, parameter(self, WEIGHT2), &self->int8_weight2));
}

double model_loss(model *self, const example_set *examples, precision in) {
    double total = 0;
    for (size_t start = 0; start < examples->count; start += BATCH) {
        const size_t count = examples->count - start < BATCH ? examples->count - start : BATCH;
        float loss;
        load_batch(self, examples->text, examples->positions + start, count);
        forward(self, &self->batch, in, NULL, NULL);
        must(qv_cross_entropy(self->context, self->batch.logits, self->targets, NULL, self->loss,
                              NULL));
        must(qv_tensor_read(self->context, self->loss, &loss, sizeof loss));
        total += (double)loss * (double)count;
    }
    return total / (double)examples->count;
}

void model_predict(model *self, const uint8_t window[WINDOW], precision in,
                   float logits[VOCABULARY]) {
    int32_t indices[WINDOW];
    for (int i = 0; i < WINDOW; i++) indices[i] = window[i];
    must(qv_tensor_write(self->context, indices, sizeof indices, self->single.windows));
    forward(self, &self->single, in, NULL, NULL);
    must(qv_tensor_read(self->context, self->single.logits, logits, VOCABULARY * sizeof *logits));
}
