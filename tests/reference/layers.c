#include "layers.h"

static double root_mean_square(matrix a) {
    double sum = 0;
    for (int64_t i = 0; i < a.rows * a.columns; i++)
        if (isfinite(a.at[i])) sum += a.at[i] * a.at[i];
    return sum == 0 ? 0 : sqrt(sum / (double)(a.rows * a.columns));
}

static double dot(const double *a, const double *b, int64_t count) {
    double sums[4] = {0};
    int64_t i = 0;
    for (; i + 4 <= count; i += 4)
        for (int lane = 0; lane < 4; lane++) sums[lane] += a[i + lane] * b[i + lane];
    for (; i < count; i++) sums[0] += a[i] * b[i];
    return sums[0] + sums[1] + sums[2] + sums[3];
}

matrix times_transpose(matrix a, matrix b) {
    if (a.columns != b.columns) abandon_test("the reference's operands don't fit");
    matrix product = new_matrix(a.rows, b.rows);
    for (int64_t r = 0; r < a.rows; r++)
        for (int64_t c = 0; c < b.rows; c++)
            product.at[r * b.rows + c] = dot(a.at + r * a.columns, b.at + c * b.columns, a.columns);
    product.typical = root_mean_square(a) * root_mean_square(b) * sqrt((double)a.columns);
    return product;
}

matrix transpose(matrix a) {
    matrix t = new_matrix(a.columns, a.rows);
    for (int64_t r = 0; r < a.rows; r++)
        for (int64_t c = 0; c < a.columns; c++) t.at[c * a.rows + r] = a.at[r * a.columns + c];
    t.typical = a.typical;
    return t;
}

matrix extended(matrix a, int64_t rows, int64_t columns) {
    matrix big = new_matrix(rows, columns);
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++)
            big.at[r * columns + c] = a.at[r % a.rows * a.columns + c % a.columns];
    big.typical = a.typical;
    return big;
}

matrix column_sums(matrix a) {
    matrix sums = new_matrix(1, a.columns);
    for (int64_t r = 0; r < a.rows; r++)
        for (int64_t c = 0; c < a.columns; c++) sums.at[c] += a.at[r * a.columns + c];
    sums.typical = fmax(root_mean_square(a), a.typical) * sqrt((double)a.rows);
    return sums;
}

matrix plus_bias(matrix a, const array *bias) {
    const matrix sum = extended(a, a.rows, a.columns);
    for (int64_t i = 0; bias && i < a.rows * a.columns; i++) sum.at[i] += get(bias, i % a.columns);
    return sum;
}

/* Every activation but the squared ReLU is z times a gate; these give it and its derivative. */
typedef struct gate {
    double value, slope;
} gate;

static gate logistic(double u, double u_slope) {
    const double value = 1 / (1 + exp(-u));
    return (gate){value, value * (1 / (1 + exp(u))) * u_slope};
}

static gate gate_of(double z, qv_activation activation) {
    switch (activation) {
    case QV_ACTIVATION_NONE:
        return (gate){1, 0};
    case QV_ACTIVATION_RELU:
        return (gate){z > 0, 0};
    case QV_ACTIVATION_SQRELU:
        return (gate){z > 0 ? z : 0, z > 0};
    case QV_ACTIVATION_GELU:
        return (gate){erfc(-z / M_SQRT2) / 2, exp(-z * z / 2) / sqrt(2 * M_PI)};
    case QV_ACTIVATION_GELU_APPROX: /* (1 + tanh u) / 2 is the logistic function of 2u */
        return logistic(2 * sqrt(2 / M_PI) * (z + 0.044715 * z * z * z),
                        2 * sqrt(2 / M_PI) * (1 + 3 * 0.044715 * z * z));
    default:
        return logistic(z, 1);
    }
}

int64_t activated_columns(int64_t columns, qv_activation activation) {
    return activation == QV_ACTIVATION_SWIGLU ? columns / 2 : columns;
}

matrix activated(matrix z, qv_activation activation) {
    matrix y = new_matrix(z.rows, activated_columns(z.columns, activation));
    for (int64_t r = 0; r < y.rows; r++)
        for (int64_t c = 0; c < y.columns; c++) {
            const double *at = z.at + r * z.columns + c;
            const double partner = activation == QV_ACTIVATION_SWIGLU ? at[y.columns] : 1;
            y.at[r * y.columns + c] = *at * gate_of(*at, activation).value * partner;
        }
    y.typical = z.typical;
    return y;
}

matrix activation_gradient(matrix grad_y, matrix z, qv_activation activation) {
    const int64_t h = grad_y.columns;
    matrix grad_z = new_matrix(z.rows, z.columns);
    for (int64_t r = 0; r < z.rows; r++)
        for (int64_t c = 0; c < h; c++) {
            const int64_t i = r * z.columns + c;
            const gate g = gate_of(z.at[i], activation);
            grad_z.at[i] = grad_y.at[r * h + c] * (g.value + z.at[i] * g.slope);
            if (activation != QV_ACTIVATION_SWIGLU) continue;
            grad_z.at[i] *= z.at[i + h];
            grad_z.at[i + h] = grad_y.at[r * h + c] * z.at[i] * g.value;
        }
    grad_z.typical = fmax(grad_y.typical, root_mean_square(grad_y));
    return grad_z;
}

array *relu_mask(const array *z) {
    shape sizes = z->shape;
    sizes.sizes[sizes.rank - 1] = (z->columns + 7) / 8;
    array *mask = zeros(QV_U8, sizes);
    uint8_t *bytes = mask->data;
    for (int64_t r = 0; r < z->rows; r++)
        for (int64_t c = 0; c < z->columns; c++)
            bytes[r * mask->columns + c / 8] |= (get(z, r * z->columns + c) > 0) << c % 8;
    return mask;
}
