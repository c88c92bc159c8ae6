// bf16 on Turing, whose tensor cores take only f16.
//
// A group of bf16 values is narrowed by dividing it by a power of two, its unit, which brings the
// largest just below 2^15. f16 then holds every value down to 2^-31 of the largest exactly, and
// smaller ones to within 2^-39 of it. The f32 sums are multiplied by the unit afterwards.
#pragma once

#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"

constexpr uint32_t EXPONENT_BITS = 0x7f800000u, EXPONENT_ONE = 1u << 23;

// Raises `largest`, a float's exponent bits, to those of two bf16 values.
DEVICE uint32_t raise_exponent(uint32_t largest, uint32_t pair) {
    return max(largest, max(pair << 16 & EXPONENT_BITS, pair & EXPONENT_BITS));
}

template <int N>
DEVICE uint32_t raise_exponent(uint32_t largest, const Pack<uint32_t, N> &pairs) {
#pragma unroll
    for (uint32_t pair : pairs.values) largest = raise_exponent(largest, pair);
    return largest;
}

// A normal float, as is its inverse.
DEVICE float narrowing_unit(uint32_t largest_exponent) {
    return __uint_as_float(max(largest_exponent, 15 * EXPONENT_ONE) - 14 * EXPONENT_ONE);
}

DEVICE float inverse_of_unit(float unit) {
    return __uint_as_float(254 * EXPONENT_ONE - __float_as_uint(unit));
}

// Two bf16 values as f16, each times the inverse of its unit.
DEVICE uint32_t narrow_pair(uint32_t pair, float low_factor, float high_factor) {
    return pack_pair<f16>(__uint_as_float(pair << 16) * low_factor,
                          __uint_as_float(pair & 0xffff0000u) * high_factor);
}

template <int N>
DEVICE Pack<uint32_t, N> narrow_pairs(Pack<uint32_t, N> pairs, float factor) {
#pragma unroll
    for (uint32_t &pair : pairs.values) pair = narrow_pair(pair, factor, factor);
    return pairs;
}

// Narrows a lane's two words of a row of an MMA's operand, as do the row's three other lanes, and
// gives their unit.
DEVICE float narrow_step(uint32_t &first, uint32_t &second) {
    uint32_t largest = raise_exponent(raise_exponent(0, first), second);
    largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
    largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
    const float unit = narrowing_unit(largest), factor = inverse_of_unit(unit);
    first = narrow_pair(first, factor, factor);
    second = narrow_pair(second, factor, factor);
    return unit;
}
