/* The inside of an open file. */
#ifndef QV_CORE_FILES_READER_H
#define QV_CORE_FILES_READER_H

#include "files/header.h"

struct qv_file {
    qv_header header;
    qv_tensor *contents;                          /* u8, all of the file; views keep it alive */
    void (*drop_pages)(void *data, size_t bytes); /* optional: called when a view ends */
};

/* A packed, writable copy of a view. */
qv_status qv_copy_to(qv_context *context, qv_device device, const qv_tensor *view,
                     qv_tensor **copy);

/* A check's complaint about a tensor or an option is a fault of the file that they came from. */
static inline qv_status qv_blame_file(qv_status status) {
    return status == QV_OK || status == QV_ERROR_MEMORY ? status : QV_ERROR_FORMAT;
}

/* Sets errno to `cause`, and the message to "PATH: can't ACTION: CAUSE". Gives QV_ERROR_IO. */
qv_status qv_fail_io(const char *path, const char *action, int cause);

#endif
