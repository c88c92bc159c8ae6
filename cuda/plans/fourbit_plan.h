/* Which kernel takes a 4-bit product. */
#ifndef QV_CUDA_PLANS_FOURBIT_PLAN_H
#define QV_CUDA_PLANS_FOURBIT_PLAN_H

#include "kernels/fourbit.h"

typedef enum qv_fourbit_way {
    QV_FOURBIT_GENERAL, /* as ops/foreign_weight.h does it */
    QV_FOURBIT_FEW_ROWS,
    QV_FOURBIT_TILES,
    QV_FOURBIT_WIDE
} qv_fourbit_way;

typedef struct qv_fourbit_plan {
    qv_fourbit_way way;
    qv_fourbit_tiles tiles; /* of that way */
} qv_fourbit_plan;

/* `has_wgmma` says whether Hopper's kernels may be used. */
qv_fourbit_plan qv_plan_fourbit_layer(const qv_gpu *gpu, bool has_wgmma,
                                      const qv_foreign_layer *layer);

/* The general way, or the wide one. */
qv_fourbit_way qv_plan_fourbit_gradient(const qv_gpu *gpu, bool has_wgmma,
                                        const qv_foreign_gradient *gradient);

#endif
