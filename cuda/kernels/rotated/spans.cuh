// Turning and quantizing a row, a span at a time. Each lane of a warp holds a piece of the span.
#pragma once

#include "backend/rotation.h"
#include "kernels/common/epilogue.cuh"
#include "kernels/common/int8_codes.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/rotated.h"

constexpr int PIECE = 16, SPAN = QV_SPAN_COLUMNS;
static_assert(SPAN == WARP * PIECE);
using Piece = Pack<float, PIECE>;

// Whether a matrix has whole groups only, and each piece of it can move in 16-byte accesses.
// Kernels take this as the template argument WHOLE.
inline bool pieces_are_whole(int64_t columns, const void *matrix, int64_t pitch = 0) {
    return columns % QV_ROTATION_GROUP == 0 && pitch % PIECE == 0 && is_aligned(matrix, 16);
}

// `count` and `whole` are load_pack's.
DEVICE Piece load_piece(const void *array, qv_dtype dtype, int64_t index, int64_t count,
                        bool whole) {
    const auto load = [&](auto *typed) {
        using T = std::remove_const_t<std::remove_pointer_t<decltype(typed)>>;
        return to_floats(load_pack<T, PIECE>(typed + index, count, whole));
    };
    if (dtype == QV_F32) return load(static_cast<const float *>(array));
    if (dtype == QV_F16) return load(static_cast<const f16 *>(array));
    return load(static_cast<const bf16 *>(array));
}

// What the codes from `index` on stand for, still turned if they are.
DEVICE Piece decode_piece(const int8_t *codes, int64_t count, bool whole, float scale) {
    const Pack<int8_t, PIECE> loaded = load_pack<int8_t, PIECE>(codes, count, whole);
    const float step = code_step(scale);
    Piece piece;
#pragma unroll
    for (int i = 0; i < PIECE; i++) piece.values[i] = __fmul_rn(float(loaded.values[i]), step);
    return piece;
}

// For whole warps, in which four neighbouring lanes hold a group. The piece starts at `column`. The
// last pass leaves each lane with the opposite lane's results, so this returns where they start.
template <bool WHOLE, class Index>
DEVICE Index turn_piece(Piece &piece, Index column, Index columns) {
    const int count = WHOLE ? PIECE : int(max64(min64(columns - column, PIECE), 0));
#pragma unroll
    for (int first = 0; first < PIECE; first += 4) {
        if (first + 4 <= count) qv_turn_four(piece.values + first, 1);
    }
    if (count == PIECE) {
#pragma unroll
        for (int first = 0; first < 4; first++) qv_turn_four(piece.values + first, 4);
    }
    const bool in_group = WHOLE || (column | (QV_ROTATION_GROUP - 1)) < columns;
#pragma unroll
    for (float &value : piece.values) {
        const float pair = value + __shfl_xor_sync(ALL_LANES, value, 1);
        const float sum = pair + __shfl_xor_sync(ALL_LANES, pair, 2);
        if (in_group) value = __fmul_rn(sum, 0.5f) - value;
    }
    return in_group ? column ^ 3 * PIECE : column;
}

// As magnitude_bits gives it.
template <int N>
DEVICE uint32_t largest_magnitude(const Pack<float, N> &pack) {
#if __CUDA_ARCH__ >= 800
    float largest = 0.0f;
#pragma unroll
    for (float value : pack.values)
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(value)));
    return magnitude_bits(largest);
#else
    uint32_t largest = 0;
#pragma unroll
    for (float value : pack.values) largest = max(largest, magnitude_bits(value));
    return largest;
#endif
}

DEVICE Pack<int8_t, PIECE> piece_codes(const float *values, float per_unit) {
    uint32_t words[PIECE / 4];
#pragma unroll
    for (int i = 0; i < PIECE / 4; i++)
        words[i] = four_codes(values + 4 * i, per_unit) & (per_unit == 0.0f ? 0 : ~0u);
    Pack<int8_t, PIECE> codes;
    memcpy(&codes, words, sizeof codes);
    return codes;
}

// What a row's scale is made from. Every kernel adds up the squares by lane, then by span, so that
// a normalized row has the same bits whichever of them takes it.
struct alignas(8) Summary {
    uint32_t largest;
    float squares;

    DEVICE Summary over_warp(bool normalizes) const {
#if __CUDA_ARCH__ >= 800
        const uint32_t top = __reduce_max_sync(ALL_LANES, largest);
#else
        const uint32_t top = reduce_warp(largest, Max{});
#endif
        return {top, normalizes ? reduce_warp(squares, Sum{}) : 0.0f};
    }
};

DEVICE Piece load_gains(const qv_input_norm &norm, int64_t column, int64_t columns, bool whole) {
    return load_piece(norm.gain, norm.gain_dtype, column, columns - column, whole);
}

// A hint, for a kernel that still waits for the one before it. The gains' pieces are whole.
DEVICE void prefetch_gains(const qv_input_norm &norm, int64_t columns) {
    if (norm.gain && grid_thread() == 0)
        prefetch_to_l2(norm.gain, uint32_t(columns * dtype_bytes(norm.gain_dtype)));
}

// Multiplies by the norm's gains, and returns the sum of the squares from before.
DEVICE float apply_gains(Piece &piece, const Piece &gains) {
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < PIECE; i++) {
        squares = fmaf(piece.values[i], piece.values[i], squares);
        piece.values[i] = __fmul_rn(piece.values[i], gains.values[i]);
    }
    return squares;
}

// For whole warps: a row's summary from those of its spans, of which there are at most WARP.
DEVICE Summary over_spans(const Summary *spans, int count, bool normalizes) {
    const int lane = threadIdx.x % WARP;
    return (lane < count ? spans[lane] : Summary{}).over_warp(normalizes);
}

// The norm's division changes no code, so it goes into the scale alone.
DEVICE float stored_scale(const Summary &row, const qv_input_norm &norm, int64_t columns) {
    const float scale = scale_from(row.largest);
    if (!norm.gain) return scale;
    return __fmul_rn(scale, rsqrtf(__fadd_rn(__fdiv_rn(row.squares, float(columns)), norm.eps)));
}
