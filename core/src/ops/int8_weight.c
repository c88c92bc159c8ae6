#include <stdlib.h>

#include "ops/layer.h"

qv_status qv_int8_weight_borrow(const qv_tensor *codes, const qv_tensor *scales,
                                qv_int8_weight **weight) {
    QV_TRY(qv_require("weight", (const void *)weight));
    QV_TRY(qv_expect("codes", codes, QV_ONLY_I8, qv_matrix(QV_ANY, QV_ANY)));
    QV_TRY(qv_expect("scales", scales, QV_ONLY_F32, qv_vector(codes->shape[0])));
    if (!qv_computed_together(codes->device, scales->device))
        return QV_FAIL(QV_ERROR_DEVICE, "scales is on %s; expected %s, where codes is",
                       qv_device_text(scales->device).chars, qv_device_text(codes->device).chars);
    qv_int8_weight *made = malloc(sizeof *made);
    if (!made) return QV_FAIL(QV_ERROR_MEMORY, "no memory for a weight handle");
    *made = (qv_int8_weight){qv_retain(codes), qv_retain(scales)};
    *weight = made;
    return QV_OK;
}

/* Whatever its outcome, the caller destroys the tensors that it made. */
static qv_status quantize_into_new(qv_context *context, const qv_tensor *matrix, qv_tensor **codes,
                                   qv_tensor **scales) {
    const qv_device device = qv_compute_device(matrix->device);
    QV_TRY(qv_create_uninitialized(context, device, QV_I8, 2, matrix->shape, codes));
    QV_TRY(qv_create_uninitialized(context, device, QV_F32, 1, matrix->shape, scales));
    return qv_int8_quantize_rows(context, matrix, NULL, *codes, *scales, NULL);
}

qv_status qv_int8_weight_quantize(qv_context *context, const qv_tensor *matrix,
                                  qv_int8_weight **weight) {
    QV_TRY(qv_require("context", context));
    QV_TRY(qv_require("weight", (const void *)weight));
    QV_TRY(qv_expect("matrix", matrix, QV_ANY_FLOAT, qv_matrix(QV_ANY, QV_ANY)));
    QV_TRY(qv_check_reach(context, "matrix", matrix->device));
    qv_tensor *codes = NULL;
    qv_tensor *scales = NULL;
    qv_status status = quantize_into_new(context, matrix, &codes, &scales);
    if (status == QV_OK) status = qv_int8_weight_borrow(codes, scales, weight);
    qv_tensor_destroy(codes);
    qv_tensor_destroy(scales);
    return status;
}

void qv_int8_weight_destroy(qv_int8_weight *weight) {
    if (!weight) return;
    qv_tensor_destroy(weight->codes);
    qv_tensor_destroy(weight->scales);
    free(weight);
}

qv_status qv_int8_weight_describe(const qv_int8_weight *weight, qv_int8_weight_info *info) {
    QV_TRY(qv_require("weight", weight));
    const qv_int8_weight_info full = {
        .out_features = weight->codes->shape[0],
        .in_features = weight->codes->shape[1],
        .device = weight->codes->device,
        .bytes = qv_packed_bytes(weight->codes) + qv_packed_bytes(weight->scales),
    };
    return qv_write_struct("info", info, &full, sizeof full);
}

typedef struct export_args {
    const qv_int8_weight *weight;
    const qv_tensor *codes, *scales;
} export_args;

static qv_status run_export(qv_operation *op, const void *args) {
    const export_args *to = args;
    QV_TRY(qv_copy_elements(op, to->codes, qv_elements_of(to->weight->codes),
                            qv_elements_of(to->codes)));
    return qv_copy_elements(op, to->scales, qv_elements_of(to->weight->scales),
                            qv_elements_of(to->scales));
}

qv_status qv_int8_weight_export(qv_context *context, const qv_int8_weight *weight, qv_tensor *codes,
                                qv_tensor *scales) {
    qv_operation op;
    QV_TRY(qv_begin(&op, context));
    QV_TRY(qv_require("weight", weight));
    QV_TRY(qv_bind_local(&op, "weight", weight->codes, QV_READ, NULL));
    QV_TRY(qv_bind_local(&op, "weight", weight->scales, QV_READ, NULL));
    QV_TRY(qv_output(&op, "codes", codes, QV_ONLY_I8, qv_shape_of(weight->codes), NULL));
    QV_TRY(qv_output(&op, "scales", scales, QV_ONLY_F32, qv_shape_of(weight->scales), NULL));
    return qv_run(&op, run_export, &(export_args){weight, codes, scales});
}

qv_status qv_int8_weight_dequantize(qv_context *context, const qv_int8_weight *weight,
                                    qv_tensor *matrix) {
    QV_TRY(qv_require("weight", weight));
    return qv_dequantize_rows_named(context, "weight", weight->codes, weight->scales, "matrix",
                                    matrix);
}
