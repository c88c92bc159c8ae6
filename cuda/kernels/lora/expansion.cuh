// The arithmetic of an expansion, which its two kernels share so that a row has the same bits in
// both. A warp's tile has 32 columns.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/lora/fragments.cuh"

constexpr int TILE_COLUMNS = 4 * UNIT;

// For two rows, 8 apart. Number j has the values 2j and 2j + 1 of the lane's unit in each.
using RowPairSums = float[UNIT / 2][4];

// Four ranks of each of the columns that a lane gives to the products.
using Up = Four[UNIT / 2];

// For the tile at column `left`, and the lane's ranks from `rank` on.
DEVICE void load_up(Up &up, const qv_expansion &term, int64_t left, int64_t rank) {
    const int64_t column = left + lane_group() / 2 * UNIT + lane_group() % 2;
    const int columns = rank < term.low.rank ? count_within(column, term.wide.columns, UNIT) : 0;
    const float *source = term.up + column * term.low.rank + rank;
#pragma unroll
    for (int j = 0; j < UNIT / 2; j++, source += 2 * term.low.rank)
        up[j] = load_pack<float, 4>(source, 2 * j < columns, true);
}

template <bool TENSOR_CORES>
DEVICE void multiply_row_pair(RowPairSums &sums, const Four &upper, const Four &lower, float scale,
                              const Up &up) {
#pragma unroll
    for (int r = 0; r < 4; r += 2) {
        const float scaled[] = {
            __fmul_rn(upper.values[r], scale), __fmul_rn(lower.values[r], scale),
            __fmul_rn(upper.values[r + 1], scale), __fmul_rn(lower.values[r + 1], scale)};
#pragma unroll
        for (int j = 0; j < UNIT / 2; j++)
            multiply<TENSOR_CORES, false>(sums[j], scaled, {up[j].values[r], up[j].values[r + 1]});
    }
}

// `row` is 0 or 1.
DEVICE float &sum_at(RowPairSums &sums, int row, int value) {
    return sums[value / 2][2 * row + value % 2];
}

template <class T>
DEVICE Unit<T> plus_sums(const Unit<T> &unit, RowPairSums &sums, int row) {
    Floats values = values_of<T>(unit);
#pragma unroll
    for (int j = 0; j < UNIT; j++) values.values[j] += sum_at(sums, row, j);
    return unit_of<T>(values);
}

template <class T>
DEVICE Unit<T> swiglu(const Unit<T> &gate, const Unit<T> &up) {
    return unit_of<T>(times(activate(QV_ACTIVATION_SILU, values_of<T>(gate)), values_of<T>(up)));
}
