// Reading a bf16 matrix of any pitch and alignment, eight values at a time.
#pragma once

#include "kernels/mma/instructions.cuh"
#include "kernels/mma/launchers.h"

using Pairs = Pack<uint32_t, 4>;

// Zeros outside the matrix. WHOLE is what qv_has_whole_packs says of it.
template <bool WHOLE>
DEVICE Pairs load_pairs(const qv_stored_matrix &matrix, int64_t row, int64_t column) {
    const uint16_t *from = static_cast<const uint16_t *>(matrix.data) + row * matrix.pitch + column;
    const int64_t count = row < matrix.rows ? matrix.columns - column : 0;
    if constexpr (WHOLE) {
        const uint4 chunk = load_chunk(from, count > 0);
        return {chunk.x, chunk.y, chunk.z, chunk.w};
    } else {
        Pairs pairs = {};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (i < count) pairs.values[i / 2] |= uint32_t(from[i]) << i % 2 * 16;
        }
        return pairs;
    }
}
