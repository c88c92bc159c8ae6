/* Tensor handles, views and copies. */
#include "fixtures/draw.h"

#define SIZES(...) ((const int64_t[]){__VA_ARGS__})

static qv_tensor_info describe(const qv_tensor *tensor) {
    qv_tensor_info info = {.size = sizeof info};
    MUST(qv_tensor_describe(tensor, &info));
    return info;
}

static array *read_all(const qv_tensor *tensor, shape sizes) {
    array *a = filled(describe(tensor).dtype, sizes, 99);
    RUN(qv_tensor_read(context, tensor, a->data, a->bytes));
    return a;
}

static array *counting(qv_dtype dtype, shape sizes) {
    array *a = zeros(dtype, sizes);
    for (int64_t i = 0; i < a->count; i++) set(a, i, (double)(i % 127));
    return a;
}

TEST_ON(ON_ONE_TARGET, dtypes_have_sizes_and_names) {
    static const char *const names[] = {"f32", "f16", "bf16", "i8", "u8", "i32", "invalid"};
    static const size_t sizes[] = {4, 2, 2, 1, 1, 4, 0};
    for (size_t i = 0; i < COUNT(names); i++) {
        CHECK(qv_dtype_size((qv_dtype)i) == sizes[i]);
        CHECK(!strcmp(qv_dtype_name((qv_dtype)i), names[i]));
    }
    CHECK(qv_dtype_size((qv_dtype)-1) == 0);
}

TEST(a_new_tensor_is_packed_zeros_on_the_contexts_device) {
    const shape shapes[] = {SCALAR, SHAPE(7), SHAPE(2, 3, 5), SHAPE(4, 0, 2)};
    count_allocations(); /* whose memory isn't zero */
    for (size_t i = 0; i < COUNT(shapes); i++)
        CASE("rank %d", shapes[i].rank) {
            qv_tensor *tensor = NULL;
            MUST(qv_tensor_create(context, QV_F16, shapes[i].rank, shapes[i].sizes, &tensor));
            const qv_tensor_info info = describe(keep_tensor(tensor));
            CHECK(info.dtype == QV_F16 && info.rank == shapes[i].rank && !info.read_only);
            CHECK(info.device.kind == target.options.device.kind);
            if (!info.shape || !info.strides) abandon_test("the shape or the strides are NULL");
            CHECK(!memcmp(info.shape, shapes[i].sizes, (size_t)info.rank * sizeof(int64_t)));
            if (i == 2) CHECK(!memcmp(info.strides, SIZES(15, 5, 1), 3 * sizeof(int64_t)));
            expect_same("the values", read_all(tensor, shapes[i]), zeros(QV_F16, shapes[i]));
        }
}

TEST(the_highest_rank_works) {
    int64_t sizes[QV_MAX_RANK + 1];
    for (size_t axis = 0; axis < COUNT(sizes); axis++) sizes[axis] = axis % 8 ? 1 : 2;
    qv_tensor *tensor = NULL;
    REFUSED(QV_ERROR_SHAPE, "rank",
            qv_tensor_create(context, QV_I32, QV_MAX_RANK + 1, sizes, &tensor));
    MUST(qv_tensor_create(context, QV_I32, QV_MAX_RANK, sizes, &tensor));
    const array *values = counting(QV_I32, SHAPE(16));
    RUN(qv_tensor_write(context, values->data, values->bytes, keep_tensor(tensor)));
    expect_same("the values", read_all(tensor, values->shape), values);
}

TEST(a_bad_description_is_refused) {
    qv_tensor *tensor = NULL;
    const int64_t big = INT64_C(1) << 40;
    REFUSED(QV_ERROR_ARGUMENT, "context", qv_tensor_create(NULL, QV_F32, 1, SIZES(1), &tensor));
    REFUSED(QV_ERROR_ARGUMENT, "tensor", qv_tensor_create(context, QV_F32, 1, SIZES(1), NULL));
    REFUSED(QV_ERROR_ARGUMENT, "shape", qv_tensor_create(context, QV_F32, 1, NULL, &tensor));
    REFUSED(QV_ERROR_DTYPE, "dtype", qv_tensor_create(context, (qv_dtype)6, 1, SIZES(1), &tensor));
    REFUSED(QV_ERROR_SHAPE, "rank", qv_tensor_create(context, QV_F32, -1, SIZES(1), &tensor));
    REFUSED(QV_ERROR_SHAPE, "shape", qv_tensor_create(context, QV_F32, 2, SIZES(2, -1), &tensor));
    REFUSED(QV_ERROR_OVERFLOW, "shape",
            qv_tensor_create(context, QV_I8, 2, SIZES(big, big), &tensor));
    REFUSED(QV_ERROR_OVERFLOW, "shape",
            qv_tensor_create(context, QV_F32, 1, SIZES(big << 22), &tensor));
    REFUSED(QV_ERROR_OVERFLOW, "shape",
            qv_tensor_create(context, QV_F32, 2, SIZES(big << 7, 0), &tensor));

    float values[4];
    qv_tensor_info info = {sizeof info, NULL, QV_F32, {QV_DEVICE_CPU, 0}, 1, SIZES(4), NULL, false};
    REFUSED(QV_ERROR_ARGUMENT, "info", qv_tensor_borrow(NULL, NULL, NULL, &tensor));
    REFUSED(QV_ERROR_ARGUMENT, "data", qv_tensor_borrow(&info, NULL, NULL, &tensor));
    info.data = values;
    info.strides = SIZES(INT64_MAX / 2);
    REFUSED(QV_ERROR_OVERFLOW, "strides", qv_tensor_borrow(&info, NULL, NULL, &tensor));
    info.strides = NULL;
    info.size = 0;
    REFUSED(QV_ERROR_ARGUMENT, "size", qv_tensor_borrow(&info, NULL, NULL, &tensor));
    REFUSED(QV_ERROR_ARGUMENT, "size", qv_tensor_describe(in(zeros(QV_F32, SCALAR)), &info));
    info.size = sizeof info;
    REFUSED(QV_ERROR_ARGUMENT, "tensor", qv_tensor_describe(NULL, &info));
    CHECK(tensor == NULL);
    qv_tensor_destroy(NULL);
}

static void count_release(void *user) {
    ++*(int *)user;
}

TEST_ON(ON_ONE_TARGET, borrowed_memory_is_released_once_after_its_last_user) {
    float values[6] = {0};
    int releases = 0;
    int64_t sizes[] = {2, -3};
    const qv_tensor_info info = {sizeof info, values, QV_F32, {QV_DEVICE_CPU, 0},
                                 2,           sizes,  NULL,   true};
    qv_tensor *base = NULL, *view = NULL;
    REFUSED(QV_ERROR_SHAPE, "shape", qv_tensor_borrow(&info, count_release, &releases, &base));
    sizes[1] = 3;
    MUST(qv_tensor_borrow(&info, count_release, &releases, &base));
    sizes[1] = 100;
    CHECK(describe(base).shape[1] == 3 && describe(base).data == values);
    MUST(qv_tensor_view(base, 3, 1, SIZES(3), NULL, &view));
    qv_tensor_destroy(base);
    CHECK(releases == 0);
    CHECK(describe(view).data == values + 3 && describe(view).read_only);
    qv_tensor_destroy(view);
    CHECK(releases == 1);
}

TEST(a_view_outlives_its_base_and_its_context) {
    const array *values = counting(QV_F32, SHAPE(3, 4));
    qv_context *maker = NULL;
    qv_tensor *base = NULL, *view = NULL;
    MUST(qv_context_create(&target.options, &maker));
    MUST(qv_tensor_create(maker, QV_F32, 2, SIZES(3, 4), &base));
    MUST(qv_tensor_write(maker, values->data, values->bytes, base));
    MUST(qv_tensor_view(base, 11, 3, SIZES(2, 2, 2), SIZES(-8, 0, -3), &view));
    qv_tensor_destroy(base);
    qv_context_destroy(maker);
    expect_same("the view", read_all(keep_tensor(view), SHAPE(8)),
                from_doubles(QV_F32, SHAPE(8), (const double[]){11, 8, 11, 8, 3, 0, 3, 0}));
}

TEST_ON(ON_ONE_TARGET, a_view_may_not_leave_its_base) {
    const qv_tensor *base = in(zeros(QV_F32, SHAPE(3, 4)));
    qv_tensor *view = NULL;
    REFUSED(QV_ERROR_ARGUMENT, "base", qv_tensor_view(NULL, 0, 1, SIZES(1), NULL, &view));
    CHECK(qv_tensor_view(base, 0, 1, SIZES(13), NULL, &view) != QV_OK);
    CHECK(qv_tensor_view(base, 12, 0, NULL, NULL, &view) != QV_OK);
    CHECK(qv_tensor_view(base, -1, 1, SIZES(2), NULL, &view) != QV_OK);
    CHECK(qv_tensor_view(base, 2, 1, SIZES(4), SIZES(-1), &view) != QV_OK);
    CHECK(qv_tensor_view(base, INT64_MAX, 1, SIZES(2), NULL, &view) != QV_OK);
    CHECK(qv_tensor_view(base, INT64_MIN, 1, SIZES(2), NULL, &view) != QV_OK);
    CHECK(qv_tensor_view(base, 0, 1, SIZES(5), SIZES(INT64_C(1) << 62), &view) != QV_OK);
    CHECK(view == NULL);
}

static void check_copy(array *source, array *destination) {
    RUN(qv_tensor_copy(context, in(source), out(destination)));
    expect_elements("the copy", destination, to_matrix(source), 0, 0);
}

TEST(copies_work_between_any_two_placements) {
    EACH_PLACEMENT(from)
        EACH_PLACEMENT(to)
            CASE("%s to %s", placement_name(from), placement_name(to)) {
                const qv_dtype dtype = (qv_dtype)((from + to) % 6);
                const shape sizes = to % 2 ? SHAPE(3, 2, 37) : SHAPE(70, 48);
                check_copy(placed(counting(dtype, sizes), from), placed(zeros(dtype, sizes), to));
                check_copy(placed(gaussian(dtype % 3, sizes, 1), from),
                           placed(zeros(to % 3, sizes), to));
            }
    check_copy(filled(QV_F32, SCALAR, 1.1), zeros(QV_F16, SCALAR));
    check_copy(zeros(QV_F32, SHAPE(3, 0)), zeros(QV_F16, SHAPE(3, 0)));
}

/* A GPU moves 16 bytes at a time where every row allows it. */
TEST(a_copy_of_some_columns_leaves_the_others) {
    enum { ROWS = 150, FROM = 80, TO = 112 };
    static const int64_t cuts[][3] = {
        {16, 32, 48}, {0, 64, 16}, {3, 32, 48}, {16, 5, 48}, {0, 0, 9}};
    for (qv_dtype dtype = QV_F32; dtype <= QV_I32; dtype++)
        for (size_t i = 0; i < COUNT(cuts); i++)
            CASE("%s, cut %d", qv_dtype_name(dtype), (int)i) {
                const int64_t from = cuts[i][0], to = cuts[i][1], width = cuts[i][2];
                const array *values = counting(dtype, SHAPE(ROWS, FROM));
                array *wanted = zeros(dtype, SHAPE(ROWS, TO));
                for (int64_t row = 0; row < ROWS; row++)
                    for (int64_t j = 0; j < width; j++)
                        set(wanted, row * TO + to + j, get(values, row * FROM + from + j));
                qv_tensor *source = NULL, *destination = NULL, *views[2] = {NULL, NULL};
                MUST(qv_tensor_create(context, dtype, 2, SIZES(ROWS, FROM), &source));
                MUST(qv_tensor_create(context, dtype, 2, SIZES(ROWS, TO), &destination));
                RUN(qv_tensor_write(context, values->data, values->bytes, keep_tensor(source)));
                MUST(qv_tensor_view(source, from, 2, SIZES(ROWS, width), SIZES(FROM, 1), views));
                MUST(qv_tensor_view(destination, to, 2, SIZES(ROWS, width), SIZES(TO, 1),
                                    views + 1));
                RUN(qv_tensor_copy(context, keep_tensor(views[0]), keep_tensor(views[1])));
                expect_same("the matrix", read_all(keep_tensor(destination), wanted->shape),
                            wanted);
            }
}

TEST_ON(ON_GPUS, copies_work_between_any_two_devices) {
    for (qv_device_kind from = QV_DEVICE_CPU; from <= QV_DEVICE_CUDA; from++)
        for (qv_device_kind to = QV_DEVICE_CPU; to <= QV_DEVICE_CUDA; to++)
            EACH_PLACEMENT(how)
                EACH_FLOAT(dtype)
                    CASE("device kind %d to %d, %s, to %s", from, to, placement_name(how),
                         qv_dtype_name(dtype)) {
                        use_placement(how);
                        check_copy(on_device(gaussian(QV_F16, SHAPE(5, 33), 1), from),
                                   on_device(zeros(dtype, SHAPE(5, 33)), to));
                    }
}

TEST(every_16_bit_value_converts_right_and_ties_go_to_even) {
    for (qv_dtype narrow = QV_F16; narrow <= QV_BF16; narrow++)
        CASE("%s", qv_dtype_name(narrow)) {
            array *all = zeros(narrow, SHAPE(1 << 16)), *near = zeros(QV_F32, SHAPE(all->count, 3));
            for (int64_t i = 0; i < all->count; i++) ((uint16_t *)all->data)[i] = (uint16_t)i;
            EACH_FLOAT(dtype)
                CASE("to %s", qv_dtype_name(dtype)) {
                    array *copy = zeros(dtype, all->shape);
                    check_copy(all, copy);
                    if (dtype == narrow) expect_same("NaN payloads", copy, all);
                }
            for (int64_t i = 1; i < all->count; i++) {
                /* Past the largest value, the step before it gives the tie that rounds to infinity.
                 */
                const double low = get(all, i - 1);
                const double step = isinf(get(all, i)) ? low - get(all, i - 2) : get(all, i) - low;
                const float tie = (float)(low + step / 2);
                set(near, 3 * i, tie);
                set(near, 3 * i + 1, nextafterf(tie, 0));
                set(near, 3 * i + 2, nextafterf(tie, 2 * tie));
            }
            const uint32_t nans[] = {0x7f800001, 0x7fffffff,
                                     0xffffffff}; /* which rounding may spoil */
            memcpy(near->data, nans, sizeof nans);
            CASE("from f32") check_copy(near, zeros(narrow, near->shape));
        }
}

TEST(reading_and_writing_follow_the_strides) {
    EACH_PLACEMENT(how)
        CASE("%s", placement_name(how)) {
            const array *values = counting(QV_BF16, SHAPE(2, 3, 5));
            array *a = placed(zeros_like(values), how);
            RUN(qv_tensor_write(context, values->data, values->bytes, out(a)));
            expect_same("what was written", a, values);
            expect_same("what was read", read_all(in(a), a->shape), values);
        }
}

TEST(a_bad_copy_is_refused) {
    array *a = counting(QV_F32, SHAPE(2, 3)), *b = zeros_like(a), *flat = zeros(QV_F32, SHAPE(6));
    array *whole = zeros(QV_I32, a->shape);
    REFUSED(QV_ERROR_ARGUMENT, "context", qv_tensor_copy(NULL, in(a), out(b)));
    REFUSED(QV_ERROR_ARGUMENT, "source", qv_tensor_copy(context, NULL, out(b)));
    REFUSED(QV_ERROR_ARGUMENT, "destination", qv_tensor_copy(context, in(a), NULL));
    REFUSED(QV_ERROR_SHAPE, "destination", qv_tensor_copy(context, in(a), out(flat)));
    REFUSED(QV_ERROR_DTYPE, "destination", qv_tensor_copy(context, in(a), out(whole)));
    qv_tensor *mirror = NULL;
    MUST(qv_tensor_view(in(a), 5, 2, SIZES(2, 3), SIZES(-3, -1), &mirror));
    REFUSED(QV_ERROR_ARGUMENT, "destination",
            qv_tensor_copy(context, keep_tensor(mirror), in_out(a)));
    REFUSED(QV_ERROR_SHAPE, "bytes", qv_tensor_write(context, a->data, a->bytes - 4, out(b)));
    REFUSED(QV_ERROR_SHAPE, "bytes", qv_tensor_read(context, in(a), b->data, b->bytes - 4));
    REFUSED(QV_ERROR_ARGUMENT, "buffer", qv_tensor_write(context, NULL, b->bytes, out(b)));
    REFUSED(QV_ERROR_ARGUMENT, "buffer", qv_tensor_read(context, in(a), NULL, a->bytes));
}

TEST(a_broadcast_input_works) {
    array *row = gaussian(QV_F32, SHAPE(16), 1), *weight = gaussian(QV_F32, SHAPE(8, 16), 1);
    array *rows = repeated(row, SHAPE(5, 16)), *y = zeros(QV_F32, SHAPE(5, 8)),
          *wanted = zeros_like(y);
    qv_tensor *broadcast = NULL;
    MUST(qv_tensor_view(in(row), 0, 2, SIZES(5, 16), SIZES(0, 1), &broadcast));
    RUN(qv_dense(context, keep_tensor(broadcast), in(weight), NULL, NULL, out(y), NULL));
    RUN(qv_dense(context, in(rows), in(weight), NULL, NULL, out(wanted), NULL));
    expect_same("y", y, wanted);
}

PROPERTY(copies_round_to_the_nearest, "tensor_copy") {
    const qv_dtype dtype = (qv_dtype)random_below(QV_I32 + 1);
    const shape sizes = draw_shape(0, target.small ? 2000 : 20000);
    array *source = dtype <= QV_BF16 ? draw_values("source", dtype, sizes, VALUES_ANY)
                                     : draw_integers("source", dtype, sizes);
    array *copy = zeros(dtype <= QV_BF16 ? draw_float_type() : dtype, sizes);
    if (one_in(4)) on_device(one_in(2) ? source : copy, QV_DEVICE_CPU);
    RUN(qv_tensor_copy(context, in(source), out(copy)));
    expect_elements("the copy", copy, to_matrix(source), 0, 0);
}
