/* What this CPU and operating system can run. */
#ifndef QV_CPU_RUNTIME_FEATURES_H
#define QV_CPU_RUNTIME_FEATURES_H

#include <stdbool.h>

enum {
    QV_HAS_SIMD128 = 1 << 0, /* SSE4.1 on x86; anywhere else, whatever the compiler targets */
    QV_HAS_AVX2 = 1 << 1,    /* with FMA and F16C */
    QV_HAS_AVX_VNNI = 1 << 2,
    QV_HAS_AVX512 = 1 << 3, /* F, BW, DQ and VL */
    QV_HAS_AVX512_VNNI = 1 << 4,
    QV_HAS_AMX = 1 << 5, /* tiles and their int8 product */
    QV_HAS_DOTPROD = 1 << 6,
    QV_HAS_I8MM = 1 << 7
};

/* Whether all of `features` are usable. Asking for AMX gets the process leave to use it, which
 * makes its signal frames larger, so ask only when it is wanted. */
bool qv_cpu_has(unsigned features);

#endif
