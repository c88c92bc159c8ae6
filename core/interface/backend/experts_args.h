/* The arguments of the back-end ops behind a mixture of experts, under the rules of op_args.h.
 *
 * A choice is one of a token's top_k experts. The choices are sorted by expert, and each then has a
 * row in the matrices between the ops. Where an expert's rows begin is an array on the op's device,
 * and no size here depends on it, so core never waits and a recorded graph serves any routing.
 */
#ifndef QV_BACKEND_EXPERTS_ARGS_H
#define QV_BACKEND_EXPERTS_ARGS_H

#include "backend/fourbit_args.h"

typedef struct qv_choose_experts_args {
    qv_dtype dtype;
    int64_t tokens, experts, top_k;
    bool normalize;
    const void *logits;
    int32_t *indices;
    float *weights;
} qv_choose_experts_args;

/* sort_choices fills the last three arrays, keeping the order of each expert's choices. Those
 * without an expert come last. */
typedef struct qv_choices {
    int64_t tokens, top_k, experts; /* tokens top_k is below 2^31 */
    const int32_t *indices;         /* [tokens, top_k] */
    const void *weights;            /* [tokens, top_k]; NULL stands for ones */
    qv_dtype weights_dtype;
    int32_t *starts;     /* [experts + 1]: each expert's first row, and the end of the last's */
    int32_t *rows;       /* [tokens, top_k]: each choice's row */
    int32_t *row_tokens; /* each row's token */
} qv_choices;

typedef enum qv_stack_kind {
    QV_STACK_FLOAT,
    QV_STACK_INT8,
    QV_STACK_INT8_ROTATED,
    QV_STACK_FOURBIT
} qv_stack_kind;

/* A matrix [n, k] for each expert, one after another. */
typedef struct qv_stack {
    qv_stack_kind kind;
    int64_t n, k;
    qv_dtype dtype;     /* of the values */
    const void *values; /* floats, or int8 codes */
    const float *scales;
    qv_fourbit_weight fourbit; /* of that kind, in place of those three: all experts' rows */
} qv_stack;

/* Each row of x times the transpose of its expert's matrix, as the linear layer of that kind works
 * it out; or with `backward`, times the matrix, as for its input gradient. A row without an expert
 * has a product of zeros. Choices without `starts` give all rows to the one expert, and a row's
 * bits then don't depend on how many there are. */
typedef struct qv_grouped_product_args {
    qv_choices choices;
    qv_stack stack;
    qv_int8_options options; /* whose activation is none or, going forward, SwiGLU */
    bool backward;
    bool x_by_token; /* x has a row for each token, which all of its choices read */
    qv_dtype x_dtype, y_dtype;
    const void *x;
    void *y;
    void *z; /* optional, with an activation: its input */
    /* With a float stack alone, the dtypes may differ, and the product may be scaled or added. */
    float scale;
    bool adds_to_y;
} qv_grouped_product_args;

/* For each expert, grad [n, k] = the transpose of its rows of `left` times its rows of `right`. */
typedef struct qv_grouped_gradient_args {
    qv_choices choices;
    int64_t n, k;
    qv_dtype left_dtype, right_dtype, grad_dtype;
    const void *left, *right;
    void *grad;
} qv_grouped_gradient_args;

/* y [tokens, width] = the sum of each token's rows times their weights, plus the residual. */
typedef struct qv_mix_rows_args {
    qv_choices choices;
    qv_dtype dtype;
    int64_t width;
    const void *rows;
    const void *residual; /* optional; may be y */
    void *y;
} qv_mix_rows_args;

/* A weight's gradient is the dot product of its choice's rows of `hidden` and `grad_hidden`. Both
 * rows are then multiplied by the weight, in place. */
typedef struct qv_weigh_rows_args {
    qv_choices choices;
    qv_dtype dtype;
    int64_t width;
    void *hidden, *grad_hidden;
    void *grad_weights; /* optional; 0 for a skipped choice, and NaN for an index outside */
} qv_weigh_rows_args;

/* This file's part of QV_BACKEND_OPS in backend.h. */
#define QV_EXPERTS_OPS(X)                                                                          \
    X(choose_experts, qv_choose_experts_args)                                                      \
    X(sort_choices, qv_choices)                                                                    \
    X(grouped_product, qv_grouped_product_args)                                                    \
    X(grouped_gradient, qv_grouped_gradient_args)                                                  \
    X(mix_rows, qv_mix_rows_args)                                                                  \
    X(weigh_rows, qv_weigh_rows_args)

#endif
