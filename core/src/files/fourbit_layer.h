/* A 4-bit weight as the tensors that bitsandbytes stores. */
#ifndef QV_CORE_FILES_FOURBIT_LAYER_H
#define QV_CORE_FILES_FOURBIT_LAYER_H

#include "quaver/writer.h"

typedef enum qv_fourbit_tensor {
    QV_FOURBIT_DATA,
    QV_FOURBIT_ABSMAX,
    QV_FOURBIT_STATE,
    QV_FOURBIT_TABLE,
    QV_FOURBIT_NESTED_ABSMAX, /* this and the next only if the scales are nested */
    QV_FOURBIT_NESTED_TABLE,
    QV_FOURBIT_TENSORS
} qv_fourbit_tensor;

/* What follows the layer's name and a dot. */
const char *qv_fourbit_key(qv_format format, int tensor);

/* Checks a layer's tensors against each other, and makes a weight over them. They are packed host
 * tensors as the file has them, or NULL where it has none. Failures name a tensor by its key. */
qv_status qv_assemble_fourbit(qv_context *context, const char *layer, qv_format format,
                              qv_tensor *const tensors[QV_FOURBIT_TENSORS], qv_weight **weight);

qv_status qv_load_fourbit(qv_context *context, const qv_file *file, const char *layer,
                          qv_format format, qv_weight **weight);

qv_status qv_list_fourbit(qv_writer *writer, const char *layer, const qv_weight *weight);

/* Writes a nested offset from a GPU into the quant state that qv_list_fourbit listed as `name`. */
qv_status qv_complete_quant_state(qv_context *context, const char *name, const qv_tensor *offset,
                                  qv_tensor *text);

#endif
