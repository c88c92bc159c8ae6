// The forward product where experts have few rows each, at the speed that their weights can be
// read.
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
constexpr int CHUNK = 128; // the columns that a warp takes at a time

// A reader of 4 bits that takes two pieces at once, which share a scale, and decodes by a
// PairTable.
template <class T>
struct RunReader {
    static constexpr int RUN = QV_STREAMED_FOURBIT_RUN;
    using Row = int64_t; // the index of its first value
    struct Fetched {
        Codes codes;
        StoredScale scale;
    };
    const qv_gpu_fourbit &weight;
    const float *book;
    uint32_t own_column;
    float offset;

    DEVICE RunReader(const qv_grouped_job &job)
        : weight(job.fourbit), offset(weight.book ? *weight.parts.offset : 0.0f) {}

    // By the whole block, before the first decode().
    DEVICE void fill_table() {
        __shared__ PairTable table;
        table.fill<T>(weight, threadIdx.x / WARP, blockDim.x / WARP);
        __syncthreads();
        book = table.book;
        own_column = table.own_column();
        asm volatile("" : "+r"(own_column)::"memory"); // keeps the look-ups behind the barrier
    }

    DEVICE Row row(int64_t index) const { return weight.parts.first + index * weight.parts.k; }

    // A run that isn't wanted gets the row's first scale.
    DEVICE Fetched fetch(Row row, int column, bool wanted) const {
        const uint64_t index = row + (wanted ? column : 0);
        return {
            stream_codes(reinterpret_cast<const int8_t *>(weight.parts.codes) + index / 2, wanted),
            load_scale(weight, index >> weight.block_shift)};
    }

    DEVICE Pack<uint32_t, RUN / 2> decode(const Fetched &fetched) const {
        float scale = fetched.scale.factor;
        if (weight.book) scale = nested_scale(book[fetched.scale.code], scale, offset);
        Pack<uint32_t, RUN / 2> pairs;
#pragma unroll
        for (int i = 0; i < RUN / 2; i++) {
            const uint32_t pair =
                look_up_pair(own_column, fetched.codes.values[i / 4], byte_picker(i % 4));
            pairs.values[i] = scale_pair<T>(pair, pack_pair<T>(scale, scale), 0);
        }
        return pairs;
    }
};

template <class T, class Reader>
struct Block {
    // A lane reads COLUMNS of a line at once, and has PARTS of those in a chunk.
    static constexpr bool READS_RUNS = std::is_same_v<Reader, RunReader<T>>;
    static constexpr int COLUMNS = READS_RUNS ? QV_STREAMED_FOURBIT_RUN : PIECE;
    static constexpr int PARTS = CHUNK / (4 * COLUMNS), WORDS = COLUMNS * sizeof(T) / 4;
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
        Reader reader(job);
        typename Reader::Row rows[LINES / 8];
        typename Reader::Fetched fetched[PARTS][LINES / 8];
        int column = threadIdx.x / WARP * CHUNK + threadIdx.x % 4 * COLUMNS;
        const auto fetch = [&] {
#pragma unroll
            for (int i = 0; i < PARTS * LINES / 8; i++) {
                const int at = column + i % PARTS * 4 * COLUMNS;
                fetched[i % PARTS][i / PARTS] = reader.fetch(rows[i / PARTS], at, at < k);
            }
        };
#pragma unroll
        for (int r = 0; r < LINES / 8; r++) rows[r] = reader.row(stack_row(8 * r + line));
        const int64_t source = source_row(args, tile.top + min(line, tile.rows - 1));
        fetch();
        if constexpr (READS_RUNS) reader.fill_table();
        const T *x = static_cast<const T *>(args.x) + source * k;
#pragma unroll 1
        for (int left = k - threadIdx.x / WARP * CHUNK; left > 0; left -= stride) {
            Pack<uint32_t, WORDS> inputs[PARTS];
#pragma unroll
            for (int part = 0; part < PARTS; part++) {
                const int at = column + part * 4 * COLUMNS;
                inputs[part] = load_pack<uint32_t, WORDS>(
                    reinterpret_cast<const uint32_t *>(x + at), at < k && line < tile.rows, true);
            }
#pragma unroll
            for (int i = 0; i < 2 * PARTS; i++) {
                const int part = i / 2, w = i % 2;
                const Pack<uint32_t, WORDS> upper = reader.decode(fetched[part][2 * w]);
                const Pack<uint32_t, WORDS> lower = reader.decode(fetched[part][2 * w + 1]);
#pragma unroll
                for (int word = 0; word < WORDS; word += 2) {
                    const uint32_t wide[4] = {upper.values[word], lower.values[word],
                                              upper.values[word + 1], lower.values[word + 1]};
                    mma<T>(sums[w], wide, inputs[part].values + word);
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
            store_float(args.z, args.y_dtype, (tile.top + row) * args.stack.n + feature_of(line),
                        z);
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

// A float stack takes more registers, and so does bf16 on Turing.
template <class T, class Reader>
constexpr bool FITS_TWICE = !(sizeof(T) == 2 && std::is_same_v<Reader, PlainReader<T>>) &&
                            !(COMPILING_FOR_TURING && std::is_same_v<T, bf16>);

template <class T, class Reader>
__global__ void __launch_bounds__(MAX_WARPS *WARP, FITS_TWICE<T, Reader> ? 2 : 1)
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
    // A PairTable leaves room for few blocks, which need more warps if they are to stream for long.
    const int fewest = args.stack.kind == QV_STACK_FOURBIT && args.stack.k > 2048 ? 6 : 4;
    const int64_t most_warps =
        args.choices.starts ? min64(max64(fitting, fewest), MAX_WARPS) : MAX_WARPS;
    const int64_t chunks = ceil_div(args.stack.k, CHUNK);
    const Launch shape{grid, int(ceil_div(chunks, ceil_div(chunks, most_warps))) * WARP, 0, true};
    if (args.x_dtype == QV_I8)
        return launch(gpu, shape, few_rows<int8_t, PlainReader<int8_t>>, *job, across);
    return with_16_bit_type(args.x_dtype, [&](auto type) {
        using T = decltype(type);
        const auto kernel = args.stack.kind == QV_STACK_FLOAT     ? few_rows<T, PlainReader<T>>
                            : args.stack.kind == QV_STACK_FOURBIT ? few_rows<T, RunReader<T>>
                                                                  : few_rows<T, CodeReader<T>>;
        return launch(gpu, shape, kernel, *job, across);
    });
}
