/* Block-wise quantization of elements [begin, end), where `begin` starts a block. */
#ifndef QV_CPU_KERNELS_BLOCKWISE_H
#define QV_CPU_KERNELS_BLOCKWISE_H

#include "backend/op_args.h"

/* A caller's book in ascending order, for a binary search. */
typedef struct qv_sorted_book {
    float midpoints[QV_CODE_BOOK_SIZE]; /* [i] is between entries i and i + 1 */
    int32_t codes[QV_CODE_BOOK_SIZE];
} qv_sorted_book;

typedef struct qv_blockwise_kernels {
    /* `custom` is NULL for a dynamic book. */
    void (*quantize)(const qv_blockwise_quantize_args *args, const qv_sorted_book *custom,
                     int64_t begin, int64_t end);
    void (*dequantize)(const qv_blockwise_dequantize_args *args, int64_t begin, int64_t end);
} qv_blockwise_kernels;

#endif
