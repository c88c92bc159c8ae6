/* The command line, the targets, and one cmocka run for each test on each of them. */
#include <fnmatch.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include <cmocka.h>

#include "harness.h"

enum { MAX_TESTS = 512, MAX_TARGETS = 32 };

typedef struct test_entry {
    char suite[48];
    const char *name;
    void (*body)(void);
    test_kind kind;
    bool done;          /* for those that are run, or reported as skipped, only once */
    bool has_run_on[2]; /* a CPU, and a GPU */
} test_entry;

static const char usage[] =
    "usage: quaver_tests [options]\n"
    "  --target NAME[,NAME]  CPU tiers, cpu (all tiers), fastest (tier), cuda, or the GPU\n"
    "                        held to a generation: cuda_sm75, 80, 86, 89 or 120\n"
    "  --suite NAME[,NAME]   only these suites; a name may be a glob\n"
    "  --filter GLOB         only tests whose name, or suite.name, matches\n"
    "  --small               only small shapes, for emulators and sanitizers\n"
    "  --large               also tensors past 2^31 elements, and the long soak\n"
    "  --seed N, --draws N   a property's first seed, and how many it takes\n"
    "  --require NAME[,NAME] fail rather than skip where such a target can't run\n"
    "  --verbose             print each test's time, and the errors measured\n"
    "  --list                print each test as suite.name\n";

static struct {
    const char *targets, *suites, *filter, *required, *seed, *draws;
    bool small, large, verbose, list;
} flags;

test_target target;
qv_context *context;
qv_context *plain_context;

static test_entry tests[MAX_TESTS];
static size_t test_count;
static const test_entry *running;
static bool finished, skipped;
static int passed_count, failed_count, skipped_count;
static FILE *console; /* the real stdout: cmocka's goes to a file that only a failure shows */
static FILE *transcript;

void register_test(const char *file, const char *name, void (*body)(void), test_kind kind) {
    if (test_count == MAX_TESTS) abort();
    test_entry *test = &tests[test_count++];
    const char *slash = strrchr(file, '/');
    const char *stem = slash ? slash + 1 : file;
    *test = (test_entry){.name = name, .body = body, .kind = kind};
    (void)snprintf(test->suite, sizeof test->suite, "%.*s", (int)strcspn(stem, "."), stem);
}

void report(const char *verdict, const char *format, ...) {
    if (!strcmp(verdict, "NOTE") && !flags.verbose) return;
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    (void)fprintf(console, "%s %s %s.%s: %s\n", verdict, target.name, running->suite, running->name,
                  text);
    (void)fflush(console);
}

void skip_test(const char *why) {
    report("SKIP", "%s", why);
    skipped = finished = true;
    skip();
}

void abandon_test(const char *format, ...) {
    char text[768];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    report("FAIL", "[%s] %s", case_label(), text);
    finished = true;
    fail();
    abort();
}

static bool listed(const char *list, const char *name) {
    while (list && *list) {
        char pattern[128];
        const size_t length = strcspn(list, ",");
        (void)snprintf(pattern, sizeof pattern, "%.*s", (int)length, list);
        if (fnmatch(pattern, name, 0) == 0) return true;
        list += length + (list[length] == ',');
    }
    return false;
}

static bool selected(const test_entry *test) {
    char full_name[160];
    (void)snprintf(full_name, sizeof full_name, "%.47s.%s", test->suite, test->name);
    if (flags.suites && !listed(flags.suites, test->suite)) return false;
    return !flags.filter || listed(flags.filter, test->name) || listed(flags.filter, full_name);
}

static void run_body(void **state) {
    (void)state;
    begin_test(running->name);
    running->body();
    finished = true;
    assert_int_equal(failure_count(), 0);
}

/* cmocka caught a signal or one of its own assertions, and says which in its TAP comments. */
static void report_interruption(void) {
    char line[512];
    report("FAIL", "[%s] interrupted", case_label());
    if (fseek(transcript, 0, SEEK_SET) != 0) return;
    while (fgets(line, sizeof line, transcript))
        if (line[0] == '#') (void)fputs(line, console);
}

static double seconds(void) {
    struct timespec now;
    (void)timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void run_on_target(test_entry *test) {
    const bool needs_cpu = test->kind == ON_CPU_TIERS || test->kind == ON_ONE_CPU_TIER;
    if (test->done || (target.cuda ? needs_cpu : test->kind == ON_GPUS)) return;
    if (test->kind == ON_EACH_BACK_END && test->has_run_on[target.cuda]) return;
    running = test;
    test->has_run_on[target.cuda] = true;
    test->done = test->kind == ON_ONE_TARGET || test->kind == ON_ONE_CPU_TIER;
    if (test->kind == ON_REQUEST && !flags.large) {
        report("SKIP", "needs --large, on every target");
        test->done = true;
        skipped_count++;
        return;
    }
    const struct CMUnitTest group[] = {{.name = test->name, .test_func = run_body}};
    const double start = seconds();
    if (fseek(transcript, 0, SEEK_SET) != 0 || ftruncate(STDOUT_FILENO, 0) != 0) abort();
    finished = skipped = false;
    const bool failed = cmocka_run_group_tests_name(test->suite, group, NULL, NULL) != 0;
    (void)fflush(stdout);
    if (!finished) report_interruption();
    if (failed || failure_count()) {
        failed_count++;
    } else if (skipped) {
        skipped_count++;
    } else {
        passed_count++;
    }
    end_test();
    report("NOTE", "%.2f s", seconds() - start);
}

static bool names_target(const char *list, const test_target *candidate) {
    return listed(list, candidate->name) || (!candidate->cuda && listed(list, "cpu"));
}

static void run_target(const test_target *candidate, bool runnable) {
    target = *candidate;
    const bool opened = runnable && qv_context_create(&target.options, &plain_context) == QV_OK;
    if (!opened) {
        const bool required = names_target(flags.required, &target) || (runnable && !target.cuda);
        (void)fprintf(console, "%s %s: %s\n", required ? "FAIL" : "SKIP", target.name,
                      runnable ? qv_last_error() : "this CPU can't run the tier");
        *(required ? &failed_count : &skipped_count) += 1;
        return;
    }
    context = plain_context;
    for (size_t i = 0; i < test_count; i++)
        if (selected(&tests[i])) run_on_target(&tests[i]);
    qv_context_destroy(plain_context);
}

static test_target new_target(const char *name, bool cuda, double budget) {
    const uint64_t usual_draws = flags.small ? 6 : 30;
    return (test_target){.name = name,
                         .options = qv_context_defaults(),
                         .cuda = cuda,
                         .small = flags.small,
                         .budget = budget,
                         .first_seed = flags.seed ? strtoull(flags.seed, NULL, 10) : 1,
                         .draws = flags.draws ? strtoull(flags.draws, NULL, 10) : usual_draws};
}

static test_target cpu_target(const char *tier) {
    const bool slow = strstr(tier, "scalar") || strstr(tier, "emul");
    test_target cpu = new_target(tier, false, flags.small ? 1.5e6 : slow ? 1.2e7 : 1e8);
    cpu.options.device.kind = QV_DEVICE_CPU;
    cpu.options.cpu_tier = tier;
    return cpu;
}

static test_target cuda_target(const char *name, int32_t arch) {
    test_target gpu = new_target(name, true, flags.small ? 3e7 : 1e11);
    gpu.options.device.kind = QV_DEVICE_CUDA;
    gpu.options.cuda_arch = arch;
    return gpu;
}

static void run_targets(void) {
    test_target targets[MAX_TARGETS];
    bool runnable[MAX_TARGETS];
    int32_t count = 0, fastest = 0;
    for (const char *tier; (tier = qv_cpu_tier(count, &runnable[count])); count++) {
        targets[count] = cpu_target(tier);
        if (runnable[count]) fastest = count;
    }
    static const struct {
        const char *name;
        int32_t arch;
    } gpus[] = {{"cuda", 0},       {"cuda_sm75", 75}, {"cuda_sm80", 80},
                {"cuda_sm86", 86}, {"cuda_sm89", 89}, {"cuda_sm120", 120}};
    for (size_t i = 0; i < sizeof gpus / sizeof *gpus; i++) {
        runnable[count] = true;
        targets[count++] = cuda_target(gpus[i].name, gpus[i].arch);
    }
    for (int32_t i = 0; i < count; i++)
        if (!flags.targets || names_target(flags.targets, &targets[i]) ||
            (i == fastest && listed(flags.targets, "fastest")))
            run_target(&targets[i], runnable[i]);
}

static bool is_count(const char *text) {
    return !text || (*text && strlen(text) < 19 && !text[strspn(text, "0123456789")]);
}

static bool parse_flags(int count, char **words) {
    const struct {
        const char *name;
        const char **value;
        bool *given;
    } known[] = {{"--target", &flags.targets, NULL},  {"--suite", &flags.suites, NULL},
                 {"--filter", &flags.filter, NULL},   {"--require", &flags.required, NULL},
                 {"--seed", &flags.seed, NULL},       {"--draws", &flags.draws, NULL},
                 {"--small", NULL, &flags.small},     {"--large", NULL, &flags.large},
                 {"--verbose", NULL, &flags.verbose}, {"--list", NULL, &flags.list}};
    for (int i = 1; i < count; i++) {
        size_t flag = 0;
        while (flag < COUNT(known) && strcmp(words[i], known[flag].name) != 0) flag++;
        if (flag == COUNT(known) || (known[flag].value && i + 1 == count)) return false;
        if (known[flag].value) *known[flag].value = words[++i];
        if (known[flag].given) *known[flag].given = true;
    }
    return is_count(flags.seed) && is_count(flags.draws);
}

int main(int count, char **words) {
    if (!parse_flags(count, words)) {
        (void)fputs(usage, stderr);
        return 2;
    }
    if (flags.list) {
        for (size_t i = 0; i < test_count; i++)
            if (selected(&tests[i])) printf("%s.%s\n", tests[i].suite, tests[i].name);
        return 0;
    }
    const int real_stdout = dup(STDOUT_FILENO);
    console = real_stdout < 0 ? NULL : fdopen(real_stdout, "w");
    transcript = tmpfile();
    if (!console || !transcript || dup2(fileno(transcript), STDOUT_FILENO) < 0) {
        perror("quaver_tests: can't redirect cmocka's output to a temporary file");
        return 2;
    }
    cmocka_set_message_output(CM_OUTPUT_TAP);
    run_targets();
    const bool none = passed_count + failed_count + skipped_count == 0;
    if (none) (void)fputs("no test matches these options\n", console);
    (void)fprintf(console, "%d passed, %d failed, %d skipped\n", passed_count, failed_count,
                  skipped_count);
    return fclose(console) != 0 || none || failed_count;
}
