#pragma once
#include <stdio.h>
#include <stdlib.h>
static inline int lab(const char *name, int fallback) {
    char key[40];
    snprintf(key, sizeof key, "LAB_%s", name);
    const char *v = getenv(key);
    return v && *v ? atoi(v) : fallback;
}
