/* The result of a row that is ignored, or whose index is out of range. */
#ifndef QV_CPU_OPS_FILL_H
#define QV_CPU_OPS_FILL_H

#include <string.h>

#include "ops/ops.h"

/* All ones is a NaN in every float dtype. */
static inline void qv_fill_zero_or_nan(void *values, qv_dtype dtype, int64_t count, bool with_nan) {
    if (count > 0) memset(values, with_nan ? 0xff : 0, (size_t)(count * qv_element_bytes(dtype)));
}

#endif
