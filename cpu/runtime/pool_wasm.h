/* The exports by which a WebAssembly host lends the pool its threads. */
#ifndef QV_CPU_RUNTIME_POOL_WASM_H
#define QV_CPU_RUNTIME_POOL_WASM_H

#include "quaver/status.h"

/* Never returns. Call it on an instance that shares the memory and has a stack of its own. */
QV_API void qv_wasm_serve(void);

/* Says how many threads serve. Contexts made from now on use them all by default. */
QV_API void qv_wasm_count_threads(int32_t lent);

#endif
