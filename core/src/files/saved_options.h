/* An option struct as a JSON object in a file's metadata, under the key PREFIX + NAME. */
#ifndef QV_CORE_FILES_SAVED_OPTIONS_H
#define QV_CORE_FILES_SAVED_OPTIONS_H

#include "errors.h"
#include "options.h"

typedef struct qv_saved_options {
    const char *prefix, *name;
    const qv_struct_info *type; /* its tensors are left out */
    void *value;
    uint64_t *seed; /* optional: one more member */
} qv_saved_options;

qv_status qv_save_options(qv_writer *writer, qv_saved_options options);

/* If the file has them, sets the fields that it lists. With `from_defaults` the others get their
 * defaults, and the options are required. */
qv_status qv_load_options(const qv_file *file, qv_saved_options options, bool from_defaults);

#endif
