/* The float layers' formulas in float64. Each function gives a new matrix. */
#ifndef REFERENCE_LAYERS_H
#define REFERENCE_LAYERS_H

#include "harness/harness.h"

matrix times_transpose(matrix a, matrix b); /* a b^T */
matrix transpose(matrix a);
matrix column_sums(matrix a);

/* a's rows or columns repeated until there are this many. */
matrix extended(matrix a, int64_t rows, int64_t columns);

/* The bias may be NULL. */
matrix plus_bias(matrix a, const array *bias);

int64_t activated_columns(int64_t columns, qv_activation activation);
matrix activated(matrix z, qv_activation activation);
matrix activation_gradient(matrix grad_y, matrix z, qv_activation activation);
array *relu_mask(const array *z);

#endif
