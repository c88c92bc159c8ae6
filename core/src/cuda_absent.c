/* Takes cuda_loader.c's place in WebAssembly. */
#include "cuda_loader.h"
#include "errors.h"

qv_status qv_load_cuda_backend(const qv_backend **backend) {
    *backend = NULL;
    return QV_FAIL(QV_ERROR_UNAVAILABLE, "WebAssembly has no CUDA back end");
}
