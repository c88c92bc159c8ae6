/* Comparing results with float64 references. Each check fails the test, which goes on, and gives
 * whether it passed. A reference with fewer rows or columns than the result stands for its
 * repetition (see `repeated`). NaN must meet NaN, and an infinity the same infinity. */
#ifndef HARNESS_COMPARE_H
#define HARNESS_COMPARE_H

#include "array.h"

typedef struct matrix {
    int64_t rows, columns;
    double *at;
    double typical; /* an entry's usual size, for a matrix too small to show it; may be 0 */
} matrix;

matrix new_matrix(int64_t rows, int64_t columns);
matrix to_matrix(const array *a);

/* The contract's bound on a layer's relative Frobenius error. */
double error_bound(qv_dtype dtype);

double relative_error(const array *result, matrix wanted);

/* The relative Frobenius error is within the bound, and no single element is far off for its row
 * and column. `expect_close` takes the bound of the result's dtype. */
bool expect_close(const char *what, const array *result, matrix wanted);
bool expect_within(const char *what, const array *result, matrix wanted, double bound);

/* Each element is the rounding of a value within relative * |wanted| + absolute of its own. */
bool expect_elements(const char *what, const array *result, matrix wanted, double relative,
                     double absolute);

/* The same, with a slack of its own for each. */
bool expect_inside(const char *what, const array *result, matrix wanted, matrix slack);
bool expect_equal(const char *what, const array *result, matrix wanted);

/* The same bits; two NULLs pass. */
bool expect_same(const char *what, const array *result, const array *wanted);

#endif
