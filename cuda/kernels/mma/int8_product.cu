// The int8 product on mma.sync, in one kernel.
#include "kernels/mma/launchers.h"
#include "kernels/mma/product_tile.cuh"

namespace {

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::THREADS, 1)
    int8_product(const __grid_constant__ qv_scaled_product product, const qv_mma_plan plan) {
    if constexpr (Shape::COMPILES) {
        using Tile = ProductTile<T, Shape>;
        extern __shared__ __align__(128) uint8_t shared[];
        const Tile tile{product, *reinterpret_cast<typename Tile::Shared *>(shared),
                        Shape::tile(blockIdx.x, int(product.m), int(product.n))};
        typename Tile::Sums sums;
        tile.multiply(sums, depths_of(product),
                      [&] { tile.fetch_factors(Shape::TURING ? plan.narrowing_units : nullptr); });
        if (gridDim.y > 1 && !tile.join_shares(sums, plan.partial_sums)) return;
        if constexpr (Shape::TURING) {
            if (product.dtype == QV_BF16) return tile.template write<bf16>(sums);
        }
        tile.write(sums);
    }
}

// Launches the first of the shapes that has the plan's tile.
template <class T, class Shape, class... Others>
cudaError_t launch_shape(const qv_gpu *gpu, const qv_scaled_product &product,
                         const qv_mma_plan &plan) {
    constexpr size_t BYTES = sizeof(typename ProductTile<T, Shape>::Shared);
    static_assert(BYTES <= (Shape::TURING ? 64 : 99) * 1024, "the least that such a GPU has");
    if (plan.tile_m == Shape::M && plan.tile_n == Shape::N) {
        return launch(gpu, {dim3(plan.tiles, plan.shares), Shape::THREADS, BYTES},
                      int8_product<T, Shape>, product, plan);
    }
    if constexpr (sizeof...(Others) > 0) return launch_shape<T, Others...>(gpu, product, plan);
    return cudaErrorInvalidConfiguration;
}

} // namespace

QV_LAUNCHER qv_launch_ampere_product(const qv_gpu *gpu, const qv_scaled_product *product,
                                     const qv_mma_plan *plan) {
    return with_16_bit_type(product->dtype, [&](auto type) {
        return launch_shape<decltype(type), MmaShape<128, 256, 64, 4>, MmaShape<128, 128, 128, 3>,
                            MmaShape<64, 128, 128, 4>>(gpu, *product, *plan);
    });
}

QV_LAUNCHER qv_launch_turing_product(const qv_gpu *gpu, const qv_scaled_product *product,
                                     const qv_mma_plan *plan) {
    return launch_shape<f16, MmaShape<128, 256, 64, 2, true>, MmaShape<128, 128, 64, 2, true>,
                        MmaShape<64, 128, 128, 2, true>>(gpu, *product, *plan);
}
