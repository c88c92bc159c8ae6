/* The Node-API addon: qv_js_call on this thread, or on one of libuv's. */
#define NAPI_VERSION 8
#include <node_api.h>
#include <stdlib.h>

#include "bridge.h"

enum { REQUEST, REPLY, PAYLOAD, ARGUMENTS };

static napi_value fail(napi_env env, const char *cause) {
    (void)napi_throw_error(env, NULL, cause);
    return NULL;
}

static bool read_array(napi_env env, napi_value value, napi_typedarray_type wanted, void **data,
                       size_t *length) {
    napi_typedarray_type type;
    return napi_get_typedarray_info(env, value, &type, length, data, NULL, NULL) == napi_ok &&
           type == wanted;
}

/* The arguments are two Float64Arrays and, optionally, a Uint8Array. */
static bool read_message(napi_env env, napi_callback_info info, napi_value arguments[ARGUMENTS],
                         qv_js_message *message) {
    size_t count = ARGUMENTS;
    void *request, *reply;
    *message = (qv_js_message){0};
    if (napi_get_cb_info(env, info, &count, arguments, NULL, NULL) != napi_ok ||
        !read_array(env, arguments[REQUEST], napi_float64_array, &request,
                    &message->request_words) ||
        !read_array(env, arguments[REPLY], napi_float64_array, &reply, &message->reply_capacity))
        return false;
    message->request = request;
    message->reply = reply;
    return count <= PAYLOAD || read_array(env, arguments[PAYLOAD], napi_uint8_array,
                                          &message->payload, &message->payload_bytes);
}

static napi_value number(napi_env env, size_t value) {
    napi_value result = NULL;
    (void)napi_create_double(env, (double)value, &result);
    return result;
}

static napi_value call(napi_env env, napi_callback_info info) {
    napi_value arguments[ARGUMENTS];
    qv_js_message message;
    if (!read_message(env, info, arguments, &message)) return fail(env, "expected typed arrays");
    return number(env, qv_js_call(&message));
}

typedef struct job {
    qv_js_message message;
    size_t reply_words;
    napi_ref request, reply;
    napi_deferred promise;
    napi_async_work work;
} job;

static void run_job(napi_env env, void *data) {
    (void)env;
    job *running = data;
    running->reply_words = qv_js_call(&running->message);
}

static void finish_job(napi_env env, napi_status status, void *data) {
    (void)status; /* nothing cancels a job */
    job *done = data;
    if (done->promise)
        (void)napi_resolve_deferred(env, done->promise, number(env, done->reply_words));
    if (done->request) (void)napi_delete_reference(env, done->request);
    if (done->reply) (void)napi_delete_reference(env, done->reply);
    if (done->work) (void)napi_delete_async_work(env, done->work);
    free(done);
}

/* Takes no payload, as its owner could detach it meanwhile. */
static napi_value call_async(napi_env env, napi_callback_info info) {
    napi_value arguments[ARGUMENTS], name, promise;
    qv_js_message message;
    if (!read_message(env, info, arguments, &message) || message.payload)
        return fail(env, "expected two typed arrays");
    job *made = calloc(1, sizeof *made);
    if (!made) return fail(env, "out of memory for an asynchronous call");
    made->message = message;
    if (napi_create_reference(env, arguments[REQUEST], 1, &made->request) == napi_ok &&
        napi_create_reference(env, arguments[REPLY], 1, &made->reply) == napi_ok &&
        napi_create_string_utf8(env, "quaver", NAPI_AUTO_LENGTH, &name) == napi_ok &&
        napi_create_async_work(env, NULL, name, run_job, finish_job, made, &made->work) ==
            napi_ok &&
        napi_create_promise(env, &made->promise, &promise) == napi_ok &&
        napi_queue_async_work(env, made->work) == napi_ok)
        return promise;
    finish_job(env, napi_generic_failure, made);
    return fail(env, "Node refused to start an asynchronous call");
}

/* Tells the garbage collector how much memory hangs on the handles. */
static napi_value count_memory(napi_env env, napi_callback_info info) {
    size_t count = 1;
    napi_value argument;
    int64_t change, total;
    if (napi_get_cb_info(env, info, &count, &argument, NULL, NULL) != napi_ok ||
        napi_get_value_int64(env, argument, &change) != napi_ok)
        return fail(env, "expected a number of bytes");
    (void)napi_adjust_external_memory(env, change, &total);
    return NULL;
}

NAPI_MODULE_INIT() {
    const napi_property_descriptor functions[] = {
        {.utf8name = "call", .method = call},
        {.utf8name = "callAsync", .method = call_async},
        {.utf8name = "countMemory", .method = count_memory},
    };
    if (napi_define_properties(env, exports, sizeof functions / sizeof functions[0], functions) !=
        napi_ok)
        return fail(env, "the addon's functions couldn't be defined");
    return exports;
}
