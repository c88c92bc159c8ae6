/* NF4 and FP4, which differ only in their tables. */
#include "weights/format.h"

enum { CODES, SCALES, NESTED_SCALES, NESTED_OFFSET };
enum { PLAIN_PART_COUNT = NESTED_SCALES };

qv_fourbit_weight qv_fourbit_weight_of(const qv_bound_weight *weight) {
    void *const *parts = weight->parts;
    return (qv_fourbit_weight){.format =
                                   weight->format == &qv_nf4_format ? QV_FORMAT_NF4 : QV_FORMAT_FP4,
                               .n = weight->n,
                               .k = weight->k,
                               .block_size = weight->block_size,
                               .codes = parts[CODES],
                               .scales = parts[weight->nested ? NESTED_SCALES : SCALES],
                               .scale_codes = weight->nested ? parts[SCALES] : NULL,
                               .offset = weight->nested ? parts[NESTED_OFFSET] : NULL};
}

static qv_status encode(qv_operation *op, const qv_encoding *job) {
    const qv_fourbit_encode_args args = {qv_fourbit_weight_of(&job->weight),
                                         qv_fourbit_weight_of(&job->previous), job->dtype,
                                         job->matrix, job->seed};
    return QV_DISPATCH(op, fourbit_encode, &args);
}

static qv_status decode(qv_operation *op, const qv_decoding *job) {
    const qv_fourbit_decode_args args = {qv_fourbit_weight_of(&job->weight), job->rows,
                                         job->indices, job->dtype, job->matrix};
    return QV_DISPATCH(op, fourbit_decode, &args);
}

static qv_status forward(qv_operation *op, const qv_forward *job) {
    const qv_layer *layer = &job->layer;
    const qv_fourbit_linear_args args = {.weight = qv_fourbit_weight_of(&layer->weight),
                                         .dtype = layer->dtype,
                                         .m = layer->m,
                                         .mode = layer->int8.mode,
                                         .x = job->x,
                                         .output = job->output,
                                         .norm = job->norm,
                                         .residual = job->residual};
    return QV_DISPATCH(op, fourbit_linear, &args);
}

static qv_status backward(qv_operation *op, const qv_backward *job) {
    const qv_layer *layer = &job->layer;
    const qv_fourbit_backward_input_args args = {.weight = qv_fourbit_weight_of(&layer->weight),
                                                 .dtype = layer->dtype,
                                                 .m = layer->m,
                                                 .backward = layer->int8.backward,
                                                 .grad_z = job->grad_z,
                                                 .grad_x = qv_place_for_gradient(op, job)};
    QV_TRY(QV_DISPATCH(op, fourbit_backward_input, &args));
    return qv_pass_gradient_on(op, job, args.grad_x);
}

static const qv_part_info parts[] = {{"codes", "weight", QV_U8, QV_PER_PAIR},
                                     {"scales", "weight.absmax", QV_F32, QV_PER_BLOCK}};

static const qv_part_info nested_parts[QV_MAX_WEIGHT_PARTS] = {
    {"codes", "weight", QV_U8, QV_PER_PAIR},
    {"scales", "weight.absmax", QV_U8, QV_PER_BLOCK},
    {"nested_scales", "weight.nested_absmax", QV_F32, QV_PER_RUN_OF_BLOCKS},
    {"nested_offset", NULL, QV_F32, QV_PER_WEIGHT}};

#define FOURBIT_RULES(format_name)                                                                 \
    {{.name = (format_name),                                                                       \
      .group_size = 1,                                                                             \
      .part_count = PLAIN_PART_COUNT,                                                              \
      .parts = parts,                                                                              \
      .has_weight_only = true,                                                                     \
      .block_size = 64,                                                                            \
      .nested_parts = nested_parts,                                                                \
      .state_key = "weight.quant_state.bitsandbytes__" format_name,                                \
      .table_key = "weight.quant_map",                                                             \
      .nested_table_key = "weight.nested_quant_map"},                                              \
     encode,                                                                                       \
     decode,                                                                                       \
     forward,                                                                                      \
     backward,                                                                                     \
     true}

const qv_format_rules qv_nf4_format = FOURBIT_RULES("nf4");
const qv_format_rules qv_fp4_format = FOURBIT_RULES("fp4");
