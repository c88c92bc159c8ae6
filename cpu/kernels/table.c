/* A tier's table: the families of its vector instruction set, overlaid with what it improves. */
#include "kernels/kernels.h"

#define INHERIT(member, tag) .member = &QV_WITH_SUFFIX(tag, QV_VECTOR_TIER),

const qv_cpu_kernels QV_TIERED(qv_cpu_kernels) = {
    .float_gemm = &QV_WITH_SUFFIX(qv_float_gemm, QV_VECTOR_TIER),
    .int8_gemm = &QV_TIERED(qv_int8_gemm),
    QV_VECTOR_FAMILIES(INHERIT)};
