// A product's block gathers its own outliers, with spare warps, while its codes are multiplied.
//
// It takes whole packs of 8 columns: those in which one of its rows has an outlier. They cost no
// more traffic than single columns would, as memory moves 32 bytes at a time, and at worst they are
// a 16-bit product's operands.
#pragma once

#include "kernels/common/map_packs.cuh"
#include "kernels/common/row_unit.cuh"
#include "kernels/common/widen.cuh"
#include "kernels/hopper/handoff.cuh"
#include "kernels/hopper/main_loop.cuh"

template <class T, int TILE_M, int TILE_N>
class OutlierPanel {
  public:
    static constexpr int WARPS = TILE_N > 128 ? 4 : 8; // as many as the sums leave registers for

    DEVICE void init(int multiplying_warps) { handoff.init(WARPS, multiplying_warps); }

    // Fills the panel as often as this block's share of the tile's packs takes, and at least once.
    // `thread` counts through the gathering warps, and `parity` alternates with each filling. The
    // weight's rows have no padding.
    DEVICE void gather(const qv_scaled_product &product, const Schedule &schedule, Tile tile,
                       int thread, uint32_t &parity) {
        const int k = int(product.k), slot = thread % SLOTS, line = thread / SLOTS;
        const int last_row = int(product.m) - 1 - tile.top;
        int last_feature = int(product.n) - 1 - tile.left;
        const T *x = static_cast<const T *>(product.outliers.x) + int64_t(tile.top) * k;
        const int8_t *weight = product.b.codes + int64_t(tile.left) * k;
        const auto row_of = [&](int pass) { return min(pass * LINES + line, last_row); };
        const auto feature_of = [&](int pass) { return min(pass * LINES + line, last_feature); };
        const int share = schedule.share();
        wait_for_previous_kernel();
        float scales[X_PASSES];
#pragma unroll
        for (int pass = 0; pass < X_PASSES; pass++)
            scales[pass] = product.a.scales[tile.top + row_of(pass)];
        const int count = list_packs(product, tile.top, thread);
        int first = schedule.edge(count, share);
        const int end = schedule.edge(count, share + 1);
        Pack<T, PACK> values[X_PASSES];
        Pack<uint32_t, 2> codes[WEIGHT_PASSES];
        const auto load = [&] {
            // The widest tile has no registers to keep the features' offsets in: this makes the
            // compiler work them out each time.
            if constexpr (TILE_N > 128) asm volatile("" : "+r"(last_feature));
            const bool listed = first + slot < end;
            const int column = listed ? list[first + slot] * PACK : 0;
#pragma unroll
            for (int pass = 0; pass < X_PASSES; pass++)
                values[pass] = load_pack<T, PACK>(x + (row_of(pass) * k + column), listed, true);
#pragma unroll
            for (int pass = 0; pass < WEIGHT_PASSES; pass++) {
                const int8_t *from = weight + (feature_of(pass) * k + column);
                codes[pass] =
                    load_pack<uint32_t, 2>(reinterpret_cast<const uint32_t *>(from), listed, true);
            }
        };
        load();
        float factors[X_PASSES];
#pragma unroll
        for (int pass = 0; pass < X_PASSES; pass++)
            factors[pass] = RowUnit(product.outliers, scales[pass]).units_in(1.0f);
        const auto converted = [&](int pass) -> uint4 {
            if (pass < X_PASSES)
                return outliers_of(values[pass], product.outliers.entry_threshold, factors[pass]);
            const uint32_t *words = codes[pass - X_PASSES].values;
            const WidenedCodes low = widen_codes<T>(words[0]), high = widen_codes<T>(words[1]);
            return {low.low, low.high, high.low, high.high};
        };
#pragma unroll 1
        do {
            uint4 ready[PASSES] = {};
            first += SLOTS;
            if constexpr (LOADS_AHEAD) {
#pragma unroll
                for (int pass = 0; pass < PASSES; pass++) ready[pass] = converted(pass);
                if (first < end) load();
            }
            handoff.begin_writing(parity);
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++)
                packs[pass * LINES + line][slot ^ line % 8] =
                    LOADS_AHEAD ? ready[pass] : converted(pass);
            if (thread == 0) is_last = first >= end;
            handoff.end_writing();
            parity ^= 1;
            if (!LOADS_AHEAD && first < end) load();
        } while (first < end);
    }

    // Adds all of a tile's fillings to a warp group's sums.
    DEVICE void multiply(float (&sums)[TILE_N / 2], int group, uint32_t &parity) {
        const uint64_t a = tile_descriptor(shared_address(packs[group * GROUP_ROWS]));
        const uint64_t b = tile_descriptor(shared_address(packs[TILE_M]));
        bool done;
#pragma unroll 1
        do {
            handoff.begin_reading(parity);
            publish_to_tma(); // here, as in the writers it would wait for their next loads
            done = __any_sync(ALL_LANES, is_last);
            pin_sums(sums);
            wgmma_begin();
#pragma unroll
            for (int at = 0; at < ROW_BYTES; at += MMA_BYTES)
                wgmma<T, false>(sums, a + (at >> 4), b + (at >> 4));
            wgmma_commit();
            wgmma_wait<0>();
            pin_sums(sums);
            handoff.end_reading();
            parity ^= 1;
        } while (!done);
    }

  private:
    static constexpr int THREADS = WARPS * WARP, SLOTS = ROW_BYTES / sizeof(uint4);
    static constexpr int LINES =
        THREADS / SLOTS; // of the panel, that one pass of the threads fills
    static constexpr int X_PASSES = TILE_M / LINES, WEIGHT_PASSES = TILE_N / LINES;
    static constexpr int PASSES = X_PASSES + WEIGHT_PASSES;
    static constexpr bool LOADS_AHEAD = PASSES <= 6; // the registers hold two fillings
    static constexpr int MAX_WORDS = QV_MAX_FLAGGED_COLUMNS / QV_FLAG_WORD_COLUMNS;
    static_assert(MAX_WORDS == 2 * WARP && QV_FLAG_WORD_COLUMNS == WARP * PACK);

    alignas(1024) uint4 packs[TILE_M + TILE_N][SLOTS]; // swizzled, as a stage of the ring is
    uint32_t flags[MAX_WORDS];
    uint16_t list[MAX_WORDS * WARP];
    Handoff handoff;
    bool is_last;

    // Lists the packs that any of the tile's rows has flagged, and returns their number.
    DEVICE int list_packs(const qv_scaled_product &product, int top, int thread) {
        constexpr int BATCH = 2;
        const int lane = thread % WARP, warp = thread / WARP, m = int(product.m);
        const int words = (int(product.k) + QV_FLAG_WORD_COLUMNS - 1) / QV_FLAG_WORD_COLUMNS;
#pragma unroll 1
        for (int first = warp * BATCH; first < words; first += WARPS * BATCH) {
            uint32_t found[BATCH] = {};
#pragma unroll
            for (int i = 0; i < BATCH * TILE_M / WARP; i++) {
                const int word = min(first + i % BATCH, words - 1);
                const int row = min(top + i / BATCH * WARP + lane, m - 1);
                found[i % BATCH] |= product.outliers.pack_flags[word * m + row];
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const uint32_t any = or_over_warp(found[i]);
                if (lane == 0) flags[first + i] = any;
            }
        }
        sync_threads<THREADS>();
        const int low = lane < words ? __popc(flags[lane]) : 0,
                  high = lane + WARP < words ? __popc(flags[lane + WARP]) : 0;
#pragma unroll 1
        for (int word = warp; word < words; word += WARPS) {
            const int before =
                sum_over_warp((lane < word ? low : 0) + (lane + WARP < word ? high : 0));
            const uint32_t bits = flags[word];
            if (bits >> lane & 1)
                list[before + __popc(bits & ((1u << lane) - 1))] = uint16_t(word * WARP + lane);
        }
        const int count = sum_over_warp(low + high);
        sync_threads<THREADS>();
        return count;
    }

    // In the row's unit; the entries that have codes count as 0.
    static DEVICE uint4 outliers_of(const Pack<T, PACK> &pack, float threshold, float factor) {
        Pack<float, PACK> values = to_floats(pack);
#pragma unroll
        for (float &value : values.values)
            value = fabsf(value) >= threshold ? __fmul_rn(value, factor) : 0.0f;
        const Pack<T, PACK> rounded = from_floats<T>(values);
        uint4 words;
        memcpy(&words, &rounded, sizeof words);
        return words;
    }
};
