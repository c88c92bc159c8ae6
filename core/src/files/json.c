#include "files/json.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DEPTH = 64, MAX_DIGITS = 64 };

static bool is_surrogate(uint32_t code) {
    return code >= 0xD800 && code <= 0xDFFF;
}

bool qv_is_utf8(const char *text, size_t bytes) {
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    const uint8_t *at = (const uint8_t *)text, *end = at + bytes;
    while (at < end) {
        const uint8_t lead = *at++;
        if (lead < 0x80) continue;
        const int more = (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0);
        if (more == 0 || lead >= 0xF8 || end - at < more) return false;
        uint32_t code = lead & 0x3F >> more;
        for (int i = 0; i < more; i++, at++) {
            if ((*at & 0xC0) != 0x80) return false;
            code = code << 6 | (*at & 0x3F);
        }
        if (code < least[more] || code > 0x10FFFF || is_surrogate(code)) return false;
    }
    return true;
}

static qv_status unexpected(const qv_json *json, const char *wanted) {
    return QV_FAIL(QV_ERROR_FORMAT, "expected %s at byte %td of its JSON", wanted,
                   json->at - json->start);
}

static void skip_space(qv_json *json) {
    json->at += strspn(json->at, " \t\n\r");
}

static size_t count_digits(const char *text) {
    return strspn(text, "0123456789");
}

bool qv_json_accept(qv_json *json, const char *token) {
    skip_space(json);
    const size_t length = strlen(token);
    if (strncmp(json->at, token, length) != 0) return false;
    json->at += length;
    return true;
}

qv_status qv_json_expect(qv_json *json, const char *token) {
    if (qv_json_accept(json, token)) return QV_OK;
    qv_text quoted = {""};
    qv_append(&quoted, "'%s'", token);
    return unexpected(json, quoted.chars);
}

qv_status qv_json_expect_end(qv_json *json, const char *end) {
    skip_space(json);
    return json->at == end ? QV_OK : unexpected(json, "nothing more");
}

/* Reads \uXXXX; gives 0 for anything else. */
static uint32_t read_code_unit(qv_json *json) {
    char digits[5] = "";
    if (strncmp(json->at, "\\u", 2) != 0) return 0;
    for (int i = 0; i < 4 && json->at[2 + i]; i++) digits[i] = json->at[2 + i];
    if (strspn(digits, "0123456789abcdefABCDEF") < 4) return 0;
    json->at += 6;
    return (uint32_t)strtoul(digits, NULL, 16);
}

/* An escape is longer than what it stands for, so `out` never passes the cursor. */
static qv_status decode_escape(qv_json *json, char **out) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = json->at[1] ? strchr(letters, json->at[1]) : NULL;
    if (letter) {
        *(*out)++ = meanings[letter - letters];
        json->at += 2;
        return QV_OK;
    }
    uint32_t code = read_code_unit(json);
    if (code >> 10 == 0xD800 >> 10) {
        const uint32_t low = read_code_unit(json);
        if (low >> 10 == 0xDC00 >> 10) code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    }
    if (code == 0 || is_surrogate(code))
        return unexpected(json, "the escape of a character other than NUL");
    static const uint8_t leads[] = {0, 0xC0, 0xE0, 0xF0};
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *(*out)++ = (char)(leads[more] | code >> 6 * more);
    while (more-- > 0) *(*out)++ = (char)(0x80 | (code >> 6 * more & 0x3F));
    return QV_OK;
}

qv_status qv_json_string(qv_json *json, const char **string) {
    if (!qv_json_accept(json, "\"")) return unexpected(json, "a string");
    char *out = json->at;
    *string = out;
    while (*json->at != '"') {
        if ((uint8_t)*json->at < ' ') return unexpected(json, "the end of a string");
        if (*json->at == '\\')
            QV_TRY(decode_escape(json, &out));
        else
            *out++ = *json->at++;
    }
    json->at++;
    *out = '\0';
    return QV_OK;
}

qv_status qv_json_unsigned(qv_json *json, uint64_t *number) {
    skip_space(json);
    const size_t digits = count_digits(json->at);
    const char next = json->at[digits];
    bool wrong = digits == 0 || (digits > 1 && *json->at == '0') || (next && strchr(".eE", next));
    *number = 0;
    for (size_t i = 0; i < digits && !wrong; i++)
        wrong = __builtin_mul_overflow(*number, 10, number) ||
                __builtin_add_overflow(*number, json->at[i] - '0', number);
    if (wrong) return unexpected(json, "a whole number from 0 to 2^64 - 1");
    json->at += digits;
    return QV_OK;
}

qv_status qv_json_number(qv_json *json, double *number) {
    const double sign = qv_json_accept(json, "-") ? -1 : 1;
    if (qv_json_accept(json, "Infinity")) {
        *number = sign * INFINITY;
        return QV_OK;
    }
    const char *whole = json->at;
    const size_t whole_digits = count_digits(whole);
    const char *fraction = whole + whole_digits + (whole[whole_digits] == '.');
    const size_t fraction_digits = count_digits(fraction);
    if (whole_digits == 0 || whole_digits + fraction_digits > MAX_DIGITS)
        return unexpected(json, "a number");
    json->at += fraction + fraction_digits - whole;
    long exponent = 0;
    if (*json->at == 'e' || *json->at == 'E') {
        const size_t digits =
            count_digits(json->at + 1 + (json->at[1] == '-' || json->at[1] == '+'));
        if (digits == 0 || digits > 4) return unexpected(json, "an exponent");
        exponent = strtol(json->at + 1, &json->at, 10);
    }
    /* Without a decimal point, the text means the same in every locale. */
    qv_text plain = {""};
    qv_append(&plain, "%.*s%.*se%ld", (int)whole_digits, whole, (int)fraction_digits, fraction,
              exponent - (long)fraction_digits);
    *number = sign * strtod(plain.chars, NULL);
    return QV_OK;
}

qv_status qv_json_object(qv_json *json, qv_json_member *member, void *user) {
    QV_TRY(qv_json_expect(json, "{"));
    if (qv_json_accept(json, "}")) return QV_OK;
    do {
        const char *key;
        QV_TRY(qv_json_string(json, &key));
        QV_TRY(qv_json_expect(json, ":"));
        QV_TRY(member(json, key, user));
    } while (qv_json_accept(json, ","));
    return qv_json_expect(json, "}");
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_DEPTH */
static qv_status skip_value(qv_json *json, const char *key, void *depth) {
    int deeper = *(int *)depth + 1;
    double number;
    if (deeper > MAX_DEPTH) return unexpected(json, "less nesting");
    if (qv_json_accept(json, "null") || qv_json_accept(json, "true") ||
        qv_json_accept(json, "false"))
        return QV_OK;
    if (*json->at == '"') return qv_json_string(json, &key);
    if (*json->at == '{') return qv_json_object(json, skip_value, &deeper);
    if (!qv_json_accept(json, "[")) return qv_json_number(json, &number);
    if (qv_json_accept(json, "]")) return QV_OK;
    do QV_TRY(skip_value(json, key, &deeper));
    while (qv_json_accept(json, ","));
    return qv_json_expect(json, "]");
}

qv_status qv_json_skip(qv_json *json) {
    int depth = 0;
    return skip_value(json, NULL, &depth);
}
