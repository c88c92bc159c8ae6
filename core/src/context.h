/* The inside of a context. */
#ifndef QV_CORE_CONTEXT_H
#define QV_CORE_CONTEXT_H

#include "backend/backend.h"
#include "errors.h"
#include "quaver/quaver.h"

/* Host memory that a context keeps from call to call. */
typedef struct qv_buffer {
    void *data;
    size_t bytes;
} qv_buffer;

enum { QV_DEVICE_KINDS = QV_DEVICE_CUDA + 1 };

/* A back end with the session that a context has opened on it. */
typedef struct qv_open_backend {
    const qv_backend *backend; /* NULL if the context has none for this kind of device */
    qv_session_info info;
} qv_open_backend;

struct qv_context {
    qv_device device; /* the CPU, or its one GPU */
    bool describes;   /* runs nothing, and `device` is that of the op's first input: describe.h */
    void *stream;
    qv_graph *graph; /* that is being recorded */
    int32_t threads, default_threads;
    qv_allocator allocator;
    qv_open_backend backends[QV_DEVICE_KINDS];
    qv_text cuda_status;
    qv_buffer scratch;       /* of CPU ops */
    qv_buffer step_lists;    /* an optimizer step's lowered entries */
    qv_buffer output_order;  /* the last long list's outputs, sorted by address */
    size_t ordered_operands; /* how many operands that list had */
};

static const qv_device qv_host = {QV_DEVICE_CPU, 0};

static inline bool qv_on_gpu(qv_device device) {
    return device.kind == QV_DEVICE_CUDA;
}

/* What allocates on `device`, which for pinned memory is CUDA. NULL for the heap, or no GPU. */
static inline const qv_device_runtime *qv_runtime_of(const qv_context *context, qv_device device) {
    const qv_device_kind kind = device.kind == QV_DEVICE_PINNED ? QV_DEVICE_CUDA : device.kind;
    const qv_backend *backend = context->backends[kind].backend;
    return backend ? backend->runtime : NULL;
}

/* "cpu", "pinned" or "cuda:0". */
qv_text qv_device_text(qv_device device);

/* The kind must be known and the index fit it. */
qv_status qv_check_device(const char *name, qv_device device);

/* Fails if `name`, which lives on `device`, is on a GPU other than the context's. */
qv_status qv_check_reach(const qv_context *context, const char *name, qv_device device);

/* Sets `call` up for the back end that computes on `device`, and gives that back end. */
const qv_backend *qv_prepare_call(const qv_context *context, qv_device device, qv_call *call);

/* Runs `work` with the call's device current, if `backend` has devices of its own. */
qv_status qv_with_device(const qv_backend *backend, qv_call *call, qv_status (*work)(void *job),
                         void *job);

#endif
