#include "models/loading/parameters.h"

static qv_dtype activation_dtype(const qv_model *model) {
    if (!qv_on_gpu(model->device)) return QV_F32;
    if (model->format == QV_FLOAT) return model->config.dtype;
    return model->config.dtype == QV_F16 ? QV_F16 : QV_BF16;
}

static qv_dtype cache_dtype(const qv_model *model, qv_dtype activations) {
#ifdef __wasm__
    const bool converts_quickly = false; /* it has no instruction for f16 */
#else
    const bool converts_quickly = true;
#endif
    return converts_quickly && activations == QV_F32 && model->format != QV_FLOAT ? QV_F16
                                                                                  : activations;
}

/* A 4-bit model's embedding and head would be most of it as f32, so they stay as they are stored.
 */
static qv_dtype float_dtype(const qv_model *model, const qv_parameter *parameter, qv_dtype stored) {
    if (parameter->kind == QV_PARAMETER_VECTOR) return QV_F32;
    const bool is_large =
        parameter->kind == QV_PARAMETER_TABLE || parameter->view == &model->head.weight;
    return is_large && qv_is_fourbit(model->format) ? stored : activation_dtype(model);
}

static qv_status create_weight(qv_context *context, const qv_model *model, qv_parameter *parameter,
                               qv_dtype stored) {
    if (parameter->format != QV_FLOAT) {
        qv_weight_spec spec =
            qv_weight_spec_of((qv_format)parameter->format, parameter->n, parameter->k);
        spec.dtype = model->config.dtype;
        return qv_create_weight_on(context, model->device, &spec, &parameter->weight);
    }
    qv_tensor *matrix;
    QV_TRY(qv_create_uninitialized(context, model->device, float_dtype(model, parameter, stored), 2,
                                   (int64_t[]){parameter->n, parameter->k}, &matrix));
    const qv_status status = qv_borrow_float_weight(matrix, &parameter->weight);
    qv_tensor_destroy(matrix);
    return status;
}

static qv_status encode_rows(qv_context *context, const qv_tensor *rows, const qv_weight *weight) {
    qv_quantize_into_options options = qv_quantize_into_defaults();
    options.keep_small_changes = true; /* the checkpoint may hold a merged adapter */
    const qv_device device = weight->parts[0]->device;
    if (!qv_on_gpu(device)) return qv_weight_quantize_into(context, rows, NULL, &options, weight);
    qv_tensor *uploaded;
    QV_TRY(
        qv_create_uninitialized(context, device, rows->dtype, rows->rank, rows->shape, &uploaded));
    qv_status status = qv_tensor_copy(context, rows, uploaded);
    if (status == QV_OK)
        status = qv_weight_quantize_into(context, uploaded, NULL, &options, weight);
    qv_tensor_destroy(uploaded);
    return status;
}

qv_status qv_store_rows(qv_context *context, qv_model *model, const qv_destination *destination,
                        qv_dtype dtype, const void *rows) {
    qv_parameter *parameter = destination->parameter;
    qv_weight *target;
    if (!parameter->weight) QV_TRY(create_weight(context, model, parameter, dtype));
    QV_TRY(
        qv_weight_view_rows(parameter->weight, destination->first_row, destination->rows, &target));
    qv_tensor *part = target->parts[destination->part], *source = NULL;
    const int64_t matrix[] = {target->n, target->k};
    qv_status status =
        destination->encodes
            ? qv_borrow_host(rows, dtype, 2, matrix, NULL, NULL, &source)
            : qv_borrow_host(rows, dtype, part->rank, part->shape, NULL, NULL, &source);
    if (status == QV_OK)
        status = destination->encodes ? encode_rows(context, source, target)
                                      : qv_tensor_copy(context, source, part);
    qv_tensor_destroy(source);
    qv_int8_weight_destroy(target);
    return status;
}

static void fill_view(const qv_parameter *parameter) {
    const qv_weight *weight = parameter->weight;
    if (parameter->kind == QV_PARAMETER_VECTOR) {
        *(const void **)parameter->view = weight->parts[0]->data;
        return;
    }
    *(qv_bound_weight *)parameter->view = qv_bind_packed(weight);
}

qv_status qv_complete_model(qv_context *context, qv_model *model) {
    const qv_model_config *config = &model->config;
    for (size_t i = 0; i < model->parameter_count; i++)
        if (model->parameters[i].weight) fill_view(&model->parameters[i]);
    if (config->tied) model->head = model->tokens;
    const qv_dtype dtype = activation_dtype(model);
    model->rules = (qv_block_rules){.dtype = dtype,
                                    .cache_dtype = cache_dtype(model, dtype),
                                    .vector_dtype = QV_F32,
                                    .width = config->width,
                                    .hidden = config->hidden,
                                    .top_k = config->top_k,
                                    .normalizes_routing = config->normalizes_routing,
                                    .heads = config->heads,
                                    .kv_heads = config->kv_heads,
                                    .head_size = config->head_size,
                                    .epsilon = config->epsilon,
                                    .activation = config->activation,
                                    .int8 = config->int8,
                                    .rope_factor = config->rope_factor};
    if (config->is_decoder) {
        const int64_t pairs = config->head_size / 2;
        QV_TRY(qv_create_uninitialized(context, model->device, QV_F32, 1, &pairs,
                                       &model->frequencies));
        QV_TRY(qv_tensor_write(context, config->frequencies, qv_packed_bytes(model->frequencies),
                               model->frequencies));
        model->rules.frequencies = model->frequencies->data;
    }
    return qv_context_synchronize(context);
}
