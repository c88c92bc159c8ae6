/* Quantizes a float layer to int8 and runs it, on a GPU if there is one. */
#include <stdio.h>
#include <stdlib.h>

#include <quaver/quaver.h>

static void check(qv_status status) {
    if (status == QV_OK) return;
    (void)fprintf(stderr, "%s: %s\n", qv_status_name(status), qv_last_error());
    exit(EXIT_FAILURE);
}

int main(void) {
    const float weights[2][3] = {{0.5f, -1.0f, 0.25f}, {2.0f, 0.0f, 1.0f}};
    const float input[3] = {1.0f, 2.0f, 3.0f};
    float output[2];

    qv_context *context;
    qv_tensor *matrix, *x, *y;
    check(qv_context_create(NULL, &context)); /* CUDA if usable, else the CPU */
    check(qv_tensor_create(context, QV_F32, 2, (int64_t[]){2, 3}, &matrix));
    check(qv_tensor_create(context, QV_F32, 1, (int64_t[]){3}, &x));
    check(qv_tensor_create(context, QV_F32, 1, (int64_t[]){2}, &y));
    check(qv_tensor_write(context, weights, sizeof weights, matrix));
    check(qv_tensor_write(context, input, sizeof input, x));

    qv_int8_weight *weight;
    check(qv_int8_weight_quantize(context, matrix, &weight));
    check(qv_int8_linear(context, x, weight, NULL, NULL, y, NULL)); /* y = x W^T */
    check(qv_tensor_read(context, y, output, sizeof output));
    printf("int8 gives %.2f %.2f; float gives -0.75 5.00\n", output[0], output[1]);

    qv_int8_weight_destroy(weight);
    qv_tensor_destroy(matrix);
    qv_tensor_destroy(x);
    qv_tensor_destroy(y);
    qv_context_destroy(context);
    return EXIT_SUCCESS;
}
