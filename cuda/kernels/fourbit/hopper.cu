// The 4-bit layer on Hopper, in one launch with a block for each tile. A block's teams of warps
// share out k, and where that leaves SMs idle so do the blocks of a cluster.
#include "kernels/common/epilogue.cuh"
#include "kernels/fourbit/line_loop.cuh"

namespace {

struct Job {
    LineMaps maps;
    qv_foreign_layer layer;
    int split, spans;
    int early_spans; // of each line, to ask for while the previous kernel ends
};

// Each team has a warp that fetches for it. Those give their registers up, which takes four.
template <class Loop, int TEAMS_>
struct Shape : Loop {
    static constexpr int TEAMS = TEAMS_, CONSUMER_WARPS = TEAMS * Loop::WARPS;
    static constexpr int THREADS = (CONSUMER_WARPS + 4) * WARP;
    enum : int { PRODUCER_REGISTERS = CONSUMER_WARPS == 8 ? 40 : 32 };
    enum : int { CONSUMER_REGISTERS = CONSUMER_WARPS == 8 ? 232 : 112 };
};

template <class T, class S>
struct Block {
    static constexpr int ROWS = S::ROWS, LINES = S::LINES;
    enum : int { BOX_LINES = S::BOX_LINES, CONSUMERS = S::CONSUMER_WARPS * WARP };
    using Loop = LineLoop<T, S>;

    struct Shared {
        union {
            typename Loop::Storage rings[S::TEAMS];
            float sums[S::TEAMS][ROWS][LINES + 4];
        };
        PairTable table;
        typename Loop::Barriers barriers[S::TEAMS];
    };

    const Job &job;
    const qv_foreign_layer &layer;
    Shared &shared;
    int warp, team;
    // With SwiGLU, the second box has the values that the first gates.
    bool gated;
    int outputs, rank;
    LineTile tile;

    DEVICE Block(const Job &job, Shared &shared)
        : job(job), layer(job.layer), shared(shared),
          warp(__shfl_sync(ALL_LANES, threadIdx.x / WARP, 0)),
          team(unsigned(warp < S::CONSUMER_WARPS ? warp / S::WARPS : warp) % S::TEAMS),
          gated(layer.output.activation == QV_ACTIVATION_SWIGLU),
          outputs(int(layer.weight.n) >> gated), rank(blockIdx.x) {
        tile.top = blockIdx.z * ROWS;
        tile.first_box = blockIdx.y * (LINES >> gated);
        tile.second_box = tile.first_box + (gated ? outputs : BOX_LINES);
        tile.first_span = team * job.split + rank;
        tile.span_step = S::TEAMS * job.split;
        tile.end_span = job.spans;
    }

    DEVICE void hand_in(const float (&sums)[ROWS / 2]) const {
        const int line = Loop::upper_line(), pair = threadIdx.x % 4;
        sync_threads<CONSUMERS>(); // the sums take the rings' place
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++)
            shared.sums[team][i / 4 * 8 + 2 * pair + i % 2][line + i / 2 % 2 * 8] = sums[i];
    }

    using Four = Pack<float, 4>;

    DEVICE Four total(int row, int line, Four sum) const {
        const auto add = [&](const float4 &part) {
            sum = {sum.values[0] + part.x, sum.values[1] + part.y, sum.values[2] + part.z,
                   sum.values[3] + part.w};
        };
        if (job.split == 1) {
#pragma unroll
            for (const auto &of_team : shared.sums)
                add(*reinterpret_cast<const float4 *>(&of_team[row][line]));
            return sum;
        }
        float4 parts[QV_MOST_FOURBIT_SPLIT * S::TEAMS] = {};
#pragma unroll
        for (int i = 0; i < QV_MOST_FOURBIT_SPLIT * S::TEAMS; i++) {
            const uint32_t address = shared_address(&shared.sums[i % S::TEAMS][row][line]);
            if (i / S::TEAMS < job.split) parts[i] = load_from_block(address, i / S::TEAMS);
        }
#pragma unroll
        for (const float4 &part : parts) add(part);
        return sum;
    }

    // By a whole warp. The upper half of a row's lanes has the values that SwiGLU gates.
    DEVICE Four activated(const Four &z) const {
        Four y = activate(layer.output.activation, z);
        if (!gated) return y;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float up = __shfl_down_sync(ALL_LANES, z.values[i], BOX_LINES / 4);
            y.values[i] = __fmul_rn(y.values[i], up);
        }
        return y;
    }

    // The cluster's warps take the rows in turn; a lane, four lines.
    DEVICE void finish() const {
        constexpr int ROW_LANES = LINES / 4, WARP_ROWS = WARP / ROW_LANES;
        const qv_layer_output &output = layer.output;
        const int line = threadIdx.x % ROW_LANES * 4, feature = Loop::feature_of(tile, line);
        const int top = tile.top, column = tile.first_box + (gated ? line % BOX_LINES : line);
        const int rows = int(min64(ROWS, layer.m - top));
        const bool whole = outputs % 4 == 0 && is_aligned(output.y, 8) && is_aligned(output.z, 8) &&
                           is_aligned(layer.residual, 8);
        Four bias = {-0.0f, -0.0f, -0.0f, -0.0f};
        if (output.bias) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                bias.values[i] = bias_of(output, min64(feature + i, layer.weight.n - 1));
        }
        if (job.split > 1) {
            cluster_sync();
        } else {
            sync_threads<CONSUMERS>();
        }
#pragma unroll 1
        for (int first = (warp * job.split + rank) * WARP_ROWS; first < rows;
             first += job.split * S::CONSUMER_WARPS * WARP_ROWS) {
            const int row = first + threadIdx.x % WARP / ROW_LANES;
            const int count = row < rows ? outputs - column : 0;
            const int64_t index = int64_t(top + row) * outputs + column;
            const Four residual = to_floats(load_pack<T, 4>(
                static_cast<const T *>(layer.residual) + index, layer.residual ? count : 0, whole));
            Pack<T, 4> y = from_floats<T>(total(row, line, bias));
            if (layer.residual) {
                Four sum = to_floats(y);
#pragma unroll
                for (int i = 0; i < 4; i++) sum.values[i] += residual.values[i];
                y = from_floats<T>(sum);
            } else if (output.activation != QV_ACTIVATION_NONE) {
                if (T *z = static_cast<T *>(output.z))
                    store_pack(z + (top + row) * layer.weight.n + feature, y, count, whole);
                y = from_floats<T>(activated(to_floats(y)));
            }
            if (!gated || line < BOX_LINES)
                store_pack(static_cast<T *>(output.y) + index, y, count, whole);
        }
        if (job.split > 1) cluster_meet(); // other blocks may still be reading this one's sums
    }

    DEVICE void run() {
        const qv_gpu_fourbit &weight = layer.weight.fourbit;
        const float book_entry = PairTable::fetch_book_entry(weight);
        Loop loop(job.maps, weight, shared.rings[team], shared.barriers[team]);
        let_next_kernel_start();
        if (warp >= S::CONSUMER_WARPS) {
            const bool fetches = warp < S::CONSUMER_WARPS + S::TEAMS;
            if (fetches && is_elected()) loop.init();
            __syncwarp();
            arrive_at_start<S::THREADS>();
            shrink_registers<S::PRODUCER_REGISTERS>();
            if (fetches && is_elected()) {
                loop.prefetch(tile, tile.top == 0 ? job.early_spans : 0);
                wait_for_previous_kernel();
                loop.fetch(tile);
            }
        } else {
            grow_registers<S::CONSUMER_REGISTERS>();
            loop.aim_at(tile);
            shared.table.template fill_pairs<T, CONSUMERS>(weight);
            wait_for_previous_kernel();
            loop.begin(tile);
            shared.table.fill_book(book_entry);
            wait_at_start<S::THREADS>();
            float sums[ROWS / 2];
            loop.multiply(sums, tile, shared.table);
            hand_in(sums);
            finish();
        }
    }
};

template <class T, class S>
__global__ void __launch_bounds__(S::THREADS, 1) fourbit_tiles(const __grid_constant__ Job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) uint8_t shared[];
    using Kernel = Block<T, S>;
    Kernel(job, *reinterpret_cast<typename Kernel::Shared *>(shared)).run();
#endif
}

template <class T, class S>
cudaError_t launch_shape(const qv_gpu *gpu, const qv_foreign_layer &layer, int split) {
    using Shared = typename Block<T, S>::Shared;
    static_assert(sizeof(Shared) <= 227 << 10);
    const int64_t n = layer.weight.n, spans = ceil_div(layer.weight.k, SPAN_COLUMNS);
    // With more, the first stages of x wait too long behind the codes.
    const int64_t early_spans = min64(EARLY_WEIGHT_BYTES / 2 / (n * ROW_BYTES), spans);
    Job job{{}, layer, split, int(spans), int(early_spans)};
    QV_RETURN_ON_ERROR(job.maps.describe<S>(layer));
    const dim3 grid(split, ceil_div(n, S::LINES), ceil_div(layer.m, S::ROWS));
    return launch(gpu, {grid, S::THREADS, sizeof(Shared), true, split}, fourbit_tiles<T, S>, job);
}

template <int ROWS, int LINES, int TEAMS, int CODE_STAGES, int X_STAGES, int X_QUARTERS>
using Tiles = Shape<LoopShape<ROWS, LINES, CODE_STAGES, X_STAGES, X_QUARTERS>, TEAMS>;

} // namespace

QV_LAUNCHER qv_launch_fourbit_tiles(const qv_gpu *gpu, const qv_foreign_layer *layer,
                                    const qv_fourbit_tiles *tiles) {
    return with_16_bit_type(layer->dtype, [&](auto type) {
        const auto run = [&](auto shape) {
            return launch_shape<decltype(type), decltype(shape)>(gpu, *layer, tiles->split);
        };
        const bool is_wide = tiles->lines == 128;
        switch (tiles->rows) {
        case 16:
            return is_wide ? run(Tiles<16, 128, 2, 4, 4, 4>{}) : run(Tiles<16, 64, 4, 3, 3, 4>{});
        case 32:
            return is_wide ? run(Tiles<32, 128, 2, 3, 6, 2>{}) : run(Tiles<32, 64, 4, 2, 4, 2>{});
        case 64:
            return is_wide ? run(Tiles<64, 128, 2, 2, 8, 1>{}) : run(Tiles<64, 64, 2, 3, 9, 1>{});
        case 128:
            return run(Tiles<128, 128, 1, 3, 9, 1>{});
        default:
            return run(Tiles<256, 128, 1, 2, 5, 1>{});
        }
    });
}
