#include <inttypes.h>
#include <string.h>

#include "files/header.h"

/* clang-format off */
static const struct {
    char name[15];
    uint8_t bits;
} types[] = {
    [QV_F32] = {"F32", 32}, [QV_F16] = {"F16", 16}, [QV_BF16] = {"BF16", 16},
    [QV_I8] = {"I8", 8}, [QV_U8] = {"U8", 8}, [QV_I32] = {"I32", 32},
    {"BOOL", 8}, {"I16", 16}, {"U16", 16}, {"U32", 32}, {"I64", 64}, {"U64", 64},
    {"F64", 64}, {"C64", 64}, {"F4", 4}, {"F6_E2M3", 6}, {"F6_E3M2", 6},
    {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8},
};
/* clang-format on */

const char *qv_element_name(qv_element_type type) {
    return types[type].name;
}

qv_status qv_find_element_type(const char *name, qv_element_type *type) {
    for (*type = 0; *type < (int)QV_COUNT_OF(types); ++*type)
        if (strcmp(name, types[*type].name) == 0) return QV_OK;
    return QV_FAIL(QV_ERROR_DTYPE, "dtype is \"%.40s\"; expected one of safetensors', such as F32",
                   name);
}

qv_status qv_stored_bytes(qv_element_type type, int32_t rank, const int64_t *shape,
                          uint64_t *bytes) {
    int64_t bits = types[type].bits;
    bool empty = false;
    for (int32_t i = 0; i < rank; i++) {
        if (shape[i] < 0)
            return QV_FAIL(QV_ERROR_SHAPE, "shape[%d] is %" PRId64 "; expected 0 or more", i,
                           shape[i]);
        empty |= shape[i] == 0;
        if (shape[i] > 0 && __builtin_mul_overflow(bits, shape[i], &bits))
            return QV_FAIL(QV_ERROR_OVERFLOW, "shape[%d] is %" PRId64 ", which overflows the size",
                           i, shape[i]);
    }
    if (!empty && bits % 8 != 0)
        return QV_FAIL(QV_ERROR_SHAPE, "shape gives %" PRId64 " bits; expected whole bytes", bits);
    *bytes = empty ? 0 : (uint64_t)bits / 8;
    return QV_OK;
}
