#include "harness.h"

/* The nearest 16-bit float with `fraction` bits after the point, straight from the double. */
static uint16_t encode_16(double value, int fraction) {
    const int bias = (1 << (14 - fraction)) - 1;
    const uint64_t infinity = (uint64_t)(2 * bias + 1) << fraction, one = UINT64_C(1) << 52;
    if (isnan(value)) return (uint16_t)(infinity | 1u << (fraction - 1));
    uint64_t wide = 0;
    memcpy(&wide, &value, sizeof wide);
    const uint64_t sign = wide >> 63 << 15, significand = wide % one + one;
    const int field = (int)(wide / one % 2048) - 1023 + bias;
    const int dropped = 52 - fraction + (field < 1 ? 1 - field : 0); /* more for a subnormal */
    if (dropped > 53) return (uint16_t)sign;
    const uint64_t under_half = (UINT64_C(1) << (dropped - 1)) - 1,
                   odd = significand >> dropped & 1;
    const uint64_t bits = ((uint64_t)(field < 1 ? 0 : field - 1) << fraction) +
                          ((significand + under_half + odd) >> dropped);
    return (uint16_t)(sign | (bits < infinity ? bits : infinity));
}

static float decode_16(uint32_t bits, int fraction) {
    const int bias = (1 << (14 - fraction)) - 1;
    const int field = (int)(bits & 0x7fff) >> fraction;
    const int steps = (int)bits & ((1 << fraction) - 1);
    double value =
        scalbn(steps + (field ? 1 << fraction : 0), (field ? field : 1) - bias - fraction);
    if (field == 2 * bias + 1) value = steps ? NAN : INFINITY;
    return (float)(bits & 0x8000 ? -value : value);
}

static float f16_values[1 << 16], bf16_values[1 << 16];

__attribute__((constructor)) static void fill_16_bit_tables(void) {
    for (uint32_t bits = 0; bits < 1 << 16; bits++) {
        f16_values[bits] = decode_16(bits, 10);
        bf16_values[bits] = decode_16(bits, 7);
    }
}

void get_many(const array *a, int64_t first, int64_t count, double *values) {
    const float *table = a->dtype == QV_F16 ? f16_values : bf16_values;
    if (a->dtype == QV_F32) {
        for (int64_t i = 0; i < count; i++) values[i] = ((const float *)a->data)[first + i];
    } else if (a->dtype == QV_I8) {
        for (int64_t i = 0; i < count; i++) values[i] = ((const int8_t *)a->data)[first + i];
    } else if (a->dtype == QV_F16 || a->dtype == QV_BF16) {
        for (int64_t i = 0; i < count; i++)
            values[i] = table[((const uint16_t *)a->data)[first + i]];
    } else {
        for (int64_t i = 0; i < count; i++) values[i] = get(a, first + i);
    }
}

double get(const array *a, int64_t index) {
    switch (a->dtype) {
    case QV_F32:
        return ((const float *)a->data)[index];
    case QV_F16:
        return f16_values[((const uint16_t *)a->data)[index]];
    case QV_BF16:
        return bf16_values[((const uint16_t *)a->data)[index]];
    case QV_I8:
        return ((const int8_t *)a->data)[index];
    case QV_U8:
        return ((const uint8_t *)a->data)[index];
    default:
        return ((const int32_t *)a->data)[index];
    }
}

void set(array *a, int64_t index, double value) {
    a->uploaded = false;
    switch (a->dtype) {
    case QV_F32:
        ((float *)a->data)[index] = (float)value;
        break;
    case QV_F16:
    case QV_BF16:
        ((uint16_t *)a->data)[index] = encode_16(value, a->dtype == QV_F16 ? 10 : 7);
        break;
    case QV_I8:
    case QV_U8:
        ((uint8_t *)a->data)[index] = (uint8_t)lrint(value);
        break;
    default:
        ((int32_t *)a->data)[index] = (int32_t)llrint(value);
    }
}

double round_to(qv_dtype dtype, double value) {
    if (dtype == QV_F16) return f16_values[encode_16(value, 10)];
    if (dtype == QV_BF16) return bf16_values[encode_16(value, 7)];
    return dtype == QV_F32 ? (float)value : rint(value);
}

void fill_row(array *a, int64_t row, double value) {
    for (int64_t c = 0; c < a->columns; c++) set(a, row * a->columns + c, value);
}

array *zeros(qv_dtype dtype, shape sizes) {
    array *a = allocate_zeroed(1, sizeof *a);
    *a = (array){.dtype = dtype, .shape = sizes, .rows = 1};
    a->columns = sizes.rank ? sizes.sizes[sizes.rank - 1] : 1;
    for (int32_t axis = 0; axis + 1 < sizes.rank; axis++) a->rows *= sizes.sizes[axis];
    a->count = a->rows * a->columns;
    a->bytes = (size_t)a->count * qv_dtype_size(dtype);
    a->data = allocate_zeroed(a->count, qv_dtype_size(dtype));
    a->storage = new_storage();
    return a;
}

array *filled(qv_dtype dtype, shape sizes, double value) {
    array *one = zeros(dtype, SCALAR);
    set(one, 0, value);
    return repeated(one, sizes);
}

array *from_doubles(qv_dtype dtype, shape sizes, const double *values) {
    array *a = zeros(dtype, sizes);
    for (int64_t i = 0; i < a->count; i++) set(a, i, values[i]);
    return a;
}

array *gaussian(qv_dtype dtype, shape sizes, double deviation) {
    array *a = zeros(dtype, sizes);
    for (int64_t i = 0; i < a->count; i++) set(a, i, deviation * random_gaussian());
    return a;
}

array *uniform(qv_dtype dtype, shape sizes, double low, double high) {
    array *a = zeros(dtype, sizes);
    for (int64_t i = 0; i < a->count; i++) set(a, i, low + (high - low) * random_uniform());
    return a;
}

array *integers(qv_dtype dtype, shape sizes, int64_t lowest, int64_t highest) {
    array *a = zeros(dtype, sizes);
    const uint64_t choices = (uint64_t)(highest - lowest + 1);
    for (int64_t i = 0; i < a->count; i++)
        set(a, i, (double)(lowest + (int64_t)((random_bits() >> 32) * choices >> 32)));
    return a;
}

array *standard_input(qv_dtype dtype, shape sizes, int64_t outliers) {
    array *x = zeros(dtype, sizes);
    for (int64_t i = 0; i < x->count; i++) set(x, i, fmax(-5, fmin(5, random_gaussian())));
    for (int64_t c = 0; c < x->columns && x->rows; c++) {
        if (random_below(x->columns - c) >= outliers) continue;
        outliers--;
        for (int64_t i = c; i < x->count; i += x->columns) set(x, i, 20 * get(x, i));
        const int64_t chosen = random_below(x->rows) * x->columns + c;
        set(x, chosen, get(x, chosen) + copysign(7, get(x, chosen)));
    }
    return x;
}

array *reshaped(const array *a, shape sizes) {
    if (!a) return NULL;
    array *copy = zeros(a->dtype, sizes);
    if (copy->count != a->count) abandon_test("a reshape must keep the number of elements");
    memcpy(copy->data, a->data, a->bytes);
    return copy;
}

array *copy_of(const array *a) {
    return a ? reshaped(a, a->shape) : NULL;
}

array *zeros_like(const array *a) {
    return a ? zeros(a->dtype, a->shape) : NULL;
}

array *transposed(const array *a) {
    if (!a) return NULL;
    array *t = zeros(a->dtype, SHAPE(a->columns, a->rows));
    const size_t item = qv_dtype_size(a->dtype);
    for (int64_t r = 0; r < a->rows; r++)
        for (int64_t c = 0; c < a->columns; c++)
            memcpy((char *)t->data + (size_t)(c * a->rows + r) * item,
                   (const char *)a->data + (size_t)(r * a->columns + c) * item, item);
    return t;
}

array *rows_of(const array *a, int64_t first, int64_t count) {
    if (!a) return NULL;
    array *part = zeros(a->dtype, SHAPE(count, a->columns));
    const size_t skipped = (size_t)(first * a->columns) * qv_dtype_size(a->dtype);
    memcpy(part->data, (const char *)a->data + skipped, part->bytes);
    return part;
}

/* Fills `total` bytes with copies of the first `period`. */
static void extend(char *start, size_t period, size_t total) {
    for (size_t done = period; done < total; done *= 2)
        memcpy(start + done, start, done < total - done ? done : total - done);
}

array *repeated(const array *a, shape sizes) {
    if (!a) return NULL;
    array *big = zeros(a->dtype, sizes);
    if (!big->count) return big;
    const size_t from = a->bytes / (size_t)a->rows, to = big->bytes / (size_t)big->rows;
    const size_t rows = (size_t)(a->rows < big->rows ? a->rows : big->rows);
    for (size_t r = 0; r < rows; r++) {
        char *row = (char *)big->data + r * to;
        memcpy(row, (const char *)a->data + r * from, from < to ? from : to);
        extend(row, from, to);
    }
    extend(big->data, rows * to, big->bytes);
    return big;
}
