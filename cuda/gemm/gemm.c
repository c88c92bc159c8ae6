/* cuBLASLt is column-major, so it computes c^T = b^T a^T: its A is our b, and its B our a. */
#include "gemm/gemm.h"

#include <pthread.h>
#include <string.h>

#include "gemm/cublaslt.h"
#include "kernels/mma/launchers.h"

/* Before this version, cuBLASLt's int8 products in plain order can be wrong (NVIDIA's CUB-8874). */
#define FIRST_RIGHT_IGEMM_VERSION 130002
#define MAX_CANDIDATES 8
#define PLAN_SLOTS 2048
#define MAX_TILED_LINES (INT64_C(1) << 24) /* well within our kernels' 32-bit coordinates */

/* All that the choice of an algorithm depends on. It has no padding, so it compares as bytes. */
typedef struct plan_key {
    int64_t m, n, k, pitches[3];
    uint32_t alignments[3];
    int32_t device, workspace_bytes, dtype, compute_type, a_transposed, b_transposed, has_bias,
        heuristic;
    int32_t used;
} plan_key;

typedef struct plan {
    plan_key key;
    bool found;
    qv_lt_candidate candidate;
} plan;

/* A plan that is pushed out is simply made again, and comes out the same. */
static plan plans[PLAN_SLOTS];
static pthread_mutex_t plans_lock = PTHREAD_MUTEX_INITIALIZER;

/* Made for each product, as the bias pointer is part of them. */
typedef struct descriptors {
    const qv_cublaslt *lt;
    qv_lt_device device;
    void *operation, *layouts[3];
} descriptors;

static uint32_t alignment_of(const void *pointer, int64_t pitch_bytes) {
    const uintptr_t bits = (uintptr_t)pointer | (uintptr_t)pitch_bytes | 16;
    return (uint32_t)(bits & -bits);
}

static plan_key key_of(const qv_cuda_session *session, const qv_gemm *gemm, int heuristic,
                       bool allow_tf32) {
    const bool integer = gemm->dtype == QV_I8;
    const int64_t bytes = dtype_bytes(gemm->dtype);
    const int float_compute =
        allow_tf32 && gemm->dtype == QV_F32 ? LT_COMPUTE_32F_FAST_TF32 : LT_COMPUTE_32F;
    return (plan_key){
        .m = gemm->m,
        .n = gemm->n,
        .k = gemm->k,
        .pitches = {gemm->b_pitch, gemm->a_pitch, gemm->c_pitch},
        .alignments = {alignment_of(gemm->b, gemm->b_pitch * bytes),
                       alignment_of(gemm->a, gemm->a_pitch * bytes),
                       alignment_of(gemm->c, gemm->c_pitch * (integer ? 4 : bytes) |
                                                 (int64_t)(uintptr_t)gemm->bias)},
        .device = session->gpu.device,
        .workspace_bytes = (int32_t)session->generation->workspace_bytes,
        .dtype = (int32_t)gemm->dtype,
        .compute_type = integer ? LT_COMPUTE_32I : float_compute,
        .a_transposed = gemm->a_transposed,
        .b_transposed = gemm->b_transposed,
        .has_bias = gemm->bias != NULL,
        .heuristic = heuristic < 0 ? 0 : heuristic,
        .used = 1,
    };
}

static plan *slot_of(const plan_key *key) {
    uint64_t words[sizeof *key / sizeof(uint64_t)];
    uint64_t hash = 0;
    memcpy(words, key, sizeof words);
    for (size_t i = 0; i < sizeof words / sizeof words[0]; i++) {
        hash = (hash ^ words[i]) * UINT64_C(0x9e3779b97f4a7c15);
        hash ^= hash >> 32;
    }
    return &plans[hash % PLAN_SLOTS];
}

static int describe(descriptors *d, const plan_key *key, const void *bias) {
    static const cudaDataType types[] = {
        [QV_F32] = CUDA_R_32F, [QV_F16] = CUDA_R_16F, [QV_BF16] = CUDA_R_16BF, [QV_I8] = CUDA_R_8I};
    const bool integer = key->dtype == QV_I8;
    const cudaDataType type = types[key->dtype];
    const int32_t epilogue = LT_EPILOGUE_BIAS;
    const qv_cublaslt *lt = d->lt;
    int status =
        lt->create_operation(&d->operation, key->compute_type, integer ? CUDA_R_32I : CUDA_R_32F);
    if (!status)
        status =
            lt->set_operation(d->operation, LT_DESC_TRANSA, &key->b_transposed, sizeof(int32_t));
    if (!status)
        status =
            lt->set_operation(d->operation, LT_DESC_TRANSB, &key->a_transposed, sizeof(int32_t));
    if (!status && bias)
        status = lt->set_operation(d->operation, LT_DESC_EPILOGUE, &epilogue, sizeof epilogue);
    if (!status && bias)
        status =
            lt->set_operation(d->operation, LT_DESC_BIAS_POINTER, (const void *)&bias, sizeof bias);
    const int64_t extents[3][2] = {
        {key->b_transposed ? key->k : key->n, key->b_transposed ? key->n : key->k},
        {key->a_transposed ? key->m : key->k, key->a_transposed ? key->k : key->m},
        {key->n, key->m},
    };
    for (int i = 0; i < 3 && !status; i++) {
        status =
            lt->create_layout(&d->layouts[i], i == 2 && integer ? CUDA_R_32I : type,
                              (uint64_t)extents[i][0], (uint64_t)extents[i][1], key->pitches[i]);
    }
    return status;
}

static void discard(descriptors *d) {
    if (d->operation) d->lt->destroy_operation(d->operation);
    for (int i = 0; i < 3; i++) {
        if (d->layouts[i]) d->lt->destroy_layout(d->layouts[i]);
    }
}

static int state_preferences(const qv_cublaslt *lt, void *preference, const plan_key *key) {
    const uint64_t workspace = (uint64_t)key->workspace_bytes;
    const uint32_t reduction = LT_REDUCTION_IN_COMPUTE_TYPE; /* never 16-bit partial sums */
    int status =
        lt->set_preference(preference, LT_PREF_MAX_WORKSPACE_BYTES, &workspace, sizeof workspace);
    if (!status)
        status = lt->set_preference(preference, LT_PREF_REDUCTION_SCHEME_MASK, &reduction,
                                    sizeof reduction);
    for (int i = 0; i < 4 && !status; i++) {
        status = lt->set_preference(preference, LT_PREF_MIN_ALIGNMENT_A_BYTES + i,
                                    &key->alignments[i < 3 ? i : 2], sizeof(uint32_t));
    }
    return status;
}

static int make_plan(const descriptors *d, plan *made) {
    void *preference = NULL;
    qv_lt_candidate candidates[MAX_CANDIDATES];
    int found = 0;
    int status = d->lt->create_preference(&preference);
    if (!status) status = state_preferences(d->lt, preference, &made->key);
    if (!status) {
        status = qv_cublaslt_candidates(d->lt, d->device, d->operation, d->layouts, preference,
                                        made->key.heuristic + 1, candidates, &found);
        if (status) found = 0;
        /* These only mean that it has no kernel for this product. */
        if (status == LT_NOT_SUPPORTED || status == LT_INVALID_VALUE) status = LT_SUCCESS;
    }
    if (preference) d->lt->destroy_preference(preference);
    made->found = found > 0 && candidates[found - 1].state == LT_SUCCESS;
    if (made->found) made->candidate = candidates[found - 1];
    return status;
}

static qv_status find_plan(qv_call *call, descriptors *d, const qv_gemm *gemm, plan *wanted) {
    plan *slot = slot_of(&wanted->key);
    pthread_mutex_lock(&plans_lock);
    const bool cached = memcmp(&slot->key, &wanted->key, sizeof slot->key) == 0;
    if (cached) *wanted = *slot;
    pthread_mutex_unlock(&plans_lock);
    if (cached && (call->sizing || !wanted->found)) return QV_OK;
    QV_TRY(qv_cublaslt_check(call, describe(d, &wanted->key, gemm->bias), "describing a product"));
    if (cached) return QV_OK;
    QV_TRY(qv_cublaslt_check(call, make_plan(d, wanted), "planning a product"));
    pthread_mutex_lock(&plans_lock);
    *slot = *wanted;
    pthread_mutex_unlock(&plans_lock);
    return QV_OK;
}

static bool fits_own_igemm(const qv_gemm *gemm) {
    return gemm->dtype == QV_I8 && !gemm->a_transposed && gemm->b_transposed &&
           gemm->k % QV_MMA_DEPTH_STEP == 0 &&
           qv_fits_tiled_kernels(gemm->m, gemm->n, gemm->k,
                                 (qv_code_rows){gemm->a, gemm->a_pitch, NULL},
                                 (qv_code_rows){gemm->b, gemm->b_pitch, NULL});
}

static qv_status run_own_kernel(qv_call *call, const qv_gemm *gemm) {
    if (fits_own_igemm(gemm)) {
        QV_LAUNCH(call, qv_launch_integer_gemm, gemm);
    } else {
        QV_LAUNCH(call, qv_launch_plain_gemm, gemm);
    }
    return QV_OK;
}

static bool fits_narrowed_gemm(const qv_gemm *gemm) {
    return gemm->dtype == QV_BF16 && gemm->k > 0 && max64(gemm->m, gemm->n) <= MAX_TILED_LINES;
}

/* Describes an operand of `lines` rows of a or columns of b, and finds their units. */
static qv_status find_units(qv_call *call, int64_t lines, int64_t k, bool stored_along_depth,
                            qv_stored_matrix *matrix, float **units) {
    matrix->rows = stored_along_depth ? lines : k;
    matrix->columns = stored_along_depth ? k : lines;
    *units = qv_scratch(call, lines, sizeof(float));
    if (stored_along_depth) {
        QV_LAUNCH(call, qv_launch_narrow_rows, matrix, *units, NULL);
    } else {
        QV_LAUNCH(call, qv_launch_column_units, matrix, *units);
    }
    return QV_OK;
}

static qv_status run_narrowed_gemm(qv_call *call, const qv_gemm *gemm) {
    const size_t mark = call->scratch_used;
    qv_narrowed_gemm job = {.gemm = *gemm,
                            .a = {.data = gemm->a, .pitch = gemm->a_pitch},
                            .b = {.data = gemm->b, .pitch = gemm->b_pitch}};
    QV_TRY(find_units(call, gemm->m, gemm->k, !gemm->a_transposed, &job.a, &job.a_units));
    QV_TRY(find_units(call, gemm->n, gemm->k, gemm->b_transposed, &job.b, &job.b_units));
    call->scratch_used = mark;
    QV_LAUNCH(call, qv_launch_narrowed_gemm, &job);
    return QV_OK;
}

static qv_status run_plan(qv_call *call, const descriptors *d, const qv_gemm *gemm,
                          const plan *chosen) {
    if (!chosen->found) return run_own_kernel(call, gemm);
    const size_t mark = call->scratch_used;
    const size_t bytes = chosen->candidate.workspace_bytes;
    void *workspace = qv_scratch(call, (int64_t)bytes, 1);
    call->scratch_used = mark;
    if (call->sizing) return QV_OK;
    const float one = 1.0f;
    const int32_t integer_one = 1;
    const int32_t zero = 0; /* in either type */
    const void *alpha = gemm->dtype == QV_I8 ? (const void *)&integer_one : (const void *)&one;
    const int status = d->lt->matmul(d->device.handle, d->operation, alpha, gemm->b, d->layouts[0],
                                     gemm->a, d->layouts[1], &zero, gemm->c, d->layouts[2], gemm->c,
                                     d->layouts[2], &chosen->candidate.algorithm,
                                     bytes ? workspace : NULL, bytes, (cudaStream_t)call->stream);
    /* Some limits, such as those of a grid, show only now. */
    return status == LT_NOT_SUPPORTED ? run_own_kernel(call, gemm)
                                      : qv_cublaslt_check(call, status, "a matrix product");
}

static bool cublaslt_takes(const plan_key *key) {
    /* Some of its kernels hold a pitch in bytes as an int32 (NVIDIA's CUB-9572). */
    const int64_t bytes = dtype_bytes((qv_dtype)key->dtype);
    const int64_t widest = max64(max64(key->pitches[0], key->pitches[1]) * bytes,
                                 key->pitches[2] * (key->dtype == QV_I8 ? 4 : bytes));
    const int64_t longest = max64(key->m, max64(key->n, key->k));
    if (key->k == 0 || max64(longest, widest) > INT32_MAX) return false;
    return key->dtype != QV_I8 || (key->k % 4 == 0 && key->n % 4 == 0 && key->pitches[2] % 4 == 0 &&
                                   key->alignments[0] >= 4 && key->alignments[1] >= 4);
}

qv_status qv_cuda_gemm(qv_call *call, const qv_gemm *gemm, int heuristic, bool allow_tf32) {
    if (gemm->m == 0 || gemm->n == 0) return QV_OK;
    if (qv_cuda_kernels(call)->prefers_own_igemm && fits_own_igemm(gemm))
        return run_own_kernel(call, gemm);
    if (qv_cuda_kernels(call)->narrows_bf16 && fits_narrowed_gemm(gemm))
        return run_narrowed_gemm(call, gemm);
    plan chosen = {.key = key_of(qv_cuda_session_of(call), gemm, heuristic, allow_tf32)};
    descriptors d = {0};
    qv_status status = QV_OK;
    if (cublaslt_takes(&chosen.key)) {
        QV_TRY(qv_cublaslt_open(call, &d.lt, &d.device));
        if (gemm->dtype != QV_I8 || d.lt->version() >= FIRST_RIGHT_IGEMM_VERSION)
            status = find_plan(call, &d, gemm, &chosen);
    }
    if (status == QV_OK) status = run_plan(call, &d, gemm, &chosen);
    discard(&d);
    return status;
}
