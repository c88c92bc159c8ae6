/* The inside of a model. */
#ifndef QV_CORE_MODELS_MODEL_H
#define QV_CORE_MODELS_MODEL_H

#include "blocks/block.h"
#include "files/builder.h"
#include "models/config/config.h"
#include "quaver/model.h"

/* A qv_format, or QV_FLOAT. */
typedef int qv_model_format;
enum { QV_FLOAT = -1 };

/* NULL past the last format. */
static inline const qv_format_info *qv_model_format_info(qv_model_format format) {
    /* NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): that is how its end is found */
    return format == QV_FLOAT ? &qv_float_format.info : qv_format_describe((qv_format)format);
}

static inline bool qv_is_fourbit(qv_model_format format) {
    return format == QV_FORMAT_NF4 || format == QV_FORMAT_FP4;
}

typedef enum qv_parameter_kind {
    QV_PARAMETER_LINEAR,
    QV_PARAMETER_TABLE,       /* the tokens' embedding */
    QV_PARAMETER_SMALL_TABLE, /* a router, or of positions or token types: loading keeps it float */
    QV_PARAMETER_VECTOR       /* held as an f32 matrix [n, 1] */
} qv_parameter_kind;

/* A matrix or a vector that the model owns. */
typedef struct qv_parameter {
    qv_parameter_kind kind;
    int64_t n, k;
    qv_model_format format;
    qv_weight *weight; /* NULL until its first tensor arrives */
    void *view;        /* the qv_bound_weight, or a vector's pointer, that the passes read */
} qv_parameter;

/* A checkpoint has a layer for each expert, as it is published and as a model saves it, or else
 * transformers' own modules, with two stacks a block. A model lists the modules of both. */
typedef enum qv_naming { QV_EITHER_NAMING, QV_BY_EXPERT, QV_BY_STACK } qv_naming;

/* A module of the checkpoint, such as "layers.0.self_attn.k_proj": some rows of a parameter, and
 * of its bias if it has one. */
typedef struct qv_module {
    char name[56];
    qv_parameter *weight, *bias;
    int64_t first_row, rows;
    qv_naming naming;
} qv_module;

typedef struct qv_text_file {
    qv_text name;
    qv_builder text;
} qv_text_file;

enum { QV_MAX_TEXT_FILES = 6 };

#define QV_WEIGHTS_FILE "model.safetensors"
#define QV_INDEX_FILE "model.safetensors.index.json"
#define QV_TOKENS_NAME "embed_tokens" /* a decoder's */
#define QV_HEAD_NAME "lm_head"

typedef struct qv_adapter qv_adapter;

struct qv_model {
    atomic_size_t references; /* its maker's, and one for each inference */
    atomic_int users;         /* calls that are reading it, or -1 while one changes it */
    atomic_uint revision;     /* counts those changes */
    qv_adapter *adapter;      /* optional; the blocks' linear layers then have parts */
    qv_device device;
    qv_model_config config;
    qv_model_format format;

    qv_block_rules rules;
    qv_block *blocks;
    qv_block_linear tokens, positions, token_types, head; /* the first three are tables */
    qv_block_norm norm; /* a decoder's last, or an encoder's first */
    qv_tensor *frequencies;

    qv_parameter *parameters;
    qv_module *modules; /* sorted by name */
    size_t parameter_count, module_count;
    qv_text_file text_files[QV_MAX_TEXT_FILES]; /* config.json comes first */
    size_t text_file_count;
};

/* Around a call that reads the weights or the adapter. Fails while another thread changes them. */
qv_status qv_enter_model(const qv_model *model);
void qv_leave_model(const qv_model *model);

/* Around a call that changes them. Fails while another thread uses them. The end counts a
 * revision if `status` is a success, and passes it on. */
qv_status qv_begin_change(qv_model *model);
qv_status qv_end_change(qv_model *model, qv_status status);

/* Makes the blocks, the parameters without their memory, and the modules, as the config says. */
qv_status qv_lay_out_model(qv_model *model);

/* The module with the first `length` bytes of `name` as its name, or NULL. */
qv_module *qv_find_module(const qv_model *model, const char *name, size_t length);

/* A decoder block's linear layer number `place` of QV_BLOCK_LAYERS, or NULL. */
const qv_module *qv_block_module(const qv_model *model, int32_t layer, int place);

/* What goes before the module's name in a checkpoint. */
const char *qv_module_prefix(const qv_model *model, const qv_module *module);

#endif
