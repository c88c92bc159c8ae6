#include "input.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const uint8_t *next, *end;

static struct {
    void (*release)(void *object);
    void *object;
} deferred[1024];
static size_t deferred_count;

void begin_input(const uint8_t *data, size_t size) {
    next = data;
    end = data + size;
}

void end_input(void) {
    for (; deferred_count; deferred_count--)
        deferred[deferred_count - 1].release(deferred[deferred_count - 1].object);
}

size_t draw(size_t limit) {
    return next < end ? *next++ % limit : 0;
}

size_t draw_rarely(size_t limit) {
    const size_t byte = draw(256);
    return byte < 64 ? 0 : byte % limit;
}

int64_t draw_size(void) {
    static const int64_t small[] = {8,  0,  1,  2,  3,  4,  5,  7,   9,
                                    16, 17, 31, 32, 33, 48, 65, 130, 257};
    static const int64_t odd[] = {
        -1, INT32_MAX, INT64_C(1) << 32, INT64_C(1) << 40, INT64_C(1) << 46, INT64_MAX, INT64_MIN};
    const size_t byte = draw(256);
    return byte < 240 ? small[byte % COUNT(small)] : odd[byte % COUNT(odd)];
}

int64_t draw_integer(void) {
    static const int64_t integers[] = {
        0,  1,  2,  3,   4,   5,    6,    7,    8,         -1,        -2,        -100,      16,
        32, 48, 99, 100, 101, 4096, 8192, 1000, INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN, 64};
    return DRAW_FROM(integers);
}

double draw_number(void) {
    static const double numbers[] = {0,       -0.0,    0.01,  0.5,   1 - 1e-16, 1,         6,  -1,
                                     FLT_MIN, FLT_MAX, 1e-45, 1e300, INFINITY,  -INFINITY, NAN};
    return DRAW_FROM(numbers);
}

void *defer(void (*release)(void *object), void *object) {
    require(deferred_count < COUNT(deferred), "the fuzzer holds too many objects");
    deferred[deferred_count].release = release;
    return deferred[deferred_count++].object = object;
}

void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes ? bytes : 1);
    require(memory != NULL, "the fuzzer has no memory");
    return defer(free, memory);
}

void require(bool condition, const char *finding) {
    if (condition) return;
    (void)fprintf(stderr, "finding: %s (last error: %s)\n", finding, qv_last_error());
    abort();
}
