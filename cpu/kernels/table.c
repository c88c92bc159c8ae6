/* A tier's table: the families of its vector instruction set, overlaid with what it improves. */
#include "kernels/kernels.h"

#define DECLARE(member, tag) extern const struct tag QV_WITH_SUFFIX(tag, QV_VECTOR_TIER);
#define INHERIT(member, tag) .member = &QV_WITH_SUFFIX(tag, QV_VECTOR_TIER),

QV_VECTOR_FAMILIES(DECLARE)

const qv_cpu_kernels QV_TIERED(qv_cpu_kernels) = {QV_VECTOR_FAMILIES(INHERIT)};
