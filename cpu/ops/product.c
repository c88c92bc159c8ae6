#include "ops/product.h"

#include <string.h>

#include "kernels/rows.h"
#include "ops/ops.h"
#include "ops/prefetch.h"
#include "ops/product_plan.h"

enum { PACKED_ROWS_AT_ONCE = 32 };

typedef struct chunk {
    const qv_cpu_kernels *kernels;
    const qv_product *product;
    const qv_product_plan *plan;
    int64_t row, rows;
} chunk;

/* One block of the output, and its worker's scratch. */
typedef struct task {
    const chunk *chunk;
    int64_t row, rows, column, columns;
    int64_t next_columns; /* of the block to the right, if this worker does that one next */
    int32_t *scratch;
    int32_t *sums;
} task;

/* Rows that only fill up a tile are zeros: stray subnormals there would be slow. */
static void pack_rows(const qv_gemm_kernels *gemm, const qv_operand *left, qv_block block,
                      int64_t padding, int32_t *packed) {
    const int64_t stride = gemm->left_words;
    memset(packed + block.lines * stride, 0, (size_t)(padding * stride) * sizeof *packed);
    gemm->pack_left(left, block, packed);
}

static int32_t *shared_rows(const chunk *part, int64_t row, int64_t start) {
    const qv_product_plan *plan = part->plan;
    const int64_t index = start / qv_block_depth(plan->gemm) * plan->chunk_rows + row - part->row;
    return plan->shared_left + index * plan->gemm->left_words;
}

static void pack_shared_left(const void *job, int32_t worker, int64_t begin, int64_t end) {
    const chunk *part = job;
    const qv_gemm_kernels *gemm = part->plan->gemm;
    const qv_term *term = &part->product->main;
    const int64_t blocks = qv_divide_up(term->depth, qv_block_depth(gemm));
    const int64_t padding =
        part->plan->direct ? 1 : qv_round_up(part->rows, gemm->tile_rows) - part->rows;
    (void)worker;
    for (int64_t item = begin; item < end; item++) {
        const int64_t first = item / blocks * PACKED_ROWS_AT_ONCE;
        const int64_t start = item % blocks * qv_block_depth(gemm);
        const qv_block block = {part->row + first, qv_min(part->rows - first, PACKED_ROWS_AT_ONCE),
                                start, qv_min(term->depth - start, qv_block_depth(gemm))};
        pack_rows(gemm, &term->left, block, first + block.lines == part->rows ? padding : 0,
                  shared_rows(part, block.line, start));
    }
}

/* One depth block of a term. */
typedef struct slice {
    const qv_gemm_kernels *gemm;
    const qv_term *term;
    int64_t start, depth;
    bool shared; /* its left rows are packed already */
    bool add;
} slice;

/* The right block that this worker will most likely pack after the slice's. */
static qv_block block_after(const task *t, const slice *s) {
    const int64_t next = s->start + s->depth, most = qv_block_depth(s->gemm);
    if (next < s->term->depth)
        return (qv_block){t->column, t->columns, next, qv_min(s->term->depth - next, most)};
    return (qv_block){t->column + t->columns, s->shared ? t->next_columns : 0, 0,
                      qv_min(s->term->depth, most)};
}

static void multiply_slice(const task *t, const slice *s) {
    const qv_product_plan *plan = t->chunk->plan;
    const qv_gemm_kernels *gemm = s->gemm;
    const int64_t tile_rows = gemm->tile_rows, tile_columns = gemm->tile_columns;
    const int64_t panels = qv_divide_up(t->columns, tile_columns);
    const int64_t panel_words = qv_right_words(gemm, s->depth);
    const int64_t tile_words = tile_rows * gemm->left_words;
    int32_t *right = t->scratch + plan->right_at;
    gemm->pack_right(&s->term->right, (qv_block){t->column, t->columns, s->start, s->depth}, right);
    qv_upcoming next_right = qv_upcoming_block(&s->term->right, block_after(t, s),
                                               panels * qv_divide_up(t->rows, tile_rows));
    for (int64_t row = 0; row < t->rows; row += tile_rows) {
        int32_t *left = t->scratch + plan->left_at;
        qv_upcoming next_left = {0};
        if (s->shared) {
            left = shared_rows(t->chunk, t->row + row, s->start);
            if (row + tile_rows < t->rows)
                next_left = qv_upcoming_runs(left + tile_words, 1, tile_words * 4, 0, panels);
        } else {
            const qv_block rows = {t->row + row, qv_min(t->rows - row, tile_rows), s->start,
                                   s->depth};
            pack_rows(gemm, &s->term->left, rows, tile_rows - rows.lines, left);
        }
        qv_sums sums = {t->sums + row * plan->sums_stride, plan->sums_stride, s->add};
        for (int64_t panel = 0; panel < panels; panel++, sums.words += tile_columns) {
            qv_prefetch_step(&next_left);
            qv_prefetch_step(&next_right);
            gemm->multiply_tile(left, right + panel * panel_words, s->depth, sums);
        }
    }
}

/* Goes through the depth from s.start to `end`. */
static void multiply_packed(const task *t, slice s, int64_t end) {
    if (s.gemm->enter) s.gemm->enter();
    for (; s.start < end; s.start += s.depth, s.add = true) {
        s.depth = qv_min(end - s.start, qv_block_depth(s.gemm));
        multiply_slice(t, &s);
    }
    if (s.gemm->leave) s.gemm->leave();
}

static void multiply_span(const task *t, int64_t start) {
    const qv_product_plan *plan = t->chunk->plan;
    const qv_term *term = &t->chunk->product->main;
    const int64_t depth = qv_min(term->depth - start, plan->span_depth);
    if (depth == 0) {
        memset(t->sums, 0, (size_t)(t->rows * plan->sums_stride) * sizeof *t->sums);
    } else if (plan->direct) {
        const qv_packed_rows left = {shared_rows(t->chunk, t->row, start), t->rows,
                                     plan->chunk_rows * plan->gemm->left_words};
        plan->gemm->multiply_direct(left, &term->right,
                                    (qv_block){t->column, t->columns, start, depth},
                                    (qv_sums){t->sums, plan->sums_stride, false});
    } else {
        multiply_packed(t, (slice){plan->gemm, term, start, 0, plan->shared_left != NULL, false},
                        start + depth);
    }
}

/* Leaves scaled f32 sums. */
static void multiply_long(const task *t) {
    const qv_product_plan *plan = t->chunk->plan;
    const qv_product *product = t->chunk->product;
    double *totals = (double *)(t->scratch + plan->totals_at);
    memset(totals, 0, (size_t)(t->rows * t->columns) * sizeof *totals);
    for (int64_t start = 0; start < product->main.depth; start += plan->span_depth) {
        multiply_span(t, start);
        for (int64_t row = 0; row < t->rows; row++) {
            const double factor =
                product->row_scales ? product->row_scales[t->row + row] / 127.0 : 1.0;
            for (int64_t column = 0; column < t->columns; column++) {
                int32_t *word = &t->sums[row * plan->sums_stride + column];
                double *total = &totals[row * t->columns + column];
                float value;
                memcpy(&value, word, sizeof value);
                *total += product->row_scales ? (double)*word : (double)value;
                value = (float)(*total * factor);
                memcpy(word, &value, sizeof value);
            }
        }
    }
}

static void sum_block(const task *t) {
    const qv_product_plan *plan = t->chunk->plan;
    const qv_product *product = t->chunk->product;
    if (product->main.depth > plan->span_depth) {
        multiply_long(t);
    } else {
        multiply_span(t, 0);
        for (int64_t row = 0; product->row_scales && row < t->rows; row++) {
            int32_t *sums = t->sums + row * plan->sums_stride;
            t->chunk->kernels->rows->scale_integers(
                QV_I32, sums, t->columns, product->row_scales[t->row + row] / 127.0f, QV_F32, sums);
        }
    }
    const slice outliers = {t->chunk->kernels->float_gemm, &product->outliers, 0, 0, false, true};
    multiply_packed(t, outliers, product->outliers.depth);
}

static void run_tasks(const void *job, int32_t worker, int64_t begin, int64_t end) {
    const chunk *part = job;
    const qv_product_plan *plan = part->plan;
    const qv_product *product = part->product;
    const int64_t column_blocks = qv_divide_up(product->n, plan->block_columns);
    int32_t *scratch = plan->worker_scratch + worker * plan->worker_words;
    for (int64_t index = begin; index < end; index++) {
        const int64_t first = index / column_blocks * plan->block_rows;
        const int64_t column = index % column_blocks * plan->block_columns;
        const int64_t columns = qv_min(product->n - column, plan->block_columns);
        const bool goes_on = index + 1 < end && !product->gated;
        const task t = {
            .chunk = part,
            .row = part->row + first,
            .rows = qv_min(part->rows - first, plan->block_rows),
            .column = column,
            .columns = columns,
            .next_columns = goes_on ? qv_min(product->n - column - columns, columns) : 0,
            .scratch = scratch,
            .sums = scratch,
        };
        sum_block(&t);
        if (product->gated) {
            task up = t;
            up.column += product->n;
            up.sums += plan->up_sums_at;
            sum_block(&up);
        }
        for (int64_t row = 0; row < t.rows; row++) {
            int32_t *sums = t.sums + row * plan->sums_stride;
            product->finish(product->target,
                            (qv_row_sums){t.row + row, column, t.columns, t.rows - row - 1, sums,
                                          product->gated ? sums + plan->up_sums_at : NULL});
        }
    }
}

void qv_multiply(qv_call *call, const qv_product *product) {
    if (product->m == 0 || product->n == 0) return;
    const size_t scratch_mark = call->scratch_used;
    const qv_product_plan plan = qv_plan_product(call, product);
    for (int64_t row = 0; !call->sizing && row < product->m; row += plan.chunk_rows) {
        const chunk part = {qv_kernels(call), product, &plan, row,
                            qv_min(product->m - row, plan.chunk_rows)};
        if (plan.shared_left) {
            const int64_t blocks = qv_divide_up(product->main.depth, qv_block_depth(plan.gemm));
            qv_parallel(call, qv_divide_up(part.rows, PACKED_ROWS_AT_ONCE) * blocks,
                        qv_min(part.rows, PACKED_ROWS_AT_ONCE) * QV_BLOCK_WORDS, pack_shared_left,
                        &part);
        }
        const int64_t tasks =
            qv_divide_up(part.rows, plan.block_rows) * qv_divide_up(product->n, plan.block_columns);
        qv_parallel_on(call, plan.workers, tasks, plan.task_cost, run_tasks, &part);
    }
    call->scratch_used = scratch_mark;
}
