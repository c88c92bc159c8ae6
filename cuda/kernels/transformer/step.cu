// Attention for sequences with a single query, at the speed that the cache can be read.
//
// Each warp takes 16 of every QV_PART_KEYS keys. Warps are joined in order, and then parts are: by
// the block if it has them all, else by a second kernel, with the same bits.
#include "kernels/mma/instructions.cuh"
#include "kernels/transformer/softmax.cuh"

namespace {

constexpr int WARP_KEYS = 16, WARPS = QV_PART_KEYS / WARP_KEYS, THREADS = WARPS * WARP;

struct Item {
    qv_sequence sequence;
    int64_t kv_head, first_head;
    int heads;
};

class Parts {
  public:
    int count;

    DEVICE Parts(const qv_attention_args &args, qv_sequence sequence)
        : keys(qv_visible_keys(&args, sequence, 0)) {
        const uint32_t all = keys.end - keys.begin, unit = QV_PART_KEYS * QV_MOST_PARTS;
        length = max((all + unit - 1) / unit, 1u) * QV_PART_KEYS;
        count = int(all <= unit ? (all + QV_PART_KEYS - 1) / QV_PART_KEYS
                                : (all + length - 1) / length);
    }

    DEVICE qv_row_range operator[](int part) const {
        const uint32_t begin = keys.begin + part * length;
        return {int32_t(begin), int32_t(min(begin + length, uint32_t(keys.end)))};
    }

  private:
    qv_row_range keys;
    uint32_t length;
};

template <class CachedType, int VALUES>
struct PlainWarp {
    using Cached = CachedType;
    static constexpr int HEADS = QV_PLAIN_STEP_HEADS, N = VALUES;
    using Result = Partial<N>;

    static DEVICE void attend(const qv_attention_args &args, const Item &item, qv_row_range keys,
                              float (&results)[HEADS][Partial<N>::FLOATS]) {
        PlainRows<Cached, N> rows;
        Partial<N> partials[HEADS];
#pragma unroll
        for (int i = 0; i < HEADS; i++)
            rows.load(args, item.sequence, i, 0, item.first_head + min(i, item.heads - 1));
        for (int64_t first = keys.begin + threadIdx.x / WARP * WARP_KEYS; first < keys.end;
             first += QV_PART_KEYS) {
            rows.attend(args, item.sequence, item.kv_head,
                        {int32_t(first), int32_t(min64(first + WARP_KEYS, keys.end))}, partials);
        }
#pragma unroll
        for (int i = 0; i < HEADS; i++) partials[i].store(results[i]);
    }
};

// Keys and values go from memory straight into registers, 16 bytes a load. That isn't the MMA's
// order along a head, but any order does as long as q, or the result, follows it. The scores have a
// row for each head; the weighted values are transposed, with a column for each.
template <class T, int WIDTH>
struct MmaWarp {
    using Cached = T;
    using Words = Pack<uint32_t, 4>;
    static constexpr int HEADS = QV_MMA_STEP_HEADS, N = WIDTH / WARP;
    using Result = Partial<N, true>;
    static constexpr int KEY_LOADS = WIDTH / 32, VALUE_LOADS = WIDTH / 64;

    static DEVICE Words load(const T *address, bool wanted) {
        const uint4 words = wanted ? __ldcg(reinterpret_cast<const uint4 *>(address)) : uint4{};
        return {words.x, words.y, words.z, words.w};
    }

    static DEVICE void attend(const qv_attention_args &args, const Item &item, qv_row_range keys,
                              float (&results)[HEADS][Partial<N>::FLOATS]) {
        const int line = threadIdx.x % WARP / 4, place = threadIdx.x % 4,
                  size = int(args.head_size);
        const T *q_head = head_at<T>(args.q, item.sequence.first_query, item.first_head + line);
        Words q[KEY_LOADS];
#pragma unroll
        for (int i = 0; i < KEY_LOADS; i++)
            q[i] =
                load(q_head + 32 * i + 8 * place, line < item.heads && 32 * i + 8 * place < size);
        RowSoftmax softmax;
        float weighted[VALUE_LOADS][4][4] = {};
        for (uint32_t first = keys.begin + threadIdx.x / WARP * WARP_KEYS;
             first < uint32_t(keys.end); first += QV_PART_KEYS) {
            const int left = keys.end - int(first);
            const int64_t row = int64_t(item.sequence.first_key) + first;
            Words k[2][KEY_LOADS], v[4][VALUE_LOADS];
#pragma unroll
            for (int i = 0; i < 2 * KEY_LOADS; i++) {
                const int key = i / KEY_LOADS * 8 + line, element = i % KEY_LOADS * 32 + 8 * place;
                k[i / KEY_LOADS][i % KEY_LOADS] =
                    load(head_at<T>(args.k, row + key, item.kv_head) + element,
                         key < left && element < size);
            }
#pragma unroll
            for (int i = 0; i < 4 * VALUE_LOADS; i++) {
                const int own = i / VALUE_LOADS, key = own / 2 * 8 + 2 * place + own % 2;
                const int element = i % VALUE_LOADS * 64 + 8 * line;
                v[own][i % VALUE_LOADS] =
                    load(head_at<T>(args.v, row + key, item.kv_head) + element,
                         key < left && element < size);
            }
            __syncwarp(); // keeps all loads ahead of the first product, which would wait for one
            float scores[8] = {};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                // The MMA has rows to spare: q's first two words take the upper 8, its others the
                // lower.
                float upper[4] = {}, lower[4] = {};
#pragma unroll
                for (int i = 0; i < KEY_LOADS; i++) {
                    const uint32_t a[4] = {q[i].values[0], q[i].values[2], q[i].values[1],
                                           q[i].values[3]};
                    mma<T>(upper, a, k[half][i].values);
                    mma<T>(lower, a, k[half][i].values + 2);
                }
                scores[4 * half] = upper[0] + lower[2];
                scores[4 * half + 1] = upper[1] + lower[3];
            }
            hide_columns(scores, 0, 0, {0, left}, -INFINITY);
            const float fade = softmax.weigh(scores, 0, args.scale * QV_LOG2_E);
            const float fades[2] = {__shfl_sync(ALL_LANES, fade, 8 * place),
                                    __shfl_sync(ALL_LANES, fade, 8 * place + 4)};
            const uint32_t weights[2] = {pack_pair<T>(scores[0], scores[1]),
                                         pack_pair<T>(scores[4], scores[5])};
#pragma unroll
            for (int i = 0; i < 4 * VALUE_LOADS; i++) {
                uint32_t a[4];
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    a[j] =
                        __byte_perm(v[j / 2 * 2][i / 4].values[i % 4],
                                    v[j / 2 * 2 + 1][i / 4].values[i % 4], j % 2 ? 0x7632 : 0x5410);
                    weighted[i / 4][i % 4][j] *= fades[j % 2];
                }
                mma<T>(weighted[i / 4][i % 4], a, weights);
            }
        }
#pragma unroll
        for (int i = 0; i < 4 * VALUE_LOADS; i++) {
            const int head = i % 2, word = i / 2 % 2 * 2;
            const float (&low)[4] = weighted[i / 4][word], (&high)[4] = weighted[i / 4][word + 1];
            store_pack(&results[2 * place + head][i / 4 * 64 + 8 * line + 2 * word],
                       Pack<float, 4>{low[head], low[head + 2], high[head], high[head + 2]});
        }
        const float total = softmax.total();
        if (place != 0) return;
        results[line][Partial<N>::LARGEST] = softmax.largest;
        results[line][Partial<N>::TOTAL] = total;
    }
};

DEVICE float *partials_of(const qv_step_job &job, int64_t sequence, int64_t head) {
    return job.partials + (sequence * job.args.heads + head) * job.most_parts * QV_PARTIAL_FLOATS;
}

// Asks for the first QV_PART_KEYS keys and values of a part, if there is one.
template <class Cached>
DEVICE void prefetch_part(const qv_attention_args &args, qv_sequence sequence, int64_t kv_head,
                          const Parts &parts, int part) {
    if (part >= parts.count) return;
    const int64_t key = int64_t(parts[part].begin) + threadIdx.x / 2;
    if (key >= parts[part].end) return;
    const Cached *row =
        head_at<Cached>(threadIdx.x % 2 ? args.v : args.k, sequence.first_key + key, kv_head);
#pragma unroll 1
    for (int i = 0; i < int(args.head_size); i += 128 / sizeof(Cached)) prefetch_line(row + i);
}

// While earlier kernels still run. They may yet change the table, which only makes the hint wrong.
template <class Cached>
DEVICE void prefetch_early(const qv_attention_args &args, int64_t index, int64_t kv_head,
                           int part) {
#if __CUDA_ARCH__ >= 900
    if (!args.sequences) return;
    const qv_sequence *entry = args.sequences + index;
    const qv_sequence guess{0, __ldcg(&entry->query_count), __ldcg(&entry->first_key),
                            __ldcg(&entry->key_count)};
    if (guess.query_count == 1 && qv_rows_fit(guess.first_key, guess.key_count, args.key_rows))
        prefetch_part<Cached>(args, guess, kv_head, Parts(args, guess), part);
#endif
}

template <class Result, int HEADS>
DEVICE Result join_warps(const float (&of_warp)[WARPS][HEADS][Result::FLOATS], int head) {
    Result joined;
#pragma unroll
    for (const auto &results : of_warp)
        joined.largest = fmaxf(joined.largest, results[head][Result::LARGEST]);
#pragma unroll
    for (const auto &results : of_warp) {
        const Result own = Result::load(results[head]);
        const float share = power_of_2(own.largest - joined.largest);
        joined.total = fmaf(own.total, share, joined.total);
#pragma unroll
        for (int i = 0; i < Result::LARGEST / WARP; i++)
            joined.weighted[i] = fmaf(own.weighted[i], share, joined.weighted[i]);
    }
    return joined;
}

// Turing's shared memory holds only one of the larger blocks, so one may have all the registers.
#if __CUDA_ARCH__ >= 800
constexpr int BLOCKS_AN_SM = 2;
#else
constexpr int BLOCKS_AN_SM = 1;
#endif

// The grid's x is the item within a sequence, its y the split, and its z strides over sequences.
template <class Warp>
__global__ void __launch_bounds__(THREADS, BLOCKS_AN_SM)
    attend_parts(const __grid_constant__ qv_step_job job) {
    using Result = typename Warp::Result;
    __shared__ __align__(16) float of_warp[WARPS][Warp::HEADS][Result::FLOATS];
    const qv_attention_args &args = job.args;
    const int warp = threadIdx.x / WARP;
    const uint32_t group = uint32_t(args.heads) / uint32_t(args.kv_heads);
    const uint32_t group_items = (group + Warp::HEADS - 1) / Warp::HEADS;
    const uint32_t kv_head = blockIdx.x / group_items,
                   skipped = blockIdx.x % group_items * Warp::HEADS;
    Item item{{}, kv_head, kv_head * group + skipped, min(int(group - skipped), Warp::HEADS)};
    let_next_kernel_start();
    prefetch_early<typename Warp::Cached>(args, blockIdx.z, kv_head, blockIdx.y);
    wait_for_previous_kernel();
    for (uint32_t index = blockIdx.z; index < args.sequence_count; index += gridDim.z) {
        item.sequence = qv_sequence_at(&args, index);
        if (item.sequence.query_count != 1) continue;
        const Parts parts(args, item.sequence);
        Result all;
        for (int part = blockIdx.y; part < parts.count; part += job.splits) {
            Warp::attend(args, item, parts[part], of_warp[warp]);
            __syncthreads();
            if (warp < item.heads) {
                const Result joined = join_warps<Result>(of_warp, warp);
                if (job.splits == 1) {
                    all.add(joined);
                } else {
                    joined.store(partials_of(job, index, item.first_head + warp) +
                                 part * QV_PARTIAL_FLOATS);
                }
            }
            __syncthreads();
        }
        if (job.splits == 1 && warp < item.heads)
            all.write(args, item.sequence.first_query, item.first_head + warp);
    }
}

// A warp for each head. Its first loads don't wait for the table, so some may be of unused scratch.
template <class Result>
__global__ void __launch_bounds__(WARP) join_parts(const __grid_constant__ qv_step_job job) {
    constexpr int AT_ONCE = 8;
    const qv_attention_args &args = job.args;
    const float *partials = partials_of(job, blockIdx.y, blockIdx.x);
    Result all, loaded[AT_ONCE];
    const auto load = [&](int first, int i) {
        if (first + i < job.most_parts)
            loaded[i] = Result::load(partials + (first + i) * QV_PARTIAL_FLOATS);
    };
    let_next_kernel_start();
    wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) load(0, i);
    const qv_sequence sequence = qv_sequence_at(&args, blockIdx.y);
    if (sequence.query_count != 1) return;
    const int count = Parts(args, sequence).count;
#pragma unroll 1
    for (int first = 0; first < count; first += AT_ONCE) {
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (first + i >= count) break;
            all.add(loaded[i]);
            load(first + AT_ONCE, i);
        }
    }
    all.write(args, sequence.first_query, blockIdx.x);
}

template <class Warp>
cudaError_t launch_parts(const qv_gpu *gpu, const qv_step_job &job) {
    const int64_t sequences = job.args.sequence_count, each = job.items / sequences;
    if (sequences > INT32_MAX || job.args.heads > INT32_MAX) return cudaErrorInvalidConfiguration;
    const dim3 grid(unsigned(each), job.splits,
                    unsigned(min64(sequences, ceil_div(8 * gpu->sm_count, each))));
    QV_RETURN_ON_ERROR(launch(gpu, {grid, THREADS, 0, true}, attend_parts<Warp>, job));
    if (job.splits == 1) return cudaSuccess;
    return launch(gpu, {dim3(unsigned(job.args.heads), unsigned(sequences)), WARP, 0, true},
                  join_parts<typename Warp::Result>, job);
}

} // namespace

QV_LAUNCHER qv_launch_step_attention(const qv_gpu *gpu, const qv_step_job *job) {
    if (!job->tensor_cores) {
        return with_plain_sizes(job->args, [&](auto type, auto values) {
            return launch_parts<PlainWarp<decltype(type), values.value>>(gpu, *job);
        });
    }
    return with_16_bit_type(job->args.dtype, [&](auto type) {
        using T = decltype(type);
        return job->args.head_size <= 64 ? launch_parts<MmaWarp<T, 64>>(gpu, *job)
                                         : launch_parts<MmaWarp<T, 128>>(gpu, *job);
    });
}
