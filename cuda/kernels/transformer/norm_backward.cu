// RMSNorm's gradients, a row at a time for each block.
#include "backend/norm_rule.h"
#include "kernels/common/reduce.cuh"
#include "kernels/gradients.h"
#include "kernels/transformer/packs.cuh"

namespace {

constexpr int MOST_THREADS = 512, HELD_PACKS = 2;

// Each thread holds its first packs in registers, and reads any further ones again for each pass.
template <class T, bool WHOLE>
struct GradientRow {
    struct Inputs {
        Pack<T, PACK> s, grad_y, grad_sum;
    };

    const qv_norm_backward_args &args;
    int64_t first;
    Inputs held[HELD_PACKS];

    static DEVICE uint32_t column_of(int pack) { return (threadIdx.x + pack * blockDim.x) * PACK; }

    DEVICE Inputs load(int64_t column) const {
        const auto from = [&](const void *matrix) {
            return load_pack<T, PACK>(static_cast<const T *>(matrix) + first + column,
                                      matrix ? args.columns - column : 0, WHOLE);
        };
        return {from(args.s), from(args.grad_y), from(args.grad_sum)};
    }

    // The block has no loads in flight while it reduces, so it asks for a later block's row.
    DEVICE void prefetch(int rows_ahead) const {
        const auto ask = [&](const void *matrix) {
            prefetch_to_l2(static_cast<const T *>(matrix) + first + rows_ahead * args.columns,
                           uint32_t(min64(args.columns * sizeof(T), 1 << 15)));
        };
        ask(args.s);
        ask(args.grad_y);
        if (args.grad_sum) ask(args.grad_sum);
    }

    template <class Body>
    DEVICE void for_each_pack(Body body) const {
#pragma unroll
        for (int i = 0; i < HELD_PACKS; i++) {
            if (column_of(i) < args.columns) body(column_of(i), held[i]);
        }
#pragma unroll 1
        for (int64_t column = column_of(HELD_PACKS); column < args.columns;
             column += blockDim.x * PACK)
            body(column, load(column));
    }

    DEVICE qv_row_norm measure() const {
        for (float unit = 1.0f;; unit = QV_NORM_SHRINK) {
            float squares = 0.0f;
            for_each_pack([&](int64_t, const Inputs &inputs) {
                const Floats s = to_floats(inputs.s);
#pragma unroll
                for (float value : s.values) squares = fmaf(value * unit, value * unit, squares);
            });
            squares = reduce_block(squares, Sum{});
            if (squares <= FLT_MAX || unit != 1.0f)
                return qv_row_norm_from(unit, 0.0f, 0.0f, squares, float(args.columns),
                                        args.epsilon);
        }
    }

    // `weight_sums` is optional, and is added to unless this is its `first_row`.
    DEVICE void run(float *weight_sums, bool first_row) const {
        const qv_row_norm norm = measure();
        const auto normed = [&](const Inputs &inputs) {
            Floats s = to_floats(inputs.s);
#pragma unroll
            for (float &value : s.values) value = value * norm.unit * norm.factor;
            return s;
        };
        const auto weighted = [&](int64_t column, const Inputs &inputs) {
            Floats g =
                load_vector(args.weight, args.weight_dtype, column, args.columns, WHOLE, 1.0f);
            const Floats grad_y = to_floats(inputs.grad_y);
#pragma unroll
            for (int i = 0; i < PACK; i++) g.values[i] = __fmul_rn(g.values[i], grad_y.values[i]);
            return g;
        };
        float products = 0.0f;
        for_each_pack([&](int64_t column, const Inputs &inputs) {
            const Floats n = normed(inputs), g = weighted(column, inputs);
#pragma unroll
            for (int i = 0; i < PACK; i++) products = fmaf(g.values[i], n.values[i], products);
        });
        const float mean = reduce_block(products, Sum{}) / float(args.columns);
        for_each_pack([&](int64_t column, const Inputs &inputs) {
            const int64_t left = args.columns - column;
            const Floats n = normed(inputs), g = weighted(column, inputs);
            Floats grad = to_floats(inputs.grad_sum);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                grad.values[i] = fmaf(fmaf(-n.values[i], mean, g.values[i]) * norm.factor,
                                      norm.unit, grad.values[i]);
            store_pack(static_cast<T *>(args.grad_s) + first + column, from_floats<T>(grad), left,
                       WHOLE);
            if (!weight_sums) return;
            Floats sums = load_pack<float, PACK>(weight_sums + column, first_row ? 0 : left, WHOLE);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                sums.values[i] =
                    fmaf(to_float(inputs.grad_y.values[i]), n.values[i], sums.values[i]);
            store_pack(weight_sums + column, sums, left, WHOLE);
        });
    }
};

template <class T, bool WHOLE>
__global__ void __launch_bounds__(MOST_THREADS, WHOLE && sizeof(T) == 2 ? 2 : 1)
    norm_backward(const __grid_constant__ qv_norm_backward_args args, float *slab_sums,
                  int rows_ahead) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    for (int64_t index = blockIdx.x; index < args.rows; index += gridDim.x) {
        GradientRow<T, WHOLE> row{args, index * args.columns, {}};
#pragma unroll
        for (int i = 0; i < HELD_PACKS; i++) row.held[i] = row.load(row.column_of(i));
        if (WHOLE && threadIdx.x == 0 && index + rows_ahead < args.rows) row.prefetch(rows_ahead);
        row.run(slab_sums ? slab_sums + blockIdx.x * args.columns : nullptr, index == blockIdx.x);
    }
}

} // namespace

QV_LAUNCHER qv_launch_norm_backward(const qv_gpu *gpu, const qv_norm_backward_args *args,
                                    int64_t slabs, float *slab_sums) {
    const int64_t threads = round_up(ceil_div(args->columns, HELD_PACKS * PACK), WARP);
    const Launch shape{strided_grid(slab_sums ? slabs : args->rows),
                       int(min64(threads, MOST_THREADS)), 0, true};
    const bool whole = packs_are_whole(args->columns, args->grad_y, args->s, args->weight,
                                       args->grad_sum, args->grad_s);
    return with_float_type(args->dtype, [&](auto type) {
        using T = decltype(type);
        return launch(gpu, shape, whole ? norm_backward<T, true> : norm_backward<T, false>, *args,
                      slab_sums, 2 * gpu->sm_count);
    });
}
