#include "plans/fourbit_plan.h"

#define MOST_ROWS (INT64_C(1) << 20) /* well within a grid, and the kernels' 32-bit coordinates */

/* Up to here, reading the weight once for every 16 rows beats decoding it for cuBLASLt. */
#define FEW_ROWS 64

/* Each block of that kernel reads all of x, so with wgmma at hand it gets only one row, or
 * these. */
#define FEWEST_ROWS 4
#define FEWEST_INPUTS 16384

/* Up to here, Hopper never makes a float copy of the weight. */
#define SMALL_BATCH 128

/* A model of an H100, in nanoseconds. */
#define LAUNCH_TIME 3500
#define WIDE_SPAN_TIME 2550
#define WIDE_ENDING_TIME 1000
#define CLUSTER_TIME 500
#define STORED_VALUES_A_NS 8      /* by a block, here and in the next two */
#define JOINED_VALUES_A_NS 8      /* over a cluster */
#define PRODUCTS_A_NS 2950        /* in cuBLASLt */
#define DECODED_WEIGHTS_A_NS 1250 /* by the whole GPU, here and in the next */
#define PASSED_VALUES_A_NS 700    /* in an element-wise pass */

/* A block's teams each take a span of k at the same time. */
static const struct {
    int rows, lines, teams, span_time;
} shapes[] = {{16, 64, 4, 1600}, {16, 128, 2, 1600}, {32, 64, 4, 1750},   {32, 128, 2, 1750},
              {64, 64, 2, 1150}, {64, 128, 2, 2050}, {128, 128, 1, 1600}, {256, 128, 1, 2500}};

/* A cluster lies within one group of 16 to 18 SMs. */
static int64_t clusters_at_once(const qv_gpu *gpu, int split) {
    return max64(split <= 2 ? gpu->sm_count / split : 16 / split * (gpu->sm_count / 18), 1);
}

/* Sets the best tiles, and gives their time. */
static int64_t time_by_tiles(const qv_gpu *gpu, int64_t m, int64_t n, int64_t k,
                             qv_fourbit_tiles *best) {
    int64_t least = INT64_MAX;
    for (size_t i = 0; i < sizeof shapes / sizeof shapes[0]; i++) {
        const int rows = shapes[i].rows, lines = shapes[i].lines;
        const int64_t tiles = ceil_div(m, rows) * ceil_div(n, lines);
        for (int split = 1; split <= QV_MOST_FOURBIT_SPLIT; split++) {
            const int64_t spans = ceil_div(k, (int64_t)QV_FOURBIT_SPAN * split * shapes[i].teams);
            const int64_t joining = CLUSTER_TIME + rows * lines / JOINED_VALUES_A_NS;
            const int64_t ending = split > 1 ? joining : rows * lines / STORED_VALUES_A_NS;
            const int64_t time = ceil_div(tiles, clusters_at_once(gpu, split)) *
                                 (LAUNCH_TIME + spans * shapes[i].span_time + ending);
            if (time >= least) continue;
            least = time;
            *best = (qv_fourbit_tiles){rows, lines, split};
        }
    }
    return least;
}

static int64_t time_by_wide(const qv_gpu *gpu, int64_t m, int64_t columns, int64_t depth) {
    const int64_t tiles = ceil_div(m, QV_WIDE_ROWS) * ceil_div(columns, QV_WIDE_COLUMNS);
    return LAUNCH_TIME + ceil_div(tiles, gpu->sm_count) *
                             (ceil_div(depth, QV_FOURBIT_SPAN) * WIDE_SPAN_TIME + WIDE_ENDING_TIME);
}

static int64_t time_by_decoding(const qv_gpu *gpu, int64_t m, int64_t weights) {
    return INT64_C(2) * LAUNCH_TIME + weights / DECODED_WEIGHTS_A_NS +
           weights * m / PRODUCTS_A_NS / gpu->sm_count;
}

static qv_fourbit_plan plan_for_hopper(const qv_gpu *gpu, const qv_foreign_layer *layer) {
    const int64_t m = layer->m, n = layer->weight.n, k = layer->weight.k;
    const qv_layer_output *output = &layer->output;
    qv_fourbit_plan plan = {.way = QV_FOURBIT_TILES};
    const int64_t by_tiles = time_by_tiles(gpu, m, n, k, &plan.tiles);
    if (m == 1 || (m <= FEWEST_ROWS && m * k <= FEWEST_INPUTS)) plan.way = QV_FOURBIT_FEW_ROWS;
    if (m <= SMALL_BATCH) return plan;

    const int64_t pass = LAUNCH_TIME + m * n / PASSED_VALUES_A_NS;
    const int64_t activating = output->activation == QV_ACTIVATION_NONE ? 0 : pass;
    const bool fits_wide = n % 8 == 0 && is_aligned(output->y, 16) && is_aligned(output->z, 16);
    const int64_t by_wide = fits_wide ? time_by_wide(gpu, m, n, k) + activating : INT64_MAX;
    const int64_t by_decoding =
        time_by_decoding(gpu, m, n * k) + (layer->residual ? pass : activating);
    if (by_wide < by_tiles) plan.way = QV_FOURBIT_WIDE;
    if (by_decoding < min64(by_wide, by_tiles)) plan.way = QV_FOURBIT_GENERAL;
    return plan;
}

qv_fourbit_plan qv_plan_fourbit_layer(const qv_gpu *gpu, bool has_wgmma,
                                      const qv_foreign_layer *layer) {
    if (layer->m > MOST_ROWS || !qv_fits_fourbit_kernels(&layer->weight, layer->dtype, layer->x))
        return (qv_fourbit_plan){.way = QV_FOURBIT_GENERAL};
    if (has_wgmma) return plan_for_hopper(gpu, layer);
    return (qv_fourbit_plan){.way =
                                 layer->m <= FEW_ROWS ? QV_FOURBIT_FEW_ROWS : QV_FOURBIT_GENERAL};
}

qv_fourbit_way qv_plan_fourbit_gradient(const qv_gpu *gpu, bool has_wgmma,
                                        const qv_foreign_gradient *gradient) {
    const int64_t m = gradient->m, n = gradient->weight.n, k = gradient->weight.k;
    const bool fits = has_wgmma && m <= MOST_ROWS && n % 8 == 0 &&
                      is_aligned(gradient->grad_x, 16) &&
                      qv_fits_fourbit_kernels(&gradient->weight, gradient->dtype, gradient->grad_z);
    return fits && LAUNCH_TIME + time_by_wide(gpu, m, k, n) < time_by_decoding(gpu, m, n * k)
               ? QV_FOURBIT_WIDE
               : QV_FOURBIT_GENERAL;
}
