#include "gemm/cublaslt.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof(array)[0])

static const char *const library_names[] = {
    "libcublasLt.so.13",
    "libcublasLt.so.12",
    /* NVIDIA's Python packages, as seen from ours */
    "$ORIGIN/../nvidia/cu13/lib/libcublasLt.so.13",
    "$ORIGIN/../nvidia/cublas/lib/libcublasLt.so.12",
    "/usr/local/cuda/lib64/libcublasLt.so.13",
    "/usr/local/cuda/lib64/libcublasLt.so.12",
};

static const struct {
    const char *name;
    size_t offset;
} symbols[] = {
    {"cublasLtGetVersion", offsetof(qv_cublaslt, version)},
    {"cublasLtCreate", offsetof(qv_cublaslt, create)},
    {"cublasLtMatmulDescCreate", offsetof(qv_cublaslt, create_operation)},
    {"cublasLtMatmulDescSetAttribute", offsetof(qv_cublaslt, set_operation)},
    {"cublasLtMatmulDescDestroy", offsetof(qv_cublaslt, destroy_operation)},
    {"cublasLtMatrixLayoutCreate", offsetof(qv_cublaslt, create_layout)},
    {"cublasLtMatrixLayoutDestroy", offsetof(qv_cublaslt, destroy_layout)},
    {"cublasLtMatmulPreferenceCreate", offsetof(qv_cublaslt, create_preference)},
    {"cublasLtMatmulPreferenceSetAttribute", offsetof(qv_cublaslt, set_preference)},
    {"cublasLtMatmulPreferenceDestroy", offsetof(qv_cublaslt, destroy_preference)},
    {"cublasLtMatmulAlgoGetHeuristic", offsetof(qv_cublaslt, get_candidates)},
    {"cublasLtMatmul", offsetof(qv_cublaslt, matmul)},
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool loaded;
static qv_cublaslt functions;
static qv_lt_device devices[QV_MAX_GPUS];

/* One that the process has already loaded comes first: a second copy would cost hundreds of MB. */
static void *find_library(void) {
    const int modes[] = {RTLD_LAZY | RTLD_NOLOAD, RTLD_LAZY};
    for (size_t mode = 0; mode < COUNT(modes); mode++) {
        for (size_t i = 0; i < COUNT(library_names); i++) {
            void *library = dlopen(library_names[i], modes[mode]);
            if (library) return library;
        }
    }
    return NULL;
}

static qv_status load(qv_call *call) {
    void *library = find_library();
    if (!library) {
        return qv_call_fail(
            call, QV_ERROR_UNAVAILABLE,
            "cuBLASLt (libcublasLt.so.13 or .12) wasn't found: install the CUDA toolkit or "
            "the nvidia-cublas package, or add its folder to LD_LIBRARY_PATH");
    }
    for (size_t i = 0; i < COUNT(symbols); i++) {
        void *function = dlsym(library, symbols[i].name);
        if (!function) {
            return qv_call_fail(call, QV_ERROR_UNAVAILABLE, "this cuBLASLt lacks %s",
                                symbols[i].name);
        }
        memcpy((char *)&functions + symbols[i].offset, (const void *)&function, sizeof function);
    }
    void *for_stream = dlsym(library, "cublasLtMatmulAlgoGetHeuristicForStream");
    memcpy((void *)&functions.get_candidates_for_stream, (const void *)&for_stream,
           sizeof for_stream);
    loaded = true;
    return QV_OK;
}

static qv_status create_handle(qv_call *call, qv_lt_device *device) {
    if (functions.get_candidates_for_stream && !device->planning_stream) {
        QV_CUDA_TRY(call,
                    cudaStreamCreateWithFlags(&device->planning_stream, cudaStreamNonBlocking));
    }
    return qv_cublaslt_check(call, functions.create(&device->handle), "starting cuBLASLt");
}

static qv_status start(qv_call *call, qv_lt_device *device) {
    if (!loaded) QV_TRY(load(call));
    const enum cudaStreamCaptureMode mode = qv_swap_capture_mode(cudaStreamCaptureModeRelaxed);
    const qv_status status = create_handle(call, device);
    (void)qv_swap_capture_mode(mode);
    return status;
}

qv_status qv_cublaslt_open(qv_call *call, const qv_cublaslt **library, qv_lt_device *device) {
    qv_lt_device *shared = &devices[qv_cuda_gpu(call).device];
    pthread_mutex_lock(&lock);
    const qv_status status = shared->handle ? QV_OK : start(call, shared);
    *device = *shared;
    pthread_mutex_unlock(&lock);
    *library = &functions;
    return status;
}

/* From 13.3, the plain query asks about the default stream, which fails while any blocking stream
 * is captured. A stream of our own is never captured, and gives every caller the same plan. */
int qv_cublaslt_candidates(const qv_cublaslt *lt, qv_lt_device device, void *operation,
                           void *const layouts[3], void *preference, int wanted,
                           qv_lt_candidate *candidates, int *found) {
    const enum cudaStreamCaptureMode mode = qv_swap_capture_mode(cudaStreamCaptureModeRelaxed);
    const int status =
        lt->get_candidates_for_stream
            ? lt->get_candidates_for_stream(device.handle, operation, layouts[0], layouts[1],
                                            layouts[2], layouts[2], preference, wanted, candidates,
                                            found, device.planning_stream)
            : lt->get_candidates(device.handle, operation, layouts[0], layouts[1], layouts[2],
                                 layouts[2], preference, wanted, candidates, found);
    (void)qv_swap_capture_mode(mode);
    return status;
}

qv_status qv_cublaslt_check(qv_call *call, int status, const char *action) {
    if (status == LT_SUCCESS) return QV_OK;
    return qv_call_fail(call, status == LT_ALLOC_FAILED ? QV_ERROR_MEMORY : QV_ERROR_CUDA,
                        "%s failed with cuBLAS status %d", action, status);
}
