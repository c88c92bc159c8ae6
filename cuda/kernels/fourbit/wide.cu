// The 4-bit layer and its input gradient on Hopper, for many rows. A block goes from tile to tile,
// so that the next one's operands arrive while the last one is stored, and no float copy is made.
#include "kernels/common/epilogue.cuh"
#include "kernels/fourbit/line_loop.cuh"
#include "kernels/mma/instructions.cuh"

namespace {

constexpr int ROWS = QV_WIDE_ROWS, COLUMNS = QV_WIDE_COLUMNS;
constexpr int GROUP = 4 * WARP, CONSUMERS = 2 * GROUP, THREADS = CONSUMERS + GROUP;
// A warp group stores its 64 columns of a tile in two halves, through shared memory.
constexpr int HALF_ROWS = ROWS / 2;
using Sums = float[ROWS / 2];

struct Output {
    CUtensorMap map;
    int column_tiles, tiles;
    bool accumulates;
};

struct Tile {
    int top, left;
};

// A direction has the main loop, and knows where a lane's sums lie in a tile.
template <class T>
class Forward {
  public:
    using Shape = LoopShape<ROWS, COLUMNS, 2, 4, 1>;
    using Loop = LineLoop<T, Shape>;
    using Storage = typename Loop::Storage;
    using Barriers = typename Loop::Barriers;

    struct Job {
        LineMaps maps;
        Output output;
        qv_gpu_fourbit weight;
        qv_layer_output layer_output;
    };

    DEVICE Forward(const Job &job, Storage &storage, Barriers &barriers)
        : job(job), loop(job.maps, job.weight, storage, barriers) {}

    DEVICE void init() const { loop.init(); }
    DEVICE void fetch(Tile tile) { loop.fetch(lines_of(tile)); }

    DEVICE void begin(Tile tile) {
        loop.aim_at(lines_of(tile));
        loop.begin(lines_of(tile));
    }

    DEVICE void multiply(Sums &sums, Tile tile, const PairTable &table) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int feature = tile.left + Loop::upper_line() + 8 * i;
            bias[i] = bias_of(job.layer_output, min64(feature, job.weight.parts.n - 1));
        }
        loop.multiply(sums, lines_of(tile), table);
    }

    // The sums are the tile's transpose.
    DEVICE void stage(const Sums &sums, int half, uint32_t box) const {
        const int lane = threadIdx.x % WARP, chunk = threadIdx.x / WARP % 4 * 2 + lane / 8 % 2;
        const uint32_t own = box + (lane / 16 * 8 + lane % 8) * ROW_BYTES + (chunk ^ lane % 8) * 16;
#pragma unroll
        for (int row = 0; row < HALF_ROWS; row += 16) {
            uint32_t pairs[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float *two = sums + (half * HALF_ROWS + row) / 2 + 2 * i;
                pairs[i] = pack_pair<T>(two[0] + bias[i % 2], two[1] + bias[i % 2]);
            }
            asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                         :
                         : "r"(own + row * ROW_BYTES), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]),
                           "r"(pairs[3])
                         : "memory");
        }
    }

  private:
    const Job &job;
    Loop loop;
    float bias[2];

    DEVICE LineTile lines_of(Tile tile) const {
        const int spans = (int(job.weight.parts.k) + SPAN_COLUMNS - 1) / SPAN_COLUMNS;
        return {tile.top, tile.left, tile.left + Shape::BOX_LINES, 0, 1, spans};
    }
};

// The gradient sums over the weight's lines, 64 to a stage, so the MMA's pairs are of neighbouring
// lines: a lane looks a byte of each up, and swaps their halves. Two warps share a run of columns.
// Lane l of the first has the run's columns l / 4 * 4 and the next, and the second the two after.
constexpr int STAGE_LINES = QV_GRADIENT_LINES, CODE_ROW_BYTES = COLUMNS / 2;
constexpr int SCALE_ROWS = 8; // twice the tile's runs, which keeps the next stage aligned

// Where a line's scale lies among those of a stage, so that each lane's are together.
DEVICE int scale_place(int line) {
    return line / 2 % 4 * 16 + line / 8 * 2 + line % 2;
}

template <class T>
class Backward {
    static constexpr int GRADIENT_BYTES = ROWS * ROW_BYTES;
    static constexpr int SCALES_AT = GRADIENT_BYTES + STAGE_LINES * CODE_ROW_BYTES;
    using Stages = Ring<SCALES_AT + SCALE_ROWS * ROW_BYTES, 4>;

  public:
    using Storage = typename Stages::Storage;
    using Barriers = typename Stages::Barriers;

    struct Job {
        CUtensorMap grad_z, codes, scales;
        Output output;
        qv_gpu_fourbit weight;
        int stages; // of a tile; even, as two sets of registers take turns
    };

    DEVICE Backward(const Job &job, Storage &storage, Barriers &barriers)
        : job(job), storage(storage), ring(storage, barriers) {}

    DEVICE void init() const {
        ring.init(CONSUMERS / WARP);
        publish_to_tma();
    }

    DEVICE void fetch(Tile tile) {
#pragma unroll 1
        for (int i = 0; i < job.stages; i++, ring.advance()) {
            ring.begin_filling();
            const uint32_t stage = ring.address(), filled = ring.filled(ring.stage);
            tma_load(stage + GRADIENT_BYTES, job.codes, tile.left / 2, i * STAGE_LINES, filled);
            tma_load(stage + SCALES_AT, job.scales, i * ROW_BYTES, tile.left / RUN_COLUMNS, filled);
            tma_load(stage, job.grad_z, i * ROW_BYTES, tile.top, filled);
        }
    }

    DEVICE void begin(Tile) const {}

    DEVICE void multiply(Sums &sums, Tile, const PairTable &table) {
        const bool is_leader = threadIdx.x % WARP == 0;
        const uint32_t own_column = table.own_column();
        uint32_t read = 0; // the barrier of the stage before
        clear_sums(sums);
#pragma unroll 1
        for (int i = 0; i < job.stages; i += 2) {
#pragma unroll
            for (int turn = 0; turn < 2; turn++, ring.advance()) {
                ring.wait_until_filled();
                Quarter weights;
                decode(weights, own_column);
                multiply_quarter<T>(sums, weights, ring.address());
                if (read && is_leader) barrier_arrive(read);
                read = ring.drained(ring.stage);
            }
        }
        wgmma_wait<0>();
        pin_sums(sums);
        if (read && is_leader) barrier_arrive(read);
    }

    DEVICE void stage(const Sums &sums, int half, uint32_t box) const {
        const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
        const int chunk = warp / 2 % 2 * 4 + lane / 8, word = lane / 4 % 2 * 2 + warp % 2;
#pragma unroll
        for (int i = 0; i < HALF_ROWS / 4; i++) {
            const int row = lane % 4 * 2 + i % 2;
            const float *upper = sums + half * HALF_ROWS / 2 + i / 2 * 4 + i % 2;
            const uint32_t address =
                box + (i / 2 * 8 + row) * ROW_BYTES + (chunk ^ row) * 16 + word * 4;
            asm volatile("st.shared.u32 [%0], %1;" ::"r"(address),
                         "r"(pack_pair<T>(upper[0], upper[2]))
                         : "memory");
        }
    }

  private:
    const Job &job;
    Storage &storage;
    Stages ring;

    DEVICE void decode(Quarter &weights, uint32_t own_column) const {
        const int lane = threadIdx.x % WARP, run = threadIdx.x / (2 * WARP);
        const uint32_t picker = byte_picker(threadIdx.x / WARP % 2);
        const uint32_t own_line = ring.address() + GRADIENT_BYTES + lane * CODE_ROW_BYTES;
        const uint8_t *run_scales = storage.stages[ring.stage] + SCALES_AT + run * ROW_BYTES;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t codes[4];
            load_transposed_matrices(codes, own_line + half * WARP * CODE_ROW_BYTES +
                                                (run ^ lane / 2 % 4) * 16);
            const auto scales = load_pack<uint32_t, 4>(reinterpret_cast<const uint32_t *>(
                run_scales + ((lane % 4 * 2 + half) ^ run) * 16));
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const uint32_t even = look_up_pair(own_column, codes[i], picker);
                const uint32_t odd = look_up_pair(own_column, codes[i], picker << 16);
                uint32_t *two = weights[2 * half + i / 2] + i % 2 * 2;
                two[0] = multiply_pairs<T>(__byte_perm(even, odd, 0x5410), scales.values[i]);
                two[1] = multiply_pairs<T>(__byte_perm(even, odd, 0x7632), scales.values[i]);
            }
        }
    }
};

template <class T, class Direction>
struct Block {
    struct Shared {
        typename Direction::Storage rings;
        alignas(1024) uint8_t boxes[2][HALF_ROWS * ROW_BYTES];
        PairTable table;
        typename Direction::Barriers barriers;
    };

    const typename Direction::Job &job;
    Shared &shared;

    DEVICE Tile tile_at(int number) const {
        const int slab = number / job.output.column_tiles;
        return {slab * ROWS, (number - slab * job.output.column_tiles) * COLUMNS};
    }

    static DEVICE void sync_group(int group) {
        asm volatile("barrier.sync %0, %1;" ::"r"(3 + group), "n"(GROUP) : "memory");
    }

    DEVICE void store(const Direction &direction, const Sums &sums, Tile tile, int group) const {
        const uint32_t box = shared_address(shared.boxes[group]);
        const bool is_leader = threadIdx.x % GROUP == 0;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (is_leader) tma_store_wait<0>();
            sync_group(group);
            direction.stage(sums, half, box);
            publish_to_tma();
            sync_group(group);
            const int left = tile.left + group * BOX_SIDE, top = tile.top + half * HALF_ROWS;
            if (is_leader && job.output.accumulates) tma_add(job.output.map, left, top, box);
            if (is_leader && !job.output.accumulates) tma_store(job.output.map, left, top, box);
        }
    }

    DEVICE void run() const {
        const int group = __shfl_sync(ALL_LANES, threadIdx.x / GROUP, 0);
        const float book_entry = PairTable::fetch_book_entry(job.weight);
        Direction direction(job, shared.rings, shared.barriers);
        let_next_kernel_start();
        if (group == 2) {
            const bool fetches = __shfl_sync(ALL_LANES, threadIdx.x, 0) == CONSUMERS;
            if (fetches && is_elected()) direction.init();
            __syncwarp();
            arrive_at_start<THREADS>();
            shrink_registers<40>();
            if (fetches && is_elected()) {
                wait_for_previous_kernel();
                for (int number = blockIdx.x; number < job.output.tiles; number += gridDim.x)
                    direction.fetch(tile_at(number));
            }
        } else {
            grow_registers<232>();
            shared.table.template fill_pairs<T, CONSUMERS>(job.weight);
            wait_for_previous_kernel();
            Tile tile = tile_at(blockIdx.x);
            direction.begin(tile);
            shared.table.fill_book(book_entry);
            wait_at_start<THREADS>();
#pragma unroll 1
            for (int number = blockIdx.x; number < job.output.tiles;) {
                Sums sums;
                direction.multiply(sums, tile, shared.table);
                const Tile next = tile_at(number += gridDim.x);
                direction.begin(next);
                store(direction, sums, tile, group);
                tile = next;
            }
            if (threadIdx.x % GROUP == 0) tma_store_wait<0>();
        }
    }
};

template <class T, class Direction>
__global__ void __launch_bounds__(THREADS, 1)
    fourbit_wide(const __grid_constant__ typename Direction::Job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) uint8_t shared[];
    using Kernel = Block<T, Direction>;
    Kernel{job, *reinterpret_cast<typename Kernel::Shared *>(shared)}.run();
#endif
}

// Completes the job with its output, which is [rows, columns].
template <class T, class Direction>
cudaError_t launch_wide(const qv_gpu *gpu, typename Direction::Job &job, void *output, int64_t rows,
                        int64_t columns) {
    using Shared = typename Block<T, Direction>::Shared;
    static_assert(sizeof(Shared) <= 227 << 10);
    job.output.column_tiles = int(ceil_div(columns, COLUMNS));
    job.output.tiles = job.output.column_tiles * int(ceil_div(rows, ROWS));
    QV_RETURN_ON_ERROR(map_matrix(&job.output.map, output, rows, 2 * columns, 2 * columns,
                                  HALF_ROWS, std::is_same_v<T, f16> ? QV_F16 : QV_BF16));
    // No more blocks than keep the number of turns, as they would only compete for L2.
    const int64_t blocks = ceil_div(job.output.tiles, ceil_div(job.output.tiles, gpu->sm_count));
    return launch(gpu, {dim3(blocks), THREADS, sizeof(Shared), true}, fourbit_wide<T, Direction>,
                  job);
}

// Writes the scale of each run of each line, transposed and in the order that Backward reads them.
// A block takes a stage's lines and WARP runs.
constexpr int SCALE_WARPS = 8;

template <class T>
__global__ void __launch_bounds__(SCALE_WARPS *WARP)
    transpose_scales(const __grid_constant__ qv_gpu_fourbit weight, uint32_t *pairs) {
    constexpr int DEPTH = STAGE_LINES / SCALE_WARPS;
    __shared__ __align__(4) T tile[WARP][STAGE_LINES + 2];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int n = int(weight.parts.n), runs = int(weight.parts.k) / RUN_COLUMNS;
    const int top = blockIdx.x * STAGE_LINES, left = blockIdx.y * WARP;
    let_next_kernel_start();
    wait_for_previous_kernel();
    const float offset = weight.book ? *weight.parts.offset : 0.0f;
    StoredScale stored[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        const uint32_t start = first_run_of(weight, min(top + warp * DEPTH + i, n - 1));
        stored[i] = load_scale(weight, block_of_run(weight, start + min(left + lane, runs - 1)));
    }
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        const int line = warp * DEPTH + i;
        const float scale =
            weight.book ? nested_scale(weight.book[stored[i].code], stored[i].factor, offset)
                        : stored[i].factor;
        tile[lane][scale_place(line)] = from_float<T>(top + line < n ? scale : 0.0f);
    }
    __syncthreads();
    for (int run = warp; run < min(WARP, runs - left); run += SCALE_WARPS) {
        pairs[(int64_t(left + run) * gridDim.x + blockIdx.x) * WARP + lane] =
            reinterpret_cast<const uint32_t *>(tile[run])[lane];
    }
}

} // namespace

QV_LAUNCHER qv_launch_fourbit_wide(const qv_gpu *gpu, const qv_foreign_layer *layer) {
    return with_16_bit_type(layer->dtype, [&](auto type) {
        using T = decltype(type);
        typename Forward<T>::Job job{{}, {}, layer->weight.fourbit, layer->output};
        job.output.accumulates = layer->residual;
        QV_RETURN_ON_ERROR(job.maps.template describe<typename Forward<T>::Shape>(*layer));
        return launch_wide<T, Forward<T>>(gpu, job, layer->output.y, layer->m, layer->weight.n);
    });
}

QV_LAUNCHER qv_launch_fourbit_wide_gradient(const qv_gpu *gpu, const qv_foreign_gradient *gradient,
                                            void *scales) {
    const qv_gpu_fourbit &weight = gradient->weight.fourbit;
    const int64_t m = gradient->m, n = weight.parts.n, k = weight.parts.k;
    const int64_t runs = k / RUN_COLUMNS, stages = ceil_div(n, STAGE_LINES);
    return with_16_bit_type(gradient->dtype, [&](auto type) {
        using T = decltype(type);
        typename Backward<T>::Job job{{}, {}, {}, {}, weight, int(round_up(stages, 2))};
        QV_RETURN_ON_ERROR(map_matrix(&job.grad_z, gradient->grad_z, m, 2 * n, 2 * n, ROWS));
        QV_RETURN_ON_ERROR(map_matrix(&job.codes, weight.parts.codes + weight.parts.first / 2, n,
                                      k / 2, k / 2, STAGE_LINES, QV_U8, CODE_ROW_BYTES));
        QV_RETURN_ON_ERROR(map_matrix(&job.scales, scales, runs, stages * ROW_BYTES,
                                      stages * ROW_BYTES, SCALE_ROWS));
        QV_RETURN_ON_ERROR(launch(gpu,
                                  {dim3(stages, ceil_div(runs, WARP)), SCALE_WARPS * WARP, 0, true},
                                  transpose_scales<T>, weight, static_cast<uint32_t *>(scales)));
        return launch_wide<T, Backward<T>>(gpu, job, gradient->grad_x, m, k);
    });
}
