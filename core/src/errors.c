#include "errors.h"

#include <string.h>

static _Thread_local char last_error[QV_MESSAGE_BYTES];

const char *qv_status_name(qv_status status) {
    static const char *const names[] = {
        [QV_OK] = "QV_OK",
        [QV_ERROR_ARGUMENT] = "QV_ERROR_ARGUMENT",
        [QV_ERROR_SHAPE] = "QV_ERROR_SHAPE",
        [QV_ERROR_DTYPE] = "QV_ERROR_DTYPE",
        [QV_ERROR_DEVICE] = "QV_ERROR_DEVICE",
        [QV_ERROR_OVERFLOW] = "QV_ERROR_OVERFLOW",
        [QV_ERROR_MEMORY] = "QV_ERROR_MEMORY",
        [QV_ERROR_UNAVAILABLE] = "QV_ERROR_UNAVAILABLE",
        [QV_ERROR_CUDA] = "QV_ERROR_CUDA",
        [QV_ERROR_IO] = "QV_ERROR_IO",
        [QV_ERROR_FORMAT] = "QV_ERROR_FORMAT",
    };
    return (size_t)status < QV_COUNT_OF(names) ? names[status] : "invalid";
}

const char *qv_last_error(void) {
    return last_error;
}

const char *qv_version(void) {
    return QV_VERSION;
}

void qv_set_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
}

void qv_prefix_error(const char *format, ...) {
    char prefix[QV_MESSAGE_BYTES];
    char message[QV_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(prefix, sizeof prefix, format, arguments);
    va_end(arguments);
    memcpy(message, last_error, sizeof message);
    qv_set_error("%s%s", prefix, message);
}

__attribute__((format(printf, 3, 0))) static void append(char *chars, size_t room,
                                                         const char *format, va_list arguments) {
    const size_t length = strlen(chars);
    (void)vsnprintf(chars + length, room - length, format, arguments);
}

void qv_suffix_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
}

void qv_append(qv_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append(text->chars, sizeof text->chars, format, arguments);
    va_end(arguments);
}

qv_status qv_check_choice(const char *name, int value, const char *const *choices) {
    for (int i = 0; choices[i]; i++)
        if (i == value) return QV_OK;
    qv_text accepted = {""};
    for (int i = 0; choices[i]; i++)
        qv_append(&accepted, "%s%d (%s)", i ? ", " : "", i, choices[i]);
    return QV_FAIL(QV_ERROR_ARGUMENT, "%s is %d; expected one of %s", name, value, accepted.chars);
}

/* How many bytes of the caller's struct follow its size. */
static qv_status count_field_bytes(const char *name, const void *given, size_t size,
                                   size_t *bytes) {
    size_t given_size;
    memcpy(&given_size, given, sizeof given_size);
    /* A struct's size is a multiple of its first field's; another could cut a pointer in half. */
    if (given_size == 0 || given_size % sizeof given_size != 0 || given_size > size)
        return QV_FAIL(QV_ERROR_ARGUMENT,
                       "%s.size is %zu; expected the struct's size, at most %zu in Quaver %s", name,
                       given_size, size, QV_VERSION);
    *bytes = given_size - sizeof given_size;
    return QV_OK;
}

qv_status qv_read_struct(const char *name, const void *given, void *value, size_t size) {
    if (!given) return QV_OK;
    size_t bytes;
    QV_TRY(count_field_bytes(name, given, size, &bytes));
    memcpy((size_t *)value + 1, (const size_t *)given + 1, bytes);
    return QV_OK;
}

qv_status qv_write_struct(const char *name, void *given, const void *value, size_t size) {
    size_t bytes;
    QV_TRY(qv_require(name, given));
    QV_TRY(count_field_bytes(name, given, size, &bytes));
    memcpy((size_t *)given + 1, (const size_t *)value + 1, bytes);
    return QV_OK;
}
