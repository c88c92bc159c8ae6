/* Stochastic rounding to bf16, from a hash of seed, step and element; shared by CPU and GPU code.
 * Having no state, it gives the same bits however the work is split, and after a resume. */
#ifndef QV_BACKEND_STEP_RANDOM_H
#define QV_BACKEND_STEP_RANDOM_H

#include <stdint.h>
#include <string.h>

#include "backend/host_device.h"

#define QV_RANDOM_FACTOR_1 0x85EBCA6Bu
#define QV_RANDOM_FACTOR_2 0xC2B2AE35u

/* MurmurHash3's finalizer, less its last shift, which leaves the top 16 bits as they are. */
QV_HOST_DEVICE uint32_t qv_random_mix(uint32_t x) {
    x = (x ^ (x >> 16)) * QV_RANDOM_FACTOR_1;
    return (x ^ (x >> 13)) * QV_RANDOM_FACTOR_2;
}

/* Once for a tensor and step. */
QV_HOST_DEVICE uint32_t qv_random_key(uint64_t seed, int32_t step) {
    const uint32_t mixed_seed =
        qv_random_mix(qv_random_mix((uint32_t)(seed >> 32)) ^ (uint32_t)seed);
    return qv_random_mix(mixed_seed + 0x9E3779B9u * (uint32_t)step);
}

/* The counter of the tensor's element `index`. Within a block, the next element's is one more. */
QV_HOST_DEVICE uint32_t qv_random_counter(uint32_t key, int64_t index) {
    return key + (uint32_t)index + 0x9E3779B9u * (uint32_t)(index >> 32);
}

/* The bits of a bf16 next to `value`, whose mean over the counters is `value`. */
QV_HOST_DEVICE uint16_t qv_round_bf16_stochastic(float value, uint32_t counter) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    const uint32_t rounded = bits + (qv_random_mix(counter) >> 16);
    return (uint16_t)((value == value ? rounded : bits | 0x00400000u) >> 16);
}

#endif
