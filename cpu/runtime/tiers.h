/* The tiers of this build, and the choice among them. */
#ifndef QV_CPU_RUNTIME_TIERS_H
#define QV_CPU_RUNTIME_TIERS_H

#include "backend/call.h"
#include "kernels/kernels.h"

typedef struct qv_tier {
    const char *name;
    unsigned features;
    const qv_cpu_kernels *kernels; /* NULL if the build lacks the tier */
} qv_tier;

/* The fastest tier that this CPU runs, not past `cap` (optional). */
qv_status qv_choose_tier(qv_call *call, const char *cap, const qv_tier **chosen);

#endif
