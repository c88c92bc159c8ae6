/* The part of cuBLASLt that Quaver calls, found at run time. Declared here, from its manual, so
 * that building needs no cuBLAS. The interface is the same in versions 12 and 13. */
#ifndef QV_CUDA_GEMM_CUBLASLT_H
#define QV_CUDA_GEMM_CUBLASLT_H

#include <library_types.h>

#include "runtime/session.h"

enum {
    LT_SUCCESS = 0,
    LT_ALLOC_FAILED = 3,
    LT_INVALID_VALUE = 7,
    LT_NOT_SUPPORTED = 15,

    LT_COMPUTE_32F = 68,
    LT_COMPUTE_32I = 72,
    LT_COMPUTE_32F_FAST_TF32 = 77,

    LT_DESC_TRANSA = 3,
    LT_DESC_TRANSB = 4,
    LT_DESC_EPILOGUE = 7,
    LT_DESC_BIAS_POINTER = 8,
    LT_EPILOGUE_BIAS = 4,

    LT_PREF_MAX_WORKSPACE_BYTES = 1,
    LT_PREF_REDUCTION_SCHEME_MASK = 3,
    LT_PREF_MIN_ALIGNMENT_A_BYTES = 5, /* then B, C and D */
    LT_REDUCTION_IN_COMPUTE_TYPE = 2
};

typedef struct qv_lt_algorithm {
    uint64_t opaque[8];
} qv_lt_algorithm;

typedef struct qv_lt_candidate {
    qv_lt_algorithm algorithm;
    size_t workspace_bytes;
    int state;
    float waves;
    int reserved[4];
} qv_lt_candidate;

typedef struct qv_cublaslt {
    size_t (*version)(void); /* 13.0.2 is 130002. The rest return a cublasStatus_t. */
    int (*create)(void **handle);
    int (*create_operation)(void **operation, int compute_type, cudaDataType scale_type);
    int (*set_operation)(void *operation, int attribute, const void *value, size_t bytes);
    int (*destroy_operation)(void *operation);
    int (*create_layout)(void **layout, cudaDataType type, uint64_t rows, uint64_t columns,
                         int64_t pitch);
    int (*destroy_layout)(void *layout);
    int (*create_preference)(void **preference);
    int (*set_preference)(void *preference, int attribute, const void *value, size_t bytes);
    int (*destroy_preference)(void *preference);
    int (*get_candidates)(void *handle, void *operation, void *a, void *b, void *c, void *d,
                          void *preference, int wanted, qv_lt_candidate *candidates, int *found);
    /* NULL before 13.3 */
    int (*get_candidates_for_stream)(void *handle, void *operation, void *a, void *b, void *c,
                                     void *d, void *preference, int wanted,
                                     qv_lt_candidate *candidates, int *found, cudaStream_t stream);
    int (*matmul)(void *handle, void *operation, const void *alpha, const void *a, void *a_layout,
                  const void *b, void *b_layout, const void *beta, const void *c, void *c_layout,
                  void *d, void *d_layout, const qv_lt_algorithm *algorithm, void *workspace,
                  size_t workspace_bytes, cudaStream_t stream);
} qv_cublaslt;

/* What all threads share for one device. */
typedef struct qv_lt_device {
    void *handle;
    cudaStream_t planning_stream; /* nothing is ever queued on it */
} qv_lt_device;

qv_status qv_cublaslt_open(qv_call *call, const qv_cublaslt **library, qv_lt_device *device);

/* Its best algorithms for a product with the layouts of A, B and C. Safe during a capture. */
int qv_cublaslt_candidates(const qv_cublaslt *lt, qv_lt_device device, void *operation,
                           void *const layouts[3], void *preference, int wanted,
                           qv_lt_candidate *candidates, int *found);

qv_status qv_cublaslt_check(qv_call *call, int status, const char *action);

#endif
