/* Trains the language model with 8-bit AdamW, quantizes it to int8, and compares the two. */
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "model.h"
#include "support.h"

#define USAGE "usage: demo [--steps N] [--device auto|cpu|cuda] [--text FILE]"
#define PEAK_RATE 6e-3
#define WEIGHT_DECAY 0.1
#define TEMPERATURE 0.7
#define KIB 1024.0

enum { DEFAULT_STEPS = 4000, REPORTS = 8, TIMED_PREDICTIONS = 5000, SAMPLE_BYTES = 240 };

static double seconds(void) {
    struct timespec now;
    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void print_back_end(const qv_context *context) {
    qv_context_info info = {.size = sizeof info};
    must(qv_context_describe(context, &info));
    if (info.device.kind == QV_DEVICE_CUDA)
        printf("Quaver %s on CUDA: %s, kernels for sm_%d\n", qv_version(), info.cuda,
               info.cuda_arch);
    else
        printf("Quaver %s on the CPU: tier %s, %d threads\n(%s)\n", qv_version(), info.cpu_tier,
               info.threads, info.cuda);
}

static void print_optimizer_memory(const model *lm) {
    size_t parameter_bytes = 0;
    size_t state_bytes = 0;
    for (int i = 0; i < PARAMETER_COUNT; i++) {
        const qv_optimizer_entry *entry = &lm->entries[i];
        parameter_bytes += tensor_bytes(entry->param);
        state_bytes += tensor_bytes(entry->first) + tensor_bytes(entry->first_scales) +
                       tensor_bytes(entry->second) + tensor_bytes(entry->second_scales);
    }
    printf("Training %zu parameters with 8-bit AdamW: %.0f KiB of state, not %.0f KiB\n",
           parameter_bytes / sizeof(float), (double)state_bytes / KIB,
           2 * (double)parameter_bytes / KIB);
}

static void train(model *lm, const corpus *text, int steps) {
    const int interval = (steps + REPORTS - 1) / REPORTS;
    for (int step = 0; step < steps;) {
        const int first = step;
        const double start = seconds();
        for (; step < steps && step < first + interval; step++)
            model_train_step(lm, &text->training, decayed_rate(PEAK_RATE, step, steps));
        must(qv_context_synchronize(lm->context));
        const double speed = (step - first) / (seconds() - start);
        printf("  step %5d   held-out loss %.3f   %5.0f steps/s\n", step,
               model_loss(lm, &text->held_out, IN_FLOAT), speed);
        (void)fflush(stdout);
    }
}

static size_t int8_bytes(const qv_int8_weight *weight) {
    qv_int8_weight_info info = {.size = sizeof info};
    must(qv_int8_weight_describe(weight, &info));
    return info.bytes;
}

/* Prints a row of the table and gives its loss. */
static double compare(model *lm, const example_set *held_out, precision in) {
    const size_t bytes = in == IN_INT8 ? int8_bytes(lm->int8_weight1) + int8_bytes(lm->int8_weight2)
                                       : tensor_bytes(lm->entries[WEIGHT1].param) +
                                             tensor_bytes(lm->entries[WEIGHT2].param);
    const double loss = model_loss(lm, held_out, in); /* this warms up, too */
    const double start = seconds();
    (void)model_loss(lm, held_out, in);
    const double middle = seconds();
    float logits[VOCABULARY];
    for (size_t i = 0; i < TIMED_PREDICTIONS; i++)
        model_predict(lm, held_out->text + held_out->positions[i % held_out->count] - WINDOW, in,
                      logits);
    printf("  %-7s %13.4f %9.0f KiB %18.0f %18.0f\n", in == IN_INT8 ? "int8" : "float", loss,
           (double)bytes / KIB, TIMED_PREDICTIONS / (seconds() - middle),
           (double)held_out->count / (middle - start));
    return loss;
}

/* Adding Gumbel noise to the logits and taking the largest samples from their softmax. */
static uint8_t sample(const float logits[VOCABULARY], uint64_t *random) {
    int choice = 0;
    double best = -INFINITY;
    for (int byte = 0; byte < VOCABULARY; byte++) {
        const double score = logits[byte] / TEMPERATURE - log(-log(next_random(random)));
        if (score > best) {
            best = score;
            choice = byte;
        }
    }
    return (uint8_t)choice;
}

static void print_sample(model *lm, const example_set *held_out) {
    uint8_t text[WINDOW + SAMPLE_BYTES];
    memcpy(text, held_out->text + held_out->positions[0] - WINDOW, WINDOW);
    printf("\nThe int8 model writes:\n  | ");
    for (int i = 0; i < SAMPLE_BYTES; i++) {
        float logits[VOCABULARY];
        model_predict(lm, text + i, IN_INT8, logits);
        const uint8_t byte = text[WINDOW + i] = sample(logits, &lm->random);
        if (byte == '\n')
            printf("\n  | ");
        else
            putchar(isprint(byte) ? byte : '?');
    }
    putchar('\n');
}

int main(int argc, char **argv) {
    int steps = DEFAULT_STEPS;
    const char *device = "auto";
    const char *file = NULL;
    for (int i = 1; i < argc; i += 2) {
        const char *value = argv[i + 1];
        if (value && strcmp(argv[i], "--steps") == 0)
            steps = parse_count(argv[i], value);
        else if (value && strcmp(argv[i], "--device") == 0)
            device = value;
        else if (value && strcmp(argv[i], "--text") == 0)
            file = value;
        else
            die("%s is unknown or has no value\n" USAGE, argv[i]);
    }

    corpus text = corpus_read(file);
    qv_context *context = open_context(device);
    print_back_end(context);
    printf("\nText: %zu bytes of %s, a tenth held out\n", text.bytes,
           file ? file : "Quaver's docs and sources");

    qv_optimizer_options adamw = qv_optimizer_defaults(QV_OPTIMIZER_ADAM);
    adamw.weight_decay = WEIGHT_DECAY;
    model *lm = model_create(context, &adamw, 8, 1);
    print_optimizer_memory(lm);
    train(lm, &text, steps);
    model_quantize(lm);

    printf("\n  %-7s %13s %13s %18s %14s %d\n", "model", "held-out loss", "layer weights",
           "bytes/s, batch 1", "bytes/s, batch", BATCH);
    const double float_loss = compare(lm, &text.held_out, IN_FLOAT);
    const double int8_loss = compare(lm, &text.held_out, IN_INT8);
    const double bigram = bigram_loss(&text);
    printf("  %-7s %13.4f\n", "bigram", bigram);
    print_sample(lm, &text.held_out);

    model_destroy(lm);
    qv_context_destroy(context);
    corpus_free(&text);
    (void)fflush(stdout);
    if (!(float_loss < bigram && int8_loss < bigram)) die("the model didn't beat the bigram");
    return EXIT_SUCCESS;
}
