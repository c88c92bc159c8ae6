// The running softmax of a row of scores that lie in tensor cores' sums, four lanes to a row.
#pragma once

#include "kernels/transformer/fragments.cuh"
#include "kernels/transformer/partial.cuh"

template <class T, class Combine>
DEVICE T reduce_quad(T value, Combine combine) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

struct RowSoftmax {
    float largest = -FLT_MAX;
    float lane_total = 0.0f;

    // Turns the row's scores into weights, and gives what earlier ones are to be multiplied by.
    template <int COUNT>
    DEVICE float weigh(float (&scores)[COUNT], int h, float scale) {
        float greatest[2] = {-INFINITY, -INFINITY}, sums[2] = {};
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++)
            greatest[i % 2] = fmaxf(greatest[i % 2], scores[i / 2 * 4 + 2 * h + i % 2]);
        // Rounded down, so that the greatest weight is at least 1 however large the scores are.
        const float both =
            fmaxf(largest, __fmul_rd(reduce_quad(fmaxf(greatest[0], greatest[1]), Max{}), scale));
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            float &score = scores[i / 2 * 4 + 2 * h + i % 2];
            score = power_of_2(fmaf(score, scale, -both));
            sums[i % 2] += score;
        }
        const float fade = power_of_2(largest - both);
        lane_total = fmaf(lane_total, fade, sums[0] + sums[1]);
        largest = both;
        return fade;
    }

    DEVICE float total() const { return reduce_quad(lane_total, Sum{}); }
};
