// The tensor-core instructions that a warp issues by itself, on every GPU from Turing up.
#pragma once

#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/mma/narrow.cuh"

#if __CUDA_ARCH__ >= 800
constexpr bool COMPILING_FOR_TURING = false;
#else
constexpr bool COMPILING_FOR_TURING = true;
#endif

// How deep one product is: 32 codes, or 16 floats. Both kinds lie alike in the registers.
constexpr int STEP_BYTES = 32;

#define WIDE_MMA(instruction, kind)                                                                \
    asm("mma.sync.aligned." instruction " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"   \
        : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// sums [16, 8] += a [16, one step] b [8, one step]^T. Turing takes it in parts, and has no bf16.
template <class T, bool TURING>
DEVICE void issue_mma(SumOf<T> (&sums)[4], const uint32_t *a, const uint32_t *b) {
    if constexpr (TURING && sizeof(T) == 1) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
                : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
                : "r"(a[i]), "r"(b[i / 2]));
        }
    } else if constexpr (TURING) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
                "{%0,%1,%2,%3};"
                : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
        }
    } else if constexpr (sizeof(T) == 1) {
        WIDE_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
    } else if constexpr (std::is_same_v<T, f16>) {
        WIDE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    } else {
        WIDE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
    }
}

#undef WIDE_MMA

template <class T, bool TURING>
constexpr bool NARROWS = TURING && std::is_same_v<T, bf16>;

// A lane's words of a, and of b. Turing narrows bf16 in them, which costs more than a product: so
// make each once for all the products that it is in. Anywhere else they cost nothing.
template <class T, bool TURING = COMPILING_FOR_TURING>
struct MmaLeft {
    uint32_t words[4];
    float units[2]; // of the lane's rows of sums

    MmaLeft() = default;
    DEVICE explicit MmaLeft(const uint32_t *a) : words{a[0], a[1], a[2], a[3]} {
        if constexpr (NARROWS<T, TURING>) {
            units[0] = narrow_step(words[0], words[2]);
            units[1] = narrow_step(words[1], words[3]);
        }
    }
};

template <class T, bool TURING = COMPILING_FOR_TURING>
struct MmaRight {
    uint32_t words[2];
    float units[2]; // of the lane's columns of sums

    MmaRight() = default;
    DEVICE explicit MmaRight(const uint32_t *b) : words{b[0], b[1]} {
        if constexpr (NARROWS<T, TURING>) {
            const float own = narrow_step(words[0], words[1]);
            units[0] = __shfl_sync(ALL_LANES, own, threadIdx.x % 4 * 8);
            units[1] = __shfl_sync(ALL_LANES, own, threadIdx.x % 4 * 8 + 4);
        }
    }
};

template <class T, bool TURING>
DEVICE void mma(SumOf<T> (&sums)[4], const MmaLeft<T, TURING> &a, const MmaRight<T, TURING> &b) {
    if constexpr (NARROWS<T, TURING>) {
        float part[4] = {};
        issue_mma<f16, true>(part, a.words, b.words);
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i] = fmaf(part[i], a.units[i / 2] * b.units[i % 2], sums[i]);
    } else {
        issue_mma<T, TURING>(sums, a.words, b.words);
    }
}

template <class T, bool TURING>
DEVICE void mma(SumOf<T> (&sums)[4], const MmaLeft<T, TURING> &a, const uint32_t *b) {
    mma(sums, a, MmaRight<T, TURING>(b));
}

template <class T, bool TURING = COMPILING_FOR_TURING>
DEVICE void mma(SumOf<T> (&sums)[4], const uint32_t *a, const uint32_t *b) {
    mma(sums, MmaLeft<T, TURING>(a), b);
}

// Four matrices of 8 rows by 16 bytes. Each lane gives the address of one row.
DEVICE void load_matrices(uint32_t (&words)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
}

// The same, but each matrix of 16-bit values is transposed.
DEVICE void load_transposed_matrices(uint32_t (&words)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
}

// 16 bytes past L1, or zeros if not `wanted`. The rest of their line comes into L2 with them.
DEVICE uint4 load_chunk(const void *from, bool wanted) {
    uint4 chunk = {};
    asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0;\n"
                 "@wanted ld.global.cg.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4]; }"
                 : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w)
                 : "l"(from), "r"(int(wanted)));
    return chunk;
}

// From capability 8.0: starts a copy of 16 bytes to shared memory, or of zeros if not `wanted`.
DEVICE void start_copy(uint32_t to, const void *from, bool wanted) {
    asm volatile("{ .reg .pred zeros; setp.eq.u32 zeros, %2, 0;\n"
                 "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros; }" ::"r"(to),
                 "l"(from), "r"(int(wanted))
                 : "memory");
}

DEVICE void end_copy_group() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int STILL_RUNNING>
DEVICE void wait_for_copy_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_RUNNING) : "memory");
}
