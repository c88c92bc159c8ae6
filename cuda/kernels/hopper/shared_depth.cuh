// Adding up a tile whose depth several blocks of a cluster have shared out. Each warp's 16 rows are
// finished by one of the blocks, to which the same warp of the others sends its sums.
#pragma once

#include "kernels/common/dtype.cuh"
#include "kernels/hopper/ptx.cuh"
#include "kernels/hopper/schedule.cuh"

// Serves one tile.
template <int WARPS>
struct SharedDepth {
    uint64_t all_multiplied, arrived[WARPS];

    DEVICE void init(int shares) {
        barrier_init(shared_address(&all_multiplied), WARPS * shares);
        for (uint64_t &barrier : arrived) barrier_init(shared_address(&barrier), 1);
    }

    // Returns whether this warp now has the whole sums. `room` is as large as a tile of them, and
    // free once all the block's warps are here.
    template <class Sum, int WORDS>
    DEVICE bool join(Sum (&sums)[WORDS], int warp, const Schedule &schedule, uint8_t *room) {
        constexpr int BYTES = WORDS * WARP * sizeof(Sum);
        const int lane = threadIdx.x % WARP, shares = schedule.shares, share = schedule.share();
        const int owner = warp % shares;
        const uint32_t arrival = shared_address(&arrived[warp]);
        uint8_t *parts = room + warp / shares * (shares - 1) * BYTES + lane * 16;
        if (lane < shares)
            barrier_arrive_in_block(shared_address(&all_multiplied), schedule.rank_with(lane));
        if (share != owner) {
            const uint32_t rank = schedule.rank_with(owner);
            const uint32_t part = shared_address(parts + (share - (share > owner)) * BYTES);
            const uint32_t to = address_in_block(part, rank),
                           done = address_in_block(arrival, rank);
            barrier_wait(shared_address(&all_multiplied), 0);
#pragma unroll
            for (int i = 0; i < WORDS; i += 4) {
                uint4 four;
                memcpy(&four, sums + i, sizeof four);
                send_to_block(to + i * WARP * sizeof(Sum), four, done);
            }
            return false;
        }
        if (lane == 0) barrier_arrive_expecting(arrival, (shares - 1) * BYTES);
        barrier_wait(arrival, 0);
#pragma unroll 1
        for (int other = 1; other < shares; other++, parts += BYTES) {
#pragma unroll
            for (int i = 0; i < WORDS; i += 4) {
                const Pack<Sum, 4> four =
                    load_pack<Sum, 4>(reinterpret_cast<Sum *>(parts) + i * WARP);
#pragma unroll
                for (int c = 0; c < 4; c++) sums[i + c] += four.values[c];
            }
        }
        return true;
    }
};
