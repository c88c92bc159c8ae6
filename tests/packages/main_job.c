/* Quaver's main job, in what C11 and C++17 share: main_job FILE. main_job.py does the same. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <quaver/quaver.h>

enum { ROWS = 32, WIDTH = 64, STEPS = 30 };

static qv_context *context;

static void require(bool holds, const char *otherwise) {
    if (holds) return;
    (void)fprintf(stderr, "error: %s\n", otherwise);
    exit(EXIT_FAILURE);
}

static void check(qv_status status) {
    require(status == QV_OK, qv_last_error());
}

static qv_tensor *zeros(int64_t rows) {
    const int64_t shape[] = {rows, WIDTH};
    qv_tensor *tensor;
    check(qv_tensor_create(context, QV_F32, 2, shape, &tensor));
    return tensor;
}

/* Fills `values` from -scale to scale, and gives a tensor of them. */
static qv_tensor *uniform(float values[][WIDTH], int rows, float scale) {
    static uint32_t state = 1;
    for (int row = 0; row < rows; row++) {
        for (int column = 0; column < WIDTH; column++) {
            state = state * 1664525u + 1013904223u;
            values[row][column] = scale * ((float)(state >> 16) / 32768.0f - 1.0f);
        }
    }
    qv_tensor *tensor = zeros(rows);
    check(qv_tensor_write(context, values, (size_t)rows * sizeof values[0], tensor));
    return tensor;
}

static void run_layer(const qv_tensor *x, const qv_int8_weight *weight, float output[][WIDTH]) {
    qv_tensor *y = zeros(ROWS);
    check(qv_int8_linear(context, x, weight, NULL, NULL, y, NULL));
    check(qv_tensor_read(context, y, output, ROWS * sizeof output[0]));
    qv_tensor_destroy(y);
}

static double squared_error(float input[][WIDTH], float weights[][WIDTH], float output[][WIDTH]) {
    double error = 0, norm = 0;
    for (int row = 0; row < ROWS; row++) {
        for (int column = 0; column < WIDTH; column++) {
            double exact = 0;
            for (int k = 0; k < WIDTH; k++) exact += (double)input[row][k] * weights[column][k];
            error += (output[row][column] - exact) * (output[row][column] - exact);
            norm += exact * exact;
        }
    }
    return error / norm;
}

/* The loss of sending row r to class r through the adapter and the int8 layer, and its gradient. */
static float loss_of(const qv_tensor *x, const qv_tensor *adapter, const qv_int8_weight *weight,
                     qv_tensor *grad) {
    const int64_t rows = ROWS;
    int32_t classes[ROWS];
    for (int row = 0; row < ROWS; row++) classes[row] = row;
    qv_tensor *targets, *loss;
    check(qv_tensor_create(context, QV_I32, 1, &rows, &targets));
    check(qv_tensor_write(context, classes, sizeof classes, targets));
    check(qv_tensor_create(context, QV_F32, 0, NULL, &loss));

    qv_tensor *hidden = zeros(ROWS), *logits = zeros(ROWS);
    qv_tensor *grad_hidden = zeros(ROWS), *grad_logits = zeros(ROWS);
    check(qv_dense(context, x, adapter, NULL, NULL, hidden, NULL));
    check(qv_int8_linear(context, hidden, weight, NULL, NULL, logits, NULL));
    check(qv_cross_entropy(context, logits, targets, NULL, loss, grad_logits));
    check(qv_int8_linear_backward_input(context, grad_logits, weight, NULL, grad_hidden));
    check(qv_dense_backward_weight(context, grad_hidden, x, NULL, grad, NULL));

    float value;
    check(qv_tensor_read(context, loss, &value, sizeof value));
    qv_tensor *used[] = {targets, loss, hidden, logits, grad_hidden, grad_logits};
    for (size_t i = 0; i < sizeof used / sizeof(qv_tensor *); i++) qv_tensor_destroy(used[i]);
    return value;
}

static qv_optimizer_entry entry_of(qv_tensor *param, const qv_tensor *grad) {
    qv_optimizer_entry entry;
    memset(&entry, 0, sizeof entry);
    entry.size = sizeof entry;
    entry.param = param;
    entry.grad = grad;
    return entry;
}

static void save(const char *path, const qv_int8_weight *weight, const qv_optimizer_entry *entry) {
    qv_writer *writer;
    check(qv_writer_create(&writer));
    check(qv_writer_add_int8_layer(writer, "layer", weight, NULL, NULL));
    check(qv_writer_add(writer, "adapter", entry->param));
    check(qv_writer_add_optimizer_state(writer, "adapter", entry));
    check(qv_writer_save(context, writer, path));
    qv_writer_destroy(writer);
}

/* The loss after one more step. Frees the weight, and the entry's parameter and state. */
static float finish(const qv_tensor *x, qv_int8_weight *weight, qv_optimizer_entry *entry,
                    qv_tensor *grad) {
    (void)loss_of(x, entry->param, weight, grad);
    check(qv_optimizer_step(context, entry, 1, NULL));
    const float loss = loss_of(x, entry->param, weight, grad);
    qv_optimizer_state_destroy(entry);
    qv_tensor_destroy(entry->param);
    qv_int8_weight_destroy(weight);
    return loss;
}

static float resume(const char *path, const qv_tensor *x, qv_tensor *grad) {
    qv_file *file;
    qv_int8_weight *weight;
    qv_optimizer_options options = qv_optimizer_defaults(QV_OPTIMIZER_ADAM);
    qv_optimizer_entry entry = entry_of(NULL, grad);
    check(qv_file_open(path, &file));
    check(qv_file_load_int8_layer(context, file, "layer", &weight, NULL, NULL));
    check(qv_file_load(context, file, "adapter", &entry.param));
    check(qv_file_load_optimizer_state(context, file, "adapter", false, &options, &entry));
    qv_file_close(file);
    return finish(x, weight, &entry, grad);
}

int main(int count, char **arguments) {
    static float input[ROWS][WIDTH], weights[WIDTH][WIDTH], output[ROWS][WIDTH];
    require(count == 2, "usage: main_job FILE");
    check(qv_context_create(NULL, &context));

    qv_tensor *x = uniform(input, ROWS, 1.0f), *matrix = uniform(weights, WIDTH, 0.2f);
    qv_int8_weight *weight;
    check(qv_int8_weight_quantize(context, matrix, &weight));
    run_layer(x, weight, output);
    require(squared_error(input, weights, output) < 0.02 * 0.02, "int8 is far from float");

    qv_optimizer_options options = qv_optimizer_defaults(QV_OPTIMIZER_ADAM);
    options.lr = 0.02;
    qv_tensor *grad = zeros(WIDTH);
    qv_optimizer_entry entry = entry_of(zeros(WIDTH), grad);
    entry.options = &options;
    check(qv_optimizer_state_create(context, NULL, &entry));
    require(entry.first_scales && entry.second_scales, "the optimizer's state isn't 8-bit");
    const float first_loss = loss_of(x, entry.param, weight, grad);
    for (int step = 0; step < STEPS; step++) {
        check(qv_optimizer_step(context, &entry, 1, NULL));
        (void)loss_of(x, entry.param, weight, grad);
    }

    save(arguments[1], weight, &entry);
    const float last_loss = finish(x, weight, &entry, grad);
    require(last_loss < first_loss / 4, "the loss didn't fall");
    require(resume(arguments[1], x, grad) == last_loss, "the loaded run went on differently");
    printf("%s\n", qv_version());

    qv_tensor_destroy(grad);
    qv_tensor_destroy(matrix);
    qv_tensor_destroy(x);
    qv_context_destroy(context);
    return EXIT_SUCCESS;
}
