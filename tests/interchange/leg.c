/* The C leg of the exchange that exchange.py describes: interchange_leg START RESULT */
#include <stdio.h>
#include <stdlib.h>

#include <quaver/quaver.h>

enum { STEPS = 5 };
enum { WEIGHT, BIAS, PARAMETER_COUNT };

static const char *const names[] = {"head.weight", "head.bias"};

static qv_context *context;

static void check(qv_status status) {
    if (status == QV_OK) return;
    (void)fprintf(stderr, "error: %s\n", qv_last_error());
    exit(EXIT_FAILURE);
}

static qv_tensor *load(const qv_file *file, const char *name) {
    qv_tensor *tensor;
    check(qv_file_load(context, file, name, &tensor));
    return tensor;
}

static qv_tensor *zeros(int32_t rank, const int64_t *shape) {
    qv_tensor *tensor;
    check(qv_tensor_create(context, QV_F32, rank, shape, &tensor));
    return tensor;
}

static qv_file_tensor_info describe(const qv_file *file, const char *name) {
    qv_file_tensor_info info = {.size = sizeof info};
    check(qv_file_describe_tensor(file, name, &info));
    return info;
}

static qv_tensor *zeros_like(const qv_file *file, const char *name) {
    const qv_file_tensor_info info = describe(file, name);
    return zeros(info.rank, info.shape);
}

/* Runs the int8 layer on the file's input, and lists it for saving. */
static qv_tensor *run_body(const qv_file *file, qv_writer *writer) {
    qv_int8_options options = qv_int8_defaults();
    qv_int8_weight *weight;
    qv_tensor *bias, *x = load(file, "x");
    check(qv_file_load_int8_layer(context, file, "body", &weight, &bias, &options));
    qv_tensor *hidden =
        zeros(2, (int64_t[]){describe(file, "x").shape[0], describe(file, "body.SCB").shape[0]});
    check(qv_int8_linear(context, x, weight, bias, &options, hidden, NULL));
    check(qv_writer_add_int8_layer(writer, "body", weight, bias, &options));
    qv_int8_weight_destroy(weight);
    qv_tensor_destroy(bias);
    qv_tensor_destroy(x);
    return hidden;
}

/* Trains the head, and lists it for saving with its state and its first logits. */
static void train_head(const qv_file *file, const qv_tensor *hidden, qv_writer *writer) {
    qv_optimizer_options options[PARAMETER_COUNT];
    qv_optimizer_entry entries[PARAMETER_COUNT];
    qv_tensor *grads[PARAMETER_COUNT];
    qv_step_options step_options = qv_step_defaults();
    check(qv_file_load_step_options(file, &step_options));
    for (int i = 0; i < PARAMETER_COUNT; i++) {
        grads[i] = zeros_like(file, names[i]);
        options[i].size = sizeof options[i];
        entries[i] = (qv_optimizer_entry){
            .size = sizeof entries[i], .param = load(file, names[i]), .grad = grads[i]};
        check(
            qv_file_load_optimizer_state(context, file, names[i], false, &options[i], &entries[i]));
    }

    qv_tensor *targets = load(file, "targets"), *loss = zeros(0, NULL);
    qv_tensor *grad_logits = zeros_like(file, "logits");
    for (int step = 0; step < STEPS; step++) {
        qv_tensor *logits = zeros_like(file, "logits");
        check(qv_dense(context, hidden, entries[WEIGHT].param, entries[BIAS].param, NULL, logits,
                       NULL));
        if (step == 0) check(qv_writer_add(writer, "logits", logits));
        check(qv_cross_entropy(context, logits, targets, NULL, loss, grad_logits));
        check(qv_dense_backward_weight(context, grad_logits, hidden, NULL, grads[WEIGHT],
                                       grads[BIAS]));
        check(qv_optimizer_step(context, entries, PARAMETER_COUNT, &step_options));
        qv_tensor_destroy(logits);
    }

    check(qv_writer_add_step_options(writer, &step_options));
    for (int i = 0; i < PARAMETER_COUNT; i++) {
        check(qv_writer_add(writer, names[i], entries[i].param));
        check(qv_writer_add_optimizer_state(writer, names[i], &entries[i]));
        qv_optimizer_state_destroy(&entries[i]);
        qv_tensor_destroy(entries[i].param);
        qv_tensor_destroy(grads[i]);
    }
    qv_tensor_destroy(targets);
    qv_tensor_destroy(loss);
    qv_tensor_destroy(grad_logits);
}

int main(int count, char **arguments) {
    if (count != 3) {
        (void)fprintf(stderr, "usage: %s START RESULT\n", arguments[0]);
        return EXIT_FAILURE;
    }
    qv_file *file;
    qv_writer *writer;
    check(qv_context_create(NULL, &context));
    check(qv_file_open(arguments[1], &file));
    check(qv_writer_create(&writer));
    qv_tensor *hidden = run_body(file, writer);
    train_head(file, hidden, writer);
    check(qv_writer_save(context, writer, arguments[2]));
    qv_tensor_destroy(hidden);
    qv_writer_destroy(writer);
    qv_file_close(file);
    qv_context_destroy(context);
    return EXIT_SUCCESS;
}
