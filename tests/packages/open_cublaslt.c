/* Calls the CUDA back end's qv_cublaslt_open, which no op reaches without a GPU. */
#include "backend/call.h"

typedef qv_status open_function(qv_call *call, const void **library, void **handle);

/* The handle that cublasLtCreate gave, which from the stand-in is its path; or else the error.
 * NOLINTNEXTLINE(misc-use-internal-linkage): Python looks it up */
const char *open_cublaslt(open_function *open) {
    static int64_t session_of_first_gpu[512];
    static qv_call call = {.session = session_of_first_gpu};
    const void *library;
    void *handle;
    return open(&call, &library, &handle) == QV_OK ? handle : call.message;
}
