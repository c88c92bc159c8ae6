// A prompt's attention in bf16 on Turing. Each head of q, k and v is narrowed to f16 once, in a
// unit of its own. A value's unit joins its weight, and a row's weights are narrowed in turn.
#pragma once

#include "kernels/mma/narrow.cuh"
#include "kernels/transformer/softmax.cuh"

// Inf and NaN don't count, so that they spoil no other element of their head.
DEVICE float largest_finite(const Pack<uint32_t, 4> &pairs) {
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const uint32_t pair = pairs.values[i / 2];
        const float value = __uint_as_float(i % 2 ? pair & 0xffff0000u : pair << 16);
        largest[i % 2] = fmaxf(largest[i % 2], fmaf(value, 0.0f, fabsf(value))); // Inf gives NaN
    }
    return fmaxf(largest[0], largest[1]);
}

// Narrows heads in shared memory, of which LANES neighbouring threads have stored a chunk each.
// All of a thread's heads go through each step together, which hides the shuffles' latency.
template <int LANES, int THREADS, int HEADS, int PITCH>
DEVICE void narrow_heads(uint4 (&chunks)[HEADS][PITCH], float (&units)[HEADS]) {
    constexpr int STRIDE = THREADS / LANES, OWN = HEADS / STRIDE;
    const int first = threadIdx.x / LANES, chunk = threadIdx.x % LANES;
    Pack<uint32_t, 4> pairs[OWN];
    float largest[OWN];
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        const uint4 words = chunks[first + i * STRIDE][chunk];
        pairs[i] = {words.x, words.y, words.z, words.w};
        largest[i] = largest_finite(pairs[i]);
    }
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
#pragma unroll
        for (float &each : largest) each = fmaxf(each, __shfl_xor_sync(ALL_LANES, each, distance));
    }
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        const float unit = narrowing_unit(__float_as_uint(largest[i]) & EXPONENT_BITS);
        const Pack<uint32_t, 4> narrowed = narrow_pairs(pairs[i], inverse_of_unit(unit));
        const uint32_t *words = narrowed.values;
        chunks[first + i * STRIDE][chunk] = {words[0], words[1], words[2], words[3]};
        if (chunk == 0) units[first + i * STRIDE] = unit;
    }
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
