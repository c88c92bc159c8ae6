/* The product of a few packed rows with a right operand that is read in place, once. For a source
 * that has defined DIRECT_TILE_ROWS, DIRECT_FLIP, RUN_BLOCKS (blocks between reductions), the type
 * sum_scalar, sum_lanes() and direct_offset(packed row), as well as what pack.h and tile.h need. */
#ifndef QV_CPU_KERNELS_GEMM_DIRECT_H
#define QV_CPU_KERNELS_GEMM_DIRECT_H

enum { BLOCK_VALUES = QV_BLOCK_WORDS * WORD_VALUES };

#define EACH_DOT(row, column)                                                                      \
    QV_UNROLL for (int64_t column = 0; column < QV_DIRECT_COLUMNS; column++)                       \
        QV_UNROLL for (int64_t row = 0; row < rows; row++)

typedef struct direct_group {
    qv_operand lines[QV_DIRECT_COLUMNS];
    int64_t depth;
    /* The next group is asked for in one sweep, at a pace that ends when this group does. */
    int64_t ahead, pace;
} direct_group;

QV_INLINE void add_dots(sum_vector dots[][QV_DIRECT_COLUMNS], int rows, const int32_t *words,
                        const direct_group *group, qv_dtype dtype, int64_t at, int64_t depth) {
    QV_UNROLL
    for (int column = 0; column < QV_DIRECT_COLUMNS; column++) {
        const vi right = load_along(&group->lines[column], dtype, 0, at, depth) ^ DIRECT_FLIP;
        QV_UNROLL
        for (int64_t row = 0; row < rows; row++)
            dots[row][column] =
                multiply_add(dots[row][column], (sum_vector)vi_load(words + row * QV_LEFT_STRIDE),
                             (sum_vector)right);
    }
}

QV_INLINE void direct_tile(qv_packed_rows left, int rows, direct_group *group, qv_dtype dtype,
                           qv_sums sums) {
    const int64_t step_bytes = QV_DIRECT_COLUMNS * VECTOR_VALUES * qv_element_bytes(dtype);
    sum_scalar totals[DIRECT_TILE_ROWS][QV_DIRECT_COLUMNS] = {0};
    for (int64_t at = 0; at < group->depth;) {
        sum_vector dots[DIRECT_TILE_ROWS][QV_DIRECT_COLUMNS];
        sum_scalar offsets[DIRECT_TILE_ROWS] = {0};
        EACH_DOT(row, column) dots[row][column] = (sum_vector){0};
        for (int block = 0; block < RUN_BLOCKS && at < group->depth; block++) {
            const int64_t end = qv_min(at + BLOCK_VALUES, group->depth);
            const int32_t *words = left.words;
            for (; at + VECTOR_VALUES <= end; at += VECTOR_VALUES, words += QV_LANES) {
                QV_UNROLL
                for (int64_t line = 0; line < step_bytes; line += 64)
                    qv_prefetch(group->lines[0].data, group->ahead + line);
                group->ahead += group->pace;
                add_dots(dots, rows, words, group, dtype, at, VECTOR_VALUES);
            }
            if (at < end) add_dots(dots, rows, words, group, dtype, at, end - at);
            at = end;
            for (int64_t row = 0; row < rows; row++)
                offsets[row] += direct_offset(left.words + row * QV_LEFT_STRIDE);
            left.words += left.block_stride;
        }
        EACH_DOT(row, column) totals[row][column] += sum_lanes(dots[row][column]) + offsets[row];
    }
    for (int row = 0; row < rows; row++)
        memcpy(sums.words + row * sums.stride, totals[row], sizeof totals[row]);
}

QV_INLINE void multiply_direct_as(qv_packed_rows left, const qv_operand *right, qv_dtype dtype,
                                  qv_block block, qv_sums sums) {
    const int64_t group_bytes = QV_DIRECT_COLUMNS * qv_element_bytes(dtype);
    const int64_t pace = group_bytes * VECTOR_VALUES / qv_divide_up(left.rows, DIRECT_TILE_ROWS);
    for (int64_t column = 0; column < block.lines; column += QV_DIRECT_COLUMNS) {
        direct_group group = {
            .depth = block.depth, .ahead = group_bytes * right->line_stride, .pace = pace};
        QV_UNROLL
        for (int i = 0; i < QV_DIRECT_COLUMNS; i++) {
            const int64_t line = block.line + qv_min(column + i, block.lines - 1);
            group.lines[i].data =
                qv_element(right->data, dtype, line * right->line_stride + block.start);
        }
        for (int64_t row = 0; row < left.rows; row += DIRECT_TILE_ROWS) {
            const qv_packed_rows part = {left.words + row * QV_LEFT_STRIDE, 0, left.block_stride};
            const qv_sums target = {sums.words + row * sums.stride + column, sums.stride, false};
            const int64_t rows = qv_min(left.rows - row, DIRECT_TILE_ROWS);
            QV_UNROLL
            for (int constant = 1; constant <= DIRECT_TILE_ROWS; constant++)
                if (rows == constant) direct_tile(part, constant, &group, dtype, target);
        }
    }
}

#endif
