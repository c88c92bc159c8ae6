// A warp's 16 rows as they lie in tensor cores' sums, four lanes to a row.
//
// Of a lane's sums, 4 j + 2 h + c is in row lane / 4 + 8 h, column 8 j + 2 (lane % 4) + c.
#pragma once

#include "backend/attention_rule.h"
#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"

// The columns are numbered from `first`. Those that row h hasn't `seen` become `hidden`.
template <int COUNT>
DEVICE void hide_columns(float (&sums)[COUNT], int h, int first, qv_row_range seen, float hidden) {
    const uint32_t own = uint32_t(first) + threadIdx.x % 4 * 2 - seen.begin;
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++) {
        if (own + (i / 2 * 8 + i % 2) >= uint32_t(seen.end - seen.begin))
            sums[i / 2 * 4 + 2 * h + i % 2] = hidden;
    }
}

// Word i of a quad's lane l and word l of its lane i change places.
DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int distance = 1 + i / 2, low = distance == 1 ? 2 * (i % 2) : i % 2;
        const bool upper = threadIdx.x & distance;
        const uint32_t theirs =
            __shfl_xor_sync(ALL_LANES, upper ? words[low] : words[low + distance], distance);
        words[low] = upper ? theirs : words[low];
        words[low + distance] = upper ? words[low + distance] : theirs;
    }
}

// Row h's 8 columns from 32 piece + 8 (lane % 4) on, times `factor`. By the whole warp.
template <class T, int COUNT>
DEVICE Pack<T, 8> gather_pack(const float (&sums)[COUNT], int h, int piece, float factor) {
    uint32_t words[4];
#pragma unroll
    for (int j = 0; j < 4; j++) {
        const int pair = 16 * piece + 4 * j + 2 * h;
        words[j] = pack_pair<T>(sums[pair] * factor, sums[pair + 1] * factor);
    }
    transpose_in_quad(words);
    Pack<T, 8> pack;
    memcpy(static_cast<void *>(&pack), words, sizeof pack);
    return pack;
}
