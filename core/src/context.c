#include "context.h"

#include <errno.h>
#include <stdlib.h>

#include "cuda_loader.h"

enum { OLDEST_CUDA_ARCH = 75 };

qv_text qv_device_text(qv_device device) {
    qv_text text = {""};
    if (qv_on_gpu(device))
        qv_append(&text, "cuda:%d", device.index);
    else
        qv_append(&text, "%s", device.kind == QV_DEVICE_PINNED ? "pinned" : "cpu");
    return text;
}

qv_status qv_check_device(const char *name, qv_device device) {
    static const char *const kinds[] = {"auto", "cpu", "pinned", "cuda", NULL};
    QV_TRY(qv_check_choice(name, (int)device.kind, kinds));
    const bool is_host = device.kind == QV_DEVICE_CPU || device.kind == QV_DEVICE_PINNED;
    if (device.index < 0 || (is_host && device.index != 0))
        return QV_FAIL(QV_ERROR_ARGUMENT, "%s has index %d; expected 0%s", name, device.index,
                       is_host ? " for host memory" : " or more");
    return QV_OK;
}

qv_status qv_check_reach(const qv_context *context, const char *name, qv_device device) {
    if (!qv_on_gpu(device) ||
        (device.kind == context->device.kind && device.index == context->device.index))
        return QV_OK;
    return QV_FAIL(QV_ERROR_DEVICE, "%s is on cuda:%d, but the context is on %s (%s)", name,
                   device.index, qv_device_text(context->device).chars, context->cuda_status.chars);
}

const qv_backend *qv_prepare_call(const qv_context *context, qv_device device, qv_call *call) {
    const qv_open_backend *open =
        &context->backends[qv_on_gpu(device) ? device.kind : QV_DEVICE_CPU];
    call->session = open->info.session;
    call->stream = context->stream;
    call->threads = context->threads;
    call->sizing = false;
    call->scratch = 0;
    call->scratch_used = call->scratch_peak = 0;
    call->message[0] = '\0';
    return open->backend;
}

qv_status qv_with_device(const qv_backend *backend, qv_call *call, qv_status (*work)(void *job),
                         void *job) {
    if (!backend->runtime) return work(job);
    int previous;
    QV_TRY(qv_report(call, backend->runtime->enter(call, &previous)));
    const qv_status status = work(job);
    backend->runtime->leave(call, previous);
    return status;
}

static const char *environment_value(const char *variable) {
    const char *value = getenv(variable);
    return value && *value ? value : NULL;
}

/* A cap is 0 for none, and then the environment may set it. */
static qv_status read_cap(const char *name, const char *variable, int32_t least, int32_t *cap) {
    if (*cap != 0 && *cap < least)
        return QV_FAIL(QV_ERROR_ARGUMENT, "%s is %d; expected 0 (no cap) or at least %d", name,
                       *cap, least);
    const char *text = *cap == 0 ? environment_value(variable) : NULL;
    if (!text) return QV_OK;
    char *end;
    errno = 0;
    const long long value = strtoll(text, &end, 10);
    if (*end || errno || value > INT32_MAX || (value != 0 && value < least))
        return QV_FAIL(QV_ERROR_ARGUMENT,
                       "%s is \"%s\"; expected 0 (no cap) or a whole number of at least %d",
                       variable, text, least);
    *cap = (int32_t)value;
    return QV_OK;
}

static qv_status check_options(qv_context_options *options) {
    QV_TRY(qv_check_device("options.device", options->device));
    if (options->device.kind == QV_DEVICE_PINNED)
        return QV_FAIL(QV_ERROR_ARGUMENT, "options.device is pinned; expected auto, cpu or cuda");
    if (!options->allocator.allocate != !options->allocator.release)
        return QV_FAIL(QV_ERROR_ARGUMENT,
                       "options.allocator has only one of allocate and release; expected both");
    QV_TRY(read_cap("options.threads", "QUAVER_NUM_THREADS", 1, &options->threads));
    return read_cap("options.cuda_arch", "QUAVER_CUDA_ARCH", OLDEST_CUDA_ARCH, &options->cuda_arch);
}

/* Opens `backend` for options->device. */
static qv_status open_session(qv_context *context, const qv_backend *backend,
                              const qv_context_options *options) {
    qv_open_backend *open = &context->backends[options->device.kind];
    qv_call call = {0};
    QV_TRY(qv_report(&call, backend->open(&call, options, &open->info)));
    open->backend = backend;
    context->device = options->device;
    return QV_OK;
}

static qv_status open_cpu(qv_context *context, qv_context_options options) {
    const char *tier_cap = options.cpu_tier ? NULL : environment_value("QUAVER_CPU_TIER");
    if (tier_cap) options.cpu_tier = tier_cap;
    options.device = qv_host;
    const qv_status status = open_session(context, qv_cpu_backend(), &options);
    if (status == QV_ERROR_ARGUMENT && tier_cap) qv_prefix_error("QUAVER_CPU_TIER: ");
    QV_TRY(status);
    context->threads = context->default_threads =
        options.threads ? options.threads : context->backends[QV_DEVICE_CPU].info.threads;
    return QV_OK;
}

static qv_status open_cuda(qv_context *context, qv_context_options options) {
    const qv_backend *backend;
    options.device.kind = QV_DEVICE_CUDA;
    QV_TRY(qv_load_cuda_backend(&backend));
    return open_session(context, backend, &options);
}

static qv_status open_backends(qv_context *context, const qv_context_options *options) {
    QV_TRY(open_cpu(context, *options));
    if (options->device.kind == QV_DEVICE_CPU) {
        qv_append(&context->cuda_status, "CUDA isn't used: the context was made for the CPU");
        return QV_OK;
    }
    /* Falling back is no failure, so it leaves the thread's last message alone. */
    char earlier_error[QV_MESSAGE_BYTES];
    (void)snprintf(earlier_error, sizeof earlier_error, "%s", qv_last_error());
    const qv_status status = open_cuda(context, *options);
    if (status != QV_OK && options->device.kind == QV_DEVICE_CUDA) return status;
    qv_append(&context->cuda_status, "%s",
              status == QV_OK ? context->backends[QV_DEVICE_CUDA].info.description
                              : qv_last_error());
    qv_set_error("%s", earlier_error);
    return QV_OK;
}

qv_status qv_context_create(const qv_context_options *options, qv_context **context) {
    qv_context_options chosen = qv_context_defaults();
    QV_TRY(qv_require("context", (const void *)context));
    QV_TRY(qv_read_struct("options", options, &chosen, sizeof chosen));
    QV_TRY(check_options(&chosen));
    qv_context *made = malloc(sizeof *made);
    if (!made) return QV_FAIL(QV_ERROR_MEMORY, "no memory for a context");
    *made = (qv_context){.device = qv_host, .stream = chosen.stream, .allocator = chosen.allocator};
    const qv_status status = open_backends(made, &chosen);
    if (status == QV_OK)
        *context = made;
    else
        qv_context_destroy(made);
    return status;
}

void qv_context_destroy(qv_context *context) {
    if (!context) return;
    for (int kind = 0; kind < QV_DEVICE_KINDS; kind++) {
        const qv_open_backend *open = &context->backends[kind];
        if (open->backend) open->backend->close(open->info.session);
    }
    free(context->scratch.data);
    free(context->step_lists.data);
    free(context->output_order.data);
    free(context);
}

qv_status qv_context_set_stream(qv_context *context, void *stream) {
    QV_TRY(qv_require("context", context));
    context->stream = stream;
    return QV_OK;
}

qv_status qv_context_set_threads(qv_context *context, int32_t threads) {
    QV_TRY(qv_require("context", context));
    if (threads < 0)
        return QV_FAIL(QV_ERROR_ARGUMENT, "threads is %d; expected 0 (the default) or more",
                       threads);
    context->threads = threads ? threads : context->default_threads;
    return QV_OK;
}

typedef struct wait_job {
    const qv_device_runtime *runtime;
    qv_call call;
} wait_job;

static qv_status wait_for_stream(void *job) {
    wait_job *wait = job;
    return qv_report(&wait->call, wait->runtime->synchronize(&wait->call));
}

qv_status qv_context_synchronize(qv_context *context) {
    QV_TRY(qv_require("context", context));
    wait_job job = {.runtime = qv_runtime_of(context, context->device)};
    if (!job.runtime) return QV_OK;
    const qv_backend *backend = qv_prepare_call(context, context->device, &job.call);
    return qv_with_device(backend, &job.call, wait_for_stream, &job);
}

qv_status qv_context_describe(const qv_context *context, qv_context_info *info) {
    QV_TRY(qv_require("context", context));
    const qv_context_info full = {
        .device = context->device,
        .threads = context->threads,
        .cuda_arch = context->backends[QV_DEVICE_CUDA].info.cuda_arch,
        .cpu_tier = context->backends[QV_DEVICE_CPU].info.description,
        .cuda = context->cuda_status.chars,
    };
    return qv_write_struct("info", info, &full, sizeof full);
}

const char *qv_cpu_tier(int32_t index, bool *runnable) {
    bool ignored;
    return index < 0 ? NULL : qv_cpu_tier_at(index, runnable ? runnable : &ignored);
}
