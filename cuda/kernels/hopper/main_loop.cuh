// The main loop of a Hopper GEMM, for any operand type: producer threads fill a ring of shared
// memory stages by TMA, and each consumer warp group multiplies 64 rows of every stage.
#pragma once

#include "kernels/hopper/ring.cuh"
#include "kernels/hopper/schedule.cuh"
#include "kernels/hopper/wgmma.cuh"

// For other targets the kernels are empty, which leaves their constants unused.
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#pragma nv_diag_suppress 177
#endif

constexpr int GROUP_THREADS = 4 * WARP, GROUP_ROWS = 64;

// How a run of stages begins.
struct FillStart {
    int byte = 0;       // of the rows
    bool waits = false; // for the previous kernel, as late as it can
};

template <int TILE_M, int TILE_N, int STAGES, bool B_IN_BOXES = false>
class MainLoop {
    using Stages = Ring<(TILE_M + TILE_N) * ROW_BYTES, STAGES>;

  public:
    using Storage = typename Stages::Storage;
    using Barriers = typename Stages::Barriers;
    static constexpr int CONSUMER_WARPS = TILE_M / GROUP_ROWS * 4;

    DEVICE MainLoop(Storage &storage, Barriers &barriers, const Schedule &schedule)
        : schedule(schedule), ring(storage, barriers),
          first_rank(schedule.share() * schedule.cluster_size()) {}

    DEVICE void init() const { ring.init(CONSUMER_WARPS * schedule.cluster_size()); }

    // Fills `count` stages from rows a_row and b_row on. Each stage lies `step` bytes further along
    // the rows, and a_step and b_step rows further down. For a b in boxes, b_row is a column.
    // Starting a stage takes a thread longer than multiplying a small one, so several may take
    // turns.
    template <int PRODUCERS = 1>
    DEVICE void fill(const CUtensorMap &a, int a_row, int a_step, const CUtensorMap &b, int b_row,
                     int b_step, int step, int count, int producer = 0, FillStart start = {}) {
        const int cluster_m = schedule.cluster_m, cluster_n = schedule.cluster_n;
        const int b_rows = schedule.by_cluster_m.quotient(TILE_N);
        const int a_share = schedule.rank_n() * schedule.by_cluster_n.quotient(TILE_M),
                  b_share = schedule.rank_m() * b_rows;
        uint16_t same_rows = 0;
#pragma unroll 1
        for (int j = 0; j < cluster_n; j++)
            same_rows |= 1 << (first_rank + schedule.rank_m() + j * cluster_m);
        const uint16_t same_columns = ((1 << cluster_m) - 1)
                                      << (first_rank + schedule.rank_n() * cluster_m);
        if (start.waits) wait_for_previous_kernel();
#pragma unroll 1
        for (int i = 0; i < count; i++, ring.advance()) {
            if (PRODUCERS > 1 && started++ % PRODUCERS != producer) continue;
            ring.begin_filling();
            if constexpr (B_IN_BOXES) {
                for (int column = b_share; column < b_share + b_rows; column += BOX_SIDE) {
                    load(b_tile() + column * ROW_BYTES, b, 2 * (b_row + column), i * BOX_SIDE,
                         cluster_m, same_columns);
                }
            } else {
                load(b_tile() + b_share * ROW_BYTES, b, start.byte + i * step,
                     b_row + i * b_step + b_share, cluster_m, same_columns);
            }
            load(a_tile() + a_share * ROW_BYTES, a, start.byte + i * step,
                 a_row + i * a_step + a_share, cluster_n, same_rows);
        }
    }

    // Adds `count` whole stages to the sums, with one stage's instructions always in flight.
    template <class T>
    DEVICE void multiply(SumOf<T> (&sums)[TILE_N / 2], int group, int count) {
        int previous = -1;
        pin_sums(sums);
#pragma unroll 1
        for (int i = 0; i < count; i++, ring.advance()) {
            ring.wait_until_filled();
            wgmma_begin();
#pragma unroll
            for (int part = 0; part < ROW_BYTES / MMA_BYTES; part++)
                multiply_part<T>(sums, group, part);
            wgmma_commit();
            wgmma_wait<1>();
            if (previous >= 0) release(previous);
            previous = ring.stage;
        }
        wgmma_wait<0>();
        pin_sums(sums);
        if (previous >= 0) release(previous);
    }

    // Adds the first `parts` instructions' worth of one stage.
    template <class T>
    DEVICE void multiply_partly(SumOf<T> (&sums)[TILE_N / 2], int group, int parts) {
        ring.wait_until_filled();
#pragma unroll 1
        for (int part = 0; part < parts; part++) {
            pin_sums(sums);
            wgmma_begin();
            multiply_part<T>(sums, group, part);
            wgmma_commit();
            wgmma_wait<0>();
            pin_sums(sums);
        }
        release(ring.stage);
        ring.advance();
    }

  private:
    const Schedule &schedule;
    Stages ring;
    int first_rank;       // of the blocks in the cluster that have this one's share
    unsigned started = 0; // stages, by all producers

    DEVICE uint32_t a_tile() const { return ring.address(); }
    DEVICE uint32_t b_tile() const { return a_tile() + TILE_M * ROW_BYTES; }

    DEVICE void load(uint32_t to, const CUtensorMap &map, int x, int y, int sharers,
                     uint16_t blocks) const {
        if (sharers == 1) {
            tma_load(to, map, x, y, ring.filled(ring.stage));
        } else {
            tma_multicast(to, map, x, y, ring.filled(ring.stage), blocks);
        }
    }

    template <class T>
    DEVICE void multiply_part(SumOf<T> (&sums)[TILE_N / 2], int group, int part) const {
        const uint64_t a =
            tile_descriptor(a_tile() + group * GROUP_ROWS * ROW_BYTES) + part * (MMA_BYTES >> 4);
        const uint64_t b =
            B_IN_BOXES ? boxes_descriptor(b_tile()) + part * (MMA_BYTES / 2 * ROW_BYTES >> 4)
                       : tile_descriptor(b_tile()) + part * (MMA_BYTES >> 4);
        wgmma<T, B_IN_BOXES>(sums, a, b);
    }

    // Every block of the cluster writes to this stage, so all must hear that it is free.
    DEVICE void release(int s) const {
        const int lane = threadIdx.x % WARP;
        if (lane < schedule.cluster_size())
            barrier_arrive_in_block(ring.drained(s), first_rank + lane);
    }
};

// A Block's registers are limited as if it had this many threads. It may ask for more than it has,
// to leave room on the SM for the kernels before and after it.
template <class Block, class = void>
constexpr int THREADS_BOUND = Block::THREADS;
template <class Block>
constexpr int THREADS_BOUND<Block, std::void_t<decltype(Block::THREADS_BOUND)>> =
    Block::THREADS_BOUND;

// A Block has THREADS, a Shared struct, a constructor from the job and that, and run().
template <class Block, class Job>
__global__ void __launch_bounds__(THREADS_BOUND<Block>, 1)
    run_blocks(const __grid_constant__ Job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) uint8_t shared[];
    Block(job, *reinterpret_cast<typename Block::Shared *>(shared)).run();
    __syncwarp();
    cluster_meet(); // other blocks may still signal this one's barriers
#endif
}

template <class Block, class Job>
cudaError_t launch_blocks(const qv_gpu *gpu, const Job &job) {
    static_assert(sizeof(typename Block::Shared) <= 227 * 1024);
    const Launch shape{dim3(job.schedule.blocks(gpu->sm_count)), Block::THREADS,
                       sizeof(typename Block::Shared), true, job.schedule.cluster_blocks()};
    return launch(gpu, shape, run_blocks<Block, Job>, job);
}
