// What the adapters' kernels share: moving units of a wide matrix, and a warp's product in f32.
//
// The product's operands have a register for each value. So any order of the columns will do, and
// a lane uses the 16 bytes that it loaded as they are, without shared memory.
#pragma once

#include "kernels/lora.h"
#include "kernels/mma/instructions.cuh"

constexpr int UNIT = QV_WIDE_UNIT;
constexpr int RANK_STEP = 16;

// A lane's place in the fragments: one of 8 groups, and one of that group's 4 members.
DEVICE int lane_group() {
    return threadIdx.x % WARP / 4;
}

DEVICE int lane_member() {
    return threadIdx.x % 4;
}

// A unit's values as words, so that nothing waits for a load in order to unpack it.
template <class T>
using Unit = Pack<uint32_t, UNIT * sizeof(T) / 4>;
using Floats = Pack<float, UNIT>;
using Four = Pack<float, 4>;

template <int N>
DEVICE Pack<float, N> plus(Pack<float, N> a, const Pack<float, N> &b) {
#pragma unroll
    for (int i = 0; i < N; i++) a.values[i] = __fadd_rn(a.values[i], b.values[i]);
    return a;
}

template <int N>
DEVICE Pack<float, N> times(Pack<float, N> a, const Pack<float, N> &b) {
#pragma unroll
    for (int i = 0; i < N; i++) a.values[i] = __fmul_rn(a.values[i], b.values[i]);
    return a;
}

// What a row's total is multiplied by, given the total of its squares.
DEVICE float norm_factor(const qv_low &low, float squares) {
    return low.squares ? rsqrtf(fmaf(squares, low.inverse_columns, low.eps)) : 1.0f;
}

template <class To, class From>
DEVICE To same_bits(const From &from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(static_cast<void *>(&to), &from, sizeof to);
    return to;
}

template <class T>
DEVICE Floats values_of(const Unit<T> &unit) {
    return to_floats(same_bits<Pack<T, UNIT>>(unit));
}

template <class T>
DEVICE Unit<T> unit_of(const Floats &values) {
    return same_bits<Unit<T>>(from_floats<T>(values));
}

// A lane's N units: in one column, and in rows that lie `row_step` apart.
struct Places {
    int64_t row, column;
    int row_step;
};

// How many of `wanted` rows or columns, from `first` on, lie below `end`.
DEVICE int count_within(int64_t first, int64_t end, int wanted) {
    return int(max64(min64(end - first, wanted), 0));
}

template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

// Drops the unit's first value, and appends one with the bits `last`.
template <class T>
DEVICE void shift_in(Unit<T> &unit, uint32_t last) {
    constexpr int WORDS = sizeof unit / 4;
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
        const uint32_t next = i + 1 < WORDS ? unit.values[i + 1] : last;
        unit.values[i] = sizeof(T) == 2 ? __funnelshift_r(unit.values[i], next, 16) : next;
    }
}

// Whatever lies outside the matrix is read as zeros, and isn't written. Units that aren't whole go
// a value at a time, in a loop that is short and takes few registers.
template <class T, int N>
DEVICE void load_units(Unit<T> (&units)[N], const qv_wide &wide, int64_t m, Places places) {
    const int count = count_within(places.column, wide.columns, UNIT);
    const int rows = count > 0 ? count_within(places.row, m, N * places.row_step) : 0;
    const int64_t step = places.row_step * wide.stride;
    const Bits<T> *source =
        static_cast<Bits<T> *>(wide.data) + places.row * wide.stride + places.column;
#pragma unroll
    for (Unit<T> &unit : units) unit = {};
    if (wide.whole) {
#pragma unroll
        for (int i = 0; i < N; i++, source += step) {
            if (i * places.row_step < rows) units[i] = *reinterpret_cast<const Unit<T> *>(source);
        }
        return;
    }
#pragma unroll 1
    for (int j = 0; j < UNIT; j++, source -= N * step) {
#pragma unroll
        for (int i = 0; i < N; i++, source += step)
            shift_in<T>(units[i], i * places.row_step < rows && j < count ? source[j] : 0);
    }
}

// Spelled out, as the compiler would split an assignment into words.
template <class T>
DEVICE void store_aligned(void *destination, const Unit<T> &unit) {
#pragma unroll
    for (int i = 0; i < int(sizeof unit / sizeof(uint4)); i++) {
        const uint32_t *words = unit.values + 4 * i;
        asm volatile(
            "st.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(static_cast<uint4 *>(destination) + i),
            "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
            : "memory");
    }
}

template <class T, int N>
DEVICE void store_units(const Unit<T> (&units)[N], const qv_wide &wide, int64_t m, Places places) {
    const int count = count_within(places.column, wide.columns, UNIT);
    const int rows = count > 0 ? count_within(places.row, m, N * places.row_step) : 0;
    const int64_t step = places.row_step * wide.stride;
    Bits<T> *destination =
        static_cast<Bits<T> *>(wide.data) + places.row * wide.stride + places.column;
    if (wide.whole) {
#pragma unroll
        for (int i = 0; i < N; i++, destination += step) {
            if (i * places.row_step < rows) store_aligned<T>(destination, units[i]);
        }
        return;
    }
#pragma unroll
    for (int i = 0; i < N; i++, destination += step) {
        Unit<T> unit = units[i];
#pragma unroll 1
        for (int j = 0; i * places.row_step < rows && j < count; j++, shift_in<T>(unit, 0))
            destination[j] = Bits<T>(unit.values[0]);
    }
}

// The same for the first unit alone, of a matrix whose units are whole.
template <class T>
DEVICE Unit<T> load_whole(const qv_wide &wide, int64_t m, Places places) {
    const T *source = static_cast<T *>(wide.data) + places.row * wide.stride + places.column;
    return load_pack<uint32_t, sizeof(Unit<T>) / 4>(reinterpret_cast<const uint32_t *>(source),
                                                    places.row < m && places.column < wide.columns,
                                                    true);
}

template <class T>
DEVICE void store_whole(const Unit<T> &unit, const qv_wide &wide, int64_t m, Places places) {
    if (places.row < m && places.column < wide.columns)
        store_aligned<T>(static_cast<T *>(wide.data) + places.row * wide.stride + places.column,
                         unit);
}

// A bit for each value of unit number `i` that dropout zeroes.
DEVICE uint32_t dropped_bits(const qv_wide &wide, Places places, int i) {
    const int64_t first = (places.row + i * places.row_step) * wide.columns + places.column;
    uint32_t bits = 0;
#pragma unroll 2
    for (int j = 0; j < UNIT; j++) bits |= uint32_t(qv_is_dropped(wide.dropout, first + j)) << j;
    return bits;
}

template <class T, int N>
DEVICE void apply_dropout(Unit<T> (&units)[N], const qv_wide &wide, Places places) {
    if (wide.dropout.threshold == 0) return;
#pragma unroll
    for (int i = 0; i < N; i++) {
        constexpr int PER_WORD = 4 / sizeof(T);
        constexpr uint32_t ONE_VALUE = ~0u >> (32 - 32 / PER_WORD);
        const uint32_t dropped = dropped_bits(wide, places, i);
#pragma unroll
        for (int j = 0; j < UNIT; j++) {
            if (dropped >> j & 1)
                units[i].values[j / PER_WORD] &= ~(ONE_VALUE << j % PER_WORD * 16);
        }
    }
}

// sums [16, 8] += a [16, 8] b [8, 8]^T, in the layout of the tensor cores' TF32 product. With g and
// t as the lane's group and member, it has
//   a:    (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)
//   b:    (g, t), (g, t + 4)
//   sums: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
DEVICE void multiply_by_lanes(float (&sums)[4], const float (&a)[4], const float (&b)[2]) {
#pragma unroll 1
    for (int member = 0; member < 4; member++) {
        float left[4];
#pragma unroll
        for (int i = 0; i < 4; i++) left[i] = __shfl_sync(ALL_LANES, a[i], member, 4);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int half = i / 2, column = i % 2;
            const float right =
                __shfl_sync(ALL_LANES, b[half], 8 * lane_member() + 4 * column + member);
            sums[column] = fmaf(left[2 * half], right, sums[column]);
            sums[2 + column] = fmaf(left[2 * half + 1], right, sums[2 + column]);
        }
    }
}

DEVICE void multiply_tf32(float (&sums)[4], const float (&a)[4], const float (&b)[2]) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
#endif
}

// TF32 has 11 bits, which hold any 16-bit value. An f32 goes in as two such terms, and so keeps 21.
template <int N>
DEVICE void split_in_terms(const float (&values)[N], float (&large)[N], float (&small)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) {
        large[i] = __uint_as_float(__float_as_uint(values[i]) & 0xffffe000u);
        small[i] = values[i] - large[i];
    }
}

// The same product, for a `b` of f32 values or of 16-bit ones.
template <bool TENSOR_CORES, bool B_IS_16_BIT>
DEVICE void multiply(float (&sums)[4], const float (&a)[4], const float (&b)[2]) {
    if constexpr (TENSOR_CORES) {
        float a_large[4], a_small[4], b_large[2] = {b[0], b[1]}, b_small[2];
        split_in_terms(a, a_large, a_small);
        if constexpr (!B_IS_16_BIT) {
            split_in_terms(b, b_large, b_small);
            multiply_tf32(sums, a_large, b_small);
        }
        multiply_tf32(sums, a_small, b_large);
        multiply_tf32(sums, a_large, b_large);
    } else {
        multiply_by_lanes(sums, a, b);
    }
}

// Calls body(T{}, whether to use the tensor cores). f32 layers don't: theirs are exact products.
template <class Body>
cudaError_t with_wide_type(const qv_wide_rows &rows, Body body) {
    if (rows.dtype == QV_F32 || !rows.has_tf32)
        return with_float_type(rows.dtype,
                               [&](auto type) { return body(type, std::false_type{}); });
    return with_16_bit_type(rows.dtype, [&](auto type) { return body(type, std::true_type{}); });
}

// A grid with a row for each entry of a job, as long as the longest needs: blocks(entry).
template <class Job, class Blocks>
dim3 grid_for(const Job &job, Blocks blocks) {
    int64_t most = 1;
    for (int i = 0; i < job.count; i++) most = max64(most, blocks(job.list[i]));
    return dim3(unsigned(min64(most, UINT32_MAX)), job.count);
}
