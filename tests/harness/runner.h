/* Declaring tests, and the target that the running one has. */
#ifndef HARNESS_RUNNER_H
#define HARNESS_RUNNER_H

#include "quaver/quaver.h"

typedef enum test_kind {
    ON_EVERY_TARGET,
    ON_CPU_TIERS,
    ON_GPUS,
    ON_ONE_CPU_TIER,
    ON_EACH_BACK_END, /* the first CPU target, and the first GPU target */
    ON_ONE_TARGET,    /* what it checks doesn't depend on the target */
    ON_REQUEST        /* on every target, with --large only */
} test_kind;

void register_test(const char *file, const char *name, void (*body)(void), test_kind kind);

#define TEST_ON(kind, name)                                                                        \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void register_##name(void) {                               \
        register_test(__FILE__, #name, name, kind);                                                \
    }                                                                                              \
    static void name(void)
#define TEST(name) TEST_ON(ON_EVERY_TARGET, name)

typedef struct test_target {
    const char *name;
    qv_context_options options; /* make a context like the target's from these */
    bool cuda;
    bool small;                 /* --small: under an emulator or a sanitizer */
    double budget;              /* the multiply-adds that one case may cost */
    uint64_t first_seed, draws; /* of each property */
} test_target;

extern test_target target;

/* The context for the calls under test. */
extern qv_context *context;

/* The target's own context, which `context` is unless a case has replaced it. */
extern qv_context *plain_context;

static inline bool affordable(int64_t m, int64_t k, int64_t n) {
    return (double)m * (double)k * (double)n <= target.budget;
}

/* Ends the test, which is reported as skipped. */
void skip_test(const char *why);

/* Ends the test, which fails: for when it can't go on. */
__attribute__((format(printf, 1, 2), noreturn)) void abandon_test(const char *format, ...);

/* Prints a line under the target's and the test's name. */
__attribute__((format(printf, 2, 3))) void report(const char *verdict, const char *format, ...);

#endif
