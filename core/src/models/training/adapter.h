/* The inside of a model's adapter. */
#ifndef QV_CORE_MODELS_TRAINING_ADAPTER_H
#define QV_CORE_MODELS_TRAINING_ADAPTER_H

#include "models/model.h"

enum { QV_MAX_RANK_OF_ADAPTER = 4096 };

/* A matrix A or B. */
typedef struct qv_adapter_matrix {
    qv_tensor *tensor;
    size_t part; /* the index of the layer that it adapts */
    char name[112];
} qv_adapter_matrix;

struct qv_adapter {
    qv_linear_part *parts;       /* QV_BLOCK_LAYERS for each block, without dropout or gradients */
    qv_adapter_matrix *matrices; /* each A before its B */
    size_t matrix_count;
    float dropout;
    _Atomic uint64_t draws; /* dropout's next seed */
    qv_builder config;
};

/* Refuses a model that can have no adapter or loss: an encoder, or one with experts. */
qv_status qv_expect_trainable(const qv_context *context, const qv_model *model);

/* An adapter of no layer yet, for a model that can have one. It is freed in any case. */
qv_status qv_new_adapter(const qv_context *context, const qv_model *model, qv_adapter **adapter);
void qv_free_adapter(qv_adapter *adapter);

static inline size_t qv_part_total(const qv_model *model) {
    return (size_t)model->config.layers * QV_BLOCK_LAYERS;
}

const qv_module *qv_part_module(const qv_model *model, size_t part);

/* The layer's name in transformers, as "model.layers.0.mlp.up_proj". */
qv_text qv_part_name(const qv_model *model, size_t part);

/* The name of its A or its B in PEFT's file. */
qv_text qv_matrix_name(const qv_model *model, size_t part, bool is_b);

/* Whether `target` is the name, or what follows one of its dots. */
bool qv_is_target(const char *name, const char *target);

/* Gives a layer, after those before it, its two matrices of zeros. */
qv_status qv_adapt_part(qv_context *context, const qv_model *model, size_t part, int32_t rank,
                        float scale, qv_adapter *adapter);

/* Replaces the model's adapter, which is freed, by another or by NULL. */
void qv_install_adapter(qv_model *model, qv_adapter *adapter);

/* Ends a change that made an adapter with `status`: installs it, or after a failure frees it. */
qv_status qv_finish_adapter(qv_model *model, qv_adapter **adapter, qv_status status);

qv_status qv_expect_adapter(const qv_model *model);

/* What the adapter's values are now: the caller's optimizer writes them unseen. */
typedef struct qv_adapter_summary {
    uint64_t fingerprint;                /* changes with any of them; 0 without an adapter */
    const qv_adapter_matrix *non_finite; /* the first with a NaN or an infinity, or NULL */
} qv_adapter_summary;

/* Waits for the model's device, if it has an adapter. */
qv_status qv_summarize_adapter(qv_context *context, const qv_model *model,
                               qv_adapter_summary *summary);

#endif
