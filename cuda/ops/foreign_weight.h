/* Products with a weight that isn't stored in the layer's dtype, for any size and alignment. Few
 * rows read it as it is. For more, it is decoded into scratch a piece at a time, for cuBLASLt. */
#ifndef QV_CUDA_OPS_FOREIGN_WEIGHT_H
#define QV_CUDA_OPS_FOREIGN_WEIGHT_H

#include "kernels/fourbit.h"
#include "runtime/session.h"

/* The layer has no norm or residual. */
qv_status qv_cuda_foreign_layer(qv_call *call, const qv_foreign_layer *layer);

qv_status qv_cuda_foreign_gradient(qv_call *call, const qv_foreign_gradient *job);

#endif
