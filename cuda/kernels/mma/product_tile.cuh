// A block's tile of the int8 product on mma.sync. Its int32 sums are scaled by row in their
// registers, 16-bit instructions add the gathered outlier columns to them, and the row's unit, the
// weight scale, bias and activation come just before the only store.
#pragma once

#include "backend/rotation.h"
#include "kernels/common/map_packs.cuh"
#include "kernels/common/row_unit.cuh"
#include "kernels/mma/main_loop.cuh"

static_assert(QV_PANEL_COLUMNS * 2 == PANEL_BYTES && QV_PANEL_STEP * 2 == STEP_BYTES);

template <class T, class Shape>
struct ProductTile {
    // A rotated product has no floats to add, and keeps the bits of its exact integers here.
    using Sums = typename Shape::template Sums<float>;
    static constexpr int PRODUCTS = Shape::DOWN * Shape::ACROSS;

    struct Shared {
        alignas(128) uint8_t ring[Shape::RING_BYTES];
        alignas(16) float2 columns[Shape::N]; // factor and bias
        RowUnit rows[Shape::M];
    };

    const qv_scaled_product &product;
    Shared &shared;
    TileBounds tile;

    // This block's share of `bytes` of depth, which blockIdx.y counts.
    static DEVICE Term share(Operand a, Operand b, int bytes) {
        const int panels = (bytes + PANEL_BYTES - 1) / PANEL_BYTES;
        const auto edge = [&](int part) { return int(panels * part / gridDim.y) * PANEL_BYTES; };
        return {a, b, edge(blockIdx.y), min(edge(blockIdx.y + 1), bytes)};
    }

    // `narrowing_units` has one for each row, if the gathered columns were narrowed to f16.
    DEVICE void fetch_factors(const float *narrowing_units = nullptr) const {
        static_assert(Shape::M <= Shape::THREADS && Shape::N <= Shape::THREADS);
        const int column = tile.left + min(int(threadIdx.x), tile.columns - 1);
        const int row = tile.top + min(int(threadIdx.x), tile.rows - 1);
        const float column_scale = product.b.scales[column], row_scale = product.a.scales[row];
        const float narrowing = narrowing_units ? narrowing_units[row] : 1.0f;
        const float bias = bias_of(product.output, column);
        if (threadIdx.x < Shape::N) shared.columns[threadIdx.x] = {code_step(column_scale), bias};
        RowUnit unit(product.outliers, row_scale);
        unit.size *= narrowing;
        unit.code_worth *= inverse_of_unit(narrowing);
        if (threadIdx.x < Shape::M) shared.rows[threadIdx.x] = unit;
    }

    DEVICE const RowUnit &unit(int down, int half) const {
        return shared.rows[Shape::warp_top() + 16 * down + 8 * half + threadIdx.x % WARP / 4];
    }

    DEVICE void multiply(Sums &sums, ProductDepths depths) const {
        multiply(sums, depths, [] {});
    }

    // `meanwhile` is MmaLoop's, and can fetch the factors.
    template <class Work>
    DEVICE void multiply(Sums &sums, ProductDepths depths, Work meanwhile) const {
        const qv_outliers &outliers = product.outliers;
        const Term codes = share({product.a.codes, int(product.a.pitch)},
                                 {product.b.codes, int(product.b.pitch)}, depths.codes);
        const Term floats = share({outliers.gathered_x, PANEL_BYTES, product.m * PANEL_BYTES},
                                  {outliers.gathered_weight, PANEL_BYTES, product.n * PANEL_BYTES},
                                  depths.floats * int(sizeof(T)));
        MmaLoop<Shape> loop(shared.ring, tile, codes, floats, meanwhile);
        typename Shape::template Sums<int32_t> exact = {};
        loop.template multiply<int8_t>(exact, codes);
#pragma unroll
        for (int i = 0; i < 4 * PRODUCTS; i++) {
            const int down = i / 4 / Shape::ACROSS, across = i / 4 % Shape::ACROSS;
            const int32_t sum = exact[down][across][i % 4];
            sums[down][across][i % 4] = product.rotated
                                            ? __int_as_float(sum)
                                            : float(sum) * unit(down, i % 4 / 2).code_worth;
        }
        loop.template multiply_last<T>(sums, floats);
        loop.end();
    }

    DEVICE void add(float &sum, float more) const {
        sum = product.rotated ? __int_as_float(__float_as_int(sum) + __float_as_int(more))
                              : sum + more;
    }

    DEVICE float preactivation(float sum, const RowUnit &row, float step, float bias) const {
        if (!product.rotated) return fmaf(sum * row.size, step, bias);
        return qv_rotated_output(float(__float_as_int(sum)), row.code_worth, step) + bias;
    }

    // Leaves this block's sums in scratch. The last of a tile's blocks to do so adds up all of
    // them, in a fixed order, and gets true.
    DEVICE bool join_shares(Sums &sums, float *partial_sums) const {
        constexpr int SHARE = PRODUCTS * Shape::THREADS;
        float4 *shares =
            reinterpret_cast<float4 *>(partial_sums) + blockIdx.x * gridDim.y * SHARE + threadIdx.x;
#pragma unroll
        for (int i = 0; i < PRODUCTS; i++) {
            float (&four)[4] = sums[i / Shape::ACROSS][i % Shape::ACROSS];
            __stcg(shares + blockIdx.y * SHARE + i * Shape::THREADS,
                   {four[0], four[1], four[2], four[3]});
            four[0] = four[1] = four[2] = four[3] = 0.0f;
        }
        __threadfence();
        __syncthreads();
        const bool last = threadIdx.x == 0 &&
                          atomicInc(product.arrivals + blockIdx.x, gridDim.y - 1) == gridDim.y - 1;
        if (!__syncthreads_or(last)) return false;
        __threadfence();
#pragma unroll(PRODUCTS > 8 ? 1 : 4)
        for (int part = 0; part < gridDim.y; part++) {
#pragma unroll
            for (int i = 0; i < PRODUCTS; i++) {
                const float4 more = __ldcg(shares + part * SHARE + i * Shape::THREADS);
                float (&four)[4] = sums[i / Shape::ACROSS][i % Shape::ACROSS];
                add(four[0], more.x), add(four[1], more.y), add(four[2], more.z),
                    add(four[3], more.w);
            }
        }
        return true;
    }

    // Each warp turns its results into whole rows in shared memory, and stores those.
    template <class Output = T>
    DEVICE void write(const Sums &sums) const {
        constexpr int PITCH = Shape::WARP_N + PACK, PACKS = Shape::WARP_N / PACK;
        constexpr int ROWS = 32, SLAB_DOWN = ROWS / 16;
        static_assert(Shape::THREADS / WARP * ROWS * PITCH * sizeof(Output) <= Shape::RING_BYTES);
        const qv_layer_output &output = product.output;
        const int lane = threadIdx.x % WARP, left = Shape::warp_left();
        const bool whole = packs_are_whole(product.n, output.y, output.z);
        const bool only_copies =
            whole && output.activation == QV_ACTIVATION_NONE && !output.z && !product.accumulates;
        Output *slab = reinterpret_cast<Output *>(shared.ring) + threadIdx.x / WARP * ROWS * PITCH;
#pragma unroll
        for (int first = 0; first < Shape::DOWN; first += SLAB_DOWN) {
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 2 * SLAB_DOWN * Shape::ACROSS; i++) {
                const int across = i / (2 * SLAB_DOWN), eighth = i % (2 * SLAB_DOWN);
                const int down = first + eighth / 2, column = 8 * across + lane % 4 * 2;
                const float4 two =
                    *reinterpret_cast<const float4 *>(shared.columns + left + column);
                const float *pair = sums[down][across] + eighth % 2 * 2;
                const RowUnit row = unit(down, eighth % 2);
                *reinterpret_cast<uint32_t *>(slab + (8 * eighth + lane / 4) * PITCH + column) =
                    pack_pair<Output>(preactivation(pair[0], row, two.x, two.y),
                                      preactivation(pair[1], row, two.z, two.w));
            }
            __syncwarp();
            const int top = Shape::warp_top() + 16 * first, column = left + lane % PACKS * PACK;
            if (only_copies) {
                Output *y = static_cast<Output *>(output.y) + tile.left + column;
#pragma unroll
                for (int i = 0; i < ROWS; i += WARP / PACKS) {
                    const int row = i + lane / PACKS;
                    const auto z =
                        load_pack<Output, PACK>(slab + row * PITCH + lane % PACKS * PACK);
                    if (top + row < tile.rows && column < tile.columns)
                        store_pack(y + (tile.top + top + row) * product.n, z);
                }
                continue;
            }
#pragma unroll 1
            for (int row = lane / PACKS; row < min(ROWS, tile.rows - top); row += WARP / PACKS) {
                store_outputs(output, (tile.top + top + row) * product.n + tile.left + column,
                              load_pack<Output, PACK>(slab + row * PITCH + lane % PACKS * PACK),
                              tile.columns - column, whole, product.accumulates);
            }
        }
    }
};
