/* A file that appears at its path whole, or not at all. */
#ifndef QV_CORE_FILES_ATOMIC_FILE_H
#define QV_CORE_FILES_ATOMIC_FILE_H

#include "errors.h"

typedef struct qv_atomic_file qv_atomic_file;

qv_status qv_atomic_create(const char *path, qv_atomic_file **file);
qv_status qv_atomic_write(qv_atomic_file *file, uint64_t offset, const void *data, size_t bytes);
qv_status qv_atomic_commit(qv_atomic_file *file);

/* Removes what wasn't committed, and keeps errno. NULL is allowed. */
void qv_atomic_destroy(qv_atomic_file *file);

#endif
