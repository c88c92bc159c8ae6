/* Making, describing and converting an optimizer's state, and checking its options. */
#include "functions.h"
#include "handles.h"
#include "marshal.h"
#include "structs.h"

static PyObject *optimizer_state_create(PyObject *Py_UNUSED(module), PyObject *args) {
    locked_context *locked;
    qv_optimizer_entry entry = {.size = sizeof entry};
    STRUCT_ARGUMENT(options, "qv_optimizer_options");
    int bits, offload;
    long long min_8bit_size;
    if (!PyArg_ParseTuple(args, "O&O&O&iLp", as_context, &locked, as_tensor, &entry.param,
                          as_struct, &options, &bits, &min_8bit_size, &offload)) {
        return NULL;
    }
    const qv_optimizer_state_options storage = {sizeof storage, bits, min_8bit_size, offload};
    entry.options = options.value;
    qv_status status;
    WITH_CONTEXT(locked, status = qv_optimizer_state_create(locked->context, &storage, &entry));
    return status == QV_OK ? state_tensors(&entry) : raise_status(status);
}

static PyObject *optimizer_describe_state(PyObject *Py_UNUSED(module), PyObject *args) {
    STRUCT_ARGUMENT(options, "qv_optimizer_options");
    qv_optimizer_state_options storage = {.size = sizeof storage};
    long long values;
    if (!PyArg_ParseTuple(args, "O&iL", as_struct, &options, &storage.bits, &values)) return NULL;
    qv_state_tensor_info tensors[QV_MAX_STATE_TENSORS];
    size_t count;
    qv_status status =
        qv_optimizer_describe_state(options.value, &storage, values, tensors, &count);
    PyObject *rows = status == QV_OK ? PyTuple_New((Py_ssize_t)count) : raise_status(status);
    for (size_t index = 0; rows && index < count; index++) {
        const qv_state_tensor_info *info = &tensors[index];
        PyObject *row = Py_BuildValue("siLii", info->name, info->dtype, (long long)info->length,
                                      info->used, info->optional);
        if (!row || PyTuple_SetItem(rows, (Py_ssize_t)index, row) != 0) Py_CLEAR(rows);
    }
    return rows;
}

static PyObject *moment_convert(PyObject *Py_UNUSED(module), PyObject *args) {
    locked_context *locked;
    qv_tensor *values, *codes, *scales;
    int encodes, second;
    long long size;
    if (!PyArg_ParseTuple(args, "O&pO&O&O&pL", as_context, &locked, &encodes, as_tensor, &values,
                          as_tensor, &codes, as_tensor, &scales, &second, &size)) {
        return NULL;
    }
    qv_context *context = locked->context;
    qv_status status;
    WITH_CONTEXT(locked,
                 status = encodes ? qv_moment_encode(context, values, second, size, codes, scales)
                                  : qv_moment_decode(context, codes, scales, second, size, values));
    return outcome(status);
}

static PyObject *step_check_options(PyObject *Py_UNUSED(module), PyObject *fields) {
    STRUCT_ARGUMENT(options, "qv_step_options");
    return as_struct(fields, &options) ? outcome(qv_step_check_options(options.value)) : NULL;
}

static PyObject *optimizer_with_defaults(PyObject *Py_UNUSED(module), PyObject *args) {
    STRUCT_ARGUMENT(options, "qv_optimizer_options");
    PyObject *fields;
    if (!PyArg_ParseTuple(args, "O!", &PyDict_Type, &fields)) return NULL;
    return as_struct(fields, &options) ? plain_fields(options.type, options.value) : NULL;
}

PyMethodDef optimizer_state_functions[] = {
    {"optimizer_describe_state", optimizer_describe_state, METH_VARARGS, NULL},
    {"moment_convert", moment_convert, METH_VARARGS, NULL},
    {"step_check_options", step_check_options, METH_O, NULL},
    {"optimizer_state_create", optimizer_state_create, METH_VARARGS, NULL},
    {"optimizer_with_defaults", optimizer_with_defaults, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
