// Reading a stack for tensor cores, a piece of a row at a time.
//
// A reader's fetch(row(index), column, wanted) starts the loads and waits for none, and decode()
// makes them an MMA's operand. A piece that wasn't wanted is finite.
#pragma once

#include "kernels/common/widen.cuh"
#include "kernels/experts.h"
#include "kernels/fourbit/pairs.cuh"
#include "kernels/rotated/spans.cuh"

static_assert(PIECE == QV_GROUPED_PIECE);
using Pairs = Pack<uint32_t, PIECE / 2>;

// Values that are already of the operand's type.
template <class T>
struct PlainReader {
    using Row = const T *;
    using Fetched = Pack<uint32_t, PIECE * sizeof(T) / 4>;
    const qv_stack &stack;

    DEVICE PlainReader(const qv_grouped_job &job) : stack(job.args.stack) {}
    DEVICE Row row(int64_t index) const { return static_cast<Row>(stack.values) + index * stack.k; }

    DEVICE Fetched fetch(Row row, int column, bool wanted) const {
        if constexpr (sizeof(T) == 1) {
            return stream_codes(row + column, wanted);
        } else {
            return load_pack<uint32_t, PIECE / 2>(reinterpret_cast<const uint32_t *>(row + column),
                                                  wanted, true);
        }
    }

    DEVICE Fetched decode(const Fetched &fetched) const { return fetched; }
};

// Int8 codes as they are, which leaves a row's scale for its sum.
template <class T>
struct CodeReader : PlainReader<int8_t> {
    using PlainReader::PlainReader;

    DEVICE Pairs decode(const Codes &codes) const {
        Pairs pairs;
#pragma unroll
        for (int i = 0; i < PIECE / 4; i++) {
            const WidenedCodes four = widen_codes<T>(codes.values[i]);
            pairs.values[2 * i] = four.low, pairs.values[2 * i + 1] = four.high;
        }
        return pairs;
    }
};

// What int8 codes stand for, still turned if they are. A sum down the rows needs that.
template <class T>
struct ScaledCodeReader {
    using Row = int64_t;
    struct Fetched {
        Codes codes;
        float scale;
    };
    const qv_stack &stack;

    DEVICE ScaledCodeReader(const qv_grouped_job &job) : stack(job.args.stack) {}
    DEVICE Row row(int64_t index) const { return index; }

    DEVICE Fetched fetch(Row row, int column, bool wanted) const {
        const int8_t *codes = static_cast<const int8_t *>(stack.values) + row * stack.k + column;
        return {stream_codes(codes, wanted), wanted ? stack.scales[row] : 0.0f};
    }

    // The float 0x4b0000nn is 2^23 + nn, and nn is the code plus 128.
    DEVICE Pairs decode(const Fetched &fetched) const {
        const float step = fetched.scale * (1.0f / 127.0f);
        const auto value = [&](int i) {
            const uint32_t bits =
                __byte_perm(fetched.codes.values[i / 4] ^ 0x80808080u, 0x4b000000u, 0x7650 + i % 4);
            return (__uint_as_float(bits) - (0x1p23f + 128.0f)) * step;
        };
        Pairs pairs;
#pragma unroll
        for (int i = 0; i < PIECE / 2; i++)
            pairs.values[i] = pack_pair<T>(value(2 * i), value(2 * i + 1));
        return pairs;
    }
};

// __byte_perm without its mask, for a selector whose nibbles are below 8.
DEVICE uint32_t pick_bytes(uint32_t first, uint32_t second, uint32_t selector) {
    uint32_t picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(first), "r"(second), "r"(selector));
    return picked;
}

// Codes are looked up four at a time in registers, for a kernel that has no shared memory to
// spare for a PairTable. The values round in the same way.
template <class T>
struct FourbitReader {
    using Row = int64_t; // the index of its first value
    struct Fetched {
        uint2 codes;
        StoredScale scale;
    };
    const qv_gpu_fourbit &weight;
    uint32_t bytes[2][QV_FOURBIT_CODES / 4]; // the table's low bytes, and its high ones
    float offset;

    DEVICE FourbitReader(const qv_grouped_job &job)
        : weight(job.fourbit), offset(weight.book ? *weight.parts.offset : 0.0f) {
#pragma unroll
        for (int i = 0; i < QV_FOURBIT_CODES / 4; i++) {
            const float *four = weight.table.values + 4 * i;
            const uint32_t first = pack_pair<T>(four[0], four[1]);
            const uint32_t second = pack_pair<T>(four[2], four[3]);
            bytes[0][i] = pick_bytes(first, second, 0x6420);
            bytes[1][i] = pick_bytes(first, second, 0x7531);
        }
    }

    DEVICE Row row(int64_t index) const { return weight.parts.first + index * weight.parts.k; }

    DEVICE Fetched fetch(Row row, int column, bool wanted) const {
        Fetched fetched = {};
        if (!wanted) return fetched;
        asm volatile("ld.global.L2::128B.v2.u32 {%0,%1}, [%2];"
                     : "=r"(fetched.codes.x), "=r"(fetched.codes.y)
                     : "l"(weight.parts.codes + uint64_t(row + column) / 2));
        fetched.scale = load_scale(weight, uint64_t(row + column) >> weight.block_shift);
        return fetched;
    }

    DEVICE Pairs decode(const Fetched &fetched) const {
        float scale = fetched.scale.factor;
        if (weight.book) scale = nested_scale(weight.book[fetched.scale.code], scale, offset);
        const uint32_t scales = pack_pair<T>(scale, scale);
        Pairs pairs;
#pragma unroll
        for (int i = 0; i < PIECE / 4; i++) {
            // A code's low bits pick from both halves of the table, and its top bit between those.
            const uint32_t codes = i < 2 ? fetched.codes.x : fetched.codes.y;
            const uint32_t entries = (codes & 0x77777777u) >> i % 2 * 16;
            const uint32_t halves = ((codes >> 1 & 0x44444444u) | 0x32103210u) >> i % 2 * 16;
            const auto look_up = [&](const uint32_t (&table)[4]) {
                return pick_bytes(pick_bytes(table[0], table[1], entries),
                                  pick_bytes(table[2], table[3], entries), halves);
            };
            const uint32_t low = look_up(bytes[0]), high = look_up(bytes[1]);
            pairs.values[2 * i] = scale_pair<T>(pick_bytes(low, high, 0x4051), scales, 0);
            pairs.values[2 * i + 1] = scale_pair<T>(pick_bytes(low, high, 0x6273), scales, 0);
        }
        return pairs;
    }
};
