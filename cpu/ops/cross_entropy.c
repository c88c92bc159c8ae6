/* The cross-entropy loss, with its gradient. */
#include <math.h>

#include "kernels/activation.h"
#include "kernels/rows.h"
#include "ops/fill.h"
#include "ops/spans.h"

typedef struct loss_job {
    const qv_cpu_kernels *kernels;
    const qv_cross_entropy_args *args;
    float grad_factor;
    float *losses;
} loss_job;

static float row_loss(const loss_job *job, int64_t row) {
    const qv_cross_entropy_args *args = job->args;
    const int32_t target = args->targets[row];
    const int64_t first = row * args->classes;
    void *grad = args->grad_logits ? qv_element(args->grad_logits, args->dtype, first) : NULL;
    const bool ignored = target == args->ignore_index;
    if (ignored || target < 0 || target >= args->classes) {
        if (grad) qv_fill_zero_or_nan(grad, args->dtype, args->classes, !ignored);
        return ignored ? 0.0f : NAN;
    }
    const qv_activation_kernels *kernels = job->kernels->activation;
    const void *logits = qv_element(args->logits, args->dtype, first);
    const qv_softmax softmax = kernels->softmax(args->dtype, logits, args->classes);
    float chosen;
    job->kernels->rows->convert(args->dtype, qv_element(logits, args->dtype, target), 1, QV_F32,
                                &chosen);
    if (grad)
        kernels->softmax_gradient(args->dtype, logits, args->classes, softmax, target,
                                  job->grad_factor, grad);
    return (float)(log(softmax.sum) + ((double)softmax.largest - chosen));
}

static void loss_rows(const void *shared, int32_t worker, int64_t begin, int64_t end) {
    const loss_job *job = shared;
    (void)worker;
    for (int64_t row = begin; row < end; row++) job->losses[row] = row_loss(job, row);
}

static void find_losses(const qv_call *call, const qv_cross_entropy_args *args, float grad_factor,
                        float *losses) {
    const loss_job job = {qv_kernels(call), args, grad_factor, losses};
    qv_parallel(call, args->rows, 6 * args->classes, loss_rows, &job);
}

qv_status qv_cpu_row_losses(qv_call *call, const qv_cross_entropy_args *args) {
    find_losses(call, args, args->grad_scale, args->loss);
    return QV_OK;
}

qv_status qv_cpu_cross_entropy(qv_call *call, const qv_cross_entropy_args *args) {
    float *losses = qv_scratch(call, args->rows, sizeof *losses);
    if (call->sizing) return QV_OK;
    double counted = 0.0, total = 0.0;
    for (int64_t row = 0; row < args->rows; row++)
        counted += args->targets[row] != args->ignore_index;
    find_losses(call, args, (float)(args->grad_scale / fmax(counted, 1.0)), losses);
    for (int64_t row = 0; row < args->rows; row++) total += losses[row];
    *args->loss = counted > 0.0 ? (float)(total / counted) : NAN;
    return QV_OK;
}
