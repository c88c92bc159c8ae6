/* Launchers of the kernels between a transformer's linear layers. */
#ifndef QV_CUDA_KERNELS_TRANSFORMER_H
#define QV_CUDA_KERNELS_TRANSFORMER_H

#include "backend/transformer_args.h"
#include "kernels/common/sizes.h"
#include "kernels/gpu.h"

QV_LAUNCHER qv_launch_add(const qv_gpu *gpu, const qv_add_args *args);
QV_LAUNCHER qv_launch_norm(const qv_gpu *gpu, const qv_norm_args *args);
QV_LAUNCHER qv_launch_pool(const qv_gpu *gpu, const qv_pool_args *args);
QV_LAUNCHER qv_launch_rope(const qv_gpu *gpu, const qv_rope_args *args);

/* `leaders` is scratch: one for each QV_LOGIT_CHUNK classes of each row. */
enum { QV_LOGIT_CHUNK = 4096 };
QV_LAUNCHER qv_launch_sample(const qv_gpu *gpu, const qv_sample_args *args, uint64_t *leaders);

/* Whether every head starts at a multiple of 16 bytes. */
static inline bool qv_heads_are_aligned(const qv_heads *heads, qv_dtype dtype) {
    return is_aligned(heads->data, 16) &&
           (heads->row_stride | heads->head_stride) * dtype_bytes(dtype) % 16 == 0;
}

/* Tensor cores take 16-bit q, k and v that are aligned, with heads of whole 16 bytes up to this. */
enum { QV_MOST_MMA_HEAD_SIZE = 128 };

/* Sequences of several queries go in blocks of rows. A row is one head of one query; the heads that
 * share a key-value head are neighbours. */
enum { QV_PLAIN_BLOCK_ROWS = 32, QV_MMA_BLOCK_ROWS = 64, QV_HOPPER_BLOCK_ROWS = 128 };

typedef struct qv_block_place {
    int32_t sequence; /* -1: none */
    int32_t from_end; /* 0 is the sequence's last block */
} qv_block_place;

typedef struct qv_prompt_job {
    qv_attention_args args;
    int64_t blocks;         /* for each key-value head */
    int64_t most_blocks;    /* of one sequence */
    qv_block_place *places; /* [blocks]; NULL: each sequence gets most_blocks in turn */
    bool longest_first;     /* without places: all sequences' last blocks first, and so on */
    bool y_is_aligned;
} qv_prompt_job;

QV_LAUNCHER qv_launch_place_blocks(const qv_gpu *gpu, const qv_prompt_job *job, int block_rows);
QV_LAUNCHER qv_launch_plain_prompt(const qv_gpu *gpu, const qv_prompt_job *job);
QV_LAUNCHER qv_launch_turing_prompt(const qv_gpu *gpu, const qv_prompt_job *job);
QV_LAUNCHER qv_launch_ampere_prompt(const qv_gpu *gpu, const qv_prompt_job *job);
QV_LAUNCHER qv_launch_hopper_prompt(const qv_gpu *gpu, const qv_prompt_job *job);

/* A single query's keys are cut into parts by their number alone. An item is some of the heads that
 * share one key-value head of one sequence; `splits` blocks share its parts. */
enum { QV_PART_KEYS = 128, QV_MOST_PARTS = 32, QV_PLAIN_STEP_HEADS = 4, QV_MMA_STEP_HEADS = 8 };

typedef struct qv_step_job {
    qv_attention_args args;
    bool tensor_cores;
    int64_t items;
    int splits, most_parts;
    float *partials; /* if splits > 1: [sequences, heads, most_parts, QV_PARTIAL_FLOATS] */
} qv_step_job;

enum { QV_PARTIAL_FLOATS = QV_MAX_HEAD_SIZE + 8 };

QV_LAUNCHER qv_launch_step_attention(const qv_gpu *gpu, const qv_step_job *job);

#endif
