/* Attention's gradients. A panel of queries goes over tiles of keys for grad_q, and a panel of keys
 * over tiles of queries for grad_k and grad_v. That forms each score twice, but no two tasks add to
 * one row. The two sides mirror each other, so one routine serves both. */
#ifndef QV_CPU_KERNELS_ATTENTION_BACKWARD_H
#define QV_CPU_KERNELS_ATTENTION_BACKWARD_H

#include "kernels/attention/panels.h"

/* One head of a query or of a key. Two of them meet if their ranges of keys overlap. */
typedef struct side_row {
    qv_row_range keys; /* that a query sees; a key has only itself */
    float log_sum;     /* of the softmax, to the base 2; 0 for a key */
    float offset;      /* the dot product of y and grad_y; 0 for a key */
    int64_t row, head;
} side_row;

typedef struct side {
    bool is_keys;
    int64_t count;
    const qv_heads *scored, *mixed; /* q and grad_y, or k and v */
} side;

typedef struct backward_room {
    panel_line weights[QV_KEY_TILE],
        slopes[QV_KEY_TILE]; /* the softmax, and the scores' gradient */
    panel_line log_sum, offset;
    vi begin[PANEL_VECTORS], end[PANEL_VECTORS];
    side_row tile[QV_KEY_TILE];
    vf rest[]; /* two tiles of heads, then the panel's two heads and their two gradients */
} backward_room;

static size_t backward_room_bytes(int64_t head_size) {
    const ptrdiff_t floats = (2 * QV_KEY_TILE + 4 * PANEL_ROWS) * padded_width(head_size);
    return (size_t)qv_round_up((int64_t)(sizeof(backward_room) + (size_t)floats * sizeof(float)),
                               QV_CACHE_LINE);
}

static side side_of(const qv_backward_group *group, bool is_keys) {
    const qv_attention_args *args = &group->args->forward;
    if (is_keys) return (side){true, group->sequence.key_count, &args->k, &args->v};
    return (side){false, group->sequence.query_count * (args->heads / args->kv_heads), &args->q,
                  &group->args->grad_y};
}

static __attribute__((noinline)) side_row row_of(const qv_backward_group *group, side from,
                                                 int64_t index) {
    const qv_attention_args *args = &group->args->forward;
    if (from.is_keys)
        return (side_row){.keys = {(int32_t)index, (int32_t)index + 1},
                          .row = group->sequence.first_key + index,
                          .head = group->kv_head};
    const int64_t heads = args->heads / args->kv_heads, query = index / heads;
    const int64_t row = group->sequence.first_query + query;
    const int64_t head = group->kv_head * heads + index % heads, at = row * args->heads + head;
    return (side_row){qv_visible_keys(args, group->sequence, (int32_t)query),
                      args->log_sum_exp[at] * QV_LOG2_E, group->offsets[at], row, head};
}

static void widen_head(const qv_attention_args *args, const qv_heads *heads, side_row at,
                       float *widened) {
    widen_rows(args->dtype, head_at(heads, args->dtype, at.row, at.head), 0, 1,
               (ptrdiff_t)args->head_size, widened);
}

/* Lanes past the side's last row repeat that row. */
static void fill_panel(const qv_backward_group *group, side own, int64_t first, panel_line *lines) {
    const qv_attention_args *args = &group->args->forward;
    const ptrdiff_t width = padded_width(args->head_size);
    backward_room *room = group->room;
    float *heads = (float *)room->rest;
    memset(lines + 2 * width, 0, 2 * (size_t)width * sizeof *lines);
    for (int index = 0; index < PANEL_ROWS; index++) {
        const side_row at = row_of(group, own, qv_min(first + index, own.count - 1));
        ((float *)room->log_sum)[index] = at.log_sum;
        ((float *)room->offset)[index] = at.offset;
        ((int32_t *)room->begin)[index] = at.keys.begin;
        ((int32_t *)room->end)[index] = at.keys.end;
        widen_head(args, own.scored, at, heads);
        widen_head(args, own.mixed, at, heads + width);
        for (ptrdiff_t i = 0; i < 2 * width; i++) ((float *)lines[i])[index] = heads[i];
    }
}

/* products[row] = the dot products of the tile's row with the panel's heads. */
static __attribute__((noinline)) void multiply_heads(const float *tile, int count, ptrdiff_t width,
                                                     panel_line *heads, panel_line *products) {
    const int vectors = PANEL_VECTORS;
    panel_line sums[LINES];
    for (int row = 0; row < count; row += LINES) {
        multiply(vectors, tile + row * width, width, 1, heads, width, sums);
        EACH_SUM(line, vector) products[row + line][vector] = sums[line][vector];
    }
}

/* totals += the tile's rows, each times its factors. */
static __attribute__((noinline)) void add_rows(const float *tile, int count, ptrdiff_t width,
                                               panel_line *factors, panel_line *totals) {
    const int vectors = PANEL_VECTORS;
    panel_line sums[LINES];
    for (ptrdiff_t i = 0; i < width; i += LINES) {
        multiply(vectors, tile + i, 1, width, factors, count, sums);
        EACH_SUM(line, vector) totals[i + line][vector] += sums[line][vector];
    }
}

/* From the two dot products of each pair to its weight and the gradient of its score. */
static void differentiate_softmax(backward_room *room, int count, float scale) {
    const int vectors = PANEL_VECTORS;
    for (int i = 0; i < count; i++) {
        const side_row *other = &room->tile[i];
        EACH_VECTOR(vector) {
            const vi meets =
                (room->begin[vector] < other->keys.end) & (room->end[vector] > other->keys.begin);
            const vf exponent = room->weights[i][vector] * (scale * QV_LOG2_E) -
                                (room->log_sum[vector] + other->log_sum);
            const vf weight = vf_exp2_negative(vf_min((vf){0}, exponent));
            const vf excess = room->slopes[i][vector] - (room->offset[vector] + other->offset);
            room->weights[i][vector] = vf_keep(meets, weight);
            room->slopes[i][vector] = vf_keep(meets, weight * excess * scale);
        }
    }
}

/* Adds, as sequences may share keys. */
static __attribute__((noinline)) void add_to_heads(const qv_backward_group *group, side own,
                                                   int64_t first, panel_line *totals,
                                                   const qv_heads *grad) {
    const qv_dtype dtype = own.is_keys ? group->key_dtype : group->args->forward.dtype;
    const int64_t size = group->args->forward.head_size;
    float values[QV_MAX_HEAD_SIZE] = {0};
    for (int index = 0; index < qv_min(own.count - first, PANEL_ROWS); index++) {
        const side_row at = row_of(group, own, first + index);
        void *head = head_at(grad, dtype, at.row, at.head);
        for (int64_t i = 0; i < size; i++) values[i] = ((const float *)totals[i])[index];
        for (int64_t i = 0; i < size; i += QV_LANES)
            vf_store_as(dtype, head, i, size - i,
                        vf_load_as(dtype, head, i, size - i) + vf_load(values + i));
    }
}

static void backward_panel(const qv_backward_group *group, bool of_keys, int64_t first) {
    const qv_attention_args *args = &group->args->forward;
    const side own = side_of(group, of_keys), other = side_of(group, !of_keys);
    const ptrdiff_t width = padded_width(args->head_size);
    backward_room *room = group->room;
    float *scored = (float *)room->rest, *mixed = scored + QV_KEY_TILE * width;
    panel_line *lines = (void *)(mixed + QV_KEY_TILE * width), *totals = lines + 2 * width;
    fill_panel(group, own, first, lines);
    const qv_row_range reach = {room->begin[0][0], room->end[PANEL_VECTORS - 1][QV_LANES - 1]};
    for (int64_t start = 0; start < other.count; start += QV_KEY_TILE) {
        const int64_t end = qv_min(start + QV_KEY_TILE, other.count);
        if (row_of(group, other, start).keys.begin >= reach.end) break;
        if (row_of(group, other, end - 1).keys.end <= reach.begin) continue;
        int count = 0;
        for (int64_t index = start; index < end; index++) {
            const side_row at = row_of(group, other, index);
            if (at.keys.begin >= reach.end || at.keys.end <= reach.begin) continue;
            widen_head(args, other.scored, at, scored + count * width);
            widen_head(args, other.mixed, at, mixed + count * width);
            room->tile[count++] = at;
        }
        multiply_heads(scored, count, width, lines, room->weights);
        multiply_heads(mixed, count, width, lines + width, room->slopes);
        differentiate_softmax(room, count, args->scale);
        add_rows(scored, count, width, room->slopes, totals);
        if (of_keys) add_rows(mixed, count, width, room->weights, totals + width);
    }
    add_to_heads(group, own, first, totals, of_keys ? &group->args->grad_k : &group->args->grad_q);
    if (of_keys) add_to_heads(group, own, first, totals + width, &group->args->grad_v);
}

static float output_offset(const qv_attention_backward_args *args, int64_t row, int64_t head) {
    const qv_attention_args *forward = &args->forward;
    const side_row at = {.row = row, .head = head};
    float y[QV_MAX_HEAD_SIZE], grad_y[QV_MAX_HEAD_SIZE];
    widen_head(forward, &forward->y, at, y);
    widen_head(forward, &args->grad_y, at, grad_y);
    vf sum = {0};
    for (int64_t i = 0; i < forward->head_size; i += QV_LANES)
        sum = vf_fma(vf_load(y + i), vf_load(grad_y + i), sum);
    return vf_sum_lanes(sum);
}

#endif
