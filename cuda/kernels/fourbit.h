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

/* The kernels below use tensor cores. They take a 4-bit weight and an input that pass this, and no
 * output with a mask. */
static inline bool qv_fits_fourbit_kernels(const qv_foreign_weight *weight, qv_dtype dtype,
                                           const void *input) {
    const qv_fourbit_weight *parts = &weight->fourbit.parts;
    return dtype != QV_F32 && min64(parts->n, parts->k) > 0 && parts->k % 32 == 0 &&
           max64(parts->n, parts->k) < 1 << 21 &&
           parts->first + parts->n * parts->k < INT64_C(1) << 36 && is_aligned(parts->codes, 16) &&
           is_aligned(input, 16);
}

/* The columns that a warp decodes at a time. */
enum { QV_FOURBIT_SPAN = 256 };

/* At the speed that the weight can be read, once for every 16 rows. */
QV_LAUNCHER qv_launch_fourbit_few_rows(const qv_gpu *gpu, const qv_foreign_layer *layer);

/* That kernel holds up to this many rows of x in shared memory, if they fit beside the rest. Their
 * padding puts neighbouring rows in different banks. */
enum { QV_HELD_ROWS = 8, QV_HELD_PADDING = 32, QV_BYTES_BESIDE_X = 52 << 10 };

static inline int64_t qv_held_bytes(const qv_foreign_layer *layer) {
    return 2 * layer->m * (round_up(layer->weight.k, QV_FOURBIT_SPAN) + QV_HELD_PADDING);
}

static inline bool qv_few_rows_hold_x(const qv_gpu *gpu, const qv_foreign_layer *layer) {
    return layer->m <= QV_HELD_ROWS &&
           qv_held_bytes(layer) <= gpu->max_shared_bytes - QV_BYTES_BESIDE_X;
}

/* Whether it can take the layer's norm too, for which x must fit its registers. */
enum { QV_NORMALIZED_SPANS = 64 };
static inline bool qv_few_rows_normalize(const qv_gpu *gpu, const qv_foreign_layer *layer) {
    return qv_few_rows_hold_x(gpu, layer) && is_aligned(layer->norm.gain, 16) &&
           layer->m * ceil_div(layer->weight.k, QV_FOURBIT_SPAN) <= QV_NORMALIZED_SPANS;
}

typedef struct qv_fourbit_tiles {
    int rows;  /* a power of two from 16 to 256 */
    int lines; /* of the weight: 128, or up to 64 rows also 64 */
    int split; /* how many blocks share out k */
} qv_fourbit_tiles;

enum { QV_MOST_FOURBIT_SPLIT = 4 };

/* The rest need Hopper's wgmma, and take no norm. This one has a block for each tile. */
QV_LAUNCHER qv_launch_fourbit_tiles(const qv_gpu *gpu, const qv_foreign_layer *layer,
                                    const qv_fourbit_tiles *tiles);

/* In these two, a block goes through tiles of this size. n is a multiple of 8, and the output is
 * 16-byte aligned. The layer has no activation, and its residual, if any, is y. */
enum { QV_WIDE_ROWS = 256, QV_WIDE_COLUMNS = 128 };
QV_LAUNCHER qv_launch_fourbit_wide(const qv_gpu *gpu, const qv_foreign_layer *layer);

/* `scales` is scratch for k / 32 rows of n 16-bit values, with n rounded up to QV_GRADIENT_LINES.
 */
enum { QV_GRADIENT_LINES = 64 };
QV_LAUNCHER qv_launch_fourbit_wide_gradient(const qv_gpu *gpu, const qv_foreign_gradient *gradient,
                                            void *scales);

#endif
