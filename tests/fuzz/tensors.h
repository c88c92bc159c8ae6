/* Drawn tensors, each in memory of exactly its span, and what a call may do to that memory. */
#ifndef FUZZ_TENSORS_H
#define FUZZ_TENSORS_H

#include "input.h"

typedef struct outline {
    qv_dtype dtype;
    int32_t rank;
    int64_t shape[8];
    bool absent;
} outline;

void forget_tensors(void);

/* The tensor that `usual` describes, with up to two faults or oddities. May be NULL. */
qv_tensor *draw_tensor(outline usual);

/* Notes that the next call reads or writes the tensor, which may be NULL. */
void will_use(const qv_tensor *tensor, bool written);

/* Goes right before a call, and expect_outcome right after. A refused call must have written
 * nothing and set a message; any other, nothing but the elements of its outputs. */
void before_call(void);
void expect_outcome(qv_status status);

#endif
