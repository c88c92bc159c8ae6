// Packs of a row's values, for the norms and the gradients.
#pragma once

#include "kernels/common/map_packs.cuh"

using Floats = Pack<float, PACK>;

// A pack of an optional weight or bias of any dtype, as load_pack takes it.
DEVICE Floats load_vector(const void *vector, qv_dtype dtype, int64_t column, int64_t columns,
                          bool whole, float absent) {
    Floats values;
#pragma unroll
    for (float &value : values.values) value = absent;
    if (!vector) return values;
    const auto load = [&](auto *typed) {
        using W = std::remove_const_t<std::remove_pointer_t<decltype(typed)>>;
        return to_floats(load_pack<W, PACK>(typed + column, columns - column, whole));
    };
    if (dtype == QV_F32) return load(static_cast<const float *>(vector));
    if (dtype == QV_F16) return load(static_cast<const f16 *>(vector));
    return load(static_cast<const bf16 *>(vector));
}
