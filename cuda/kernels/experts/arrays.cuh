// Arrays of floats whose type is known only at run time.
#pragma once

#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"

// Calls body(the array as its own type). Unlike load_float's, the body's loads overlap each other.
template <class Body>
DEVICE void with_array(const void *array, qv_dtype dtype, Body body) {
    if (dtype == QV_F32) return body(static_cast<const float *>(array));
    if (dtype == QV_F16) return body(static_cast<const f16 *>(array));
    body(static_cast<const bf16 *>(array));
}
