/* backend/step_rule.h and step_random.h over vectors. */
#ifndef QV_CPU_KERNELS_STEP_LANES_H
#define QV_CPU_KERNELS_STEP_LANES_H

#include "backend/step_random.h"
#include "simd/elements.h"

#define QV_STEP_VECTOR_LANES
typedef vf qv_lanes;

QV_INLINE vf qv_lanes_scale_add(float factor, vf x, vf addend) {
    return vf_fma(vf_splat(factor), x, addend);
}

QV_INLINE vf qv_lanes_over_root(vf numerator, vf second, float root_weight, float eps) {
    return numerator / qv_lanes_scale_add(root_weight, vf_sqrt(second), vf_splat(eps));
}

QV_INLINE vf qv_lanes_sign(vf x) {
    return vf_from_int((x < 0.0f) - (x > 0.0f));
}

QV_INLINE vf qv_lanes_at_most(vf x, float limit) {
    return vf_min(x, vf_splat(limit));
}

#include "backend/step_rule.h"

/* qv_round_bf16_stochastic() for counters that go up from `counter`. */
QV_INLINE vf vf_round_bf16_stochastic(vf v, uint32_t counter) {
    vu noise = counter + (vu)vi_lane_numbers();
    noise = (noise ^ (noise >> 16)) * QV_RANDOM_FACTOR_1;
    noise = (noise ^ (noise >> 13)) * QV_RANDOM_FACTOR_2;
    return vf_select(v != v, v, (vf)(((vu)v + (noise >> 16)) & 0xffff0000u));
}

#endif
