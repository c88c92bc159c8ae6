// The forward product where experts have few rows each, at the speed that their weights can be read.
//
// The weights go from memory straight into registers and are the MMA's wide operand. A lane takes a
// piece of a row, which isn't the MMA's order of k, but any order does as long as x follows it. A
// block's warps share out k and add up at the end.
#include "backend/rotation.h"
#include "kernels/experts/readers.cuh"
#include "kernels/experts/tiles.cuh"
#include "kernels/mma/instructions.cuh"

namespace {

// A line is a row of the stack. With SwiGLU, a block's first half are gates of its second half.
constexpr int ROWS = 8, LINES = 32, MAX_WARPS = 10, WARPS_AN_SM = 2 * MAX_WARPS;
constexpr int HALF_CHUNK = 4 * PIECE, CHUNK = 2 * HALF_CHUNK; // what a warp takes at a time

template <class T, class Reader>
struct Block {
    static constexpr int WORDS = PIECE * sizeof(T) / 4;
    using Sum = SumOf<T>;
    using Sums = Sum[LINES / 16][4];

    struct Shared {
        Sum of_warp[MAX_WARPS][ROWS][LINES + 4];
        float line_steps[LINES], row_steps[ROWS];
    };

    const qv_grouped_job &job;
    const qv_grouped_product_args &args;
    Shared &shared;
    ExpertTile tile;
    bool gated;
    int k, outputs, width; // the last is how many outputs a block has

    DEVICE Block(const qv_grouped_job &job, Shared &shared, ExpertTile tile)
        : job(job), args(job.args), shared(shared), tile(tile), gated(qv_is_gated(&args)),
          k(int(args.stack.k)), outputs(int(args.stack.n) >> gated), width(LINES >> gated) {}

    DEVICE int feature_of(int line) const {
        return min(tile.across * width + (line & (width - 1)), outputs - 1) +
               (line < width ? 0 : outputs);
    }

    DEVICE int64_t stack_row(int line) const {
        return tile.expert * args.stack.n + feature_of(line);
    }

    DEVICE void multiply(Sums &sums) const {
        const int line = threadIdx.x % WARP / 4, stride = blockDim.x / WARP * CHUNK;
        const Reader reader(job);
        typename Reader::Row rows[LINES / 8];
        typename Reader::Fetched fetched[2][LINES / 8];
        int column = threadIdx.x / WARP * CHUNK + threadIdx.x % 4 * PIECE;
        const auto fetch = [&] {
#pragma unroll
            for (int i = 0; i < LINES / 4; i++) {
                const int at = column + i % 2 * HALF_CHUNK;
                fetched[i % 2][i / 2] = reader.fetch(rows[i / 2], at, at < k);
            }
        };
#pragma unroll
        for (int r = 0; r < LINES / 8; r++) rows[r] = reader.row(stack_row(8 * r + line));
        const int64_t source = source_row(args, tile.top + min(line, tile.rows - 1));
        fetch();
        const T *x = static_cast<const T *>(args.x) + source * k;
#pragma unroll 1
        for (int left = k - threadIdx.x / WARP * CHUNK; left > 0; left -= stride) {
            Pack<uint32_t, WORDS> inputs[2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const int at = column + half * HALF_CHUNK;
                inputs[half] = load_pack<uint32_t, WORDS>(
                    reinterpret_cast<const uint32_t *>(x + at), at < k && line < tile.rows, true);
            }
#pragma unroll
            for (int i = 0; i < LINES / 8; i++) {
                const int half = i / 2, w = i % 2;
                const Pack<uint32_t, WORDS> upper = reader.decode(fetched[half][2 * w]);
                const Pack<uint32_t, WORDS> lower = reader.decode(fetched[half][2 * w + 1]);
#pragma unroll
                for (int word = 0; word < WORDS; word += 2) {
                    const uint32_t wide[4] = {upper.values[word], lower.values[word],
                                              upper.values[word + 1], lower.values[word + 1]};
                    mma<T>(sums[w], wide, inputs[half].values + word);
                }
            }
            column += stride;
            fetch();
        }
    }

    // Rounded to the dtype, and saved if the caller keeps it.
    DEVICE float preactivation(int row, int line) const {
        Sum sum = 0;
        for (int warp = 0; warp < blockDim.x / WARP; warp++) sum += shared.of_warp[warp][row][line];
        const float step = shared.line_steps[line];
        const float z = rounded_to(
            args.y_dtype, sizeof(T) == 1 ? qv_rotated_output(sum, shared.row_steps[row], step)
                                         : forward_output(args.stack, sum, step));
        if (args.z)
            store_float(args.z, args.y_dtype, (tile.top + row) * args.stack.n + feature_of(line), z);
        return z;
    }

    DEVICE void run() const {
        const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
        // These are loaded now and used last, so that nothing waits for them.
        const float line_scale = scale_of_row(args.stack, stack_row(lane));
        const int source = source_row(args, tile.top + min(lane, tile.rows - 1));
        Sums sums = {};
        multiply(sums);
        if (warp == 0) shared.line_steps[lane] = code_step(line_scale);
        if (sizeof(T) == 1 && threadIdx.x < ROWS)
            shared.row_steps[lane] = code_step(job.x_scales[source]);
#pragma unroll
        for (int i = 0; i < LINES / 4; i++)
            shared.of_warp[warp][lane % 4 * 2 + i % 2][i / 2 * 8 + lane / 4] = sums[i / 4][i % 4];
        __syncthreads();
        for (int item = threadIdx.x; item < tile.rows * width; item += blockDim.x) {
            const int row = item / width, line = item % width, output = tile.across * width + line;
            if (output >= outputs) continue;
            float y = preactivation(row, line);
            if (gated) y = swiglu(y, preactivation(row, line + width));
            store_float(args.y, args.y_dtype, int64_t(tile.top + row) * outputs + output, y);
        }
    }
};

template <class T, class Reader>
__global__ void __launch_bounds__(MAX_WARPS *WARP, sizeof(typename Reader::Fetched) > 16 ? 1 : 2)
    few_rows(const __grid_constant__ qv_grouped_job job, int across) {
    __shared__ typename Block<T, Reader>::Shared shared;
    let_next_kernel_start();
    wait_for_previous_kernel();
    const ExpertTile tile = find_tile<ROWS>(job.args.choices, across);
    if (needs_product<LINES>(job.args, tile)) Block<T, Reader>(job, shared, tile).run();
}

} // namespace

QV_LAUNCHER qv_launch_grouped_few_rows(const qv_gpu *gpu, const qv_grouped_job *job) {
    const qv_grouped_product_args &args = job->args;
    const int across = int(ceil_div(args.stack.n, LINES));
    const dim3 grid = expert_grid(args.choices, ROWS, across);
    // As many warps as let all blocks run at once, unless their number mustn't change the sums.
    const int64_t fitting = WARPS_AN_SM / ceil_div(grid.x, gpu->sm_count);
    const int64_t most_warps = args.choices.starts ? min64(max64(fitting, 4), MAX_WARPS) : MAX_WARPS;
    const int64_t chunks = ceil_div(args.stack.k, CHUNK);
    const Launch shape{grid, int(ceil_div(chunks, ceil_div(chunks, most_warps))) * WARP, 0, true};
    if (args.x_dtype == QV_I8)
        return launch(gpu, shape, few_rows<int8_t, PlainReader<int8_t>>, *job, across);
    return with_16_bit_type(args.x_dtype, [&](auto type) {
        using T = decltype(type);
        const auto kernel = args.stack.kind == QV_STACK_FLOAT     ? few_rows<T, PlainReader<T>>
                            : args.stack.kind == QV_STACK_FOURBIT ? few_rows<T, FourbitReader<T>>
                                                                  : few_rows<T, CodeReader<T>>;
        return launch(gpu, shape, kernel, *job, across);
    });
}
