/* Builds the dynamic code books and their encoder tables. Each back end compiles this file. */
#include "backend/code_book.h"

#include "backend/state_rounding.h"
#include "system/once.h"

enum { DECADES = 7 };

static qv_book_tables books[2];
static qv_os_once books_once = QV_OS_ONCE;

/* Edge j of `steps` equal steps from 0.1 to 1, counted from the nearer end as torch.linspace does:
 * the books must match bitsandbytes' to the bit. */
static float step_edge(int j, int steps) {
    const float width = (1.0f - 0.1f) / (float)steps;
    return j < (steps + 1) / 2 ? fmaf((float)j, width, 0.1f)
                               : fmaf((float)(j - steps), width, 1.0f);
}

/* Writes 0, the centres of each decade's steps, and 1; returns how many levels that makes. */
static int fill_levels(float *levels, int first_decade_steps) {
    static const float decades[DECADES] = {1e-6f, 1e-5f, 1e-4f, 1e-3f, 1e-2f, 1e-1f, 1.0f};
    int count = 0;
    levels[count++] = 0.0f;
    for (int decade = 0; decade < DECADES; decade++) {
        const int steps = first_decade_steps << decade;
        for (int j = 0; j < steps; j++) {
            const float centre = (step_edge(j, steps) + step_edge(j + 1, steps)) / 2.0f;
            levels[count++] = decades[decade] * centre;
        }
    }
    levels[count++] = 1.0f;
    return count;
}

/* The bits of the largest float that is no nearer to levels[1] than to levels[0]. */
static uint32_t midpoint_bits(const float *levels) {
    const double exact = ((double)levels[0] + (double)levels[1]) / 2.0;
    const float rounded = (float)exact;
    return qv_book_float_bits(rounded) - ((double)rounded > exact);
}

static void fill_bins(uint32_t *bins, const float *levels, int level_count) {
    int level = 0;
    for (uint32_t bin = QV_FIRST_BIN; bin <= QV_LAST_BIN; bin++) {
        uint32_t word = (uint32_t)level << 16;
        if (level + 1 < level_count && midpoint_bits(levels + level) >> 16 == bin) {
            word += 0xFFFFu - (midpoint_bits(levels + level) & 0xFFFFu);
            level++;
        }
        bins[bin - QV_FIRST_BIN] = word;
    }
}

/* `narrow` and `wide` are the gaps below and above levels[level]. */
static qv_book_segment segment_at(const float *levels, int level, double narrow, double wide) {
    const float stretch = (float)(1.0 / (QV_SLOPE_BELOW * narrow));
    return (qv_book_segment){stretch, (float)(-(double)levels[level] * stretch), (float)level,
                             (float)(1.0 / (wide * stretch) - QV_SLOPE_ABOVE)};
}

/* With `keeps_positive`, all magnitudes below level 1 lie at it: their gap counts as very wide. */
static void fill_segments(qv_book_tables *book, const float *levels, int first_decade_steps,
                          bool keeps_positive) {
    book->segments[0] =
        segment_at(levels, 1, keeps_positive ? 1.0 : levels[1], (double)levels[2] - levels[1]);
    double edge = 1e-6;
    for (int decade = 0, first = 1; decade < DECADES; decade++, edge *= 10) {
        const int steps = first_decade_steps << decade, last = first + steps - 1;
        const double narrow = 0.9 * edge / steps;
        const double wide = decade + 1 < DECADES ? 3 * narrow : 1.0 - levels[last];
        book->segments[decade + 1] = segment_at(levels, last, narrow, wide);
        book->segment_starts[decade + 1] = levels[first];
        first = last + 1;
    }
}

/* The line through levels `first` and `last`, whose counts are `count_offset` higher. */
static void set_line(qv_book_tables *book, const float *levels, int first, int last,
                     int count_offset) {
    const float count = (float)(first + count_offset);
    const float slope =
        first == last ? 0.0f : (float)(((double)levels[last] - levels[first]) / (last - first));
    /* The level that gives a signed moment its scale must be exact, or that scale would drift. */
    const int top = QV_TOP_SIGNED_CODE - QV_SIGNED_ZERO_CODE;
    const int exact = count_offset == 0 && first <= top && top <= last ? top : first;
    for (uint32_t i = qv_book_float_bits(count) >> 23 & 7; i < 16; i += 8) {
        book->slopes[i] = slope;
        book->intercepts[i] = (float)(levels[exact] - (double)slope * (exact + count_offset));
    }
}

static void fill_lines(qv_book_tables *book, const float *levels, int first_decade_steps) {
    int first = 1;
    for (int steps = first_decade_steps; steps < first_decade_steps << DECADES; steps *= 2) {
        set_line(book, levels, first, first + steps - 1, first_decade_steps - 1);
        first += steps;
    }
    /* The unsigned book's 0 and 1 have the counts 1 and 256, which choose the same line. */
    set_line(book, levels, first_decade_steps == 1 ? first : 0, first, first_decade_steps - 1);
}

static void build_books(void) {
    qv_book_tables *book = &books[QV_CODE_BOOK_UNSIGNED];
    fill_bins(book->bins, book->values, fill_levels(book->values, 2));
    /* A second moment rounded to 0 would leave little more than eps as Adam's divisor. */
    fill_segments(book, book->values, 2, true);
    fill_lines(book, book->values, 2);

    book = &books[QV_CODE_BOOK_SIGNED];
    float *levels = book->values + QV_SIGNED_ZERO_CODE;
    fill_bins(book->bins, levels, fill_levels(levels, 1));
    fill_segments(book, levels, 1, false);
    fill_lines(book, levels, 1);
    for (int level = 1; level <= QV_SIGNED_ZERO_CODE; level++) levels[-level] = -levels[level];
}

const qv_book_tables *qv_dynamic_book(qv_code_book book) {
    qv_os_call_once(&books_once, build_books);
    return &books[book];
}
