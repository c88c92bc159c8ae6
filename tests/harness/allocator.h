/* A context whose allocations are counted and can be made to fail. */
#ifndef HARNESS_ALLOCATOR_H
#define HARNESS_ALLOCATOR_H

#include "quaver/quaver.h"

typedef struct allocations {
    int64_t fail_from; /* request number `fail_from` and later ones fail; negative: none does */
    bool poison;       /* memory comes filled with NaNs, as it does at first */
    int64_t requests;
    size_t live_bytes, peak_bytes;
    struct allocation *live;
} allocations;

/* Replaces `context` until the innermost case ends, by which time all must have been released. The
 * tensors of arrays don't count. */
allocations *count_allocations(void);

#endif
