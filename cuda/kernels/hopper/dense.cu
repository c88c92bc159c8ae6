// A 16-bit product with its activation, or with the activation's gradient, on Hopper.
//
// The consumers leave the rounded tile in shared memory and go on to the next, while three finisher
// warps activate and store it. Their loads queue behind the product's, so where a gradient's
// product is shallow the consumers first finish some rows themselves.
#include "kernels/hopper/handoff.cuh"
#include "kernels/hopper/main_loop.cuh"
#include "kernels/hopper/tensor_map.cuh"
#include "kernels/hopper/tile_finisher.cuh"

namespace {

constexpr int TILE_M = QV_DENSE_TILE_M, TILE_N = QV_DENSE_TILE_N, STAGES = 3;
// A thirteenth warp would leave too few registers for the sums.
constexpr int FINISHERS = 3, FINISHER_THREADS = FINISHERS * WARP;

struct Job {
    CUtensorMap a, b;
    Schedule schedule;
    int m, n, k;
    int own_batches; // of a consumer warp's, those that it finishes itself
    qv_layer_output forward;
    qv_activation_gradient backward;
    float *slab_sums;
};

template <class T, bool BACKWARD>
struct Block {
    using Loop = MainLoop<TILE_M, TILE_N, STAGES, BACKWARD>;
    static constexpr int CONSUMER_WARPS = Loop::CONSUMER_WARPS;
    static constexpr int THREADS = (CONSUMER_WARPS + FINISHERS + 1) * WARP;

    struct Shared {
        typename Loop::Storage ring;
        StagedTile<T> tile;
        Pack<float, PACK> consumer_sums[CONSUMER_WARPS][WARP], finisher_sums[2][FINISHERS][WARP];
        ColumnTerms<TILE_N> columns;
        Handoff tile_handoff;
        typename Loop::Barriers barriers;
    };

    const Job &job;
    Shared &shared;
    Loop loop;

    DEVICE Block(const Job &job, Shared &shared)
        : job(job), shared(shared), loop(shared.ring, shared.barriers, job.schedule) {}

    DEVICE int depth_blocks() const { return (job.k + BOX_SIDE - 1) / BOX_SIDE; }

    // Returns a lane's sums of the share's gradients.
    DEVICE Pack<float, PACK> finish_share(Tile tile, const Share &share) const {
        const TileFinisher<T> finisher(shared.tile, tile, job.m, job.n);
        Pack<float, PACK> sums = {};
        with_activation(BACKWARD ? job.backward.activation : job.forward.activation,
                        [&](auto chosen) {
                            if constexpr (chosen.value == QV_ACTIVATION_NONE) {
                                // Such layers go to cuBLASLt.
                            } else if constexpr (BACKWARD) {
                                finisher.template backward<chosen.value>(share, job.backward, sums);
                            } else {
                                finisher.template forward<chosen.value>(share, job.forward);
                            }
                        });
        return sums;
    }

    DEVICE void compute(int warp) {
        const int lane = threadIdx.x % WARP, own = job.own_batches;
        job.schedule.for_each_tile([&](Tile tile, uint32_t parity) {
            float sums[TILE_N / 2] = {};
            loop.template multiply<T>(sums, warp / 4, depth_blocks());
            const auto pair = [&](int j, int h) {
                return BACKWARD ? pack_pair<T>(sums[4 * j + 2 * h], sums[4 * j + 2 * h + 1])
                                : shared.columns.template apply<T>(sums, j, h);
            };
            if (!BACKWARD) shared.columns.begin_reading(parity);
            shared.tile_handoff.begin_writing(parity);
#pragma unroll
            for (int j = 0; j < TILE_N / PACK; j += 2) {
                store_matrices(
                    shared_address(&shared.tile.at(16 * warp + lane % 16, j + lane / 16)),
                    {pair(j, 0), pair(j, 1), pair(j + 1, 0), pair(j + 1, 1)});
            }
            if constexpr (BACKWARD) {
                __syncwarp();
                shared.consumer_sums[warp][lane] =
                    finish_share(tile, {0, own, warp * own, (warp + 1) * own, 1});
            } else {
                shared.columns.end_reading();
            }
            shared.tile_handoff.end_writing();
        });
    }

    DEVICE void write_column_sums(Tile tile, int finisher, const Pack<float, PACK> &sums,
                                  uint32_t parity) const {
        auto &of_finisher = shared.finisher_sums[parity];
        of_finisher[finisher][threadIdx.x % WARP] = sums;
        sync_threads<FINISHER_THREADS>();
        for (int i = threadIdx.x % GROUP_THREADS; i < TILE_N; i += FINISHER_THREADS) {
            float sum = 0.0f;
            for (auto &packs : of_finisher) sum += packs[i / PACK].values[i % PACK];
            if (tile.top < job.m && tile.left + i < job.n)
                job.slab_sums[int64_t(tile.top / TILE_M) * job.n + tile.left + i] = sum;
        }
    }

    DEVICE void add_consumer_sums(int finisher, Pack<float, PACK> &sums) const {
        for (int warp = finisher; warp < CONSUMER_WARPS; warp += FINISHERS) {
            const Pack<float, PACK> theirs = shared.consumer_sums[warp][threadIdx.x % WARP];
#pragma unroll
            for (int i = 0; i < PACK; i++) sums.values[i] += theirs.values[i];
        }
    }

    DEVICE void finish(int finisher) const {
        const int left_over = WARP_BATCHES - job.own_batches;
        const Share share{job.own_batches, left_over, finisher, CONSUMER_WARPS * left_over,
                          FINISHERS};
        job.schedule.for_each_tile([&](Tile tile, uint32_t parity) {
            if constexpr (!BACKWARD) {
                shared.columns.fetch(threadIdx.x % GROUP_THREADS, FINISHER_THREADS, nullptr,
                                     job.forward, tile.left, job.n, parity);
            }
            shared.tile_handoff.begin_reading(parity);
            Pack<float, PACK> sums = finish_share(tile, share);
            if (BACKWARD) add_consumer_sums(finisher, sums);
            shared.tile_handoff.end_reading();
            if (BACKWARD && job.slab_sums) write_column_sums(tile, finisher, sums, parity);
        });
    }

    DEVICE void run() {
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
        if (threadIdx.x == 0) {
            loop.init();
            shared.columns.init(FINISHERS, CONSUMER_WARPS);
            shared.tile_handoff.init(CONSUMER_WARPS, FINISHERS);
        }
        publish_barriers();
        wait_for_previous_kernel();
        if (warp < CONSUMER_WARPS) {
            compute(warp);
        } else if (warp < CONSUMER_WARPS + FINISHERS) {
            finish(warp - CONSUMER_WARPS);
        } else if (threadIdx.x % WARP == 0) {
            job.schedule.for_each_tile([&](Tile tile, uint32_t) {
                loop.fill(job.a, tile.top, 0, job.b, tile.left, 0, ROW_BYTES, depth_blocks());
            });
        }
    }
};

template <bool BACKWARD>
cudaError_t launch_dense(const qv_gpu *gpu, const qv_gemm &gemm, const qv_hopper_plan &plan,
                         const qv_layer_output &forward, const qv_activation_gradient &backward,
                         float *slab_sums) {
    Job job{{},          {},          Schedule(plan, gemm.m, gemm.n), int(gemm.m),
            int(gemm.n), int(gemm.k), plan.own_rows / BATCH_ROWS,     forward,
            backward,    slab_sums};
    QV_RETURN_ON_ERROR(
        map_matrix(&job.a, gemm.a, gemm.m, 2 * gemm.k, 2 * gemm.a_pitch, TILE_M / plan.cluster_n));
    QV_RETURN_ON_ERROR(
        BACKWARD ? map_matrix(&job.b, gemm.b, gemm.k, 2 * gemm.n, 2 * gemm.b_pitch, BOX_SIDE)
                 : map_matrix(&job.b, gemm.b, gemm.n, 2 * gemm.k, 2 * gemm.b_pitch,
                              TILE_N / plan.cluster_m));
    return with_16_bit_type(gemm.dtype, [&](auto type) {
        return launch_blocks<Block<decltype(type), BACKWARD>>(gpu, job);
    });
}

} // namespace

QV_LAUNCHER qv_launch_hopper_dense(const qv_gpu *gpu, const qv_gemm *gemm,
                                   const qv_hopper_plan *plan, const qv_layer_output *output) {
    return launch_dense<false>(gpu, *gemm, *plan, *output, {}, nullptr);
}

QV_LAUNCHER qv_launch_hopper_dense_backward(const qv_gpu *gpu, const qv_gemm *gemm,
                                            const qv_hopper_plan *plan,
                                            const qv_activation_gradient *output,
                                            float *slab_sums) {
    return launch_dense<true>(gpu, *gemm, *plan, {}, *output, slab_sums);
}
