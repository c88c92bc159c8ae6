/* How a Hopper GEMM is cut up. */
#ifndef QV_CUDA_KERNELS_HOPPER_PLAN_H
#define QV_CUDA_KERNELS_HOPPER_PLAN_H

typedef struct qv_hopper_plan {
    int tile_m, tile_n;
    int cluster_m, cluster_n;
    int shares;   /* blocks of a cluster that share out a tile's depth; 0 counts as 1 */
    int own_rows; /* of a multiplying warp's 16 in a float gradient, those that it also finishes */
} qv_hopper_plan;

/* The float layer has one tile shape. */
#define QV_DENSE_TILE_M 128
#define QV_DENSE_TILE_N 256

#endif
