/* The draws of random rounding, hashed from seed, step and element; shared by CPU and GPU code.
 * Having no state, they give the same bits however the work is split, and after a resume. */
#ifndef QV_BACKEND_STEP_RANDOM_H
#define QV_BACKEND_STEP_RANDOM_H

#include <stdint.h>

#include "backend/host_device.h"

/* MurmurHash3's finalizer, less its last shift, which leaves the top 16 bits as they are. */
QV_HOST_DEVICE uint32_t qv_random_mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    return (x ^ (x >> 13)) * 0xC2B2AE35u;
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

/* A tensor's draws in one optimizer step. Element i of a 16-bit parameter gets the top bits of
 * first_noise + i noise_stride + (its unscaled gradient's bits) QV_GRADIENT_MIX. The first two are
 * random, which makes any two elements' draws independent for the price of one addition. The
 * gradient keeps a new optimizer, whose steps count from 1 again, from repeating the last one's. */
#define QV_GRADIENT_MIX 0x9E3779B9u
typedef struct qv_step_draws {
    uint32_t first_noise, noise_stride;
    uint32_t step, offset; /* for 8-bit state, which takes no seed so that it resumes under any */
} qv_step_draws;

/* `offset` is the index of the tensor's first element in the whole parameter. */
QV_HOST_DEVICE qv_step_draws qv_step_draws_for(uint64_t seed, int32_t step, int64_t offset) {
    const uint32_t key = qv_random_key(seed, step), stride = qv_random_mix(~key) | 1;
    const qv_step_draws draws = {key + (uint32_t)offset * stride, stride, (uint32_t)step,
                                 (uint32_t)offset};
    return draws;
}

QV_HOST_DEVICE uint32_t qv_noise_at(const qv_step_draws *draws, int64_t index) {
    return draws->first_noise + (uint32_t)index * draws->noise_stride;
}

/* Below this, f16 values are evenly spaced, as they are in the binade that it begins. */
#define QV_LEAST_NORMAL_F16 0x1p-14f
enum { QV_BITS_BEYOND_F16 = 13 }; /* of an f32's fraction */

#endif
