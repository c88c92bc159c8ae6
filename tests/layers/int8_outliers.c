/* Which columns llm_int8 keeps in float, and which entries auto does. */
#include "fixtures/int8_layer.h"

static int8_layer new_llm_int8_layer(layer_size size, qv_dtype dtype, int64_t outliers) {
    int8_layer layer = new_int8_layer(size, dtype, outliers);
    layer.options.mode = QV_INT8_LLM_INT8;
    return layer;
}

static void check_both_rules(int8_layer layer) {
    for (layer.options.mode = QV_INT8_AUTO; layer.options.mode <= QV_INT8_LLM_INT8;
         layer.options.mode++)
        CASE("%s", mode_name(layer.options.mode)) check_int8_layer(&layer, SAVE_NOTHING);
}

static void check_outlier_counts(const size_list *sizes, const int64_t *counts, size_t count) {
    EACH_LAYER(size, dtype, *sizes)
        for (size_t i = 0; i < count; i++) {
            const int64_t outliers = counts[i] < size->k ? counts[i] : size->k;
            CASE("%d outlier columns", (int)outliers) {
                const int8_layer layer = new_llm_int8_layer(*size, dtype, outliers);
                check_both_rules(layer);
            }
        }
}

TEST(any_number_of_outlier_columns_works) {
    static const int64_t counts[] = {0, 1, 8, 17, 32, 33, 64, 65, 256, INT64_MAX};
    check_outlier_counts(&family_sizes, counts, COUNT(counts));
}

TEST(many_outlier_columns_work_over_many_tiles) {
    static const layer_size sizes[] = {
        {150, 1100, 140}, {48, 4096, 1032}, {1500, 1040, 3000}, {70, 33024, 72}};
    static const int64_t counts[] = {0, 32, 300, INT64_MAX};
    check_outlier_counts(&(size_list){sizes, COUNT(sizes), 3}, counts, COUNT(counts));
}

/* Past a third or half of the columns, back ends stop gathering. */
TEST(most_columns_can_be_outliers_beside_a_row_that_is_not_finite) {
    EACH_LAYER(size, dtype, family_sizes) {
        const int64_t half = size->k / 2, counts[] = {half, half + 1, size->k - 3};
        for (size_t i = 0; i < COUNT(counts); i++)
            CASE("%d outlier columns", (int)counts[i]) {
                const int8_layer layer = new_llm_int8_layer(*size, dtype, counts[i]);
                if (size->m > 1) set(layer.x, layer.x->count - 1, INFINITY);
                check_both_rules(layer);
            }
    }
}

TEST(the_threshold_can_be_off_or_anything) {
    static const float thresholds[] = {0, 1e-30f, 2.5f, 1e30f};
    EACH_LAYER(size, dtype, family_sizes) {
        int8_layer layer = new_llm_int8_layer(*size, dtype, 8);
        for (size_t i = 0; i < COUNT(thresholds); i++)
            CASE("threshold %g", thresholds[i]) {
                layer.options.threshold = thresholds[i];
                check_both_rules(layer);
            }
    }
}

/* Beside an entry that counts for its row's scale, these entries all get code 0. So a wrong choice
 * of outliers changes the result by far more than any dtype's rounding. */
static int8_layer new_faint_layer(layer_size size, qv_dtype dtype) {
    int8_layer layer = new_llm_int8_layer(size, dtype, 0);
    layer.x = repeated(uniform(dtype, layer.x->shape, -0.02, 0.02), SHAPE(size.m, size.k));
    layer.bias = NULL;
    return layer;
}

TEST(an_entry_at_the_threshold_is_an_outlier_and_one_below_is_not) {
    EACH_LAYER(size, dtype, family_sizes) {
        const double below = 6 - (dtype == QV_F32 ? 0x1p-21 : dtype == QV_F16 ? 0x1p-8 : 0x1p-5);
        const double entries[] = {6, -6, below, -below};
        for (size_t i = 0; i < COUNT(entries); i++)
            CASE("%.9g", entries[i]) {
                const int8_layer layer = new_faint_layer(*size, dtype);
                set(layer.x, random_below(layer.x->count), entries[i]);
                check_both_rules(layer);
            }
    }
}

/* 6.001 is 6 in either 16-bit type. */
TEST(the_threshold_is_not_rounded_to_the_inputs_type) {
    EACH_LAYER(size, dtype, family_sizes) {
        int8_layer layer = new_faint_layer(*size, dtype);
        layer.options.threshold = 6.001f;
        set(layer.x, random_below(layer.x->count), 6);
        check_both_rules(layer);
    }
}

TEST(one_entry_in_a_corner_selects_its_column_for_every_row) {
    EACH_LAYER(size, dtype, family_sizes) {
        const int8_layer layer = new_faint_layer(*size, dtype);
        for (int64_t r = 0; r < size->m; r++) set(layer.x, r * size->k + size->k / 2, 5.5);
        set(layer.x, 0, 30);
        set(layer.x, layer.x->count - 1, -30);
        /* Rows other than those two get nothing from their own outliers unless the column is kept:
         * their entries there are too faint for a code, and the large column's weights are 0. */
        for (int64_t c = 0; c < layer.codes->rows; c++)
            set(layer.codes, c * size->k + size->k / 2, 0);
        const array *y = check_int8_layer(&layer, SAVE_NOTHING).y;
        if (size->m < 3) continue;
        const matrix wanted = int8_forward(layer.x, layer.codes, layer.scales, &layer.options);
        const matrix inner = {size->m - 2, wanted.columns, wanted.at + wanted.columns, 0};
        expect_close("the other rows", rows_of(y, 1, size->m - 2), inner);
    }
}

/* A GPU's block takes several of these rows, and flags their columns after the last. */
TEST(lone_entries_of_a_tall_matrix_select_their_columns) {
    static const layer_size sizes[] = {{5000, 264, 8}, {700, 14336, 8}};
    const size_list tall = {sizes, COUNT(sizes), 1};
    EACH_LAYER(size, dtype, tall) {
        int8_layer layer = new_llm_int8_layer(*size, dtype, 0);
        layer.x = repeated(layer.x, SHAPE(size->m, size->k));
        for (int i = 0; i < 60; i++) set(layer.x, random_below(layer.x->count), 300);
        for (int64_t r = size->m * 3 / 4; r < size->m; r += 2) set(layer.x, r * size->k, INFINITY);
        check_both_rules(layer);
    }
}

/* On Hopper each tile gathers the columns of its own rows, in rounds of up to 64. */
TEST(rows_can_have_outliers_in_columns_of_their_own) {
    static const layer_size sizes[] = {
        {40, 272, 24}, {600, 1040, 72}, {600, 272, 4100}, {130, 8208, 520}};
    EACH_LAYER(size, dtype, ((size_list){sizes, COUNT(sizes), 2})) {
        int8_layer layer = new_int8_layer(*size, dtype, 0);
        layer.x = repeated(layer.x, SHAPE(size->m, size->k));
        set(layer.x, layer.x->count - 1, -3000);
        for (int64_t r = 0; r < size->m / 2; r += 1 + r / 32)
            set(layer.x, r * size->k + random_below(size->k), 3000);
        check_int8_layer(&layer, SAVE_NOTHING);
    }
}

TEST(a_call_keeps_nothing_of_the_one_before) {
    EACH_LAYER(size, dtype, family_sizes) {
        const int8_layer calm = new_llm_int8_layer(*size, dtype, 2);
        const int8_layer wild = new_llm_int8_layer(*size, dtype, 100);
        const layer_output first = run_int8_layer(&calm, SAVE_NOTHING);
        run_int8_layer(&wild, SAVE_NOTHING);
        expect_same_output(run_int8_layer(&calm, SAVE_NOTHING), first);
    }
}

/* The first rows hold outliers in none, 5 and a seventh of their columns. The rest then get more
 * and more of their own, up to where back ends stop gathering and beyond. */
static void check_first_rows_stay(layer_size size, qv_dtype dtype) {
    enum { WATCHED = 3 };
    int8_layer layer = new_int8_layer(size, dtype, 0);
    layer.x = standard_input(dtype, SHAPE(size.m, size.k), 0);
    for (int64_t i = 0; i < 5 + size.k / 7; i++)
        set(layer.x, (i < 5 ? 1 : 2) * size.k + random_below(size.k), 6 + 6 * random_uniform());
    const array *alone = rows_of(run_int8_layer(&layer, SAVE_NOTHING).y, 0, WATCHED);
    const int64_t counts[] = {1, 40, size.k / 8, size.k, 4 * size.k};
    for (size_t i = 0; i < COUNT(counts); i++)
        CASE("%d more outliers", (int)counts[i]) {
            for (int64_t added = 0; added < counts[i]; added++)
                set(layer.x, WATCHED * size.k + random_below((size.m - WATCHED) * size.k), 30);
            expect_same("the first rows",
                        rows_of(run_int8_layer(&layer, SAVE_NOTHING).y, 0, WATCHED), alone);
        }
}

TEST(in_auto_what_other_rows_hold_changes_no_bit_of_a_row) {
    static const layer_size sizes[] = {{6, 384, 200},    {40, 2064, 200},   {200, 512, 256},
                                       {70, 259, 200},   {100, 4096, 1032}, {1500, 1040, 3000},
                                       {300, 272, 7000}, {130, 8208, 520}};
    EACH_LAYER(size, dtype, ((size_list){sizes, COUNT(sizes), 2}))
        check_first_rows_stay(*size, dtype);
}
