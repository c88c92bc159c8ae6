/* Trains the demo's language model with every optimizer, with 8-bit and with 32-bit state from the
 * same initial weights and batches, and prints the held-out losses as JSON. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"
#include "support.h"

#define USAGE                                                                                      \
    "usage: convergence [--steps N] [--seeds N] [--method NAME] [--lr RATE] [--device "            \
    "auto|cpu|cuda]"

enum { CURVE_POINTS = 10 };

typedef struct method {
    const char *name;
    qv_optimizer_method method;
    double lr; /* from a coarse search on the 32-bit run */
    double weight_decay;
    bool decoupled_decay;
} method;

static const method methods[] = {
    {"adam", QV_OPTIMIZER_ADAM, 2e-2, 1e-5, false},
    {"adamw", QV_OPTIMIZER_ADAM, 2e-2, 1e-2, true},
    {"lamb", QV_OPTIMIZER_LAMB, 2e-2, 1e-2, true},
    {"lars", QV_OPTIMIZER_LARS, 10, 1e-5, false},
    {"lion", QV_OPTIMIZER_LION, 3e-3, 1e-1, true},
    {"sgd", QV_OPTIMIZER_SGD, 0.6, 1e-5, false},
    {"rmsprop", QV_OPTIMIZER_RMSPROP, 1e-2, 0, false},
    {"adagrad", QV_OPTIMIZER_ADAGRAD, 0.1, 0, false},
    {"ademamix", QV_OPTIMIZER_ADEMAMIX, 2e-2, 1e-2, true},
};

typedef struct experiment {
    int steps, seeds;
    const char *device;
    const method *only_method; /* NULL: all */
    double lr;                 /* 0: each method's own */
    qv_context *context;
    corpus text;
} experiment;

static int steps_at_point(const experiment *setup, int point) {
    return setup->steps * (point + 1) / CURVE_POINTS;
}

/* The held-out loss at each point, averaged over the seeds. */
static void measure_curve(const experiment *setup, const qv_optimizer_options *options, int bits,
                          double curve[CURVE_POINTS]) {
    memset(curve, 0, CURVE_POINTS * sizeof *curve);
    for (int seed = 1; seed <= setup->seeds; seed++) {
        model *lm = model_create(setup->context, options, bits, (uint64_t)seed);
        int step = 0;
        for (int point = 0; point < CURVE_POINTS; point++) {
            for (; step < steps_at_point(setup, point); step++)
                model_train_step(lm, &setup->text.training,
                                 decayed_rate(options->lr, step, setup->steps));
            curve[point] += model_loss(lm, &setup->text.held_out, IN_FLOAT) / setup->seeds;
        }
        model_destroy(lm);
    }
}

static void print_list(const char *name, const double values[CURVE_POINTS]) {
    printf(",\n   \"%s\": [", name);
    for (int i = 0; i < CURVE_POINTS; i++) printf("%s%.7g", i ? ", " : "", values[i]);
    printf("]");
}

static void compare_widths(const experiment *setup, const method *chosen) {
    qv_optimizer_options options = qv_optimizer_defaults(chosen->method);
    options.lr = setup->lr > 0 ? setup->lr : chosen->lr;
    options.weight_decay = chosen->weight_decay;
    options.decoupled_decay = chosen->decoupled_decay;
    double steps[CURVE_POINTS], narrow[CURVE_POINTS], wide[CURVE_POINTS];
    for (int i = 0; i < CURVE_POINTS; i++) steps[i] = steps_at_point(setup, i);
    measure_curve(setup, &options, 8, narrow);
    measure_curve(setup, &options, 32, wide);

    const double loss_8bit = narrow[CURVE_POINTS - 1];
    const double loss_32bit = wide[CURVE_POINTS - 1];
    const double excess = loss_8bit / loss_32bit - 1;
    (void)fprintf(stderr, "%-9s rate %-6g 32-bit %.4f  8-bit %.4f  %+.2f%%\n", chosen->name,
                  options.lr, loss_32bit, loss_8bit, 100 * excess);
    if (!isfinite(loss_8bit + loss_32bit)) die("%s diverged", chosen->name);
    printf("  {\"name\": \"%s\", \"lr\": %g, \"loss_8bit\": %.7g, \"loss_32bit\": %.7g, "
           "\"excess\": %.5g",
           chosen->name, options.lr, loss_8bit, loss_32bit, excess);
    print_list("curve_steps", steps);
    print_list("curve_8bit", narrow);
    print_list("curve_32bit", wide);
    printf("}");
}

static const method *find_method(const char *name) {
    for (size_t i = 0; i < sizeof methods / sizeof *methods; i++)
        if (strcmp(methods[i].name, name) == 0) return &methods[i];
    die("--method is \"%s\"; expected adam, adamw, lamb, lars, lion, sgd, rmsprop, adagrad or "
        "ademamix",
        name);
}

static double parse_rate(const char *text) {
    char *end;
    const double rate = strtod(text, &end);
    if (*end || !(rate > 0)) die("--lr is \"%s\"; expected a number above 0", text);
    return rate;
}

static experiment parse_arguments(int argc, char **argv) {
    experiment setup = {.steps = 500, .seeds = 5, .device = "auto"};
    for (int i = 1; i < argc; i += 2) {
        const char *option = argv[i + 1] ? argv[i] : "";
        if (strcmp(option, "--steps") == 0)
            setup.steps = parse_count(option, argv[i + 1]);
        else if (strcmp(option, "--seeds") == 0)
            setup.seeds = parse_count(option, argv[i + 1]);
        else if (strcmp(option, "--method") == 0)
            setup.only_method = find_method(argv[i + 1]);
        else if (strcmp(option, "--lr") == 0)
            setup.lr = parse_rate(argv[i + 1]);
        else if (strcmp(option, "--device") == 0)
            setup.device = argv[i + 1];
        else
            die("%s is unknown or has no value\n" USAGE, argv[i]);
    }
    return setup;
}

int main(int argc, char **argv) {
    experiment setup = parse_arguments(argc, argv);
    setup.text = corpus_read(NULL);
    setup.context = open_context(setup.device);
    qv_context_info info = {.size = sizeof info};
    must(qv_context_describe(setup.context, &info));
    printf("{\"steps\": %d, \"seeds\": %d, \"device\": \"%s\", \"text_bytes\": %zu, "
           "\"bigram_loss\": %.7g, \"methods\": [\n",
           setup.steps, setup.seeds, info.device.kind == QV_DEVICE_CUDA ? "cuda" : "cpu",
           setup.text.bytes, bigram_loss(&setup.text));

    const size_t count = setup.only_method ? 1 : sizeof methods / sizeof *methods;
    for (size_t i = 0; i < count; i++) {
        compare_widths(&setup, setup.only_method ? setup.only_method : &methods[i]);
        printf("%s\n", i + 1 < count ? "," : "");
    }
    printf("]}\n");
    qv_context_destroy(setup.context);
    corpus_free(&setup.text);
    return EXIT_SUCCESS;
}
