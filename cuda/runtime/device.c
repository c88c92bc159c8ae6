/* Device selection, memory and transfers. */
#include <cudaTypedefs.h>
#include <pthread.h>
#include <stdatomic.h>

#include "runtime/driver.h"
#include "runtime/graphs.h"

/* Freed memory that a pool keeps for later calls rather than hand back to the driver. */
#define POOL_KEEPS_BYTES (UINT64_C(1) << 30)

static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;
static cudaMemPool_t pools[QV_MAX_GPUS];

qv_status qv_cuda_check(qv_call *call, cudaError_t error, const char *action) {
    if (error == cudaSuccess) return QV_OK;
    (void)cudaGetLastError(); /* or a later call would report it again */
    return qv_call_fail(call, error == cudaErrorMemoryAllocation ? QV_ERROR_MEMORY : QV_ERROR_CUDA,
                        "%s failed: %s", action, cudaGetErrorString(error));
}

/* In place of a device: the thread had no context. Setting device 0 would create one there. */
enum { NO_DEVICE = -1 };

static struct {
    PFN_cuCtxGetCurrent_v4000 get;
    PFN_cuCtxSetCurrent_v4000 set;
} thread_context;

static void find_context_functions(void) {
    thread_context.get = (PFN_cuCtxGetCurrent_v4000)qv_driver_function("cuCtxGetCurrent");
    thread_context.set = (PFN_cuCtxSetCurrent_v4000)qv_driver_function("cuCtxSetCurrent");
}

static bool thread_has_context(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_context_functions);
    CUcontext context = NULL;
    return !thread_context.get || !thread_context.set ||
           thread_context.get(&context) != CUDA_SUCCESS || context;
}

static cudaError_t switch_device(int device, int *previous) {
    const cudaError_t error = cudaGetDevice(previous);
    if (error != cudaSuccess) return error;
    if (*previous != device && !thread_has_context()) *previous = NO_DEVICE;
    /* Setting the device also binds its context to a thread that is new to CUDA, which cuBLASLt and
     * the tensor-map encoder rely on. */
    return cudaSetDevice(device);
}

static void switch_back(int device, int previous) {
    if (previous == NO_DEVICE) {
        (void)thread_context.set(NULL);
    } else if (previous != device) {
        (void)cudaSetDevice(previous);
    }
}

static qv_status enter(qv_call *call, int *previous) {
    return qv_cuda_check(call, switch_device(qv_cuda_gpu(call).device, previous),
                         "selecting the GPU");
}

static void leave(qv_call *call, int previous) {
    switch_back(qv_cuda_gpu(call).device, previous);
}

/* Some virtual GPUs have none. Their memory comes and goes with a wait for the device. */
static bool has_memory_pools(int device) {
    enum { UNKNOWN, ABSENT, PRESENT };
    static atomic_int answers[QV_MAX_GPUS];
    int answer = atomic_load_explicit(&answers[device], memory_order_relaxed);
    if (answer == UNKNOWN) {
        int supported = 0;
        if (cudaDeviceGetAttribute(&supported, cudaDevAttrMemoryPoolsSupported, device))
            return false;
        answer = supported ? PRESENT : ABSENT;
        atomic_store_explicit(&answers[device], answer, memory_order_relaxed);
    }
    return answer == PRESENT;
}

/* A pool of our own, so that its threshold isn't forced on the host program. */
static cudaError_t create_pool(int device, cudaMemPool_t *pool) {
    const struct cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                                .location = {cudaMemLocationTypeDevice, device}};
    uint64_t threshold = POOL_KEEPS_BYTES;
    const enum cudaStreamCaptureMode mode = qv_swap_capture_mode(cudaStreamCaptureModeRelaxed);
    cudaError_t error = cudaMemPoolCreate(pool, &properties);
    if (error == cudaSuccess) {
        error = cudaMemPoolSetAttribute(*pool, cudaMemPoolAttrReleaseThreshold, &threshold);
    }
    (void)qv_swap_capture_mode(mode);
    return error;
}

static cudaError_t allocate_on_gpu(qv_gpu gpu, size_t bytes, void **memory) {
    if (!has_memory_pools(gpu.device)) return cudaMalloc(memory, bytes);
    pthread_mutex_lock(&pools_lock);
    const cudaError_t error =
        pools[gpu.device] ? cudaSuccess : create_pool(gpu.device, &pools[gpu.device]);
    cudaMemPool_t pool = pools[gpu.device];
    pthread_mutex_unlock(&pools_lock);
    return error == cudaSuccess ? cudaMallocFromPoolAsync(memory, bytes, pool, gpu.stream) : error;
}

static qv_status allocate(qv_call *call, size_t bytes, qv_device_kind kind, void **memory) {
    const bool pinned = kind == QV_DEVICE_PINNED;
    const cudaError_t error = pinned ? cudaHostAlloc(memory, bytes, cudaHostAllocPortable)
                                     : allocate_on_gpu(qv_cuda_gpu(call), bytes, memory);
    if (error == cudaSuccess) return QV_OK;
    char action[80];
    (void)snprintf(action, sizeof action, "allocating %zu bytes of %s memory", bytes,
                   pinned ? "pinned" : "GPU");
    return qv_cuda_check(call, error, action);
}

/* Errors are dropped: at exit the driver may be gone, and the memory with it. */
static void release(void *memory, qv_device device, void *stream) {
    int previous = 0;
    if (device.kind == QV_DEVICE_PINNED) {
        (void)cudaFreeHost(memory); /* waits for the work that uses it */
    } else if (switch_device(device.index, &previous) == cudaSuccess) {
        if (has_memory_pools(device.index)) {
            (void)cudaFreeAsync(memory, stream);
        } else {
            (void)cudaDeviceSynchronize();
            (void)cudaFree(memory);
        }
        switch_back(device.index, previous);
    }
    (void)cudaGetLastError();
}

static qv_status zero(qv_call *call, void *memory, size_t bytes) {
    return qv_cuda_check(call, cudaMemsetAsync(memory, 0, bytes, call->stream), "clearing memory");
}

static qv_status transfer(qv_call *call, const void *source, void *destination, size_t bytes) {
    return qv_cuda_check(
        call, cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, call->stream),
        "copying memory");
}

static qv_status synchronize(qv_call *call) {
    return qv_cuda_check(call, cudaStreamSynchronize(call->stream), "work queued on the stream");
}

const qv_device_runtime qv_cuda_runtime = {
    enter,    leave,       allocate,       release,        zero,
    transfer, synchronize, qv_cuda_record, qv_cuda_replay, qv_cuda_discard};
