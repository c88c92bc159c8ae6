/* Fine-tuning a decoder: a model can hold one LoRA adapter, in PEFT's files, and every job on the
 * model then applies it. Step its parameters with qv_optimizer_step, between jobs.
 *
 * Adding, loading, removing and merging change the model. Each is refused while another thread's
 * call is using it, and a job that began before the change fails at its next step.
 */
#ifndef QUAVER_ADAPTER_H
#define QUAVER_ADAPTER_H

#include "quaver/model.h"

#define QV_ADAPTER_CONFIG_FILE "adapter_config.json"
#define QV_ADAPTER_WEIGHTS_FILE "adapter_model.safetensors"

typedef struct qv_adapter_options {
    size_t size;
    int32_t rank;
    float alpha;   /* the adapter's output is multiplied by alpha / rank */
    float dropout; /* of its input, while gradients are taken */
    uint64_t seed; /* of A's first values, and of dropout */
    /* The layers to adapt, each by its name's end, as "q_proj" or "layers.0.mlp.up_proj". None
     * means every linear layer of the blocks. */
    size_t target_count;
    const char *const *targets;
    const char *base_model; /* optional: the name by which PEFT finds the model */
} qv_adapter_options;

static inline qv_adapter_options qv_adapter_defaults(void) {
    qv_adapter_options options = {sizeof options, 8, 16.0f, 0.0f, 0, 0, NULL, NULL};
    return options;
}

/* Adds an adapter that changes no output yet: A is random, and B zero. Refused if there is one. */
QV_API qv_status qv_model_add_adapter(qv_context *context, qv_model *model,
                                      const qv_adapter_options *options);

/* Adds the adapter in a folder of PEFT's. If the model has one of the same layers and ranks, the
 * values go into its tensors, so an optimizer over them goes on working; any other is refused. So
 * is whatever the files ask for that isn't implemented, by name. A failure changes nothing. */
QV_API qv_status qv_model_load_adapter(qv_context *context, qv_model *model, const char *folder);

/* For loading without a file system: qv_model_load_adapter, given the bytes of the config file and
 * the opened weights file. The model keeps neither. */
QV_API qv_status qv_model_read_adapter(qv_context *context, qv_model *model, const void *config,
                                       size_t config_bytes, const qv_file *weights);

/* Writes PEFT's two files into a folder, made if need be. It refuses a model's folder. */
QV_API qv_status qv_model_save_adapter(qv_context *context, const qv_model *model,
                                       const char *folder);

/* For saving without a file system: lists the tensors of the adapter's weights file. */
QV_API qv_status qv_writer_add_adapter(qv_writer *writer, const qv_model *model);

/* The text of the adapter's config file, valid until the model changes; NULL without an adapter. */
QV_API const char *qv_model_adapter_config(const qv_model *model);

/* Adds the adapter's products to the weights, in their own format, and removes it. Codes are
 * rounded as qv_weight_quantize_into rounds a change, so that small ones last. A failure changes
 * nothing. */
QV_API qv_status qv_model_merge_adapter(qv_context *context, qv_model *model);

/* Drops the adapter, if there is one. */
QV_API qv_status qv_model_remove_adapter(qv_model *model);

/* The adapter's parameter number `index`, an f32 matrix on the model's device, or NULL past the
 * last. `name` (optional) gets its name in the weights file. Both are the model's until the adapter
 * is removed or merged; a view of the tensor keeps its memory for longer. */
QV_API qv_tensor *qv_model_parameter(const qv_model *model, size_t index, const char **name);

typedef enum qv_recompute {
    QV_RECOMPUTE_AUTO = 0, /* where keeping every block's activations would take much memory */
    QV_RECOMPUTE_NEVER,
    QV_RECOMPUTE_ALWAYS /* the backward pass runs each block again, to the same bits */
} qv_recompute;

typedef struct qv_loss_options {
    size_t size;
    /* Optional, one for each id of the batch: whether predicting it counts. For a chat, mark the
     * replies. A sequence's first id never counts. */
    const uint8_t *counted;
    /* What the summed loss is divided by; 0: the number of ids that count. To make one step of
     * several batches, give their total, and set `accumulate` from the second on. */
    int64_t divisor;
    bool accumulate; /* add to `gradients` */
    qv_recompute recompute;
    int32_t chunk_tokens; /* sequences go through together up to this many ids; 0: by the device */
} qv_loss_options;

static inline qv_loss_options qv_loss_defaults(void) {
    qv_loss_options options = {sizeof options, NULL, 0, false, QV_RECOMPUTE_AUTO, 0};
    return options;
}

typedef struct qv_loss {
    size_t size;         /* set by the caller */
    double value;        /* the sum of -log p(id | the ids before it), over the divisor */
    int64_t token_count; /* the ids in that sum */
} qv_loss;

/* Fills `loss` for a batch, without dropout. It needs no adapter. If no id counts, it is refused
 * unless a divisor is given. */
QV_API qv_status qv_model_loss(qv_context *context, const qv_model *model, qv_id_lists batch,
                               const qv_loss_options *options, qv_loss *loss);

/* Fills `loss` for a batch, with dropout, and writes its gradients. The caller makes those: one
 * packed tensor like each parameter, in the order of qv_model_parameter.
 * The same calls give the same bits, also after saving and loading the adapter in between. */
QV_API qv_status qv_model_loss_with_grad(qv_context *context, qv_model *model, qv_id_lists batch,
                                         const qv_loss_options *options, qv_loss *loss,
                                         qv_tensor *const *gradients, size_t gradient_count);

#endif
