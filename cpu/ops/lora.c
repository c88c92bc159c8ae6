/* An adapter's thin products. The rank is the rows of each that it isn't the depth of, so the wide
 * operand is read in place and no tile is mostly padding. */
#include <string.h>

#include "backend/digest_rule.h"
#include "kernels/rows.h"
#include "kernels/tokens.h"
#include "ops/ops.h"
#include "ops/product.h"
#include "ops/spans.h"

/* A matrix that gets a product's sums times a factor. */
typedef struct destination {
    const qv_cpu_kernels *kernels;
    void *data;
    qv_dtype dtype;
    int64_t stride; /* from row to row */
    float factor;
    bool adds;
    const qv_dropout *dropout; /* optional: zeroes some of the sums first */
} destination;

static void store_sums(const void *target, const qv_row_sums *run) {
    const destination *to = target;
    const int64_t first = run->row * to->stride + run->column;
    void *values = qv_element(to->data, to->dtype, first);
    if (to->dropout) to->kernels->tokens->drop(*to->dropout, first, run->count, run->sums);
    if (!to->adds) memset(values, 0, (size_t)(run->count * qv_element_bytes(to->dtype)));
    to->kernels->tokens->add_scaled(run->sums, to->factor, run->count, to->dtype, values);
}

static void multiply(qv_call *call, qv_product product, destination to) {
    to.kernels = qv_kernels(call);
    product.finish = store_sums;
    product.target = &to;
    qv_multiply(call, &product);
}

/* left right^T as f32 [rank, columns], in `result`, or without one in scratch. */
static float *multiply_thin(qv_call *call, int64_t rank, int64_t columns, qv_term term,
                            float *result) {
    /* Whether a larger left operand is read in place would depend on the number of columns. */
    enum { MOST_IN_PLACE = 48 << 10 };
    if (!result) result = qv_scratch(call, rank * columns, sizeof *result);
    const qv_product product = {.m = rank,
                                .n = columns,
                                .main = term,
                                .always_packs = (rank + 1) * term.depth > MOST_IN_PLACE};
    multiply(call, product, (destination){NULL, result, QV_F32, columns, 1.0f, false, NULL});
    return result;
}

typedef struct dropout_job {
    const qv_lora_args *args;
    qv_dropout dropout;
    float *dropped;
} dropout_job;

static void drop_span(const void *shared, qv_span span) {
    const dropout_job *job = shared;
    const qv_lora_args *args = job->args;
    const int64_t first = span.row * args->k + span.column;
    span.kernels->rows->convert(args->dtype, qv_element(args->x, args->dtype, first), span.count,
                                QV_F32, job->dropped + first);
    span.kernels->tokens->drop(job->dropout, first, span.count, job->dropped + first);
}

/* x by rows, with the dropped values as zeros. The others are scaled up by qv_lora_scale. */
static qv_gemm_operand adapter_input(qv_call *call, const qv_lora_args *args, const qv_lora *lora) {
    if (lora->dropout == 0) return qv_by_rows(args->x, args->dtype, args->k);
    const dropout_job job = {args, qv_dropout_for(lora->seed, lora->dropout),
                             qv_scratch(call, args->m * args->k, sizeof(float))};
    qv_each_span(call, args->m, args->k, 3, drop_span, &job);
    return qv_by_rows(job.dropped, QV_F32, args->k);
}

/* A x^T, in the part's `low` if it has one. */
static float *project_down(qv_call *call, const qv_lora_args *args, const qv_lora_part *part,
                           qv_gemm_operand x) {
    const qv_lora *lora = &part->lora;
    return multiply_thin(call, lora->rank, args->m,
                         (qv_term){qv_by_rows(lora->a, lora->dtype, args->k), x, args->k},
                         part->low);
}

static void add_part(qv_call *call, const qv_lora_args *args, const qv_lora_part *part) {
    const qv_lora *lora = &part->lora;
    const float *low = project_down(call, args, part, adapter_input(call, args, lora));
    if (part->low && lora->rank > 0 && !call->sizing) /* nothing is kept of the norm */
        memset(part->low + args->m * lora->rank, 0, (size_t)args->m * sizeof(float));
    if (!args->z) return;
    const qv_product up = {.m = args->m,
                           .n = part->n,
                           .main = {qv_by_columns(low, QV_F32, args->m),
                                    qv_by_rows(lora->b, lora->dtype, lora->rank), lora->rank},
                           .always_packs = true};
    multiply(call, up,
             (destination){NULL, qv_element(args->z, args->dtype, part->first_column), args->dtype,
                           args->n, qv_lora_scale(lora), true, NULL});
}

/* Replaces x by its norm, in scratch. */
static qv_status normalize(qv_call *call, qv_lora_args *args) {
    if (!args->norm.gain) return QV_OK;
    const qv_norm_args norm = {
        .dtype = args->dtype,
        .weight_dtype = args->norm.gain_dtype,
        .rows = args->m,
        .columns = args->k,
        .epsilon = args->norm.eps,
        .x = args->x,
        .weight = args->norm.gain,
        .y = qv_scratch(call, args->m * args->k, (size_t)qv_element_bytes(args->dtype))};
    const size_t mark = call->scratch_used;
    args->x = norm.y;
    QV_TRY(qv_cpu_norm(call, &norm));
    call->scratch_used = mark;
    return QV_OK;
}

qv_status qv_cpu_lora(qv_call *call, const qv_lora_args *args) {
    qv_lora_args normed = *args;
    QV_TRY(normalize(call, &normed));
    const size_t mark = call->scratch_used;
    for (int i = 0; i < args->part_count; i++) {
        if (args->parts[i].lora.a) add_part(call, &normed, &args->parts[i]);
        call->scratch_used = mark;
    }
    const qv_activate_args gating = {args->dtype,          args->m, args->n,
                                     QV_ACTIVATION_SWIGLU, args->z, args->gated};
    return args->gated ? qv_cpu_activate(call, &gating) : QV_OK;
}

static qv_gemm_operand transposed(qv_gemm_operand by_rows) {
    return qv_by_columns(by_rows.data, by_rows.dtype, by_rows.line_stride);
}

typedef struct transposing_job {
    const float *sums; /* [rank, n] */
    const qv_lora_part *part;
    bool accumulate;
} transposing_job;

/* A span of grad_b, taken as one long row. */
static void store_grad_b(const void *shared, qv_span span) {
    const transposing_job *job = shared;
    const qv_lora_part *part = job->part;
    const int64_t rank = part->lora.rank;
    float values[QV_SPAN_COLUMNS];
    for (int64_t i = 0, row = span.column / rank, column = span.column % rank; i < span.count;
         i++) {
        values[i] = job->sums[column * part->n + row];
        if (++column == rank) column = 0, row++;
    }
    const destination to = {span.kernels,
                            part->grad_b,
                            part->lora.dtype,
                            0,
                            qv_lora_scale(&part->lora) / part->loss_scale,
                            job->accumulate,
                            NULL};
    store_sums(&to, &(qv_row_sums){.column = span.column, .count = span.count, .sums = values});
}

static void take_part_back(qv_call *call, const qv_lora_backward_args *args,
                           const qv_lora_part *part) {
    const qv_lora_args *forward = &args->forward;
    const qv_lora *lora = &part->lora;
    const int64_t m = forward->m, n = part->n, k = forward->k, rank = lora->rank;
    const float scale = qv_lora_scale(lora);
    const qv_gemm_operand x = adapter_input(call, forward, lora);
    const qv_gemm_operand grad_z = qv_by_rows(
        qv_element(forward->z, forward->dtype, part->first_column), forward->dtype, forward->n);

    const float *low = part->low ? part->low : project_down(call, forward, part, x);
    const qv_term over_rows = {qv_by_rows(low, QV_F32, m), transposed(grad_z), m};
    const transposing_job grad_b = {multiply_thin(call, rank, n, over_rows, NULL), part,
                                    args->accumulate};
    qv_each_span(call, 1, n * rank, 4, store_grad_b, &grad_b);

    const float *grad_low = multiply_thin(
        call, rank, m, (qv_term){qv_by_columns(lora->b, lora->dtype, rank), grad_z, n}, NULL);
    multiply(call,
             (qv_product){
                 .m = rank, .n = k, .main = {qv_by_rows(grad_low, QV_F32, m), transposed(x), m}},
             (destination){NULL, part->grad_a, lora->dtype, k, scale / part->loss_scale,
                           args->accumulate, NULL});
    if (!args->grad_x) return;
    const qv_dropout dropout = qv_dropout_for(lora->seed, lora->dropout);
    const qv_term up = {qv_by_columns(grad_low, QV_F32, m), qv_by_columns(lora->a, lora->dtype, k),
                        rank};
    multiply(call, (qv_product){.m = m, .n = k, .main = up},
             (destination){NULL, args->grad_x, forward->dtype, k, scale, true,
                           lora->dropout > 0 ? &dropout : NULL});
}

static void take_parts_back(qv_call *call, const qv_lora_backward_args *args) {
    const size_t mark = call->scratch_used;
    for (int i = 0; i < args->forward.part_count; i++) {
        if (args->forward.parts[i].lora.a) take_part_back(call, args, &args->forward.parts[i]);
        call->scratch_used = mark;
    }
}

/* x is made again in the memory of the gates' gradient, which is written last. */
static qv_status take_back_through_gates(qv_call *call, qv_lora_backward_args args) {
    const qv_dtype dtype = args.forward.dtype;
    const int64_t m = args.forward.m, k = args.forward.k;
    const qv_activate_args gating = {dtype,          m, 2 * k, QV_ACTIVATION_SWIGLU, args.gates,
                                     args.grad_gates};
    const qv_activate_backward_args slope = {
        dtype, m, k, args.grad_x, {QV_ACTIVATION_SWIGLU, args.gates, .grad_z = args.grad_gates}};
    args.forward.x = args.grad_gates;
    QV_TRY(qv_cpu_activate(call, &gating));
    take_parts_back(call, &args);
    return qv_cpu_activate_backward(call, &slope);
}

qv_status qv_cpu_lora_backward(qv_call *call, const qv_lora_backward_args *args) {
    if (args->gates) return take_back_through_gates(call, *args);
    qv_lora_backward_args normed = *args;
    QV_TRY(normalize(call, &normed.forward));
    take_parts_back(call, &normed);
    return QV_OK;
}

qv_status qv_cpu_lora_merge(qv_call *call, const qv_lora_merge_args *args) {
    const qv_lora *lora = &args->lora;
    const qv_term change = {qv_by_rows(lora->b, lora->dtype, lora->rank),
                            qv_by_columns(lora->a, lora->dtype, args->k), lora->rank};
    multiply(call, (qv_product){.m = args->n, .n = args->k, .main = change},
             (destination){NULL, args->matrix, QV_F32, args->k, lora->scale, true, NULL});
    return QV_OK;
}

qv_status qv_cpu_digest(qv_call *call, const qv_digest_args *args) {
    for (size_t i = 0; !call->sizing && i < args->count; i++) {
        const qv_float_array array = args->arrays[i];
        qv_digest digest = {0};
        for (int64_t at = 0; at < array.count; at++) {
            uint32_t bits;
            memcpy(&bits, array.values + at, sizeof bits);
            qv_digest_value(&digest, at, bits);
        }
        args->digests[i] = digest;
    }
    return QV_OK;
}
