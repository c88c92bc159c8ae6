/* Launchers of the adapters' kernels. Each takes the products of several adapters in one launch.
 *
 * Activations and their gradients are "wide" matrices, which these kernels read at the speed of
 * memory. The "thin" ones have the rank as one of their sizes. */
#ifndef QV_CUDA_KERNELS_LORA_H
#define QV_CUDA_KERNELS_LORA_H

#include "backend/dropout_rule.h"
#include "backend/training_args.h"
#include "kernels/common/sizes.h"
#include "kernels/gpu.h"

enum {
    QV_RANK_UNIT = 4,        /* a padded rank is a multiple of this */
    QV_WIDE_UNIT = 8,        /* columns that move together */
    QV_SLICE_COLUMNS = 1024, /* of a wide row, whose products one block sums */
    QV_FEW_LORA_ROWS = 64
};

typedef struct qv_wide {
    void *data;
    int64_t columns, stride;
    bool whole;         /* every unit of columns is complete, and aligned to 16 bytes */
    qv_dropout dropout; /* drops nothing if its threshold is 0 */
} qv_wide;

/* A matrix of an adapter, or of its gradient, as it is or transposed. */
typedef struct qv_thin {
    void *data;
    qv_dtype dtype;
    int64_t rows, columns, row_stride, column_stride;
} qv_thin;

/* An f32 copy [rows, columns] of `source`, padded with zeros. */
typedef struct qv_padding {
    qv_thin source;
    float *padded;
    int64_t rows, columns;
} qv_padding;

typedef struct qv_paddings {
    int count;
    qv_padding list[3 * QV_MAX_LORA_PARTS];
} qv_paddings;

QV_LAUNCHER qv_launch_pad_thin(const qv_gpu *gpu, const qv_paddings *job);

/* What the wide matrices of a launch share. */
typedef struct qv_wide_rows {
    qv_dtype dtype;
    int64_t m;
    bool has_tf32; /* the GPU's tensor cores take it */
    /* For the kernels of few rows, which give the same bits. They need TF32, a 16-bit dtype, whole
     * units and no dropout. */
    bool are_few;
} qv_wide_rows;

/* A wide matrix times a thin one, in parts that add up to it. */
typedef struct qv_low {
    float *sums;          /* [slices, m, rank] */
    int64_t slices, rank; /* which is padded */
    /* With an RMSNorm, [slices, m]: the wide rows' squares. The total is then divided by the root
     * of their mean plus eps. */
    float *squares;
    float inverse_columns, eps;
} qv_low;

/* low = dropout(norm(wide)) down^T. The slices depend on the columns alone, so a row's bits don't
 * depend on the number of rows. */
typedef struct qv_shrinking {
    qv_wide wide;
    const float *down; /* [low.rank, the columns in whole units] */
    qv_low low;
    /* Optional results of qv_launch_sum_slices. */
    float *factors; /* [m]: what the norm multiplied each row by, or 1 */
    float *copy;    /* [m, copied_rank]: the total, each row times its `copy_factors` if given */
    const float *copy_factors;
    int64_t copied_rank;
} qv_shrinking;

typedef struct qv_shrinkings {
    qv_wide_rows rows;
    /* Optional, of the one wide matrix that all then have. They share their `squares`. The gains
     * are whole units, of f32 or of the rows' dtype. */
    qv_input_norm norm;
    int count;
    qv_shrinking list[QV_MAX_LORA_PARTS];
} qv_shrinkings;

QV_LAUNCHER qv_launch_shrink(const qv_gpu *gpu, const qv_shrinkings *job);

/* Leaves each total in its first slice. */
QV_LAUNCHER qv_launch_sum_slices(const qv_gpu *gpu, const qv_shrinkings *job);

/* wide += scale dropout(low up^T) */
typedef struct qv_expansion {
    qv_wide wide;
    qv_low low;      /* of rank 0 where there is nothing to add */
    const float *up; /* [columns, low.rank] */
    float scale;
} qv_expansion;

typedef enum qv_expansion_kind {
    QV_EXPAND_APART,    /* each has its own wide matrix */
    QV_EXPAND_TOGETHER, /* all add to the same one, which is rounded once */
    /* Two apart, a gate and an up. `gated` gets their SwiGLU. */
    QV_EXPAND_GATED,
    /* Together, into the gradient of SwiGLU(gates). `grad_gates` gets what follows from that, and
     * the wide matrix is replaced by SwiGLU(gates). */
    QV_EXPAND_GATED_BACKWARD
} qv_expansion_kind;

typedef struct qv_expansions {
    qv_wide_rows rows;
    qv_expansion_kind kind;
    int count;
    qv_expansion list[QV_MAX_LORA_PARTS];
    qv_wide gated, gates[2], grad_gates[2];
} qv_expansions;

/* Takes each low's total. */
QV_LAUNCHER qv_launch_expand(const qv_gpu *gpu, const qv_expansions *job);

/* Takes the slices, for rows that are few, and apart or gated. */
QV_LAUNCHER qv_launch_expand_few(const qv_gpu *gpu, const qv_expansions *job);

/* gradient [rank, columns] = scale low^T dropout(wide) */
typedef struct qv_thin_gradient {
    qv_wide wide;
    const float *low; /* [m, rank], with rows `low_stride` apart and any alignment */
    int64_t low_stride;
    qv_thin gradient;
    float scale;
    qv_input_norm norm; /* optional: each column is multiplied by its gain */
} qv_thin_gradient;

typedef struct qv_thin_gradients {
    qv_wide_rows rows;
    bool accumulate;
    int count;
    qv_thin_gradient list[2 * QV_MAX_LORA_PARTS];
} qv_thin_gradients;

QV_LAUNCHER qv_launch_thin_gradients(const qv_gpu *gpu, const qv_thin_gradients *job);

QV_LAUNCHER qv_launch_digest(const qv_gpu *gpu, const qv_digest_args *args);

#endif
