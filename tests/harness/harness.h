/* All that a suite needs. A test runs once on each target, and usually reads:
 *
 *   TEST(copy_converts) {
 *       CASE("%s", qv_dtype_name(dtype)) {
 *           array *x = gaussian(QV_F32, SHAPE(3, 5), 1.0), *y = zeros(dtype, x->shape);
 *           RUN(qv_tensor_copy(context, in(x), out(y)));
 *           expect_close("y", y, to_matrix(x));
 *       }
 *   }
 */
#ifndef HARNESS_HARNESS_H
#define HARNESS_HARNESS_H

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "allocator.h"
#include "array.h"
#include "case.h"
#include "compare.h"
#include "heap.h"
#include "placement.h"
#include "property.h"
#include "runner.h"

#endif
