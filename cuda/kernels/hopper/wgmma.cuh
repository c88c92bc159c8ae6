// Warp-group matrix instructions on tiles of 128-byte swizzled rows in shared memory.
//
// Sum 4 j + 2 h + c of a lane is row lane / 4 + 8 h of its warp's 16, column 8 j + 2 (lane % 4) +
// c.
#pragma once

#include <type_traits>

#include "kernels/common/dtype.cuh"
#include "kernels/hopper/ptx.cuh"

constexpr int ROW_BYTES = 128; // of k, in a tile
constexpr int MMA_BYTES = 32;  // of k, in one instruction

DEVICE uint64_t tile_descriptor(uint32_t address) {
    constexpr uint64_t SWIZZLE_128 = uint64_t(1) << 62, EIGHT_ROWS = uint64_t(8 * ROW_BYTES >> 4)
                                                                     << 32;
    return SWIZZLE_128 | EIGHT_ROWS | (address & 0x3ffff) >> 4;
}

// A 16-bit b may instead have k down its rows, in square boxes of 64 columns one after the other.
constexpr int BOX_SIDE = ROW_BYTES / 2, BOX_BYTES = BOX_SIDE * ROW_BYTES;

DEVICE uint64_t boxes_descriptor(uint32_t address, int box_bytes = BOX_BYTES) {
    return tile_descriptor(address) | uint64_t(box_bytes >> 4) << 16;
}

DEVICE void wgmma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of the sums across the asynchronous instructions.
template <class Sum, int WORDS>
DEVICE void pin_sums(Sum (&sums)[WORDS]) {
#pragma unroll
    for (Sum &sum : sums) {
        if constexpr (std::is_same_v<Sum, float>) {
            asm volatile("" : "+f"(sum)::"memory");
        } else {
            asm volatile("" : "+r"(sum)::"memory");
        }
    }
}

#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_48 NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_64 NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_80 NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_128                                                                                  \
    NAMES_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"                    \
             ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"        \
             ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_4(as, i) as(sums[i]), as(sums[i + 1]), as(sums[i + 2]), as(sums[i + 3])
#define SUMS_16(as, i) SUMS_4(as, i), SUMS_4(as, i + 4), SUMS_4(as, i + 8), SUMS_4(as, i + 12)
#define SUMS_32(as, i) SUMS_16(as, i), SUMS_16(as, i + 16)
#define SUMS_48(as, i) SUMS_32(as, i), SUMS_16(as, i + 32)
#define SUMS_64(as, i) SUMS_32(as, i), SUMS_32(as, i + 32)
#define SUMS_80(as, i) SUMS_64(as, i), SUMS_16(as, i + 64)
#define SUMS_128(as, i) SUMS_64(as, i), SUMS_64(as, i + 64)

#define WGMMA(kind, operands, ...)                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned." kind " " operands ";"                             \
                 : __VA_ARGS__                                                                     \
                 : "l"(a), "l"(b), "n"(int(B_IN_BOXES)))

// sums += a b^T over 32 bytes of k, for a of 64 rows and b of as many as the sums have columns.
#define DEFINE_WGMMA(shape, words, operands, flag, SUMS)                                           \
    template <class T, bool B_IN_BOXES>                                                            \
    DEVICE void wgmma(SumOf<T>(&sums)[words], uint64_t a, uint64_t b) {                            \
        if constexpr (std::is_same_v<T, int8_t>) {                                                 \
            WGMMA(shape "k32.s32.s8.s8", operands ", 1", SUMS("+r", 0));                           \
        } else if constexpr (std::is_same_v<T, f16>) {                                             \
            WGMMA(shape "k16.f32.f16.f16", operands ", 1, 1, 1, 0, " flag, SUMS("+f", 0));         \
        } else {                                                                                   \
            WGMMA(shape "k16.f32.bf16.bf16", operands ", 1, 1, 1, 0, " flag, SUMS("+f", 0));       \
        }                                                                                          \
    }

DEFINE_WGMMA("m64n32", 16, "{" NAMES_16 "}, %16, %17", "%18", SUMS_16)
DEFINE_WGMMA("m64n64", 32, "{" NAMES_32 "}, %32, %33", "%34", SUMS_32)
DEFINE_WGMMA("m64n96", 48, "{" NAMES_48 "}, %48, %49", "%50", SUMS_48)
DEFINE_WGMMA("m64n128", 64, "{" NAMES_64 "}, %64, %65", "%66", SUMS_64)
DEFINE_WGMMA("m64n160", 80, "{" NAMES_80 "}, %80, %81", "%82", SUMS_80)
DEFINE_WGMMA("m64n256", 128, "{" NAMES_128 "}, %128, %129", "%130", SUMS_128)

#define WGMMA_FROM_REGISTERS(kind, operands, ...)                                                  \
    asm volatile("wgmma.mma_async.sync.aligned." kind " " operands ";"                             \
                 : __VA_ARGS__                                                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADDS)),             \
                   "n"(int(B_IN_BOXES)))

// The same for 16-bit types with a in registers, laid out as for mma.m16n8k16. Without ADDS,
// the product replaces the sums.
#define DEFINE_WGMMA_FROM_REGISTERS(shape, words, operands, SUMS)                                  \
    template <class T, bool B_IN_BOXES = false, bool ADDS = true>                                  \
    DEVICE void wgmma(float (&sums)[words], const uint32_t (&a)[4], uint64_t b) {                  \
        if constexpr (std::is_same_v<T, f16>) {                                                    \
            WGMMA_FROM_REGISTERS(shape "k16.f32.f16.f16", operands, SUMS("+f", 0));                \
        } else {                                                                                   \
            WGMMA_FROM_REGISTERS(shape "k16.f32.bf16.bf16", operands, SUMS("+f", 0));              \
        }                                                                                          \
    }

DEFINE_WGMMA_FROM_REGISTERS("m64n32", 16, "{" NAMES_16 "}, {%16,%17,%18,%19}, %20, %21, 1, 1, %22",
                            SUMS_16)
DEFINE_WGMMA_FROM_REGISTERS("m64n64", 32, "{" NAMES_32 "}, {%32,%33,%34,%35}, %36, %37, 1, 1, %38",
                            SUMS_32)
DEFINE_WGMMA_FROM_REGISTERS("m64n128", 64, "{" NAMES_64 "}, {%64,%65,%66,%67}, %68, %69, 1, 1, %70",
                            SUMS_64)
