#include "cuda_loader.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "errors.h"

static pthread_once_t once = PTHREAD_ONCE_INIT;
static const qv_backend *loaded;
static qv_text failure;

/* Only libquaver's own folder and its neighbour in a build tree: a copy found on the system's
 * search path could be another build's. */
static bool find_library(char path[PATH_MAX]) {
    static const char *const places[] = {"", "../cuda/"};
    Dl_info self;
    if (!dladdr(&once, &self) || !self.dli_fname) return false;
    const char *slash = strrchr(self.dli_fname, '/');
    const int folder_length = slash ? (int)(slash + 1 - self.dli_fname) : 0;
    for (size_t i = 0; i < QV_COUNT_OF(places); i++) {
        const int length = snprintf(path, PATH_MAX, "%.*s%s%s", folder_length, self.dli_fname,
                                    places[i], QV_CUDA_LIBRARY);
        if (length < PATH_MAX && access(path, F_OK) == 0) return true;
    }
    return false;
}

static void load(void) {
    char path[PATH_MAX];
    if (!find_library(path)) {
        qv_append(&failure, "this build has no CUDA back end: no %s beside libquaver (needs nvcc)",
                  QV_CUDA_LIBRARY);
        return;
    }
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    void *symbol = library ? dlsym(library, QV_CUDA_ENTRY_POINT) : NULL;
    if (!symbol) {
        qv_append(&failure, "the CUDA back end doesn't load: %s", dlerror());
        return;
    }
    const qv_backend *(*entry_point)(void);
    memcpy((void *)&entry_point, (const void *)&symbol, sizeof entry_point);
    const qv_backend *backend = entry_point();
    if (strcmp(backend->version, QV_VERSION) == 0)
        loaded = backend;
    else
        qv_append(&failure, "%s is from Quaver %s, not %s", path, backend->version, QV_VERSION);
}

qv_status qv_load_cuda_backend(const qv_backend **backend) {
    (void)pthread_once(&once, load);
    *backend = loaded;
    return loaded ? QV_OK : QV_FAIL(QV_ERROR_UNAVAILABLE, "%s", failure.chars);
}
