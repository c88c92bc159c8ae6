/* AMX's tile registers, all set up as 16 rows of 64 bytes. Strides are in words. */
#ifndef QV_CPU_SIMD_AMX_H
#define QV_CPU_SIMD_AMX_H

#include <stdint.h>
#include <string.h>

enum { QV_AMX_SIDE = 16 };

#ifndef QV_EMULATED

/* GCC's own wrappers don't tell the optimizer which memory they read. */
#define QV_AMX_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile::)
#define QV_AMX_LOAD(tile, words, stride)                                                           \
    __asm__ volatile("tileloadd (%0,%1,4), %%tmm" #tile::"r"(words), "r"((int64_t)(stride))        \
                     : "memory")
/* The same for data that would only push better things out of the L1 cache. */
#define QV_AMX_STREAM(tile, words, stride)                                                         \
    __asm__ volatile("tileloaddt1 (%0,%1,4), %%tmm" #tile::"r"(words), "r"((int64_t)(stride))      \
                     : "memory")
#define QV_AMX_STORE(tile, words, stride)                                                          \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,4)" ::"r"(words), "r"((int64_t)(stride))   \
                     : "memory")
#define QV_AMX_MULTIPLY(sums, left, right)                                                         \
    __asm__ volatile("tdpbssd %%tmm" #right ", %%tmm" #left ", %%tmm" #sums::)

static void configure_tiles(void) {
    static const _Alignas(64) struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
}

static void release_tiles(void) {
    __asm__ volatile("tilerelease" ::);
}

#else /* SIMDe has no AMX. As on the real thing, tiles trap unless they are configured. */

typedef union qv_amx_tile {
    int32_t words[QV_AMX_SIDE][QV_AMX_SIDE];
    int8_t quads[QV_AMX_SIDE][QV_AMX_SIDE][4];
} qv_amx_tile;

static _Thread_local qv_amx_tile amx_storage[8], *amx_tiles;

static void configure_tiles(void) {
    amx_tiles = amx_storage;
}
static void release_tiles(void) {
    amx_tiles = NULL;
}

static void amx_copy(int32_t *to, int64_t to_stride, const int32_t *from, int64_t from_stride) {
    for (int row = 0; row < QV_AMX_SIDE; row++)
        memcpy(to + row * to_stride, from + row * from_stride, sizeof *to * QV_AMX_SIDE);
}

static void amx_multiply(qv_amx_tile *restrict sums, const qv_amx_tile *left,
                         const qv_amx_tile *right) {
    for (int row = 0; row < QV_AMX_SIDE; row++)
        for (int word = 0; word < QV_AMX_SIDE; word++)
            for (int column = 0; column < QV_AMX_SIDE; column++)
                for (int i = 0; i < 4; i++)
                    sums->words[row][column] +=
                        left->quads[row][word][i] * right->quads[word][column][i];
}

#define QV_AMX_ZERO(tile) memset(&amx_tiles[tile], 0, sizeof *amx_tiles)
#define QV_AMX_LOAD(tile, from, stride)                                                            \
    amx_copy((int32_t *)&amx_tiles[tile], QV_AMX_SIDE, from, stride)
#define QV_AMX_STREAM QV_AMX_LOAD
#define QV_AMX_STORE(tile, to, stride)                                                             \
    amx_copy(to, stride, (const int32_t *)&amx_tiles[tile], QV_AMX_SIDE)
#define QV_AMX_MULTIPLY(sums, left, right)                                                         \
    amx_multiply(&amx_tiles[sums], &amx_tiles[left], &amx_tiles[right])

#endif

#endif
