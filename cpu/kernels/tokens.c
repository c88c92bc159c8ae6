#include "kernels/tokens.h"

#include "backend/attention_rule.h"
#include "backend/norm_rule.h"
#include "backend/sampling_rule.h"
#include "kernels/kernels.h"
#include "simd/elements.h"
#include "simd/exponential.h"

static void add(qv_dtype dtype, const void *a, const void *b, int64_t count, void *y) {
    intptr_t i = 0;
    for (; dtype == QV_F32 && i + QV_LANES <= (intptr_t)count; i += QV_LANES)
        vf_store((float *)y + i, vf_load((const float *)a + i) + vf_load((const float *)b + i));
    for (; i < count; i += QV_LANES)
        vf_store_as(dtype, y, i, count - i,
                    vf_load_as(dtype, a, i, count - i) + vf_load_as(dtype, b, i, count - i));
}

static __attribute__((noinline)) void convert(qv_dtype from, const void *source, int64_t count,
                                              qv_dtype to, void *destination) {
    intptr_t i = 0;
    for (; from == QV_F32 && to == QV_F32 && i + QV_LANES <= (intptr_t)count; i += QV_LANES)
        vf_store((float *)destination + i, vf_load((const float *)source + i));
    for (; i < count; i += QV_LANES)
        vf_store_as(to, destination, i, count - i, vf_load_as(from, source, i, count - i));
}

typedef struct row_sums {
    float plain, squares;
} row_sums;

/* Of value * unit - mean. Short runs are summed in f32, and the runs in f64. */
static __attribute__((noinline)) row_sums sum_row(const float *values, int64_t count, float unit,
                                                  float mean) {
    enum { RUN = 128 * QV_LANES };
    double plain = 0.0, squares = 0.0;
    for (int64_t start = 0; start < count; start += RUN) {
        const int length = (int)qv_min(count - start, RUN);
        vf run_plain = {0}, run_squares = {0};
        const float *at = values + start, *end = at + length;
        for (; end - at >= QV_LANES; at += QV_LANES) {
            const vf value = vf_load(at) * unit - mean;
            run_plain += value;
            run_squares += value * value;
        }
        if (at < end) {
            const vf value = vf_keep(vi_first_lanes(end - at), vf_load(at) * unit - mean);
            run_plain += value;
            run_squares += value * value;
        }
        plain += vf_sum_lanes(run_plain);
        squares += vf_sum_lanes(run_squares);
    }
    return (row_sums){(float)plain, (float)squares};
}

static qv_row_norm measure(const float *values, int64_t count, bool centered, float epsilon) {
    for (float unit = 1.0f;; unit = QV_NORM_SHRINK) {
        const float mean =
            centered ? sum_row(values, count, unit, 0.0f).plain / (float)count : 0.0f;
        const row_sums sums = sum_row(values, count, unit, mean);
        if (sums.squares <= FLT_MAX || unit != 1.0f)
            return qv_row_norm_from(unit, mean, centered ? sums.plain : 0.0f, sums.squares,
                                    (float)count, epsilon);
    }
}

QV_INLINE vf normalized(qv_row_norm norm, const float *values) {
    return (vf_load(values) * norm.unit - norm.mean - norm.correction) * norm.factor;
}

/* Both rows are whole vectors long, and may be the same. */
static __attribute__((noinline)) void normalize(const float *values, intptr_t count, bool centered,
                                                float epsilon, qv_dtype dtype, const void *weight,
                                                const void *bias, float *results) {
    const qv_row_norm norm = measure(values, count, centered, epsilon);
    const bool usual = dtype == QV_F32 && weight && bias;
    intptr_t i = 0;
    for (; usual && i + QV_LANES <= count; i += QV_LANES)
        vf_store(results + i, normalized(norm, values + i) * vf_load((const float *)weight + i) +
                                  vf_load((const float *)bias + i));
    for (; i < count; i += QV_LANES) {
        vf value = normalized(norm, values + i);
        if (weight) value *= vf_load_as(dtype, weight, i, count - i);
        if (bias) value += vf_load_as(dtype, bias, i, count - i);
        vf_store(results + i, value);
    }
}

static void norm(const qv_norm_args *args, int64_t row, float *room) {
    const qv_dtype dtype = args->dtype;
    const int64_t count = args->columns, first = row * count;
    const bool direct = dtype == QV_F32 && count % QV_LANES == 0;
    const void *x = qv_element(args->x, dtype, first);
    void *y = qv_element(args->y, dtype, first);
    if (args->residual) {
        add(dtype, x, qv_element(args->residual, dtype, first), count, y);
        x = y;
    }
    if (args->sum) convert(dtype, x, count, dtype, qv_element(args->sum, dtype, first));
    if (!direct) convert(dtype, x, count, QV_F32, room);
    normalize(direct ? x : room, (intptr_t)count, args->centered, args->epsilon, args->weight_dtype,
              args->weight, args->bias, direct ? y : room);
    if (!direct) convert(QV_F32, room, count, dtype, y);
}

typedef struct rotation {
    float cos[QV_MAX_HEAD_SIZE / 2], sin[QV_MAX_HEAD_SIZE / 2];
} rotation;

/* Whole turns come off in f64, so a late position loses no accuracy. */
static void find_rotation(const qv_rope_args *args, int32_t position, rotation *turn) {
    static const float sin_series[] = {1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6, 1.0f};
    static const float cos_series[] = {1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1.0f};
    const int pairs = (int)args->pairs;
    float quarters[QV_MAX_HEAD_SIZE / 2 + QV_ROW_SLACK];
    for (int i = 0; i < pairs; i++) {
        const double turns = (double)((float)position * args->frequencies[i]) * 0.15915494309189535;
        quarters[i] = (float)(4 * (turns - (turns + 0x1.8p52 - 0x1.8p52)));
    }
    vf_store(quarters + pairs, (vf){0});
    for (int i = 0; i < pairs; i += QV_LANES) {
        const vi whole = vi_round(vf_load(quarters + i));
        const vf angle = (vf_load(quarters + i) - vf_from_int(whole)) * 1.57079633f;
        const vf sin = vf_polynomial(angle * angle, sin_series, 5) * angle;
        const vf cos = vf_polynomial(angle * angle, cos_series, 5);
        const vi odd = (whole & 1) != 0;
        const vf factor =
            vf_select((whole & 2) != 0, vf_splat(-args->factor), vf_splat(args->factor));
        vf_store(turn->cos + i, vf_select(odd, -sin, cos) * factor);
        vf_store(turn->sin + i, vf_select(odd, cos, sin) * factor);
    }
}

static void rotate(const qv_rope_args *args, const rotation *turn, float *head) {
    const int pairs = (int)args->pairs;
    const int step = args->interleaved ? 2 : 1, apart = args->interleaved ? 1 : pairs;
    int i = 0;
    for (; step == 1 && i + QV_LANES <= pairs; i += QV_LANES) {
        const vf a = vf_load(head + i), b = vf_load(head + i + apart);
        const vf cos = vf_load(turn->cos + i), sin = vf_load(turn->sin + i);
        vf_store(head + i, a * cos - b * sin);
        vf_store(head + i + apart, b * cos + a * sin);
    }
    for (; i < pairs; i++) {
        const float a = head[i * step], b = head[i * step + apart];
        head[i * step] = a * turn->cos[i] - b * turn->sin[i];
        head[i * step + apart] = b * turn->cos[i] + a * turn->sin[i];
    }
}

/* The heads of one row. */
typedef struct head_row {
    const qv_heads *heads;
    qv_dtype dtype;
    int64_t row;
} head_row;

static void *head_in(head_row at, int64_t head) {
    return qv_element(at.heads->data, at.dtype,
                      at.row * at.heads->row_stride + head * at.heads->head_stride);
}

static void store_head(float *values, int64_t size, head_row to, int64_t head) {
    for (int64_t i = 0; to.dtype == QV_F16 && i < size; i++) values[i] = qv_f16_or_nan(values[i]);
    convert(QV_F32, values, size, to.dtype, head_in(to, head));
}

static __attribute__((noinline)) void move_heads(const qv_rope_args *args, head_row from,
                                                 int64_t count, const void *norm_weight,
                                                 const rotation *turn, head_row to) {
    float values[QV_MAX_HEAD_SIZE];
    for (int64_t head = 0; head < count; head++) {
        convert(from.dtype, head_in(from, head), args->head_size, QV_F32, values);
        if (norm_weight)
            normalize(values, (intptr_t)args->head_size, false, args->epsilon, args->norm_dtype,
                      norm_weight, NULL, values);
        if (turn) rotate(args, turn, values);
        store_head(values, args->head_size, to, head);
    }
}

static void rope(const qv_rope_args *args, int64_t row) {
    rotation turn;
    find_rotation(args, args->positions[row], &turn);
    move_heads(args, (head_row){&args->q, args->dtype, row}, args->heads, args->q_norm, &turn,
               (head_row){&args->turned_q, args->dtype, row});
    const int64_t slot = args->kv_heads > 0 ? args->slots[row] : -1;
    if (slot < 0 || slot >= args->cache_rows) return;
    move_heads(args, (head_row){&args->k, args->dtype, row}, args->kv_heads, args->k_norm, &turn,
               (head_row){&args->keys, args->cache_dtype, slot});
    move_heads(args, (head_row){&args->v, args->dtype, row}, args->kv_heads, NULL, NULL,
               (head_row){&args->values, args->cache_dtype, slot});
}

static float inverse_rms(qv_dtype dtype, const void *s, int64_t count, float epsilon, float *room) {
    convert(dtype, s, count, QV_F32, room);
    const qv_row_norm norm = measure(room, count, false, epsilon);
    return norm.unit * norm.factor;
}

/* With n the normed s and g = grad weight, grad becomes (g - n mean(g n)) / rms. Both rows are
 * whole vectors long, with zeros past `count`. */
static __attribute__((noinline)) void normalize_backward(const float *s, int64_t count,
                                                         float epsilon, qv_dtype dtype,
                                                         const void *weight, float *grad) {
    const qv_row_norm norm = measure(s, count, false, epsilon);
    vf products = {0};
    for (int64_t i = 0; i < count; i += QV_LANES) {
        if (weight) vf_store(grad + i, vf_load(grad + i) * vf_load_as(dtype, weight, i, count - i));
        products = vf_fma(vf_load(grad + i), normalized(norm, s + i), products);
    }
    const float mean = vf_sum_lanes(products) / (float)count;
    for (int64_t i = 0; i < count; i += QV_LANES)
        vf_store(grad + i,
                 (vf_load(grad + i) - normalized(norm, s + i) * mean) * norm.factor * norm.unit);
}

static void widen_with_zeros(qv_dtype dtype, const void *source, int64_t count, float *values) {
    vf_store(values + (count - 1) / QV_LANES * QV_LANES, (vf){0});
    convert(dtype, source, count, QV_F32, values);
}

static void add_scaled(const float *values, float factor, int64_t count, qv_dtype dtype, void *y) {
    intptr_t i = 0;
    for (; dtype == QV_F32 && i + QV_LANES <= (intptr_t)count; i += QV_LANES)
        vf_store((float *)y + i, vf_load((float *)y + i) + vf_load(values + i) * factor);
    for (; i < count; i += QV_LANES)
        vf_store_as(dtype, y, i, count - i,
                    vf_load_as(dtype, y, i, count - i) +
                        vf_load_as(QV_F32, values, i, count - i) * factor);
}

static void norm_backward(const qv_norm_backward_args *args, int64_t row, float *room) {
    const qv_dtype dtype = args->dtype;
    const int64_t count = args->columns, first = row * count;
    float *s = room, *grad = room + qv_round_up(count, QV_ROW_SLACK);
    widen_with_zeros(dtype, qv_element(args->s, dtype, first), count, s);
    widen_with_zeros(dtype, qv_element(args->grad_y, dtype, first), count, grad);
    normalize_backward(s, count, args->epsilon, args->weight_dtype, args->weight, grad);
    if (args->grad_sum) {
        convert(dtype, qv_element(args->grad_sum, dtype, first), count, QV_F32, s);
        add(QV_F32, grad, s, count, grad);
    }
    convert(QV_F32, grad, count, dtype, qv_element(args->grad_s, dtype, first));
}

static void rope_backward(const qv_rope_backward_args *backward, int64_t row) {
    const qv_rope_args *args = &backward->turn;
    const int64_t size = args->head_size;
    float grad[QV_MAX_HEAD_SIZE], x[QV_MAX_HEAD_SIZE];
    rotation turn;
    find_rotation(args, args->positions[row], &turn);
    for (int64_t i = 0; i < args->pairs; i++) turn.sin[i] = -turn.sin[i];
    for (int64_t head = 0; head < args->heads; head++) {
        widen_with_zeros(args->dtype, head_in((head_row){&args->q, args->dtype, row}, head), size,
                         grad);
        rotate(args, &turn, grad);
        if (args->q_norm) {
            widen_with_zeros(args->dtype, head_in((head_row){&backward->x, args->dtype, row}, head),
                             size, x);
            normalize_backward(x, size, args->epsilon, args->norm_dtype, args->q_norm, grad);
        }
        store_head(grad, size, (head_row){&args->turned_q, args->dtype, row}, head);
    }
}

/* A plain loop, which the compiler turns into vectors where the counter's high half is fixed. */
static void drop(qv_dropout dropout, int64_t first, int64_t count, float *values) {
    while (count > 0) {
        const int64_t to_carry = (INT64_C(1) << 32) - (uint32_t)first;
        const int32_t run = (int32_t)qv_min(qv_min(count, to_carry), INT32_MAX);
        const qv_dropout from_first = {qv_random_counter(dropout.key, first), dropout.threshold};
        for (uint32_t i = 0; i < (uint32_t)run; i++)
            values[i] = qv_is_dropped(from_first, i) ? 0.0f : values[i];
        first += run, values += run, count -= run;
    }
}

static qv_greatest greatest(const float *logits, int64_t count) {
    enum { RUN = 64 * QV_LANES };
    qv_greatest found = {-INFINITY, -1};
    vi nan = {0};
    for (int64_t start = 0; start < count; start += RUN) {
        const int length = (int)qv_min(count - start, RUN);
        vf largest = vf_splat(-INFINITY);
        for (int i = 0; i < length; i += QV_LANES) {
            vf value = vf_load_as(QV_F32, logits + start, i, length - i);
            if (length - i < QV_LANES)
                value = vf_select(vi_first_lanes(length - i), value, largest);
            nan |= value != value;
            largest = vf_max(value, largest);
        }
        const float value = vf_max_lanes(largest);
        if (value > found.value) found = (qv_greatest){value, (int32_t)start};
    }
    if (vi_any(nan)) found.index = -1;
    while (found.index >= 0 && logits[found.index] != found.value) found.index++;
    return found;
}

static void weigh(const float *logits, int64_t count, float greatest, float slope,
                  uint32_t *weights) {
    for (int64_t i = 0; i < count; i += QV_LANES) {
        const vf exponent = (vf_load_as(QV_F32, logits, i, count - i) - greatest) * slope;
        const vf weight = vf_exp2_negative(vf_min(exponent, (vf){0})) * QV_GREATEST_WEIGHT;
        vi_store(weights + i, vi_truncate(weight + 0.5f));
    }
}

const qv_token_kernels QV_TIERED(qv_token_kernels) = {
    add, norm, rope, greatest, weigh, inverse_rms, norm_backward, rope_backward, drop, add_scaled};
