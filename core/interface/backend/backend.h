/* The one interface between core and a back end. */
#ifndef QV_BACKEND_BACKEND_H
#define QV_BACKEND_BACKEND_H

#include "backend/call.h"
#include "backend/experts_args.h"
#include "backend/fourbit_args.h"
#include "backend/op_args.h"
#include "backend/training_args.h"
#include "backend/transformer_args.h"

/* X(op, its argument struct). Each op runs in both passes of a call: see call.h. A back end may
 * leave one NULL, which makes the calls that need it fail with QV_ERROR_UNAVAILABLE. */
#define QV_BACKEND_OPS(X)                                                                          \
    QV_BASIC_OPS(X) QV_TRANSFORMER_OPS(X) QV_TRAINING_OPS(X) QV_FOURBIT_OPS(X) QV_EXPERTS_OPS(X)

typedef struct qv_session_info {
    void *session;
    const char *description; /* the CPU tier or the GPU's name; lives as long as the session */
    int32_t threads;         /* CPU: how many the process may use */
    int32_t cuda_arch;
} qv_session_info;

/* What only a back end with memory of its own needs. None of these is called while sizing. */
typedef struct qv_device_runtime {
    /* Around all other calls: makes the session's device current, and restores the previous one. */
    qv_status (*enter)(qv_call *call, int *previous);
    void (*leave)(qv_call *call, int previous);
    /* 256-byte aligned device memory in the order of the call's stream, or pinned memory. */
    qv_status (*allocate)(qv_call *call, size_t bytes, qv_device_kind kind, void **memory);
    /* Needs neither a session nor `enter`, as a tensor may outlive its context. */
    void (*release)(void *memory, qv_device device, void *stream);
    /* Both in stream order. A transfer goes between any two kinds of memory. */
    qv_status (*zero)(qv_call *call, void *memory, size_t bytes);
    qv_status (*transfer)(qv_call *call, const void *source, void *destination, size_t bytes);
    qv_status (*synchronize)(qv_call *call);
    /* Optional. `record` keeps the ops that work(job) makes through `call`, in place of running
     * them, and may change call->stream meanwhile. They allocate nothing and never wait. `replay`
     * queues them all on the call's stream. `discard` needs neither a session nor `enter`. */
    qv_status (*record)(qv_call *call, qv_status (*work)(void *job), void *job, void **graph);
    qv_status (*replay)(qv_call *call, void *graph);
    void (*discard)(void *graph);
} qv_device_runtime;

typedef struct qv_backend {
    const char *version; /* core refuses a back end from another build */
    /* Makes a context's session; only `message` of `call` is set up. Core has applied the
     * environment's caps to `options`. */
    qv_status (*open)(qv_call *call, const qv_context_options *options, qv_session_info *info);
    void (*close)(void *session);
    const qv_device_runtime *runtime; /* NULL for the CPU */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration */
#define QV_DECLARE_OP(name, args_type) qv_status (*name)(qv_call * call, const args_type *args);
    QV_BACKEND_OPS(QV_DECLARE_OP)
#undef QV_DECLARE_OP
} qv_backend;

/* Linked in, with the list behind qv_cpu_tier(). */
const qv_backend *qv_cpu_backend(void);
const char *qv_cpu_tier_at(int32_t index, bool *runnable);

/* The one export of the CUDA back end, which core opens on first use from its own folder. */
#define QV_CUDA_LIBRARY "libquaver_cuda.so"
#define QV_CUDA_ENTRY_POINT "qv_cuda_backend"
QV_API const qv_backend *qv_cuda_backend(void);

#endif
