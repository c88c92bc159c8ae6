// weight_only on mma.sync, for more rows than small_batch.cu takes well.
//
// Codes and x pass through shared memory. The codes are widened in registers and are the MMA's wide
// operand. A block takes 128 features, so that x is fetched no more than the weights are. Where
// that leaves SMs idle, blocks share out k and a second kernel adds up their sums.
#include "kernels/common/epilogue.cuh"
#include "kernels/common/widen.cuh"
#include "kernels/mma/launchers.h"
#include "kernels/mma/stages.cuh"

namespace {

constexpr int FEATURES = QV_BATCH_FEATURES, DEPTH = QV_BATCH_DEPTH;
// A lane takes 8 neighbouring columns of a row's UNIT. That isn't the MMA's order of k, but any
// order does as long as x follows it.
constexpr int UNIT = 32;
// A warp takes WARP_FEATURES against all rows. Two groups of warps each take two of a stage's
// units.
constexpr int WARP_FEATURES = 32, WEIGHT_TILES = WARP_FEATURES / 16;
constexpr int WARPS_A_GROUP = FEATURES / WARP_FEATURES, WARPS = 2 * WARPS_A_GROUP;
constexpr int THREADS = WARPS * WARP, JOIN_WARPS = 4;
static_assert(DEPTH == 4 * UNIT);

using Four = Pack<float, 4>;

// Finishes a lane's four features of any row.
class Finisher {
  public:
    DEVICE Finisher(const qv_batch_job &job, int64_t feature) : job(job), feature(feature) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int64_t own = min64(feature + i, job.args.layer.n - 1);
            scales.values[i] = job.args.layer.scales[own];
            biases.values[i] = bias_of(job.args.output, own);
        }
    }

    DEVICE Four steps() const {
        Four found;
#pragma unroll
        for (int i = 0; i < 4; i++) found.values[i] = code_step(scales.values[i]);
        return found;
    }

    DEVICE void store(int64_t row, Four z, const Four &steps) const {
        const qv_layer_output &output = job.args.output;
        const int64_t n = job.args.layer.n;
        const bool whole = n % 4 == 0 && is_aligned(output.y, 8) && is_aligned(output.z, 8);
        const float unit = job.narrowing_units ? job.narrowing_units[row] : 1.0f;
#pragma unroll
        for (int i = 0; i < 4; i++)
            z.values[i] = weight_only_z(z.values[i] * unit, steps.values[i], biases.values[i]);
        if (job.args.layer.dtype == QV_F16) {
            store_outputs(output, row * n + feature, from_floats<f16>(z), n - feature, whole);
        } else {
            store_outputs(output, row * n + feature, from_floats<bf16>(z), n - feature, whole);
        }
    }

  private:
    const qv_batch_job &job;
    int64_t feature;
    Four scales, biases;
};

DEVICE float *partial_sums_of(const qv_batch_job &job, int share, int64_t row, int64_t feature) {
    const qv_int8_layer &layer = job.args.layer;
    return job.partial_sums + (share * layer.m + row) * round_up(layer.n, 4) + feature;
}

// Moves a row's chunks about, so that the rows that a warp reads at once use different banks.
DEVICE int chunk_offset(int row, int chunk) {
    return (chunk ^ (row % 2 * 4 + (row & 2))) * CHUNK_BYTES;
}

// One thread's chunks of a matrix's stages, ROW bytes deep. What lies outside is copied as zeros.
template <int ROWS, int ROW, bool TURING>
class Copier {
    static constexpr int CHUNKS = ROW / CHUNK_BYTES, ROWS_A_PASS = THREADS / CHUNKS;
    static constexpr int PASSES = ROWS / ROWS_A_PASS;

  public:
    // For `rows` rows from `corner` on, and `bytes` of each.
    DEVICE Copier(const void *corner, int64_t pitch, int rows, int bytes)
        : at(static_cast<const uint8_t *>(corner) + row() * pitch + chunk() * CHUNK_BYTES),
          to_next_pass(ROWS_A_PASS * pitch), rows_left(rows - row()),
          bytes_left(bytes - chunk() * CHUNK_BYTES) {}

    // Turing has no asynchronous copy, so there the stage waits in registers until `store`.
    DEVICE void start(uint8_t *tile) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const uint8_t *from = at + pass * to_next_pass;
            const bool wanted = bytes_left > 0 && pass * ROWS_A_PASS < rows_left;
            if constexpr (TURING) {
                held[pass] = load_chunk(from, wanted);
            } else {
                start_copy(shared_address(place(tile, pass)), from, wanted);
            }
        }
        at += ROW;
        bytes_left -= ROW;
    }

    DEVICE void store(uint8_t *tile) const {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
            *reinterpret_cast<uint4 *>(place(tile, pass)) = held[pass];
    }

  private:
    const uint8_t *at;
    int64_t to_next_pass;
    int rows_left, bytes_left;
    uint4 held[PASSES];

    static DEVICE int row() { return threadIdx.x / CHUNKS; }
    static DEVICE int chunk() { return threadIdx.x % CHUNKS; }

    static DEVICE uint8_t *place(uint8_t *tile, int pass) {
        return tile + (pass * ROWS_A_PASS + row()) * ROW + chunk_offset(row(), chunk());
    }
};

template <class T, int ROWS, bool TURING>
struct Block {
    static constexpr int X_TILES = ROWS / 8, X_ROW = DEPTH * sizeof(T);
    static constexpr bool COMPILES = TURING || !COMPILING_FOR_TURING;

    struct Stage {
        uint8_t codes[FEATURES * DEPTH], x[ROWS * X_ROW];
    };
    static constexpr int STAGES = TURING ? 2 : 96 * 1024 / sizeof(Stage);

    union Shared {
        Stage ring[STAGES];
        float sums[2][ROWS][FEATURES]; // of each group
    };
    static_assert(sizeof(Shared) <= (TURING ? 64 : 99) * 1024, "the least that such a GPU has");

    using Sums = float[X_TILES][WEIGHT_TILES][4];

    // A lane's operands for one unit, which is two steps of the MMA.
    struct Fragments {
        uint32_t weights[2][WEIGHT_TILES][4];
        Pack<uint32_t, 4> x[X_TILES];
    };

    const qv_batch_job &job;
    const qv_int8_layer &layer;
    Shared &shared;
    int top, left, rows, features, begin, end;

    // Blocks with the same weights are neighbours, so that those are read from memory once.
    DEVICE Block(const qv_batch_job &job, Shared &shared)
        : job(job), layer(job.args.layer), shared(shared) {
        const int slabs = (int(layer.m) + ROWS - 1) / ROWS, k = int(layer.k);
        const int stages = (k + DEPTH - 1) / DEPTH;
        top = blockIdx.x % slabs * ROWS;
        left = blockIdx.x / slabs * FEATURES;
        rows = min(ROWS, int(layer.m) - top);
        features = min(FEATURES, int(layer.n) - left);
        begin = int(stages * blockIdx.y / gridDim.y) * DEPTH;
        end = min(int(stages * (blockIdx.y + 1) / gridDim.y) * DEPTH, k);
    }

    static DEVICE int line() { return threadIdx.x % WARP / 4; }
    static DEVICE int quarter() { return threadIdx.x % 4; }
    static DEVICE int group() { return threadIdx.x / WARP / WARPS_A_GROUP; }
    static DEVICE int warp_left() { return threadIdx.x / WARP % WARPS_A_GROUP * WARP_FEATURES; }

    static DEVICE Fragments load_unit(const Stage &stage, int own) {
        const int unit = 2 * group() + own;
        const uint8_t *codes = stage.codes + (warp_left() + line()) * DEPTH +
                               chunk_offset(line(), 2 * unit + quarter() / 2) + quarter() % 2 * 8;
        const uint8_t *x = stage.x + line() * X_ROW + chunk_offset(line(), 4 * unit + quarter());
        Fragments loaded;
#pragma unroll
        for (int eighth = 0; eighth < 2 * WEIGHT_TILES; eighth++) {
            const auto words = load_pack<uint32_t, 2>(
                reinterpret_cast<const uint32_t *>(codes + 8 * eighth * DEPTH));
#pragma unroll
            for (int step = 0; step < 2; step++) {
                const WidenedCodes widened = widen_codes<T>(words.values[step]);
                loaded.weights[step][eighth / 2][eighth % 2] = widened.low;
                loaded.weights[step][eighth / 2][eighth % 2 + 2] = widened.high;
            }
        }
#pragma unroll
        for (int t = 0; t < X_TILES; t++)
            loaded.x[t] =
                load_pack<uint32_t, 4>(reinterpret_cast<const uint32_t *>(x + 8 * t * X_ROW));
        return loaded;
    }

    static DEVICE void multiply(Sums &sums, const Fragments &unit) {
#pragma unroll
        for (int i = 0; i < 2 * X_TILES * WEIGHT_TILES; i++) {
            const int step = i / (X_TILES * WEIGHT_TILES), w = i / X_TILES % WEIGHT_TILES;
            const int t = i % X_TILES;
            mma<T, TURING>(sums[t][w], unit.weights[step][w], unit.x[t].values + 2 * step);
        }
    }

    // The features of a row change places, so that the rows that a warp writes use different banks.
    DEVICE float *sum_at(int group, int row, int feature) const {
        return &shared.sums[group][row][feature ^ (row / 2 % 4 * 8)];
    }

    DEVICE void hand_in(const Sums &sums) const {
        if constexpr (!TURING) wait_for_copy_groups<0>();
        __syncthreads();
#pragma unroll
        for (int i = 0; i < X_TILES * WEIGHT_TILES * 4; i++) {
            const int t = i / 4 / WEIGHT_TILES, w = i / 4 % WEIGHT_TILES, c = i % 4;
            *sum_at(group(), 8 * t + 2 * quarter() + c % 2,
                    warp_left() + 16 * w + 8 * (c / 2) + line()) = sums[t][w][c];
        }
        __syncthreads();
    }

    DEVICE Four both_sums(int row, int feature) const {
        Four sums = load_pack<float, 4>(sum_at(0, row, feature));
        const Four more = load_pack<float, 4>(sum_at(1, row, feature));
#pragma unroll
        for (int i = 0; i < 4; i++) sums.values[i] += more.values[i];
        return sums;
    }

    DEVICE void write(const Finisher &finisher, int feature) const {
        if (feature >= features) return;
        if (gridDim.y == 1) {
            const Four steps = finisher.steps();
#pragma unroll 1
            for (int row = threadIdx.x / WARP; row < rows; row += WARPS)
                finisher.store(top + row, both_sums(row, feature), steps);
            return;
        }
#pragma unroll
        for (int i = 0; i < ROWS; i += WARPS) {
            const int row = i + threadIdx.x / WARP;
            store_pack(partial_sums_of(job, blockIdx.y, top + row, left + feature),
                       both_sums(row, feature), row < rows, true);
        }
    }

    // Both operands' stages, one after the other.
    struct Fetcher {
        Copier<FEATURES, DEPTH, TURING> codes;
        Copier<ROWS, X_ROW, TURING> x;

        DEVICE void start(Stage &stage) {
            codes.start(stage.codes);
            x.start(stage.x);
            if constexpr (!TURING) end_copy_group();
        }
    };

    // A unit is loaded while the one before is multiplied. So by a stage's second unit every warp
    // has read the stage, and its slot can be filled again.
    DEVICE void multiply_in_ring(Sums &sums, Fetcher &fetcher) const {
        const auto enter = [&](int slot, int spent) {
            wait_for_copy_groups<STAGES - 2>();
            __syncthreads();
            const Fragments loaded = load_unit(shared.ring[slot], 0);
            fetcher.start(shared.ring[spent]);
            return loaded;
        };
        Fragments first = enter(0, STAGES - 1);
#pragma unroll 1
        for (int column = begin, slot = 0; column < end; column += DEPTH) {
            const int spent = slot;
            slot = slot + 1 == STAGES ? 0 : slot + 1;
            const Fragments second = load_unit(shared.ring[spent], 1);
            multiply(sums, first);
            first = enter(slot, spent);
            multiply(sums, second);
        }
    }

    // Turing has just one stage on its way, so its loads get a whole stage's time.
    DEVICE void multiply_in_turns(Sums &sums, Fetcher &fetcher) const {
#pragma unroll 1
        for (int column = begin, slot = 0; column < end; column += DEPTH, slot ^= 1) {
            Stage &stage = shared.ring[slot];
            fetcher.codes.store(stage.codes);
            fetcher.x.store(stage.x);
            __syncthreads();
            fetcher.start(stage);
            __syncwarp(); // or the compiler would move those loads behind the products
            multiply(sums, load_unit(stage, 0));
            multiply(sums, load_unit(stage, 1));
        }
    }

    DEVICE void run() const {
        const int bytes = int(sizeof(T));
        const T *x = static_cast<const T *>(job.args.x) + top * layer.k + begin;
        Fetcher fetcher{{layer.codes + left * layer.k + begin, layer.k, features, end - begin},
                        {x, layer.k * bytes, rows, (end - begin) * bytes}};
        let_next_kernel_start();
        wait_for_previous_kernel();
#pragma unroll
        for (int slot = 0; slot < STAGES - 1; slot++) fetcher.start(shared.ring[slot]);
        const int feature = threadIdx.x % WARP * 4;
        const Finisher finisher(job, left + feature);
        Sums sums = {};
        if constexpr (TURING) {
            multiply_in_turns(sums, fetcher);
        } else {
            multiply_in_ring(sums, fetcher);
        }
        hand_in(sums);
        write(finisher, feature);
    }
};

template <class Kernel>
__global__ void __launch_bounds__(THREADS, 1)
    weight_only_batch(const __grid_constant__ qv_batch_job job) {
    if constexpr (Kernel::COMPILES) {
        extern __shared__ __align__(128) uint8_t shared[];
        Kernel(job, *reinterpret_cast<typename Kernel::Shared *>(shared)).run();
    }
}

// A warp takes a row of a tile, and adds its shares in their order.
__global__ void __launch_bounds__(JOIN_WARPS *WARP)
    join_shares(const __grid_constant__ qv_batch_job job) {
    const int64_t row = blockIdx.y * JOIN_WARPS + threadIdx.x / WARP;
    const int64_t feature = int64_t(blockIdx.x) * FEATURES + threadIdx.x % WARP * 4;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (row >= job.args.layer.m || feature >= job.args.layer.n) return;
    Four parts[QV_MOST_BATCH_SHARES], sums = {};
#pragma unroll
    for (int share = 0; share < QV_MOST_BATCH_SHARES; share++) {
        parts[share] = load_pack<float, 4>(partial_sums_of(job, share, row, feature),
                                           share < job.shares, true);
    }
    const Finisher finisher(job, feature);
#pragma unroll
    for (int i = 0; i < 4 * QV_MOST_BATCH_SHARES; i++)
        sums.values[i % 4] += parts[i / 4].values[i % 4];
    finisher.store(row, sums, finisher.steps());
}

template <class Kernel>
cudaError_t launch_blocks(const qv_gpu *gpu, const qv_batch_job &job) {
    const qv_int8_layer &layer = job.args.layer;
    const int64_t across = ceil_div(layer.n, FEATURES);
    const dim3 grid(across * ceil_div(layer.m, qv_batch_slab_rows(layer.m)), job.shares);
    QV_RETURN_ON_ERROR(launch(gpu, {grid, THREADS, sizeof(typename Kernel::Shared), true},
                              weight_only_batch<Kernel>, job));
    if (job.shares == 1) return cudaSuccess;
    return launch(gpu, {dim3(across, ceil_div(layer.m, JOIN_WARPS)), JOIN_WARPS * WARP, 0, true},
                  join_shares, job);
}

template <class T, bool TURING>
cudaError_t launch_batch(const qv_gpu *gpu, const qv_batch_job &job) {
    if (qv_batch_slab_rows(job.args.layer.m) == 32)
        return launch_blocks<Block<T, 32, TURING>>(gpu, job);
    return launch_blocks<Block<T, 64, TURING>>(gpu, job);
}

} // namespace

QV_LAUNCHER qv_launch_ampere_batch(const qv_gpu *gpu, const qv_batch_job *job) {
    return with_16_bit_type(job->args.layer.dtype, [&](auto type) {
        return launch_batch<decltype(type), false>(gpu, *job);
    });
}

QV_LAUNCHER qv_launch_turing_batch(const qv_gpu *gpu, const qv_batch_job *job) {
    return launch_batch<f16, true>(gpu, *job);
}
