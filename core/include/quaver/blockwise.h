/* Block-wise 8-bit quantization. The flattened tensor is cut into blocks (the last may be short).
 * Each has a scale, its absmax, and each value the code of the book entry nearest to
 * x * (1 / scale). A scale below 2^-120 is stored as 0, with the code for zero; a block holding a
 * NaN or Inf gets scale NaN and that code too. */
#ifndef QUAVER_BLOCKWISE_H
#define QUAVER_BLOCKWISE_H

#include "quaver/tensor.h"

#define QV_CODE_BOOK_SIZE 256
#define QV_MIN_BLOCK_SIZE 32
#define QV_MAX_BLOCK_SIZE 4096

/* The dynamic books of "8-bit Optimizers via Block-wise Quantization", ascending. */
typedef enum qv_code_book {
    QV_CODE_BOOK_SIGNED = 0, /* over (-1, 1], with 0 at code 127 */
    QV_CODE_BOOK_UNSIGNED    /* over [0, 1] */
} qv_code_book;

/* Writes the value of each code, in host memory. */
QV_API qv_status qv_code_book_values(qv_code_book book, float values[QV_CODE_BOOK_SIZE]);

typedef struct qv_blockwise_options {
    size_t size;
    int64_t block_size; /* a power of two from 32 to 4096 */
    qv_code_book book;
    const qv_tensor *custom_book; /* replaces `book`: f32 [256], finite, in any order */
} qv_blockwise_options;

static inline qv_blockwise_options qv_blockwise_defaults(void) {
    qv_blockwise_options options = {sizeof options, 256, QV_CODE_BOOK_SIGNED, NULL};
    return options;
}

/* Quantizes float x of any shape into codes (u8, x's shape) and scales (f32 [blocks]).
 * With nested_scales and nested_offset (both or neither) the scales are quantized too: their mean
 * goes to nested_offset (f32, one element), and scale - mean, by the signed book and the same block
 * size, to scales (now u8 [blocks]) and nested_scales (f32 [ceil(blocks / block_size)]). */
QV_API qv_status qv_blockwise_quantize(qv_context *context, const qv_tensor *x,
                                       const qv_blockwise_options *options, qv_tensor *codes,
                                       qv_tensor *scales, qv_tensor *nested_scales,
                                       qv_tensor *nested_offset);

/* x (any float type, the codes' shape) = book[code] * scale. The other arguments and the options
 * are those of qv_blockwise_quantize. */
QV_API qv_status qv_blockwise_dequantize(qv_context *context, const qv_tensor *codes,
                                         const qv_tensor *scales, const qv_tensor *nested_scales,
                                         const qv_tensor *nested_offset,
                                         const qv_blockwise_options *options, qv_tensor *x);

#endif
