// From the codes and scales of NF4 and FP4 to floats, with the bits that the CPU gives.
//
// An index counts the values of the coded sequence, so it includes the weight's `first`.
#pragma once

#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/fourbit.h"

// A block's scale as it is stored. Loading it waits for nothing, so it can be done well ahead.
struct StoredScale {
    float factor;
    uint32_t code;
};

// A branch here would wait for the loads, so a weight without scale codes reads an unused byte.
template <class Index>
DEVICE StoredScale load_scale(const qv_gpu_fourbit &weight, Index block) {
    static_assert(QV_NESTED_BLOCKS == 1 << 8);
    const uint8_t *codes = weight.book ? weight.parts.scale_codes : weight.parts.codes;
    return {weight.parts.scales[block >> (weight.book ? 8 : 0)], codes[weight.book ? block : 0]};
}

DEVICE float nested_scale(float book_entry, float factor, float offset) {
    return __fadd_rn(__fmul_rn(book_entry, factor), offset);
}

DEVICE float block_scale(const qv_gpu_fourbit &weight, int64_t block) {
    const StoredScale stored = load_scale(weight, block);
    if (!weight.book) return stored.factor;
    return nested_scale(weight.book[stored.code], stored.factor, *weight.parts.offset);
}

// Looking a code up in shared memory has no bank conflicts, where a kernel's arguments would serve
// one lane at a time. By the whole block; a barrier must follow.
DEVICE void share_table(const qv_gpu_fourbit &weight, float (&table)[QV_FOURBIT_CODES]) {
    if (threadIdx.x < QV_FOURBIT_CODES) table[threadIdx.x] = weight.table.values[threadIdx.x];
}

DEVICE float decode_value(const qv_gpu_fourbit &weight, const float *table, int64_t index) {
    const uint32_t code = weight.parts.codes[index >> 1] >> (index & 1 ? 0 : 4) & 15;
    return __fmul_rn(table[code], block_scale(weight, index >> weight.block_shift));
}

// The eight values of a word of codes.
DEVICE Pack<float, 8> decode_word(const float *table, uint32_t codes, float scale) {
    Pack<float, 8> decoded;
#pragma unroll
    for (int i = 0; i < 8; i++)
        decoded.values[i] = __fmul_rn(table[codes >> 4 * (i ^ 1) & 15], scale);
    return decoded;
}

// `count` and `whole` are load_pack's: if `whole`, the values are an aligned word of codes.
DEVICE Pack<float, 8> decode_pack(const qv_gpu_fourbit &weight, const float *table, int64_t index,
                                  int64_t count, bool whole) {
    Pack<float, 8> decoded{};
    if (whole && count > 0) {
        const uint32_t codes = reinterpret_cast<const uint32_t *>(weight.parts.codes)[index >> 3];
        decoded = decode_word(table, codes, block_scale(weight, index >> weight.block_shift));
    } else if (!whole) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (i < count) decoded.values[i] = decode_value(weight, table, index + i);
        }
    }
    return decoded;
}
