#include "support.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_COUNT = 1000000 };

void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)fputs("error: ", stderr);
    (void)vfprintf(stderr, format, arguments);
    (void)fputc('\n', stderr);
    va_end(arguments);
    exit(EXIT_FAILURE);
}

void *allocate(size_t count, size_t item_bytes) {
    void *memory = calloc(count ? count : 1, item_bytes);
    if (!memory) die("out of memory");
    return memory;
}

qv_context *open_context(const char *device) {
    qv_context_options options = qv_context_defaults();
    if (strcmp(device, "cpu") == 0)
        options.device.kind = QV_DEVICE_CPU;
    else if (strcmp(device, "cuda") == 0)
        options.device.kind = QV_DEVICE_CUDA;
    else if (strcmp(device, "auto") != 0)
        die("--device is \"%s\"; expected auto, cpu or cuda", device);
    qv_context *context;
    must(qv_context_create(&options, &context));
    return context;
}

int parse_count(const char *option, const char *text) {
    char *end;
    const long count = strtol(text, &end, 10);
    if (*end || count < 1 || count > LARGEST_COUNT)
        die("%s is \"%s\"; expected a whole number from 1 to %d", option, text, LARGEST_COUNT);
    return (int)count;
}

size_t tensor_bytes(const qv_tensor *tensor) {
    if (!tensor) return 0;
    qv_tensor_info info = {.size = sizeof info};
    must(qv_tensor_describe(tensor, &info));
    size_t bytes = qv_dtype_size(info.dtype);
    for (int32_t i = 0; i < info.rank; i++) bytes *= (size_t)info.shape[i];
    return bytes;
}

/* A linear congruential generator with Knuth's constants, of which only the high bits are used. */
double next_random(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (double)(*state >> 11) * 0x1p-53;
}
