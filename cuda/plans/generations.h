/* Which kernels each generation of GPUs gets. Ops take the first of a list that fits their call. */
#ifndef QV_CUDA_PLANS_GENERATIONS_H
#define QV_CUDA_PLANS_GENERATIONS_H

#include "backend/call.h"
#include "kernels/dense.h"
#include "kernels/experts.h"
#include "kernels/gradients.h"
#include "kernels/int8.h"
#include "kernels/transformer.h"

#define QV_OLDEST_ARCH 75

/* Sets of dtypes. */
enum { QV_TAKES_F16 = 1 << QV_F16, QV_TAKES_16_BIT = QV_TAKES_F16 | 1 << QV_BF16 };

/* The int8 layer straight from its codes, with x left float. It has `launch` or else `run`. */
typedef struct qv_weight_only_kernel {
    int64_t most_rows;
    unsigned dtypes;
    bool needs_alignment; /* k a multiple of 16, and x and the codes 16-byte aligned */
    cudaError_t (*launch)(const qv_gpu *gpu, const qv_int8_linear_args *args);
    qv_status (*run)(qv_call *call, const qv_int8_linear_args *args); /* may take scratch */
} qv_weight_only_kernel;

/* The product of codes with its scales, gathered outliers, bias and activation, for operands as
 * qv_fits_tiled_kernels asks. `run` plans it, takes its scratch and launches it. */
typedef struct qv_product_kernel {
    unsigned dtypes;
    int depth_step;    /* k must be a multiple of it */
    bool shares_depth; /* it can use a product's `arrivals` */
    qv_status (*run)(qv_call *call, const qv_scaled_product *product);
    /* Optional: whether it had better gather `auto`'s outliers itself, from pack flags. */
    bool (*gathers)(const qv_gpu *gpu, const qv_scaled_product *product);
} qv_product_kernel;

/* A float product fused with its activation, or with the activation's gradient. */
typedef struct qv_dense_kernel {
    bool (*takes)(const qv_gpu *gpu, const qv_gemm *gemm, qv_activation activation,
                  qv_hopper_plan *plan);
    cudaError_t (*forward)(const qv_gpu *gpu, const qv_gemm *gemm, const qv_hopper_plan *plan,
                           const qv_layer_output *output);
    cudaError_t (*backward)(const qv_gpu *gpu, const qv_gemm *gemm, const qv_hopper_plan *plan,
                            const qv_activation_gradient *output, float *slab_sums);
} qv_dense_kernel;

/* Attention for sequences of several queries. */
typedef struct qv_prompt_kernel {
    int block_rows;
    cudaError_t (*launch)(const qv_gpu *gpu, const qv_prompt_job *job);
} qv_prompt_kernel;

typedef struct qv_attention_kernels {
    unsigned dtypes;               /* that the tensor cores take */
    qv_prompt_kernel small, large; /* by their blocks */
    cudaError_t (*backward)(const qv_gpu *gpu, const qv_attention_backward_job *job);
} qv_attention_kernels;

typedef cudaError_t (*qv_grouped_kernel)(const qv_gpu *gpu, const qv_grouped_job *job);

/* The grouped product in tiles, by what x is. */
typedef struct qv_grouped_kernels {
    qv_grouped_kernel floats, codes;
} qv_grouped_kernels;

typedef struct qv_kernel_set {
    qv_loaded_code needs;
    const struct qv_kernel_set *older;    /* for a build that lacks that code */
    qv_weight_only_kernel weight_only[4]; /* the fastest first; ends with most_rows 0 */
    int64_t weight_only_rows;             /* up to here, those beat quantizing x */
    int64_t weight_only_products;         /* and for any rows, up to this m n k */
    int64_t rotated_few_rows;             /* up to here, that kernel beats `product` */
    int64_t small_weight_rows; /* but from here on, not on a small weight; 0: there too */
    qv_product_kernel product;
    qv_grouped_kernels grouped;
    qv_attention_kernels attention;
    bool prefers_own_igemm;       /* to cuBLASLt's, for a bare int8 product */
    bool narrows_bf16;            /* to f16, in a float product of our own */
    const qv_dense_kernel *dense; /* NULL: cuBLASLt and a pass */
} qv_kernel_set;

typedef struct qv_generation {
    int arch;             /* its first compute capability, as 86 */
    int max_shared_bytes; /* of one block */
    bool overlaps_launches;
    int64_t workspace_bytes; /* what cuBLASLt asks for */
    const qv_kernel_set *kernels;
} qv_generation;

/* The generation of a GPU, or the one that it is held to by `cap` (0: none). */
const qv_generation *qv_find_generation(int capability, int cap);

/* The generation's kernels, or the newest older ones that the loaded code has. */
const qv_kernel_set *qv_runnable_kernels(const qv_generation *generation, qv_loaded_code code);

#endif
