/* The thread's error message, and the checks of plain values that set it. */
#ifndef QV_CORE_ERRORS_H
#define QV_CORE_ERRORS_H

#include "backend/call.h"

#define QV_COUNT_OF(array) (sizeof(array) / sizeof(array)[0])

__attribute__((cold, format(printf, 1, 2))) void qv_set_error(const char *format, ...);

/* Puts the place of a failure, such as "entries[3].", in front of its message. */
__attribute__((cold, format(printf, 1, 2))) void qv_prefix_error(const char *format, ...);

__attribute__((cold, format(printf, 1, 2))) void qv_suffix_error(const char *format, ...);

/* Sets the message and gives `status`. A macro, so that static analysis sees the value. */
#define QV_FAIL(status, ...) (qv_set_error(__VA_ARGS__), (status))

/* Passes a back end's status on, with its message. */
static inline qv_status qv_report(const qv_call *call, qv_status status) {
    if (status != QV_OK) qv_set_error("%s", call->message);
    return status;
}

static inline qv_status qv_require(const char *name, const void *pointer) {
    return pointer ? QV_OK : QV_FAIL(QV_ERROR_ARGUMENT, "%s is NULL; it is required", name);
}

/* A message put together from pieces; what doesn't fit is cut off. */
typedef struct qv_text {
    char chars[QV_MESSAGE_BYTES / 2];
} qv_text;

__attribute__((format(printf, 2, 3))) void qv_append(qv_text *text, const char *format, ...);

/* `value` must index `choices`, a NULL-terminated list. */
qv_status qv_check_choice(const char *name, int value, const char *const *choices);

/* Copies a caller's struct, which starts with its size and may be an older and shorter version,
 * over the defaults in `value`. NULL leaves the defaults. */
qv_status qv_read_struct(const char *name, const void *given, void *value, size_t size);

/* The reverse: fills as much of the caller's struct as it has, and leaves its size. */
qv_status qv_write_struct(const char *name, void *given, const void *value, size_t size);

#endif
