// What every kernel of attention's backward pass needs first, and the pass without tensor cores.
#include <limits.h>

#include "kernels/common/reduce.cuh"
#include "kernels/transformer/packs.cuh"
#include "kernels/transformer/sides.cuh"

namespace {

constexpr int THREADS = 256, HEAD_LANES = 8;
constexpr int WARP_ROWS = 2, PLAIN_ROWS = THREADS / WARP * WARP_ROWS, RUN = 64;

// By one block.
DEVICE void find_spans(const qv_attention_args &args, bool of_keys, qv_sequence_span *spans) {
    const int64_t count = ceil_div(of_keys ? args.key_rows : args.query_rows, QV_SPAN_ROWS);
    for (int64_t i = threadIdx.x; i < count; i += THREADS) spans[i] = {LLONG_MAX, -1};
    __syncthreads();
    for (long long index = threadIdx.x; index < args.sequence_count; index += THREADS) {
        const qv_sequence sequence = qv_sequence_at(&args, index);
        if (sequence.query_count == 0 || sequence.key_count == 0) continue;
        const int first = of_keys ? sequence.first_key : sequence.first_query;
        const int last = first + (of_keys ? sequence.key_count : sequence.query_count) - 1;
        for (int i = first / QV_SPAN_ROWS; i <= last / QV_SPAN_ROWS; i++) {
            atomicMin(&spans[i].first, index);
            atomicMax(&spans[i].last, index);
        }
    }
}

// The first two blocks find the spans, and the others the row terms.
template <class T>
__global__ void __launch_bounds__(THREADS)
    prepare_attention_backward(const __grid_constant__ qv_attention_backward_job job, bool whole) {
    const qv_attention_args &args = job.args.forward;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (blockIdx.x < 2)
        return find_spans(args, blockIdx.x == 1, blockIdx.x == 1 ? job.key_spans : job.query_spans);
    const int64_t count = args.query_rows * args.heads;
    const int64_t index = (grid_thread() - 2 * THREADS) / HEAD_LANES;
    const int64_t row = index / max64(args.heads, 1), head = index - row * args.heads;
    const int size = index < count ? int(args.head_size) : 0;
    const float log_sum = index < count ? args.log_sum_exp[index] : 0.0f;
    float sum = 0.0f;
#pragma unroll 2
    for (int first = threadIdx.x % HEAD_LANES * PACK; first < size; first += HEAD_LANES * PACK) {
        const auto load = [&](const qv_heads &heads) {
            return load_pack<T, PACK>(head_at<T>(heads, row, head) + first, size - first, whole);
        };
        const Pack<T, PACK> y = load(args.y), grad_y = load(job.args.grad_y);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sum = fmaf(to_float(y.values[i]), to_float(grad_y.values[i]), sum);
    }
#pragma unroll
    for (int distance = 1; distance < HEAD_LANES; distance *= 2)
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if (index >= count || threadIdx.x % HEAD_LANES != 0) return;
    float *terms = job.row_terms + head * args.query_rows + row;
    terms[0] = log_sum * QV_LOG2_E;
    terms[count] = sum;
}

// A warp's own rows, in f32 throughout. A lane has elements lane, lane + 32, and so on.
template <int N, class Rows>
struct PlainBackward {
    static constexpr bool KEYS = Rows::OF_KEYS;
    using Heads = float[2][N];
    using Totals = float[WARP_ROWS][Rows::GRADIENTS][N];
    const Rows side;

    DEVICE void load(Heads &values, bool of_keys, int64_t row, int head) const {
        const qv_attention_args &args = side.args();
        const auto load_as = [&](auto type) {
#pragma unroll
            for (int i = 0; i < 2 * N; i++) {
                const int element = threadIdx.x % WARP + i % N * WARP;
                const auto *from = head_at<decltype(type)>(side.array(of_keys, i / N), row, head);
                values[i / N][i % N] = element < args.head_size ? to_float(from[element]) : 0.0f;
            }
        };
        if (args.dtype == QV_F32) return load_as(float{});
        if (args.dtype == QV_F16) return load_as(f16{});
        load_as(bf16{});
    }

    DEVICE void add_pair(const Heads &own, const Heads &other, int64_t query_row, int query_head,
                         float (&totals)[Rows::GRADIENTS][N]) const {
        float score = 0.0f, slope = 0.0f;
#pragma unroll
        for (int i = 0; i < N; i++) {
            score = fmaf(own[0][i], other[0][i], score);
            slope = fmaf(own[1][i], other[1][i], slope);
        }
        const float exponent = __fmul_rn(reduce_warp(score, Sum{}), side.args().scale * QV_LOG2_E) -
                               *side.row_term(0, query_row, query_head);
        const float weight = power_of_2(exponent > 0.0f ? 0.0f : exponent);
        slope = weight * (reduce_warp(slope, Sum{}) - *side.row_term(1, query_row, query_head));
#pragma unroll
        for (int i = 0; i < Rows::GRADIENTS * N; i++)
            totals[i / N][i % N] =
                fmaf(i < N ? slope : weight, other[i / N][i % N], totals[i / N][i % N]);
    }

    // Sums runs of other rows by themselves first, which keeps a long sequence's error small.
    DEVICE void add_sequence(qv_sequence sequence, qv_row_range covered,
                             const Heads (&own)[WARP_ROWS], Totals &totals) const {
        qv_row_range met[WARP_ROWS];
#pragma unroll
        for (int row = 0; row < WARP_ROWS; row++)
            met[row] = contains(covered, row) ? side.met_by(sequence, row) : qv_row_range{0, 0};
        const int last = side.met_by(sequence, covered.end - 1).end;
        const int first_head = side.first_other_head(), end_head = first_head + side.other_heads();
        for (int begin = side.met_by(sequence, covered.begin).begin, end; begin < last;
             begin = end) {
            end = int(min64(round_up(begin + 1, RUN), last));
            Totals run = {};
            for (int head = first_head; head < end_head; head++) {
                for (int index = begin; index < end; index++) {
                    const int other_row = Rows::first_other(sequence) + index;
                    Heads other;
                    load(other, !KEYS, other_row, head);
#pragma unroll
                    for (int row = 0; row < WARP_ROWS; row++) {
                        if (contains(met[row], index))
                            add_pair(own[row], other, KEYS ? other_row : side.first_row + row,
                                     KEYS ? head : side.head, run[row]);
                    }
                }
            }
#pragma unroll
            for (int i = 0; i < WARP_ROWS * Rows::GRADIENTS * N; i++) {
                const int row = i / N / Rows::GRADIENTS, which = i / N % Rows::GRADIENTS;
                totals[row][which][i % N] += run[row][which][i % N];
            }
        }
    }

    DEVICE void run() const {
        const qv_attention_args &args = side.args();
        const int rows = int(min64(side.all_rows() - side.first_row, WARP_ROWS));
        if (rows <= 0) return;
        Heads own[WARP_ROWS];
        Totals totals = {};
#pragma unroll
        for (int row = 0; row < WARP_ROWS; row++)
            load(own[row], KEYS, side.first_row + min(row, rows - 1), side.head);
        const qv_sequence_span span = side.span();
        for (int64_t index = span.first; index <= span.last; index++) {
            const qv_sequence sequence = qv_sequence_at(&args, index);
            const qv_row_range covered = side.rows_in(sequence, WARP_ROWS);
            if (covered.begin < covered.end) add_sequence(sequence, covered, own, totals);
        }
#pragma unroll
        for (int i = 0; i < WARP_ROWS * Rows::GRADIENTS * N; i++) {
            const int row = i / N / Rows::GRADIENTS, which = i / N % Rows::GRADIENTS;
            const int element = threadIdx.x % WARP + i % N * WARP;
            const qv_heads &to = side.gradient(which);
            if (row < rows && element < args.head_size)
                store_float(to.data, args.dtype,
                            (side.first_row + row) * to.row_stride + side.head * to.head_stride +
                                element,
                            totals[row][which][i % N] * (which == 0 ? args.scale : 1.0f));
        }
    }
};

template <int N>
__global__ void __launch_bounds__(THREADS, N == 4 ? 2 : 1)
    plain_attention_backward(const __grid_constant__ qv_attention_backward_job job) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    with_side<PLAIN_ROWS>(job, [](auto side) {
        side.first_row += threadIdx.x / WARP * WARP_ROWS;
        PlainBackward<N, decltype(side)>{side}.run();
    });
}

} // namespace

QV_LAUNCHER qv_launch_prepare_attention_backward(const qv_gpu *gpu,
                                                 const qv_attention_backward_job *job) {
    const qv_attention_args &args = job->args.forward;
    const int64_t blocks = 2 + ceil_div(args.query_rows * args.heads, THREADS / HEAD_LANES);
    if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
    const bool whole = args.head_size % PACK == 0 && qv_heads_are_aligned(&args.y, args.dtype) &&
                       qv_heads_are_aligned(&job->args.grad_y, args.dtype);
    return with_float_type(args.dtype, [&](auto type) {
        return launch(gpu, {unsigned(blocks), THREADS, 0, true},
                      prepare_attention_backward<decltype(type)>, *job, whole);
    });
}

QV_LAUNCHER qv_launch_plain_attention_backward(const qv_gpu *gpu,
                                               const qv_attention_backward_job *job) {
    return launch_sides(gpu, *job, PLAIN_ROWS, THREADS, 0,
                        job->args.forward.head_size <= 4 * WARP ? plain_attention_backward<4>
                                                                : plain_attention_backward<8>);
}
