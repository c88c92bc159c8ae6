#include "expect.h"

#include <inttypes.h>

void qv_explain_dtype(const char *name, const qv_tensor *tensor, qv_accepted accepted) {
    qv_text list = {""};
    qv_accepted left = accepted & QV_ANY_DTYPE;
    for (qv_dtype dtype = QV_F32; left; dtype++) {
        if (!(left & 1U << dtype)) continue;
        left &= ~(1U << dtype);
        const char *separator = left ? ", " : " or ";
        qv_append(&list, "%s%s", list.chars[0] ? separator : "", qv_dtype_name(dtype));
    }
    qv_set_error("%s has dtype %s; expected %s", name, qv_dtype_name(tensor->dtype), list.chars);
}

static void append_sizes(qv_text *text, const int64_t *sizes, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        if (text->chars[0]) qv_append(text, ", ");
        if (sizes[i] == QV_ANY)
            qv_append(text, "any");
        else
            qv_append(text, "%" PRId64, sizes[i]);
    }
}

qv_text qv_shape_text(const qv_tensor *tensor) {
    qv_text text = {""};
    append_sizes(&text, tensor->shape, tensor->rank);
    return text;
}

void qv_explain_shape(const char *name, const qv_tensor *tensor, qv_pattern pattern) {
    const qv_text given = qv_shape_text(tensor);
    if (pattern.leading_rank == QV_ALL_ONES) {
        qv_set_error("%s has shape [%s]; expected one element", name, given.chars);
        return;
    }
    qv_text expected = {""};
    if (pattern.leading_rank == QV_ANY) qv_append(&expected, "...");
    append_sizes(&expected, pattern.leading, pattern.leading_rank);
    append_sizes(&expected, pattern.trailing, pattern.trailing_rank);
    qv_set_error("%s has shape [%s]; expected [%s]", name, given.chars, expected.chars);
}
