/* The inside of an inference, and what its three jobs share. */
#ifndef QV_CORE_MODELS_RUNNING_INFERENCE_H
#define QV_CORE_MODELS_RUNNING_INFERENCE_H

#include "models/passes.h"
#include "models/running/cache.h"
#include "recording.h"

/* A step's small arrays, written on the host and sent to the device in one piece. */
typedef struct qv_step_table {
    qv_buffer host;
    qv_tensor *device;
    size_t used; /* int32s */
} qv_step_table;

/* Does one step of a job, and sets the inference's `step` to NULL if that was the last. */
typedef qv_status qv_job_step(qv_context *context, qv_inference *inference);

/* What the recorded token step was made for. */
typedef struct qv_token_step {
    qv_decoder_pass pass;
    bool is_current; /* the table on the device holds the next step's rows */
    qv_recording recording;
    uint64_t cache_moves;
    const void *session;
} qv_token_step;

struct qv_inference {
    qv_model *model;
    int32_t chunk_tokens;
    qv_cache cache;
    qv_step_table table;
    qv_token_step token_step;

    unsigned revision; /* the model's, when the job began */
    bool has_stepped;  /* since then */
    /* Of the weights and the adapter that filled the cache, and that the step was recorded with. */
    unsigned cached_revision;
    uint64_t cached_fingerprint;

    qv_job_step *step;
    qv_id_lists input; /* a copy, and then only the sequences that haven't begun */
    int32_t *input_memory;
    size_t begun;
    qv_tensor *output;
    qv_generate_options options;
    int32_t *stop; /* the copy that the options point to */
    qv_progress progress;
    qv_token *tokens; /* room for one a lane */
};

/* Refuses a model that isn't a decoder, or that isn't an encoder. */
qv_status qv_expect_kind(const qv_inference *inference, bool decoder);

/* Checks a job's sequences, which are each called `noun` and need `spare` more positions. */
qv_status qv_check_input(const qv_model *model, qv_id_lists input, const char *noun, int32_t spare);

/* Copies the checked input, and ends the job in progress. */
qv_status qv_begin_job(qv_inference *inference, qv_id_lists input);

/* Takes the input's next sequence. */
const int32_t *qv_next_sequence(qv_inference *inference, int32_t *length);

/* Starts the table with a batch's arrays, followed by `extra` values. `host` gets them as the host
 * writes them, and `device` as a pass reads them. */
qv_status qv_lay_out_batch(qv_context *context, qv_inference *inference, int64_t rows,
                           int64_t sequences, int64_t extra, qv_batch *host, qv_batch *device);

/* Where the extra values start. */
static inline int32_t *qv_after_batch(const qv_batch *batch) {
    return (int32_t *)(batch->sequences + batch->sequence_count);
}

/* Writes sequence number `index`, with an id for each of its queries, and raises the bounds. */
void qv_put_sequence(const qv_batch *host, qv_batch *device, int64_t index, qv_sequence sequence,
                     const int32_t *ids);

qv_status qv_send_table(qv_context *context, const qv_inference *inference);

/* How many ids to read of the `left` that remain of a prompt, within `budget`. */
int32_t qv_chunk_length(int32_t left, int32_t budget);

#endif
