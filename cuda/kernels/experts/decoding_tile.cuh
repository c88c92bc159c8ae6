// A tile of a grouped product on 16-bit tensor cores, for any kind of stack and either direction.
//
// A stage's weights pass through registers, where they are decoded, into one of two buffers. So one
// stage is fetched while the one before it is multiplied, and no float weight reaches memory.
// Asking L2 for later stages too was slower.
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

// Brings a tile's rows of x into a stage. Turing has no asynchronous copy, so there they wait in
// registers until `finish`. Rows past the tile's end hold anything, and their results are dropped.
template <class T>
class RowFetcher {
  public:
    DEVICE RowFetcher(const qv_grouped_product_args &args, ExpertTile tile) : args(args) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const int row = pass * ROWS_A_PASS + threadIdx.x / 8;
            sources[pass] = row < tile.rows ? source_row(args, tile.top + row) : -1;
        }
    }

    DEVICE void start(DecodedStage &stage, int first, int depth) {
        const int column = first + threadIdx.x % 8 * 8;
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (sources[pass] < 0) continue;
            const T *from =
                static_cast<const T *>(args.x) + int64_t(sources[pass]) * depth + column;
            if constexpr (COMPILING_FOR_TURING) {
                held[pass] = column < depth ? *reinterpret_cast<const uint4 *>(from) : uint4{};
            } else {
                start_copy(shared_address(place(stage, pass)), from, column < depth);
            }
        }
        if constexpr (!COMPILING_FOR_TURING) end_copy_group();
    }

    DEVICE void finish(DecodedStage &stage) const {
        if constexpr (COMPILING_FOR_TURING) {
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++) *place(stage, pass) = held[pass];
        } else {
            wait_for_copy_groups<0>();
        }
    }

  private:
    static constexpr int ROWS_A_PASS = TILE_THREADS / 8, PASSES = TILE_SIDE / ROWS_A_PASS;
    const qv_grouped_product_args &args;
    int sources[PASSES];
    uint4 held[PASSES] = {};

    static DEVICE uint4 *place(DecodedStage &stage, int pass) {
        return reinterpret_cast<uint4 *>(stage.x + pass * ROWS_A_PASS * STAGE_ROW +
                                         swizzled<STAGE_ROW>(threadIdx.x / 8, threadIdx.x % 8));
    }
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
        const int depth = int(BACKWARD ? args.stack.n : args.stack.k);
        const int line = threadIdx.x / 4, piece = threadIdx.x % 4;
        const typename Reader::Row rows[2] = {reader.row(stack_row(line)),
                                              reader.row(stack_row(line + TILE_HALF))};
        typename Reader::Fetched weights[2];
        const auto fetch_weights = [&](int start) {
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
        };
        const auto stage_at = [&](int start) -> DecodedStage & {
            return shared.stages[start / STAGE_DEPTH % 2];
        };

        fetch_weights(0);
        RowFetcher<T> x(args, tile);
        x.start(stage_at(0), 0, depth);
#pragma unroll 1
        for (int start = 0; start < depth; start += STAGE_DEPTH) {
            DecodedStage &stage = stage_at(start);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const Pairs decoded = reader.decode(weights[half]);
#pragma unroll
                for (int chunk = 0; chunk < 2; chunk++) {
                    const uint32_t *words = decoded.values + 4 * chunk;
                    *reinterpret_cast<uint4 *>(stage.weights + half * TILE_HALF * STAGE_ROW +
                                               swizzled<STAGE_ROW>(line, 2 * piece + chunk)) = {
                        words[0], words[1], words[2], words[3]};
                }
            }
            x.finish(stage);
            multiplier.publish();
            multiplier.wait();
            __syncthreads();
            const int next = start + STAGE_DEPTH;
            fetch_weights(next);
            if (next < depth) x.start(stage_at(next), next, depth);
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
            store_pack(static_cast<T *>(matrix) + int64_t(tile.top + row) * columns + column,
                       piece);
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
