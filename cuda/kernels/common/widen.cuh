// Int8 codes to pairs of 16-bit floats, exactly and without conversion instructions.
#pragma once

#include "kernels/common/dtype.cuh"

// Which bytes of a word to take, as __byte_perm's selector.
constexpr uint32_t LOW_PAIR = 0x4140, HIGH_PAIR = 0x4342;

template <class T>
__device__ uint32_t widen_pair(uint32_t codes, uint32_t pair);

// 0x64nn is 1024 + nn, and nn is the code plus 128.
template <>
__device__ __forceinline__ uint32_t widen_pair<f16>(uint32_t codes, uint32_t pair) {
    uint32_t result = __byte_perm(codes ^ 0x80808080u, 0x64, pair);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(result) : "r"(0x64806480u));
    return result;
}

// 0x43nn with the low seven bits alone is 128 + those; with the sign bit alone it is 128 or 256.
template <>
__device__ __forceinline__ uint32_t widen_pair<bf16>(uint32_t codes, uint32_t pair) {
    uint32_t result = __byte_perm(codes, 0x43, pair);
#if __CUDA_ARCH__ >= 800
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(result)
        : "r"(result & 0xff80ff80u), "r"(0xbf80bf80u), "r"(result & 0xff7fff7fu));
#else
    // Turing has no bf16 arithmetic. A code has few enough bits to be cut out of its f32.
    const uint32_t kept = result & 0xff7fff7fu, taken = result & 0xff80ff80u;
    const float low = __uint_as_float(kept << 16) - __uint_as_float(taken << 16);
    const float high = __uint_as_float(kept & 0xffff0000u) - __uint_as_float(taken & 0xffff0000u);
    result = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
#endif
    return result;
}

struct WidenedCodes {
    uint32_t low, high;
};

template <class T>
__device__ __forceinline__ WidenedCodes widen_codes(uint32_t codes) {
    return {widen_pair<T>(codes, LOW_PAIR), widen_pair<T>(codes, HIGH_PAIR)};
}
