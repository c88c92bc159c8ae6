// A prompt's attention in bf16 on Turing. Each head of q, k and v is narrowed to f16 once, in a
// unit of its own. A value's unit joins its weight, and a row's weights are narrowed in turn.
#pragma once

#include "kernels/mma/narrow.cuh"
#include "kernels/transformer/softmax.cuh"

// LANES neighbouring lanes hold a head. Inf and NaN don't count for its unit, so that they spoil no
// other element. Gives the unit.
template <int LANES>
DEVICE float narrow_head(uint4 &chunk) {
    Pack<uint32_t, 4> pairs = {chunk.x, chunk.y, chunk.z, chunk.w};
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const uint32_t exponent = pairs.values[i / 2] << i % 2 * 16 & EXPONENT_BITS;
        if (exponent != EXPONENT_BITS) largest = max(largest, exponent);
    }
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
        largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    const float unit = narrowing_unit(largest);
    pairs = narrow_pairs(pairs, inverse_of_unit(unit));
    chunk = {pairs.values[0], pairs.values[1], pairs.values[2], pairs.values[3]};
    return unit;
}

// The units of a warp's WarpRows.
template <class Rows>
class NarrowedRows {
    static constexpr int SCORES = 8 * Rows::KEY_STEPS;

  public:
    DEVICE explicit NarrowedRows(Rows &rows) : rows(rows) {}

    DEVICE void narrow_queries() {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            uint32_t largest = 0;
#pragma unroll
            for (const auto &step : rows.q)
                largest = raise_exponent(raise_exponent(largest, step[h]), step[2 + h]);
            query_units[h] = narrowing_unit(reduce_quad(largest, Max{}));
            const float factor = inverse_of_unit(query_units[h]);
#pragma unroll
            for (auto &step : rows.q) {
                step[h] = narrow_pair(step[h], factor, factor);
                step[2 + h] = narrow_pair(step[2 + h], factor, factor);
            }
        }
    }

    DEVICE void restore_scores(float (&scores)[SCORES], const float *key_units) const {
#pragma unroll
        for (int i = 0; i < SCORES; i++) scores[i] *= query_units[i / 2 % 2] * key_units[key_of(i)];
    }

    // In place of the rows' own take_weights.
    DEVICE void take_weights(float (&weights)[SCORES], const float *value_units) {
        float greatest[2] = {}, factors[2];
#pragma unroll
        for (int i = 0; i < SCORES; i++) {
            weights[i] *= value_units[key_of(i)];
            greatest[i / 2 % 2] = fmaxf(greatest[i / 2 % 2], weights[i]);
        }
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const float old_unit = weight_unit(h), fade = rows.fades[h];
            heaviest[h] = fmaxf(heaviest[h] * fade, reduce_quad(greatest[h], Max{}));
            factors[h] = inverse_of_unit(weight_unit(h));
            rows.fades[h] = fade * old_unit * factors[h];
        }
#pragma unroll
        for (int i = 0; i < SCORES; i++) weights[i] *= factors[i / 2 % 2];
        rows.template take_weights<f16>(weights);
    }

    DEVICE void restore_sums() const {
#pragma unroll
        for (int i = 0; i < 8 * Rows::HEAD_STEPS; i++) rows.weighted[i] *= weight_unit(i / 2 % 2);
    }

  private:
    Rows &rows;
    float query_units[2];
    float heaviest[2] = {}; // of the weights so far, each times its value's unit

    static DEVICE int key_of(int score) { return score / 4 * 8 + threadIdx.x % 4 * 2 + score % 2; }

    DEVICE float weight_unit(int h) const {
        return narrowing_unit(__float_as_uint(heaviest[h]) & EXPONENT_BITS);
    }
};
