/* A quantized matrix [N, K]: a format, and the tensors (its parts) that the format stores.
 *
 * qv_weight_quantize makes one from floats, qv_weight_borrow from parts that exist, and
 * qv_weight_create for qv_weight_quantize_into to fill. qv_int8_weight_destroy frees any of them:
 * qv_int8_weight is the same type as qv_weight, and what takes one takes every format.
 */
#ifndef QUAVER_WEIGHT_H
#define QUAVER_WEIGHT_H

#include "quaver/tensor.h"

#define QV_MAX_WEIGHT_PARTS 4
#define QV_NESTED_BLOCKS 256 /* a run of this many blocks shares a nested scale */
#define QV_FROM_CODES (-1)   /* in place of both sizes of a weight: see qv_weight_borrow */

typedef enum qv_format {
    /* LLM.int8(), in bitsandbytes' layout: W = codes * scale / 127. Its parts are "codes"
     * (i8 [N, K]) and "scales" (f32 [N], each row's absmax). */
    QV_FORMAT_INT8 = 0,
    /* The same for W turned by a fixed orthogonal matrix, in groups of 64 along K. A layer turns
     * and quantizes its input too, which spreads outliers thin, so it has no threshold or mode. The
     * bits of a row of its output depend on that row alone, on every device. */
    QV_FORMAT_INT8_ROTATED,
    /* bitsandbytes' two 4-bit formats, in its layout. The flattened matrix is cut into blocks,
     * which run across rows, and W = table[code] * scale, with the tables that fourbit.h gives.
     * The parts are "codes" (u8 [ceil(N K / 2), 1], a byte's high half first) and "scales" (f32
     * [blocks], each block's absmax). If the weight is nested, "scales" is u8, and a block's scale
     * is its entry of QV_CODE_BOOK_SIGNED times "nested_scales" (f32 [ceil(blocks / 256)]) plus
     * "nested_offset" (f32 []). */
    QV_FORMAT_NF4,
    QV_FORMAT_FP4
} qv_format;

/* What a part has one element for, and so its shape. */
typedef enum qv_part_extent {
    QV_PER_VALUE = 0,     /* [N, K] */
    QV_PER_ROW,           /* [N] */
    QV_PER_PAIR,          /* [ceil(N K / 2), 1] */
    QV_PER_BLOCK,         /* [ceil(N K / block_size)] */
    QV_PER_RUN_OF_BLOCKS, /* [ceil(blocks / QV_NESTED_BLOCKS)] */
    QV_PER_WEIGHT         /* [] */
} qv_part_extent;

typedef struct qv_part_info {
    const char *name;
    const char *key; /* what follows the layer's name and a dot in a file; NULL: in the state */
    qv_dtype dtype;
    qv_part_extent extent;
} qv_part_info;

typedef struct qv_format_info {
    const char *name;   /* as "int8_rotated" */
    int32_t group_size; /* how many values are turned together; no scale depends on it */
    bool has_outliers;  /* its layers take a threshold and any mode */
    size_t part_count;
    const qv_part_info *parts;
    bool has_weight_only; /* its layers take the mode QV_INT8_WEIGHT_ONLY */
    /* The rest is 0 or NULL for a format with a scale a row. */
    int32_t block_size;                                   /* values to a scale, by default */
    const qv_part_info *nested_parts;                     /* of a nested weight, which has four */
    const char *state_key, *table_key, *nested_table_key; /* a file's other tensors: fourbit.h */
} qv_format_info;

/* A static description, or NULL for a value past the last format. */
QV_API const qv_format_info *qv_format_describe(qv_format format);

/* All of a weight but its values. */
typedef struct qv_weight_spec {
    size_t size;
    qv_format format;
    int64_t out_features, in_features;
    /* For a format with blocks. */
    int64_t block_size; /* a power of two from 32 to 4096; 0: the format's default */
    bool nested;        /* the scales are quantized too, to a byte each */
    qv_dtype dtype;     /* the float type that a file says it stands for; no op reads it */
} qv_weight_spec;

/* A spec with the format's default blocks, not nested. It checks nothing. */
static inline qv_weight_spec qv_weight_spec_of(qv_format format, int64_t out_features,
                                               int64_t in_features) {
    qv_weight_spec spec = {sizeof spec, format, out_features, in_features, 0, false, QV_F32};
    return spec;
}

typedef struct qv_part_description {
    size_t size;              /* set by the caller */
    const qv_part_info *part; /* NULL past the last */
    int32_t rank;
    int64_t shape[2];
} qv_part_description;

/* Checks `spec`, and describes part number `index` of such a weight. */
QV_API qv_status qv_weight_describe_part(const qv_weight_spec *spec, size_t index,
                                         qv_part_description *description);

/* A handle's description never changes, so threads may share it. */
typedef struct qv_int8_weight qv_weight;
typedef qv_weight qv_int8_weight;

/* Quantizes a float [N, K] matrix to the nearest codes, into a weight that owns its memory, on the
 * same device. A row or block holding a NaN or Inf stands for NaNs, so its outputs are NaN. For
 * other blocks than the default, or nested scales, use qv_weight_create. */
QV_API qv_status qv_weight_quantize(qv_context *context, const qv_tensor *matrix, qv_format format,
                                    qv_weight **weight);

/* A weight that owns its memory, on the context's device, for qv_weight_quantize_into to fill. It
 * stands for zeros. A block size or nesting is refused in a format without blocks. */
QV_API qv_status qv_weight_create(qv_context *context, const qv_weight_spec *spec,
                                  qv_weight **weight);

/* A weight over existing parts, without a copy. It keeps their memory alive, so their handles may
 * be destroyed. They are on one device, and have the order, dtypes and shapes that
 * qv_weight_describe_part gives. In a format without blocks, the codes have the weight's shape, so
 * both sizes in `spec` may be QV_FROM_CODES. */
QV_API qv_status qv_weight_borrow(const qv_weight_spec *spec, const qv_tensor *const *parts,
                                  qv_weight **weight);

/* Frees the handle, and its memory once nothing else refers to it; NULL is allowed. */
QV_API void qv_int8_weight_destroy(qv_int8_weight *weight);

typedef struct qv_int8_weight_info {
    size_t size; /* set by the caller */
    int64_t out_features;
    int64_t in_features;
    qv_device device;
    size_t bytes; /* of all its parts */
    qv_format format;
} qv_int8_weight_info;

/* Fills `info`, whose size is set. */
QV_API qv_status qv_int8_weight_describe(const qv_int8_weight *weight, qv_int8_weight_info *info);

/* Fills `spec`, whose size is set, with what qv_weight_create needs to make a weight like this. */
QV_API qv_status qv_weight_describe_spec(const qv_weight *weight, qv_weight_spec *spec);

/* A weight over `count` of the rows of `base` from row `first` on, whose memory it keeps alive.
 * That row must start a block, and in a nested weight a run of 256 blocks. A view that shares a
 * scale or an offset with other rows can't be quantized into. The view is the caller's to destroy.
 */
QV_API qv_status qv_weight_view_rows(const qv_weight *base, int64_t first, int64_t count,
                                     qv_weight **view);

/* Part number `index`, or NULL past the last. The handle is the weight's: don't destroy it. */
QV_API const qv_tensor *qv_weight_part(const qv_weight *weight, size_t index);

typedef struct qv_quantize_into_options {
    size_t size;
    uint64_t seed; /* with `previous`: give each matrix, and each change of it, its own */
    /* Without `previous`: look at a sample of the matrix, and if it was decoded from this format
     * and then changed a little, round it as if with `previous`. On a GPU the call then waits. */
    bool keep_small_changes;
} qv_quantize_into_options;

static inline qv_quantize_into_options qv_quantize_into_defaults(void) {
    qv_quantize_into_options options = {sizeof options, 0, false};
    return options;
}

/* Quantizes a float [N, K] matrix into the parts of `weight`, which no other call may be using.
 *
 * Give `previous` (optional, of the same format) if the matrix was made by changing what that
 * stands for, as in merging an adapter. Nearest codes would lose a change of less than half a step.
 * A value then rounds up or down at random, so that its mean is right, by a hash of the seed and
 * its index that is the same on every device. A row of which more than half moved by two steps or
 * more takes nearest codes, and an unchanged row keeps its codes. In a format with blocks, that
 * holds for blocks and one step, and both weights have one block size. */
QV_API qv_status qv_weight_quantize_into(qv_context *context, const qv_tensor *matrix,
                                         const qv_weight *previous,
                                         const qv_quantize_into_options *options,
                                         const qv_weight *weight);

typedef struct qv_quantize_parts_options {
    size_t size;
    qv_format format;
    uint64_t seed;
    int64_t block_size; /* these two as in qv_weight_spec */
    bool nested;
    bool keep_small_changes; /* as in qv_quantize_into_options */
} qv_quantize_parts_options;

static inline qv_quantize_parts_options qv_quantize_parts_defaults(void) {
    qv_quantize_parts_options options = {sizeof options, QV_FORMAT_INT8, 0, 0, false, false};
    return options;
}

/* qv_weight_quantize_into for a weight's parts as separate tensors, which is the form that the op
 * table has. They are as qv_weight_describe_part gives them, and NULL past the last. */
QV_API qv_status qv_weight_quantize_parts(qv_context *context, const qv_tensor *matrix,
                                          const qv_weight *previous,
                                          const qv_quantize_parts_options *options,
                                          qv_tensor *part0, qv_tensor *part1, qv_tensor *part2,
                                          qv_tensor *part3);

/* Copies the weight's parts to tensors like them on its device, which are NULL past the last. */
QV_API qv_status qv_weight_export_parts(qv_context *context, const qv_weight *weight,
                                        qv_tensor *part0, qv_tensor *part1, qv_tensor *part2,
                                        qv_tensor *part3);

/* Writes W, which the weight stands for, to a float [N, K] matrix. */
QV_API qv_status qv_int8_weight_dequantize(qv_context *context, const qv_int8_weight *weight,
                                           qv_tensor *matrix);

/* Float y [..., K] = the rows `indices` (i32 [...]) of the matrix that `table` stands for, so that
 * one weight can be both an embedding and a head. An index outside it gives a row of NaN. */
QV_API qv_status qv_weight_embedding(qv_context *context, const qv_weight *table,
                                     const qv_tensor *indices, qv_tensor *y);

#endif
