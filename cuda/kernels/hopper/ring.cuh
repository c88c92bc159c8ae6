// A ring of shared-memory stages that TMA fills and warps drain.
#pragma once

#include "kernels/hopper/ptx.cuh"

template <int STAGES>
struct RingBarriers {
    uint64_t filled[STAGES], drained[STAGES];
};

// A thread's position in the ring. The producer and the consumers each walk it in the same order.
template <int STAGE_BYTES, int STAGES>
class Ring {
  public:
    struct Storage {
        alignas(1024) uint8_t stages[STAGES][STAGE_BYTES];
    };
    using Barriers = RingBarriers<STAGES>;
    int stage = 0;

    DEVICE Ring(Storage &storage, Barriers &barriers)
        : storage(shared_address(&storage)), barriers(shared_address(&barriers)) {}

    // By one thread, before the block or cluster synchronizes.
    DEVICE void init(int draining_warps) const {
        for (int s = 0; s < STAGES; s++) {
            barrier_init(filled(s), 1);
            barrier_init(drained(s), draining_warps);
        }
    }

    DEVICE uint32_t address() const { return storage + stage * STAGE_BYTES; }
    DEVICE uint32_t filled(int s) const { return barriers + 8 * s; }
    DEVICE uint32_t drained(int s) const { return barriers + 8 * (STAGES + s); }

    // Copies of so many bytes must follow, each signalling filled(stage).
    DEVICE void begin_filling(int bytes = STAGE_BYTES) const {
        barrier_wait(drained(stage), parity ^ 1);
        barrier_arrive_expecting(filled(stage), bytes);
    }

    DEVICE void wait_until_filled() const { barrier_wait(filled(stage), parity); }

    DEVICE void advance() {
        if (++stage < STAGES) return;
        stage = 0;
        parity ^= 1;
    }

  private:
    uint32_t storage, barriers, parity = 0;
};
