// Takes a rounded tile from shared memory through an activation, or its gradient, to memory. A warp
// takes a batch of whole rows at a time, and a lane one pack of each.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/common/map_packs.cuh"
#include "kernels/dense.h"
#include "kernels/hopper/ptx.cuh"
#include "kernels/hopper/schedule.cuh"

constexpr int BATCH_ROWS = 4, WARP_BATCHES = 16 / BATCH_ROWS;
static_assert(QV_DENSE_TILE_N == WARP * PACK);

template <class T>
struct StagedTile {
    Pack<T, PACK> packs[QV_DENSE_TILE_M][WARP];

    // Swizzled, so that the eight rows of a matrix store fall in different banks.
    DEVICE Pack<T, PACK> &at(int row, int pack) { return packs[row][pack ^ row % 8]; }
};

// Of the batches in each consumer warp's 16 rows, count `taken` after the first `skipped`. A share
// is every `step`th of those, from `first` up to `end`.
struct Share {
    int skipped, taken, first, end, step;
    int reciprocal = 256 / max(taken, 1) + 1; // spares each batch a division

    DEVICE int row_of(int batch) const {
        const int warp = batch * reciprocal >> 8;
        return (warp * (WARP_BATCHES - taken) + skipped + batch) * BATCH_ROWS;
    }
};

template <class T>
class TileFinisher {
  public:
    DEVICE TileFinisher(StagedTile<T> &staged, Tile tile, int m, int n)
        : staged(staged), n(n), corner(int64_t(tile.top) * n + tile.left + lane() * PACK),
          rows(tile.left + lane() * PACK < n ? min(QV_DENSE_TILE_M, m - tile.top) : 0) {}

    template <qv_activation A>
    DEVICE void forward(const Share &share, const qv_layer_output &output) const {
#pragma unroll 1
        for (int batch = share.first; batch < share.end; batch += share.step) {
            const int first = share.row_of(batch);
            Pack<T, PACK> z[BATCH_ROWS], y[BATCH_ROWS];
#pragma unroll
            for (int r = 0; r < BATCH_ROWS; r++) z[r] = staged.at(first + r, lane());
#pragma unroll
            for (int r = 0; r < BATCH_ROWS; r++)
                y[r] = from_floats<T>(activate(A, to_floats(z[r])));
#pragma unroll
            for (int r = 0; r < BATCH_ROWS; r++) {
                if (first + r >= rows) continue;
                const int64_t index = index_of(first + r);
                if (output.z) store(output.z, index, z[r]);
                store(output.y, index, y[r]);
                if (A == QV_ACTIVATION_RELU && output.mask)
                    output.mask[index / PACK] = positive_bits(to_floats(z[r]));
            }
        }
    }

    // Adds the gradients to `sums`. A wait for one load is a wait for all, so what was saved of a
    // batch is fetched whole, a batch ahead.
    template <qv_activation A>
    DEVICE void backward(const Share &share, const qv_activation_gradient &output,
                         Pack<float, PACK> &sums) const {
        Saved next = load_saved<A>(share, share.first, output);
#pragma unroll 1
        for (int batch = share.first; batch < share.end; batch += share.step) {
            const int first = share.row_of(batch);
            const Saved saved = next;
            next = load_saved<A>(share, batch + share.step, output);
            Pack<T, PACK> grads[BATCH_ROWS];
#pragma unroll
            for (int r = 0; r < BATCH_ROWS; r++) grads[r] = staged.at(first + r, lane());
#pragma unroll
            for (int r = 0; r < BATCH_ROWS; r++) {
                const Pack<float, PACK> z = A == QV_ACTIVATION_RELU && output.mask
                                                ? from_positive_bits(saved.masks[r])
                                                : to_floats(saved.z[r]);
                grads[r] = from_floats<T>(activate_backward(A, to_floats(grads[r]), z));
            }
#pragma unroll
            for (int r = 0; r < BATCH_ROWS; r++) {
                if (first + r >= rows) continue;
                store(output.grad_z, index_of(first + r), grads[r]);
#pragma unroll
                for (int i = 0; i < PACK; i++) sums.values[i] += to_float(grads[r].values[i]);
            }
        }
    }

  private:
    struct Saved {
        Pack<T, PACK> z[BATCH_ROWS];
        uint32_t masks[BATCH_ROWS];
    };

    StagedTile<T> &staged;
    int n;
    int64_t corner; // of this lane's packs
    int rows;

    static DEVICE int lane() { return threadIdx.x % WARP; }
    DEVICE int64_t index_of(int row) const { return corner + int64_t(row) * n; }

    // What passes through once is the first to leave L2, which keeps the operands there.
    static DEVICE void store(void *matrix, int64_t index, const Pack<T, PACK> &pack) {
        uint4 words;
        memcpy(&words, &pack, sizeof words);
        __stcs(reinterpret_cast<uint4 *>(static_cast<T *>(matrix) + index), words);
    }

    static DEVICE Pack<T, PACK> load(const void *matrix, int64_t index) {
        const uint4 words =
            __ldcs(reinterpret_cast<const uint4 *>(static_cast<const T *>(matrix) + index));
        Pack<T, PACK> pack;
        memcpy(static_cast<void *>(&pack), &words, sizeof pack);
        return pack;
    }

    template <qv_activation A>
    DEVICE Saved load_saved(const Share &share, int batch,
                            const qv_activation_gradient &output) const {
        const int first = batch < share.end ? share.row_of(batch) : QV_DENSE_TILE_M;
        Saved saved = {};
#pragma unroll
        for (int r = 0; r < BATCH_ROWS; r++) {
            if (first + r >= rows) continue;
            if (A == QV_ACTIVATION_RELU && output.mask) {
                saved.masks[r] = output.mask[index_of(first + r) / PACK];
            } else {
                saved.z[r] = load(output.z, index_of(first + r));
            }
        }
        return saved;
    }
};
