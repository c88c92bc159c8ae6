/* Moves int8 matrices to and from the tiled layouts, and picks columns out of them. */
#include "backend/layout.h"

#include <string.h>

#include "ops/ops.h"

/* A square of the tiled tensor, small enough that a transposed one stays in the cache. */
enum { SQUARE = 64 };

static void transform_square(const qv_int8_transform_args *shared, int64_t top, int64_t left) {
    const qv_int8_transform_args args = *shared; /* a copy, which the stores can't alias */
    const bool transpose = args.tiled.transpose;
    const int64_t rows = transpose ? args.columns : args.rows;
    const int64_t columns = transpose ? args.rows : args.columns;
    const int64_t row_step = transpose ? 1 : args.columns, step = transpose ? args.columns : 1;
    for (int64_t r = top; r < qv_min(top + SQUARE, args.tiled.rows); r++) {
        for (int64_t c = left; c < qv_min(left + SQUARE, args.tiled.columns); c += 4) {
            const int64_t tiled = qv_tiled_offset(&args.tiled, r, c);
            for (int64_t i = 0; i < qv_min(4, args.tiled.columns - c); i++) {
                const bool padding = r >= rows || c + i >= columns;
                const int64_t plain = r * row_step + (c + i) * step;
                if (args.to_tiled)
                    args.destination[tiled + i] = (int8_t)(padding ? 0 : args.source[plain]);
                else if (!padding)
                    args.destination[plain] = args.source[tiled + i];
            }
        }
    }
}

static void transform_squares(const void *job, int32_t worker, int64_t begin, int64_t end) {
    const qv_int8_transform_args *args = job;
    const int64_t per_row = qv_divide_up(args->tiled.columns, SQUARE);
    (void)worker;
    for (int64_t index = begin; index < end; index++)
        transform_square(args, index / per_row * SQUARE, index % per_row * SQUARE);
}

qv_status qv_cpu_int8_transform(qv_call *call, const qv_int8_transform_args *args) {
    const int64_t squares =
        qv_divide_up(args->tiled.rows, SQUARE) * qv_divide_up(args->tiled.columns, SQUARE);
    qv_parallel(call, squares, (int64_t)4 * SQUARE * SQUARE, transform_squares, args);
    return QV_OK;
}

static void extract_rows(const void *job, int32_t worker, int64_t begin, int64_t end) {
    const qv_extract_columns_args *args = job;
    const qv_tiled_shape *tiled = &args->tiled;
    const int64_t bytes = (int64_t)args->element_bytes;
    const int64_t columns = tiled->transpose ? tiled->rows : tiled->columns;
    char *target = (char *)args->extracted + begin * args->count * bytes;
    (void)worker;
    for (int64_t row = begin; row < end; row++) {
        for (int64_t i = 0; i < args->count; i++, target += bytes) {
            const int64_t column = args->indices[i];
            if (column < 0 || column >= columns) {
                memset(target, 0, args->element_bytes);
                continue;
            }
            const int64_t offset = qv_tiled_offset(tiled, tiled->transpose ? column : row,
                                                   tiled->transpose ? row : column);
            memcpy(target, (const char *)args->source + offset * bytes, args->element_bytes);
        }
    }
}

qv_status qv_cpu_extract_columns(qv_call *call, const qv_extract_columns_args *args) {
    qv_parallel(call, args->rows, 16 * args->count, extract_rows, args);
    return QV_OK;
}
