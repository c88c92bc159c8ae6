// Grouped products without tensor cores, for any dtypes, sizes and alignment. An adapter's thin
// products come here too, as its factors and what lies between them are usually f32.
#include "backend/rotation.h"
#include "kernels/experts/arrays.cuh"
#include "kernels/experts/tiles.cuh"
#include "kernels/fourbit/codec.cuh"

namespace {

constexpr int M = 64, THREADS = 256;
constexpr int SIDE = 4, SHARE = 16; // a thread's square of sums, and its depth in one step
constexpr int WIDE = QV_ROTATION_GROUP, THIN = 16;

// Some lines of a matrix, each of which goes into one row or column of the result.
struct Lines {
    int64_t first, pitch; // in elements: where the first line starts, and the matrix's own pitch
    int count;
    bool are_rows;

    DEVICE int64_t index(int line, int64_t depth) const {
        return first + (are_rows ? line * pitch + depth : depth * pitch + line);
    }
};

// A tile of M by N sums. Those of codes are exact: f32 holds a step's, and Sum is then an integer.
// A thin tile has threads to spare, so groups of them share out a step's depth.
template <int N, class Sum>
struct Tile {
    static constexpr int GROUP = M * N / (SIDE * SIDE), GROUPS = THREADS / GROUP;
    static constexpr int DEPTH = GROUPS * SHARE;

    union Shared {
        struct {
            alignas(16) float a[DEPTH][M + 4], b[DEPTH][N + 4];
        } operands;
        float results[M][N + 1];
    };

    Shared &shared;
    Sum sums[SIDE * SIDE] = {};

    // From element(line, depth), for a step that has `depths` left. Neighbouring threads take
    // neighbouring elements, and all load, so that no load waits behind a branch.
    template <int PITCH, class Element>
    static DEVICE void fill(float (&panel)[DEPTH][PITCH], const Lines &lines, int depths,
                            Element element) {
        constexpr int LINES = PITCH - 4, EACH = LINES * DEPTH / THREADS;
        const int line = lines.are_rows ? threadIdx.x / DEPTH : threadIdx.x % LINES;
        const int depth = lines.are_rows ? threadIdx.x % DEPTH : threadIdx.x / LINES;
        const int line_step = lines.are_rows ? THREADS / DEPTH : 0;
        const int depth_step = lines.are_rows ? 0 : THREADS / LINES;
        float values[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            values[i] = element(min(line + i * line_step, lines.count - 1),
                                min(depth + i * depth_step, depths - 1));
        }
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int at = depth + i * depth_step;
            panel[at][line + i * line_step] = at < depths ? values[i] : 0.0f;
        }
    }

    // fill_operands(start, depths) fills both panels for a step.
    template <class Fill>
    DEVICE void multiply(int rows, int64_t depth, Fill fill_operands) {
        for (int64_t start = 0; start < depth; start += DEPTH) {
            __syncthreads();
            fill_operands(start, int(min64(depth - start, DEPTH)));
            __syncthreads();
            if (top() >= rows) continue;
            float parts[SIDE * SIDE] = {};
#pragma unroll 8
            for (int d = 0; d < SHARE; d++) {
                const int at = group() * SHARE + d;
                const auto a = load_pack<float, SIDE>(&shared.operands.a[at][top()]);
                const auto b = load_pack<float, SIDE>(&shared.operands.b[at][left()]);
#pragma unroll
                for (int i = 0; i < SIDE * SIDE; i++)
                    parts[i] = fmaf(a.values[i / SIDE], b.values[i % SIDE], parts[i]);
            }
#pragma unroll
            for (int i = 0; i < SIDE * SIDE; i++) sums[i] += Sum(parts[i]);
        }
        __syncthreads();
        for (int turn = 0; turn < GROUPS; turn++) {
#pragma unroll
            for (int i = 0; i < SIDE * SIDE; i++) {
                float &result = shared.results[top() + i / SIDE][left() + i % SIDE];
                if (turn == group()) result = float(sums[i]) + (turn > 0 ? result : 0.0f);
            }
            __syncthreads();
        }
    }

    static DEVICE int group() { return threadIdx.x / GROUP; }
    static DEVICE int top() { return threadIdx.x % GROUP / (N / SIDE) * SIDE; }
    static DEVICE int left() { return threadIdx.x % (N / SIDE) * SIDE; }
};

// With OF_CODES, x is codes too. A THIN tile takes a float stack only.
template <int N, bool OF_CODES>
struct Product {
    using Sums = Tile<N, std::conditional_t<OF_CODES, int64_t, float>>;

    struct Shared {
        typename Sums::Shared tile;
        int sources[M];
        float table[QV_FOURBIT_CODES];
    };

    const qv_grouped_job &job;
    const qv_grouped_product_args &args;
    Shared &shared;
    ExpertTile tile;
    int64_t width, depth, left, first_row; // the last is the expert's, in the stack
    int columns;

    DEVICE Product(const qv_grouped_job &job, Shared &shared, ExpertTile tile)
        : job(job), args(job.args), shared(shared), tile(tile), width(qv_grouped_width(&args)),
          depth(args.backward ? args.stack.n : args.stack.k), left(int64_t(tile.across) * N),
          first_row(tile.expert * args.stack.n), columns(int(min64(N, width - left))) {}

    DEVICE void fill_x(int64_t start, int depths) const {
        const auto fill_from = [&](auto *x) {
            Sums::fill(shared.tile.operands.a, {0, depth, tile.rows, true}, depths,
                       [&](int line, int d) {
                           return float(x[shared.sources[line] * depth + start + d]);
                       });
        };
        if constexpr (OF_CODES) {
            fill_from(static_cast<const int8_t *>(args.x));
        } else {
            with_array(args.x, args.x_dtype, fill_from);
        }
    }

    DEVICE void fill_weights(int64_t start, int depths) const {
        const qv_stack &stack = args.stack;
        const int64_t row = first_row + (args.backward ? start : left);
        const Lines lines{row * stack.k + (args.backward ? left : start), stack.k, columns,
                          !args.backward};
        const auto fill = [&](auto element) {
            Sums::fill(shared.tile.operands.b, lines, depths, element);
        };
        if (!OF_CODES && (N == THIN || stack.kind == QV_STACK_FLOAT)) {
            with_array(stack.values, stack.dtype, [&](auto *values) {
                fill([&](int line, int d) { return to_float(values[lines.index(line, d)]); });
            });
        } else if (!OF_CODES && stack.kind == QV_STACK_FOURBIT) {
            fill([&](int line, int d) {
                return decode_value(job.fourbit, shared.table,
                                    job.fourbit.parts.first + lines.index(line, d));
            });
        } else {
            fill([&](int line, int d) {
                const float code = static_cast<const int8_t *>(stack.values)[lines.index(line, d)];
                return args.backward ? code * code_step(stack.scales[row + d]) : code;
            });
        }
    }

    template <class Y>
    DEVICE void write(Y *y) const {
        constexpr int EACH = M * N / THREADS, STEP = THREADS / N;
        const int column = threadIdx.x % N, first = threadIdx.x / N;
        if (column >= columns) return;
        const float step =
            args.backward ? 1.0f : code_step(scale_of_row(args.stack, first_row + left + column));
        y += tile.top * width + left + column;
        float before[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int row = min(first + i * STEP, tile.rows - 1);
            before[i] = !OF_CODES && args.adds_to_y ? to_float(y[row * width]) : -0.0f;
        }
#pragma unroll(OF_CODES ? 1 : EACH)
        for (int i = 0; i < EACH; i++) {
            const int row = first + i * STEP;
            if (row >= tile.rows) break;
            float z = shared.tile.results[row][column];
            if constexpr (OF_CODES) {
                z = qv_rotated_output(z, code_step(job.x_scales[shared.sources[row]]), step);
            } else {
                if (!args.backward) z = forward_output(args.stack, z, step);
                z = fmaf(z, args.scale, before[i]);
            }
            y[row * width] = from_float<Y>(z);
        }
    }

    DEVICE void run() const {
        share_table(job.fourbit, shared.table);
        if (threadIdx.x < tile.rows)
            shared.sources[threadIdx.x] = source_row(args, tile.top + threadIdx.x);
        Sums{shared.tile}.multiply(tile.rows, depth, [&](int64_t start, int depths) {
            fill_x(start, depths);
            fill_weights(start, depths);
        });
        if (N == WIDE && !OF_CODES && args.stack.kind == QV_STACK_INT8_ROTATED) {
            if (threadIdx.x < tile.rows) qv_turn_values(shared.tile.results[threadIdx.x], columns);
            __syncthreads();
        }
        with_array(args.y, args.y_dtype, [&](auto *y) {
            write(const_cast<std::remove_const_t<std::remove_pointer_t<decltype(y)>> *>(y));
        });
    }
};

template <int N, bool OF_CODES>
__global__ void __launch_bounds__(THREADS, OF_CODES ? 2 : 3)
    plain_product(const __grid_constant__ qv_grouped_job job, int across) {
    __shared__ typename Product<N, OF_CODES>::Shared shared;
    let_next_kernel_start();
    wait_for_previous_kernel();
    const ExpertTile tile = find_tile<M>(job.args.choices, across);
    if (needs_product<N>(job.args, tile)) Product<N, OF_CODES>(job, shared, tile).run();
}

// One of a gradient's two operands, and how far apart in the gradient its columns' results lie.
struct Factor {
    const void *values;
    qv_dtype dtype;
    int64_t width, stride;
};

// A block takes M columns of the wider operand and THIN of the other, through an expert's rows.
__global__ void __launch_bounds__(THREADS, 3)
    plain_gradient(const __grid_constant__ qv_grouped_gradient_args args, Factor wide,
                   Factor thin) {
    using Sums = Tile<THIN, float>;
    __shared__ Sums::Shared shared;
    const unsigned down = unsigned(ceil_div(wide.width, M));
    const unsigned across = unsigned(ceil_div(thin.width, THIN));
    const int64_t expert = blockIdx.x / across / down;
    const int64_t top = int64_t(blockIdx.x / across % down) * M;
    const int64_t left = int64_t(blockIdx.x % across) * THIN;
    const int rows = int(min64(M, wide.width - top)), columns = int(min64(THIN, thin.width - left));
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int begin = args.choices.starts[expert], end = args.choices.starts[expert + 1];
    Sums{shared}.multiply(rows, end - begin, [&](int64_t start, int depths) {
        const auto fill = [&](auto &panel, const Factor &factor, int64_t column, int count) {
            const Lines lines{(begin + start) * factor.width + column, factor.width, count, false};
            with_array(factor.values, factor.dtype, [&](auto *values) {
                Sums::fill(panel, lines, depths,
                           [&](int line, int d) { return to_float(values[lines.index(line, d)]); });
            });
        };
        fill(shared.operands.a, wide, top, rows);
        fill(shared.operands.b, thin, left, columns);
    });
    for (int i = threadIdx.x; i < M * THIN; i += THREADS) {
        const int row = wide.stride == 1 ? i % M : i / THIN;
        const int column = wide.stride == 1 ? i / M : i % THIN;
        const int64_t index = (top + row) * wide.stride + (left + column) * thin.stride;
        if (row < rows && column < columns) {
            store_float(args.grad, args.grad_dtype, expert * args.n * args.k + index,
                        shared.results[row][column]);
        }
    }
}

template <int N, bool OF_CODES>
cudaError_t launch_product(const qv_gpu *gpu, const qv_grouped_job &job) {
    const int across = int(ceil_div(qv_grouped_width(&job.args), N));
    return launch(gpu, {expert_grid(job.args.choices, M, across), THREADS, 0, true},
                  plain_product<N, OF_CODES>, job, across);
}

} // namespace

QV_LAUNCHER qv_launch_grouped_plain(const qv_gpu *gpu, const qv_grouped_job *job) {
    const qv_grouped_product_args &args = job->args;
    if (args.x_dtype == QV_I8) return launch_product<WIDE, true>(gpu, *job);
    const bool is_thin = args.stack.kind == QV_STACK_FLOAT && qv_grouped_width(&args) <= 2 * THIN;
    return is_thin ? launch_product<THIN, false>(gpu, *job)
                   : launch_product<WIDE, false>(gpu, *job);
}

QV_LAUNCHER qv_launch_grouped_gradient(const qv_gpu *gpu, const qv_grouped_gradient_args *args) {
    const Factor left{args->left, args->left_dtype, args->n, args->k};
    const Factor right{args->right, args->right_dtype, args->k, 1};
    const Factor &wide = args->n > args->k ? left : right, &thin = args->n > args->k ? right : left;
    const dim3 grid(args->choices.experts * ceil_div(wide.width, M) * ceil_div(thin.width, THIN));
    return launch(gpu, {grid, THREADS, 0, true}, plain_gradient, *args, wide, thin);
}
