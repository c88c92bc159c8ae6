/* The dynamic code books as the block-wise and optimizer suites use them. */
#ifndef OPTIMIZER_BOOKS_H
#define OPTIMIZER_BOOKS_H

#include "../harness/harness.h"

#define EACH_BOOK(book)                                                                            \
    for (qv_code_book book = QV_CODE_BOOK_SIGNED; book <= QV_CODE_BOOK_UNSIGNED; book++)
#define EACH_BLOCK_SIZE(size)                                                                      \
    for (int64_t size = QV_MIN_BLOCK_SIZE; size <= QV_MAX_BLOCK_SIZE; size *= 2)

/* The library's own, which the block-wise suite pins. */
const float *book_values(qv_code_book book);

/* That of the second moments that a step stores. */
const float *wide_book(void);

/* In an ascending book: the last entry that is at most x (or else the first), and the nearest. */
int code_at_most(const float *book, double x);
int nearest_code(const float *book, double x);

static inline int64_t block_count(int64_t count, int64_t block_size) {
    return (count + block_size - 1) / block_size;
}

/* For tensors too big to mirror in an array: zeros [count], and the value of one element. */
qv_tensor *big_zeros(qv_dtype dtype, int64_t count);
double read_element(const qv_tensor *tensor, int64_t index);
void write_element(qv_tensor *tensor, int64_t index, double value);

#endif
