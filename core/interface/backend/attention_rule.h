/* Which rows a sequence has and which keys a query sees, for both back ends. */
#ifndef QV_BACKEND_ATTENTION_RULE_H
#define QV_BACKEND_ATTENTION_RULE_H

#include <math.h>

#include "backend/host_device.h"
#include "backend/transformer_args.h"

/* Kernels keep scores in units of ln 2, where the exponential is cheapest. */
#define QV_LOG2_E 1.44269504f
#define QV_LN_2 0.693147181f

/* What RoPE stores as f16 in place of `value`. An infinite query or key could make a score
 * -infinity, which would hide that key and leave no trace; a NaN shows in every row that it
 * touches. 65,520 is the least that rounds to infinity. */
QV_HOST_DEVICE float qv_f16_or_nan(float value) {
    return fabsf(value) < 65520.0f ? value : NAN;
}

QV_HOST_DEVICE bool qv_rows_fit(int32_t first, int32_t count, int64_t rows) {
    return first >= 0 && count >= 0 && (int64_t)first + count <= rows;
}

/* Sequence number `index`; one that is to be skipped has no queries. */
QV_HOST_DEVICE qv_sequence qv_sequence_at(const qv_attention_args *args, int64_t index) {
    const qv_sequence none = {0, 0, 0, 0};
    if (!args->sequences) {
        const qv_sequence even = {(int32_t)(index * args->max_queries), (int32_t)args->max_queries,
                                  (int32_t)(index * args->max_keys), (int32_t)args->max_keys};
        return even;
    }
    const qv_sequence given = args->sequences[index];
    const bool fits = qv_rows_fit(given.first_query, given.query_count, args->query_rows) &&
                      qv_rows_fit(given.first_key, given.key_count, args->key_rows) &&
                      given.query_count <= args->max_queries && given.key_count <= args->max_keys;
    return fits ? given : none;
}

QV_HOST_DEVICE bool qv_may_share_keys(const qv_attention_args *args) {
    return args->sequences && args->sequence_count > 1 && args->key_rows > 0 && args->kv_heads > 0;
}

/* From `begin` up to `end`, which is no less. */
typedef struct qv_row_range {
    int32_t begin, end;
} qv_row_range;

/* Queries and keys count from the sequence's first. Neither bound falls as the query rises. */
QV_HOST_DEVICE qv_row_range qv_visible_keys(const qv_attention_args *args, qv_sequence sequence,
                                            int32_t query) {
    const int64_t position = (int64_t)sequence.key_count - sequence.query_count + query;
    const int64_t reach = args->window > 0 ? args->window : INT64_C(1) << 32;
    const int64_t begin = position + 1 - reach, end = position + (args->causal ? 1 : reach);
    const qv_row_range keys = {(int32_t)(begin < 0 ? 0 : begin),
                               (int32_t)(end < 0                    ? 0
                                         : end > sequence.key_count ? sequence.key_count
                                                                    : end)};
    return keys;
}

/* The rows that make row `index` of a pooling; `begin` is -1 if the sequence reaches outside. */
QV_HOST_DEVICE qv_row_range qv_pooled_rows(const qv_pool_args *args, int64_t index) {
    const qv_row_range outside = {-1, -1};
    const int32_t count = args->sequences ? args->sequences[index].query_count
                                          : (int32_t)(args->rows / args->sequence_count);
    const int32_t first =
        args->sequences ? args->sequences[index].first_query : (int32_t)(index * count);
    if (!qv_rows_fit(first, count, args->rows)) return outside;
    qv_row_range rows = {first, first + count};
    if (count > 0 && args->pooling == QV_POOLING_FIRST) rows.end = rows.begin + 1;
    if (count > 0 && args->pooling == QV_POOLING_LAST) rows.begin = rows.end - 1;
    return rows;
}

#define QV_LEAST_POOLED_LENGTH 1e-12

#endif
