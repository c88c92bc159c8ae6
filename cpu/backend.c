/* The CPU back end's table and sessions. */
#include <stdlib.h>

#include "ops/ops.h"
#include "runtime/tiers.h"
#include "system/processors.h"

static qv_status open_session(qv_call *call, const qv_context_options *options,
                              qv_session_info *info) {
    const qv_tier *tier = NULL;
    QV_TRY(qv_choose_tier(call, options->cpu_tier, &tier));
    qv_cpu_session *session = malloc(sizeof *session);
    if (!session) return qv_call_fail(call, QV_ERROR_MEMORY, "no memory for a CPU session");
    *session = (qv_cpu_session){tier->kernels, options->parallel_for};
    *info = (qv_session_info){session, tier->name, qv_os_usable_processors(), 0};
    return QV_OK;
}

const qv_backend *qv_cpu_backend(void) {
    static const qv_backend backend = {.version = QV_VERSION,
                                       .open = open_session,
                                       .close = free,
#define CPU_OP(name, args_type) .name = qv_cpu_##name,
                                       QV_BACKEND_OPS(CPU_OP)};
    return &backend;
}
