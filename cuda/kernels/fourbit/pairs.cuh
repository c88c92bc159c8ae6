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

    DEVICE uint32_t own_column() const { return shared_address(&pairs[0][threadIdx.x % WARP]); }
};

// What picks a byte of a word, for look_up_pair.
DEVICE uint32_t byte_picker(int byte) {
    return uint32_t(sizeof(uint32_t) * WARP) << 8 * byte;
}

// A dot product picks the byte, scales it and adds the column's address, in one instruction. The
// compiler can't see that this reads the table, so the codes must come from behind its barrier.
DEVICE uint32_t look_up_pair(uint32_t own_column, uint32_t codes, uint32_t picker) {
    uint32_t pair;
    asm("ld.shared.u32 %0, [%1];" : "=r"(pair) : "r"(__dp4a(codes, picker, own_column)));
    return pair;
}

// Both values of `pair` times one of the two `scales`.
template <class T>
DEVICE uint32_t scale_pair(uint32_t pair, uint32_t scales, int which) {
    using Two = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;
    Two values, factors;
    memcpy(static_cast<void *>(&values), &pair, sizeof pair);
    memcpy(static_cast<void *>(&factors), &scales, sizeof scales);
    const T factor = which ? factors.y : factors.x;
    values = __hmul2(values, Two(factor, factor));
    memcpy(&pair, &values, sizeof pair);
    return pair;
}

// A warp decodes 16 lines, which are rows of the weight, by SPAN_COLUMNS at a time. As in the MMA,
// lane l has lines l / 4 and l / 4 + 8. k is a multiple of RUN_COLUMNS, so a run of that many lies
// in one block.
constexpr int SPAN_COLUMNS = 256, QUARTER_COLUMNS = SPAN_COLUMNS / 4, RUN_COLUMNS = 32;

// Lane l holds the scales of its two lines in quarter l % 4 of a span.
class SpanScales {
  public:
    // `starts` has the index of each line's first value. Columns past k get the line's last scale.
    DEVICE void fetch(const qv_gpu_fourbit &weight, const int64_t (&starts)[2], int left) {
        const int column =
            min(left + int(threadIdx.x % 4) * QUARTER_COLUMNS, int(weight.parts.k) - RUN_COLUMNS);
#pragma unroll
        for (int i = 0; i < 2; i++)
            stored[i] = load_scale(weight, (starts[i] + column) >> weight.block_shift);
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
