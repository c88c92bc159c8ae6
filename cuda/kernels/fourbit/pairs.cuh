// Decoding NF4 and FP4 for tensor cores: a byte of codes to a pair of 16-bit values in one look-up,
// times its block's scale. The table's entry, the scale and their product are each rounded.
#pragma once

#include "kernels/fourbit/codec.cuh"

// In shared memory. Each lane has its own copy of a pair, so that no look-up has a bank conflict.
struct PairTable {
    alignas(16) uint32_t pairs[256][WARP];
    float book[QV_CODE_BOOK_SIZE];

    // By whole warps, of which this is number `warp`; a barrier must follow. It reads nothing that
    // a kernel writes, so it needn't wait for the previous one.
    template <class T>
    DEVICE void fill(const qv_gpu_fourbit &weight, int warp, int warps) {
        const int lane = threadIdx.x % WARP;
        if (weight.book) {
            for (int i = warp * WARP + lane; i < QV_CODE_BOOK_SIZE; i += warps * WARP)
                book[i] = weight.book[i];
        }
        float entry = 0.0f;
#pragma unroll
        for (int code = 0; code < QV_FOURBIT_CODES; code++)
            entry = lane == code ? weight.table.values[code] : entry;
#pragma unroll 4
        for (int first = 4 * warp; first < 256; first += 4 * warps) {
            const int byte = first + lane / 8;
            const uint32_t pair = pack_pair<T>(__shfl_sync(ALL_LANES, entry, byte / 16),
                                               __shfl_sync(ALL_LANES, entry, byte % 16));
            store_pack(&pairs[byte][lane % 8 * 4], Pack<uint32_t, 4>{pair, pair, pair, pair});
        }
    }

    // The same in three steps and far fewer instructions, by a multiple of 256 threads. All of a
    // layer's work waits for the table, so the book is asked for first and stored last.
    static DEVICE float fetch_book_entry(const qv_gpu_fourbit &weight) {
        // Or the offset would wait its turn behind all the codes that are asked for early.
        if (weight.book && threadIdx.x == 0) prefetch_line(weight.parts.offset);
        return weight.book ? weight.book[threadIdx.x % QV_CODE_BOOK_SIZE] : 0.0f;
    }

    template <class T, int THREADS>
    DEVICE void fill_pairs(const qv_gpu_fourbit &weight) {
        static_assert(THREADS % QV_CODE_BOOK_SIZE == 0);
        const unsigned first = threadIdx.x / 8;
        const float second = weight.table.values[first % 16];
#pragma unroll
        for (unsigned byte = 0; byte < 256; byte += THREADS / 8) {
            const uint32_t pair = pack_pair<T>(weight.table.values[byte / 16 + first / 16], second);
            store_pack(&pairs[byte + first][threadIdx.x % 8 * 4],
                       Pack<uint32_t, 4>{pair, pair, pair, pair});
        }
    }

    DEVICE void fill_book(float entry) {
        if (threadIdx.x < QV_CODE_BOOK_SIZE) book[threadIdx.x] = entry;
    }

    // For look_up_pair. Taken after the barrier, it keeps all look-ups behind that.
    DEVICE uint32_t own_column() const {
        uint32_t address = shared_address(&pairs[0][threadIdx.x % WARP]);
        asm volatile("" : "+r"(address)::"memory");
        return address;
    }
};

// What picks a byte of a word, for look_up_pair.
DEVICE uint32_t byte_picker(int byte) {
    return uint32_t(sizeof(uint32_t) * WARP) << 8 * byte;
}

// A dot product picks the byte, scales it and adds the column's address, in one instruction.
DEVICE uint32_t look_up_pair(uint32_t own_column, uint32_t codes, uint32_t picker) {
    uint32_t pair;
    asm("ld.shared.u32 %0, [%1];" : "=r"(pair) : "r"(__dp4a(codes, picker, own_column)));
    return pair;
}

template <class T>
DEVICE uint32_t multiply_pairs(uint32_t first, uint32_t second) {
    std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162> left, right;
    memcpy(static_cast<void *>(&left), &first, sizeof first);
    memcpy(static_cast<void *>(&right), &second, sizeof second);
    left = __hmul2(left, right);
    memcpy(&first, &left, sizeof first);
    return first;
}

// Both values of `pair` times one of the two `scales`.
template <class T>
DEVICE uint32_t scale_pair(uint32_t pair, uint32_t scales, int which) {
    using Two = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;
    Two factors;
    memcpy(static_cast<void *>(&factors), &scales, sizeof scales);
    const T factor = which ? factors.y : factors.x;
    factors = Two(factor, factor);
    memcpy(&scales, &factors, sizeof scales);
    return multiply_pairs<T>(pair, scales);
}

// A warp decodes 16 lines, which are rows of the weight, by SPAN_COLUMNS at a time. As in the MMA,
// lane l has lines l / 4 and l / 4 + 8. k is a multiple of RUN_COLUMNS, so a run of that many lies
// in one block.
constexpr int SPAN_COLUMNS = 256, QUARTER_COLUMNS = SPAN_COLUMNS / 4, RUN_COLUMNS = 32;

// The number of a line's first run. The coded sequence must have fewer than 2^32 runs.
DEVICE uint32_t first_run_of(const qv_gpu_fourbit &weight, int line) {
    return uint32_t(uint64_t(weight.parts.first) / RUN_COLUMNS) +
           uint32_t(line) * (uint32_t(weight.parts.k) / RUN_COLUMNS);
}

DEVICE uint32_t block_of_run(const qv_gpu_fourbit &weight, uint32_t run) {
    static_assert(RUN_COLUMNS == 1 << 5);
    return run >> (weight.block_shift - 5);
}

// A hint, and so safe before the previous kernel has ended.
DEVICE void prefetch_scale(const qv_gpu_fourbit &weight, uint32_t run) {
    const uint32_t block = block_of_run(weight, run);
    prefetch_line(weight.parts.scales + (weight.book ? block / QV_NESTED_BLOCKS : block));
    if (weight.book) prefetch_line(weight.parts.scale_codes + block);
}

// threadIdx.y is 0. It keeps the value in a lane's register: a move to the warp's would wait for
// it.
DEVICE float fetch_offset(const qv_gpu_fourbit &weight) {
    return weight.book ? weight.parts.offset[threadIdx.y] : 0.0f;
}

// Lane l holds the scales of its two lines in quarter l % 4 of a span.
class SpanScales {
  public:
    // `starts` has each line's first run. Columns past k get the line's last scale.
    DEVICE void fetch(const qv_gpu_fourbit &weight, const uint32_t (&starts)[2], int left) {
        const uint32_t column =
            min(left + int(threadIdx.x % 4) * QUARTER_COLUMNS, int(weight.parts.k) - RUN_COLUMNS);
#pragma unroll
        for (int i = 0; i < 2; i++)
            stored[i] = load_scale(weight, block_of_run(weight, starts[i] + column / RUN_COLUMNS));
    }

    // The two, rounded and packed. `offset` is the weight's, if it has one.
    template <class T>
    DEVICE uint32_t decode(const qv_gpu_fourbit &weight, const PairTable &table,
                           float offset) const {
        if (!weight.book) return pack_pair<T>(stored[0].factor, stored[1].factor);
        return pack_pair<T>(nested_scale(table.book[stored[0].code], stored[0].factor, offset),
                            nested_scale(table.book[stored[1].code], stored[1].factor, offset));
    }

  private:
    StoredScale stored[2];
};

// Whether the two runs of a quarter can lie in different blocks. The second then needs scales of
// its own, which are those of a span that starts a run later.
DEVICE bool runs_differ(const qv_gpu_fourbit &weight) {
    return (weight.parts.k | weight.parts.block_size) % QUARTER_COLUMNS != 0;
}
