/* What a writer is to write: its tensors and metadata, their places, and the header. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "files/json.h"
#include "files/ties.h"
#include "files/writer.h"
#include "tensor.h"

enum { ALIGNMENT = 64 };

static qv_status no_memory(void) {
    return QV_FAIL(QV_ERROR_MEMORY, "no memory for a writer's list");
}

static qv_status check_text(const char *name, const char *text) {
    QV_TRY(qv_require(name, text));
    if (qv_is_utf8(text, strlen(text))) return QV_OK;
    return QV_FAIL(QV_ERROR_ARGUMENT, "%s isn't valid UTF-8", name);
}

static qv_status check_listing(const qv_writer *writer) {
    QV_TRY(qv_require("writer", writer));
    if (!writer->header.chars) return QV_OK;
    return QV_FAIL(QV_ERROR_ARGUMENT, "writer has been measured or begun; list everything first");
}

static qv_status list_note(qv_writer *writer, const char *key, const char *value, bool is_passed) {
    QV_TRY(check_listing(writer));
    QV_TRY(check_text("key", key));
    QV_TRY(check_text("value", value));
    const bool passed = is_passed && qv_after_prefix(key, QV_FORMAT_PREFIX);
    const qv_listed_note *earlier = qv_find_named(&writer->notes, key);
    if (strcmp(key, QV_VERSION_KEY) == 0 || (passed && earlier && !earlier->passed)) return QV_OK;
    const size_t key_bytes = strlen(key) + 1, value_bytes = strlen(value) + 1;
    qv_listed_note *listed = malloc(sizeof *listed + key_bytes + value_bytes);
    if (!listed) return no_memory();
    char *text = (char *)(listed + 1);
    *listed = (qv_listed_note){
        {memcpy(text, key, key_bytes), memcpy(text + key_bytes, value, value_bytes)},
        passed,
        false};
    return qv_put_named(&writer->notes, listed);
}

qv_status qv_writer_set_metadata(qv_writer *writer, const char *key, const char *value) {
    return list_note(writer, key, value, false);
}

qv_status qv_writer_pass_metadata(qv_writer *writer, const char *key, const char *value) {
    return list_note(writer, key, value, true);
}

static qv_status list_tensor(qv_writer *writer, const char *name, qv_element_type type,
                             int32_t rank, const int64_t *shape, const qv_tensor *tensor) {
    uint64_t bytes;
    QV_TRY(check_listing(writer));
    QV_TRY(check_text("name", name));
    if (strcmp(name, QV_METADATA_KEY) == 0 || qv_find_named(&writer->tensors, name))
        return QV_FAIL(QV_ERROR_ARGUMENT, "name is \"%.160s\", which is taken", name);
    QV_TRY(qv_stored_bytes(type, rank, shape, &bytes));

    const size_t name_bytes = strlen(name) + 1;
    qv_listed *listed = malloc(sizeof *listed + (size_t)rank * sizeof *shape + name_bytes);
    if (!listed) return no_memory();
    *listed = (qv_listed){.plain = true};
    for (int32_t i = 0; i < rank; i++) listed->sizes[i] = shape[i];
    const char *own_name = memcpy(listed->sizes + rank, name, name_bytes);
    listed->stored = (qv_stored){own_name, type, rank, listed->sizes, 0, bytes};
    QV_TRY(qv_put_named(&writer->tensors, listed));
    if (tensor) listed->tensor = qv_retain(tensor);
    return QV_OK;
}

qv_status qv_writer_add(qv_writer *writer, const char *name, const qv_tensor *tensor) {
    QV_TRY(qv_require("tensor", tensor));
    return list_tensor(writer, name, (int)tensor->dtype, tensor->rank, tensor->shape, tensor);
}

qv_status qv_list_part(qv_writer *writer, const char *name, const qv_tensor *tensor) {
    QV_TRY(qv_writer_add(writer, name, tensor));
    ((qv_listed *)writer->tensors.items[writer->tensors.count - 1])->plain = false;
    return QV_OK;
}

qv_status qv_writer_declare(qv_writer *writer, const char *name, const char *dtype, int32_t rank,
                            const int64_t *shape) {
    qv_element_type type;
    QV_TRY(qv_require("dtype", dtype));
    QV_TRY(qv_find_element_type(dtype, &type));
    if (rank < 0 || rank > QV_MAX_RANK)
        return QV_FAIL(QV_ERROR_SHAPE, "rank is %d; expected 0 to %d", rank, QV_MAX_RANK);
    if (rank > 0) QV_TRY(qv_require("shape", shape));
    return list_tensor(writer, name, type, rank, shape, NULL);
}

void qv_unlist_after(qv_writer *writer, size_t count) {
    for (qv_name_list *list = &writer->tensors; list->count > count; qv_drop_last_named(list)) {
        const qv_listed *listed = list->items[list->count - 1];
        qv_tensor_destroy(listed->tensor);
        qv_tensor_destroy(listed->nested_offset);
    }
}

static uint64_t alignment_of(uint64_t bytes) {
    return bytes % ALIGNMENT == 0 ? ALIGNMENT : bytes & -bytes;
}

/* The format allows no gaps. Going by the power of two in each size, the largest first, aligns
 * every tensor to its element, and most to a cache line. */
static qv_status place_tensors(qv_writer *writer) {
    uint64_t offset = 0;
    for (uint64_t alignment = ALIGNMENT; alignment > 0; alignment /= 2) {
        for (size_t i = 0; i < writer->tensors.count; i++) {
            qv_stored *stored = writer->tensors.items[i];
            const uint64_t bytes = stored->end - stored->begin;
            if (alignment_of(bytes) != alignment) continue;
            stored->begin = offset;
            stored->end = offset += bytes;
            if (offset > INT64_MAX / 2)
                return QV_FAIL(QV_ERROR_OVERFLOW, "writer's tensors overflow a file's size");
        }
    }
    writer->data_bytes = offset;
    return QV_OK;
}

static void describe_tensor(qv_builder *text, const qv_stored *stored) {
    qv_build(text, ",");
    qv_build_string(text, stored->name);
    qv_build(text, ":{\"dtype\":\"%s\",\"shape\":[", qv_element_name(stored->type));
    for (int32_t i = 0; i < stored->rank; i++)
        qv_build(text, "%s%" PRId64, i ? "," : "", stored->shape[i]);
    qv_build(text, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", stored->begin, stored->end);
}

/* The earliest version that holds all of the file. A reader of version 1 knows no groups, no loss
 * scale, and no weight format but int8. */
static int format_version(const qv_writer *writer) {
    for (size_t i = 0; i < writer->notes.count; i++) {
        const qv_listed_note *listed = writer->notes.items[i];
        if (!listed->stale && qv_after_prefix(listed->note.key, QV_GROUP_PREFIX)) return 2;
    }
    return qv_lists_step_tensors(writer) || qv_lists_later_format(writer) ? 2 : 1;
}

static qv_status build_header(const qv_writer *writer, qv_builder *text) {
    qv_build(text, "%*s{\"%s\":{\"%s\":\"%d\"", QV_LENGTH_BYTES, "", QV_METADATA_KEY,
             QV_VERSION_KEY, format_version(writer));
    for (size_t i = 0; i < writer->notes.count; i++) {
        const qv_listed_note *listed = writer->notes.items[i];
        if (listed->stale) continue;
        qv_build(text, ",");
        qv_build_string(text, listed->note.key);
        qv_build(text, ":");
        qv_build_string(text, listed->note.value);
    }
    qv_build(text, "}");
    for (size_t i = 0; i < writer->tensors.count; i++)
        describe_tensor(text, writer->tensors.items[i]);
    qv_build(text, "}%*s", (int)(ALIGNMENT - 1 - text->length % ALIGNMENT), "");
    QV_TRY(qv_built(text));

    const uint64_t length = text->length - QV_LENGTH_BYTES;
    memcpy(text->chars, &length, sizeof length);
    if (length <= QV_FILE_MAX_HEADER_BYTES) return QV_OK;
    return QV_FAIL(QV_ERROR_OVERFLOW, "writer's header takes %" PRIu64 " bytes; the limit is %d",
                   length, QV_FILE_MAX_HEADER_BYTES);
}

static bool is_listed(const void *tensors, const char *name) {
    return qv_find_named(tensors, name);
}

qv_status qv_end_listing(qv_writer *writer) {
    QV_TRY(qv_require("writer", writer));
    if (writer->header.chars) return QV_OK;
    QV_TRY(qv_review_passed_metadata(writer));
    for (size_t i = 0; i < writer->notes.count; i++) {
        const qv_listed_note *listed = writer->notes.items[i];
        if (!listed->stale) /* with a bad tie, the file wouldn't open */
            QV_TRY(qv_check_tie(&listed->note, is_listed, &writer->tensors, QV_ERROR_ARGUMENT));
    }
    qv_sort_named(&writer->tensors);
    qv_sort_named(&writer->notes);
    QV_TRY(place_tensors(writer));
    qv_builder header = {0};
    const qv_status status = build_header(writer, &header);
    if (status == QV_OK)
        writer->header = header;
    else
        free(header.chars);
    return status;
}
