/* Float64 values, each with how far the contract lets a result be from it. Unlike a bound on a
 * norm, that holds for one element, after cancellation, and beside rows of other magnitudes. */
#ifndef REFERENCE_ESTIMATE_H
#define REFERENCE_ESTIMATE_H

#include "layers.h"

/* A NaN value must be met by a NaN. Else a slack that isn't finite allows anything: it follows
 * from an intermediate value that may have overflowed. */
typedef struct estimate {
    matrix value, slack;
} estimate;

estimate exactly_known(matrix value);

/* An intermediate value as the library gave it, whose overflows spoil what follows from them. */
estimate observed(matrix value);

estimate transposed_estimate(estimate a);

/* a b^T + bias, in a layer of this dtype. The bias may be NULL. */
estimate estimate_product(estimate a, estimate b, const array *bias, qv_dtype dtype);
estimate estimate_column_sums(estimate a);

/* These round their first operand to the dtype. */
estimate estimate_rounded(estimate a, qv_dtype dtype);
estimate estimate_activated(estimate z, qv_activation activation, qv_dtype dtype);
estimate estimate_gradient(estimate grad_y, estimate z, qv_activation activation, qv_dtype dtype);

/* Passes for a NULL result. */
bool expect_estimate(const char *what, const array *result, estimate wanted);

#endif
