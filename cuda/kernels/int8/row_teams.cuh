// What the quantizers of rows share: how they start, and how their threads take the rows.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/int8.h"

// By all threads, in place of let_next_kernel_start() and wait_for_previous_kernel().
DEVICE void begin_quantizing(const qv_lookahead &ahead) {
    constexpr int PIECE_BYTES = 4096;
    let_next_kernel_start();
    if (threadIdx.x < WARP) {
#pragma unroll 1
        for (int64_t at = int64_t(threadIdx.x * gridDim.x + blockIdx.x) * PIECE_BYTES;
             at < ahead.bytes; at += int64_t(WARP * PIECE_BYTES) * gridDim.x)
            prefetch_to_l2(ahead.weight + at, min(PIECE_BYTES, ahead.bytes - int(at)));
    }
    wait_for_previous_kernel();
}

constexpr int MAX_TEAMS = 15, MAX_TEAMS_THREADS = 1024; // of a block, which has 16 barriers

// The whole warps that hold a row at a time. Blocks of several teams are few enough to wait beside
// the previous kernel's.
struct RowTeam {
    int threads, in_block, thread;

    explicit DEVICE RowTeam(int threads)
        : threads(threads), in_block(threadIdx.x / threads), thread(threadIdx.x % threads) {}

    DEVICE int warps() const { return threads / WARP; }
    DEVICE int first_warp() const { return in_block * warps(); }
    DEVICE int64_t first_row() const { return blockIdx.x * (blockDim.x / threads) + in_block; }
    DEVICE int row_stride() const { return gridDim.x * (blockDim.x / threads); }

    DEVICE void sync() const {
        asm volatile("bar.sync %0, %1;" ::"r"(in_block + 1), "r"(threads) : "memory");
    }
};

// All teams run at once, and take equally many rows. Two blocks to an SM spread more evenly than
// one.
inline Launch teams_launch(const qv_gpu *gpu, int64_t rows, int threads) {
    const int on_an_sm = threads > MAX_TEAMS_THREADS / 2 ? 1 : 2;
    const int64_t blocks = gpu->sm_count * on_an_sm;
    const int64_t most = min64(MAX_TEAMS_THREADS / on_an_sm / threads, MAX_TEAMS);
    const int64_t teams = ceil_div(rows, ceil_div(rows, blocks * most));
    const int64_t in_block = ceil_div(teams, blocks);
    return {dim3(ceil_div(teams, in_block)), int(in_block * threads), 0, true};
}
