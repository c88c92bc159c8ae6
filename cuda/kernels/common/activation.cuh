// The activations and their derivatives. Each rounding is spelled out, so that a value has the same
// bits in every kernel that computes it.
#pragma once

#include <type_traits>

#include "kernels/common/dtype.cuh"

constexpr float LOG2_E = 1.4426950409f;
constexpr float SQRT_HALF = 0.7071067812f;
// The tanh form of GELU is z sigmoid(z (GELU_LINEAR + GELU_CUBIC z^2)).
constexpr float GELU_LINEAR = 1.5957691216f;
constexpr float GELU_CUBIC = GELU_LINEAR * 0.044715f;

__device__ __forceinline__ float fast_exp2(float power) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
    return result;
}

// 1 / (1 + 2^power)
__device__ __forceinline__ float falling_sigmoid(float power) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(__fadd_rn(1.0f, fast_exp2(power))));
    return result;
}

// All but the ReLUs are z gate(z).
template <qv_activation A>
__device__ __forceinline__ float gate(float z) {
    if constexpr (A == QV_ACTIVATION_GELU) {
        return fmaf(0.5f, erff(__fmul_rn(z, SQRT_HALF)), 0.5f);
    } else if constexpr (A == QV_ACTIVATION_GELU_APPROX) {
        const float slope = fmaf(__fmul_rn(z, z), -LOG2_E * GELU_CUBIC, -LOG2_E * GELU_LINEAR);
        return falling_sigmoid(__fmul_rn(z, slope));
    } else {
        return falling_sigmoid(__fmul_rn(z, -LOG2_E));
    }
}

template <qv_activation A>
__device__ __forceinline__ float activate(float z) {
    const float positive = z < 0.0f ? 0.0f : z; // keeps NaN, unlike fmaxf
    if constexpr (A == QV_ACTIVATION_NONE) {
        return z;
    } else if constexpr (A == QV_ACTIVATION_RELU) {
        return positive;
    } else if constexpr (A == QV_ACTIVATION_SQRELU) {
        return __fmul_rn(positive, positive);
    } else {
        return __fmul_rn(z, gate<A>(z));
    }
}

template <qv_activation A>
__device__ __forceinline__ float gate_slope(float z, float open) {
    if constexpr (A == QV_ACTIVATION_GELU) {
        return __fmul_rn(0.3989422804f, fast_exp2(__fmul_rn(__fmul_rn(z, z), -0.5f * LOG2_E)));
    } else if constexpr (A == QV_ACTIVATION_GELU_APPROX) {
        // The gate is flat long before the limit, which keeps 0 x Inf out.
        const float square = fminf(__fmul_rn(z, z), 1e4f);
        return __fmul_rn(fmaf(-open, open, open), fmaf(square, 3.0f * GELU_CUBIC, GELU_LINEAR));
    } else {
        return fmaf(-open, open, open);
    }
}

// The gradient of z, given that of activate(z).
template <qv_activation A>
__device__ __forceinline__ float activate_backward(float grad, float z) {
    if constexpr (A == QV_ACTIVATION_NONE) {
        return grad;
    } else if constexpr (A == QV_ACTIVATION_RELU) {
        return z > 0.0f ? grad : 0.0f;
    } else if constexpr (A == QV_ACTIVATION_SQRELU) {
        return __fmul_rn(grad, __fmul_rn(2.0f, activate<QV_ACTIVATION_RELU>(z)));
    } else {
        const float open = gate<A>(z);
        return __fmul_rn(grad, fmaf(z, gate_slope<A>(z, open), open));
    }
}

template <qv_activation A>
using Activation = std::integral_constant<qv_activation, A>;

// Calls body(Activation<A>{}), so that the choice is made outside its loops. SwiGLU gives the SiLU
// of its gate.
template <class Body>
__device__ __forceinline__ void with_activation(qv_activation activation, Body body) {
    switch (activation) {
    case QV_ACTIVATION_NONE:
        return body(Activation<QV_ACTIVATION_NONE>{});
    case QV_ACTIVATION_RELU:
        return body(Activation<QV_ACTIVATION_RELU>{});
    case QV_ACTIVATION_GELU:
        return body(Activation<QV_ACTIVATION_GELU>{});
    case QV_ACTIVATION_GELU_APPROX:
        return body(Activation<QV_ACTIVATION_GELU_APPROX>{});
    case QV_ACTIVATION_SQRELU:
        return body(Activation<QV_ACTIVATION_SQRELU>{});
    default:
        return body(Activation<QV_ACTIVATION_SILU>{});
    }
}

template <int N>
__device__ __forceinline__ Pack<float, N> activate(qv_activation activation, Pack<float, N> z) {
    with_activation(activation, [&](auto chosen) {
#pragma unroll
        for (float &value : z.values) value = activate<chosen.value>(value);
    });
    return z;
}

template <int N>
__device__ __forceinline__ Pack<float, N>
activate_backward(qv_activation activation, Pack<float, N> grad, const Pack<float, N> &z) {
    with_activation(activation, [&](auto chosen) {
#pragma unroll
        for (int i = 0; i < N; i++) {
            grad.values[i] = activate_backward<chosen.value>(grad.values[i], z.values[i]);
        }
    });
    return grad;
}

// A ReLU mask's byte for eight pre-activations, and stand-ins for them with the same gradient.
__device__ __forceinline__ uint8_t positive_bits(const Pack<float, 8> &z) {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) bits |= unsigned(z.values[i] > 0.0f) << i;
    return uint8_t(bits);
}

__device__ __forceinline__ Pack<float, 8> from_positive_bits(unsigned bits) {
    Pack<float, 8> z;
#pragma unroll
    for (int i = 0; i < 8; i++) z.values[i] = bits >> i & 1 ? 1.0f : 0.0f;
    return z;
}
