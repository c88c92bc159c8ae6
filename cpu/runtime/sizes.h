/* Arithmetic on counts and element addresses. */
#ifndef QV_CPU_RUNTIME_SIZES_H
#define QV_CPU_RUNTIME_SIZES_H

#include "quaver/tensor.h"

enum { QV_CACHE_LINE = 64 };

/* WebAssembly has no prefetch instruction, and shouldn't pay for the loops around one. */
#ifdef __wasm__
enum { QV_PREFETCHES = 0 };
#else
enum { QV_PREFETCHES = 1 };
#endif

static inline int64_t qv_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}
static inline int64_t qv_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}
static inline int64_t qv_divide_up(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}
static inline int64_t qv_round_up(int64_t a, int64_t b) {
    return qv_divide_up(a, b) * b;
}

static inline int64_t qv_element_bytes(qv_dtype dtype) {
    if (dtype == QV_F32 || dtype == QV_I32) return 4;
    return dtype == QV_F16 || dtype == QV_BF16 ? 2 : 1;
}

/* Like strchr, it serves both constant and writable arrays. */
static inline void *qv_element(const void *array, qv_dtype dtype, int64_t index) {
    return (char *)array + index * qv_element_bytes(dtype);
}

#endif
