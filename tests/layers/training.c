/* Embedding lookup and cross-entropy loss, with their gradients. */
#include "fixtures/draw.h"
#include "fixtures/layer_output.h"
#include "fixtures/sizes.h"

static void check_embedding(array *table, array *indices) {
    const int64_t width = table->columns;
    const shape sizes = with_last(indices->shape, width);
    array *y = zeros(table->dtype, sizes), *grad_y = gaussian(table->dtype, sizes, 1);
    array *grad_table = zeros_like(table);
    const matrix rows = new_matrix(indices->count, width), sums = new_matrix(table->rows, width);
    for (int64_t i = 0; i < y->count; i++) {
        const int64_t index = (int64_t)get(indices, i / width);
        const bool inside = index >= 0 && index < table->rows;
        rows.at[i] = inside ? get(table, index * width + i % width) : NAN;
        if (inside) sums.at[index * width + i % width] += get(grad_y, i);
    }
    RUN(qv_embedding(context, in(table), in(indices), out(y)));
    expect_equal("y", y, rows);
    RUN(qv_embedding_backward(context, in(grad_y), in(indices), out(grad_table)));
    const double repeats = (double)indices->count / (double)(table->rows + 1);
    expect_elements("grad_table", grad_table, sums, 1e-5, 1e-5 * sqrt(repeats));
}

TEST(embedding_looks_up_rows_and_sums_their_gradients) {
    /* m indices into a table of n rows and k columns. */
    static const layer_size sizes[] = {{1, 1, 1},    {5, 7, 3},    {64, 32, 256},  {300, 24, 5},
                                       {9, 1030, 4}, {3000, 3, 2}, {700, 8, 5000}, {0, 8, 4},
                                       {4, 0, 4},    {3, 8, 0}};
    EACH_LAYER(size, dtype, ((size_list){sizes, COUNT(sizes), 1})) {
        array *indices = integers(QV_I32, SHAPE(size->m), 0, size->n ? size->n - 1 : 0);
        check_embedding(gaussian(dtype, SHAPE(size->n, size->k), 1), indices);
    }
}

TEST(an_index_outside_the_table_gives_nan_and_no_gradient) {
    static const double indices[] = {0, -1, 9, 10, INT32_MAX, 9, INT32_MIN, 3};
    EACH_PLACEMENT(how)
        EACH_FLOAT(dtype)
            CASE("%s %s", placement_name(how), qv_dtype_name(dtype)) {
                use_placement(how);
                check_embedding(gaussian(dtype, SHAPE(10, 24), 1),
                                from_doubles(QV_I32, SHAPE(2, 4), indices));
                check_embedding(gaussian(dtype, SHAPE(10, 24), 1), filled(QV_I32, SCALAR, 7));
            }
}

PROPERTY(embedding, "embedding embedding_backward") {
    const drawn_layer size = draw_layer();
    array *table = draw_values("table", draw_float_type(), SHAPE(size.n, size.k), VALUES_ANY);
    check_embedding(table, draw_indices("indices", size.rows, size.n));
}

/* Gives one row's loss, and writes its gradient times `factor`. */
static double row_loss(const double *logits, int64_t classes, int64_t answer, double factor,
                       double *gradient) {
    const bool inside = answer >= 0 && answer < classes;
    double largest = -INFINITY, sum = inside ? 0 : NAN;
    for (int64_t c = 0; c < classes; c++) largest = fmax(largest, logits[c]);
    for (int64_t c = 0; c < classes; c++) sum += exp(logits[c] - largest);
    for (int64_t c = 0; c < classes; c++)
        gradient[c] = factor * (exp(logits[c] - largest) / sum - (c == answer));
    return inside ? log(sum) + largest - logits[answer] : NAN;
}

static void check_cross_entropy(array *logits, array *targets, qv_cross_entropy_options options) {
    const int64_t classes = logits->columns;
    const matrix values = to_matrix(logits), gradient = new_matrix(logits->rows, classes);
    const matrix mean = new_matrix(1, 1);
    double counted = 0;
    for (int64_t r = 0; r < logits->rows; r++) counted += get(targets, r) != options.ignore_index;
    for (int64_t r = 0; r < logits->rows; r++)
        if (get(targets, r) != options.ignore_index)
            mean.at[0] += row_loss(values.at + r * classes, classes, (int64_t)get(targets, r),
                                   options.grad_scale / counted, gradient.at + r * classes);
    mean.at[0] = counted > 0 ? mean.at[0] / counted : NAN;

    array *loss = zeros(QV_F32, SCALAR), *alone = zeros(QV_F32, SHAPE(1));
    array *grad_logits = zeros_like(logits);
    RUN(qv_cross_entropy(context, in(logits), in(targets), &options, out(loss), out(grad_logits)));
    expect_elements("the loss", loss, mean, 1e-5, 1e-6);
    expect_close("grad_logits", grad_logits, gradient);
    RUN(qv_cross_entropy(context, in(logits), in(targets), &options, out(alone), NULL));
    expect_equal("the loss without a gradient", alone, to_matrix(loss));
}

static array *random_targets(const array *logits) {
    return integers(QV_I32, without_last(logits->shape), 0, logits->columns - 1);
}

TEST(cross_entropy_follows_its_formula) {
    /* m rows of n classes. */
    static const layer_size sizes[] = {{1, 1, 1},    {1, 1, 5},     {7, 1, 33},    {64, 1, 256},
                                       {3, 1, 4099}, {2, 1, 50257}, {1100, 1, 10}, {0, 1, 4}};
    EACH_LAYER(size, dtype, ((size_list){sizes, COUNT(sizes), 8})) {
        array *logits = gaussian(dtype, SHAPE(size->m, size->n), 3);
        check_cross_entropy(logits, random_targets(logits), qv_cross_entropy_defaults());
    }
}

/* A GPU keeps as much of a row as fits in shared memory, and reads the rest twice. */
TEST_ON(ON_GPUS, cross_entropy_takes_a_large_vocabulary) {
    for (int64_t classes = 128256; classes <= 128257; classes++)
        EACH_FLOAT(dtype)
            CASE("%d %s", (int)classes, qv_dtype_name(dtype)) {
                array *logits = gaussian(dtype, SHAPE(3, classes), 3);
                array *targets = random_targets(logits);
                set(targets, 1, (double)classes - 1);
                check_cross_entropy(logits, targets, qv_cross_entropy_defaults());
            }
}

TEST(cross_entropy_takes_extreme_logits_and_targets) {
    EACH_FLOAT(dtype)
        CASE("%s", qv_dtype_name(dtype)) {
            qv_cross_entropy_options options = qv_cross_entropy_defaults();
            array *logits = gaussian(dtype, SHAPE(6, 70), 3),
                  *targets = filled(QV_I32, SHAPE(6), 40);
            for (int64_t c = 0; c < 35; c++) set(logits, c, -INFINITY);
            for (int64_t c = 0; c < 70; c++) set(logits, 70 + c, get(logits, 70 + c) + 30000);
            fill_row(logits, 2, -30000);
            CASE("masked and huge logits") check_cross_entropy(logits, targets, options);
            set(targets, 4, -100);
            fill_row(logits, 4, NAN);
            CASE("an ignored row of NaN") check_cross_entropy(logits, targets, options);
            options.ignore_index = 7;
            options.grad_scale = 1024;
            CASE("a negative target") check_cross_entropy(logits, targets, options);
            set(targets, 4, 7);
            CASE("a class ignored, a loss scale") check_cross_entropy(logits, targets, options);
            set(targets, 5, 70);
            CASE("a target past the classes") check_cross_entropy(logits, targets, options);
            CASE("all ignored") check_cross_entropy(logits, filled(QV_I32, SHAPE(6), 7), options);
        }
}

TEST(cross_entropy_takes_any_strides_alignment_and_rank) {
    EACH_PLACEMENT(how)
        EACH_FLOAT(dtype)
            CASE("%s %s", placement_name(how), qv_dtype_name(dtype)) {
                use_placement(how);
                array *batch = gaussian(dtype, SHAPE(2, 3, 40), 2),
                      *single = gaussian(dtype, SHAPE(40), 2);
                check_cross_entropy(batch, random_targets(batch), qv_cross_entropy_defaults());
                check_cross_entropy(single, random_targets(single), qv_cross_entropy_defaults());
            }
}

PROPERTY(cross_entropy, "cross_entropy") {
    const shape sizes = draw_shape(1, target.small ? 2000 : 20000);
    array *logits = draw_values("logits", draw_float_type(), sizes, VALUES_WIDE | VALUES_NAN);
    array *targets = draw_indices("targets", without_last(sizes), logits->columns);
    qv_cross_entropy_options options = qv_cross_entropy_defaults();
    options.ignore_index = draw_choice("1 + ignore_index", 4) - 1;
    options.grad_scale = (float)(1 << draw_choice("doublings of grad_scale", 12));
    check_cross_entropy(logits, targets, options);
}
