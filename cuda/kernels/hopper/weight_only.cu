// weight_only on Hopper, in one launch that reads each weight once for a slab of rows.
//
// Codes come by TMA, are widened in registers and form the wide operand of wgmma; x stays in shared
// memory as the narrow one. A tile is as small as gives all SMs work, and where that still leaves
// some idle a cluster shares out k.
#include "kernels/common/epilogue.cuh"
#include "kernels/common/map_packs.cuh"
#include "kernels/common/widen.cuh"
#include "kernels/hopper/divisor.cuh"
#include "kernels/hopper/ring.cuh"
#include "kernels/hopper/tensor_map.cuh"
#include "kernels/hopper/wgmma.cuh"
#include "kernels/int8.h"

namespace {

struct Job {
    CUtensorMap codes, x;
    qv_int8_linear_args args;
    Divisor split;
    int prefetch_blocks, box_rows;
};

template <class T, int FEATURES, int ROWS, int STAGES>
struct Block {
    // Sets of warps take the stages in turn, so that one widens codes while the other multiplies.
    static constexpr int SETS = ROWS < 128 ? 2 : 1, SET_WARPS = FEATURES / 16;
    static constexpr int CONSUMER_WARPS = SETS * SET_WARPS, THREADS = (CONSUMER_WARPS + 1) * WARP;
    static_assert(STAGES % SETS == 0);

    // A stage has 128 columns: a tile of codes, and two of x.
    static constexpr int CODE_BYTES = FEATURES * ROW_BYTES, X_BYTES = ROWS * ROW_BYTES;
    using Stages = Ring<CODE_BYTES + 2 * X_BYTES, STAGES>;

    struct Shared {
        union {
            typename Stages::Storage ring;
            float sums[ROWS][FEATURES + 4];
        };
        alignas(16) float steps[FEATURES], biases[FEATURES];
        typename Stages::Barriers barriers;
    };

    const Job &job;
    Shared &shared;
    Stages ring;
    int rank, top, left, first_block, end_block;

    DEVICE Block(const Job &job, Shared &shared)
        : job(job), shared(shared), ring(shared.ring, shared.barriers) {
        const int blocks = (int(job.args.layer.k) + ROW_BYTES - 1) / ROW_BYTES;
        rank = job.split.remainder(blockIdx.x);
        top = blockIdx.y * ROWS;
        left = job.split.quotient(blockIdx.x) * FEATURES;
        first_block = job.split.quotient(blocks * rank);
        end_block = job.split.quotient(blocks * (rank + 1));
    }

    // Hints, for the time before the previous kernel ends. The slabs of rows share them out.
    DEVICE void prefetch() const {
        prefetch_tensor_map(job.x);
        prefetch_tensor_map(job.codes);
        const int end = min(end_block, first_block + job.prefetch_blocks);
#pragma unroll 1
        for (int block = first_block + blockIdx.y; block < end; block += gridDim.y)
            tma_prefetch(job.codes, block * ROW_BYTES, left);
    }

    DEVICE void fetch() {
        wait_for_previous_kernel();
#pragma unroll 1
        for (int block = first_block; block < end_block; block++, ring.advance()) {
            ring.begin_filling(CODE_BYTES + 2 * job.box_rows * ROW_BYTES);
            tma_load(ring.address(), job.codes, block * ROW_BYTES, left, ring.filled(ring.stage));
#pragma unroll
            for (int half = 0; half < 2; half++) {
                tma_load(ring.address() + CODE_BYTES + half * X_BYTES, job.x,
                         (2 * block + half) * ROW_BYTES, top, ring.filled(ring.stage));
            }
        }
    }

    DEVICE void multiply(int set, int warp) {
        const int lane = threadIdx.x % WARP, line = lane / 4, quarter = lane % 4;
        constexpr int STEPS = ROW_BYTES / 16;
        const uint32_t pair = quarter % 2 ? HIGH_PAIR : LOW_PAIR;
        float sums[ROWS / 2] = {};
        ring.stage = set;
#pragma unroll 1
        for (int block = first_block + set; block < end_block; block += SETS) {
            ring.wait_until_filled();
            const uint8_t *row =
                shared.ring.stages[ring.stage] + (16 * warp + line) * ROW_BYTES + quarter / 2 * 4;
            uint32_t weights[STEPS][4];
#pragma unroll
            for (int i = 0; i < STEPS * 4; i++) {
                const int offset = (i / 4 ^ line) * 16 + i % 2 * 8 * ROW_BYTES + i / 2 % 2 * 8;
                weights[i / 4][i % 4] =
                    widen_pair<T>(*reinterpret_cast<const uint32_t *>(row + offset), pair);
            }
            pin_sums(sums);
#pragma unroll
            for (auto &step : weights) pin_sums(step);
            wgmma_begin();
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                const uint32_t tile = ring.address() + CODE_BYTES + step / 4 * X_BYTES;
                wgmma<T>(sums, weights[step], tile_descriptor(tile) + step % 4 * (MMA_BYTES >> 4));
            }
            wgmma_commit();
            wgmma_wait<0>();
            pin_sums(sums);
            if (lane == 0) barrier_arrive(ring.drained(ring.stage));
#pragma unroll
            for (int i = 0; i < SETS; i++) ring.advance();
        }
        // The sums take the ring's place.
#pragma unroll
        for (int turn = 0; turn < SETS; turn++) {
            sync_threads<CONSUMER_WARPS * WARP>();
            if (turn != set) continue;
#pragma unroll
            for (int i = 0; i < ROWS / 2; i++) {
                float &sum =
                    shared.sums[i / 4 * 8 + 2 * quarter + i % 2][16 * warp + i / 2 % 2 * 8 + line];
                sum = turn == 0 ? sums[i] : sum + sums[i];
            }
        }
    }

    DEVICE Pack<float, PACK> cluster_sums(int row, int feature) const {
        constexpr int BATCH = 4;
        const float *mine = &shared.sums[row][feature];
        if (job.split.value == 1) return load_pack<float, PACK>(mine);
        Pack<float, PACK> sums = {};
#pragma unroll 1
        for (int first = 0; first < job.split.value; first += BATCH) {
            float4 parts[2 * BATCH] = {};
#pragma unroll
            for (int i = 0; i < 2 * BATCH; i++) {
                if (first + i / 2 < job.split.value)
                    parts[i] = load_from_block(shared_address(mine + i % 2 * 4), first + i / 2);
            }
#pragma unroll
            for (int i = 0; i < 2 * BATCH; i++) {
                float *four = sums.values + i % 2 * 4;
                four[0] += parts[i].x, four[1] += parts[i].y, four[2] += parts[i].z,
                    four[3] += parts[i].w;
            }
        }
        return sums;
    }

    // The cluster's blocks take the rows in turn; a thread, a pack of features.
    DEVICE void finish() const {
        constexpr int PACKS = FEATURES / PACK;
        const qv_int8_layer &layer = job.args.layer;
        const qv_layer_output &output = job.args.output;
        const int feature = threadIdx.x % PACKS * PACK, rows = min(ROWS, int(layer.m) - top);
        const bool whole = packs_are_whole(layer.n, output.y, output.z);
        const Pack<float, PACK> steps = load_pack<float, PACK>(shared.steps + feature),
                                biases = load_pack<float, PACK>(shared.biases + feature);
#pragma unroll 1
        for (int row = threadIdx.x / PACKS * job.split.value + rank; row < rows;
             row += THREADS / PACKS * job.split.value) {
            Pack<float, PACK> z = cluster_sums(row, feature);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                z.values[i] = weight_only_z(z.values[i], steps.values[i], biases.values[i]);
            store_outputs(output, (top + row) * layer.n + left + feature, from_floats<T>(z),
                          layer.n - left - feature, whole);
        }
    }

    DEVICE void run() {
        const qv_int8_layer &layer = job.args.layer;
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
        const int feature = min(left + int(threadIdx.x) % FEATURES, int(layer.n) - 1);
        let_next_kernel_start();
        if (warp == 1 && is_elected()) prefetch();
        if (threadIdx.x == 0) {
            ring.init(SET_WARPS);
            publish_to_tma();
        }
        __syncthreads();
        if (warp == CONSUMER_WARPS) {
            if (is_elected()) fetch();
            __syncwarp();
            wait_for_previous_kernel();
        } else {
            wait_for_previous_kernel();
            const float scale = layer.scales[feature], bias = bias_of(job.args.output, feature);
            multiply(warp / SET_WARPS, warp % SET_WARPS);
            if (threadIdx.x < FEATURES) {
                shared.steps[threadIdx.x] = code_step(scale);
                shared.biases[threadIdx.x] = bias;
            }
        }
        __syncthreads();
        if (job.split.value > 1) cluster_sync();
        finish();
        if (job.split.value > 1)
            cluster_meet(); // other blocks may still be reading this one's sums
    }
};

// Rings are deep enough that a block has its SM to itself: blocks that started early would
// otherwise pair up on the SMs that the previous kernel left idle.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::THREADS, 1) weight_only(const __grid_constant__ Job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) uint8_t shared[];
    Kernel(job, *reinterpret_cast<typename Kernel::Shared *>(shared)).run();
#endif
}

template <class T, int FEATURES, int ROWS, int STAGES>
cudaError_t launch_tiles(const qv_gpu *gpu, const qv_int8_linear_args &args, int split) {
    using Kernel = Block<T, FEATURES, ROWS, STAGES>;
    const qv_int8_layer &layer = args.layer;
    const int64_t tiles = ceil_div(layer.n, FEATURES), slabs = ceil_div(layer.m, ROWS);
    // Tensor copies take twice as long over rows that lie outside the matrix.
    const int box_rows = int(min64(layer.m, ROWS));
    Job job{
        {},      {}, args, Divisor(split), int(EARLY_WEIGHT_BYTES / (layer.n * ROW_BYTES * split)),
        box_rows};
    QV_RETURN_ON_ERROR(map_matrix(&job.codes, layer.codes, layer.n, layer.k, layer.k, FEATURES));
    QV_RETURN_ON_ERROR(map_matrix(&job.x, args.x, layer.m, 2 * layer.k, 2 * layer.k, box_rows));
    return launch(
        gpu,
        {dim3(tiles * split, slabs), Kernel::THREADS, sizeof(typename Kernel::Shared), true, split},
        weight_only<Kernel>, job);
}

} // namespace

QV_LAUNCHER qv_launch_hopper_weight_only(const qv_gpu *gpu, const qv_int8_linear_args *args,
                                         const qv_hopper_plan *plan) {
    const auto is = [&](int m, int n) { return plan->tile_m == m && plan->tile_n == n; };
    return with_16_bit_type(args->layer.dtype, [&](auto type) {
        using T = decltype(type);
        if (is(32, 64)) return launch_tiles<T, 64, 32, 12>(gpu, *args, plan->shares);
        if (is(64, 64)) return launch_tiles<T, 64, 64, 8>(gpu, *args, plan->shares);
        if (is(32, 128)) return launch_tiles<T, 128, 32, 8>(gpu, *args, plan->shares);
        if (is(64, 128)) return launch_tiles<T, 128, 64, 6>(gpu, *args, plan->shares);
        if (is(128, 128)) return launch_tiles<T, 128, 128, 4>(gpu, *args, plan->shares);
        return cudaErrorInvalidConfiguration;
    });
}
