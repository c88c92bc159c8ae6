// Which rows of which expert a block takes. Only the GPU knows the routing, so a grid has room for
// the most tiles that any routing can need, and the blocks that find none leave.
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/experts.h"

struct ExpertTile {
    int expert; // the number of experts, for rows without one
    int top, rows;
    int across; // which of the tiles along the rows
};

// For tiles of M rows, `across` of them side by side. Each expert's last may be short.
inline dim3 expert_grid(const qv_choices &choices, int m, int64_t across) {
    const int64_t rows = choices.tokens * choices.top_k;
    const int64_t groups = min64(choices.starts ? choices.experts + 1 : 1, rows);
    return dim3((rows + groups * (m - 1)) / m * across);
}

// An expert's rows, and how many rows of tiles come before them.
struct ExpertRows {
    int expert, begin, end, tiles_before;
};

// For whole warps: the expert that has this row of tiles, or no rows if there are fewer.
template <int M>
DEVICE ExpertRows find_expert(const qv_choices &choices, int tile_row) {
    constexpr int EACH = 4; // experts that a lane looks at
    const int rows = int(choices.tokens * choices.top_k), lane = threadIdx.x % WARP;
    const uint32_t experts = uint32_t(choices.experts);
    if (!choices.starts) return {0, 0, rows, 0};
    int passed = 0;
#pragma unroll 1
    for (uint32_t first = lane * EACH; first - lane * EACH <= experts; first += WARP * EACH) {
        int bounds[EACH + 1], tiles[EACH], own = 0;
#pragma unroll
        for (int i = 0; i <= EACH; i++)
            bounds[i] = first + i <= experts ? choices.starts[first + i] : rows;
#pragma unroll
        for (int i = 0; i < EACH; i++)
            own += tiles[i] = int((uint32_t(bounds[i + 1] - bounds[i]) + M - 1) / M);
        int through = own;
#pragma unroll
        for (int distance = 1; distance < WARP; distance *= 2) {
            const int lower = __shfl_up_sync(ALL_LANES, through, distance);
            if (lane >= distance) through += lower;
        }
        ExpertRows found = {};
        int before = passed + through - own;
#pragma unroll
        for (int i = 0; i < EACH; before += tiles[i++]) {
            if (before <= tile_row) found = {int(first + i), bounds[i], bounds[i + 1], before};
        }
        if (const unsigned later = __ballot_sync(ALL_LANES, tile_row < passed + through)) {
            const auto of_finder = [&](int value) {
                return __shfl_sync(ALL_LANES, value, __ffs(later) - 1);
            };
            return {of_finder(found.expert), of_finder(found.begin), of_finder(found.end),
                    of_finder(found.tiles_before)};
        }
        passed += __shfl_sync(ALL_LANES, through, WARP - 1);
    }
    return {};
}

// For whole warps of a block in expert_grid. A block without work gets no rows.
template <int M>
DEVICE ExpertTile find_tile(const qv_choices &choices, int across) {
    // An expert's tiles are taken down bands of 2048 rows, which keeps a wave's operands in L2.
    constexpr int BAND = 2048 / M;
    const int tile_row = blockIdx.x / across;
    const ExpertRows of = find_expert<M>(choices, tile_row);
    if (of.begin == of.end) return {};
    const int down = int((uint32_t(of.end - of.begin) + M - 1) / M);
    const int band_top = (tile_row - of.tiles_before) / BAND * BAND;
    const int height = min(BAND, down - band_top);
    const int within = blockIdx.x - (of.tiles_before + band_top) * across;
    const int top = of.begin + (band_top + within % height) * M;
    return {of.expert, top, min(M, of.end - top), within / height};
}

// The row of x that a row of the product reads.
DEVICE int source_row(const qv_grouped_product_args &args, int row) {
    return args.x_by_token ? args.choices.row_tokens[row] : row;
}

DEVICE void zero_columns(void *matrix, qv_dtype dtype, int64_t width, ExpertTile tile, int n) {
    for (int i = threadIdx.x; i < tile.rows * n; i += blockDim.x) {
        const int64_t column = int64_t(tile.across) * n + i % n;
        if (column < width) store_float(matrix, dtype, (tile.top + i / n) * width + column, 0.0f);
    }
}

// Whether a tile of N columns has anything to multiply. Rows without an expert get their zeros.
template <int N>
DEVICE bool needs_product(const qv_grouped_product_args &args, ExpertTile tile) {
    if (tile.expert < args.choices.experts || args.adds_to_y) {
        return tile.rows > 0 && tile.expert < args.choices.experts;
    }
    const int64_t width = qv_grouped_width(&args);
    if (args.z) zero_columns(args.z, args.y_dtype, width, tile, N);
    if (qv_is_gated(&args)) {
        zero_columns(args.y, args.y_dtype, width / 2, tile, N / 2);
    } else {
        zero_columns(args.y, args.y_dtype, width, tile, N);
    }
    return false;
}

// Going forward, the sum for a row of the stack is multiplied by the step of this scale.
DEVICE float scale_of_row(const qv_stack &stack, int64_t row) {
    const bool has_row_scales = stack.kind == QV_STACK_INT8 || stack.kind == QV_STACK_INT8_ROTATED;
    return has_row_scales ? stack.scales[row] : 127.0f;
}

DEVICE float forward_output(const qv_stack &stack, float sum, float step) {
    return stack.kind == QV_STACK_FLOAT ? sum : weight_only_z(sum, step, -0.0f);
}

// Of values that are already rounded, with the bits of the activation's own pass.
DEVICE float swiglu(float gate, float up) {
    return __fmul_rn(activate<QV_ACTIVATION_SILU>(gate), up);
}
