/* Launchers of the int8 layer's kernels. Their qv_layer_output has neither a mask nor SwiGLU. */
#ifndef QV_CUDA_KERNELS_INT8_H
#define QV_CUDA_KERNELS_INT8_H

#include "kernels/common/sizes.h"
#include "kernels/gpu.h"
#include "kernels/hopper/plan.h"

/* Int8 rows, `pitch` bytes apart, with a scale each. */
typedef struct qv_code_rows {
    const int8_t *codes;
    int64_t pitch;
    const float *scales;
} qv_code_rows;

/* Blocks that share a tile of a product count their arrivals in one of this many words. */
#define QV_ARRIVALS 256

/* A weight up to this size can come into L2 whole while x is quantized. */
#define QV_SMALL_WEIGHT_BYTES (INT64_C(9) << 19)

/* Weights that a quantizer brings into L2 for the product after it, while it waits for the kernel
 * before it. The address and the size are multiples of 16. */
typedef struct qv_lookahead {
    const int8_t *weight;
    int bytes;
} qv_lookahead;

/* A row's pack flags have a bit for each 8 columns, which is set if they hold an outlier. */
#define QV_FLAG_WORD_COLUMNS 256
#define QV_MAX_FLAGGED_COLUMNS 16384

typedef struct qv_row_quantization {
    qv_dtype dtype;
    int64_t rows, columns;
    const void *x;
    float threshold;
    uint32_t *outlier_bits; /* a bit a column; with a threshold only */
    int8_t *codes;          /* 0 for the outlier entries alone */
    int64_t pitch;
    float *scales;      /* NULL, like the codes, to look for outliers only */
    uint32_t *arrivals; /* optional: cleared here, for the product that follows */
    /* [words, rows], in place of outlier_bits. For 16-bit x, with aligned rows of whole packs. */
    uint32_t *pack_flags;
    qv_lookahead ahead;
} qv_row_quantization;

QV_LAUNCHER qv_launch_quantize_rows(const qv_gpu *gpu, const qv_row_quantization *job);

/* A gathered matrix is 16-bit, in panels [rows, QV_PANEL_COLUMNS] one after the other, and is
 * padded with zeros to a multiple of QV_PANEL_STEP columns. */
#define QV_PANEL_COLUMNS 64
#define QV_PANEL_STEP 16

/* The columns of one call that hold an outlier. Only the GPU knows how many there are. Up to
 * `capacity` of them are gathered. If there are more, the gathered matrices get all k columns
 * instead, with x's codes in place of what is quantized, and no integer product is left. */
typedef struct qv_outliers {
    const void *x;         /* [m, k]; NULL if outliers are off */
    float entry_threshold; /* entries of these columns below it stay quantized; 0: none does */
    int64_t *count;
    uint32_t *columns;                  /* ascending; not listed past the capacity */
    void *gathered_x, *gathered_weight; /* optional */
    int64_t capacity;           /* in whole panels; x's further panels may overlap its codes */
    const uint32_t *pack_flags; /* or only these and x, for a product that gathers for itself */
} qv_outliers;

/* Lists the columns that `rows` flagged, sets `flags` (optional, a byte a column) and gathers them
 * from x and from weight_codes [n, k]. Without an entry_threshold it also zeroes their codes. */
QV_LAUNCHER qv_launch_gather_outliers(const qv_gpu *gpu, const qv_row_quantization *rows,
                                      const qv_outliers *outliers, uint8_t *flags,
                                      const int8_t *weight_codes, int64_t n);

/* Overwrites grad_weight's outlier columns with the float product. */
QV_LAUNCHER qv_launch_outlier_weight_gradient(const qv_gpu *gpu,
                                              const qv_int8_backward_weight_args *args,
                                              const qv_outliers *outliers);

/* With a transposed_pitch, the codes are written as [columns, that pitch]. `largest` is scratch. */
QV_LAUNCHER qv_launch_quantize_columns(const qv_gpu *gpu, const qv_int8_quantize_args *args,
                                       int64_t transposed_pitch, uint32_t *largest);

QV_LAUNCHER qv_launch_requantize_rows(const qv_gpu *gpu, const qv_int8_requantize_args *args);

/* The rows of codes are `pitch` bytes apart. */
QV_LAUNCHER qv_launch_dequantize_rows(const qv_gpu *gpu, const qv_int8_dequantize_rows_args *args,
                                      int64_t pitch);

/* output = (a b^T a.scales / 127 + x[:, outliers] b[:, outliers]^T) b.scales / 127 */
typedef struct qv_scaled_product {
    qv_dtype dtype;
    int64_t m, n, k;
    qv_code_rows a, b;
    qv_outliers outliers;
    qv_layer_output output;
    uint32_t *arrivals; /* optional: zeros, which the product leaves so */
    int64_t spare_rows; /* of a, past its m: they may be read, and their results are dropped */
    bool rotated;       /* no outliers, and each step rounds as qv_rotated_output's */
    bool accumulates;   /* the rounded result is added to y */
} qv_scaled_product;

/* Whether the kernels that work in tiles on tensor cores can take these operands: 16-byte aligned
 * rows, sums that fit int32, and sizes well within their 32-bit coordinates. */
static inline bool qv_fits_tiled_kernels(int64_t m, int64_t n, int64_t k, qv_code_rows a,
                                         qv_code_rows b) {
    return k > 0 && k <= QV_INT8_MAX_DEPTH && max64(m, n) <= 1 << 24 &&
           max64(a.pitch, b.pitch) <= 1 << 23 && (a.pitch | b.pitch) % 16 == 0 &&
           is_aligned(a.codes, 16) && is_aligned(b.codes, 16);
}

/* Finishes it from a b^T, given as the sum of `parts` i32 matrices [m, pitch]. */
QV_LAUNCHER qv_launch_scale_product(const qv_gpu *gpu, const qv_scaled_product *product,
                                    const int32_t *sums, int64_t pitch, int64_t parts);

/* The whole of it in one kernel: see hopper_plan.h for when and how. */
QV_LAUNCHER qv_launch_hopper_product(const qv_gpu *gpu, const qv_scaled_product *product,
                                     const qv_hopper_plan *plan);

/* weight_only in one launch, on tensor cores: 16-bit x of at most this many rows, k a multiple of
 * 16, x and the codes 16-byte aligned. */
#define QV_SMALL_BATCH_ROWS 16
QV_LAUNCHER qv_launch_small_batch(const qv_gpu *gpu, const qv_int8_linear_args *args);

/* The same on Hopper, for more rows. */
#define QV_HOPPER_BATCH_ROWS 512
QV_LAUNCHER qv_launch_hopper_weight_only(const qv_gpu *gpu, const qv_int8_linear_args *args,
                                         const qv_hopper_plan *plan);

/* The same for any dtype and alignment, without tensor cores. */
#define QV_FEW_ROWS 8
QV_LAUNCHER qv_launch_few_rows(const qv_gpu *gpu, const qv_int8_linear_args *args);

/* Fills with NaN each row of z [m, n] whose row of x [m, k] holds a NaN or Inf. */
QV_LAUNCHER qv_launch_spread_non_finite(const qv_gpu *gpu, const qv_int8_layer *layer,
                                        const void *x, void *z);

QV_LAUNCHER qv_launch_transform(const qv_gpu *gpu, const qv_int8_transform_args *args);
QV_LAUNCHER qv_launch_extract_columns(const qv_gpu *gpu, const qv_extract_columns_args *args);

#endif
