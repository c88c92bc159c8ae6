// Division by a number that the host knows. A GPU's own takes some 150 clocks, and a dozen of those
// in a row are much of a small product's time.
#pragma once

#include <stdint.h>

#include "kernels/common/launch.cuh"

// For numbers from 0 to INT32_MAX.
struct Divisor {
    int value, shift = 0;
    uint32_t factor; // 2^(32 + shift) / value, rounded up, without its top bit

    explicit Divisor(int64_t divisor) : value(int(max64(divisor, 1))) {
        while (int64_t(1) << shift < value) shift++;
        factor = uint32_t((((uint64_t(1) << shift) - value) << 32) / value + 1);
    }

    DEVICE int quotient(uint32_t number) const {
        return (__umulhi(number, factor) + number) >> shift;
    }
    DEVICE int remainder(uint32_t number) const { return number - quotient(number) * value; }
};
