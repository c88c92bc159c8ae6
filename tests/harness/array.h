/* Arrays: a test's packed host copy of a tensor. They last as long as the innermost case. */
#ifndef HARNESS_ARRAY_H
#define HARNESS_ARRAY_H

#include "quaver/quaver.h"

typedef struct shape {
    int32_t rank;
    int64_t sizes[6];
} shape;

#define SHAPE(...) ((shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})
#define SCALAR ((shape){0, {0}})

typedef struct array {
    qv_dtype dtype;
    shape shape;
    int64_t count;
    int64_t rows, columns; /* the last size is `columns`, and the others multiply to `rows` */
    size_t bytes;
    void *data;
    bool uploaded; /* clear it after writing to `data`; `set` does */
    struct storage *storage;
} array;

/* The library's three float types are the first three dtypes. */
#define EACH_FLOAT(dtype) for (qv_dtype dtype = QV_F32; dtype <= QV_BF16; dtype++)

/* Element `index` of the flattened array. `set` rounds to the nearest, ties to even. */
double get(const array *a, int64_t index);
void get_many(const array *a, int64_t first, int64_t count, double *values);
void set(array *a, int64_t index, double value);
double round_to(qv_dtype dtype, double value);
void fill_row(array *a, int64_t row, double value);

array *zeros(qv_dtype dtype, shape sizes);
array *filled(qv_dtype dtype, shape sizes, double value);
array *from_doubles(qv_dtype dtype, shape sizes, const double *values);
array *gaussian(qv_dtype dtype, shape sizes, double deviation);
array *uniform(qv_dtype dtype, shape sizes, double low, double high);
array *integers(qv_dtype dtype, shape sizes, int64_t lowest, int64_t highest);

/* N(0, 1) clipped to 5, then `outliers` random columns times 20, each with an entry past 6. */
array *standard_input(qv_dtype dtype, shape sizes, int64_t outliers);

/* These give copies, and NULL for NULL. */
array *reshaped(const array *a, shape sizes);
array *copy_of(const array *a);
array *zeros_like(const array *a);
array *transposed(const array *a);
array *rows_of(const array *a, int64_t first, int64_t count);

/* Element [r, c] is a's [r % rows, c % columns]. A big problem made so has a small reference. */
array *repeated(const array *a, shape sizes);

#endif
