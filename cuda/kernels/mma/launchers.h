/* Launchers of the GEMMs on mma.sync. Turing's take bf16 narrowed to f16, as narrow.cuh says. */
#ifndef QV_CUDA_KERNELS_MMA_LAUNCHERS_H
#define QV_CUDA_KERNELS_MMA_LAUNCHERS_H

#include "kernels/dense.h"
#include "kernels/int8.h"

/* Int8 operands are as qv_fits_tiled_kernels asks, and their depth is a multiple of this. */
#define QV_MMA_DEPTH_STEP 16

typedef struct qv_mma_plan {
    int tile_m, tile_n;
    int tiles;
    int shares;             /* blocks that divide a tile's depth; more than one needs `arrivals` */
    float *partial_sums;    /* with more than one: room for a tile from each block */
    float *narrowing_units; /* [m], if the gathered columns were narrowed */
} qv_mma_plan;

/* The whole product in one kernel. From capability 8.0; and on any GPU. */
QV_LAUNCHER qv_launch_ampere_product(const qv_gpu *gpu, const qv_scaled_product *product,
                                     const qv_mma_plan *plan);
QV_LAUNCHER qv_launch_turing_product(const qv_gpu *gpu, const qv_scaled_product *product,
                                     const qv_mma_plan *plan);

/* For i8 operands, of which b alone is transposed. */
QV_LAUNCHER qv_launch_integer_gemm(const qv_gpu *gpu, const qv_gemm *gemm);

/* weight_only for 16-bit x, with k a multiple of 16, and x and the codes 16-byte aligned. A block
 * takes these features against a slab of rows, and this many columns at a time. */
enum { QV_BATCH_FEATURES = 128, QV_BATCH_DEPTH = 128, QV_MOST_BATCH_SHARES = 8 };

QV_HOST_DEVICE int qv_batch_slab_rows(int64_t m) {
    return m <= 32 ? 32 : 64;
}

typedef struct qv_batch_job {
    qv_int8_linear_args args;
    const float *narrowing_units; /* [m], if args.x is the layer's bf16 input narrowed */
    int shares;                   /* blocks that divide a tile's depth */
    float *partial_sums;          /* with more than one: [shares, m, n rounded up to 4] */
} qv_batch_job;

QV_LAUNCHER qv_launch_ampere_batch(const qv_gpu *gpu, const qv_batch_job *job);
QV_LAUNCHER qv_launch_turing_batch(const qv_gpu *gpu, const qv_batch_job *job);

/* qv_launch_small_batch for a job of one share, whose input may be narrowed. */
QV_LAUNCHER qv_launch_turing_small_batch(const qv_gpu *gpu, const qv_batch_job *job);

/* A bf16 matrix as it lies in memory. */
typedef struct qv_stored_matrix {
    const void *data;
    int64_t rows, columns, pitch;
} qv_stored_matrix;

static inline bool qv_has_whole_packs(const qv_stored_matrix *matrix) {
    return (matrix->columns | matrix->pitch) % 8 == 0 && is_aligned(matrix->data, 16);
}

/* Finds each row's unit. `narrowed` is optional, and needs columns in multiples of 8. */
QV_LAUNCHER qv_launch_narrow_rows(const qv_gpu *gpu, const qv_stored_matrix *matrix, float *units,
                                  void *narrowed);
QV_LAUNCHER qv_launch_column_units(const qv_gpu *gpu, const qv_stored_matrix *matrix, float *units);

/* Narrows a bf16 product's gathered matrices in place, and gives the units of x's rows. */
QV_LAUNCHER qv_launch_narrow_gathered(const qv_gpu *gpu, const qv_scaled_product *product,
                                      float *units);

/* A bf16 product of any depth and alignment, in square tiles. */
enum { QV_NARROWED_TILE = 128 };

typedef struct qv_narrowed_gemm {
    qv_gemm gemm;
    qv_stored_matrix a, b;
    float *a_units, *b_units; /* [m] and [n] */
} qv_narrowed_gemm;

QV_LAUNCHER qv_launch_narrowed_gemm(const qv_gpu *gpu, const qv_narrowed_gemm *job);

#endif
