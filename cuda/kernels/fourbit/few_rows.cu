// The 4-bit layer for few rows, at the speed that the weights can be read.
//
// A block takes a range of outputs. Their codes go from memory straight into registers, and once
// looked up are the MMA's wide operand. A lane takes a run of neighbouring codes, which isn't the
// MMA's order of k, but any order does as long as x follows it. A team of warps takes two tiles of
// 16 lines: it shares out k, and adds its sums up in shared memory, in a fixed order.
//
// The kernel is bound by instructions as much as by memory, and every warp runs its opening ones
// while nothing else does. So the launcher works out what it can.
#include "backend/norm_rule.h"
#include "kernels/common/epilogue.cuh"
#include "kernels/common/int8_codes.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/fourbit/foreign_weight.cuh"
#include "kernels/fourbit/pairs.cuh"
#include "kernels/mma/instructions.cuh"

namespace {

constexpr int MAX_WARPS = 16, TILE_LINES = 16, SUMS_PITCH = 2 * TILE_LINES + 4;
constexpr int HALF = SPAN_COLUMNS / 2; // the columns that one load of a warp covers
static_assert(SPAN_COLUMNS == WARP * PACK && SPAN_COLUMNS == QV_FOURBIT_SPAN);

struct Job {
    qv_foreign_layer layer;
    int width;           // outputs of a block
    int team_shift;      // log2 of a team's warps
    int early_runs;      // of each line, to ask for while the previous kernel ends
    int spans;           // of a row
    uint32_t span_share; // 2^31 / spans, rounded up
};

// The warps' sums follow it, and then x if the block holds it.
struct Shared {
    PairTable table;
    float2 squares[QV_NORMALIZED_SPANS];
};
static_assert(sizeof(Shared) + MAX_WARPS * QV_HELD_ROWS * SUMS_PITCH * sizeof(float) <=
              QV_BYTES_BESIDE_X);

// The rows of x in shared memory, with zeros up to a whole span. A warp brings a span at a time,
// and puts its packs in the order in which a line's lanes read them.
template <class T>
class HeldRows {
  public:
    DEVICE HeldRows(const Job &job, Shared &shared, T *held, int warp)
        : job(job), layer(job.layer), shared(shared), held(held), warp(warp),
          lane(threadIdx.x % WARP), k(int(layer.weight.k)), count(int(layer.m) * job.spans) {}

    // Loads come back in their order, so the weights are only asked for once all of x has been.
    template <class Fetch>
    DEVICE void bring(Fetch fetch_weights) {
        int first = warp;
        for (; first - warp + QV_NORMALIZED_SPANS < count; first += QV_NORMALIZED_SPANS) {
            load(first);
            store(first);
        }
        load(first);
        const Floats first_gains = layer.norm.gain ? gains_of(place_of(first)) : Floats{};
        __syncthreads();
        fetch_weights();
        if (layer.norm.gain) normalize(first_gains);
        store(first);
    }

    // Where a lane's pack for the first word of a row lies.
    DEVICE uint32_t address_of(int row) const {
        return shared_address(held + row * pitch() + lane % 4 * PACK);
    }

  private:
    static constexpr int DEPTH = QV_NORMALIZED_SPANS / MAX_WARPS;

    const Job &job;
    const qv_foreign_layer &layer;
    Shared &shared;
    T *held;
    int warp, lane, k, count;
    uint4 packs[DEPTH]; // as 16-bit values, each load would be waited for and taken apart

    static DEVICE Floats floats_in(const uint4 &words) {
        Pack<T, PACK> pack;
        memcpy(static_cast<void *>(&pack), &words, sizeof pack);
        return to_floats(pack);
    }

    struct Place {
        int row, left;
    };

    DEVICE int pitch() const { return job.spans * SPAN_COLUMNS + QV_HELD_PADDING; }

    DEVICE Place place_of(int span) const {
        const int row = __umulhi(2 * span, job.span_share);
        return {row, (span - row * job.spans) * SPAN_COLUMNS};
    }

    template <class Body>
    DEVICE void for_own_spans(int first, Body body) const {
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            if (first + i * MAX_WARPS >= count) break;
            body(i, place_of(first + i * MAX_WARPS));
        }
    }

    DEVICE void load(int first) {
        for_own_spans(first, [&](int i, Place place) {
            const int column = min(place.left + lane * PACK, k - PACK);
            packs[i] = static_cast<const uint4 *>(layer.x)[unsigned(place.row * k + column) / PACK];
        });
    }

    DEVICE bool is_inside(Place place) const { return place.left + lane * PACK < k; }

    DEVICE void store(int first) const {
        const int arranged = lane / 16 * 16 + lane % 4 * 4 + lane / 4 % 4;
        for_own_spans(first, [&](int i, Place place) {
            reinterpret_cast<uint4 *>(held + place.row * pitch() + place.left)[arranged] =
                is_inside(place) ? packs[i] : uint4{};
        });
    }

    DEVICE Floats gains_of(Place place) const {
        return load_floats(layer.norm.gain, layer.norm.gain_dtype, place.left + lane * PACK,
                           is_inside(place), true);
    }

    DEVICE float squares_of(const uint4 &pack, Place place, float unit) const {
        const Floats values = floats_in(pack);
        float sum = 0.0f;
#pragma unroll
        for (const float value : values.values) sum = fmaf(value * unit, value * unit, sum);
        return reduce_warp(is_inside(place) ? sum : 0.0f, Sum{});
    }

    // Each span's sum of squares is also kept in the unit for a row that overflows it.
    DEVICE qv_row_norm norm_of(int row) const {
        float2 own = {};
        for (int span = lane; span < job.spans; span += WARP) {
            const float2 both = shared.squares[row * job.spans + span];
            own = {own.x + both.x, own.y + both.y};
        }
        float unit = 1.0f, squares = reduce_warp(own.x, Sum{});
        if (!(squares <= FLT_MAX)) unit = QV_NORM_SHRINK, squares = reduce_warp(own.y, Sum{});
        return qv_row_norm_from(unit, 0.0f, 0.0f, squares, float(k), layer.norm.eps);
    }

    // All of x is in the warps' registers.
    DEVICE void normalize(const Floats &first_gains) {
        for_own_spans(warp, [&](int i, Place place) {
            const float plain = squares_of(packs[i], place, 1.0f);
            const float shrunk = plain <= FLT_MAX ? plain * QV_NORM_SHRINK * QV_NORM_SHRINK
                                                  : squares_of(packs[i], place, QV_NORM_SHRINK);
            if (lane == 0) shared.squares[warp + i * MAX_WARPS] = {plain, shrunk};
        });
        __syncthreads();
        for_own_spans(warp, [&](int i, Place place) {
            const Floats gains = i == 0 || job.spans == MAX_WARPS ? first_gains : gains_of(place);
            const qv_row_norm norm = norm_of(place.row);
            Floats values = floats_in(packs[i]);
#pragma unroll
            for (int j = 0; j < PACK; j++)
                values.values[j] = values.values[j] * norm.unit * norm.factor * gains.values[j];
            const Pack<T, PACK> rounded = from_floats<T>(values);
            memcpy(&packs[i], &rounded, sizeof rounded);
        });
    }
};

// A block has one tile of 8 rows if it holds x in shared memory, and otherwise two.
template <class T, bool HOLDS_X>
struct Block {
    static constexpr int X_TILES = HOLDS_X ? 1 : 2, ROWS = 8 * X_TILES;
    static constexpr int WARPS = MAX_WARPS / X_TILES, THREADS = WARPS * WARP;

    const Job &job;
    const qv_foreign_layer &layer;
    const qv_gpu_fourbit &weight;
    Shared &shared;
    // With SwiGLU a team's second tile has the values that its first one gates.
    bool gated;
    int k, top, rows, outputs, first, width, warp, line, quarter;
    uint32_t starts[2][2]; // the first runs of the lane's lines, by tile
    Codes codes[2][2][2];  // by half of the span, tile and line
    SpanScales scales[2];
    Codes inputs[4][X_TILES] = {}; // by word of a run
    uint32_t own_column, own_x;

    DEVICE Block(const Job &job, Shared &shared)
        : job(job), layer(job.layer), weight(layer.weight.fourbit), shared(shared),
          gated(layer.output.activation == QV_ACTIVATION_SWIGLU), k(int(layer.weight.k)),
          top(HOLDS_X ? 0 : blockIdx.y * ROWS), rows(min(ROWS, int(layer.m) - top)),
          outputs(int(layer.weight.n) >> gated), first(blockIdx.x * job.width),
          width(min(job.width, outputs - first)),
          warp(__shfl_sync(ALL_LANES, threadIdx.x / WARP, 0)), line(threadIdx.x % WARP / 4),
          quarter(threadIdx.x % 4) {}

    DEVICE float *sums_of(int other_warp, int row) const {
        return reinterpret_cast<float *>(&shared + 1) + (other_warp * rows + row) * SUMS_PITCH;
    }

    DEVICE const Codes *codes_of(uint32_t run) const {
        return reinterpret_cast<const Codes *>(weight.parts.codes) + run;
    }

    // These two are hints, for the time before the previous kernel ends.
    DEVICE void prefetch_gains() const {
        const int64_t at = min(int(threadIdx.x) * 32, k - 1) * dtype_bytes(layer.norm.gain_dtype);
        prefetch_line(static_cast<const char *>(layer.norm.gain) + at);
    }

    // A warp asks for its lanes' lines one at a time, so the lines are dealt out to all warps.
    DEVICE void prefetch_start() const {
        const int number = threadIdx.x % WARP * WARPS + warp;
        const int place = number >> gated, side = number & gated;
        if (place >= width || job.early_runs == 0) return;
        const uint32_t start = first_run_of(weight, first + place + side * outputs);
        const int step = (weight.book ? 128 : 32)
                         << (weight.block_shift - 5); // 128 bytes of scales
#pragma unroll 1
        for (int run = 0; run < job.early_runs; run += step) prefetch_scale(weight, start + run);
        prefetch_to_l2(codes_of(start), job.early_runs * sizeof(Codes));
    }

    // Past k, x is zero and any of the line's codes will do.
    DEVICE void fetch_codes(int left, int half) {
        const uint32_t run =
            uint32_t(min(left + half * HALF + quarter * RUN_COLUMNS, k - RUN_COLUMNS)) /
            RUN_COLUMNS;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            codes[half][i / 2][i % 2] = stream_codes(
                reinterpret_cast<const int8_t *>(codes_of(starts[i / 2][i % 2] + run)), true);
        }
    }

    DEVICE void fetch_scales(int left) {
#pragma unroll
        for (int tile = 0; tile < 2; tile++) scales[tile].fetch(weight, starts[tile], left);
    }

    // Those of the lane's runs, by half and tile.
    DEVICE void decode_scales(int left, float offset, uint32_t (&of_run)[2][2]) {
#pragma unroll
        for (int tile = 0; tile < 2; tile++) {
            const uint32_t held = scales[tile].template decode<T>(weight, shared.table, offset);
#pragma unroll
            for (int half = 0; half < 2; half++)
                of_run[half][tile] = __shfl_sync(ALL_LANES, held, 2 * half + quarter / 2, 4);
        }
        if (!runs_differ(weight)) return;
        fetch_scales(left + RUN_COLUMNS);
#pragma unroll
        for (int tile = 0; tile < 2; tile++) {
            const uint32_t held = scales[tile].template decode<T>(weight, shared.table, offset);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint32_t second = __shfl_sync(ALL_LANES, held, 2 * half + quarter / 2, 4);
                if (quarter % 2) of_run[half][tile] = second;
            }
        }
    }

    // The eight values of x that go with a word of the lane's run in the half from `left` on. A
    // lane without a row keeps the zeros that it has.
    DEVICE void load_inputs(Codes &inputs, int row, int left, int word) const {
        if constexpr (HOLDS_X) {
            const uint32_t address = own_x + (left + 4 * word * PACK) * uint32_t(sizeof(T));
            asm volatile("{ .reg .pred wanted; setp.lt.s32 wanted, %5, %6;\n"
                         "@wanted ld.shared.v4.u32 {%0,%1,%2,%3}, [%4]; }"
                         : "+r"(inputs.values[0]), "+r"(inputs.values[1]), "+r"(inputs.values[2]),
                           "+r"(inputs.values[3])
                         : "r"(address), "r"(row), "r"(rows));
        } else {
            const int column = left + quarter * RUN_COLUMNS;
            const T *x = static_cast<const T *>(layer.x) + int64_t(top + row) * k + column;
            inputs = load_pack<uint32_t, 4>(reinterpret_cast<const uint32_t *>(x + word * PACK),
                                            row < rows && column < k, true);
        }
    }

    using Sums = float[2][X_TILES][4];

    template <int TILES>
    DEVICE void multiply_half(Sums &sums, int left, const Codes (&runs)[2][2],
                              const uint32_t (&run_scales)[2]) {
#pragma unroll
        for (int word = 0; word < 4; word++) {
#pragma unroll
            for (int t = 0; t < X_TILES; t++)
                load_inputs(inputs[word][t], 8 * t + line, left, word);
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++) {
                const int tile = i % TILES, byte = i / TILES * 2;
                uint32_t wide[4];
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    const uint32_t pair = look_up_pair(own_column, runs[tile][j % 2].values[word],
                                                       byte_picker(byte + j / 2));
                    wide[j] = scale_pair<T>(pair, run_scales[tile], j % 2);
                }
#pragma unroll
                for (int t = 0; t < X_TILES; t++)
                    mma<T>(sums[tile][t], wide, inputs[word][t].values + byte);
            }
        }
    }

    DEVICE void multiply(Sums &sums, int left, bool has_two_tiles, float offset) {
        own_column = shared.table.own_column();
#pragma unroll 1
        for (int next; left < k; left = next) {
            next = left + (SPAN_COLUMNS << job.team_shift);
            uint32_t run_scales[2][2];
            decode_scales(left, offset, run_scales);
            if (next < k) fetch_scales(next);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                if (has_two_tiles)
                    multiply_half<2>(sums, left + half * HALF, codes[half], run_scales[half]);
                else
                    multiply_half<1>(sums, left + half * HALF, codes[half], run_scales[half]);
                if (next < k) fetch_codes(next, half);
            }
        }
    }

    DEVICE void hand_in(const Sums &sums) const {
#pragma unroll
        for (int i = 0; i < 2 * X_TILES * 4; i++) {
            const int tile = i / (4 * X_TILES), t = i / 4 % X_TILES, c = i % 4;
            if (const int row = 8 * t + 2 * quarter + c % 2; row < rows)
                sums_of(warp, row)[TILE_LINES * tile + c / 2 * 8 + line] = sums[tile][t][c];
        }
    }

    // One of the block's outputs, with what is added to it.
    struct Item {
        int row, place;
        float bias, up_bias, residual;
    };

    DEVICE int64_t index_of(const Item &item) const {
        return int64_t(top + item.row) * outputs + first + item.place;
    }

    DEVICE Item item_at(int number) const {
        const int row = rows == 1 ? 0 : number / width;
        Item item{row, number - row * width};
        item.bias = bias_of(layer.output, first + item.place);
        if (gated) item.up_bias = bias_of(layer.output, outputs + first + item.place);
        const T *residual = static_cast<const T *>(layer.residual);
        item.residual = residual ? to_float(residual[index_of(item)]) : -0.0f;
        return item;
    }

    // Rounded to the dtype, and saved if the caller keeps it.
    DEVICE float preactivation(const Item &item, bool up) const {
        const int team = item.place >> (5 - gated);
        const float *part = sums_of(team << job.team_shift, item.row) + up * TILE_LINES +
                            item.place % (2 * TILE_LINES >> gated);
        float sum = up ? item.up_bias : item.bias;
#pragma unroll
        for (int other = 0; other < WARPS; other++)
            sum += other < 1 << job.team_shift ? part[other * rows * SUMS_PITCH] : -0.0f;
        const T z = from_float<T>(sum);
        if (T *saved = static_cast<T *>(layer.output.z))
            saved[(top + item.row) * layer.weight.n + up * outputs + first + item.place] = z;
        return to_float(z);
    }

    DEVICE void finish(const Item &item) const {
        const Pack<float, 1> z{preactivation(item, false)};
        float y = activate(layer.output.activation, z).values[0];
        if (gated) y = __fmul_rn(y, preactivation(item, true));
        static_cast<T *>(layer.output.y)[index_of(item)] =
            from_float<T>(__fadd_rn(y, item.residual));
    }

    DEVICE void run() {
        let_next_kernel_start();
        const float book_entry = PairTable::fetch_book_entry(weight);
        if (blockIdx.x == 0 && layer.norm.gain) prefetch_gains();
        prefetch_start();
        shared.table.template fill_pairs<T, THREADS>(weight);

        // A lane whose line lies outside the block's range takes the last one instead.
        const int team_place = (warp >> job.team_shift) * (2 * TILE_LINES >> gated);
        const int left =
            team_place < width ? (warp & ((1 << job.team_shift) - 1)) * SPAN_COLUMNS : k;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int tile = i / 2, place = team_place + (gated ? i % 2 : i) * 8 + line;
            starts[tile][i % 2] =
                first_run_of(weight, first + min(place, width - 1) + tile * gated * outputs);
        }
        float offset = 0.0f;
        const auto fetch_weights = [&] {
            offset = fetch_offset(weight);
            if (left >= k) return;
            fetch_scales(left);
            fetch_codes(left, 0);
            fetch_codes(left, 1);
        };

        wait_for_previous_kernel();
        if constexpr (HOLDS_X) {
            HeldRows<T> x(job, shared, reinterpret_cast<T *>(sums_of(WARPS, 0)), warp);
            x.bring(fetch_weights);
            own_x = x.address_of(line);
        } else {
            fetch_weights();
        }
        shared.table.fill_book(book_entry);
        __syncthreads();

        // These are loaded now and used last, so that nothing waits for them.
        int number = threadIdx.x;
        Item item = number < rows * width ? item_at(number) : Item{};
        Sums sums = {};
        multiply(sums, left, gated || team_place + TILE_LINES < width, offset);
        hand_in(sums);
        __syncthreads();
#pragma unroll 1
        while (number < rows * width) {
            finish(item);
            if ((number += THREADS) < rows * width) item = item_at(number);
        }
    }
};

template <class T, bool HOLDS_X>
__global__ void __launch_bounds__(Block<T, HOLDS_X>::THREADS, 1)
    fourbit_few_rows(const __grid_constant__ Job job) {
    extern __shared__ __align__(16) uint8_t shared[];
    Block<T, HOLDS_X>(job, *reinterpret_cast<Shared *>(shared)).run();
}

template <class T, bool HOLDS_X>
cudaError_t launch_rows(const qv_gpu *gpu, const qv_foreign_layer &layer) {
    using Kernel = Block<T, HOLDS_X>;
    const int64_t n = layer.weight.n, k = layer.weight.k;
    const int sides = layer.output.activation == QV_ACTIVATION_SWIGLU ? 2 : 1;
    const int64_t rows = min64(layer.m, Kernel::ROWS), slabs = ceil_div(layer.m, rows);
    // Whole waves of equal blocks, in which a team has at least a warp.
    const int64_t wave = max64(gpu->sm_count / slabs, 1);
    const int64_t most_blocks = round_up(ceil_div(n, Kernel::WARPS * 2 * TILE_LINES), wave);
    Job job{layer, int(round_up(ceil_div(n / sides, most_blocks), TILE_LINES))};
    job.spans = int(ceil_div(k, SPAN_COLUMNS));
    job.span_share = uint32_t(ceil_div(INT64_C(1) << 31, job.spans));
    const int64_t teams = ceil_div(job.width * sides, 2 * TILE_LINES);
    while (2 * teams << job.team_shift <= Kernel::WARPS && 1 << job.team_shift < job.spans)
        job.team_shift++;
    const int64_t early_columns = EARLY_WEIGHT_BYTES / n / (SPAN_COLUMNS / 2) * SPAN_COLUMNS;
    if (gpu->overlaps_launches) job.early_runs = int(min64(early_columns, k) / RUN_COLUMNS);

    const size_t shared_bytes = sizeof(Shared) + Kernel::WARPS * rows * SUMS_PITCH * sizeof(float) +
                                (HOLDS_X ? qv_held_bytes(&layer) : 0);
    const dim3 grid(ceil_div(n / sides, job.width), slabs);
    return launch(gpu, {grid, Kernel::THREADS, shared_bytes, true}, fourbit_few_rows<T, HOLDS_X>,
                  job);
}

} // namespace

QV_LAUNCHER qv_launch_fourbit_few_rows(const qv_gpu *gpu, const qv_foreign_layer *layer) {
    return with_16_bit_type(layer->dtype, [&](auto type) {
        using T = decltype(type);
        return qv_few_rows_hold_x(gpu, layer) ? launch_rows<T, true>(gpu, *layer)
                                              : launch_rows<T, false>(gpu, *layer);
    });
}
