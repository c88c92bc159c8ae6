/* Launchers of the kernels for NF4 and FP4, and for float weights of another dtype than x. */
#ifndef QV_CUDA_KERNELS_FOURBIT_H
#define QV_CUDA_KERNELS_FOURBIT_H

#include "backend/fourbit_table.h"
#include "kernels/common/sizes.h"
#include "kernels/gpu.h"

/* A 4-bit weight with what a kernel needs to decode it. */
typedef struct qv_gpu_fourbit {
    qv_fourbit_weight parts;
    qv_fourbit_table table;
    const float *book; /* of the scales' codes, on the device; NULL unless nested */
    int block_shift;   /* log2 of the block size */
} qv_gpu_fourbit;

/* A weight [n, k] that isn't stored in its layer's dtype: floats if they are given, else 4 bits. */
typedef struct qv_foreign_weight {
    int64_t n, k;
    const void *floats;
    qv_dtype dtype; /* of the floats */
    qv_gpu_fourbit fourbit;
} qv_foreign_weight;

/* The part of a weight that has `rows` rows from `top` on, and `columns` from `left` on. */
typedef struct qv_window {
    int64_t top, rows, left, columns;
} qv_window;

/* Writes a window as a packed matrix. With `indices`, its row i is the weight's row indices[i]. */
QV_LAUNCHER qv_launch_decode_window(const qv_gpu *gpu, const qv_foreign_weight *weight,
                                    const qv_window *window, const int32_t *indices, qv_dtype dtype,
                                    void *matrix);

typedef struct qv_fourbit_encoding {
    qv_gpu_fourbit weight, previous;
    qv_dtype dtype;
    const void *matrix;
    uint64_t seed;
    int64_t blocks;
    float *scales;    /* of each block, before they are nested */
    uint8_t *changes; /* with a previous weight: each block's qv_block_change */
} qv_fourbit_encoding;

/* The steps of encoding, in their order. All but the first are for a changed weight. The scales are
 * nested between the second, which finds their mean in the offset, and the third. */
QV_LAUNCHER qv_launch_round_to_nearest(const qv_gpu *gpu, const qv_fourbit_encoding *job);
QV_LAUNCHER qv_launch_keep_offset(const qv_gpu *gpu, const qv_fourbit_encoding *job);
QV_LAUNCHER qv_launch_keep_nested_scales(const qv_gpu *gpu, const qv_fourbit_encoding *job);
QV_LAUNCHER qv_launch_round_at_random(const qv_gpu *gpu, const qv_fourbit_encoding *job);

typedef struct qv_foreign_layer {
    qv_foreign_weight weight;
    qv_dtype dtype;
    int64_t m;
    const void *x;
    qv_layer_output output;
    qv_input_norm norm;
    const void *residual;
} qv_foreign_layer;

/* Products without tensor cores, for any dtype, size and alignment, and up to this many rows. The
 * layer has no norm, residual, mask or SwiGLU. */
#define QV_PLAIN_FOREIGN_ROWS 32
QV_LAUNCHER qv_launch_plain_foreign_layer(const qv_gpu *gpu, const qv_foreign_layer *layer);

typedef struct qv_foreign_gradient {
    qv_foreign_weight weight;
    qv_dtype dtype;
    int64_t m;
    const void *grad_z;
    void *grad_x;
} qv_foreign_gradient;

QV_LAUNCHER qv_launch_plain_foreign_gradient(const qv_gpu *gpu, const qv_foreign_gradient *job);

#endif
