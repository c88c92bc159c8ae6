/* As much of JSON as headers and saved options need. Failures are QV_ERROR_FORMAT. */
#ifndef QV_CORE_FILES_JSON_H
#define QV_CORE_FILES_JSON_H

#include "errors.h"

/* A cursor in NUL-terminated text, whose strings it decodes in place. */
typedef struct qv_json {
    char *start, *at;
} qv_json;

bool qv_is_utf8(const char *text, size_t bytes);

/* Passes over white space, then over `token` if that comes next. */
bool qv_json_accept(qv_json *json, const char *token);
qv_status qv_json_expect(qv_json *json, const char *token);
qv_status qv_json_expect_end(qv_json *json, const char *end);

qv_status qv_json_string(qv_json *json, const char **string);
qv_status qv_json_unsigned(qv_json *json, uint64_t *number);
qv_status qv_json_number(qv_json *json, double *number); /* or Infinity, as Python writes it */
qv_status qv_json_skip(qv_json *json);

/* Reads an object, calling `member` with the cursor at each value. */
typedef qv_status qv_json_member(qv_json *json, const char *key, void *user);
qv_status qv_json_object(qv_json *json, qv_json_member *member, void *user);

#endif
