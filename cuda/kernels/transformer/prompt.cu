// Attention for sequences of several queries, on mma.sync or without tensor cores.
#include "kernels/mma/instructions.cuh"
#include "kernels/transformer/narrowed_heads.cuh"
#include "kernels/transformer/row_block.cuh"

namespace {

constexpr int KEYS = 64;
constexpr int PLACE_THREADS = 1024;
constexpr int PLAIN_THREADS = QV_PLAIN_BLOCK_ROWS / QV_PLAIN_STEP_HEADS * WARP;
constexpr int MMA_THREADS = QV_MMA_BLOCK_ROWS / 16 * WARP;

// Lists the blocks that sequences really have. Their order varies, which changes no result.
__global__ void __launch_bounds__(PLACE_THREADS)
    place_blocks(const __grid_constant__ qv_prompt_job job, int block_rows) {
    __shared__ unsigned long long used;
    const qv_attention_args &args = job.args;
    if (threadIdx.x == 0) used = 0;
    let_next_kernel_start();
    wait_for_previous_kernel();
    __syncthreads();
    for (int64_t index = threadIdx.x; index < args.sequence_count; index += PLACE_THREADS) {
        const int64_t queries = qv_sequence_at(&args, index).query_count;
        if (queries < 2) continue;
        const int64_t count = ceil_div(queries * (args.heads / args.kv_heads), block_rows);
        const int64_t first = int64_t(atomicAdd(&used, count));
        // Only sequences that share queries can ask for more than there are.
        for (int64_t i = 0; i < min64(count, job.blocks - first); i++)
            job.places[first + i] = {int32_t(index), int32_t(i)};
    }
    __syncthreads();
    for (int64_t i = int64_t(used) + threadIdx.x; i < job.blocks; i += PLACE_THREADS)
        job.places[i] = {-1, 0};
}

template <class Cached, int N>
__global__ void __launch_bounds__(PLAIN_THREADS)
    plain_prompt(const __grid_constant__ qv_prompt_job job) {
    constexpr int ROWS = PlainRows<Cached, N>::ROWS;
    let_next_kernel_start();
    wait_for_previous_kernel();
    const RowBlock<QV_PLAIN_BLOCK_ROWS> block(job);
    const int first_row = threadIdx.x / WARP * ROWS;
    if (first_row >= block.rows) return;
    PlainRows<Cached, N> rows;
    Partial<N> results[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; i++)
        rows.load(job.args, block.sequence, i, block.query_of(first_row + i),
                  block.head_of(first_row + i));
    for (int begin = rows.seen[0].begin, end; begin < rows.seen[ROWS - 1].end; begin = end) {
        end = int(min64(round_up(begin + 1, KEYS), rows.seen[ROWS - 1].end));
        rows.attend(job.args, block.sequence, block.kv_head, {begin, end}, results);
    }
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        if (first_row + i < block.rows) {
            results[i].write(job.args, block.sequence.first_query + block.query_of(first_row + i),
                             block.head_of(first_row + i));
        }
    }
}

// Keys or values in shared memory. The gap after each row puts 8 rows in different banks.
template <class T, int WIDTH, bool TURING>
struct Tile {
    static constexpr int CHUNKS = WIDTH / 8, ROWS_A_PASS = MMA_THREADS / CHUNKS;
    uint4 chunks[KEYS][CHUNKS + 1];
    float units[NARROWS<T, TURING> ? KEYS : 1];

    DEVICE void start_loading(const RowBlock<QV_MMA_BLOCK_ROWS> &block, const qv_heads &cache,
                              int first) {
        const int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
        const T *from =
            head_at<T>(cache, int64_t(block.sequence.first_key) + first + row, block.kv_head) +
            8 * chunk;
#pragma unroll
        for (int down = 0; down < KEYS;
             down += ROWS_A_PASS, from += ROWS_A_PASS * cache.row_stride) {
            const bool wanted =
                block.needs(first + down + row) & (8 * chunk < block.args.head_size);
            uint4 &to = chunks[down + row][chunk];
            if constexpr (TURING) {
                to = wanted ? __ldcg(reinterpret_cast<const uint4 *>(from)) : uint4{};
            } else {
                start_copy(shared_address(&to), from, wanted);
            }
        }
        if constexpr (!TURING) end_copy_group();
    }

    DEVICE void finish_loading() {
        if constexpr (!TURING) wait_for_copy_groups<0>();
        if constexpr (NARROWS<T, TURING>) narrow_heads<CHUNKS, MMA_THREADS>(chunks, units);
        __syncthreads();
    }
};

// Values load while the scores are found, and the next keys while the values are summed.
template <class T, int WIDTH, bool TURING>
__global__ void __launch_bounds__(MMA_THREADS)
    mma_prompt(const __grid_constant__ qv_prompt_job job) {
    if constexpr (TURING || !COMPILING_FOR_TURING) {
        using Rows = WarpRows<T, WIDTH, KEYS, QV_MMA_BLOCK_ROWS>;
        using Sums = float[4];
        constexpr bool NARROWED = NARROWS<T, TURING>;
        using Operand = std::conditional_t<NARROWED, f16, T>;
        __shared__ Tile<T, WIDTH, TURING> keys, values;
        let_next_kernel_start();
        wait_for_previous_kernel();
        const RowBlock<QV_MMA_BLOCK_ROWS> block(job);
        if (block.rows == 0) return;
        const int lane = threadIdx.x % WARP;
        int first = block.template first_key<KEYS>(), left = block.template tiles<KEYS>();
        if (left > 0) keys.start_loading(block, job.args.k, first);
        Rows rows(block, threadIdx.x / WARP);
        rows.load_queries();
        NarrowedRows<Rows> narrowed(rows);
        if constexpr (NARROWED) narrowed.narrow_queries();
        for (; left > 0; left--, first += KEYS) {
            keys.finish_loading();
            values.start_loading(block, job.args.v, first);
            float scores[KEYS / 2] = {};
#pragma unroll
            for (int i = 0; i < Rows::HEAD_STEPS * Rows::KEY_STEPS; i++) {
                const int step = i / Rows::KEY_STEPS, down = i % Rows::KEY_STEPS;
                uint32_t b[4];
                load_matrices(b, shared_address(&keys.chunks[16 * down + lane % 8 + lane / 16 * 8]
                                                            [2 * step + lane / 8 % 2]));
                mma<Operand, TURING>(reinterpret_cast<Sums &>(scores[8 * down]), rows.q[step], b);
                mma<Operand, TURING>(reinterpret_cast<Sums &>(scores[8 * down + 4]), rows.q[step],
                                     b + 2);
            }
            if constexpr (NARROWED) narrowed.restore_scores(scores, keys.units);
            values.finish_loading();
            if (left > 1) keys.start_loading(block, job.args.k, first + KEYS);
            rows.weigh(scores, first);
            if constexpr (NARROWED) {
                narrowed.take_weights(scores, values.units);
            } else {
                rows.take_weights(scores);
            }
#pragma unroll
            for (int i = 0; i < Rows::KEY_STEPS * Rows::HEAD_STEPS; i++) {
                const int step = i / Rows::HEAD_STEPS, across = i % Rows::HEAD_STEPS;
                uint32_t b[4];
                load_transposed_matrices(
                    b,
                    shared_address(&values.chunks[16 * step + lane % 16][2 * across + lane / 16]));
                mma<Operand, TURING>(reinterpret_cast<Sums &>(rows.weighted[8 * across]),
                                     rows.weights[step], b);
                mma<Operand, TURING>(reinterpret_cast<Sums &>(rows.weighted[8 * across + 4]),
                                     rows.weights[step], b + 2);
            }
        }
        if constexpr (NARROWED) narrowed.restore_sums();
        rows.write(job.y_is_aligned);
    }
}

template <class T, bool TURING>
cudaError_t launch_mma(const qv_gpu *gpu, const qv_prompt_job &job) {
    const auto kernel = job.args.head_size <= 32   ? mma_prompt<T, 32, TURING>
                        : job.args.head_size <= 64 ? mma_prompt<T, 64, TURING>
                                                   : mma_prompt<T, 128, TURING>;
    return launch(gpu, {row_block_grid(job), MMA_THREADS, 0, true}, kernel, job);
}

} // namespace

QV_LAUNCHER qv_launch_place_blocks(const qv_gpu *gpu, const qv_prompt_job *job, int block_rows) {
    return launch(gpu, {1, PLACE_THREADS, 0, true}, place_blocks, *job, block_rows);
}

QV_LAUNCHER qv_launch_plain_prompt(const qv_gpu *gpu, const qv_prompt_job *job) {
    return with_plain_sizes(job->args, [&](auto type, auto values) {
        return launch(gpu, {row_block_grid(*job), PLAIN_THREADS, 0, true},
                      plain_prompt<decltype(type), values.value>, *job);
    });
}

QV_LAUNCHER qv_launch_turing_prompt(const qv_gpu *gpu, const qv_prompt_job *job) {
    return with_16_bit_type(job->args.dtype,
                            [&](auto type) { return launch_mma<decltype(type), true>(gpu, *job); });
}

QV_LAUNCHER qv_launch_ampere_prompt(const qv_gpu *gpu, const qv_prompt_job *job) {
    return with_16_bit_type(
        job->args.dtype, [&](auto type) { return launch_mma<decltype(type), false>(gpu, *job); });
}
