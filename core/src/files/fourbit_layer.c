#include "files/fourbit_layer.h"

#include <stdlib.h>

#include "backend/fourbit_table.h"
#include "files/reader.h"
#include "files/writer.h"
#include "weights/format.h"

const char *qv_fourbit_key(qv_format format, int tensor) {
    const qv_format_info *info = qv_format_describe(format);
    const char *const keys[QV_FOURBIT_TENSORS] = {
        info->parts[0].key, info->parts[1].key,        info->state_key,
        info->table_key,    info->nested_parts[2].key, info->nested_table_key};
    return keys[tensor];
}

typedef struct fourbit_layer {
    qv_format format;
    qv_builder keys[QV_FOURBIT_TENSORS];
    qv_tensor *made[QV_FOURBIT_TENSORS]; /* by whichever function has this struct */
} fourbit_layer;

static qv_status name_tensors(const char *layer, fourbit_layer *stored) {
    for (int i = 0; i < QV_FOURBIT_TENSORS; i++) {
        qv_build(&stored->keys[i], "%s%s%s", layer, *layer ? "." : "",
                 qv_fourbit_key(stored->format, i));
        QV_TRY(qv_built(&stored->keys[i]));
    }
    return QV_OK;
}

static qv_status finish(qv_status status, fourbit_layer *stored) {
    for (int i = 0; i < QV_FOURBIT_TENSORS; i++) {
        free(stored->keys[i].chars);
        qv_tensor_destroy(stored->made[i]);
    }
    return status;
}

static qv_status expect_stored(const fourbit_layer *stored, qv_tensor *const *tensors, int index,
                               qv_accepted accepted, qv_pattern shape) {
    const char *key = stored->keys[index].chars;
    if (!tensors[index]) return QV_FAIL(QV_ERROR_FORMAT, "there is no tensor \"%.200s\"", key);
    return qv_blame_file(qv_expect(key, tensors[index], accepted, shape));
}

static qv_status read_state(const fourbit_layer *stored, qv_tensor *const *tensors,
                            qv_quant_state *state) {
    const qv_tensor *text = tensors[QV_FOURBIT_STATE];
    const char *key = stored->keys[QV_FOURBIT_STATE].chars;
    QV_TRY(expect_stored(stored, tensors, QV_FOURBIT_STATE, QV_ONLY_U8, qv_vector(QV_ANY)));
    QV_TRY(qv_quant_state_read(key, text->data, (size_t)text->count, state));
    if (state->format != stored->format)
        return QV_FAIL(QV_ERROR_FORMAT, "%.200s has the quant_type %s, unlike its name", key,
                       qv_format_describe(state->format)->name);
    if (!state->nested && (tensors[QV_FOURBIT_NESTED_ABSMAX] || tensors[QV_FOURBIT_NESTED_TABLE]))
        return QV_FAIL(QV_ERROR_FORMAT, "%.200s has no nested_offset, beside nested tensors", key);
    return QV_OK;
}

static qv_status check_table(const fourbit_layer *stored, qv_tensor *const *tensors, int index) {
    QV_TRY(expect_stored(stored, tensors, index, QV_ONLY_F32, qv_vector(QV_ANY)));
    return qv_fourbit_check_table(stored->keys[index].chars, stored->format,
                                  index == QV_FOURBIT_NESTED_TABLE, tensors[index]->data,
                                  qv_packed_bytes(tensors[index]));
}

static void drop_tensor(void *tensor) {
    qv_tensor_destroy(tensor);
}

/* For FSDP, bitsandbytes stores the bytes as any wider type, padded to a whole element. */
static qv_status view_as_bytes(const fourbit_layer *stored, qv_tensor *const *tensors,
                               const qv_part_description *codes, qv_tensor **bytes) {
    const qv_tensor *data = tensors[QV_FOURBIT_DATA];
    const int64_t item = data ? (int64_t)qv_dtype_size(data->dtype) : 1;
    QV_TRY(expect_stored(stored, tensors, QV_FOURBIT_DATA, QV_ANY_DTYPE,
                         qv_matrix(qv_divide_up(codes->shape[0], item), 1)));
    const qv_tensor_info info = {.size = sizeof info,
                                 .data = data->data,
                                 .dtype = QV_U8,
                                 .device = data->device,
                                 .rank = codes->rank,
                                 .shape = codes->shape};
    qv_tensor *kept = qv_retain(data);
    const qv_status status = qv_tensor_borrow(&info, drop_tensor, kept, bytes);
    if (status != QV_OK) qv_tensor_destroy(kept);
    return status;
}

static qv_status take_scales(const fourbit_layer *stored, qv_tensor *const *tensors, int index,
                             const qv_weight_spec *spec, size_t part, const qv_tensor **parts) {
    qv_part_description wanted = {.size = sizeof wanted};
    QV_TRY(qv_weight_describe_part(spec, part, &wanted));
    parts[part] = tensors[index];
    return expect_stored(stored, tensors, index, 1U << wanted.part->dtype,
                         qv_vector(wanted.shape[0]));
}

static qv_status assemble(qv_context *context, fourbit_layer *stored, qv_tensor *const *tensors,
                          qv_weight **weight) {
    qv_quant_state state = {.size = sizeof state};
    QV_TRY(read_state(stored, tensors, &state));
    qv_weight_spec spec =
        qv_weight_spec_of(state.format, 1, state.rank > 0 ? state.shape[state.rank - 1] : 1);
    for (int32_t i = 0; i + 1 < state.rank; i++) spec.out_features *= state.shape[i];
    spec.block_size = state.block_size;
    spec.nested = state.nested;
    spec.dtype = state.dtype;

    qv_tensor **codes = &stored->made[0], **offset = &stored->made[1];
    const qv_tensor *parts[QV_MAX_WEIGHT_PARTS] = {NULL};
    qv_part_description wanted = {.size = sizeof wanted};
    QV_TRY(qv_weight_describe_part(&spec, 0, &wanted));
    QV_TRY(view_as_bytes(stored, tensors, &wanted, codes));
    parts[0] = *codes;
    QV_TRY(take_scales(stored, tensors, QV_FOURBIT_ABSMAX, &spec, 1, parts));
    QV_TRY(check_table(stored, tensors, QV_FOURBIT_TABLE));
    if (state.nested) {
        QV_TRY(take_scales(stored, tensors, QV_FOURBIT_NESTED_ABSMAX, &spec, 2, parts));
        QV_TRY(check_table(stored, tensors, QV_FOURBIT_NESTED_TABLE));
        QV_TRY(qv_create_uninitialized(context, qv_host, QV_F32, 0, NULL, offset));
        *(float *)(*offset)->data = state.nested_offset;
        parts[3] = *offset;
    }
    return qv_weight_borrow(&spec, parts, weight);
}

qv_status qv_assemble_fourbit(qv_context *context, const char *layer, qv_format format,
                              qv_tensor *const tensors[QV_FOURBIT_TENSORS], qv_weight **weight) {
    fourbit_layer stored = {.format = format};
    const qv_status status = name_tensors(layer, &stored);
    return finish(status == QV_OK ? assemble(context, &stored, tensors, weight) : status, &stored);
}

/* Replaces a host weight by a copy on the context's device, or by NULL if that fails. */
static qv_status move_to_device(qv_context *context, qv_weight **weight) {
    qv_weight *on_host = *weight;
    qv_weight_spec spec = {.size = sizeof spec};
    *weight = NULL;
    qv_status status = qv_weight_describe_spec(on_host, &spec);
    if (status == QV_OK) status = qv_create_weight_on(context, context->device, &spec, weight);
    for (size_t i = 0; status == QV_OK && i < qv_part_count(on_host); i++)
        status = qv_tensor_copy(context, on_host->parts[i], (*weight)->parts[i]);
    qv_int8_weight_destroy(on_host);
    if (status == QV_OK) return QV_OK;
    qv_int8_weight_destroy(*weight);
    *weight = NULL;
    return status;
}

qv_status qv_load_fourbit(qv_context *context, const qv_file *file, const char *layer,
                          qv_format format, qv_weight **weight) {
    fourbit_layer stored = {.format = format};
    qv_status status = name_tensors(layer, &stored);
    for (int i = 0; status == QV_OK && i < QV_FOURBIT_TENSORS; i++)
        if (qv_file_contains(file, stored.keys[i].chars))
            status = qv_file_load_on(context, qv_host, file, stored.keys[i].chars, &stored.made[i]);
    if (status == QV_OK) status = qv_assemble_fourbit(context, layer, format, stored.made, weight);
    if (status == QV_OK && qv_on_gpu(context->device)) status = move_to_device(context, weight);
    return finish(status, &stored);
}

/* Listing has no context to read a GPU with. So there the state gets spaces for the longest number,
 * and the writer has qv_complete_quant_state put the offset in. */
enum { OFFSET_CHARS = 24 };

static bool has_offset_on_gpu(const qv_weight *weight) {
    return weight->nested && qv_on_gpu(weight->parts[3]->device);
}

static qv_status make_state(const qv_weight *weight, qv_format format, qv_tensor **tensor) {
    qv_quant_state state = {.size = sizeof state,
                            .format = format,
                            .dtype = weight->stored_dtype,
                            .rank = 2,
                            .shape = {weight->n, weight->k},
                            .block_size = weight->block_size,
                            .nested = weight->nested};
    const size_t spaces = has_offset_on_gpu(weight) ? OFFSET_CHARS : 0;
    if (weight->nested && spaces == 0)
        memcpy(&state.nested_offset, weight->parts[3]->data, sizeof state.nested_offset);
    char *text = malloc(QV_MAX_QUANT_STATE_BYTES + OFFSET_CHARS);
    if (!text) return QV_FAIL(QV_ERROR_MEMORY, "no memory for a quant state");
    qv_status status = qv_quant_state_write(&state, text);
    if (status == QV_OK) {
        const size_t length = strlen(text);
        memset(text + length, ' ', spaces);
        status = qv_borrow_host(text, QV_U8, 1, (int64_t[]){(int64_t)(length + spaces)}, free, text,
                                tensor);
    }
    if (status != QV_OK) free(text);
    return status;
}

qv_status qv_complete_quant_state(qv_context *context, const char *name, const qv_tensor *offset,
                                  qv_tensor *text) {
    qv_quant_state state = {.size = sizeof state};
    char whole[QV_MAX_QUANT_STATE_BYTES];
    QV_TRY(qv_quant_state_read(name, text->data, (size_t)text->count, &state));
    QV_TRY(qv_tensor_read(context, offset, &state.nested_offset, sizeof state.nested_offset));
    QV_TRY(qv_quant_state_write(&state, whole));
    const size_t length = strlen(whole);
    char *chars = text->data;
    for (size_t i = 0; i < (size_t)text->count; i++) chars[i] = (char)(i < length ? whole[i] : ' ');
    return QV_OK;
}

static qv_status list_tensors(qv_writer *writer, const qv_weight *weight, fourbit_layer *stored) {
    qv_tensor **made = stored->made;
    made[QV_FOURBIT_DATA] = qv_retain(weight->parts[0]);
    made[QV_FOURBIT_ABSMAX] = qv_retain(weight->parts[1]);
    QV_TRY(make_state(weight, stored->format, &made[QV_FOURBIT_STATE]));
    QV_TRY(qv_borrow_host(qv_fourbit_table_of(stored->format)->values, QV_F32, 1,
                          (int64_t[]){QV_FOURBIT_CODES}, NULL, NULL, &made[QV_FOURBIT_TABLE]));
    if (weight->nested) {
        made[QV_FOURBIT_NESTED_ABSMAX] = qv_retain(weight->parts[2]);
        QV_TRY(qv_borrow_host(qv_dynamic_book(QV_CODE_BOOK_SIGNED)->values, QV_F32, 1,
                              (int64_t[]){QV_CODE_BOOK_SIZE}, NULL, NULL,
                              &made[QV_FOURBIT_NESTED_TABLE]));
    }
    for (int i = 0; i < QV_FOURBIT_TENSORS && made[i]; i++)
        QV_TRY(qv_list_part(writer, stored->keys[i].chars, made[i]));
    if (has_offset_on_gpu(weight)) {
        qv_listed *state = qv_find_named(&writer->tensors, stored->keys[QV_FOURBIT_STATE].chars);
        state->nested_offset = qv_retain(weight->parts[3]);
    }
    return QV_OK;
}

qv_status qv_list_fourbit(qv_writer *writer, const char *layer, const qv_weight *weight) {
    qv_weight_spec spec = {.size = sizeof spec};
    QV_TRY(qv_weight_describe_spec(weight, &spec));
    fourbit_layer stored = {.format = spec.format};
    const qv_status status = name_tensors(layer, &stored);
    return finish(status == QV_OK ? list_tensors(writer, weight, &stored) : status, &stored);
}
