/* The product of a few packed rows with a right operand that is read in place, once. For a source
 * that has defined DIRECT_TILE_ROWS, DIRECT_FLIP, RUN_BLOCKS (blocks between reductions), the type
 * sum_scalar, sum_lanes() and direct_offset(packed row), as well as what pack.h and tile.h need. */
#ifndef QV_CPU_KERNELS_GEMM_DIRECT_H
#define QV_CPU_KERNELS_GEMM_DIRECT_H

enum { BLOCK_VALUES = QV_BLOCK_WORDS * WORD_VALUES };

#define EACH_DOT(row, column)                                                                      \
    QV_UNROLL for (int64_t column = 0; column < QV_DIRECT_COLUMNS; column++)                       \
        QV_UNROLL for (int64_t row = 0; row < rows; row++)

/* A group takes one line from each quarter of the block, and the next group the lines after those:
 * memory serves four long streams much faster than one, or than many short ones. */
typedef struct direct_group {
    qv_operand lines[QV_DIRECT_COLUMNS];
    int64_t depth;
    int64_t spacing;     /* in columns */
    int64_t ahead, pace; /* in bytes: what each stream asks for next, and how fast that moves on */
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
    sum_scalar totals[DIRECT_TILE_ROWS][QV_DIRECT_COLUMNS] = {0};
    for (int64_t at = 0; at < group->depth;) {
        sum_vector dots[DIRECT_TILE_ROWS][QV_DIRECT_COLUMNS];
        sum_scalar offsets[DIRECT_TILE_ROWS] = {0};
        EACH_DOT(row, column) dots[row][column] = (sum_vector){0};
        for (int block = 0; block < RUN_BLOCKS && at < group->depth; block++) {
            const int64_t end = qv_min(at + BLOCK_VALUES, group->depth);
            const int32_t *words = left.words;
            for (; at + VECTOR_VALUES <= end; at += VECTOR_VALUES, words += QV_LANES) {
                if (at * qv_element_bytes(dtype) % QV_CACHE_LINE == 0) {
                    QV_UNROLL
                    for (int i = 0; i < QV_DIRECT_COLUMNS; i++)
                        qv_prefetch(group->lines[i].data, group->ahead);
                    group->ahead += group->pace;
                }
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
    EACH_DOT(row, column) {
        memcpy(sums.words + row * sums.stride + column * group->spacing, &totals[row][column],
               sizeof(sum_scalar));
    }
}

QV_INLINE void multiply_direct_as(qv_packed_rows left, const qv_operand *right, qv_dtype dtype,
                                  qv_block block, qv_sums sums) {
    enum { PREFETCH_BYTES = 512 };
    const int64_t passes = qv_divide_up(left.rows, DIRECT_TILE_ROWS);
    const int64_t spacing = qv_divide_up(block.lines, QV_DIRECT_COLUMNS);
    /* Several passes over a group leave time to fetch all of the next one. */
    const int64_t ahead =
        passes > 1 ? right->line_stride * qv_element_bytes(dtype) : PREFETCH_BYTES;
    const int64_t pace = qv_divide_up(QV_CACHE_LINE, passes);
    for (int64_t column = 0; column < spacing; column++) {
        direct_group group = {
            .depth = block.depth, .spacing = spacing, .ahead = ahead, .pace = pace};
        QV_UNROLL
        for (int i = 0; i < QV_DIRECT_COLUMNS; i++) {
            const int64_t line = block.line + qv_min(column + i * spacing, block.lines - 1);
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
