// The grouped product of codes: the int8 layer's tiles, each with the matrix of its expert.
#include "kernels/experts/tiles.cuh"
#include "kernels/mma/product_tile.cuh"

namespace {

template <class Shape>
using CodeTile = ProductTile<f16, Shape>;

template <class Shape>
__global__ void __launch_bounds__(Shape::THREADS, 1)
    integer_product(const __grid_constant__ qv_grouped_job job, int across) {
    if constexpr (Shape::COMPILES) {
        extern __shared__ __align__(128) uint8_t shared[];
        const qv_grouped_product_args &args = job.args;
        const qv_stack &stack = args.stack;
        let_next_kernel_start();
        wait_for_previous_kernel();
        const ExpertTile found = find_tile<Shape::M>(args.choices, across);
        if (!needs_product<Shape::N>(args, found)) return;

        qv_scaled_product product = {};
        product.n = stack.n;
        product.a = {static_cast<const int8_t *>(args.x), stack.k, job.x_scales};
        product.b = {static_cast<const int8_t *>(stack.values) + found.expert * stack.n * stack.k,
                     stack.k, stack.scales + found.expert * stack.n};
        product.output.y = args.y;
        product.rotated = true;
        const int left = found.across * Shape::N;
        const CodeTile<Shape> tile{
            product,
            *reinterpret_cast<typename CodeTile<Shape>::Shared *>(shared),
            {found.top, left, found.rows, min(Shape::N, int(stack.n) - left)}};
        typename CodeTile<Shape>::Sums sums;
        tile.fetch_factors();
        tile.multiply(sums, {int(stack.k), 0});
        if (args.y_dtype == QV_F16) {
            tile.template write<f16>(sums);
        } else {
            tile.template write<bf16>(sums);
        }
    }
}

template <class Shape>
cudaError_t launch_tiles(const qv_gpu *gpu, const qv_grouped_job &job) {
    const int across = int(ceil_div(job.args.stack.n, Shape::N));
    return launch(gpu,
                  {expert_grid(job.args.choices, Shape::M, across), Shape::THREADS,
                   sizeof(typename CodeTile<Shape>::Shared), true},
                  integer_product<Shape>, job, across);
}

} // namespace

QV_LAUNCHER qv_launch_grouped_ampere_codes(const qv_gpu *gpu, const qv_grouped_job *job) {
    return launch_tiles<MmaShape<128, 256, 64, 4>>(gpu, *job);
}

QV_LAUNCHER qv_launch_grouped_turing_codes(const qv_gpu *gpu, const qv_grouped_job *job) {
    return launch_tiles<MmaShape<128, 128, 64, 2, true>>(gpu, *job);
}
