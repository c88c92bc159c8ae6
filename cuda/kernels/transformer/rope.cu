// The norms of q and k, their rotation, and the write of k and v to the cache; and the way back.
//
// A block takes some heads of one row. A few neighbouring lanes share a head, PACK pairs each;
// elements past the turned ones count as pairs too.
#include "backend/attention_rule.h"
#include "backend/norm_rule.h"
#include "kernels/gradients.h"
#include "kernels/transformer/heads.cuh"
#include "kernels/transformer/packs.cuh"

namespace {

constexpr int THREADS = QV_MAX_HEAD_SIZE / 2;

struct Job {
    qv_rope_args args;
    qv_heads x;     // as in qv_rope_backward_args
    int lane_bits;  // a head has 2^lane_bits lanes
    int row_blocks; // how many blocks share a row
};

DEVICE float sum_over_head(float value, int lane_bits) {
    for (int bit = 0; bit < lane_bits; bit++) value += __shfl_xor_sync(ALL_LANES, value, 1 << bit);
    return value;
}

// A row's cosines and sines, in shared memory.
struct Rotation {
    Floats cos[THREADS / PACK], sin[THREADS / PACK];

    // A pair for each thread. A `direction` of -1 turns back.
    DEVICE void find(const qv_rope_args &args, float angle, float direction) {
        if (threadIdx.x >= args.pairs) return;
        // Whole turns come off in f64, so a late position loses no accuracy.
        const double turns = __dmul_rn(angle, 0.15915494309189535);
        float sine, cosine;
        sincospif(2 * float(turns - rint(turns)), &sine, &cosine);
        cos[threadIdx.x / PACK].values[threadIdx.x % PACK] = cosine * args.factor;
        sin[threadIdx.x / PACK].values[threadIdx.x % PACK] = sine * args.factor * direction;
    }
};

// With WHOLE, all pairs are turned, their halves lie apart, and packs are aligned and full.
template <bool WHOLE>
struct Pairs {
    const qv_rope_args &args;
    int first;
    Floats halves[2];

    DEVICE int place(int half, int i) const {
        const int pair = first + i, pairs = int(args.pairs);
        return WHOLE || (pair < pairs && !args.interleaved) ? pair + half * pairs : 2 * pair + half;
    }

    DEVICE bool holds(int half, int i) const {
        return WHOLE ? first < args.pairs : place(half, i) < args.head_size;
    }

    template <class T>
    DEVICE void load(const T *head) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if constexpr (WHOLE) {
                halves[half] =
                    to_floats(load_pack<T, PACK>(head + place(half, 0), holds(0, 0), true));
            } else {
#pragma unroll
                for (int i = 0; i < PACK; i++)
                    halves[half].values[i] = holds(half, i) ? to_float(head[place(half, i)]) : 0.0f;
            }
        }
    }

    template <class T>
    DEVICE void store(T *head) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Floats values = halves[half];
#pragma unroll
            for (float &value : values.values)
                value = std::is_same_v<T, f16> ? qv_f16_or_nan(value) : value;
            const Pack<T, PACK> rounded = from_floats<T>(values);
            if constexpr (WHOLE) {
                store_pack(head + place(half, 0), rounded, holds(0, 0), true);
            } else {
#pragma unroll
                for (int i = 0; i < PACK; i++)
                    if (holds(half, i)) head[place(half, i)] = rounded.values[i];
            }
        }
    }

    DEVICE float sum_squares(float unit, int lane_bits) const {
        float sum = 0.0f;
#pragma unroll
        for (int i = 0; i < 2 * PACK; i++) {
            const float value = halves[i / PACK].values[i % PACK] * unit;
            sum = fmaf(value, value, sum);
        }
        return sum_over_head(sum, lane_bits);
    }

    DEVICE float &at(int i) { return halves[i / PACK].values[i % PACK]; }

    DEVICE Pairs gains_in(const void *weight) const {
        Pairs gains{args, first, {}};
        if (weight && args.norm_dtype == QV_F32) gains.load(static_cast<const float *>(weight));
        if (weight && args.norm_dtype == QV_F16) gains.load(static_cast<const f16 *>(weight));
        if (weight && args.norm_dtype == QV_BF16) gains.load(static_cast<const bf16 *>(weight));
        return gains;
    }

    DEVICE qv_row_norm measure(int lane_bits) const {
        const float squares = sum_squares(1.0f, lane_bits);
        const float shrunk = sum_squares(QV_NORM_SHRINK, lane_bits);
        const bool fits = squares <= FLT_MAX;
        return qv_row_norm_from(fits ? 1.0f : QV_NORM_SHRINK, 0.0f, 0.0f, fits ? squares : shrunk,
                                float(args.head_size), args.epsilon);
    }

    // By all lanes, also those whose head has no weight.
    DEVICE void normalize(const void *weight, int lane_bits) {
        Pairs gains = gains_in(weight);
        const qv_row_norm norm = measure(lane_bits);
        if (!weight) return;
#pragma unroll
        for (int i = 0; i < 2 * PACK; i++) at(i) = at(i) * norm.unit * norm.factor * gains.at(i);
    }

    // From the gradient of x's norm to that of x. By all lanes.
    DEVICE void normalize_backward(Pairs &x, int lane_bits) {
        Pairs gains = gains_in(args.q_norm);
        const qv_row_norm norm = x.measure(lane_bits);
        float products = 0.0f;
#pragma unroll
        for (int i = 0; i < 2 * PACK; i++) {
            x.at(i) = x.at(i) * norm.unit * norm.factor;
            at(i) = __fmul_rn(at(i), gains.at(i));
            products = fmaf(at(i), x.at(i), products);
        }
        const float mean = sum_over_head(products, lane_bits) / float(args.head_size);
#pragma unroll
        for (int i = 0; i < 2 * PACK; i++)
            at(i) = fmaf(-x.at(i), mean, at(i)) * norm.factor * norm.unit;
    }

    DEVICE void turn(const Rotation &rotation) {
        if (first >= args.pairs) return;
        const Floats cos = rotation.cos[first / PACK], sin = rotation.sin[first / PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const float a = halves[0].values[i], b = halves[1].values[i];
            if (!WHOLE && first + i >= args.pairs) continue;
            halves[0].values[i] = fmaf(a, cos.values[i], -(b * sin.values[i]));
            halves[1].values[i] = fmaf(b, cos.values[i], a * sin.values[i]);
        }
    }
};

template <class T, class Cached, bool WHOLE>
__global__ void __launch_bounds__(THREADS) rope(const __grid_constant__ Job job) {
    __shared__ Rotation rotation;
    const qv_rope_args &args = job.args;
    const int64_t row = blockIdx.x / job.row_blocks;
    const int64_t thread = int64_t(blockIdx.x % job.row_blocks) * THREADS + threadIdx.x;
    const int64_t head = thread >> job.lane_bits, key = head - args.heads,
                  value = key - args.kv_heads;
    const bool is_q = key < 0, is_k = !is_q && value < 0,
               is_v = value >= 0 && value < args.kv_heads;
    Pairs<WHOLE> own{args, int(threadIdx.x & ((1 << job.lane_bits) - 1)) * PACK, {}};
    let_next_kernel_start();
    wait_for_previous_kernel();

    const int64_t slot = is_k || is_v ? args.slots[row] : -1;
    const float position = float(args.positions[row]);
    const float frequency = threadIdx.x < args.pairs ? args.frequencies[threadIdx.x] : 0.0f;
    if (is_q || is_k || is_v) {
        own.load(is_q   ? head_at<T>(args.q, row, head)
                 : is_k ? head_at<T>(args.k, row, key)
                        : head_at<T>(args.v, row, value));
    }
    rotation.find(args, position * frequency, 1.0f);
    if (args.q_norm || args.k_norm)
        own.normalize(is_q ? args.q_norm : is_k ? args.k_norm : nullptr, job.lane_bits);
    __syncthreads();

    if (is_q || is_k) own.turn(rotation);
    if (is_q) {
        own.store(head_at<T>(args.turned_q, row, head));
    } else if (slot >= 0 && slot < args.cache_rows) {
        own.store(is_k ? head_at<Cached>(args.keys, slot, key)
                       : head_at<Cached>(args.values, slot, value));
    }
}

template <class T, bool WHOLE>
__global__ void __launch_bounds__(THREADS) rope_backward(const __grid_constant__ Job job) {
    __shared__ Rotation rotation;
    const qv_rope_args &args = job.args;
    const int64_t row = blockIdx.x / job.row_blocks;
    const int64_t head =
        (int64_t(blockIdx.x % job.row_blocks) * THREADS + threadIdx.x) >> job.lane_bits;
    Pairs<WHOLE> grad{args, int(threadIdx.x & ((1 << job.lane_bits) - 1)) * PACK, {}}, x = grad;
    let_next_kernel_start();
    wait_for_previous_kernel();

    const float position = float(args.positions[row]);
    const float frequency = threadIdx.x < args.pairs ? args.frequencies[threadIdx.x] : 0.0f;
    if (head < args.heads) grad.load(head_at<T>(args.q, row, head));
    if (head < args.heads && args.q_norm) x.load(head_at<T>(job.x, row, head));
    rotation.find(args, position * frequency, -1.0f);
    __syncthreads();

    grad.turn(rotation);
    if (args.q_norm) grad.normalize_backward(x, job.lane_bits);
    if (head < args.heads) grad.store(head_at<T>(args.turned_q, row, head));
}

bool is_whole(const Job &job) {
    const qv_rope_args &args = job.args;
    bool whole = !args.interleaved && 2 * args.pairs == args.head_size &&
                 packs_are_whole(args.pairs, args.q_norm, args.k_norm);
    for (const qv_heads *heads : {&args.q, &args.k, &args.v, &args.turned_q, &job.x})
        whole &= qv_heads_are_aligned(heads, args.dtype);
    return whole && qv_heads_are_aligned(&args.keys, args.cache_dtype) &&
           qv_heads_are_aligned(&args.values, args.cache_dtype);
}

cudaError_t launch_rope(const qv_gpu *gpu, const qv_rope_args &args, qv_heads x,
                        void (*whole_kernel)(Job), void (*any_kernel)(Job)) {
    Job job{args, x, 0, 0};
    while (2 * PACK << job.lane_bits < args.head_size) job.lane_bits++;
    const int64_t row_blocks = ceil_div((args.heads + 2 * args.kv_heads) << job.lane_bits, THREADS);
    if (row_blocks > INT32_MAX / args.rows) return cudaErrorInvalidConfiguration;
    job.row_blocks = int(row_blocks);
    return launch(gpu, {unsigned(args.rows * row_blocks), THREADS, 0, true},
                  is_whole(job) ? whole_kernel : any_kernel, job);
}

} // namespace

QV_LAUNCHER qv_launch_rope(const qv_gpu *gpu, const qv_rope_args *args) {
    if (args->cache_dtype != args->dtype)
        return launch_rope(gpu, *args, {}, rope<float, f16, true>, rope<float, f16, false>);
    return with_float_type(args->dtype, [&](auto type) {
        using T = decltype(type);
        return launch_rope(gpu, *args, {}, rope<T, T, true>, rope<T, T, false>);
    });
}

QV_LAUNCHER qv_launch_rope_backward(const qv_gpu *gpu, const qv_rope_backward_args *args) {
    return with_float_type(args->turn.dtype, [&](auto type) {
        using T = decltype(type);
        return launch_rope(gpu, args->turn, args->x, rope_backward<T, true>,
                           rope_backward<T, false>);
    });
}
