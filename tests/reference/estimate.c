#include "estimate.h"

/* What a sum loses where its terms, or the scales that multiply it, are subnormal in f32. */
static const double underflow = 0x1p-120;

/* How far an activation or its slope may be off near 0; elsewhere that is relative. */
static const double curve_error = 5e-6;

/* No activation but the squared ReLU is steeper. */
static const double steepest = 1.13;

static estimate new_estimate(matrix value) {
    return (estimate){value, new_matrix(value.rows, value.columns)};
}

estimate exactly_known(matrix value) {
    return new_estimate(value);
}

estimate observed(matrix value) {
    const estimate e = new_estimate(extended(value, value.rows, value.columns));
    for (int64_t i = 0; i < value.rows * value.columns; i++) {
        if (isfinite(value.at[i])) continue;
        e.value.at[i] = 0;
        e.slack.at[i] = INFINITY;
    }
    return e;
}

estimate transposed_estimate(estimate a) {
    return (estimate){transpose(a.value), transpose(a.slack)};
}

/* Roundings add up like the terms themselves: as their sum if they share a sign, else as the root
 * of their squares. What the operands are off by is taken at its worst. */
estimate estimate_product(estimate a, estimate b, const array *bias, qv_dtype dtype) {
    const int64_t depth = a.value.columns, n = b.value.rows;
    const estimate e = new_estimate(new_matrix(a.value.rows, n));
    for (int64_t i = 0; i < a.value.rows * n; i++) {
        const double *left = a.value.at + i / n * depth, *left_slack = a.slack.at + i / n * depth;
        const double *right = b.value.at + i % n * depth, *right_slack = b.slack.at + i % n * depth;
        double sum = 0, squares = 0, carried = 0;
        for (int64_t j = 0; j < depth; j++) {
            const double term = left[j] * right[j];
            sum += term;
            squares += term * term;
            carried +=
                left_slack[j] * (fabs(right[j]) + right_slack[j]) + fabs(left[j]) * right_slack[j];
        }
        const double added = bias ? get(bias, i % n) : 0;
        e.value.at[i] = sum + added;
        e.slack.at[i] = error_bound(dtype) * (fabs(sum) + fabs(added) + 2 * sqrt(squares)) +
                        carried + underflow;
    }
    return e;
}

estimate estimate_column_sums(estimate a) {
    const matrix ones = new_matrix(1, a.value.rows);
    for (int64_t i = 0; i < ones.columns; i++) ones.at[i] = 1;
    return estimate_product(exactly_known(ones), transposed_estimate(a), NULL, QV_F32);
}

estimate estimate_rounded(estimate a, qv_dtype dtype) {
    const estimate e = new_estimate(a.value);
    for (int64_t i = 0; i < a.value.rows * a.value.columns; i++) {
        const double value = a.value.at[i], slack = a.slack.at[i];
        const double low = round_to(dtype, value - slack), high = round_to(dtype, value + slack);
        e.slack.at[i] = isfinite(slack) ? fmax(value - low, high - value) : slack;
    }
    return e;
}

estimate estimate_activated(estimate z, qv_activation activation, qv_dtype dtype) {
    if (activation == QV_ACTIVATION_NONE) return z;
    z = estimate_rounded(z, dtype);
    const estimate y = new_estimate(activated(z.value, activation));
    const int64_t h = y.value.columns;
    for (int64_t i = 0; i < y.value.rows * h; i++) {
        const int64_t at = i / h * z.value.columns + i % h;
        const double size = fabs(z.value.at[at]), off = z.slack.at[at];
        double slack = steepest * off + curve_error;
        if (activation == QV_ACTIVATION_RELU) slack = off;
        if (activation == QV_ACTIVATION_SQRELU) slack = (2 * size + off) * off + underflow;
        if (activation == QV_ACTIVATION_SWIGLU)
            slack = slack * (fabs(z.value.at[at + h]) + z.slack.at[at + h]) +
                    size * z.slack.at[at + h] + underflow;
        y.slack.at[i] = slack + error_bound(dtype) / 2 * fabs(y.value.at[i]);
    }
    return y;
}

estimate estimate_gradient(estimate grad_y, estimate z, qv_activation activation, qv_dtype dtype) {
    if (activation == QV_ACTIVATION_NONE) return grad_y;
    grad_y = estimate_rounded(grad_y, dtype);
    const int64_t h = grad_y.value.columns, n = z.value.columns;
    const matrix one = to_matrix(filled(QV_F32, SCALAR, 1));
    const matrix slope = activation_gradient(extended(one, z.value.rows, h), z.value, activation);
    const estimate e = new_estimate(activation_gradient(grad_y.value, z.value, activation));
    for (int64_t i = 0; i < z.value.rows * n; i++) {
        const int64_t at = i / n * h + i % n % h, gate = i / n * n + i % n % h;
        const bool gated = activation == QV_ACTIVATION_SWIGLU;
        const double partner = gated && i == gate ? fabs(z.value.at[gate + h]) : 1;
        const double unknown = z.slack.at[gate] + (gated ? z.slack.at[gate + h] : 0);
        const double off = grad_y.slack.at[at], size = fabs(grad_y.value.at[at]) + off;
        e.slack.at[i] = fabs(slope.at[i]) * (off + error_bound(dtype) / 2 * size) +
                        (curve_error * size + underflow) * partner + underflow + unknown;
    }
    return e;
}

bool expect_estimate(const char *what, const array *result, estimate wanted) {
    if (!result) return true;
    if (result->count != wanted.value.rows * wanted.value.columns)
        abandon_test("%s: the estimate has another size", what);
    const matrix value = to_matrix(result), slack = new_matrix(result->rows, result->columns);
    for (int64_t i = 0; i < result->count; i++) {
        if (!isfinite(wanted.slack.at[i]) && !isnan(wanted.value.at[i])) continue;
        value.at[i] = wanted.value.at[i];
        slack.at[i] = wanted.slack.at[i];
    }
    return expect_inside(what, result, value, slack);
}
