/* The inside of a writer. listing.c fills its lists, and writer.c writes them out. */
#ifndef QV_CORE_FILES_WRITER_H
#define QV_CORE_FILES_WRITER_H

#include "files/atomic_file.h"
#include "files/builder.h"
#include "files/header.h"
#include "files/name_list.h"
#include "quaver/writer.h"

typedef struct qv_listed {
    qv_stored stored;
    qv_tensor *tensor;        /* NULL if it was only declared */
    qv_tensor *nested_offset; /* optional: on a GPU, for the quant state that `tensor` is */
    bool plain;               /* listed by itself, and not as part of a layer or an optimizer */
    bool supplied;
    int64_t sizes[]; /* the shape, followed by the name */
} qv_listed;

typedef struct qv_listed_note {
    qv_note note;
    bool passed; /* one of the format's keys, from another file */
    bool stale;  /* passed, and about tensors that this file doesn't copy: it isn't written */
} qv_listed_note;

struct qv_writer {
    qv_name_list tensors, notes; /* of qv_listed and qv_listed_note */
    qv_builder header;           /* with its length in front; empty until the listing ends */
    uint64_t data_bytes;
    qv_atomic_file *file; /* once begun, one of these two is set */
    uint8_t *buffer;
};

/* qv_writer_add, for a tensor of a layer or an optimizer. */
qv_status qv_list_part(qv_writer *writer, const char *name, const qv_tensor *tensor);

/* Takes back all but the first `count` tensors that were listed. */
void qv_unlist_after(qv_writer *writer, size_t count);

/* Whether a step's loss scale or overflow flag is listed. */
bool qv_lists_step_tensors(const qv_writer *writer);

/* Whether a weight in a format other than int8 is listed, as a layer or tensor by tensor. */
bool qv_lists_later_format(const qv_writer *writer);

/* Sets `stale` in each passed note. */
qv_status qv_review_passed_metadata(qv_writer *writer);

/* Ends the listing: places the tensors and makes the header, unless that has been done. */
qv_status qv_end_listing(qv_writer *writer);

#endif
