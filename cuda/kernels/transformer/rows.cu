// Addition, RMSNorm, LayerNorm and pooling.
#include "backend/attention_rule.h"
#include "backend/norm_rule.h"
#include "kernels/common/reduce.cuh"
#include "kernels/transformer.h"
#include "kernels/transformer/packs.cuh"

namespace {

constexpr int MOST_THREADS = 1024, NORM_THREADS = 512, HELD_PACKS = 4;

template <class T>
DEVICE Pack<T, PACK> sum_of(const Pack<T, PACK> &a, const Pack<T, PACK> &b) {
    Floats sum = to_floats(a);
    const Floats other = to_floats(b);
#pragma unroll
    for (int i = 0; i < PACK; i++) sum.values[i] += other.values[i];
    return from_floats<T>(sum);
}

template <class T>
__global__ void __launch_bounds__(MAP_THREADS) add(const qv_add_args args, bool whole) {
    const T *a = static_cast<const T *>(args.a), *b = static_cast<const T *>(args.b);
    const int64_t width = args.period;
    let_next_kernel_start();
    map_packs(
        args.count / width, width,
        [&](int64_t row, int64_t column) {
            return sum_of(load_pack<T, PACK>(a + row * width + column, width - column, whole),
                          load_pack<T, PACK>(b + column, width - column, whole));
        },
        [&](int64_t row, int64_t column, const Pack<T, PACK> &sum) {
            store_pack(static_cast<T *>(args.y) + row * width + column, sum, width - column, whole);
        });
}

// A block's row. Each thread holds its first packs in registers; any further ones wait in y.
template <class T>
struct NormRow {
    const qv_norm_args &args;
    bool whole;
    T *y;
    Pack<T, PACK> held[HELD_PACKS];

    static DEVICE uint32_t column_of(int pack) { return (threadIdx.x + pack * blockDim.x) * PACK; }

    DEVICE void read(int64_t first) {
        const auto load = [&](int64_t column) {
            const int64_t at = first + column, left = args.columns - column;
            const auto x = load_pack<T, PACK>(static_cast<const T *>(args.x) + at, left, whole);
            if (!args.residual) return x;
            return sum_of(
                x, load_pack<T, PACK>(static_cast<const T *>(args.residual) + at, left, whole));
        };
        const auto keep = [&](int64_t column, const Pack<T, PACK> &sum) {
            if (args.sum)
                store_pack(static_cast<T *>(args.sum) + first + column, sum, args.columns - column,
                           whole);
        };
#pragma unroll
        for (int i = 0; i < HELD_PACKS; i++) held[i] = load(column_of(i));
#pragma unroll
        for (int i = 0; i < HELD_PACKS; i++) keep(column_of(i), held[i]);
#pragma unroll 1
        for (int64_t column = column_of(HELD_PACKS); column < args.columns;
             column += blockDim.x * PACK) {
            const Pack<T, PACK> sum = load(column);
            keep(column, sum);
            store_pack(y + column, sum, args.columns - column, whole);
        }
    }

    template <class Body>
    DEVICE void for_each_pack(Body body) const {
#pragma unroll
        for (int i = 0; i < HELD_PACKS; i++) {
            if (column_of(i) < args.columns) body(column_of(i), to_floats(held[i]));
        }
#pragma unroll 1
        for (int64_t column = column_of(HELD_PACKS); column < args.columns;
             column += blockDim.x * PACK)
            body(column, to_floats(load_pack<T, PACK>(y + column, args.columns - column, whole)));
    }

    // The sum of term(value * unit - mean).
    template <class Term>
    DEVICE float sum(float unit, float mean, Term term) const {
        float own = 0.0f;
        for_each_pack([&](int64_t column, const Floats &values) {
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                if (whole || i < args.columns - column)
                    own += term(fmaf(values.values[i], unit, -mean));
            }
        });
        return reduce_block(own, Sum{});
    }

    DEVICE qv_row_norm measure() const {
        const auto plain = [](float value) { return value; };
        const auto square = [](float value) { return value * value; };
        const float count = float(args.columns);
        for (float unit = 1.0f;; unit = QV_NORM_SHRINK) {
            const float mean = args.centered ? sum(unit, 0.0f, plain) / count : 0.0f;
            const float excess = args.centered ? sum(unit, mean, plain) : 0.0f;
            const float squares = sum(unit, mean, square);
            if (squares <= FLT_MAX || unit != 1.0f)
                return qv_row_norm_from(unit, mean, excess, squares, count, args.epsilon);
        }
    }

    DEVICE void write() const {
        const qv_row_norm norm = measure();
        for_each_pack([&](int64_t column, Floats values) {
            const Floats weight =
                load_vector(args.weight, args.weight_dtype, column, args.columns, whole, 1.0f);
            const Floats bias =
                load_vector(args.bias, args.weight_dtype, column, args.columns, whole, 0.0f);
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                const float centered =
                    fmaf(values.values[i], norm.unit, -norm.mean) - norm.correction;
                values.values[i] = fmaf(centered * norm.factor, weight.values[i], bias.values[i]);
            }
            store_pack(y + column, from_floats<T>(values), args.columns - column, whole);
        });
    }
};

template <class T, bool WHOLE>
__global__ void __launch_bounds__(NORM_THREADS, 2) norm(const __grid_constant__ qv_norm_args args) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    for (int64_t index = blockIdx.x; index < args.rows; index += gridDim.x) {
        NormRow<T> row{args, WHOLE, static_cast<T *>(args.y) + index * args.columns, {}};
        row.read(index * args.columns);
        row.write();
    }
}

DEVICE double pool_column(const qv_pool_args &args, qv_row_range rows, int64_t column) {
    if (rows.begin == rows.end) return rows.begin < 0 ? quiet_nan() : 0.0f;
    double sum = 0.0;
    float largest = -INFINITY;
#pragma unroll 8
    for (int64_t row = rows.begin; row < rows.end; row++) {
        const float value = load_float(args.x, args.dtype, row * args.columns + column);
        sum += value;
        if (value > largest || value != value) largest = value;
    }
    return args.pooling == QV_POOLING_MEAN ? sum / (rows.end - rows.begin) : largest;
}

// Blocks share a row of y along the grid's y, unless it is to be normalized.
__global__ void __launch_bounds__(MOST_THREADS) pool(const __grid_constant__ qv_pool_args args) {
    const int64_t first = blockIdx.y * blockDim.x + threadIdx.x, step = gridDim.y * blockDim.x;
    let_next_kernel_start();
    wait_for_previous_kernel();
    for (int64_t index = blockIdx.x; index < args.sequence_count; index += gridDim.x) {
        const qv_row_range rows = qv_pooled_rows(&args, index);
        const double held = first < args.columns ? pool_column(args, rows, first) : 0.0;
        const auto pooled = [&](int64_t column) {
            return column == first ? held : pool_column(args, rows, column);
        };
        double length = 1.0;
        if (args.normalize) {
            double squares = 0.0;
            for (int64_t column = first; column < args.columns; column += step) {
                const double value = pooled(column);
                squares += value * value;
            }
            length = sqrt(reduce_block(squares, Sum{}));
            if (length < QV_LEAST_POOLED_LENGTH) length = QV_LEAST_POOLED_LENGTH;
        }
        for (int64_t column = first; column < args.columns; column += step) {
            store_float(args.y, args.y_dtype, index * args.columns + column,
                        float(pooled(column) / length));
        }
    }
}

int threads_for(int64_t items) {
    return int(min64(round_up(items, WARP), MOST_THREADS));
}

} // namespace

QV_LAUNCHER qv_launch_add(const qv_gpu *gpu, const qv_add_args *args) {
    return with_float_type(args->dtype, [&](auto type) {
        return launch(gpu, map_launch(args->count / args->period, args->period),
                      add<decltype(type)>, *args,
                      packs_are_whole(args->period, args->a, args->b, args->y));
    });
}

QV_LAUNCHER qv_launch_norm(const qv_gpu *gpu, const qv_norm_args *args) {
    const Launch shape{strided_grid(args->rows),
                       min(threads_for(ceil_div(args->columns, HELD_PACKS * PACK)), NORM_THREADS),
                       0, true};
    const bool whole = packs_are_whole(args->columns, args->x, args->residual, args->weight,
                                       args->bias, args->y, args->sum);
    return with_float_type(args->dtype, [&](auto type) {
        using T = decltype(type);
        return launch(gpu, shape, whole ? norm<T, true> : norm<T, false>, *args);
    });
}

QV_LAUNCHER qv_launch_pool(const qv_gpu *gpu, const qv_pool_args *args) {
    const int64_t sharers = args->normalize ? 1 : min64(ceil_div(args->columns, MOST_THREADS), 64);
    const dim3 grid(strided_grid(args->sequence_count), unsigned(sharers));
    return launch(gpu, {grid, threads_for(args->columns), 0, true}, pool, *args);
}
