// A 16-bit product with its activation, or with the activation's gradient, on Hopper.
//
// At a depth of a thousand, an activation takes a third as long as the product. So the consumers
// only leave the rounded tile in shared memory and go on to the next, while three finisher
// warps activate and store it.
#include "kernels/common/map_packs.cuh"
#include "kernels/dense.h"
#include "kernels/hopper/handoff.cuh"
#include "kernels/hopper/main_loop.cuh"
#include "kernels/hopper/tensor_map.cuh"

namespace {

constexpr int TILE_M = QV_DENSE_TILE_M, TILE_N = QV_DENSE_TILE_N, STAGES = 3;
// A thirteenth warp would leave too few registers for the sums.
constexpr int FINISHERS = 3, FINISHER_THREADS = FINISHERS * WARP,
              FINISHER_ROWS = (TILE_M + FINISHERS - 1) / FINISHERS;
static_assert(TILE_N == WARP * PACK, "a finisher warp takes a row at a time");

struct Job {
    CUtensorMap a, b;
    Schedule schedule;
    int m, n, k;
    qv_layer_output forward;
    qv_activation_gradient backward;
    float *slab_sums;
 int lab_skip;
};

template <class T, bool BACKWARD, int BATCH>
struct Block {
    using Loop = MainLoop<TILE_M, TILE_N, STAGES, BACKWARD>;
    static constexpr int CONSUMER_WARPS = Loop::CONSUMER_WARPS;
    static constexpr int THREADS = (CONSUMER_WARPS + FINISHERS + 1) * WARP;

    struct Shared {
        typename Loop::Storage ring;
        Pack<T, PACK> tile[TILE_M][WARP];
        Pack<float, PACK> column_sums[2][FINISHERS][WARP];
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

    // Swizzled, so that the eight rows of a matrix store fall in different banks.
    DEVICE Pack<T, PACK> &staged(int row, int pack) const {
        return shared.tile[row][pack ^ row % 8];
    }

    DEVICE void compute(int warp) {
        const int lane = threadIdx.x % WARP;
        job.schedule.for_each_tile([&](Tile, uint32_t parity) {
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
                store_matrices(shared_address(&staged(16 * warp + lane % 16, j + lane / 16)),
                               {pair(j, 0), pair(j, 1), pair(j + 1, 0), pair(j + 1, 1)});
            }
            shared.tile_handoff.end_writing();
            if (!BACKWARD) shared.columns.end_reading();
        });
    }

    // A finisher lane's share of a tile: `rows` packs, n apart from `index` on.
    struct Strip {
        int first_row, rows;
        int64_t index;
    };

    DEVICE Strip strip_of(Tile tile, int finisher) const {
        const int first = finisher * FINISHER_ROWS, column = tile.left + threadIdx.x % WARP * PACK;
        const int rows = min(FINISHER_ROWS, min(TILE_M, job.m - tile.top) - first);
        return {first, column < job.n ? rows : 0, int64_t(tile.top + first) * job.n + column};
    }

    template <qv_activation A>
    DEVICE void finish_forward(const Strip &strip) const {
        const qv_layer_output &output = job.forward;
#pragma unroll 1
        for (int first = 0; first < strip.rows; first += BATCH) {
            Pack<T, PACK> z[BATCH], y[BATCH];
#pragma unroll
            for (int d = 0; d < BATCH; d++)
                z[d] = staged(min(strip.first_row + first + d, TILE_M - 1), threadIdx.x % WARP);
#pragma unroll
            for (int d = 0; d < BATCH; d++) y[d] = from_floats<T>(activate(A, to_floats(z[d])));
#pragma unroll
            for (int d = 0; d < BATCH; d++) {
                const int64_t index = strip.index + int64_t(first + d) * job.n;
                if (first + d >= strip.rows) continue;
                if (output.z) store_pack(static_cast<T *>(output.z) + index, z[d]);
                store_pack(static_cast<T *>(output.y) + index, y[d]);
                if (A == QV_ACTIVATION_RELU && output.mask)
                    output.mask[index / PACK] = positive_bits(to_floats(z[d]));
            }
        }
    }

    // What a finisher lane saved of a batch of rows: their z, or their mask bytes.
    struct Saved {
        Pack<T, PACK> z[BATCH];
        uint32_t masks[BATCH];
    };

    template <qv_activation A>
    DEVICE Saved load_saved(const Strip &strip, int first) const {
        const qv_activation_gradient &output = job.backward;
        Saved saved = {};
#pragma unroll
        for (int d = 0; d < BATCH; d++) {
            const int64_t index = strip.index + int64_t(first + d) * job.n;
            if (first + d >= strip.rows) continue;
            if (A == QV_ACTIVATION_RELU && output.mask) {
                saved.masks[d] = output.mask[index / PACK];
            } else {
                saved.z[d] = load_pack<T, PACK>(static_cast<const T *>(output.z) + index);
            }
        }
        return saved;
    }

    // A wait for one load is a wait for all, so each batch is fetched whole, a batch ahead.
    template <qv_activation A>
    DEVICE void finish_backward(const Strip &strip, Pack<float, PACK> &sums) const {
        const qv_activation_gradient &output = job.backward;
        Saved next = load_saved<A>(strip, 0);
#pragma unroll 1
        for (int first = 0; first < strip.rows; first += BATCH) {
            const Saved saved = next;
            next = load_saved<A>(strip, first + BATCH);
            Pack<T, PACK> grads[BATCH];
#pragma unroll
            for (int d = 0; d < BATCH; d++)
                grads[d] = staged(min(strip.first_row + first + d, TILE_M - 1), threadIdx.x % WARP);
#pragma unroll
            for (int d = 0; d < BATCH; d++) {
                const Pack<float, PACK> z = A == QV_ACTIVATION_RELU && output.mask
                                                ? from_positive_bits(saved.masks[d])
                                                : to_floats(saved.z[d]);
                grads[d] = from_floats<T>(activate_backward(A, to_floats(grads[d]), z));
            }
#pragma unroll
            for (int d = 0; d < BATCH; d++) {
                if (first + d >= strip.rows) continue;
                store_pack(static_cast<T *>(output.grad_z) + strip.index + int64_t(first + d) * job.n, grads[d]);
#pragma unroll
                for (int i = 0; i < PACK; i++) sums.values[i] += to_float(grads[d].values[i]);
            }
        }
    }

    DEVICE void prefetch_saved(Tile tile) const {
        const int columns = min(TILE_N, job.n - tile.left), bottom = min(tile.top + TILE_M, job.m);
        if (!job.backward.z || columns <= 0) return;
        for (int row = tile.top + threadIdx.x % GROUP_THREADS; row < bottom;
             row += FINISHER_THREADS) {
            prefetch_to_l2(static_cast<const T *>(job.backward.z) + int64_t(row) * job.n +
                               tile.left,
                           columns * sizeof(T));
        }
    }

    DEVICE void write_column_sums(Tile tile, int finisher, const Pack<float, PACK> &sums,
                                  uint32_t parity) const {
        auto &of_finisher = shared.column_sums[parity];
        of_finisher[finisher][threadIdx.x % WARP] = sums;
        sync_threads<FINISHER_THREADS>();
        for (int i = threadIdx.x % GROUP_THREADS; i < TILE_N; i += FINISHER_THREADS) {
            float sum = 0.0f;
            for (auto &packs : of_finisher) sum += packs[i / PACK].values[i % PACK];
            if (tile.top < job.m && tile.left + i < job.n)
                job.slab_sums[int64_t(tile.top / TILE_M) * job.n + tile.left + i] = sum;
        }
    }

    DEVICE void finish(int finisher) const {
        job.schedule.for_each_tile([&](Tile tile, uint32_t parity) {
            Strip strip = strip_of(tile, finisher); if (job.lab_skip == 1) strip.rows = 0;
            Pack<float, PACK> sums = {};
            if constexpr (BACKWARD) {
                if (job.lab_skip == 0) prefetch_saved(tile);
            } else {
                shared.columns.fetch(threadIdx.x % GROUP_THREADS, FINISHER_THREADS, nullptr,
                                     job.forward, tile.left, job.n, parity);
            }
            shared.tile_handoff.begin_reading(parity);
            with_activation(BACKWARD ? job.backward.activation : job.forward.activation,
                            [&](auto chosen) {
                                if constexpr (chosen.value == QV_ACTIVATION_NONE) {
                                    // Such layers go to cuBLASLt.
                                } else if constexpr (BACKWARD) {
                                    finish_backward<chosen.value>(strip, sums);
                                } else {
                                    finish_forward<chosen.value>(strip);
                                }
                            });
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
    Job job{{},          {},          Schedule(plan, gemm.m, gemm.n),
            int(gemm.m), int(gemm.n), int(gemm.k),
            forward,     backward, slab_sums, lab("SKIP", 0)};
 QV_RETURN_ON_ERROR(
        map_matrix(&job.a, gemm.a, gemm.m, 2 * gemm.k, 2 * gemm.a_pitch, TILE_M / plan.cluster_n));
    QV_RETURN_ON_ERROR(
        BACKWARD ? map_matrix(&job.b, gemm.b, gemm.k, 2 * gemm.n, 2 * gemm.b_pitch, BOX_SIDE)
                 : map_matrix(&job.b, gemm.b, gemm.n, 2 * gemm.k, 2 * gemm.b_pitch,
                              TILE_N / plan.cluster_m));
    return with_16_bit_type(gemm.dtype, [&](auto type) {
        if constexpr (std::is_same_v<decltype(type), bf16>) if (lab("V", 0) == 1) return launch_blocks<Block<bf16, BACKWARD, 8>>(gpu, job);
 return launch_blocks<Block<decltype(type), BACKWARD, 4>>(gpu, job);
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
