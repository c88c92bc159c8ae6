#include "models/loading/stream.h"

#include <inttypes.h>
#include <stdlib.h>

#include "allocation.h"
#include "models/loading/fourbit.h"
#include "models/loading/parameters.h"

/* Each piece is looked at for a merged adapter and rounded on its own, so rows that are quantized
 * go in the same pieces on every device. Other uploads are larger, as each waits for the GPU. */
enum { PIECE_BYTES = 1 << 20, UPLOAD_BYTES = 16 << 20 };

static size_t at_most(uint64_t wanted, size_t bytes) {
    return wanted < bytes ? (size_t)wanted : bytes;
}

/* How many of the file's first bytes hold its header, or show that it has none. */
static size_t start_length(const qv_builder *start) {
    uint64_t length;
    if (start->length <= QV_LENGTH_BYTES) return QV_LENGTH_BYTES + 1;
    memcpy(&length, start->chars, sizeof length);
    return length > 0 && length <= QV_FILE_MAX_HEADER_BYTES ? QV_LENGTH_BYTES + (size_t)length
                                                            : QV_SIGNATURE_BYTES;
}

static qv_status parse_start(const qv_builder *start, qv_header *header) {
    const qv_source source = {.buffer = (const uint8_t *)start->chars, .bytes = start->length};
    uint64_t data_bytes;
    return qv_parse_header_alone(&source, header, &data_bytes);
}

static int compare_arrivals(const void *first, const void *second) {
    const qv_stored *a = ((const qv_arrival *)first)->tensor;
    const qv_stored *b = ((const qv_arrival *)second)->tensor;
    return a->end != b->end ? (a->end > b->end) - (a->end < b->end)
                            : (a->begin > b->begin) - (a->begin < b->begin);
}

static qv_status read_header(qv_contents *contents, qv_tensor_stream *stream) {
    const qv_header *header = &stream->header;
    qv_model_config *config = &contents->model->config;
    QV_TRY(parse_start(&stream->start, &stream->header));
    QV_TRY(qv_check_format_version(header));
    if (!contents->settled) {
        for (size_t i = 0; i < header->tensor_count; i++)
            QV_TRY(qv_list_tensor(contents, header->tensors[i].name));
        QV_TRY(qv_settle_contents(contents));
    }
    stream->arrivals = calloc(header->tensor_count + 1, sizeof *stream->arrivals);
    if (!stream->arrivals) return QV_FAIL(QV_ERROR_MEMORY, "no memory for the list of tensors");
    for (size_t i = 0; i < header->tensor_count; i++) {
        qv_arrival *arrival = &stream->arrivals[i];
        const qv_destination *destination = &arrival->destination;
        arrival->tensor = &header->tensors[i];
        QV_TRY(qv_admit_tensor(contents, arrival->tensor, &arrival->destination));
        if (!config->has_dtype && destination->parameter && destination->part == 0 &&
            !destination->held_for && arrival->tensor->type <= QV_BF16) {
            config->dtype = (qv_dtype)arrival->tensor->type;
            config->has_dtype = true;
        }
    }
    qsort(stream->arrivals, header->tensor_count, sizeof *stream->arrivals, compare_arrivals);
    return QV_OK;
}

/* The bytes of as many rows as are stored in one call. They end with a block, if there are any. */
static size_t piece_bytes(const qv_model *model, const qv_destination *destination,
                          size_t row_bytes) {
    const qv_parameter *parameter = destination->parameter;
    const size_t most =
        qv_on_gpu(model->device) && !destination->encodes ? UPLOAD_BYTES : PIECE_BYTES;
    const int64_t block_size = qv_model_format_info(parameter->format)->block_size;
    size_t rows = 1;
    while (block_size > 0 && (int64_t)rows * parameter->k % block_size != 0) rows *= 2;
    const size_t least = rows * row_bytes;
    return most > least ? most - most % least : least;
}

/* Takes some of `bytes`, all of which belong to the next tensor, and says how many. */
static qv_status gather_rows(qv_context *context, qv_model *model, qv_tensor_stream *stream,
                             const uint8_t *piece, size_t *bytes) {
    const qv_stored *tensor = stream->arrivals[stream->next].tensor;
    const qv_destination *destination = &stream->arrivals[stream->next].destination;
    const size_t row_bytes = (size_t)((tensor->end - tensor->begin) / (uint64_t)destination->rows);
    const uint64_t start = stream->offset - stream->gathered;
    const size_t wanted = at_most(tensor->end - start, piece_bytes(model, destination, row_bytes));
    QV_TRY(qv_reserve(&stream->rows, wanted, 1));
    *bytes = at_most(wanted - stream->gathered, *bytes);
    memcpy((uint8_t *)stream->rows.data + stream->gathered, piece, *bytes);
    stream->gathered += *bytes;
    if (stream->gathered < wanted) return QV_OK;

    stream->gathered = 0;
    if (destination->checksum)
        *destination->checksum += qv_checksum(start - tensor->begin, stream->rows.data, wanted);
    qv_destination some = *destination;
    some.first_row += (int64_t)((start - tensor->begin) / row_bytes);
    some.rows = (int64_t)(wanted / row_bytes);
    return qv_store_rows(context, model, &some, (qv_dtype)tensor->type, stream->rows.data);
}

static qv_status take_data(qv_context *context, qv_contents *contents, qv_tensor_stream *stream,
                           const uint8_t *piece, size_t *bytes) {
    const qv_arrival *arrival = &stream->arrivals[stream->next];
    while (arrival->tensor && arrival->tensor->end == stream->offset)
        arrival = &stream->arrivals[++stream->next];
    if (!arrival->tensor)
        return QV_FAIL(QV_ERROR_FORMAT, "the file is malformed: it goes on after its last tensor");
    *bytes = at_most(arrival->tensor->end - stream->offset, *bytes);
    if (arrival->destination.part == QV_LAYOUT_PART && *piece != QV_LAYOUT_ROW)
        return QV_FAIL(QV_ERROR_FORMAT,
                       "tensor \"%.160s\" says that the codes are tiled; load the model with "
                       "quaver.hf and save it again, to get them in rows",
                       arrival->tensor->name);
    if (arrival->destination.held_for)
        QV_TRY(qv_gather_fourbit(context, contents, arrival->tensor, &arrival->destination,
                                 stream->offset - arrival->tensor->begin, piece, *bytes));
    else if (arrival->destination.parameter)
        QV_TRY(gather_rows(context, contents->model, stream, piece, bytes));
    stream->offset += *bytes;
    return QV_OK;
}

static qv_status take_header(qv_contents *contents, qv_tensor_stream *stream, const uint8_t *piece,
                             size_t *bytes) {
    qv_builder *start = &stream->start;
    *bytes = at_most(start_length(start) - start->length, *bytes);
    qv_build_bytes(start, piece, *bytes);
    QV_TRY(qv_built(start));
    return start->length == start_length(start) ? read_header(contents, stream) : QV_OK;
}

qv_status qv_feed_stream(qv_context *context, qv_contents *contents, qv_tensor_stream *stream,
                         const uint8_t *piece, size_t bytes) {
    while (bytes > 0) {
        size_t taken = bytes;
        QV_TRY(stream->arrivals ? take_data(context, contents, stream, piece, &taken)
                                : take_header(contents, stream, piece, &taken));
        piece += taken, bytes -= taken;
    }
    return QV_OK;
}

qv_status qv_end_stream(const qv_tensor_stream *stream) {
    if (!stream->arrivals) {
        qv_header header = {0};
        const qv_status status = parse_start(&stream->start, &header); /* says what the file is */
        qv_free_header(&header);
        return status;
    }
    const size_t count = stream->header.tensor_count;
    const uint64_t listed = count > 0 ? stream->arrivals[count - 1].tensor->end : 0;
    if (stream->offset == listed) return QV_OK;
    return QV_FAIL(QV_ERROR_FORMAT,
                   "the file is truncated: it holds %" PRIu64
                   " bytes of data, and its header lists %" PRIu64,
                   stream->offset, listed);
}

void qv_clear_stream(qv_tensor_stream *stream) {
    free(stream->start.chars);
    qv_free_header(&stream->header);
    free(stream->arrivals);
    free(stream->rows.data);
    *stream = (qv_tensor_stream){0};
}
