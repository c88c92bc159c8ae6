/* A decoder block without a cache, forward and backward, as parts of a body. */
#ifndef QV_CORE_BLOCKS_TRAINING_H
#define QV_CORE_BLOCKS_TRAINING_H

#include "blocks/block.h"

/* One block, and the rows x [batch.rows, width] that go into it. There is at least one. */
typedef struct qv_block_pass {
    const qv_block_rules *rules;
    const qv_block *block;
    const qv_batch *batch;
    const void *x;
    void *saved; /* optional: qv_saved_words for the backward pass, which else makes them again */
} qv_block_pass;

/* In units of 4 bytes. */
int64_t qv_saved_words(const qv_block_rules *rules, const qv_block *block, int64_t rows);

/* y isn't x. */
qv_status qv_run_block_forward(qv_operation *op, qv_block_pass pass, void *y);

/* Writes the adapters' gradients, or adds to them. grad_x is optional, and may be grad_y. */
qv_status qv_run_block_backward(qv_operation *op, qv_block_pass pass, const void *grad_y,
                                void *grad_x, bool accumulate);

#endif
