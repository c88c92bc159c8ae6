#include <stdarg.h>
#include <stdio.h>

#include "harness.h"

enum { MAX_DEPTH = 8, LINES_A_CASE = 2, LINES_A_TEST = 24 };

typedef struct cleanup {
    void (*release)(void *object);
    void *object;
    struct cleanup *next;
} cleanup;

static struct {
    cleanup *cleanups;
    size_t label_length;
} outer[MAX_DEPTH];

static int depth;
static cleanup *cleanups;
static char label[512], description[512];
static int failures, lines, case_lines;
static uint64_t random_state;

static void mix_into_seed(const char *text) {
    for (; *text; text++) random_state = (random_state ^ (uint8_t)*text) * 0x100000001b3u;
}

uint64_t next_random(uint64_t *state) { /* SplitMix64 */
    uint64_t bits = *state += 0x9e3779b97f4a7c15u;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebu;
    return bits ^ (bits >> 31);
}

uint64_t random_bits(void) {
    return next_random(&random_state);
}

int64_t random_below(int64_t limit) {
    return (int64_t)(random_bits() % (uint64_t)limit);
}

double random_uniform(void) {
    return ((double)(random_bits() >> 12) + 0.5) * 0x1p-52;
}

static float gaussians[1 << 12];

__attribute__((constructor)) static void fill_gaussians(void) {
    for (size_t i = 0; i < COUNT(gaussians); i += 2) { /* Box-Muller, in pairs that cancel */
        const double radius = sqrt(-2 * log(random_uniform()));
        gaussians[i] = (float)(radius * cos(2 * M_PI * random_uniform()));
        gaussians[i + 1] = -gaussians[i];
    }
}

/* A sum of Gaussians is one, and far cheaper than a logarithm. */
double random_gaussian(void) {
    uint64_t bits = random_bits();
    double sum = 0;
    for (int draw = 0; draw < 4; draw++, bits >>= 16) sum += gaussians[bits % COUNT(gaussians)];
    return sum / 2;
}

void *defer(void (*release)(void *object), void *object) {
    cleanup *entry = malloc(sizeof *entry);
    if (!entry) abandon_test("out of memory");
    *entry = (cleanup){release, object, cleanups};
    cleanups = entry;
    return object;
}

static void clean_up_to(const cleanup *last) {
    while (cleanups != last) {
        cleanup *entry = cleanups;
        cleanups = entry->next;
        entry->release(entry->object);
        free(entry);
    }
}

void *allocate_zeroed(int64_t count, size_t item_bytes) {
    void *memory = calloc((size_t)count + 1, item_bytes);
    if (!memory) abandon_test("out of memory for %lld items", (long long)count);
    return defer(free, memory);
}

static void destroy_tensor(void *tensor) {
    qv_tensor_destroy(tensor);
}
static void destroy_weight(void *weight) {
    qv_int8_weight_destroy(weight);
}

qv_tensor *keep_tensor(qv_tensor *tensor) {
    return defer(destroy_tensor, tensor);
}
qv_int8_weight *keep_weight(qv_int8_weight *weight) {
    return defer(destroy_weight, weight);
}

static void restore_context(void *previous) {
    qv_context_destroy(context);
    context = previous;
}

void use_context(const qv_context_options *options) {
    qv_context *replacement = NULL;
    MUST(qv_context_create(options, &replacement));
    defer(restore_context, context);
    context = replacement;
}

void use_threads(int32_t threads) {
    qv_context_options options = target.options;
    options.threads = threads;
    use_context(&options);
}

bool begin_case(const char *format, ...) {
    if (depth == MAX_DEPTH) abandon_test("cases nest too deeply");
    size_t length = strlen(label);
    outer[depth].cleanups = cleanups;
    outer[depth++].label_length = length;
    if (length && length + 1 < sizeof label) label[length++] = ' ';
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(label + length, sizeof label - length, format, arguments);
    va_end(arguments);
    random_state = 0;
    mix_into_seed(label);
    case_lines = 0;
    return true;
}

void describe_case(const char *format, ...) {
    char text[160];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    const size_t used = strlen(description);
    (void)snprintf(description + used, sizeof description - used, "%s %s", used ? ";" : ":", text);
}

bool end_case(void) {
    clean_up_to(outer[--depth].cleanups);
    label[outer[depth].label_length] = '\0';
    if (!depth) description[0] = '\0';
    case_lines = 0;
    return false;
}

bool record_failure(const char *format, ...) {
    failures++;
    if (lines == LINES_A_TEST || (depth && case_lines == LINES_A_CASE)) return false;
    char text[900];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    report("FAIL", "[%s] %s", case_label(), text);
    lines++;
    case_lines++;
    return false;
}

void require_ok(qv_status status, const char *call) {
    if (status != QV_OK)
        abandon_test("%.*s: %s: %s", (int)strcspn(call, "("), call, qv_status_name(status),
                     qv_last_error());
}

void begin_test(const char *name) {
    random_state = 0;
    mix_into_seed(name);
}

void end_test(void) {
    if (failures > lines) report("FAIL", "and %d more failed checks", failures - lines);
    forget_outputs();
    clean_up_to(NULL);
    depth = failures = lines = case_lines = 0;
    label[0] = description[0] = '\0';
}

const char *case_label(void) {
    static char whole[sizeof label + sizeof description];
    (void)snprintf(whole, sizeof whole, "%s%s", label, description);
    return whole;
}

int failure_count(void) {
    return failures;
}
