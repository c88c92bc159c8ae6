#include "plans/mma_plan.h"

#include "kernels/common/sizes.h"

#define MAX_SHARES 8

/* A model of an SM, in clocks. Only the ratios matter, and they were measured on an H100. */
#define LOADED_BYTES_A_CLOCK 32
#define STORED_VALUES_A_CLOCK 8
#define TILE_LATENCY 2000
#define JOINED_VALUES_A_CLOCK 8

static const struct {
    int m, n;
} tiles[] = {{128, 256}, {128, 128}, {64, 128}};

static int64_t clocks_with(const qv_gpu *gpu, int64_t k, int rate, const qv_mma_plan *plan) {
    const int64_t values = (int64_t)plan->tile_m * plan->tile_n, depth = ceil_div(k, plan->shares);
    const int64_t waves = ceil_div((int64_t)plan->tiles * plan->shares, gpu->sm_count);
    const int64_t multiplying = values * depth / rate;
    const int64_t loading = (plan->tile_m + plan->tile_n) * depth / LOADED_BYTES_A_CLOCK;
    const int64_t joining =
        plan->shares > 1 ? TILE_LATENCY + (plan->shares + 1) * values / JOINED_VALUES_A_CLOCK : 0;
    return waves * (max64(multiplying, loading) + values / STORED_VALUES_A_CLOCK + TILE_LATENCY) +
           joining;
}

qv_mma_plan qv_plan_mma_product(const qv_gpu *gpu, const qv_scaled_product *product, int rate) {
    qv_mma_plan best = {0};
    int64_t least = INT64_MAX;
    for (size_t i = 0; i < sizeof tiles / sizeof tiles[0]; i++) {
        const int64_t count = ceil_div(product->m, tiles[i].m) * ceil_div(product->n, tiles[i].n);
        /* The depth is shared out only among SMs that would otherwise stand idle. */
        const int64_t most_shares =
            product->arrivals ? min64(min64(gpu->sm_count, QV_ARRIVALS) / count, MAX_SHARES) : 1;
        for (int shares = 1; shares == 1 || shares <= most_shares; shares++) {
            const qv_mma_plan plan = {
                .tile_m = tiles[i].m, .tile_n = tiles[i].n, .tiles = (int)count, .shares = shares};
            const int64_t clocks = clocks_with(gpu, product->k, rate, &plan);
            if (clocks >= least) continue;
            least = clocks;
            best = plan;
        }
    }
    return best;
}

/* What starting and ending a block costs, and adding up the shares, in stages of depth. */
#define STAGES_A_BLOCK 3
#define STAGES_TO_JOIN 4

int qv_plan_batch_shares(const qv_gpu *gpu, const qv_int8_layer *layer) {
    const int64_t count =
        ceil_div(layer->n, QV_BATCH_FEATURES) * ceil_div(layer->m, qv_batch_slab_rows(layer->m));
    const int64_t stages = ceil_div(layer->k, QV_BATCH_DEPTH);
    const int64_t most = min64(min64(stages, layer->k / (2 * layer->m)), QV_MOST_BATCH_SHARES);
    int best = 1;
    int64_t least = ceil_div(count, gpu->sm_count) * (stages + STAGES_A_BLOCK);
    for (int shares = 2; shares <= most; shares++) {
        const int64_t waves = ceil_div(count * shares, gpu->sm_count);
        const int64_t time = waves * (ceil_div(stages, shares) + STAGES_A_BLOCK) + STAGES_TO_JOIN;
        if (time >= least) continue;
        least = time;
        best = shares;
    }
    return best;
}
