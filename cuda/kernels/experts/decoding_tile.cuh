// A tile of a grouped product on 16-bit tensor cores, for any kind of stack and either direction.
//
// A stage passes through registers, where the weights are decoded, into one of two buffers. So one
// stage is fetched while the one before it is multiplied, and no float weight reaches memory.
#pragma once

#include "kernels/experts/readers.cuh"
#include "kernels/experts/tiles.cuh"
#include "kernels/mma/stages.cuh"

constexpr int TILE_SIDE = 128, TILE_HALF = TILE_SIDE / 2, TILE_THREADS = 8 * WARP;
constexpr int STAGE_DEPTH = 64, STAGE_ROW = 2 * STAGE_DEPTH;

// Both operands are in swizzled rows of 128 bytes. The weights are two squares: going forward of 64
// features by the depth, and going backward of the depth by 64 columns.
struct DecodedStage {
    alignas(1024) uint8_t x[TILE_SIDE * STAGE_ROW], weights[TILE_SIDE * STAGE_ROW];
};

union DecodingShared {
    DecodedStage stages[2];
    struct {
        // Half of the rows at a time, padded so that neither writing nor reading them conflicts.
        float sums[TILE_HALF][TILE_SIDE / PIECE * (PIECE + 4) + 8];
        alignas(16) float steps[TILE_SIDE];
    } results;
};

// A Multiplier holds the sums. It has publish(), for after a stage was stored; wait(), for its last
// product to end; multiply(stage); and for_each_pair(half, body), which gives body(row, column, two
// sums) for one half of the rows.
template <class T, bool BACKWARD, class Multiplier>
class DecodingTile {
  public:
    DEVICE DecodingTile(const qv_grouped_job &job, DecodingShared &shared, ExpertTile tile)
        : job(job), args(job.args), shared(shared), tile(tile), multiplier(tile.rows),
          gated(!BACKWARD && qv_is_gated(&args)), width(int(qv_grouped_width(&args))) {}

    DEVICE void run() {
        const float scale =
            BACKWARD ? 0.0f : scale_of_row(args.stack, stack_row(threadIdx.x % TILE_SIDE));
        if (args.stack.kind == QV_STACK_FOURBIT) {
            multiply(FourbitReader<T>(job));
        } else if constexpr (BACKWARD) {
            multiply(ScaledCodeReader<T>(job));
        } else if (args.stack.kind == QV_STACK_FLOAT) {
            multiply(PlainReader<T>(job));
        } else {
            multiply(CodeReader<T>(job));
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (half * TILE_HALF >= tile.rows) break;
            __syncthreads();
            if (half == 0 && threadIdx.x < TILE_SIDE)
                shared.results.steps[threadIdx.x] = code_step(scale);
            multiplier.for_each_pair(half, [&](int row, int column, float first, float second) {
                *reinterpret_cast<float2 *>(sums_at(row, column)) = {first, second};
            });
            __syncthreads();
            write(half * TILE_HALF + threadIdx.x / 4);
        }
    }

  private:
    const qv_grouped_job &job;
    const qv_grouped_product_args &args;
    DecodingShared &shared;
    ExpertTile tile;
    Multiplier multiplier;
    bool gated; // the tile's first half are then the gates of its second half
    int width;

    // Of the result before its activation. It may lie past the end, which is the gates' for a gate.
    DEVICE int column_of(int line) const {
        if (!gated) return tile.across * TILE_SIDE + line;
        return tile.across * TILE_HALF + line % TILE_HALF + line / TILE_HALF * (width / 2);
    }

    DEVICE int64_t stack_row(int line) const {
        return tile.expert * args.stack.n + min(column_of(line), width - 1);
    }

    template <class Reader>
    DEVICE void multiply(const Reader &reader) {
        constexpr int X_PASSES = 4, X_ROWS = TILE_SIDE / X_PASSES;
        const int depth = int(BACKWARD ? args.stack.n : args.stack.k);
        const int line = threadIdx.x / 4, piece = threadIdx.x % 4;
        const int x_row = threadIdx.x / 8, x_chunk = threadIdx.x % 8;
        int sources[X_PASSES];
#pragma unroll
        for (int pass = 0; pass < X_PASSES; pass++)
            sources[pass] = source_row(args, tile.top + min(x_row + pass * X_ROWS, tile.rows - 1));
        const typename Reader::Row rows[2] = {reader.row(stack_row(line)),
                                              reader.row(stack_row(line + TILE_HALF))};
        typename Reader::Fetched weights[2];
        uint4 x[X_PASSES];
        const auto fetch = [&](int start) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                if constexpr (BACKWARD) {
                    const int column = column_of(half * TILE_HALF + piece * PIECE);
                    weights[half] =
                        reader.fetch(reader.row(tile.expert * args.stack.n + start + line), column,
                                     start + line < depth && column < width);
                } else {
                    const int column = start + piece * PIECE;
                    weights[half] = reader.fetch(rows[half], column, column < depth);
                }
            }
            const int column = start + x_chunk * 8;
#pragma unroll
            for (int pass = 0; pass < X_PASSES; pass++) {
                const T *from =
                    static_cast<const T *>(args.x) + int64_t(sources[pass]) * depth + column;
                x[pass] = {};
                if (column < depth && x_row + pass * X_ROWS < tile.rows)
                    x[pass] = __ldcg(reinterpret_cast<const uint4 *>(from));
            }
        };

        fetch(0);
#pragma unroll 1
        for (int start = 0; start < depth; start += STAGE_DEPTH) {
            DecodedStage &stage = shared.stages[start / STAGE_DEPTH % 2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const Pack<uint32_t, 8> decoded = reader.decode(weights[half]);
#pragma unroll
                for (int chunk = 0; chunk < 2; chunk++) {
                    const uint32_t *words = decoded.values + 4 * chunk;
                    *reinterpret_cast<uint4 *>(stage.weights + half * TILE_HALF * STAGE_ROW +
                                               swizzled<STAGE_ROW>(line, 2 * piece + chunk)) = {
                        words[0], words[1], words[2], words[3]};
                }
            }
#pragma unroll
            for (int pass = 0; pass < X_PASSES; pass++) {
                if (pass * X_ROWS >= tile.rows) continue;
                *reinterpret_cast<uint4 *>(stage.x + pass * X_ROWS * STAGE_ROW +
                                           swizzled<STAGE_ROW>(x_row, x_chunk)) = x[pass];
            }
            multiplier.publish();
            fetch(start + STAGE_DEPTH);
            multiplier.wait();
            __syncthreads();
            multiplier.multiply(stage);
        }
        multiplier.wait();
    }

    DEVICE float *sums_at(int row, int line) const {
        return shared.results.sums[row % TILE_HALF] + line + line / PIECE * 4;
    }

    // A piece of the result before its activation.
    DEVICE Pack<T, PIECE> finished(int row, int line) const {
        Piece piece = load_pack<float, PIECE>(sums_at(row, line));
        if constexpr (!BACKWARD) {
            const Piece steps = load_pack<float, PIECE>(shared.results.steps + line);
#pragma unroll
            for (int i = 0; i < PIECE; i++)
                piece.values[i] = forward_output(args.stack, piece.values[i], steps.values[i]);
        }
        return from_floats<T>(piece);
    }

    DEVICE void store(void *matrix, int columns, int row, int column,
                      const Pack<T, PIECE> &piece) const {
        if (row < tile.rows && column < columns)
            store_pack(static_cast<T *>(matrix) + int64_t(tile.top + row) * columns + column, piece);
    }

    // Four lanes take a row, and each a piece of either half.
    DEVICE void write(int row) const {
        const int line = threadIdx.x % 4 * PIECE, column = column_of(line);
        if (gated) {
            if (column >= width / 2) return;
            const Pack<T, PIECE> gates = finished(row, line), ups = finished(row, line + TILE_HALF);
            Piece y;
#pragma unroll
            for (int i = 0; i < PIECE; i++)
                y.values[i] = swiglu(to_float(gates.values[i]), to_float(ups.values[i]));
            store(args.y, width / 2, row, column, from_floats<T>(y));
            if (!args.z || row >= tile.rows) return;
            // The kernel mustn't depend on z's address, or keeping z could change y.
            T *z = static_cast<T *>(args.z) + int64_t(tile.top + row) * width + column;
            store_pack(z, gates, PIECE, is_aligned(z, 16));
            store_pack(z + width / 2, ups, PIECE, is_aligned(z, 16));
            return;
        }
#pragma unroll 1
        for (int offset = 0; offset < TILE_SIDE; offset += TILE_HALF) {
            if (BACKWARD && args.stack.kind == QV_STACK_INT8_ROTATED) {
                Piece piece = load_pack<float, PIECE>(sums_at(row, line + offset));
                const int place = turn_piece<false>(piece, column + offset, width);
                store(args.y, width, row, place, from_floats<T>(piece));
            } else {
                store(args.y, width, row, column + offset, finished(row, line + offset));
            }
        }
    }
};

template <class T, bool BACKWARD, class Multiplier>
DEVICE void run_decoding_tile(const qv_grouped_job &job, int across) {
    extern __shared__ __align__(1024) uint8_t shared[];
    let_next_kernel_start();
    wait_for_previous_kernel();
    const ExpertTile tile = find_tile<TILE_SIDE>(job.args.choices, across);
    if (!needs_product<TILE_SIDE>(job.args, tile)) return;
    DecodingTile<T, BACKWARD, Multiplier>(job, *reinterpret_cast<DecodingShared *>(shared), tile)
        .run();
}

template <class Kernel>
cudaError_t launch_decoding_tiles(const qv_gpu *gpu, const qv_grouped_job &job, Kernel kernel) {
    static_assert(sizeof(DecodingShared) <= 64 * 1024, "all that Turing has");
    const int across = int(ceil_div(qv_grouped_width(&job.args), TILE_SIDE));
    const dim3 grid = expert_grid(job.args.choices, TILE_SIDE, across);
    return launch(gpu, {grid, TILE_THREADS, sizeof(DecodingShared), true}, kernel, job, across);
}
