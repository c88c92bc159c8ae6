// Takes a warp's 16 rows of a tile to memory, 64 columns at a time through its own two slots of
// shared memory, so that no warp waits for another and the stores overlap the next tile.
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/common/map_packs.cuh"
#include "kernels/hopper/wgmma.cuh"

constexpr int SLOT_ROWS = 16, SLOT_COLUMNS = ROW_BYTES / 2;

struct WarpSlots {
    alignas(1024) uint8_t bytes[2][SLOT_ROWS * ROW_BYTES];
};

// Whether a slot can go to y as it is, by TMA.
__host__ __device__ inline bool stores_by_tma(const qv_layer_output &output, int64_t n,
                                              int tile_n) {
    return tile_n >= SLOT_COLUMNS && output.activation == QV_ACTIVATION_NONE &&
           packs_are_whole(n, output.y);
}

template <class T, int TILE_N>
class TileWriter {
  public:
    DEVICE TileWriter(WarpSlots &slots, const CUtensorMap &map, const qv_layer_output &output,
                      int m, int n, bool accumulates = false)
        : slots(slots), map(map), output(output), m(m), n(n), accumulates(accumulates) {}

    // pair(j, h) gives z, rounded and packed, for this lane's words 4 j + 2 h and the next.
    template <class Pair>
    DEVICE void write(int top, int left, Pair pair) {
        const int lane = threadIdx.x % WARP, row = lane % SLOT_ROWS;
        const bool is_plain = stores_by_tma(output, n, SLOT_COLUMNS);
#pragma unroll
        for (int first = 0; first < TILE_N; first += SLOT_COLUMNS) {
            const int width = TILE_N - first < SLOT_COLUMNS ? TILE_N - first : SLOT_COLUMNS;
            const bool by_tma = is_plain && width == SLOT_COLUMNS;
            uint8_t *slot = slots.bytes[turn ^= 1];
            if (lane == 0) tma_store_wait<1>();
            __syncwarp();
#pragma unroll
            for (int pack = 0; pack < SLOT_COLUMNS / PACK; pack += 2) {
                const int j = first / PACK + pack;
                if (j >= TILE_N / PACK) continue;
                store_matrices(shared_address(slot) + offset(row, pack + lane / SLOT_ROWS),
                               {pair(j, 0), pair(j, 1), pair(j + 1, 0), pair(j + 1, 1)});
            }
            if (by_tma) publish_to_tma();
            __syncwarp();
            if (width < SLOT_COLUMNS && lane == 0) tma_store_nothing();
            if (width < SLOT_COLUMNS && is_plain && !accumulates) {
                copy_half_slot(slot, top, left + first);
            } else if (__builtin_expect(!by_tma, false)) {
                finish_slot(slot, top, left + first, width);
            } else if (lane == 0 && accumulates) {
                tma_add(map, left + first, top, shared_address(slot));
            } else if (lane == 0) {
                tma_store(map, 2 * (left + first), top, shared_address(slot));
            }
        }
    }

    // Shared memory must outlive the stores that read it.
    DEVICE void drain() const { tma_store_wait<0>(); }

  private:
    static_assert(TILE_N % (SLOT_COLUMNS / 2) == 0);
    WarpSlots &slots;
    const CUtensorMap &map;
    const qv_layer_output &output;
    int m, n, turn = 0;
    bool accumulates;

    static DEVICE int offset(int row, int pack) { return row * ROW_BYTES + (pack ^ row % 8) * 16; }

    // A tensor copy would also write the other half, which is the next tile's.
    DEVICE void copy_half_slot(const uint8_t *slot, int top, int left) const {
        constexpr int PACKS = SLOT_COLUMNS / 2 / PACK;
        const int lane = threadIdx.x % WARP, column = left + lane % PACKS * PACK;
#pragma unroll
        for (int first = 0; first < SLOT_ROWS; first += WARP / PACKS) {
            const int row = first + lane / PACKS;
            store_pack(
                static_cast<T *>(output.y) + int64_t(top + row) * n + column,
                load_pack<T, PACK>(reinterpret_cast<const T *>(slot + offset(row, lane % PACKS))),
                top + row < m && column < n, true);
        }
    }

    DEVICE void finish_slot(const uint8_t *slot, int top, int left, int width) const {
        const bool whole = packs_are_whole(n, output.y, output.z);
#pragma unroll 1
        for (int i = threadIdx.x % WARP; i < SLOT_ROWS * width / PACK; i += WARP) {
            const int row = i / (width / PACK), pack = i % (width / PACK),
                      column = left + pack * PACK;
            if (top + row >= m) break;
            store_outputs(output, int64_t(top + row) * n + column,
                          load_pack<T, PACK>(reinterpret_cast<const T *>(slot + offset(row, pack))),
                          n - column, whole, accumulates);
        }
    }
};
