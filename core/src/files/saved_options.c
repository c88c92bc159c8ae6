#include "files/saved_options.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "files/builder.h"
#include "files/json.h"

static bool is_plain(const qv_field_info *field) {
    return field->kind <= QV_FIELD_ENUM;
}

static void build_value(qv_builder *text, const qv_field_info *field, const void *place) {
    if (field->kind == QV_FIELD_BOOL) qv_build(text, "%s", *(const bool *)place ? "true" : "false");
    if (field->kind == QV_FIELD_I32) qv_build(text, "%" PRId32, *(const int32_t *)place);
    if (field->kind == QV_FIELD_I64) qv_build(text, "%" PRId64, *(const int64_t *)place);
    if (field->kind == QV_FIELD_U64) qv_build(text, "%" PRIu64, *(const uint64_t *)place);
    if (field->kind == QV_FIELD_F32) qv_build_number(text, *(const float *)place, true);
    if (field->kind == QV_FIELD_F64) qv_build_number(text, *(const double *)place, false);
    if (field->kind == QV_FIELD_ENUM) qv_build_string(text, field->choices[*(const int *)place]);
}

qv_status qv_save_options(qv_writer *writer, qv_saved_options options) {
    qv_builder key = {0}, text = {0};
    qv_build(&key, "%s%s", options.prefix, options.name);
    for (size_t i = 0; i < options.type->field_count; i++) {
        const qv_field_info *field = &options.type->fields[i];
        if (!is_plain(field)) continue;
        qv_build(&text, "%s\"%s\":", text.length ? "," : "{", field->name);
        build_value(&text, field, (const char *)options.value + field->offset);
    }
    if (options.seed) qv_build(&text, ",\"seed\":%" PRIu64, *options.seed);
    qv_build(&text, "}");
    text.failed |= key.failed;
    qv_status status = qv_built(&text);
    if (status == QV_OK) status = qv_writer_set_metadata(writer, key.chars, text.chars);
    free(key.chars);
    free(text.chars);
    return status;
}

static qv_status read_choice(qv_json *json, const qv_field_info *field, int *choice) {
    const char *name;
    QV_TRY(qv_json_string(json, &name));
    for (*choice = 0; field->choices[*choice]; ++*choice)
        if (strcmp(name, field->choices[*choice]) == 0) return QV_OK;
    return QV_FAIL(QV_ERROR_FORMAT, "%s is \"%.40s\", which Quaver %s doesn't know", field->name,
                   name, QV_VERSION);
}

/* No saved struct has a field that may be negative. */
static qv_status read_integer(qv_json *json, const qv_field_info *field, void *place) {
    uint64_t number;
    QV_TRY(qv_json_unsigned(json, &number));
    if ((field->kind == QV_FIELD_I32 && number > INT32_MAX) ||
        (field->kind == QV_FIELD_I64 && number > INT64_MAX))
        return QV_FAIL(QV_ERROR_FORMAT, "%s is %" PRIu64 ", which overflows", field->name, number);
    memcpy(place, &number, field->kind == QV_FIELD_I32 ? sizeof(int32_t) : sizeof number);
    return QV_OK;
}

static qv_status read_value(qv_json *json, const qv_field_info *field, void *place) {
    double number;
    switch (field->kind) {
    case QV_FIELD_ENUM:
        return read_choice(json, field, place);
    case QV_FIELD_BOOL:
        *(bool *)place = qv_json_accept(json, "true");
        return *(bool *)place ? QV_OK : qv_json_expect(json, "false");
    case QV_FIELD_F64:
        return qv_json_number(json, place);
    case QV_FIELD_F32:
        QV_TRY(qv_json_number(json, &number));
        *(float *)place = (float)(fabs(number) > 2.0 * FLT_MAX ? number * INFINITY : number);
        return QV_OK;
    default:
        return read_integer(json, field, place);
    }
}

static qv_status read_member(qv_json *json, const char *key, void *user) {
    const qv_saved_options *options = user;
    if (options->seed && strcmp(key, "seed") == 0) return qv_json_unsigned(json, options->seed);
    for (size_t i = 0; i < options->type->field_count; i++) {
        const qv_field_info *field = &options->type->fields[i];
        if (is_plain(field) && strcmp(key, field->name) == 0)
            return read_value(json, field, (char *)options->value + field->offset);
    }
    return QV_FAIL(QV_ERROR_FORMAT, "it has the option \"%.40s\", which Quaver %s doesn't know",
                   key, QV_VERSION);
}

static qv_status parse(const char *text, qv_saved_options *options) {
    qv_builder copy = {0};
    qv_build(&copy, "%s", text);
    qv_json json = {copy.chars, copy.chars};
    qv_status status = qv_built(&copy);
    if (status == QV_OK) status = qv_json_object(&json, read_member, options);
    if (status == QV_OK) status = qv_json_expect_end(&json, copy.chars + copy.length);
    free(copy.chars);
    return status;
}

static qv_status read_options(const char *text, qv_saved_options *options, bool from_defaults) {
    if (!text) return from_defaults ? QV_FAIL(QV_ERROR_FORMAT, "the file lacks it") : QV_OK;
    if (from_defaults) { /* they depend on the first field, wherever the text has that */
        QV_TRY(parse(text, options));
        options->type->fill_defaults(options->value);
    }
    return parse(text, options);
}

qv_status qv_load_options(const qv_file *file, qv_saved_options options, bool from_defaults) {
    qv_builder key = {0};
    qv_build(&key, "%s%s", options.prefix, options.name);
    qv_status status = qv_built(&key);
    if (status == QV_OK) {
        status = read_options(qv_file_metadata(file, key.chars), &options, from_defaults);
        if (status != QV_OK) qv_prefix_error("metadata \"%.160s\": ", key.chars);
    }
    free(key.chars);
    return status;
}
