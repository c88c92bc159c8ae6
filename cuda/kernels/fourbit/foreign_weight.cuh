// Reading either kind of qv_foreign_weight, eight values at a time.
#pragma once

#include "kernels/common/map_packs.cuh"
#include "kernels/fourbit/codec.cuh"

using Floats = Pack<float, PACK>;

// `count` and `whole` are load_pack's, here and below.
DEVICE Floats load_floats(const void *array, qv_dtype dtype, int64_t index, int64_t count,
                          bool whole) {
    const auto load = [&](auto *typed) {
        using T = std::remove_const_t<std::remove_pointer_t<decltype(typed)>>;
        return to_floats(load_pack<T, PACK>(typed + index, count, whole));
    };
    if (dtype == QV_F32) return load(static_cast<const float *>(array));
    if (dtype == QV_F16) return load(static_cast<const f16 *>(array));
    return load(static_cast<const bf16 *>(array));
}

// `index` counts from the matrix's first value. `table` is from share_table.
DEVICE Floats load_weights(const qv_foreign_weight &weight, const float *table, int64_t index,
                           int64_t count, bool whole) {
    if (weight.floats) return load_floats(weight.floats, weight.dtype, index, count, whole);
    return decode_pack(weight.fourbit, table, weight.fourbit.parts.first + index, count, whole);
}

inline bool has_whole_packs(const qv_foreign_weight &weight) {
    return packs_are_whole(weight.k, weight.floats) &&
           is_aligned(weight.fourbit.parts.codes, sizeof(uint32_t));
}
