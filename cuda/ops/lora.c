/* A layer's adapters. The gradient of x is the forward pass again, with the matrices transposed. */
#include "kernels/lora.h"

#include "ops/layer_output.h"
#include "ops/ops.h"

static qv_wide_rows rows_of(const qv_call *call, qv_dtype dtype, int64_t m) {
    return (qv_wide_rows){dtype, m, qv_cuda_kernels(call)->needs.arch >= 80, false};
}

/* `columns` of a matrix whose rows lie `stride` apart, from `first` on. */
static qv_wide wide_of(const void *matrix, qv_dtype dtype, int64_t stride, int64_t first,
                       int64_t columns) {
    void *data = qv_element_at(matrix, dtype, first);
    const bool whole =
        columns % QV_WIDE_UNIT == 0 && stride % QV_WIDE_UNIT == 0 && is_aligned(data, 16);
    return (qv_wide){.data = data, .columns = columns, .stride = stride, .whole = whole};
}

/* x, or its gradient, as one part's adapter sees it. */
static qv_wide input_of(const qv_lora_args *args, const qv_lora_part *part, const void *x) {
    qv_wide wide = wide_of(x, args->dtype, args->k, 0, args->k);
    wide.dropout = qv_dropout_for(part->lora.seed, part->lora.dropout);
    return wide;
}

static qv_wide output_of(const qv_lora_args *args, const qv_lora_part *part) {
    return wide_of(args->z, args->dtype, args->n, part->first_column, part->n);
}

static qv_thin thin_of(const void *matrix, qv_dtype dtype, int64_t rows, int64_t columns) {
    return (qv_thin){(void *)matrix, dtype, rows, columns, columns, 1};
}

static qv_thin transposed(qv_thin thin) {
    return (qv_thin){thin.data, thin.dtype, thin.columns, thin.rows, 1, thin.row_stride};
}

static qv_thin shaped_like_a(const qv_lora_args *args, const qv_lora_part *part, const void *data) {
    return thin_of(data, part->lora.dtype, part->lora.rank, args->k);
}

static qv_thin shaped_like_b(const qv_lora_part *part, const void *data) {
    return thin_of(data, part->lora.dtype, part->n, part->lora.rank);
}

/* The matrix in f32, with its sizes rounded up to these units: itself, or a copy still to make. */
static float *padded(qv_call *call, qv_paddings *paddings, qv_thin thin, int64_t row_unit,
                     int64_t column_unit) {
    const int64_t rows = round_up(thin.rows, row_unit);
    const int64_t columns = round_up(thin.columns, column_unit);
    if (thin.dtype == QV_F32 && rows == thin.rows && columns == thin.columns &&
        thin.column_stride == 1 && thin.row_stride == columns && is_aligned(thin.data, 16))
        return thin.data;
    float *copy = qv_scratch(call, rows * columns, sizeof *copy);
    paddings->list[paddings->count++] = (qv_padding){thin, copy, rows, columns};
    return copy;
}

static qv_status make_copies(qv_call *call, const qv_paddings *paddings) {
    if (paddings->count > 0) QV_LAUNCH(call, qv_launch_pad_thin, paddings);
    return QV_OK;
}

/* Lists the product of `wide` and the transpose of `down` [rank, columns]. */
static qv_shrinking *list_shrinking(qv_call *call, qv_paddings *paddings, qv_shrinkings *job,
                                    qv_wide wide, qv_thin down) {
    qv_shrinking *term = &job->list[job->count++];
    qv_low low = {.slices = max64(ceil_div(wide.columns, QV_SLICE_COLUMNS), 1),
                  .rank = round_up(down.rows, QV_RANK_UNIT)};
    low.sums = qv_scratch(call, low.slices * job->rows.m * low.rank, sizeof *low.sums);
    if (job->norm.gain) {
        low.squares = term > job->list ? job->list->low.squares
                                       : qv_scratch(call, low.slices * job->rows.m, sizeof(float));
        low.inverse_columns = 1.0f / (float)wide.columns;
        low.eps = job->norm.eps;
    }
    *term = (qv_shrinking){.wide = wide,
                           .down = padded(call, paddings, down, QV_RANK_UNIT, QV_WIDE_UNIT),
                           .low = low,
                           .copied_rank = down.rows};
    return term;
}

static qv_status shrink(qv_call *call, const qv_shrinkings *job) {
    if (job->count == 0) return QV_OK;
    QV_LAUNCH(call, qv_launch_shrink, job);
    if (!job->rows.are_few) QV_LAUNCH(call, qv_launch_sum_slices, job);
    return QV_OK;
}

static bool has_products(const qv_lora_part *part) {
    return part->lora.a && part->lora.rank > 0;
}

/* The norm, with gains that the kernels can load. */
static qv_input_norm loadable_norm(qv_call *call, qv_paddings *paddings, const qv_lora_args *args) {
    const qv_input_norm norm = args->norm;
    if (!norm.gain ||
        (norm.gain_dtype == args->dtype && wide_of(norm.gain, args->dtype, 0, 0, args->k).whole))
        return norm;
    const qv_thin gains = thin_of(norm.gain, norm.gain_dtype, 1, args->k);
    return (qv_input_norm){padded(call, paddings, gains, 1, QV_WIDE_UNIT), QV_F32, norm.eps};
}

/* What the norm multiplied each row by. It is kept after x A^T. */
static float *norm_factors(const qv_lora_args *args, const qv_lora_part *part) {
    return qv_element_at(part->low, QV_F32, args->m * part->lora.rank);
}

static bool has_few_rows(const qv_shrinkings *down, const qv_expansions *up) {
    const qv_wide_rows *rows = &down->rows;
    bool fits = rows->m <= QV_FEW_LORA_ROWS && rows->has_tf32 && rows->dtype != QV_F32 &&
                (up->kind != QV_EXPAND_GATED || up->gated.whole);
    for (const qv_shrinking *term = down->list; term < down->list + down->count; term++)
        fits &= term->wide.whole && term->wide.dropout.threshold == 0 && !term->copy;
    for (int i = 0; i < up->count; i++) fits &= up->list[i].wide.whole;
    return fits;
}

qv_status qv_cuda_lora(qv_call *call, const qv_lora_args *args) {
    const qv_wide_rows rows = rows_of(call, args->dtype, args->m);
    qv_paddings paddings = {0};
    qv_shrinkings down = {.rows = rows, .norm = loadable_norm(call, &paddings, args)};
    qv_expansions up = {.rows = rows,
                        .kind = args->gated ? QV_EXPAND_GATED : QV_EXPAND_APART,
                        .gated = wide_of(args->gated, args->dtype, args->n / 2, 0, args->n / 2)};
    for (const qv_lora_part *part = args->parts; part < args->parts + args->part_count; part++) {
        qv_expansion term = {.wide = output_of(args, part), .scale = qv_lora_scale(&part->lora)};
        if (has_products(part)) {
            qv_shrinking *first =
                list_shrinking(call, &paddings, &down, input_of(args, part, args->x),
                               shaped_like_a(args, part, part->lora.a));
            first->copy = part->low;
            first->factors = norm_factors(args, part);
            term.low = first->low;
            term.up = padded(call, &paddings, shaped_like_b(part, part->lora.b), 1, QV_RANK_UNIT);
        }
        if (args->z && (has_products(part) || args->gated)) up.list[up.count++] = term;
    }
    down.rows.are_few = has_few_rows(&down, &up);
    QV_TRY(make_copies(call, &paddings));
    QV_TRY(shrink(call, &down));
    if (up.count == 0) return QV_OK;
    if (down.rows.are_few)
        QV_LAUNCH(call, qv_launch_expand_few, &up);
    else
        QV_LAUNCH(call, qv_launch_expand, &up);
    return QV_OK;
}

typedef struct backward_plan {
    qv_paddings paddings;
    qv_shrinkings lows, grad_lows; /* the first are those that the forward pass didn't keep */
    qv_expansions grad_x;
    qv_thin_gradients gradients;
} backward_plan;

static void plan_part(qv_call *call, const qv_lora_backward_args *args, const qv_lora_part *part,
                      backward_plan *plan) {
    const qv_lora_args *forward = &args->forward;
    const qv_thin a = shaped_like_a(forward, part, part->lora.a);
    const qv_wide x = input_of(forward, part, args->gates ? args->grad_x : forward->x);
    const qv_wide grad_z = output_of(forward, part);
    const float scale = qv_lora_scale(&part->lora);
    const qv_low low = part->low ? (qv_low){.sums = part->low, .rank = part->lora.rank}
                                 : list_shrinking(call, &plan->paddings, &plan->lows, x, a)->low;
    qv_shrinking *grad_low = list_shrinking(call, &plan->paddings, &plan->grad_lows, grad_z,
                                            transposed(shaped_like_b(part, part->lora.b)));
    if (args->grad_x)
        plan->grad_x.list[plan->grad_x.count++] =
            (qv_expansion){input_of(forward, part, args->grad_x), grad_low->low,
                           padded(call, &plan->paddings, transposed(a), 1, QV_RANK_UNIT), scale};
    const float factor = scale / part->loss_scale;
    qv_thin_gradient of_a = {
        x,      grad_low->low.sums, grad_low->low.rank, shaped_like_a(forward, part, part->grad_a),
        factor, forward->norm};
    if (forward->norm.gain) { /* x stays as it is, and the thin factor takes its rows' division */
        grad_low->copy_factors = norm_factors(forward, part);
        of_a.low = grad_low->copy = qv_scratch(call, forward->m * a.rows, sizeof(float));
        of_a.low_stride = a.rows;
    }
    qv_thin_gradients *gradients = &plan->gradients;
    gradients->list[gradients->count++] = of_a;
    gradients->list[gradients->count++] = (qv_thin_gradient){
        grad_z, low.sums, low.rank, transposed(shaped_like_b(part, part->grad_b)), .scale = factor};
}

/* The kernel that completes grad_x takes it through SwiGLU too, and leaves x in its place. */
static void plan_gates(const qv_lora_backward_args *args, qv_expansions *grad_x) {
    const qv_dtype dtype = args->forward.dtype;
    const int64_t k = args->forward.k;
    grad_x->kind = QV_EXPAND_GATED_BACKWARD;
    for (int half = 0; half < 2; half++) {
        grad_x->gates[half] = wide_of(args->gates, dtype, 2 * k, half * k, k);
        grad_x->grad_gates[half] = wide_of(args->grad_gates, dtype, 2 * k, half * k, k);
    }
    if (grad_x->count == 0)
        grad_x->list[grad_x->count++].wide = wide_of(args->grad_x, dtype, k, 0, k);
}

qv_status qv_cuda_lora_backward(qv_call *call, const qv_lora_backward_args *args) {
    const qv_lora_args *forward = &args->forward;
    const qv_wide_rows rows = rows_of(call, forward->dtype, forward->m);
    backward_plan plan = {.lows.rows = rows,
                          .grad_lows.rows = rows,
                          .grad_x = {.rows = rows, .kind = QV_EXPAND_TOGETHER},
                          .gradients = {.rows = rows, .accumulate = args->accumulate}};
    for (int i = 0; i < forward->part_count; i++)
        if (has_products(&forward->parts[i])) plan_part(call, args, &forward->parts[i], &plan);
    if (args->gates) plan_gates(args, &plan.grad_x);
    QV_TRY(make_copies(call, &plan.paddings));
    QV_TRY(shrink(call, &plan.lows));
    QV_TRY(shrink(call, &plan.grad_lows));
    if (plan.grad_x.count > 0) QV_LAUNCH(call, qv_launch_expand, &plan.grad_x);
    if (plan.gradients.count > 0) QV_LAUNCH(call, qv_launch_thin_gradients, &plan.gradients);
    return QV_OK;
}

qv_status qv_cuda_lora_merge(qv_call *call, const qv_lora_merge_args *args) {
    const qv_lora *lora = &args->lora;
    const qv_thin a = thin_of(lora->a, lora->dtype, lora->rank, args->k);
    const qv_thin b = thin_of(lora->b, lora->dtype, args->n, lora->rank);
    qv_paddings paddings = {0};
    qv_expansions change = {.rows = rows_of(call, QV_F32, args->n), .count = 1};
    change.list->wide = wide_of(args->matrix, QV_F32, args->k, 0, args->k);
    change.list->low = (qv_low){.sums = padded(call, &paddings, b, 1, QV_RANK_UNIT),
                                .rank = round_up(lora->rank, QV_RANK_UNIT)};
    change.list->up = padded(call, &paddings, transposed(a), 1, QV_RANK_UNIT);
    change.list->scale = lora->scale;
    QV_TRY(make_copies(call, &paddings));
    QV_LAUNCH(call, qv_launch_expand, &change);
    return QV_OK;
}

qv_status qv_cuda_digest(qv_call *call, const qv_digest_args *args) {
    QV_LAUNCH(call, qv_launch_digest, args);
    return QV_OK;
}
