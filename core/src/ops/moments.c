/* An optimizer's 8-bit moments to and from floats, on the host. */
#include "quaver/moments.h"

#include <inttypes.h>

#include "backend/state_rounding.h"
#include "operation.h"
#include "options.h"

typedef struct moment_args {
    bool is_second;
    int64_t count, block_size;
    float *values;
    uint8_t *codes;
    float *scales;
} moment_args;

static qv_status add_scales(qv_operation *op, qv_access access, const qv_tensor *scales,
                            moment_args *args) {
    if (qv_on_gpu(op->device))
        return QV_FAIL(QV_ERROR_DEVICE, "the moment is on %s; expected host memory",
                       qv_device_text(op->device).chars);
    QV_TRY(qv_check_block_size(args->block_size));
    return qv_add_operand(op, access, "scales", scales, QV_ONLY_F32,
                          qv_vector(qv_divide_up(args->count, args->block_size)), &args->scales);
}

static int64_t block_length(const moment_args *args, int64_t start) {
    return args->count - start < args->block_size ? args->count - start : args->block_size;
}

static void decode_signed(const uint8_t *codes, int64_t count, float scale, float *values) {
    const float *entries = qv_dynamic_book(QV_CODE_BOOK_SIGNED)->values;
    const bool has_zeros = qv_code_0_is_zero(scale, qv_top_code(codes, count));
    for (int64_t i = 0; i < count; i++)
        values[i] = has_zeros && codes[i] == 0 ? 0.0f : entries[codes[i]] * scale;
}

static void decode_second(const uint8_t *codes, int64_t count, float scale, float *values) {
    const float *entries = qv_dynamic_book(QV_CODE_BOOK_UNSIGNED)->values;
    for (int64_t i = 0; i < count; i++)
        values[i] =
            (qv_is_wide(scale) ? qv_wide_entry(codes[i]) : entries[codes[i]]) * fabsf(scale);
}

static qv_status run_decode(qv_operation *op, const void *moment) {
    const moment_args *args = moment;
    for (int64_t start = 0; !op->call.sizing && start < args->count; start += args->block_size)
        (args->is_second ? decode_second : decode_signed)(
            args->codes + start, block_length(args, start), args->scales[start / args->block_size],
            args->values + start);
    return QV_OK;
}

qv_status qv_moment_decode(qv_context *context, const qv_tensor *codes, const qv_tensor *scales,
                           bool is_second, int64_t block_size, qv_tensor *values) {
    qv_operation op;
    moment_args args = {.is_second = is_second, .block_size = block_size};
    QV_TRY(qv_begin(&op, context));
    QV_TRY(qv_input(&op, "codes", codes, QV_ONLY_U8, qv_any_shape(), &args.codes));
    args.count = codes->count;
    QV_TRY(add_scales(&op, QV_READ, scales, &args));
    QV_TRY(qv_output(&op, "values", values, QV_ONLY_F32, qv_shape_of(codes), &args.values));
    return qv_run(&op, run_decode, &args);
}

/* `x` is a value over its scale. */
static uint8_t nearest_signed_code(const uint32_t *bins, float x) {
    const uint32_t bits = qv_book_float_bits(fabsf(x)), bin = bits >> 16;
    if (bin < QV_FIRST_BIN) return QV_SIGNED_ZERO_CODE;
    const uint32_t nearest = (bins[bin - QV_FIRST_BIN] + (bits & 0xFFFF)) >> 16;
    const uint32_t top = QV_TOP_SIGNED_CODE - QV_SIGNED_ZERO_CODE; /* passed only near FLT_MAX */
    const uint32_t level = nearest < top ? nearest : top;
    return (uint8_t)(x < 0 ? QV_SIGNED_ZERO_CODE - level : QV_SIGNED_ZERO_CODE + level);
}

/* Gives the block's scale. */
static float encode_block(bool is_second, const float *values, int64_t count, uint8_t *codes) {
    const qv_book_tables *book = qv_dynamic_book(QV_CODE_BOOK_SIGNED);
    float largest = 0;
    for (int64_t i = 0; i < count; i++)
        largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    const float scale = qv_state_scale(largest, is_second ? 1 : book->values[QV_TOP_SIGNED_CODE]);
    const float inverse = qv_inverse_scale(scale);
    for (int64_t i = 0; i < count; i++) {
        const float x = values[i] * inverse;
        codes[i] = is_second
                       ? (uint8_t)(qv_wide_position(fabsf(x), QV_CODE_UNIT / 2) / QV_CODE_UNIT)
                       : nearest_signed_code(book->bins, x);
    }
    return scale;
}

static qv_status run_encode(qv_operation *op, const void *moment) {
    const moment_args *args = moment;
    if (op->call.sizing) return QV_OK;
    for (int64_t i = 0; i < args->count; i++) {
        const float value = args->values[i];
        if (!isfinite(value) || (args->is_second && value < 0))
            return QV_FAIL(QV_ERROR_ARGUMENT,
                           "values[%" PRId64 "] is %g; expected a finite number%s", i, value,
                           args->is_second ? ", 0 or more" : "");
    }
    for (int64_t start = 0; start < args->count; start += args->block_size)
        args->scales[start / args->block_size] = encode_block(
            args->is_second, args->values + start, block_length(args, start), args->codes + start);
    return QV_OK;
}

qv_status qv_moment_encode(qv_context *context, const qv_tensor *values, bool is_second,
                           int64_t block_size, qv_tensor *codes, qv_tensor *scales) {
    qv_operation op;
    moment_args args = {.is_second = is_second, .block_size = block_size};
    QV_TRY(qv_begin(&op, context));
    QV_TRY(qv_input(&op, "values", values, QV_ONLY_F32, qv_any_shape(), &args.values));
    args.count = values->count;
    QV_TRY(qv_output(&op, "codes", codes, QV_ONLY_U8, qv_shape_of(values), &args.codes));
    QV_TRY(add_scales(&op, QV_WRITE, scales, &args));
    return qv_run(&op, run_encode, &args);
}
