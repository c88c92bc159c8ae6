/* Whole models from Hugging Face folders: decoders (Llama, Mistral, SmolLM2, Qwen2, Qwen3), which
 * give logits and generate, and the BERT encoder, which embeds. They take and give token ids.
 *
 * qv_model_load, qv_model_generate, qv_model_logits and qv_model_embed each do a job in one call.
 * A qv_model_loader and a qv_inference do the same jobs in short steps that the caller drives, for
 * downloads, streaming and cancelling.
 *
 * A model lives on the device of the context that loaded it. Any context that reaches the model's
 * device can run it. Files that are malformed, or that ask for something that isn't implemented,
 * give QV_ERROR_FORMAT with the name of the file and of the key or tensor.
 */
#ifndef QUAVER_MODEL_H
#define QUAVER_MODEL_H

#include "quaver/writer.h"

/* Threads may share it. Only the calls of adapter.h change it. */
typedef struct qv_model qv_model;

typedef struct qv_model_options {
    size_t size;
    /* What the matrices are quantized to, embedding and head included: the name of a qv_format, or
     * "float". NULL means "int8_rotated". "nf4" and "fp4" leave those two float.
     * A checkpoint that is already quantized keeps its format and values. */
    const char *format;
} qv_model_options;

static inline qv_model_options qv_model_defaults(void) {
    qv_model_options options = {sizeof options, NULL};
    return options;
}

/* Loads a folder that holds config.json and safetensors, in one file or in shards, onto the
 * context's device. The model doesn't need the files afterwards. */
QV_API qv_status qv_model_load(qv_context *context, const char *folder,
                               const qv_model_options *options, qv_model **model);

/* Frees the handle, and the weights once no qv_inference uses them; NULL is allowed. */
QV_API void qv_model_destroy(qv_model *model);

/* The pointers live as long as the model. */
typedef struct qv_model_info {
    size_t size;              /* set by the caller */
    const char *architecture; /* the config's model_type */
    const char *format;       /* as in qv_model_options */
    qv_device device;
    qv_dtype dtype;         /* of the activations */
    bool generates;         /* a decoder; else an encoder, which embeds */
    int32_t vocabulary;     /* how many ids there are */
    int32_t width;          /* the config's hidden_size */
    int32_t layers;         /* the config's num_hidden_layers: its blocks */
    int32_t context_length; /* the most ids in a sequence */
    int32_t stop_count;
    const int32_t *stop; /* the model's own end tokens */
    size_t weight_bytes;
    size_t cache_bytes_per_token;
    /* For an encoder's tokenizer: how many ids a text is cut to, and whether it is lower-cased. */
    int32_t text_length;
    bool lower_case;
} qv_model_info;

/* Fills `info`, whose size is set. */
QV_API qv_status qv_model_describe(const qv_model *model, qv_model_info *info);

/* Writes a folder, made if need be, that loads to the same bits. It refuses a folder that holds
 * weights which this function didn't write, and a model with an adapter. The tokenizer's files are
 * up to the caller. */
QV_API qv_status qv_model_save(qv_context *context, const qv_model *model, const char *folder);

/* For saving without a file system: lists the tensors of the folder's "model.safetensors". */
QV_API qv_status qv_writer_add_model(qv_writer *writer, const qv_model *model);

/* The folder's other files: the name of number `index`, or NULL past the last. `text` (optional)
 * gets its contents, which end with a NUL. Both live as long as the model. */
QV_API const char *qv_model_text_file(const qv_model *model, size_t index, const char **text);

/* ---- Loading from streams ----
 *
 *   while ((name = qv_model_loader_wanted(loader)))
 *       if there is no such file: qv_model_loader_skip
 *       else: qv_model_loader_feed with each piece of it, then qv_model_loader_end_file
 *   qv_model_loader_finish
 *
 * Weights are quantized as they arrive, so memory holds the model and about 1 MiB. After a failure,
 * a loader can only be destroyed. It serves one thread at a time. */
typedef struct qv_model_loader qv_model_loader;

/* A loader for the context's device. `options` may be NULL. */
QV_API qv_status qv_model_loader_create(qv_context *context, const qv_model_options *options,
                                        qv_model_loader **loader);

/* Frees it, with any model that wasn't finished; NULL is allowed. */
QV_API void qv_model_loader_destroy(qv_model_loader *loader);

/* The file to give next, as "config.json" or "1_Pooling/config.json", or NULL if none is left. The
 * name holds only letters, digits and "_-./", never leads out of the folder, and is valid until the
 * file is ended or skipped. */
QV_API const char *qv_model_loader_wanted(const qv_model_loader *loader);

/* Takes the wanted file's next bytes, in a piece of any size and alignment. Has finished with them
 * on return. */
QV_API qv_status qv_model_loader_feed(qv_context *context, qv_model_loader *loader,
                                      const void *piece, size_t bytes);

/* Says that the wanted file has no more bytes. Fails if it is truncated. */
QV_API qv_status qv_model_loader_end_file(qv_model_loader *loader);

/* Says that the wanted file doesn't exist. Fails if the model can't do without it. */
QV_API qv_status qv_model_loader_skip(qv_model_loader *loader);

/* Hands the model over, once no file is wanted. Fails if a tensor is missing. */
QV_API qv_status qv_model_loader_finish(qv_context *context, qv_model_loader *loader,
                                        qv_model **model);

/* ---- Running ---- */

/* `count` sequences, one after another in `ids`, in host memory. Each has from 1 to context_length
 * ids, all within the vocabulary. */
typedef struct qv_id_lists {
    const int32_t *ids;
    const int32_t *lengths;
    size_t count;
} qv_id_lists;

/* In "int8_rotated", a prompt's tokens depend on the prompt, these options and the kind of device,
 * and not on its batch or on what the cache held. */
typedef struct qv_generate_options {
    size_t size;
    int32_t max_new_tokens;
    float temperature; /* 0 takes the likeliest token */
    int32_t top_k;     /* draws from this many of the likeliest; 0: from all */
    float top_p;       /* and from the fewest of those whose probability adds up to this */
    uint64_t seed;
    int32_t stop_count;  /* -1: the model's own end tokens */
    const int32_t *stop; /* a sequence ends with the first of these that it generates */
} qv_generate_options;

static inline qv_generate_options qv_generate_defaults(void) {
    qv_generate_options options = {sizeof options, 64, 0, 0, 1, 0, -1, NULL};
    return options;
}

/* Continues each prompt. Row i of `ids` ([prompts.count, max_new_tokens]) gets lengths[i] new ids,
 * a stop token included. A sequence also ends when it fills the model's context, so a prompt must
 * be shorter than that. */
QV_API qv_status qv_model_generate(qv_context *context, const qv_model *model, qv_id_lists prompts,
                                   const qv_generate_options *options, int32_t *ids,
                                   int32_t *lengths);

/* Writes f32 `logits` [count, vocabulary], on the host or the model's device, for one sequence. */
QV_API qv_status qv_model_logits(qv_context *context, const qv_model *model, const int32_t *ids,
                                 size_t count, qv_tensor *logits);

/* Writes f32 `embeddings` [texts.count, width], on the host or the model's device. They are pooled
 * and normalized as the folder's sentence-transformers files say, or else are means. */
QV_API qv_status qv_model_embed(qv_context *context, const qv_model *model, qv_id_lists texts,
                                qv_tensor *embeddings);

/* One thread's work on a model: a job in progress, and the key-value cache. The cache grows with
 * the tokens in use. It keeps the last prompts, so that what a new prompt starts with, such as a
 * chat's earlier turns, isn't read again. */
typedef struct qv_inference qv_inference;

typedef struct qv_inference_options {
    size_t size;
    int32_t max_batch;    /* prompts in progress at once, while the rest wait; 0: 32 */
    int32_t chunk_tokens; /* prompt tokens a step, at least 4; 0: by the device and the model */
} qv_inference_options;

static inline qv_inference_options qv_inference_defaults(void) {
    qv_inference_options options = {sizeof options, 0, 0};
    return options;
}

/* Keeps the model's weights alive, and allocates no cache yet. `options` may be NULL. */
QV_API qv_status qv_inference_create(const qv_model *model, const qv_inference_options *options,
                                     qv_inference **inference);

/* Frees it and its cache; NULL is allowed. */
QV_API void qv_inference_destroy(qv_inference *inference);

/* Checks and copies its arguments, and begins the job of qv_model_generate, in place of any job in
 * progress. */
QV_API qv_status qv_inference_start_generate(qv_inference *inference, qv_id_lists prompts,
                                             const qv_generate_options *options);

/* The same for qv_model_logits. The output tensor is kept alive while it is needed. */
QV_API qv_status qv_inference_start_logits(qv_inference *inference, const int32_t *ids,
                                           size_t count, qv_tensor *logits);

/* The same for qv_model_embed, whose output is kept alive likewise. */
QV_API qv_status qv_inference_start_embed(qv_inference *inference, qv_id_lists texts,
                                          qv_tensor *embeddings);

typedef enum qv_ending {
    QV_ENDING_NONE = 0, /* more tokens follow */
    QV_ENDING_STOP,     /* this is a stop token, which is no part of the text */
    QV_ENDING_LENGTH,   /* max_new_tokens is reached */
    QV_ENDING_CONTEXT   /* the model's context is full */
} qv_ending;

typedef struct qv_token {
    int32_t prompt; /* the index of the prompt that it continues */
    int32_t id;
    qv_ending ending;
} qv_token;

typedef struct qv_progress {
    size_t size; /* set by the caller */
    bool done;
    size_t token_count;     /* of this step: at most one for each prompt */
    const qv_token *tokens; /* valid until the next call on the inference */
    size_t ids_read;        /* of the job's input so far, reused ones included */
    size_t ids_reused;      /* from the cache */
    size_t cache_bytes;
} qv_progress;

/* Reads one chunk of the input, or makes one token for each prompt in progress, and waits for the
 * device. Without a job it only reports `done`. To cancel a job, stop calling this. A failure ends
 * the job, and leaves the inference ready for another. */
QV_API qv_status qv_inference_step(qv_context *context, qv_inference *inference,
                                   qv_progress *progress);

#endif
