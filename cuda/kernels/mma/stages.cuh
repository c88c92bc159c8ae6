// Bringing a block's operands into a ring of shared memory, ROW bytes of depth at a time.
#pragma once

#include "kernels/mma/instructions.cuh"

constexpr int CHUNK_BYTES = 16, PANEL_BYTES = 128;

// A matrix whose rows are cut into panels of PANEL_BYTES. A plain one has them side by side.
struct Operand {
    const void *data;
    int pitch; // a multiple of CHUNK_BYTES, as is the address
    int64_t to_next_panel = PANEL_BYTES;
};

// One product a b^T, over the bytes of depth from `begin`, a multiple of PANEL_BYTES, to `end`,
// a multiple of CHUNK_BYTES.
struct Term {
    Operand a, b;
    int begin, end;
};

// Where a block's tile lies, and how much of it is inside the result.
struct TileBounds {
    int top, left, rows, columns;
};

// Moves a row's chunks about, so that 8 neighbouring rows use different banks.
template <int ROW>
DEVICE int swizzled(int row, int chunk) {
    return row * ROW + (chunk ^ (row * ROW / 128 % (ROW / CHUNK_BYTES))) * CHUNK_BYTES;
}

// One thread's chunks of the stages to come. What lies outside the operands is copied as zeros.
template <class Shape>
class StageFetcher {
    static constexpr int ROW = Shape::ROW, CHUNKS = ROW / CHUNK_BYTES;
    static constexpr int ROWS_A_PASS = Shape::THREADS / CHUNKS;
    static constexpr int A_PASSES = Shape::M / ROWS_A_PASS;

  public:
    static constexpr int PASSES = (Shape::M + Shape::N) / ROWS_A_PASS;

    DEVICE StageFetcher(uint8_t *ring, TileBounds tile) : ring(ring), tile(tile) {}

    DEVICE void begin(const Term &term) {
        a = Cursor(term.a, tile.top, term.begin);
        b = Cursor(term.b, tile.left, term.begin);
        depth = term.begin;
        end = term.end;
    }

    DEVICE int stages_left() const { return (end - depth + ROW - 1) / ROW; }

    // Starts one of the next stage's passes, for `slot`. Turing has no asynchronous copy, so there
    // the stage waits in registers until `store`.
    DEVICE void start(int slot, int pass) {
        const bool of_a = pass < A_PASSES;
        const int down = (of_a ? pass : pass - A_PASSES) * ROWS_A_PASS;
        const uint8_t *from = of_a ? a.at + down * a.pitch : b.at + down * b.pitch;
        const bool wanted =
            chunk() * CHUNK_BYTES < end - depth && row() < (of_a ? tile.rows : tile.columns) - down;
        if constexpr (Shape::TURING) {
            held[pass] = load_chunk(from, wanted);
        } else {
            start_copy(shared_address(place(slot, pass)), from, wanted);
        }
        if (pass + 1 < PASSES) return;
        if constexpr (!Shape::TURING) end_copy_group();
        depth += ROW;
        a.advance(depth);
        b.advance(depth);
    }

    // Turing's: frees one pass's registers. The block's other threads see it after a barrier.
    DEVICE void store(int slot, int pass) const {
        *reinterpret_cast<uint4 *>(place(slot, pass)) = held[pass];
    }

  private:
    struct Cursor {
        const uint8_t *at;
        int64_t to_next_panel;
        int pitch;

        Cursor() = default;
        DEVICE Cursor(const Operand &operand, int first_row, int depth)
            : at(static_cast<const uint8_t *>(operand.data) +
                 int64_t(first_row + row()) * operand.pitch +
                 depth / PANEL_BYTES * operand.to_next_panel + chunk() * CHUNK_BYTES),
              to_next_panel(operand.to_next_panel), pitch(operand.pitch) {}

        DEVICE void advance(int new_depth) {
            const bool new_panel = ROW == PANEL_BYTES || new_depth % PANEL_BYTES == 0;
            at += new_panel ? to_next_panel - (PANEL_BYTES - ROW) : ROW;
        }
    };

    uint8_t *ring;
    TileBounds tile;
    Cursor a, b;
    int depth, end;
    uint4 held[PASSES];

    static DEVICE int row() { return threadIdx.x / CHUNKS; }
    static DEVICE int chunk() { return threadIdx.x % CHUNKS; }

    DEVICE uint8_t *place(int slot, int pass) const {
        return ring + slot * Shape::STAGE_BYTES + pass * ROWS_A_PASS * ROW +
               swizzled<ROW>(row(), chunk());
    }
};
