#include "books.h"

const float *book_values(qv_code_book book) {
    static float values[2][QV_CODE_BOOK_SIZE];
    if (values[book][QV_CODE_BOOK_SIZE - 1] == 0) MUST(qv_code_book_values(book, values[book]));
    return values[book];
}

const float *wide_book(void) {
    static float values[QV_CODE_BOOK_SIZE];
    if (values[1] != 0) return values;
    int code = QV_CODE_BOOK_SIZE - 1;
    values[code--] = 1;
    for (int binade = 1; code > 0; binade++) {
        const int steps = binade <= 5 ? 16 : binade <= 19 ? 8 : 4;
        for (int step = steps - 1; step >= 0 && code > 0; step--)
            values[code--] = ldexpf(1 + (float)step / (float)steps, -binade);
    }
    return values;
}

int code_at_most(const float *book, double x) {
    int code = 0;
    for (int step = QV_CODE_BOOK_SIZE / 2; step; step /= 2)
        code += book[code + step] <= x ? step : 0;
    return code;
}

int nearest_code(const float *book, double x) {
    const int below = code_at_most(book, x);
    return below + (below + 1 < QV_CODE_BOOK_SIZE && book[below + 1] - x < x - book[below]);
}

qv_tensor *big_zeros(qv_dtype dtype, int64_t count) {
    qv_tensor *tensor = NULL;
    MUST(qv_tensor_create(context, dtype, 1, &count, &tensor));
    return keep_tensor(tensor);
}

static qv_tensor *element_view(const qv_tensor *tensor, int64_t index, array **mirror) {
    qv_tensor_info info = {.size = sizeof info};
    MUST(qv_tensor_describe(tensor, &info));
    *mirror = zeros(info.dtype, SHAPE(1));
    qv_tensor *view = NULL;
    MUST(qv_tensor_view(tensor, index, 1, (*mirror)->shape.sizes, NULL, &view));
    return keep_tensor(view);
}

double read_element(const qv_tensor *tensor, int64_t index) {
    array *mirror = NULL;
    const qv_tensor *view = element_view(tensor, index, &mirror);
    MUST(qv_tensor_read(context, view, mirror->data, mirror->bytes));
    return get(mirror, 0);
}

void write_element(qv_tensor *tensor, int64_t index, double value) {
    array *mirror = NULL;
    qv_tensor *view = element_view(tensor, index, &mirror);
    set(mirror, 0, value);
    MUST(qv_tensor_write(context, mirror->data, mirror->bytes, view));
}
