/* Attention for one key-value head of one sequence, and the query heads that share it. */
#ifndef QV_CPU_KERNELS_ATTENTION_H
#define QV_CPU_KERNELS_ATTENTION_H

#include "backend/attention_rule.h"
#include "backend/training_args.h"

/* Keys are taken in tiles that start at multiples of this, whichever queries a call has. */
enum { QV_KEY_TILE = 64 };

typedef struct qv_head_group {
    const qv_attention_args *args;
    qv_sequence sequence;
    int64_t kv_head;
    void *room; /* the worker's, aligned as scratch is */
} qv_head_group;

typedef struct qv_backward_group {
    const qv_attention_backward_args *args;
    qv_sequence sequence;
    int64_t kv_head;
    const float *offsets; /* output_offset of every row and head */
    qv_dtype key_dtype;   /* of args->grad_k and args->grad_v */
    void *room;
} qv_backward_group;

typedef struct qv_attention_kernels {
    /* A row is one head of one query; a query's heads are neighbours. */
    int64_t block_rows;
    size_t (*room_bytes)(int64_t head_size);
    /* Writes the results of up to block_rows rows, from `first_row` on. */
    void (*prompt_block)(const qv_head_group *group, int64_t first_row);

    /* For a single query, some keys leave this many floats for each head. */
    int64_t (*partial_floats)(int64_t head_size);
    void (*step_part)(const qv_head_group *group, qv_row_range keys, float *partials);
    /* Writes the results from `parts` calls' partials, which follow one another. */
    void (*finish_step)(const qv_head_group *group, const float *partials, int64_t parts);

    int64_t panel_rows;
    size_t (*backward_room_bytes)(int64_t head_size);
    /* The dot product of a head of y with its gradient. */
    float (*output_offset)(const qv_attention_backward_args *args, int64_t row, int64_t head);
    /* Adds to the gradients of up to panel_rows keys and values, or rows of queries. */
    void (*backward_panel)(const qv_backward_group *group, bool of_keys, int64_t first);
} qv_attention_kernels;

#endif
