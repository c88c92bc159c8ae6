/* What a small program needs around the library: it stops at the first error. */
#ifndef LANGUAGE_MODEL_SUPPORT_H
#define LANGUAGE_MODEL_SUPPORT_H

#include <quaver/quaver.h>

__attribute__((noreturn, format(printf, 1, 2))) void die(const char *format, ...);

static inline void must(qv_status status) {
    if (status != QV_OK) die("%s: %s", qv_status_name(status), qv_last_error());
}

/* Zeroed. */
void *allocate(size_t count, size_t item_bytes);

/* `device` is "auto", "cpu" or "cuda". */
qv_context *open_context(const char *device);

/* The value of a command-line option that counts something. */
int parse_count(const char *option, const char *text);

/* 0 for NULL. */
size_t tensor_bytes(const qv_tensor *tensor);

/* Uniform in [0, 1). */
double next_random(uint64_t *state);

#endif
