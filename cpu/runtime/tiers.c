#include "runtime/tiers.h"

#include <string.h>

#include "backend/backend.h"
#include "built_tiers.h"
#include "runtime/features.h"

extern const qv_cpu_kernels qv_cpu_kernels_scalar, qv_cpu_kernels_simd128, qv_cpu_kernels_avx2,
    qv_cpu_kernels_avx_vnni, qv_cpu_kernels_avx512, qv_cpu_kernels_avx512_vnni, qv_cpu_kernels_amx,
    qv_cpu_kernels_neon, qv_cpu_kernels_neon_dotprod, qv_cpu_kernels_neon_i8mm;

/* An emulated tier needs nothing of the CPU. */
#define UNLESS_EMULATED(features) (QV_EMULATE_TIERS ? 0 : (features))

/* Slowest first. The build defines each QV_KERNELS_* as a table's address or NULL. */
static const qv_tier tiers[] = {
#ifndef __wasm__
    {"scalar", 0, QV_KERNELS_SCALAR},
#endif
    {"simd128", QV_HAS_SIMD128, QV_KERNELS_SIMD128},
#if defined(__x86_64__)
    {"avx2", QV_HAS_AVX2, QV_KERNELS_AVX2},
    {"avx_vnni", QV_HAS_AVX2 | UNLESS_EMULATED(QV_HAS_AVX_VNNI), QV_KERNELS_AVX_VNNI},
    {"avx512", QV_HAS_AVX2 | UNLESS_EMULATED(QV_HAS_AVX512), QV_KERNELS_AVX512},
    {"avx512_vnni", QV_HAS_AVX2 | UNLESS_EMULATED(QV_HAS_AVX512_VNNI), QV_KERNELS_AVX512_VNNI},
    {"amx", QV_HAS_AVX2 | UNLESS_EMULATED(QV_HAS_AMX), QV_KERNELS_AMX},
#elif defined(__aarch64__)
    {"neon", 0, QV_KERNELS_NEON},
    {"neon_dotprod", QV_HAS_DOTPROD, QV_KERNELS_NEON_DOTPROD},
    {"neon_i8mm", QV_HAS_I8MM, QV_KERNELS_NEON_I8MM},
#endif
};

enum { TIER_COUNT = sizeof tiers / sizeof *tiers };

const char *qv_cpu_tier_at(int32_t index, bool *runnable) {
    for (const qv_tier *tier = tiers; tier < tiers + TIER_COUNT && index >= 0; tier++) {
        if (!tier->kernels || index-- > 0) continue;
        if (runnable) *runnable = qv_cpu_has(tier->features);
        return tier->name;
    }
    if (runnable) *runnable = false;
    return NULL;
}

static qv_status refuse_cap(qv_call *call, const char *cap) {
    char names[128] = "";
    size_t used = 0;
    for (int i = 0; i < TIER_COUNT; i++)
        used +=
            (size_t)snprintf(names + used, sizeof names - used, i ? ", %s" : "%s", tiers[i].name);
    return qv_call_fail(call, QV_ERROR_ARGUMENT,
                        "cpu_tier (or QUAVER_CPU_TIER) is \"%.64s\"; expected one of %s", cap,
                        names);
}

qv_status qv_choose_tier(qv_call *call, const char *cap, const qv_tier **chosen) {
    int index = TIER_COUNT - 1;
    while (cap && index >= 0 && strcmp(tiers[index].name, cap) != 0) index--;
    if (index < 0) return refuse_cap(call, cap);
    while (index > 0 && !(tiers[index].kernels && qv_cpu_has(tiers[index].features))) index--;
    *chosen = &tiers[index];
    return QV_OK;
}
