// The paper's rule for outliers, with the columns chosen among the rows of each expert. Gathering
// those columns would copy most of a stack, so x is rounded in its own type instead.
#include "kernels/common/int8_codes.cuh"
#include "kernels/common/map_packs.cuh"
#include "kernels/experts/tiles.cuh"

namespace {

constexpr int WARPS = 16, ROWS = QV_LONGEST_RUN, COLUMNS = WARP * PACK;

template <class T>
__global__ void __launch_bounds__(WARPS *WARP)
    round_inliers(const __grid_constant__ qv_grouped_product_args args, const float *scales,
                  T *rounded) {
    __shared__ uint32_t outliers[WARP]; // for each lane, a bit for each of its columns
    const int64_t k = args.stack.k;
    const int lane = threadIdx.x % WARP;
    const bool whole = packs_are_whole(k, args.x, rounded);
    let_next_kernel_start();
    wait_for_previous_kernel();
    const ExpertTile tile = find_tile<ROWS>(args.choices, int(ceil_div(k, COLUMNS)));
    if (tile.rows == 0 || tile.expert == args.choices.experts) return;
    const int64_t column = int64_t(tile.across) * COLUMNS + lane * PACK;
    const auto for_each_row = [&](auto body) {
        for (int line = threadIdx.x / WARP; line < tile.rows; line += WARPS) {
            const int source = source_row(args, tile.top + line);
            const T *x = static_cast<const T *>(args.x) + source * k + column;
            body(tile.top + line, scales[source],
                 to_floats(load_pack<T, PACK>(x, k - column, whole)));
        }
    };

    if (threadIdx.x < WARP) outliers[lane] = 0;
    __syncthreads();
    const uint32_t limit = outlier_limit(args.options.threshold);
    uint32_t found = 0;
    for_each_row([&](int, float scale, const Pack<float, PACK> &x) {
#pragma unroll
        for (int i = 0; i < PACK; i++)
            found |= uint32_t(!isnan(scale) && is_outlier(magnitude_bits(x.values[i]), limit)) << i;
    });
    if (found) atomicOr(&outliers[lane], found);
    __syncthreads();
    found = outliers[lane];
    for_each_row([&](int row, float scale, Pack<float, PACK> x) {
        const float per_unit = codes_per_unit(scale), step = code_step(scale);
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            if (!(found >> i & 1)) x.values[i] = float_code(x.values[i], per_unit) * step;
        }
        store_pack(rounded + row * k + column, from_floats<T>(x), k - column, whole);
    });
}

} // namespace

QV_LAUNCHER qv_launch_round_inliers(const qv_gpu *gpu, const qv_grouped_product_args *args,
                                    const float *scales, void *rounded) {
    const dim3 grid = expert_grid(args->choices, ROWS, ceil_div(args->stack.k, COLUMNS));
    return with_float_type(args->x_dtype, [&](auto type) {
        using T = decltype(type);
        return launch(gpu, {grid, WARPS * WARP, 0, true}, round_inliers<T>, *args, scales,
                      static_cast<T *>(rounded));
    });
}
