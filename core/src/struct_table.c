/* Every struct that an op takes, described for the bindings. */
#include "errors.h"
#include "options.h"

/* A field's kind follows from its C type, so the two can't disagree. */
/* clang-format off */
#define KIND_OF(member)                                                                            \
    _Generic(member,                                                                               \
        bool: QV_FIELD_BOOL, int32_t: QV_FIELD_I32, int64_t: QV_FIELD_I64, uint64_t: QV_FIELD_U64, \
        float: QV_FIELD_F32, double: QV_FIELD_F64,                                                 \
        const qv_tensor *: QV_FIELD_INPUT, qv_tensor *: QV_FIELD_OUTPUT,                           \
        const qv_weight *: QV_FIELD_WEIGHT)
#define FIELD(type, name) {#name, KIND_OF(((type *)0)->name), offsetof(type, name), NULL, NULL}
#define CHOICE(type, name, choices) {#name, QV_FIELD_ENUM, offsetof(type, name), choices, NULL}
#define NESTED(type, name, info) {#name, QV_FIELD_OPTIONS, offsetof(type, name), NULL, &(info)}
/* clang-format on */

#define DESCRIBE(info, type, defaults, ...)                                                        \
    static void info##_fill(void *value) {                                                         \
        *(type *)value = defaults;                                                                 \
    }                                                                                              \
    static const qv_field_info info##_fields[] = {__VA_ARGS__};                                    \
    const qv_struct_info info = {#type, sizeof(type), info##_fill, QV_COUNT_OF(info##_fields),     \
                                 info##_fields}

/* clang-format off */
DESCRIBE(qv_activation_options_info, qv_activation_options, qv_activation_defaults(),
    CHOICE(qv_activation_options, activation, qv_activation_names));

DESCRIBE(qv_dense_options_info, qv_dense_options, qv_dense_defaults(),
    CHOICE(qv_dense_options, activation, qv_activation_names),
    FIELD(qv_dense_options, heuristic),
    FIELD(qv_dense_options, allow_tf32));

DESCRIBE(qv_int8_options_info, qv_int8_options, qv_int8_defaults(),
    FIELD(qv_int8_options, threshold),
    CHOICE(qv_int8_options, mode, qv_int8_mode_names),
    CHOICE(qv_int8_options, backward, qv_int8_backward_names),
    CHOICE(qv_int8_options, activation, qv_activation_names));

DESCRIBE(qv_int8_quantize_options_info, qv_int8_quantize_options, qv_int8_quantize_defaults(),
    FIELD(qv_int8_quantize_options, threshold));

DESCRIBE(qv_quantize_parts_options_info, qv_quantize_parts_options, qv_quantize_parts_defaults(),
    CHOICE(qv_quantize_parts_options, format, qv_format_names),
    FIELD(qv_quantize_parts_options, seed),
    FIELD(qv_quantize_parts_options, block_size),
    FIELD(qv_quantize_parts_options, nested),
    FIELD(qv_quantize_parts_options, keep_small_changes));

DESCRIBE(qv_choose_experts_options_info, qv_choose_experts_options, qv_choose_experts_defaults(),
    FIELD(qv_choose_experts_options, top_k),
    FIELD(qv_choose_experts_options, normalize));

DESCRIBE(qv_experts_options_info, qv_experts_options, qv_experts_defaults(),
    FIELD(qv_experts_options, threshold),
    CHOICE(qv_experts_options, mode, qv_int8_mode_names),
    CHOICE(qv_experts_options, backward, qv_int8_backward_names),
    FIELD(qv_experts_options, lora_scale),
    FIELD(qv_experts_options, gate_up_a),
    FIELD(qv_experts_options, gate_up_b),
    FIELD(qv_experts_options, down_a),
    FIELD(qv_experts_options, down_b));

DESCRIBE(qv_layout_options_info, qv_layout_options, qv_layout_defaults(),
    CHOICE(qv_layout_options, layout, qv_layout_names),
    FIELD(qv_layout_options, transpose));

DESCRIBE(qv_blockwise_options_info, qv_blockwise_options, qv_blockwise_defaults(),
    FIELD(qv_blockwise_options, block_size),
    CHOICE(qv_blockwise_options, book, qv_code_book_names),
    FIELD(qv_blockwise_options, custom_book));

DESCRIBE(qv_cross_entropy_options_info, qv_cross_entropy_options, qv_cross_entropy_defaults(),
    FIELD(qv_cross_entropy_options, ignore_index),
    FIELD(qv_cross_entropy_options, grad_scale));

DESCRIBE(qv_norm_options_info, qv_norm_options, qv_norm_defaults(),
    FIELD(qv_norm_options, eps));

DESCRIBE(qv_rope_options_info, qv_rope_options, qv_rope_defaults(),
    FIELD(qv_rope_options, interleaved),
    FIELD(qv_rope_options, factor),
    FIELD(qv_rope_options, eps));

DESCRIBE(qv_attention_options_info, qv_attention_options, qv_attention_defaults(),
    FIELD(qv_attention_options, causal),
    FIELD(qv_attention_options, window),
    FIELD(qv_attention_options, scale));

DESCRIBE(qv_pool_options_info, qv_pool_options, qv_pool_defaults(),
    CHOICE(qv_pool_options, pooling, qv_pooling_names),
    FIELD(qv_pool_options, normalize));

DESCRIBE(qv_sample_options_info, qv_sample_options, qv_sample_defaults(),
    FIELD(qv_sample_options, temperature),
    FIELD(qv_sample_options, top_k),
    FIELD(qv_sample_options, top_p),
    FIELD(qv_sample_options, seed));

DESCRIBE(qv_lora_options_info, qv_lora_options, qv_lora_defaults(),
    FIELD(qv_lora_options, scale),
    FIELD(qv_lora_options, dropout),
    FIELD(qv_lora_options, seed),
    NESTED(qv_lora_options, layer, qv_int8_options_info));

DESCRIBE(qv_head_loss_options_info, qv_head_loss_options, qv_head_loss_defaults(),
    FIELD(qv_head_loss_options, ignore_index),
    FIELD(qv_head_loss_options, grad_scale),
    FIELD(qv_head_loss_options, chunk_rows),
    NESTED(qv_head_loss_options, layer, qv_int8_options_info));

DESCRIBE(qv_block_options_info, qv_block_options, qv_block_defaults(),
    FIELD(qv_block_options, eps),
    FIELD(qv_block_options, rope_factor),
    FIELD(qv_block_options, window),
    FIELD(qv_block_options, seed),
    FIELD(qv_block_options, join),
    FIELD(qv_block_options, queries));

DESCRIBE(qv_block_layer_info, qv_block_layer, (qv_block_layer){.size = sizeof(qv_block_layer)},
    FIELD(qv_block_layer, weight),
    FIELD(qv_block_layer, matrix),
    FIELD(qv_block_layer, bias),
    FIELD(qv_block_layer, a),
    FIELD(qv_block_layer, b),
    NESTED(qv_block_layer, options, qv_lora_options_info),
    FIELD(qv_block_layer, grad_a),
    FIELD(qv_block_layer, grad_b));

DESCRIBE(qv_optimizer_options_info, qv_optimizer_options,
         qv_optimizer_defaults(((qv_optimizer_options *)value)->method),
    CHOICE(qv_optimizer_options, method, qv_optimizer_method_names),
    FIELD(qv_optimizer_options, lr),
    FIELD(qv_optimizer_options, lr_tensor),
    FIELD(qv_optimizer_options, beta1),
    FIELD(qv_optimizer_options, beta2),
    FIELD(qv_optimizer_options, beta3),
    FIELD(qv_optimizer_options, eps),
    FIELD(qv_optimizer_options, weight_decay),
    FIELD(qv_optimizer_options, decoupled_decay),
    FIELD(qv_optimizer_options, maximize),
    FIELD(qv_optimizer_options, skip_zeros),
    FIELD(qv_optimizer_options, stochastic_rounding),
    FIELD(qv_optimizer_options, nesterov),
    CHOICE(qv_optimizer_options, bias_correction, qv_bias_correction_names),
    FIELD(qv_optimizer_options, dampening),
    FIELD(qv_optimizer_options, lr_decay),
    FIELD(qv_optimizer_options, initial_accumulator),
    FIELD(qv_optimizer_options, alpha),
    FIELD(qv_optimizer_options, alpha_warmup),
    FIELD(qv_optimizer_options, beta3_warmup),
    FIELD(qv_optimizer_options, trust_coefficient),
    FIELD(qv_optimizer_options, max_weight_norm),
    FIELD(qv_optimizer_options, max_trust_ratio),
    FIELD(qv_optimizer_options, clip_percentile),
    FIELD(qv_optimizer_options, block_size));

DESCRIBE(qv_optimizer_entry_info, qv_optimizer_entry,
         (qv_optimizer_entry){.size = sizeof(qv_optimizer_entry)},
    NESTED(qv_optimizer_entry, options, qv_optimizer_options_info),
    FIELD(qv_optimizer_entry, param),
    FIELD(qv_optimizer_entry, grad),
    FIELD(qv_optimizer_entry, step),
    FIELD(qv_optimizer_entry, first),
    FIELD(qv_optimizer_entry, first_scales),
    FIELD(qv_optimizer_entry, second),
    FIELD(qv_optimizer_entry, second_scales),
    FIELD(qv_optimizer_entry, slow),
    FIELD(qv_optimizer_entry, slow_scales),
    FIELD(qv_optimizer_entry, trust),
    FIELD(qv_optimizer_entry, norm_history),
    FIELD(qv_optimizer_entry, seed),
    FIELD(qv_optimizer_entry, offset),
    FIELD(qv_optimizer_entry, gradient_sums),
    FIELD(qv_optimizer_entry, trust_sums),
    FIELD(qv_optimizer_entry, unsigned_second));

DESCRIBE(qv_step_options_info, qv_step_options, qv_step_defaults(),
    FIELD(qv_step_options, max_grad_norm),
    FIELD(qv_step_options, loss_scale),
    FIELD(qv_step_options, overflow),
    FIELD(qv_step_options, detect_overflow),
    FIELD(qv_step_options, grad_norm),
    FIELD(qv_step_options, chunk_size),
    FIELD(qv_step_options, non_finite));
/* clang-format on */
