// The bf16 product on Turing, for which cuBLASLt has no kernel on tensor cores. Both operands are
// narrowed to f16 on their way into shared memory, in units that an earlier pass has found.
#include "kernels/mma/main_loop.cuh"
#include "kernels/mma/stored_matrix.cuh"

namespace {

constexpr int SIDE = QV_NARROWED_TILE, DEPTH = 32, VALUES = 8;
using Shape = MmaShape<SIDE, SIDE, DEPTH * sizeof(f16), 2, true>;

// SIDE lines of an operand: rows of a, or columns of b. A stage keeps the order that they have in
// memory, where a stored row runs ALONG_DEPTH or else across the lines.
template <bool ALONG_DEPTH, bool WHOLE>
class Lines {
    static constexpr int ROWS = ALONG_DEPTH ? SIDE : DEPTH, PACKS = SIDE * DEPTH / VALUES / ROWS;
    static constexpr int ROWS_A_PASS = Shape::THREADS / PACKS, PASSES = ROWS / ROWS_A_PASS;
    static constexpr int FACTORS = ALONG_DEPTH ? PASSES : VALUES;

  public:
    // The gap after each row puts 8 rows in different banks.
    using Stage = Pairs[ROWS][PACKS + 1];

    DEVICE Lines(const qv_stored_matrix &matrix, const float *units, int first)
        : matrix(matrix), first(first) {
        const int64_t last = (ALONG_DEPTH ? matrix.rows : matrix.columns) - 1;
#pragma unroll
        for (int i = 0; i < FACTORS; i++) {
            const int line = ALONG_DEPTH ? row(i) : pack() * VALUES + i;
            factors[i] = inverse_of_unit(units[min64(first + line, last)]);
        }
    }

    DEVICE void fetch(int64_t depth) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            held[pass] = load_pairs<WHOLE>(matrix, (ALONG_DEPTH ? first : depth) + row(pass),
                                           (ALONG_DEPTH ? depth : first) + pack() * VALUES);
        }
    }

    DEVICE void store(Stage &stage) const {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            Pairs narrowed;
#pragma unroll
            for (int i = 0; i < VALUES / 2; i++) {
                narrowed.values[i] =
                    narrow_pair(held[pass].values[i], factors[ALONG_DEPTH ? pass : 2 * i],
                                factors[ALONG_DEPTH ? pass : 2 * i + 1]);
            }
            stage[row(pass)][pack()] = narrowed;
        }
    }

    // Each 8 lanes name the corner of one of four matrices, of 8 lines by 8 of depth.
    static DEVICE void load(uint32_t (&words)[4], const Stage &stage, int line, int depth) {
        const int own = threadIdx.x % 8;
        if constexpr (ALONG_DEPTH) {
            load_matrices(words, shared_address(&stage[line + own][depth / VALUES]));
        } else {
            load_transposed_matrices(words, shared_address(&stage[depth + own][line / VALUES]));
        }
    }

  private:
    const qv_stored_matrix &matrix;
    int first;
    float factors[FACTORS];
    Pairs held[PASSES];

    static DEVICE int row(int pass) { return pass * ROWS_A_PASS + threadIdx.x / PACKS; }
    static DEVICE int pack() { return threadIdx.x % PACKS; }
};

template <class A, class B>
DEVICE void multiply_stage(Shape::Sums<float> &sums, const typename A::Stage &a_stage,
                           const typename B::Stage &b_stage) {
    const int odd = threadIdx.x & 8, upper = (threadIdx.x & 16) / 2;
#pragma unroll
    for (int depth = 0; depth < DEPTH; depth += 16) {
        uint32_t a[Shape::DOWN][4], b[Shape::ACROSS / 2][4];
#pragma unroll
        for (int i = 0; i < Shape::DOWN; i++)
            A::load(a[i], a_stage, Shape::warp_top() + 16 * i + odd, depth + upper);
#pragma unroll
        for (int i = 0; i < Shape::ACROSS / 2; i++)
            B::load(b[i], b_stage, Shape::warp_left() + 16 * i + upper, depth + odd);
#pragma unroll
        for (int i = 0; i < Shape::DOWN * Shape::ACROSS; i++) {
            const int down = i / Shape::ACROSS, across = i % Shape::ACROSS;
            mma<f16, true>(sums[down][across], a[down], b[across / 2] + across % 2 * 2);
        }
    }
}

DEVICE void write(const qv_narrowed_gemm &job, const TileBounds &tile,
                  const Shape::Sums<float> &sums) {
    const qv_gemm &gemm = job.gemm;
    const int lane = threadIdx.x % WARP;
    const bool whole = gemm.n % 2 == 0 && gemm.c_pitch % 2 == 0 && is_aligned(gemm.c, 4);
#pragma unroll
    for (int across = 0; across < Shape::ACROSS; across++) {
        const int64_t column = tile.left + Shape::warp_left() + 8 * across + lane % 4 * 2;
        float units[2], biases[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int64_t own = min64(column + i, gemm.n - 1);
            units[i] = job.b_units[own];
            biases[i] = gemm.bias ? to_float(static_cast<const bf16 *>(gemm.bias)[own]) : 0.0f;
        }
#pragma unroll
        for (int eighth = 0; eighth < 2 * Shape::DOWN; eighth++) {
            const int64_t row = tile.top + Shape::warp_top() + 8 * eighth + lane / 4;
            if (row >= gemm.m) continue;
            const float *pair = sums[eighth / 2][across] + eighth % 2 * 2, unit = job.a_units[row];
            const Pack<float, 2> z = {fmaf(pair[0], unit * units[0], biases[0]),
                                      fmaf(pair[1], unit * units[1], biases[1])};
            store_pack(static_cast<bf16 *>(gemm.c) + row * gemm.c_pitch + column,
                       from_floats<bf16>(z), gemm.n - column, whole);
        }
    }
}

template <class A, class B>
__global__ void __launch_bounds__(Shape::THREADS, 2)
    narrowed_gemm(const __grid_constant__ qv_narrowed_gemm job) {
    __shared__ typename A::Stage a_stages[2];
    __shared__ typename B::Stage b_stages[2];
    const TileBounds tile = Shape::tile(blockIdx.x, int(job.gemm.m), int(job.gemm.n));
    A a(job.a, job.a_units, tile.top);
    B b(job.b, job.b_units, tile.left);
    a.fetch(0);
    b.fetch(0);
    Shape::Sums<float> sums = {};
#pragma unroll 1
    for (int64_t depth = 0; depth < job.gemm.k; depth += DEPTH) {
        const int slot = depth / DEPTH % 2;
        a.store(a_stages[slot]);
        b.store(b_stages[slot]);
        a.fetch(depth + DEPTH);
        b.fetch(depth + DEPTH);
        __syncthreads();
        multiply_stage<A, B>(sums, a_stages[slot], b_stages[slot]);
    }
    write(job, tile, sums);
}

template <bool WHOLE>
auto kernel_for(const qv_gemm &gemm) {
    using Along = Lines<true, WHOLE>;
    using Across = Lines<false, WHOLE>;
    if (gemm.a_transposed)
        return gemm.b_transposed ? narrowed_gemm<Across, Along> : narrowed_gemm<Across, Across>;
    return gemm.b_transposed ? narrowed_gemm<Along, Along> : narrowed_gemm<Along, Across>;
}

} // namespace

QV_LAUNCHER qv_launch_narrowed_gemm(const qv_gpu *gpu, const qv_narrowed_gemm *job) {
    const qv_gemm &gemm = job->gemm;
    const bool whole = qv_has_whole_packs(&job->a) && qv_has_whole_packs(&job->b);
    const auto kernel = whole ? kernel_for<true>(gemm) : kernel_for<false>(gemm);
    return launch(gpu, {dim3(ceil_div(gemm.m, SIDE) * ceil_div(gemm.n, SIDE)), Shape::THREADS},
                  kernel, *job);
}
