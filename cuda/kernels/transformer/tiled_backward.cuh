// Attention's backward pass on tensor cores, for both sides and every generation.
//
// A warp has 16 own rows. `Cores` gives the sizes and the two kinds of product:
//   multiply(sums, own, other)      sums = own rows times the other tile's rows
//   add_rows(sums, factors, other)  sums += factors times the other tile
//   finish<N>(sums)                 waits for all but the last N products, if they are ASYNCHRONOUS
#pragma once

#include "kernels/mma/instructions.cuh"
#include "kernels/transformer/fragments.cuh"
#include "kernels/transformer/sides.cuh"

// Heads in shared memory, padded with zeros to WIDTH, in panels of 64 elements with the 128-byte
// swizzle that wgmma reads and that keeps ldmatrix free of bank conflicts.
template <int ROWS, int WIDTH>
struct SwizzledTile {
    static constexpr int LINE_BYTES = 128, PANEL_BYTES = ROWS * LINE_BYTES;
    uint8_t bytes[WIDTH / 64 * PANEL_BYTES];

    // Of a row's 16 bytes number `chunk`.
    static DEVICE uint32_t offset(uint32_t row, uint32_t chunk) {
        return chunk / 8 * PANEL_BYTES + row * LINE_BYTES + (chunk ^ row) % 8 * 16;
    }

    // Rows that aren't `wanted` become zeros.
    template <int THREADS, bool TURING>
    DEVICE void start_loading(const qv_heads &heads, int64_t first_row, int head, int head_size,
                              qv_row_range wanted) {
        constexpr int CHUNKS = WIDTH / 8, ROWS_A_PASS = THREADS / CHUNKS;
        static_assert(ROWS_A_PASS % 8 == 0 && ROWS % ROWS_A_PASS == 0);
        const int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
        const uint16_t *from = head_at<uint16_t>(heads, first_row + row, head) + 8 * chunk;
        uint8_t *to = bytes + offset(row, chunk);
#pragma unroll
        for (int down = 0; down < ROWS;
             down += ROWS_A_PASS, from += ROWS_A_PASS * heads.row_stride) {
            const bool real = contains(wanted, row + down) & (8 * chunk < head_size);
            if constexpr (TURING) {
                *reinterpret_cast<uint4 *>(to + down * LINE_BYTES) =
                    real ? __ldcg(reinterpret_cast<const uint4 *>(from)) : uint4{};
            } else {
                start_copy(shared_address(to) + down * LINE_BYTES, from, real);
            }
        }
    }
};

template <class Cores>
struct BackwardTiles {
    static_assert(Cores::OWN_ROWS % Cores::TEAM_ROWS == 0);
    static_assert(Cores::STAGES > 2 || !Cores::ASYNCHRONOUS);
    SwizzledTile<Cores::OWN_ROWS, Cores::WIDTH> own[2];
    SwizzledTile<Cores::OTHER_ROWS, Cores::WIDTH> other[Cores::STAGES][2];
    float row_terms[Cores::STAGES][2][Cores::OTHER_ROWS]; // if the other rows are queries
};

template <class Cores, class Rows>
class TiledBackward {
    using T = typename Cores::Element;
    static constexpr int WIDTH = Cores::WIDTH, OWN = Cores::OWN_ROWS, OTHER = Cores::OTHER_ROWS;
    static constexpr int THREADS = OWN / 16 * WARP, STAGES = Cores::STAGES;
    static constexpr bool KEYS = Rows::OF_KEYS, TURING = STAGES == 1;
    // How many tiles load ahead. An asynchronous product may still be reading the tile before.
    static constexpr int AHEAD = STAGES - 1 - Cores::ASYNCHRONOUS;
    using Scores = float[OTHER / 2];
    using Factors = uint32_t[OTHER / 16][4];

    // Tiles start at multiples of their size, so a row's bits don't depend on its block. Keys take
    // the last queries first: all blocks then read the same tiles at about the same time.
    struct Cursor {
        int first, head = 0, stage = 0;

        DEVICE void advance(int heads) {
            stage = stage + 1 == STAGES ? 0 : stage + 1;
            if (KEYS && ++head < heads) return;
            head = 0;
            first += KEYS ? -OTHER : OTHER;
        }
    };

  public:
    DEVICE TiledBackward(Rows side, BackwardTiles<Cores> &tiles, float (&totals)[2][WIDTH / 2])
        : side(side), tiles(tiles), totals(totals) {}

    DEVICE void run() {
        const int rows = int(min64(side.all_rows() - side.first_row, OWN));
#pragma unroll
        for (int which = 0; which < 2; which++)
            tiles.own[which].template start_loading<THREADS, TURING>(
                side.own(which), side.first_row, side.head, head_size(), {0, rows});
#pragma unroll
        for (int i = 0; i < 4 && !KEYS; i++)
            own_terms[i / 2][i % 2] =
                *side.row_term(i / 2, side.first_row + min(own_row(i % 2), rows - 1), side.head);
        const qv_sequence_span span = side.span();
        for (int64_t index = span.first;; index++) {
            const bool ended = index > span.last;
            const qv_sequence sequence =
                ended ? qv_sequence{} : qv_sequence_at(&side.args(), index);
            const qv_row_range covered = side.rows_in(sequence, OWN);
            if (!ended && covered.begin == covered.end) continue;
            turn_to(covered, index == span.first, ended);
            if (ended) break;
            add_sequence(sequence, covered);
        }
        if constexpr (!TURING) asm volatile("cp.async.wait_all;" ::: "memory");
    }

  private:
    const Rows side;
    BackwardTiles<Cores> &tiles;
    float (&totals)[2][WIDTH / 2]; // zeros at first
    float own_terms[2][2];
    // Bit h is for the lane's row h: its totals count, and it has some in job.parked_sums.
    uint32_t summing = 3, parked = 0;

    DEVICE int head_size() const { return int(side.args().head_size); }

    static DEVICE int own_row(int h) {
        return threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + 8 * h;
    }

    // Stores the rows that the next sequence lacks. What their totals gather meanwhile is dropped,
    // so not even a NaN gets from one sequence to another.
    DEVICE void turn_to(qv_row_range covered, bool is_first, bool ended) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const bool had = summing >> h & 1, has = contains(covered, own_row(h));
            if (__any_sync(ALL_LANES, had && !has)) store(h, had && !has);
            if (KEYS && had && !has && !is_first && !ended && is_real(h) && side.job.parked_sums) {
                for_each_parked(h, [](float2 &kept, float &a, float &b) { kept = {a, b}; });
                parked |= 1 << h;
            }
#pragma unroll
            for (int i = 0; i < Rows::GRADIENTS * WIDTH / 4; i++) {
                float &total = totals[i / (WIDTH / 4)][i % (WIDTH / 4) / 2 * 4 + 2 * h + i % 2];
                total = had ? total : 0.0f;
            }
            if (KEYS && has && !had && parked >> h & 1)
                for_each_parked(h, [](float2 kept, float &a, float &b) { a = kept.x, b = kept.y; });
            summing ^= uint32_t(had != has) << h;
        }
    }

    DEVICE bool is_real(int h) const { return own_row(h) < side.all_rows() - side.first_row; }

    template <class Body>
    DEVICE void for_each_parked(int h, Body body) {
        const int64_t head = (side.first_row + own_row(h)) * side.args().kv_heads + side.head;
        float *sums = side.job.parked_sums + 2 * head * head_size() + threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < 2 * WIDTH / 8; i++) {
            const int which = i / (WIDTH / 8), j = i % (WIDTH / 8);
            if (8 * j < head_size())
                body(*reinterpret_cast<float2 *>(sums + which * head_size() + 8 * j),
                     totals[which][4 * j + 2 * h], totals[which][4 * j + 2 * h + 1]);
        }
    }

    DEVICE void store(int h, bool wanted) const {
        const int64_t row = int64_t(side.first_row) + own_row(h);
#pragma unroll
        for (int i = 0; i < Rows::GRADIENTS * WIDTH / 32; i++) {
            const int which = i / (WIDTH / 32), piece = i % (WIDTH / 32);
            const int element = 32 * piece + threadIdx.x % 4 * 8;
            const Pack<T, 8> pack =
                gather_pack<T>(totals[which], h, piece, which == 0 ? side.args().scale : 1.0f);
            if (wanted && is_real(h) && element < head_size())
                store_pack(head_at<T>(side.gradient(which), row, side.head) + element, pack);
        }
    }

    DEVICE void start_loading(Cursor at, int first_other, int first_head, qv_row_range needed) {
        const qv_row_range wanted{needed.begin - at.first, needed.end - at.first};
        const int64_t first_row = int64_t(first_other) + at.first;
#pragma unroll
        for (int which = 0; which < 2; which++)
            tiles.other[at.stage][which].template start_loading<THREADS, TURING>(
                side.other(which), first_row, first_head + at.head, head_size(), wanted);
        if (!KEYS || threadIdx.x >= 2 * OTHER) return;
        const int which = threadIdx.x / OTHER, row = threadIdx.x % OTHER;
        const float *from = side.row_term(which, first_row + row, first_head + at.head);
        float *to = &tiles.row_terms[at.stage][which][row];
        if constexpr (TURING) {
            *to = contains(wanted, row) ? *from : 0.0f;
        } else {
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
                         "l"(from), "r"(contains(wanted, row) ? 4 : 0)
                         : "memory");
        }
    }

    DEVICE void add_sequence(qv_sequence sequence, qv_row_range covered) {
        // A row outside the sequence acts as the nearest one inside.
        const auto met_by = [&](int row) {
            return side.met_by(sequence, min(max(row, covered.begin), covered.end - 1));
        };
        const qv_row_range needed{met_by(0).begin, met_by(OWN - 1).end};
        if (needed.begin >= needed.end) return;
        // A team is the warps that issue a product together.
        const int team =
            __shfl_sync(ALL_LANES, own_row(0) / Cores::TEAM_ROWS, 0) * Cores::TEAM_ROWS;
        const bool idle = team >= covered.end || team + Cores::TEAM_ROWS <= covered.begin;
        const qv_row_range of_team{met_by(team).begin,
                                   idle ? 0 : met_by(team + Cores::TEAM_ROWS - 1).end};
        const qv_row_range met[2] = {met_by(own_row(0)), met_by(own_row(1))};
        const int lowest = needed.begin / OTHER * OTHER, highest = (needed.end - 1) / OTHER * OTHER;
        const auto remains = [&](Cursor at) {
            return KEYS ? at.first >= lowest : uint32_t(at.first) <= uint32_t(highest);
        };
        const int heads = side.other_heads(), first_head = side.first_other_head();
        Cursor at{KEYS ? highest : lowest}, ahead = at;
        const auto load_ahead = [&] {
            if (remains(ahead)) {
                start_loading(ahead, Rows::first_other(sequence), first_head, needed);
                ahead.advance(heads);
            }
            if constexpr (!TURING) end_copy_group();
        };

        __syncthreads(); // the last sequence's tiles have been read
#pragma unroll 1
        for (int i = AHEAD; i > 0; i--) load_ahead();
        if constexpr (!TURING) wait_for_next_tile();
#pragma unroll 1
        for (; remains(at); at.advance(heads)) {
            const bool meets = at.first < of_team.end && at.first > of_team.begin - OTHER;
            if (!(Cores::ASYNCHRONOUS && meets)) load_ahead();
            if constexpr (TURING) __syncthreads();
            if (meets) {
                add_tile(at, met, [&] {
                    if constexpr (Cores::ASYNCHRONOUS) load_ahead();
                });
            } else {
                wait_for_next_tile();
            }
        }
    }

    // Teams get here by different paths, which __syncthreads doesn't allow.
    static DEVICE void wait_for_next_tile() {
        if constexpr (!TURING) wait_for_copy_groups<AHEAD - 1>();
        Cores::publish_tiles();
        asm volatile("barrier.sync 1, %0;" ::"n"(THREADS) : "memory");
    }

    // Of the queries in sums 2 pair and 2 pair + 1.
    DEVICE float2 row_terms(int stage, int which, int pair) const {
        if constexpr (!KEYS) return {own_terms[which][pair % 2], own_terms[which][pair % 2]};
        return reinterpret_cast<const float2 *>(
            tiles.row_terms[stage][which])[pair / 2 * 4 + threadIdx.x % 4];
    }

    // On Hopper, each step between the products runs under one of them.
    template <class Meanwhile>
    DEVICE void add_tile(Cursor at, const qv_row_range (&met)[2], Meanwhile meanwhile) {
        const auto other = [&](int which) { return shared_address(&tiles.other[at.stage][which]); };
        Scores weights, slopes;
        Factors packed_weights, packed_slopes;
        Cores::multiply(weights, shared_address(&tiles.own[0]), other(0));
        Cores::multiply(slopes, shared_address(&tiles.own[1]), other(1));
        meanwhile();

        Cores::template finish<1>(weights);
        const float scale = side.args().scale * QV_LOG2_E;
#pragma unroll
        for (int i = 0; i < OTHER / 4; i++) {
            const float2 log_sums = row_terms(at.stage, 0, i);
            weights[2 * i] = power_of_2(fmaf(weights[2 * i], scale, -log_sums.x));
            weights[2 * i + 1] = power_of_2(fmaf(weights[2 * i + 1], scale, -log_sums.y));
        }
        if (__any_sync(ALL_LANES, at.first < met[1].begin || at.first > met[0].end - OTHER)) {
#pragma unroll
            for (int h = 0; h < 2; h++) hide_columns(weights, h, at.first, met[h], 0.0f);
        }
        if constexpr (KEYS) {
#pragma unroll
            for (int i = 0; i < OTHER / 4; i++)
                packed_weights[i / 4][i % 4] = pack_pair<T>(weights[2 * i], weights[2 * i + 1]);
            Cores::add_rows(totals[1], packed_weights, other(1));
        }

        Cores::template finish<KEYS ? 1 : 0>(slopes);
#pragma unroll
        for (int i = 0; i < OTHER / 4; i++) {
            const float2 offsets = row_terms(at.stage, 1, i);
            packed_slopes[i / 4][i % 4] =
                pack_pair<T>(weights[2 * i] * (slopes[2 * i] - offsets.x),
                             weights[2 * i + 1] * (slopes[2 * i + 1] - offsets.y));
        }
        Cores::add_rows(totals[0], packed_slopes, other(0));
        wait_for_next_tile();
        Cores::template finish<0>(totals[0]);
        if constexpr (KEYS) Cores::template finish<0>(totals[1]);
    }
};

// The body of a kernel that launch_tiled_backward starts.
template <class Cores>
DEVICE void run_tiled_backward(const qv_attention_backward_job &job) {
    extern __shared__ __align__(1024) uint8_t bytes[];
    let_next_kernel_start();
    wait_for_previous_kernel();
    with_side<Cores::OWN_ROWS>(job, [&](auto side) {
        float totals[2][Cores::WIDTH / 2] = {};
        TiledBackward<Cores, decltype(side)>(side, *reinterpret_cast<BackwardTiles<Cores> *>(bytes),
                                             totals)
            .run();
    });
}

template <class Cores>
cudaError_t launch_tiled_backward(const qv_gpu *gpu, const qv_attention_backward_job &job,
                                  void (*kernel)(qv_attention_backward_job)) {
    return launch_sides(gpu, job, Cores::OWN_ROWS, Cores::OWN_ROWS / 16 * WARP,
                        sizeof(BackwardTiles<Cores>), kernel);
}
