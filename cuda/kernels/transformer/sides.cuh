// The two sides of attention's backward pass.
//
// A block of queries goes over keys for grad_q, and a block of keys over queries for grad_k and
// grad_v. That forms each score twice, but no two blocks add to one row, so the bits repeat. The
// sides mirror each other: a block's rows are its "own", and those that it goes over the "other".
#pragma once

#include "backend/attention_rule.h"
#include "kernels/gradients.h"
#include "kernels/transformer/heads.cuh"

// The inverse of qv_visible_keys. Neither bound falls as the key rises.
DEVICE qv_row_range queries_that_see(const qv_attention_args &args, qv_sequence sequence,
                                     int32_t key) {
    const int64_t level = int64_t(key) + sequence.query_count - sequence.key_count;
    const int64_t reach = args.window > 0 ? args.window : INT64_C(1) << 32;
    const auto inside = [&](int64_t query) {
        return int32_t(min64(max64(query, 0), sequence.query_count));
    };
    return {inside(level + 1 - (args.causal ? 1 : reach)), inside(level + reach)};
}

DEVICE bool contains(qv_row_range range, uint32_t row) {
    return row - uint32_t(range.begin) < uint32_t(range.end - range.begin);
}

// Some neighbouring rows of one head, whichever sequences have them.
template <bool KEYS>
struct Side {
    static constexpr bool OF_KEYS = KEYS;
    static constexpr int GRADIENTS = KEYS ? 2 : 1;
    const qv_attention_backward_job &job;
    int first_row, head;

    DEVICE const qv_attention_args &args() const { return job.args.forward; }
    DEVICE int64_t all_rows() const { return KEYS ? args().key_rows : args().query_rows; }

    // The product of the two sides' arrays 0 is the scores, and that of their arrays 1 the
    // gradient of the softmax's weights.
    DEVICE const qv_heads &array(bool of_keys, int which) const {
        if (of_keys) return which == 0 ? args().k : args().v;
        return which == 0 ? args().q : job.args.grad_y;
    }

    DEVICE const qv_heads &own(int which) const { return array(KEYS, which); }
    DEVICE const qv_heads &other(int which) const { return array(!KEYS, which); }

    DEVICE const qv_heads &gradient(int which) const {
        return !KEYS ? job.args.grad_q : which == 0 ? job.args.grad_k : job.args.grad_v;
    }

    DEVICE int group() const { return int(uint32_t(args().heads) / uint32_t(args().kv_heads)); }
    DEVICE int other_heads() const { return KEYS ? group() : 1; }
    DEVICE int first_other_head() const { return KEYS ? head * group() : head / group(); }

    DEVICE qv_sequence_span span() const {
        return (KEYS ? job.key_spans : job.query_spans)[first_row / QV_SPAN_ROWS];
    }

    DEVICE const float *row_term(int which, int64_t query_row, int query_head) const {
        return job.row_terms + (which * args().heads + query_head) * args().query_rows + query_row;
    }

    static DEVICE int first_own(qv_sequence of) { return KEYS ? of.first_key : of.first_query; }
    static DEVICE int first_other(qv_sequence of) { return KEYS ? of.first_query : of.first_key; }

    // Which of the first `rows` own rows the sequence has.
    DEVICE qv_row_range rows_in(qv_sequence sequence, int rows) const {
        if (sequence.query_count == 0 || sequence.key_count == 0) return {0, 0};
        const int begin = first_own(sequence) - first_row;
        const int end = begin + (KEYS ? sequence.key_count : sequence.query_count);
        return {min(max(begin, 0), rows), min(max(end, 0), rows)};
    }

    // The other rows, counted from the sequence's first, that one of those meets.
    DEVICE qv_row_range met_by(qv_sequence sequence, int row) const {
        const int index = first_row - first_own(sequence) + row;
        return KEYS ? queries_that_see(args(), sequence, index)
                    : qv_visible_keys(&args(), sequence, index);
    }
};

// Calls body(side) for this thread block's ROWS rows. The longest work starts first: keys before
// queries, and as a causal mask has it, the first keys and the last queries.
template <int ROWS, class Body>
DEVICE void with_side(const qv_attention_backward_job &job, Body body) {
    static_assert(QV_SPAN_ROWS % ROWS == 0);
    const qv_attention_args &args = job.args.forward;
    const uint32_t heads = uint32_t(args.heads), kv_heads = uint32_t(args.kv_heads);
    if (blockIdx.x < ceil_div(args.key_rows, ROWS) * kv_heads) {
        body(Side<true>{job, int(blockIdx.x / kv_heads * ROWS), int(blockIdx.x % kv_heads)});
    } else {
        const uint32_t from_end = gridDim.x - 1 - blockIdx.x;
        body(Side<false>{job, int(from_end / heads * ROWS), int(from_end % heads)});
    }
}

inline cudaError_t launch_sides(const qv_gpu *gpu, const qv_attention_backward_job &job,
                                int block_rows, int threads, size_t shared_bytes,
                                void (*kernel)(qv_attention_backward_job)) {
    const qv_attention_args &args = job.args.forward;
    const int64_t blocks = ceil_div(args.key_rows, block_rows) * args.kv_heads +
                           ceil_div(args.query_rows, block_rows) * args.heads;
    if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
    return launch(gpu, {unsigned(blocks), threads, shared_bytes, true}, kernel, job);
}
