/* A byte-level language model: the embeddings of a window of bytes, side by side, go through an
 * MLP whose outputs are the next byte's logits. It runs wherever its context does. */
#ifndef LANGUAGE_MODEL_MODEL_H
#define LANGUAGE_MODEL_MODEL_H

#include <quaver/quaver.h>

#include "corpus.h"

enum {
    EMBEDDING_WIDTH = 24,
    INPUT_WIDTH = WINDOW * EMBEDDING_WIDTH,
    HIDDEN_WIDTH = 384,
    BATCH = 128
};

enum { TABLE, WEIGHT1, BIAS1, WEIGHT2, BIAS2, PARAMETER_COUNT };

typedef enum precision { IN_FLOAT, IN_INT8 } precision;

/* What a forward pass over some number of windows reads and writes. */
typedef struct activations {
    qv_tensor *windows, *embedded;
    qv_tensor *x; /* a view of `embedded` with one row a window */
    qv_tensor *logits;
} activations;

typedef struct model {
    qv_context *context;
    uint64_t random; /* decides the initial weights and the batches */
    qv_optimizer_options optimizer;
    qv_optimizer_entry entries[PARAMETER_COUNT]; /* each parameter with its state */
    qv_tensor *grads[PARAMETER_COUNT];
    qv_int8_weight *int8_weight1, *int8_weight2;
    activations batch, single;
    qv_tensor *targets, *loss, *saved, *hidden, *grad_logits, *grad_embedded, *grad_x;
} model;

/* `state_bits` is 8 or 32. Equal seeds give equal initial weights and batches. */
model *model_create(qv_context *context, const qv_optimizer_options *optimizer, int state_bits,
                    uint64_t seed);
void model_destroy(model *self);

/* The rate at `step` of `steps`: a short warm-up to `peak`, then a cosine down to 0. */
double decayed_rate(double peak, int step, int steps);

/* One optimizer step on a random batch. */
void model_train_step(model *self, const example_set *examples, double rate);

/* Makes the int8 weights from the present float ones. */
void model_quantize(model *self);

/* The mean loss in nats a byte. */
double model_loss(model *self, const example_set *examples, precision in);

/* The logits of the byte that follows `window`. */
void model_predict(model *self, const uint8_t window[WINDOW], precision in,
                   float logits[VOCABULARY]);

#endif
