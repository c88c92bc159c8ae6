#include "files/writer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "expect.h"
#include "files/fourbit_layer.h"

enum { PIECE_BYTES = 4 << 20 };

qv_status qv_writer_create(qv_writer **writer) {
    QV_TRY(qv_require("writer", (const void *)writer));
    qv_writer *made = calloc(1, sizeof *made);
    if (!made) return QV_FAIL(QV_ERROR_MEMORY, "no memory for a writer");
    const qv_status status = qv_writer_set_metadata(made, "format", "pt");
    if (status == QV_OK)
        *writer = made;
    else
        qv_writer_destroy(made);
    return status;
}

static void close_output(qv_writer *writer) {
    qv_atomic_destroy(writer->file);
    writer->file = NULL;
    writer->buffer = NULL;
    for (size_t i = 0; i < writer->tensors.count; i++)
        ((qv_listed *)writer->tensors.items[i])->supplied = false;
}

void qv_writer_destroy(qv_writer *writer) {
    if (!writer) return;
    close_output(writer);
    qv_unlist_after(writer, 0);
    qv_free_named(&writer->tensors);
    qv_free_named(&writer->notes);
    free(writer->header.chars);
    free(writer);
}

qv_status qv_writer_measure(qv_writer *writer, uint64_t *bytes) {
    QV_TRY(qv_require("bytes", bytes));
    QV_TRY(qv_end_listing(writer));
    *bytes = writer->header.length + writer->data_bytes;
    return QV_OK;
}

qv_status qv_writer_begin_file(qv_writer *writer, const char *path) {
    QV_TRY(qv_require("path", path));
    QV_TRY(qv_end_listing(writer));
    close_output(writer);
    QV_TRY(qv_atomic_create(path, &writer->file));
    const qv_status status =
        qv_atomic_write(writer->file, 0, writer->header.chars, writer->header.length);
    if (status != QV_OK) close_output(writer);
    return status;
}

qv_status qv_writer_begin_buffer(qv_writer *writer, void *buffer, size_t bytes) {
    uint64_t needed;
    QV_TRY(qv_require("buffer", buffer));
    QV_TRY(qv_writer_measure(writer, &needed));
    if (bytes != needed)
        return QV_FAIL(QV_ERROR_SHAPE, "bytes is %zu; expected %" PRIu64 ", the size of the file",
                       bytes, needed);
    close_output(writer);
    writer->buffer = memcpy(buffer, writer->header.chars, writer->header.length);
    return QV_OK;
}

static qv_status write_copy(qv_context *context, qv_writer *writer, uint64_t offset,
                            const qv_tensor *tensor) {
    const size_t bytes = qv_packed_bytes(tensor);
    void *packed = malloc(bytes);
    if (!packed) return QV_FAIL(QV_ERROR_MEMORY, "no memory to pack %zu bytes", bytes);
    qv_status status = qv_tensor_read(context, tensor, packed, bytes);
    if (status == QV_OK) status = qv_atomic_write(writer->file, offset, packed, bytes);
    free(packed);
    return status;
}

/* Halves the tensor until a host copy of each piece is small. */
/* NOLINTNEXTLINE(misc-no-recursion): about as deep as the size has bits */
static qv_status write_pieces(qv_context *context, qv_writer *writer, uint64_t offset,
                              const qv_tensor *tensor) {
    if (qv_packed_bytes(tensor) <= PIECE_BYTES) return write_copy(context, writer, offset, tensor);
    int64_t shape[QV_MAX_RANK];
    memcpy(shape, tensor->shape, (size_t)tensor->rank * sizeof *shape);
    int32_t axis = 0;
    while (tensor->shape[axis] == 1) axis++;
    const int64_t borders[] = {0, tensor->shape[axis] / 2, tensor->shape[axis]};
    for (int half = 0; half < 2; half++) {
        qv_tensor *piece;
        shape[axis] = borders[half + 1] - borders[half];
        QV_TRY(qv_tensor_view(tensor, borders[half] * qv_strides(tensor)[axis], tensor->rank, shape,
                              qv_strides(tensor), &piece));
        const qv_status status = write_pieces(context, writer, offset, piece);
        offset += qv_packed_bytes(piece);
        qv_tensor_destroy(piece);
        QV_TRY(status);
    }
    return QV_OK;
}

static qv_status write_tensor(qv_context *context, qv_writer *writer, const qv_stored *stored,
                              const qv_tensor *tensor) {
    const uint64_t offset = writer->header.length + stored->begin;
    const size_t bytes = qv_packed_bytes(tensor);
    if (bytes == 0) return QV_OK;
    if (writer->buffer) return qv_tensor_read(context, tensor, writer->buffer + offset, bytes);
    if (tensor->packed && tensor->device.kind == QV_DEVICE_CPU)
        return qv_atomic_write(writer->file, offset, tensor->data, bytes);
    return write_pieces(context, writer, offset, tensor);
}

static qv_status check_begun(const qv_context *context, const qv_writer *writer) {
    QV_TRY(qv_require("context", context));
    QV_TRY(qv_require("writer", writer));
    if (writer->file || writer->buffer) return QV_OK;
    return QV_FAIL(QV_ERROR_ARGUMENT, "writer has begun no file or buffer");
}

static qv_status check_supplied(const qv_stored *stored, const qv_tensor *tensor) {
    QV_TRY(qv_require("tensor", tensor));
    if (tensor->dtype == QV_U8 && tensor->rank == 1 &&
        (uint64_t)tensor->count == stored->end - stored->begin)
        return QV_OK;
    if ((int)tensor->dtype != stored->type)
        return QV_FAIL(QV_ERROR_DTYPE, "%.160s has dtype %s; expected %s as declared, or its bytes",
                       stored->name, qv_dtype_name(tensor->dtype), qv_element_name(stored->type));
    return qv_expect(stored->name, tensor, QV_ANY_DTYPE,
                     (qv_pattern){stored->shape, stored->rank, 0, {0, 0}});
}

qv_status qv_writer_supply(qv_context *context, qv_writer *writer, const char *name,
                           const qv_tensor *tensor) {
    QV_TRY(check_begun(context, writer));
    QV_TRY(qv_require("name", name));
    qv_listed *listed = qv_find_named(&writer->tensors, name);
    if (!listed || listed->tensor || listed->supplied)
        return QV_FAIL(QV_ERROR_ARGUMENT, "name is \"%.160s\", which %s", name,
                       listed ? "has its values already" : "wasn't declared");
    QV_TRY(check_supplied(&listed->stored, tensor));
    QV_TRY(write_tensor(context, writer, &listed->stored, tensor));
    listed->supplied = true;
    return QV_OK;
}

static qv_status write_rest(qv_context *context, qv_writer *writer) {
    for (size_t i = 0; i < writer->tensors.count; i++) {
        const qv_listed *listed = writer->tensors.items[i];
        if (listed->nested_offset)
            QV_TRY(qv_complete_quant_state(context, listed->stored.name, listed->nested_offset,
                                           listed->tensor));
        if (listed->tensor)
            QV_TRY(write_tensor(context, writer, &listed->stored, listed->tensor));
        else if (!listed->supplied)
            return QV_FAIL(QV_ERROR_ARGUMENT, "\"%.160s\" was declared but not supplied",
                           listed->stored.name);
    }
    return writer->file ? qv_atomic_commit(writer->file) : QV_OK;
}

qv_status qv_writer_finish(qv_context *context, qv_writer *writer) {
    QV_TRY(check_begun(context, writer));
    const qv_status status = write_rest(context, writer);
    close_output(writer);
    return status;
}

qv_status qv_writer_save(qv_context *context, qv_writer *writer, const char *path) {
    QV_TRY(qv_require("context", context));
    QV_TRY(qv_writer_begin_file(writer, path));
    return qv_writer_finish(context, writer);
}
