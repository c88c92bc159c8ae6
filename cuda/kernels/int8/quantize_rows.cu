// One read of a matrix gives its row scales, its codes and its outlier columns.
#include "kernels/common/epilogue.cuh"
#include "kernels/common/int8_codes.cuh"
#include "kernels/common/map_packs.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/int8/row_teams.cuh"

namespace {

constexpr int MAX_THREADS = 512;
constexpr int HELD = 4; // packs a thread: their outlier flags fill a word

__global__ void clear_words(uint32_t *bits, int64_t words, uint32_t *arrivals) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    for (int64_t i = threadIdx.x; i < words; i += blockDim.x) bits[i] = 0;
    for (int i = threadIdx.x; arrivals && i < QV_ARRIVALS; i += blockDim.x) arrivals[i] = 0;
}

// Each of four bits as a whole byte.
__device__ uint32_t byte_mask(uint32_t bits) {
    return (bits * 0x00204081u & 0x01010101u) * 0xff;
}

// A thread's share of the blockDim.x * HELD packs of a row that start at column `start`.
template <class T, bool WHOLE>
struct Segment {
    Pack<T, PACK> packs[HELD];

    static __device__ int64_t column(int64_t start, int held) {
        return start + (held * blockDim.x + threadIdx.x) * PACK;
    }

    __device__ void load(const qv_row_quantization &job, int64_t row, int64_t start) {
#pragma unroll
        for (int h = 0; h < HELD; h++) {
            const int64_t at = column(start, h);
            packs[h] = load_pack<T, PACK>(static_cast<const T *>(job.x) + row * job.columns + at,
                                          job.columns - at, WHOLE);
        }
    }

    // Raises `largest` to the magnitudes that aren't outliers; returns a bit for each that is.
    __device__ uint32_t scan(uint32_t limit, uint32_t &largest) const {
        uint32_t outliers = 0;
#pragma unroll
        for (int h = 0; h < HELD; h++) {
            const Pack<float, PACK> floats = to_floats(packs[h]);
            uint32_t top = 0;
#pragma unroll
            for (float value : floats.values) top = max(top, magnitude_bits(value));
            if (is_outlier(top, limit)) {
                top = 0;
#pragma unroll
                for (int i = 0; i < PACK; i++) {
                    const uint32_t magnitude = magnitude_bits(floats.values[i]);
                    if (magnitude >= limit) {
                        outliers |= 1u << (h * PACK + i);
                    } else {
                        top = max(top, magnitude);
                    }
                }
            }
            largest = max(largest, top);
        }
        return outliers;
    }

    // For whole warps. Four lanes share a word of flags for each held pack, and each takes one.
    static __device__ void report(const qv_row_quantization &job, int64_t start,
                                  uint32_t outliers) {
        static_assert(HELD * PACK == 32);
        if (!__any_sync(ALL_LANES, outliers)) return;
        const int held = threadIdx.x % HELD;
        uint32_t word = 0;
#pragma unroll
        for (int lane = 0; lane < HELD; lane++) {
            const uint32_t theirs = __shfl_sync(ALL_LANES, outliers, lane, HELD);
            word |= (theirs >> held * PACK & 0xff) << lane * PACK;
        }
        if (!word) return;
        uint32_t *flags = job.outlier_bits + column(start, held) / 32;
        if (word & ~__ldcg(flags)) atomicOr(flags, word);
    }

    __device__ void store(const qv_row_quantization &job, int64_t row, int64_t start,
                          float per_unit, uint32_t outliers) const {
#pragma unroll
        for (int h = 0; h < HELD; h++) {
            const int64_t at = column(start, h);
            const Pack<float, PACK> floats = to_floats(packs[h]);
            uint2 words = {four_codes(floats.values, per_unit),
                           four_codes(floats.values + 4, per_unit)};
            if (per_unit == 0.0f) words = {0, 0};
            if (const uint32_t bits = outliers >> h * PACK & 0xff) {
                words.x &= ~byte_mask(bits & 0xf);
                words.y &= ~byte_mask(bits >> 4);
            }
            Pack<int8_t, PACK> codes;
            memcpy(&codes, &words, sizeof codes);
            store_pack(job.codes + row * job.pitch + at, codes, job.columns - at, WHOLE);
        }
    }
};

// A block keeps a row in registers while it fetches its next one.
__global__ void __launch_bounds__(MAX_THREADS, 1) quantize_f32_rows(qv_row_quantization job) {
    using Row = Segment<float, true>;
    const uint32_t limit = outlier_limit(job.threshold);
    uint32_t found = 0; // all blocks flag the same few words, so each does it only once
    Row next;
    begin_quantizing(job.ahead);
    next.load(job, blockIdx.x, 0);
    for (int64_t row = blockIdx.x; row < job.rows; row += gridDim.x) {
        const Row held = next;
        if (row + gridDim.x < job.rows) next.load(job, row + gridDim.x, 0);
        uint32_t largest = 0;
        const uint32_t outliers = held.scan(limit, largest);
        const float scale = scale_from(reduce_block(largest, Max{}));
        if (!isnan(scale)) found |= outliers;
        if (row + gridDim.x >= job.rows) Row::report(job, 0, found);
        if (!job.scales) continue;
        if (threadIdx.x == 0) job.scales[row] = scale;
        held.store(job, row, 0, codes_per_unit(scale), outliers);
    }
}

// 16-bit values are searched two at a time and without a branch: their magnitudes order as their
// bits do.
template <class T>
struct PairSearch {
    static constexpr uint32_t BOTH = 0x10001, SIGN = 0x8000;
    static constexpr uint32_t INFINITE = std::is_same_v<T, f16> ? 0x7c00 : 0x7f80;
    uint32_t to_sign; // added to magnitudes, it carries outliers' into their sign bits
    uint32_t largest = 0, largest_kept = 0;

    explicit DEVICE PairSearch(float threshold) {
        const uint32_t limit = std::is_same_v<T, f16>
                                   ? __half_as_ushort(__float2half_ru(threshold))
                                   : __bfloat16_as_ushort(__float2bfloat16_ru(threshold));
        to_sign = (SIGN - (threshold > 0.0f ? limit : INFINITE)) * BOTH;
    }

    // Zeroes the pair's outliers, and returns ones in their place.
    DEVICE uint32_t take_outliers(uint32_t &pair) {
        const uint32_t magnitudes = pair & (SIGN - 1) * BOTH;
        uint32_t outliers;
        asm("prmt.b32 %0, %1, 0, 0xbb99;" : "=r"(outliers) : "r"(magnitudes + to_sign));
        pair &= ~outliers;
        largest = __vmaxu2(largest, magnitudes);
        largest_kept = __vmaxu2(largest_kept, magnitudes & ~outliers);
        return outliers;
    }

    // What the scale is made from, as magnitude_bits gives it.
    DEVICE uint32_t result() const {
        if (max(largest >> 16, largest & 0xffff) >= INFINITE) return INFINITY_BITS;
        const uint32_t bits = max(largest_kept >> 16, largest_kept & 0xffff);
        return std::is_same_v<T, f16> ? __float_as_uint(__half2float(__ushort_as_half(bits)))
                                      : bits << 16;
    }
};

constexpr int PAIR_PACKS = 2; // a thread
static_assert(MAX_TEAMS_THREADS * PAIR_PACKS * PACK == QV_MAX_FLAGGED_COLUMNS);
using Pairs = Pack<uint32_t, PACK / 2>;

DEVICE uint32_t largest_of_warp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(ALL_LANES, value);
#else
    return reduce_warp(value, Max{});
#endif
}

// A bit for each column of a pack.
DEVICE uint32_t column_bits(const Pairs &outliers) {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < PACK / 2; i++) bits |= (outliers.values[i] >> 15 & 3) << 2 * i;
    return bits;
}

// A team keeps a row in registers while it fetches its next one. With BY_ROW, each row gets its
// pack flags and no column is flagged.
template <class T, bool BY_ROW>
__global__ void __launch_bounds__(MAX_TEAMS_THREADS)
    quantize_16_bit_rows(const __grid_constant__ qv_row_quantization job, int threads) {
    __shared__ uint32_t of_warp[2][WARP]; // in turns, which spares a second barrier
    __shared__ uint32_t block_bits[BY_ROW ? 1 : QV_MAX_FLAGGED_COLUMNS / 32];
    const RowTeam team(threads);
    const int lane = threadIdx.x % WARP, columns = int(job.columns), stride = team.row_stride();
    const bool flags_columns = !BY_ROW && job.outlier_bits;
    const bool has_word = int(threadIdx.x) * 32 < columns;
    const auto column_of = [&](int held) { return (held * threads + team.thread) * PACK; };
    const PairSearch<T> fresh(job.threshold);
    Pairs next[PAIR_PACKS] = {}, found[PAIR_PACKS] = {};
    const auto load = [&](int64_t row) {
#pragma unroll
        for (int h = 0; h < PAIR_PACKS; h++) {
            const T *from = static_cast<const T *>(job.x) + row * columns + column_of(h);
            if (row < job.rows && column_of(h) < columns)
                next[h] = *reinterpret_cast<const Pairs *>(from);
        }
    };
    if (flags_columns) {
        if (has_word) block_bits[threadIdx.x] = 0;
        __syncthreads();
    }
    int64_t row = team.first_row();
    begin_quantizing(job.ahead);
    load(row);
#pragma unroll 1
    for (int turn = 0; row < job.rows; row += stride, turn ^= 1) {
        PairSearch<T> search = fresh;
        Pairs kept[PAIR_PACKS], outliers[PAIR_PACKS];
#pragma unroll
        for (int h = 0; h < PAIR_PACKS; h++) kept[h] = next[h];
        load(row + stride);
#pragma unroll
        for (int h = 0; h < PAIR_PACKS; h++) {
#pragma unroll
            for (int i = 0; i < PACK / 2; i++)
                outliers[h].values[i] = search.take_outliers(kept[h].values[i]);
        }
        const uint32_t largest = largest_of_warp(search.result());
        if (lane == 0) of_warp[turn][threadIdx.x / WARP] = largest;
        team.sync();
        const float scale = scale_from(
            largest_of_warp(lane < team.warps() ? of_warp[turn][team.first_warp() + lane] : 0));
        const float per_unit = codes_per_unit(scale);
        if (job.scales && team.thread == 0) job.scales[row] = scale;
#pragma unroll
        for (int h = 0; h < PAIR_PACKS; h++) {
            const int column = column_of(h);
            if (job.scales && column < columns) {
                Pack<T, PACK> pack;
                memcpy(static_cast<void *>(&pack), &kept[h], sizeof pack);
                const Pack<float, PACK> floats = to_floats(pack);
                *reinterpret_cast<uint2 *>(job.codes + row * job.pitch + column) = {
                    four_codes(floats.values, per_unit), four_codes(floats.values + 4, per_unit)};
            }
            const uint32_t *mine = outliers[h].values;
            if constexpr (BY_ROW) {
                const uint32_t flags =
                    __ballot_sync(ALL_LANES, mine[0] | mine[1] | mine[2] | mine[3]);
                if (lane == 0 && column < columns)
                    job.pack_flags[column / QV_FLAG_WORD_COLUMNS * job.rows + row] = flags;
            } else if (!isnan(scale)) {
#pragma unroll
                for (int i = 0; i < PACK / 2; i++) found[h].values[i] |= mine[i];
            }
        }
    }
    if (flags_columns) {
        // All teams flag the same few words, so each block does it only once.
#pragma unroll
        for (int h = 0; h < PAIR_PACKS; h++) {
            if (const uint32_t bits = column_bits(found[h]))
                atomicOr(&block_bits[column_of(h) / 32], bits << column_of(h) % 32);
        }
        __syncthreads();
        if (has_word && block_bits[threadIdx.x])
            atomicOr(job.outlier_bits + threadIdx.x, block_bits[threadIdx.x]);
    }
}

// Any length and alignment: a row is read twice, the second time from cache.
template <class T, bool WHOLE>
__global__ void __launch_bounds__(MAX_THREADS) quantize_any_rows(qv_row_quantization job) {
    using Part = Segment<T, WHOLE>;
    const uint32_t limit = outlier_limit(job.threshold);
    const int64_t span = blockDim.x * HELD * PACK;
    Part part;
    begin_quantizing(job.ahead);
    for (int64_t row = blockIdx.x; row < job.rows; row += gridDim.x) {
        uint32_t largest = 0;
        float scale = 0.0f;
#pragma unroll 1
        for (int pass = 0; pass < 2; pass++) {
            for (int64_t start = 0; start < job.columns; start += span) {
                part.load(job, row, start);
                const uint32_t outliers = part.scan(limit, largest);
                if (pass == 0) continue;
                if (!isnan(scale)) Part::report(job, start, outliers);
                if (job.scales) part.store(job, row, start, codes_per_unit(scale), outliers);
            }
            if (pass == 0) scale = scale_from(reduce_block(largest, Max{}));
        }
        if (job.scales && threadIdx.x == 0) job.scales[row] = scale;
    }
}

int64_t threads_for(const qv_row_quantization &job, int packs_a_thread) {
    return round_up(max64(ceil_div(job.columns, packs_a_thread * PACK), 1), WARP);
}

template <class T>
cudaError_t launch_rows(const qv_gpu *gpu, const qv_row_quantization &job) {
    const bool whole = packs_are_whole(job.columns, job.x, job.codes) && job.pitch % PACK == 0;
    const int64_t threads = threads_for(job, HELD);
    if (whole && threads <= MAX_THREADS) {
        if constexpr (sizeof(T) == 4) {
            const int64_t resident = gpu->sm_count * (MAX_THREADS / threads);
            const int64_t turns = ceil_div(job.rows, resident);
            return launch(gpu, {strided_grid(ceil_div(job.rows, turns)), int(threads), 0, true},
                          quantize_f32_rows, job);
        } else {
            const int team = int(threads_for(job, PAIR_PACKS));
            return launch(gpu, teams_launch(gpu, job.rows, team),
                          job.pack_flags ? quantize_16_bit_rows<T, true>
                                         : quantize_16_bit_rows<T, false>,
                          job, team);
        }
    }
    return launch(gpu, {strided_grid(job.rows), int(min64(threads, MAX_THREADS)), 0, true},
                  whole ? quantize_any_rows<T, true> : quantize_any_rows<T, false>, job);
}

} // namespace

QV_LAUNCHER qv_launch_quantize_rows(const qv_gpu *gpu, const qv_row_quantization *job) {
    if (job->outlier_bits || job->arrivals) {
        QV_RETURN_ON_ERROR(launch(gpu, {1, 128, 0, true}, clear_words, job->outlier_bits,
                                  job->outlier_bits ? ceil_div(job->columns, 32) : 0,
                                  job->arrivals));
    }
    if (job->rows == 0) return cudaSuccess;
    return with_float_type(job->dtype,
                           [&](auto type) { return launch_rows<decltype(type)>(gpu, *job); });
}
