// Attention for sequences of several queries, on Hopper.
//
// One warp group copies tiles of keys and values into a ring. It uses cp.async and not TMA, to put
// zeros in place of the rows that aren't the sequence's. Two more groups hold 64 rows each and take
// turns at the tensor cores, so that one's softmax runs under the other's products.
//
// Where the work can be dealt out evenly, a thread block takes several blocks of rows, and the
// next one's queries and first keys arrive while it finishes the last.
#include "kernels/hopper/wgmma.cuh"
#include "kernels/mma/instructions.cuh"
#include "kernels/transformer/row_block.cuh"

namespace {

constexpr int KEYS = 128, STAGES = 6;
constexpr int GROUP = 4 * WARP, CONSUMERS = 2 * GROUP, THREADS = CONSUMERS + GROUP;
constexpr int PANEL_BYTES = KEYS * ROW_BYTES; // BOX_SIDE elements of each key
constexpr int QUERY_STAGE = STAGES;           // outside the ring
static_assert(QV_HOPPER_BLOCK_ROWS == KEYS);
using Block = RowBlock<QV_HOPPER_BLOCK_ROWS>;

template <int WIDTH>
struct Shared {
    alignas(1024) uint8_t tiles[QUERY_STAGE + 1][WIDTH / BOX_SIDE][PANEL_BYTES];
    uint64_t filled[QUERY_STAGE + 1], drained[QUERY_STAGE + 1];
};

// Keys take the even stages, and their values the next ones.
struct Stage {
    int index;
    uint32_t parity = 0;

    template <int RING = STAGES> // so that targets without the kernel don't warn of an unused one
    DEVICE void advance() {
        if ((index += 2) < RING) return;
        index -= RING;
        parity ^= 1;
    }
};

// A producer's part in filling a stage: 16 bytes of every ROWS_A_PASS'th row.
template <int WIDTH>
struct Filling {
    static constexpr int CHUNKS = WIDTH / 8, ROWS_A_PASS = GROUP / CHUNKS;
    const int row = threadIdx.x % GROUP / CHUNKS, chunk = threadIdx.x % CHUNKS;
    uint32_t to, filled;

    DEVICE Filling(Shared<WIDTH> &shared, Stage stage)
        : to(shared_address(shared.tiles[stage.index][chunk / 8]) + row * ROW_BYTES +
             (chunk ^ row) % 8 * 16),
          filled(shared_address(&shared.filled[stage.index])) {
        barrier_wait(shared_address(&shared.drained[stage.index]), stage.parity ^ 1);
    }

    DEVICE void end() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(filled)
                     : "memory");
    }
};

template <class T, int WIDTH>
DEVICE void copy_tile(const Block &block, const qv_heads &cache, int first, Shared<WIDTH> &shared,
                      Stage &stage) {
    const Filling<WIDTH> own(shared, stage);
    const T *from =
        head_at<T>(cache, int64_t(block.sequence.first_key) + first + own.row, block.kv_head) +
        8 * own.chunk;
    const bool in_head = 8 * own.chunk < block.args.head_size;
#pragma unroll
    for (int down = 0; down < KEYS;
         down += own.ROWS_A_PASS, from += own.ROWS_A_PASS * cache.row_stride)
        start_copy(own.to + down * ROW_BYTES, from, in_head & block.needs(first + down + own.row));
    own.end();
    stage.advance();
}

template <class T, int WIDTH>
DEVICE void copy_queries(const Block &block, Shared<WIDTH> &shared, Stage &stage) {
    const Filling<WIDTH> own(shared, stage);
#pragma unroll 4
    for (int down = 0; down < KEYS; down += own.ROWS_A_PASS)
        start_copy(own.to + down * ROW_BYTES, block.q_of<T>(own.row + down) + 8 * own.chunk,
                   8 * own.chunk < block.args.head_size);
    own.end();
    stage.parity ^= 1;
}

// Calls body(block) for this thread block's share of the row blocks. Every second round is dealt
// backwards, which evens out the shares when the longest come first.
template <class Body>
DEVICE void for_each_block(const qv_prompt_job &job, Body body) {
    const uint32_t count = uint32_t(job.blocks * job.args.kv_heads);
#pragma unroll 1
    for (uint32_t first = 0, own = blockIdx.x; first + own < count;
         first += gridDim.x, own = gridDim.x - 1 - own) {
        const Block block(job, first + own);
        if (block.rows > 0) body(block);
    }
}

template <class T, int WIDTH>
DEVICE void produce(const qv_prompt_job &job, Shared<WIDTH> &shared) {
    Stage queries{QUERY_STAGE}, keys{0}, values{1};
    for_each_block(job, [&](const Block &block) {
        copy_queries<T>(block, shared, queries);
        for (int first = block.first_key<KEYS>(), left = block.tiles<KEYS>(); left > 0;
             left--, first += KEYS) {
            copy_tile<T>(block, job.args.k, first, shared, keys);
            copy_tile<T>(block, job.args.v, first, shared, values);
        }
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
}

[[maybe_unused]] DEVICE void wait_for_turn(int group) {
    asm volatile("barrier.sync %0, %1;" ::"r"(1 + group), "n"(CONSUMERS) : "memory");
}

[[maybe_unused]] DEVICE void pass_turn(int group) {
    asm volatile("barrier.arrive %0, %1;" ::"r"(2 - group), "n"(CONSUMERS) : "memory");
}

template <class T, int WIDTH>
struct Consumer {
    using Rows = WarpRows<T, WIDTH, KEYS, QV_HOPPER_BLOCK_ROWS>;
    Shared<WIDTH> &shared;
    Rows &rows;
    float (&scores)[KEYS / 2];
    int group;
    Stage &keys, &values;

    DEVICE void wait_for(const Stage &stage) const {
        barrier_wait(shared_address(&shared.filled[stage.index]), stage.parity);
    }

    DEVICE void release(Stage &stage) const {
        if (threadIdx.x % WARP == 0) barrier_arrive(shared_address(&shared.drained[stage.index]));
        stage.advance();
    }

    DEVICE void take_queries(Stage &stage) {
        const uint32_t lane = threadIdx.x % WARP, row = threadIdx.x / WARP * 16 + lane % 16;
        wait_for(stage);
#pragma unroll
        for (int step = 0; step < Rows::HEAD_STEPS; step++)
            load_matrices(rows.q[step], shared_address(shared.tiles[QUERY_STAGE][step / 4]) +
                                            row * ROW_BYTES +
                                            ((2 * step + lane / 16) ^ row) % 8 * 16);
        __syncwarp();
        if (lane == 0) barrier_arrive(shared_address(&shared.drained[QUERY_STAGE]));
        stage.parity ^= 1;
    }

    DEVICE void start_scores() {
        const uint64_t tile = tile_descriptor(shared_address(shared.tiles[keys.index]));
        pin_sums(scores);
        wgmma_begin();
        wgmma<T, false, false>(scores, rows.q[0], tile);
#pragma unroll
        for (int step = 1; step < Rows::HEAD_STEPS; step++)
            wgmma<T>(scores, rows.q[step],
                     tile + ((step / 4 * PANEL_BYTES + step % 4 * MMA_BYTES) >> 4));
        wgmma_commit();
    }

    DEVICE void start_values() {
        const uint64_t tile =
            boxes_descriptor(shared_address(shared.tiles[values.index]), PANEL_BYTES);
        pin_sums(rows.weighted);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < Rows::KEY_STEPS; step++)
            wgmma<T, true>(rows.weighted, rows.weights[step], tile + (step * 16 * ROW_BYTES >> 4));
        wgmma_commit();
    }

    template <int STILL_RUNNING>
    DEVICE void finish_scores(int first) {
        wgmma_wait<STILL_RUNNING>();
        pin_sums(scores);
        release(keys);
        rows.weigh(scores, first);
    }

    DEVICE void finish_values() {
        wgmma_wait<0>();
        pin_sums(rows.weighted);
        release(values);
    }

    // Each round starts a tile's scores together with the values of the tile before.
    DEVICE void run(int first, int tiles) {
        wait_for(keys);
        publish_to_tma();
        wait_for_turn(group);
        start_scores();
        pass_turn(group);
        finish_scores<0>(first);
        rows.take_weights(scores);
#pragma unroll 1
        for (int left = tiles - 1; left > 0; left--) {
            wait_for(values);
            wait_for(keys);
            publish_to_tma();
            wait_for_turn(group);
            start_scores();
            start_values();
            pass_turn(group);
            finish_scores<1>(first += KEYS);
            finish_values();
            rows.take_weights(scores);
        }
        wait_for(values);
        publish_to_tma();
        start_values();
        finish_values();
    }
};

template <class T, int WIDTH>
__global__ void __launch_bounds__(THREADS, 1)
    hopper_prompt(const __grid_constant__ qv_prompt_job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) uint8_t bytes[];
    auto &shared = *reinterpret_cast<Shared<WIDTH> *>(bytes);
    if (threadIdx.x <= QUERY_STAGE) {
        barrier_init(shared_address(&shared.filled[threadIdx.x]), GROUP);
        barrier_init(shared_address(&shared.drained[threadIdx.x]), CONSUMERS / WARP);
    }
    __syncthreads();
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int group = __shfl_sync(ALL_LANES, threadIdx.x / GROUP, 0);
    if (group == CONSUMERS / GROUP) {
        shrink_registers<40>();
        produce<T>(job, shared);
    } else {
        grow_registers<232>();
        Stage queries{QUERY_STAGE}, keys{0}, values{1};
        if (group == 1) pass_turn(group);
        for_each_block(job, [&](const Block &block) {
            typename Consumer<T, WIDTH>::Rows rows(block, threadIdx.x / WARP);
            float scores[KEYS / 2] = {};
            Consumer<T, WIDTH> consumer{shared, rows, scores, group, keys, values};
            consumer.take_queries(queries);
            if (block.tiles<KEYS>() > 0) consumer.run(block.first_key<KEYS>(), block.tiles<KEYS>());
            rows.write(job.y_is_aligned);
        });
        if (group == 0) wait_for_turn(group); // uses up the other group's last pass
    }
#endif
}

template <class T, int WIDTH>
cudaError_t launch_width(const qv_gpu *gpu, const qv_prompt_job &job) {
    const unsigned blocks = row_block_grid(job).x;
    const unsigned grid = job.longest_first ? min(blocks, unsigned(gpu->sm_count)) : blocks;
    return launch(gpu, {grid, THREADS, sizeof(Shared<WIDTH>), true}, hopper_prompt<T, WIDTH>, job);
}

} // namespace

QV_LAUNCHER qv_launch_hopper_prompt(const qv_gpu *gpu, const qv_prompt_job *job) {
    return with_16_bit_type(job->args.dtype, [&](auto type) {
        return job->args.head_size <= 64 ? launch_width<decltype(type), 64>(gpu, *job)
                                         : launch_width<decltype(type), 128>(gpu, *job);
    });
}
