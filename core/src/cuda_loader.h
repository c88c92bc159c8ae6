/* The CUDA back end is a shared object of its own, so that libquaver loads without a driver. */
#ifndef QV_CORE_CUDA_LOADER_H
#define QV_CORE_CUDA_LOADER_H

#include "backend/backend.h"

/* Opens it on the first call and never closes it. Later calls repeat the first one's outcome. */
qv_status qv_load_cuda_backend(const qv_backend **backend);

#endif
