/* What a weight format is to the ops: a codec and, optionally, kernels of its own. */
#ifndef QV_CORE_WEIGHTS_FORMAT_H
#define QV_CORE_WEIGHTS_FORMAT_H

#include "operation.h"

typedef struct qv_format_rules qv_format_rules;

/* The parts are retained, and may have any strides. */
struct qv_int8_weight {
    const qv_format_rules *format;
    int64_t n, k;
    qv_tensor *parts[QV_MAX_WEIGHT_PARTS];
    int64_t block_size; /* 0 in a format without blocks */
    bool nested;
    bool shares_scales; /* with rows outside this view */
    qv_dtype stored_dtype;
};

/* A weight as an op's body sees it, with packed parts. */
typedef struct qv_bound_weight {
    const qv_format_rules *format;
    int64_t n, k;
    qv_dtype dtype; /* of the first part */
    void *parts[QV_MAX_WEIGHT_PARTS];
    int64_t block_size;
    bool nested;
} qv_bound_weight;

/* A weight with the rows that go through it, and the options of every format. */
typedef struct qv_layer {
    qv_bound_weight weight;
    qv_dtype dtype; /* of the activations and gradients */
    int64_t m;
    qv_int8_options int8;
    qv_dense_options dense;
} qv_layer;

typedef struct qv_forward {
    qv_layer layer;
    const void *x;
    qv_layer_output output;
    qv_input_norm norm;   /* optional, as is the residual */
    const void *residual; /* [m, n]; may be y */
} qv_forward;

/* The gradient of a layer's input, taken on through the activation that made that input. */
typedef struct qv_backward {
    qv_layer layer;
    const void *grad_z;
    qv_activation_gradient output;
} qv_backward;

typedef struct qv_encoding {
    qv_bound_weight weight, previous; /* the second has no format if there is none */
    qv_dtype dtype;
    const void *matrix;
    uint64_t seed;
} qv_encoding;

typedef struct qv_decoding {
    qv_bound_weight weight;
    int64_t rows;
    const int32_t *indices; /* NULL: all n rows */
    qv_dtype dtype;
    void *matrix;
} qv_decoding;

/* Each function is part of a body, and is called only if it has something to write. */
struct qv_format_rules {
    qv_format_info info;
    qv_status (*encode)(qv_operation *op, const qv_encoding *job);
    qv_status (*decode)(qv_operation *op, const qv_decoding *job);
    /* Where one is NULL, the weight is decoded into scratch for the float layer. */
    qv_status (*forward)(qv_operation *op, const qv_forward *job);
    qv_status (*backward)(qv_operation *op, const qv_backward *job);
    bool fuses_neighbours; /* `forward` takes a norm and a residual */
};

extern const qv_format_rules qv_int8_format, qv_int8_rotated_format, qv_nf4_format, qv_fp4_format;

/* A plain matrix of any float dtype. It isn't public, but lets one layer and one MLP serve all. */
extern const qv_format_rules qv_float_format;

/* A float weight over `matrix`, which needn't have been checked, for the length of a call. */
qv_weight qv_float_weight(const qv_tensor *matrix);

/* A float weight that retains `matrix`, which is [N, K]. */
qv_status qv_borrow_float_weight(const qv_tensor *matrix, qv_weight **weight);

/* Checks `spec`, and fills all of `draft` but its parts. */
qv_status qv_start_weight(const qv_weight_spec *given, qv_weight *draft);

static inline size_t qv_part_count(const qv_weight *weight) {
    return weight->nested ? QV_MAX_WEIGHT_PARTS : weight->format->info.part_count;
}

static inline const qv_part_info *qv_parts_of(const qv_weight *weight) {
    return weight->nested ? weight->format->info.nested_parts : weight->format->info.parts;
}

/* A weight of zeros, on any device that the context reaches. */
qv_status qv_create_weight_on(qv_context *context, qv_device device, const qv_weight_spec *spec,
                              qv_weight **weight);

/* The nearest codes of a checked matrix, on its device, with the format and block size of `like`.
 * The weight isn't nested. */
qv_status qv_quantize_like(qv_context *context, const qv_tensor *matrix, const qv_weight *like,
                           qv_weight **weight);

/* If the matrix was decoded from such a weight and then changed a little, gives its nearest codes
 * to serve as `previous`, and mixes its contents into `seed`. Otherwise `origin` is NULL. */
qv_status qv_find_origin(qv_context *context, const qv_tensor *matrix, const qv_weight *like,
                         qv_weight **origin, uint64_t *seed);

/* The shape of a part of a weight [n, k]. */
qv_pattern qv_part_shape(const qv_part_info *part, int64_t n, int64_t k, int64_t block_size);

/* For a handle whose parts are known to be packed, as a model's are. */
qv_bound_weight qv_bind_packed(const qv_weight *weight);

/* Says whether b's rows follow a's in memory, and if so sets `joined`, which may be either, to the
 * weight that has both. Nested weights never join, as each has its own offset. */
bool qv_join_weights(const qv_bound_weight *a, const qv_bound_weight *b, qv_bound_weight *joined);

/* An NF4 or FP4 weight as a back end takes it. */
qv_fourbit_weight qv_fourbit_weight_of(const qv_bound_weight *weight);

/* Adds a weight [n, k], either of which may be QV_ANY. A float one must have one of `floats`. */
qv_status qv_add_weight(qv_operation *op, qv_access access, const char *name,
                        const qv_weight *weight, qv_accepted floats, int64_t n, int64_t k,
                        qv_bound_weight *bound);

/* Bodies. Each does nothing where it has nothing to write. */
qv_status qv_run_decode(qv_operation *op, const void *decoding);
qv_status qv_run_forward(qv_operation *op, const void *forward);
qv_status qv_run_backward(qv_operation *op, const void *backward);

/* For a `backward` whose kernel has no activation: where it writes the gradient of the layer's
 * input, and what takes that through the job's activation. */
void *qv_place_for_gradient(qv_operation *op, const qv_backward *job);
qv_status qv_pass_gradient_on(qv_operation *op, const qv_backward *job, const void *grad_x);

#endif
