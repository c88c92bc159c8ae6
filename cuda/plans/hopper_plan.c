#include "plans/hopper_plan.h"

#include "kernels/common/sizes.h"

#define MAX_LINES (INT64_C(1) << 24) /* well within the kernels' 32-bit coordinates */

/* A model of an H100's SM, in clocks. */
#define PRODUCTS_A_CLOCK 4096
#define LOADED_BYTES_A_CLOCK 72
#define STORED_VALUES_A_CLOCK 16
#define TILE_LATENCY 500
#define GATHERED_LINE_CLOCKS 4 /* for a few outliers, and each byte of an element */
#define JOIN_LATENCY 600
#define SHARE_CLOCKS 700
#define MEMORY_BYTES_A_CLOCK 1500 /* of the whole GPU */

#define MAX_SHARES 4
#define MAX_CLUSTER 8

/* An element-wise pass takes as long as this much more depth in a 16-bit product. */
#define DEPTH_OF_A_PASS 400

/* Below this, the spare warps can't finish a gradient's tile while the next is multiplied. */
#define SHALLOW_DEPTH 2048

static const struct {
    int m, n;
} tiles[] = {{128, 256}, {128, 160}, {128, 128}, {128, 96}, {128, 64}, {64, 128}, {64, 64}};

/* A block that gathers its outliers has no registers for the first tile. */
enum { TILES = sizeof tiles / sizeof tiles[0], WIDEST_GATHERING = 1, SMALLEST = TILES - 1 };

static int64_t tiles_of(const qv_scaled_product *product, int tile) {
    return ceil_div(product->m, tiles[tile].m) * ceil_div(product->n, tiles[tile].n);
}

static int64_t clocks_with(const qv_gpu *gpu, const qv_scaled_product *product, int tile,
                           int shares) {
    const int64_t m = tiles[tile].m, n = tiles[tile].n, depth = product->k / shares;
    const int64_t multiplying = m * n * depth / PRODUCTS_A_CLOCK;
    const int64_t loading = (m + n) * depth / LOADED_BYTES_A_CLOCK;
    const int64_t gathering = product->outliers.pack_flags ? (2 * m + n) * GATHERED_LINE_CLOCKS : 0;
    const int64_t joining = shares > 1 ? JOIN_LATENCY + shares * SHARE_CLOCKS : 0;
    return ceil_div(tiles_of(product, tile), gpu->sm_count) *
           (max64(multiplying, loading) + gathering + joining + m * n / STORED_VALUES_A_CLOCK +
            TILE_LATENCY);
}

/* How many clusters run at once. One of more than two blocks lies within a group of 16 to 18 SMs.
 */
static int64_t clusters_at_once(const qv_gpu *gpu, int blocks) {
    return blocks <= 2 ? gpu->sm_count / blocks : 16 / blocks * (gpu->sm_count / 18);
}

/* A pair of blocks shares its weight tile if the tiles pair up that way, else its activations. */
static void pair_up(qv_hopper_plan *plan, int64_t m, int64_t n) {
    plan->cluster_m = ceil_div(m, plan->tile_m) % 2 == 0 ? 2 : 1;
    plan->cluster_n = plan->cluster_m == 1 && ceil_div(n, plan->tile_n) % 2 == 0 ? 2 : 1;
}

qv_hopper_plan qv_plan_hopper_product(const qv_gpu *gpu, const qv_scaled_product *product) {
    int tile = product->outliers.pack_flags ? WIDEST_GATHERING : 0, shares = 1;
    for (int other = tile + 1; other < TILES; other++) {
        if (clocks_with(gpu, product, other, 1) < clocks_with(gpu, product, tile, 1)) tile = other;
    }
    /* Sharing out the depth doesn't help a product that waits for its weight anyway. */
    const int64_t weight_bytes = product->n * product->k;
    for (int more = 2; more <= MAX_SHARES; more++) {
        const int64_t best = clocks_with(gpu, product, tile, shares);
        if (best > weight_bytes / MEMORY_BYTES_A_CLOCK &&
            tiles_of(product, SMALLEST) <= clusters_at_once(gpu, more) &&
            clocks_with(gpu, product, SMALLEST, more) < best) {
            tile = SMALLEST;
            shares = more;
        }
    }

    qv_hopper_plan plan = {.tile_m = tiles[tile].m,
                           .tile_n = tiles[tile].n,
                           .cluster_m = 1,
                           .cluster_n = 1,
                           .shares = shares};
    if (shares == 1 && product->m > plan.tile_m) pair_up(&plan, product->m, product->n);
    if (weight_bytes <= QV_SMALL_WEIGHT_BYTES) plan.cluster_n = 1;
    return plan;
}

/* Gathering the same outliers for each tile saves two launches, but costs more for each outlier. So
 * it is for one wave of tiles, and not for large tiles of a large weight, whose time is long
 * anyway. */
bool qv_hopper_product_gathers(const qv_gpu *gpu, const qv_scaled_product *product) {
    return tiles_of(product, WIDEST_GATHERING) <= gpu->sm_count &&
           (product->n * product->k <= QV_SMALL_WEIGHT_BYTES || product->m <= 128 ||
            product->m * product->n <= INT64_C(128) * 64 * gpu->sm_count);
}

/* Measured on an H100, in ns: 128 columns of depth, and the rest of a block's time. */
static const struct {
    int m, n, stage, rest;
} weight_only_tiles[] = {{32, 64, 195, 2400},
                         {64, 64, 270, 2650},
                         {32, 128, 360, 2850},
                         {64, 128, 450, 3550},
                         {128, 128, 760, 4500}};

enum { STAGE_COLUMNS = 128, JOIN_NS = 900, SHARE_NS = 150 };

qv_hopper_plan qv_plan_hopper_weight_only(const qv_gpu *gpu, const qv_int8_layer *layer) {
    const int64_t stages = ceil_div(layer->k, STAGE_COLUMNS);
    qv_hopper_plan plan = {0};
    int64_t best = INT64_MAX;
    for (size_t i = 0; i < sizeof weight_only_tiles / sizeof weight_only_tiles[0]; i++) {
        const int m = weight_only_tiles[i].m, n = weight_only_tiles[i].n;
        const int64_t count = ceil_div(layer->m, m) * ceil_div(layer->n, n);
        for (int shares = 1; shares <= MAX_CLUSTER; shares++) {
            if (shares > 1 && count > clusters_at_once(gpu, shares)) break;
            const int64_t time =
                ceil_div(count, gpu->sm_count) *
                (ceil_div(stages, shares) * weight_only_tiles[i].stage + weight_only_tiles[i].rest +
                 (shares > 1 ? JOIN_NS + shares * SHARE_NS : 0));
            if (time >= best) continue;
            best = time;
            plan = (qv_hopper_plan){.tile_m = m, .tile_n = n, .shares = shares};
        }
    }
    return plan;
}

bool qv_plan_hopper_dense(const qv_gpu *gpu, const qv_gemm *gemm, qv_activation activation,
                          qv_hopper_plan *plan) {
    const bool fusable = activation != QV_ACTIVATION_NONE && activation != QV_ACTIVATION_SWIGLU;
    const bool aligned =
        is_aligned(gemm->a, 16) && is_aligned(gemm->b, 16) && gemm->n % 8 == 0 && gemm->k % 8 == 0;
    if (gemm->dtype == QV_F32 || !fusable || !aligned || gemm->k == 0 ||
        max64(gemm->m, max64(gemm->n, gemm->k)) > MAX_LINES) {
        return false;
    }
    *plan = (qv_hopper_plan){.tile_m = QV_DENSE_TILE_M, .tile_n = QV_DENSE_TILE_N};
    pair_up(plan, gemm->m, gemm->n);
    if (!gemm->b_transposed && gemm->k < SHALLOW_DEPTH) plan->own_rows = 8;
    /* cuBLASLt has tiles for every shape. Ours pay while the part of them that lies empty, last
     * wave included, costs less than the pass that they save. */
    const int64_t tile_count = ceil_div(gemm->m, plan->tile_m) * ceil_div(gemm->n, plan->tile_n);
    const int64_t covered = round_up(tile_count, gpu->sm_count) * plan->tile_m * plan->tile_n;
    return (double)covered * (double)gemm->k <=
               (double)(gemm->m * gemm->n) * (double)(gemm->k + DEPTH_OF_A_PASS) &&
           2 * tile_count >= gpu->sm_count;
}
