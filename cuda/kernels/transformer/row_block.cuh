// A thread block's rows of a prompt, and a warp's 16 of them in the tensor cores' layout.
#pragma once

#include "kernels/transformer/softmax.cuh"

template <int ROWS>
struct RowBlock {
    const qv_attention_args &args;
    qv_sequence sequence;
    uint32_t kv_head, group;
    int rows = 0; // 0: the block has nothing to do
    int first_query;
    uint32_t first_head;   // within the group
    qv_row_range any, all; // the keys that some row sees, and that all do

    // A sequence's last blocks come first, as they see the most keys.
    DEVICE explicit RowBlock(const qv_prompt_job &job, uint32_t index = blockIdx.x)
        : args(job.args) {
        const uint32_t number = index / uint32_t(args.kv_heads), most = uint32_t(job.most_blocks);
        const uint32_t sequences = uint32_t(args.sequence_count);
        const qv_block_place place =
            job.places ? job.places[number]
            : job.longest_first
                ? qv_block_place{int32_t(number % sequences), int32_t(number / sequences)}
                : qv_block_place{int32_t(number / most), int32_t(number % most)};
        if (place.sequence < 0) return;
        sequence = qv_sequence_at(&args, place.sequence);
        kv_head = index % uint32_t(args.kv_heads);
        group = uint32_t(args.heads) / uint32_t(args.kv_heads);
        const int64_t count = int64_t(sequence.query_count) * group;
        const int64_t first = (ceil_div(count, ROWS) - 1 - place.from_end) * ROWS;
        if (sequence.query_count < 2 || first < 0) return;
        rows = int(min64(count - first, ROWS));
        first_query = int(first / group);
        first_head = uint32_t(first - int64_t(first_query) * group);
        const qv_row_range top = qv_visible_keys(&args, sequence, first_query);
        const qv_row_range bottom = qv_visible_keys(&args, sequence, query_of(rows - 1));
        any = {top.begin, bottom.end};
        all = {bottom.begin, top.end};
    }

    // Rows past the last repeat it.
    DEVICE int query_of(int row) const {
        return first_query + int((first_head + min(row, rows - 1)) / group);
    }

    DEVICE int64_t head_of(int row) const {
        return kv_head * group + (first_head + min(row, rows - 1)) % group;
    }

    template <class T>
    DEVICE const T *q_of(int row) const {
        return head_at<T>(args.q, sequence.first_query + query_of(row), head_of(row));
    }

    // Tiles start at multiples of their size, so a row's bits don't depend on its block.
    template <int KEYS>
    DEVICE int first_key() const {
        return any.begin / KEYS * KEYS;
    }

    template <int KEYS>
    DEVICE int tiles() const {
        return any.end > any.begin ? (any.end - 1) / KEYS - any.begin / KEYS + 1 : 0;
    }

    // Other keys count as zeros: what lies there may be anything.
    DEVICE bool needs(int key) const {
        return uint32_t(key - any.begin) < uint32_t(any.end - any.begin);
    }
};

inline dim3 row_block_grid(const qv_prompt_job &job) {
    return unsigned(job.blocks * job.args.kv_heads);
}

// Heads are padded with zeros to WIDTH. A lane has parts of rows lane / 4 + 8 h, for h = 0 and 1.
template <class T, int WIDTH, int KEYS, int ROWS>
struct WarpRows {
    static constexpr int HEAD_STEPS = WIDTH / 16, KEY_STEPS = KEYS / 16;

    const RowBlock<ROWS> &block;
    int own_row;
    uint32_t q[HEAD_STEPS][4], weights[KEY_STEPS][4];
    float weighted[WIDTH / 2];
    qv_row_range seen[2];
    RowSoftmax softmax[2];
    float fades[2];

    DEVICE WarpRows(const RowBlock<ROWS> &block, int warp)
        : block(block), own_row(16 * warp + threadIdx.x % WARP / 4) {
        // An initializer this large would become a copy, and move the struct out of registers.
#pragma unroll
        for (float &sum : weighted) sum = 0.0f;
#pragma unroll
        for (int h = 0; h < 2; h++)
            seen[h] = qv_visible_keys(&block.args, block.sequence, block.query_of(own_row + 8 * h));
    }

    DEVICE void load_queries() {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const auto *pairs =
                reinterpret_cast<const uint32_t *>(block.template q_of<T>(own_row + 8 * h));
#pragma unroll
            for (int i = 0; i < WIDTH / 8; i++)
                q[i / 2][i % 2 * 2 + h] =
                    8 * i < block.args.head_size ? pairs[4 * i + threadIdx.x % 4] : 0;
        }
    }

    // For the tile that starts at key `first`.
    DEVICE void weigh(float (&scores)[KEYS / 2], int first) {
        if (first < block.all.begin || first > block.all.end - KEYS) {
#pragma unroll
            for (int h = 0; h < 2; h++) hide_columns(scores, h, first, seen[h], -INFINITY);
        }
#pragma unroll
        for (int h = 0; h < 2; h++)
            fades[h] = softmax[h].weigh(scores, h, block.args.scale * QV_LOG2_E);
    }

    // After `weigh`, readies both operands of weighted += weights values.
    template <class Weight = T>
    DEVICE void take_weights(const float (&scores)[KEYS / 2]) {
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++)
            weights[i / 4][i % 4] = pack_pair<Weight>(scores[2 * i], scores[2 * i + 1]);
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++) weighted[i] *= fades[i / 2 % 2];
    }

    DEVICE void write(bool y_is_aligned) const {
        const qv_attention_args &args = block.args;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const int own = own_row + 8 * h;
            const int64_t row = block.sequence.first_query + block.query_of(own),
                          head = block.head_of(own);
            const float total = softmax[h].total(), factor = inverse_of_total(total);
#pragma unroll
            for (int i = 0; i < WIDTH / 32; i++) {
                const Pack<T, 8> pack = gather_pack<T>(weighted, h, i, factor);
                const int element = 32 * i + threadIdx.x % 4 * 8;
                if (own < block.rows && element < args.head_size)
                    store_pack(head_at<T>(args.y, row, head) + element, pack, 8, y_is_aligned);
            }
            if (own < block.rows && threadIdx.x % 4 == 0)
                write_log_sum_exp(args, row, head, softmax[h].largest, total);
        }
    }
};
