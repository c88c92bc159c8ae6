/* The CUDA back end's table and sessions. */
#include <stdlib.h>

#include "ops/ops.h"

static qv_status unavailable(qv_call *call, cudaError_t error) {
    int driver = 0;
    (void)cudaGetLastError();
    (void)cudaDriverGetVersion(&driver);
    if (driver == 0)
        return qv_call_fail(call, QV_ERROR_UNAVAILABLE,
                            "CUDA needs an NVIDIA driver, and none was found");
    if (error == cudaErrorInsufficientDriver) {
        return qv_call_fail(call, QV_ERROR_UNAVAILABLE,
                            "the NVIDIA driver supports CUDA %d, and this build needs CUDA %d",
                            driver / 1000, CUDART_VERSION / 1000);
    }
    return qv_call_fail(call, QV_ERROR_UNAVAILABLE, "CUDA can't start: %s",
                        cudaGetErrorString(error));
}

static qv_status describe_current_gpu(qv_call *call, int arch_cap, qv_cuda_session *session) {
    struct cudaDeviceProp properties;
    cudaError_t error = cudaGetDeviceProperties(&properties, session->gpu.device);
    if (error != cudaSuccess) return unavailable(call, error);
    const int capability = 10 * properties.major + properties.minor;
    if (capability < QV_OLDEST_ARCH) {
        return qv_call_fail(call, QV_ERROR_UNAVAILABLE,
                            "%s has compute capability %d.%d; 7.5 or more is needed",
                            properties.name, properties.major, properties.minor);
    }
    qv_loaded_code code;
    error = qv_probe_loaded_code(&code);
    if (error != cudaSuccess) return unavailable(call, error);
    const qv_generation *generation = qv_find_generation(capability, arch_cap);
    qv_gpu *gpu = &session->gpu;
    session->generation = generation;
    session->kernels = qv_runnable_kernels(generation, code);
    gpu->sm_count = properties.multiProcessorCount;
    gpu->device_shared_bytes = (int)properties.sharedMemPerBlockOptin;
    gpu->max_shared_bytes = (int)min64(gpu->device_shared_bytes, generation->max_shared_bytes);
    gpu->overlaps_launches = generation->overlaps_launches && code.arch >= 90;
    (void)snprintf(session->description, sizeof session->description,
                   "%s (compute capability %d.%d)", properties.name, properties.major,
                   properties.minor);
    return QV_OK;
}

static qv_status start_session(qv_call *call, int arch_cap, qv_cuda_session *session) {
    int previous = 0;
    call->session = session;
    QV_TRY(qv_cuda_runtime.enter(call, &previous));
    const qv_status status = describe_current_gpu(call, arch_cap, session);
    qv_cuda_runtime.leave(call, previous);
    return status;
}

static void close_session(void *session) {
    qv_side_streams_close(&((qv_cuda_session *)session)->side_streams);
    free(session);
}

static qv_status open_session(qv_call *call, const qv_context_options *options,
                              qv_session_info *info) {
    const int device = options->device.index;
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess) return unavailable(call, error);
    if (device < 0 || device >= count || device >= QV_MAX_GPUS) {
        return qv_call_fail(call, QV_ERROR_UNAVAILABLE, "there is no GPU %d: CUDA sees %d", device,
                            count);
    }
    if (options->cuda_arch != 0 && options->cuda_arch < QV_OLDEST_ARCH) {
        return qv_call_fail(call, QV_ERROR_UNAVAILABLE,
                            "cuda_arch is capped at %d; %d or more is needed", options->cuda_arch,
                            QV_OLDEST_ARCH);
    }
    qv_cuda_session *session = calloc(1, sizeof *session);
    if (!session) return qv_call_fail(call, QV_ERROR_MEMORY, "no memory for a CUDA session");
    session->gpu.device = device;
    const qv_status status = start_session(call, options->cuda_arch, session);
    if (status != QV_OK) {
        close_session(session);
        return status;
    }
    *info = (qv_session_info){.session = session,
                              .description = session->description,
                              .cuda_arch = session->kernels == session->generation->kernels
                                               ? session->generation->arch
                                               : session->kernels->needs.arch};
    return QV_OK;
}

const qv_backend *qv_cuda_backend(void) {
    static const qv_backend backend = {.version = QV_VERSION,
                                       .open = open_session,
                                       .close = close_session,
                                       .runtime = &qv_cuda_runtime,
#define CUDA_OP(name, args_type) .name = qv_cuda_##name,
                                       QV_BACKEND_OPS(CUDA_OP)};
    return &backend;
}
