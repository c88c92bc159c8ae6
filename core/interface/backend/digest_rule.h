/* What a value adds to its array's digest, for every back end. The terms are integers, so any order
 * of adding them gives the same digest. */
#ifndef QV_BACKEND_DIGEST_RULE_H
#define QV_BACKEND_DIGEST_RULE_H

#include "backend/dropout_rule.h"
#include "backend/training_args.h"

/* `bits` are those of the f32 at `index`. */
QV_HOST_DEVICE void qv_digest_value(qv_digest *digest, int64_t index, uint32_t bits) {
    const uint32_t exponent = 0x7F800000u;
    digest->sum += qv_branch_seed((uint64_t)index << 32 | bits, 0);
    digest->non_finite += (bits & exponent) == exponent;
}

#endif
