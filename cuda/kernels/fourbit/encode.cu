// From floats to NF4 or FP4. A warp takes a block of values, and a lane a byte of codes at a time.
#include "backend/fourbit_rounding.h"
#include "kernels/common/int8_codes.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/fourbit/codec.cuh"

namespace {

constexpr int WARPS = 8;

struct Block {
    const qv_fourbit_encoding &job;
    int64_t number, start;
    int count;

    DEVICE Block(const qv_fourbit_encoding &job, int64_t number)
        : job(job), number(number), start(number << job.weight.block_shift) {
        const qv_fourbit_weight &parts = job.weight.parts;
        count = int(min64(parts.block_size, parts.n * parts.k - start));
    }

    DEVICE float value(int i) const {
        return i < count ? load_float(job.matrix, job.dtype, start + i) : 0.0f;
    }

    // NaN if a value isn't finite.
    DEVICE float absmax() const {
        uint32_t largest = 0;
        for (int i = threadIdx.x % WARP * 2; i < count; i += 2 * WARP)
            largest = max(largest, max(magnitude_bits(value(i)), magnitude_bits(value(i + 1))));
        largest = reduce_warp(largest, Max{});
        return largest < INFINITY_BITS ? __uint_as_float(largest) : quiet_nan();
    }

    // `table` is the previous weight's.
    DEVICE qv_block_change change(const float *table, float scale) const {
        int changed = 0, far = 0;
        for (int i = threadIdx.x % WARP; i < count; i += WARP) {
            const float old = rounded_to(job.dtype, decode_value(job.previous, table, start + i));
            changed += value(i) != old;
            far += qv_moved_far(value(i), old, scale);
        }
        return qv_block_change_of(count, reduce_warp(changed, Sum{}), reduce_warp(far, Sum{}));
    }

    template <class Code>
    DEVICE void write_codes(Code code_of) const {
        for (int i = threadIdx.x % WARP * 2; i < count; i += 2 * WARP)
            job.weight.parts.codes[(start + i) >> 1] = uint8_t(code_of(i) << 4 | code_of(i + 1));
    }
};

template <class Body>
DEVICE void for_own_blocks(const qv_fourbit_encoding &job, Body body) {
    for (int64_t number = grid_thread() / WARP; number < job.blocks;
         number += grid_threads() / WARP)
        body(Block(job, number));
}

__global__ void __launch_bounds__(WARPS *WARP)
    round_to_nearest(const __grid_constant__ qv_fourbit_encoding job) {
    __shared__ float old_table[QV_FOURBIT_CODES], midpoints[QV_FOURBIT_CODES];
    __shared__ uint8_t by_rank[QV_FOURBIT_CODES];
    share_table(job.previous, old_table);
    if (const int rank = threadIdx.x; rank < QV_FOURBIT_CODES) {
        const qv_fourbit_table &table = job.weight.table;
        by_rank[rank] = table.by_rank[rank];
        const float below = table.values[table.by_rank[max(rank - 1, 0)]];
        midpoints[rank] = (below + table.values[table.by_rank[rank]]) / 2;
    }
    __syncthreads();

    for_own_blocks(job, [&](const Block &block) {
        float scale = block.absmax();
        const float divisor = qv_fourbit_divisor(scale), inverse = __fdiv_rn(1.0f, divisor);
        // bitsandbytes divides a short block by the divisor, and stores that as its scale.
        const bool is_short = block.count < job.weight.parts.block_size;
        if (is_short) scale = divisor;
        block.write_codes([&](int i) {
            const float value = block.value(i);
            const float ratio = isnan(divisor) ? 0.0f
                                : is_short     ? __fdiv_rn(value, divisor)
                                               : __fmul_rn(value, inverse);
            int rank = 0;
#pragma unroll
            for (int step = QV_FOURBIT_CODES / 2; step > 0; step /= 2)
                rank += ratio > midpoints[rank + step] ? step : 0;
            return by_rank[rank];
        });
        if (job.changes) {
            const qv_block_change change = block.change(old_table, scale);
            scale = qv_scale_after(change, scale, block_scale(job.previous, block.number));
            if (threadIdx.x % WARP == 0) job.changes[block.number] = uint8_t(change);
        }
        if (threadIdx.x % WARP == 0) job.scales[block.number] = scale;
    });
}

__global__ void keep_offset(const float *old_offset, float *offset) {
    if (qv_offset_fits(*old_offset, *offset)) *offset = *old_offset;
}

// A thread takes a scale. The offsets are equal exactly if the previous one was kept.
__global__ void __launch_bounds__(QV_NESTED_BLOCKS)
    keep_nested_scales(const __grid_constant__ qv_fourbit_encoding job) {
    const qv_fourbit_weight &parts = job.weight.parts, &previous = job.previous.parts;
    const float offset = *parts.offset;
    if (offset != *previous.offset) return;
    for (int64_t run = blockIdx.x; run * QV_NESTED_BLOCKS < job.blocks; run += gridDim.x) {
        const int64_t block = run * QV_NESTED_BLOCKS + threadIdx.x;
        const float old = previous.scales[run];
        const float deviation = job.scales[min64(block, job.blocks - 1)] - offset;
        if (!__syncthreads_and(qv_nested_scale_covers(old, deviation))) continue;
        if (threadIdx.x == 0) parts.scales[run] = old;
        if (block < job.blocks)
            parts.scale_codes[block] = qv_nearest_in_book(job.weight.book, deviation / old);
    }
}

// Against the scales as they are stored, so that nesting them costs nothing of a change.
__global__ void __launch_bounds__(WARPS *WARP)
    round_at_random(const __grid_constant__ qv_fourbit_encoding job) {
    __shared__ qv_fourbit_table table;
    if (threadIdx.x == 0) table = job.weight.table;
    __syncthreads();
    const uint32_t key = qv_random_key(job.seed, 0);
    for_own_blocks(job, [&](const Block &block) {
        const uint8_t change = job.changes[block.number];
        const float scale = block_scale(job.weight, block.number);
        if (change == QV_BLOCK_UNCHANGED && scale == block_scale(job.previous, block.number)) {
            const uint8_t *old = job.previous.parts.codes + (block.start >> 1);
            block.write_codes([&](int i) { return i % 2 ? old[i / 2] % 16 : old[i / 2] / 16; });
        } else if (change != QV_BLOCK_REPLACED && scale > 0.0f) {
            block.write_codes([&](int i) {
                return qv_random_fourbit_code(&table, __fdiv_rn(block.value(i), scale),
                                              qv_random_counter(key, block.start + i));
            });
        }
    });
}

// A warp takes several blocks, which spreads the cost of the tables.
Launch warp_a_block(const qv_gpu *gpu, const qv_fourbit_encoding *job) {
    return {strided_grid(min64(ceil_div(job->blocks, WARPS), 32 * gpu->sm_count)), WARPS * WARP};
}

} // namespace

QV_LAUNCHER qv_launch_round_to_nearest(const qv_gpu *gpu, const qv_fourbit_encoding *job) {
    return launch(gpu, warp_a_block(gpu, job), round_to_nearest, *job);
}

QV_LAUNCHER qv_launch_keep_offset(const qv_gpu *gpu, const qv_fourbit_encoding *job) {
    return launch(gpu, {1, 1}, keep_offset, job->previous.parts.offset, job->weight.parts.offset);
}

QV_LAUNCHER qv_launch_keep_nested_scales(const qv_gpu *gpu, const qv_fourbit_encoding *job) {
    return launch(gpu, {strided_grid(ceil_div(job->blocks, QV_NESTED_BLOCKS)), QV_NESTED_BLOCKS},
                  keep_nested_scales, *job);
}

QV_LAUNCHER qv_launch_round_at_random(const qv_gpu *gpu, const qv_fourbit_encoding *job) {
    return launch(gpu, warp_a_block(gpu, job), round_at_random, *job);
}
