/* A hash of a torch module's whole state, to tell quickly that nothing in it has changed.
 *
 * It covers the classes and attributes of the module and its children. Numbers, strings and
 * containers count by value, a plain tensor by its address, dtype, shape and strides, and a tensor
 * subclass by some of its attributes. Any other object counts by identity.
 */
#include "columns.h"
#include "functions.h"
#include "torch_host.h"

/* The levels end cycles. What lies deeper counts by identity. */
enum { MOST_MODULE_LEVELS = 16, MOST_VALUE_LEVELS = 8, KNOWN_NAMES = 32 };

typedef struct walk {
    uint64_t hash;
    PyTypeObject *module_type;
    PyObject *children_key;
    PyObject *ignored;  /* a frozenset of the modules' attributes */
    PyObject *followed; /* a tuple: the attributes of a tensor subclass, and of those in turn */
    /* The last module's attributes. The next one mostly has the same, in the same order. */
    PyObject *names[KNOWN_NAMES];
    bool is_ignored[KNOWN_NAMES];
} walk;

static void add_word(walk *state, uint64_t word) {
    state->hash = (state->hash ^ word) * 0x9e3779b97f4a7c15U;
    state->hash ^= state->hash >> 29;
}

static void add_address(walk *state, const void *address) {
    add_word(state, (uintptr_t)address);
}

static void add_memory(walk *state, PyObject *tensor) {
    torch_memory memory;
    if (!read_torch_memory(tensor, &memory)) return;
    add_address(state, memory.data);
    add_word(state, (uint64_t)memory.dtype);
    for (int64_t i = 0; i < memory.rank; i++) {
        add_word(state, (uint64_t)memory.shape[i]);
        add_word(state, (uint64_t)memory.strides[i]);
    }
}

/* NOLINTBEGIN(misc-no-recursion): `levels` bounds it */
static void add_value(walk *state, PyObject *value, int levels, bool is_followed);

static void add_entries(walk *state, PyObject *dict, int levels) {
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) {
        add_value(state, key, 0, false);
        add_value(state, value, levels, false);
    }
}

static void add_items(walk *state, PyObject *items, bool is_list, int levels) {
    for (Py_ssize_t i = 0, count = Py_SIZE(items); i < count; i++)
        add_value(state, (is_list ? PyList_GetItem : PyTuple_GetItem)(items, i), levels, false);
}

static void add_followed(walk *state, PyObject *object, int levels) {
    PyObject *attributes = PyObject_GenericGetDict(object, NULL);
    if (!attributes) {
        PyErr_Clear();
        add_address(state, object);
        return;
    }
    for (Py_ssize_t i = 0; i < Py_SIZE(state->followed); i++) {
        PyObject *value = PyDict_GetItemWithError(attributes, PyTuple_GetItem(state->followed, i));
        if (value) add_value(state, value, levels, true);
    }
    Py_DECREF(attributes);
}

static void add_object(walk *state, PyObject *value, int levels, bool is_followed) {
    const unsigned long flags = PyType_GetFlags(Py_TYPE(value));
    if (flags & Py_TPFLAGS_DICT_SUBCLASS)
        add_entries(state, value, levels);
    else if (flags & (Py_TPFLAGS_LIST_SUBCLASS | Py_TPFLAGS_TUPLE_SUBCLASS))
        add_items(state, value, flags & Py_TPFLAGS_LIST_SUBCLASS, levels);
    else if (is_followed || is_torch_tensor(value))
        add_followed(state, value, levels);
    else
        add_address(state, value);
}

static void add_value(walk *state, PyObject *value, int levels, bool is_followed) {
    if (value == Py_None || value == Py_True || value == Py_False) {
        add_address(state, value);
        return;
    }
    add_address(state, Py_TYPE(value));
    if (PyUnicode_CheckExact(value)) {
        add_word(state, (uint64_t)PyObject_Hash(value));
    } else if (PyLong_CheckExact(value)) {
        add_word(state, PyLong_AsUnsignedLongLongMask(value));
    } else if (PyFloat_CheckExact(value)) {
        const double number = PyFloat_AsDouble(value);
        uint64_t bits;
        memcpy(&bits, &number, sizeof bits);
        add_word(state, bits);
    } else if (is_plain_torch_tensor(value)) {
        add_memory(state, value);
    } else if (levels == 0) {
        add_address(state, value);
    } else {
        add_object(state, value, levels - 1, is_followed);
    }
}

static bool is_ignored(walk *state, PyObject *name, size_t place) {
    place %= KNOWN_NAMES;
    if (state->names[place] != name) {
        state->names[place] = name;
        state->is_ignored[place] = PySet_Contains(state->ignored, name) > 0;
    }
    return state->is_ignored[place];
}

static void add_module(walk *state, PyObject *module, int levels) {
    add_address(state, Py_TYPE(module));
    if (levels == 0 || !PyObject_TypeCheck(module, state->module_type)) return;
    PyObject *attributes = PyObject_GenericGetDict(module, NULL), *name, *value;
    if (!attributes) return;
    size_t place = 0;
    for (Py_ssize_t position = 0; PyDict_Next(attributes, &position, &name, &value); place++) {
        if (name == state->children_key || is_ignored(state, name, place)) continue;
        add_value(state, name, 0, false);
        add_value(state, value, MOST_VALUE_LEVELS, false);
    }
    PyObject *children = PyDict_GetItemWithError(attributes, state->children_key);
    for (Py_ssize_t position = 0; children && PyDict_Next(children, &position, &name, &value);) {
        add_value(state, name, 0, false);
        add_module(state, value, levels - 1);
    }
    add_word(state, (uint64_t)levels);
    Py_DECREF(attributes);
}
/* NOLINTEND(misc-no-recursion) */

/* Takes the module, nn.Module, `ignored` and `followed`. None if torch's tensors can't be read. */
static PyObject *fingerprint(PyObject *Py_UNUSED(extension), PyObject *args) {
    static PyObject *children_key;
    if (!children_key) children_key = PyUnicode_InternFromString("_modules");
    walk state = {.children_key = children_key};
    PyObject *module;
    if (!children_key ||
        !PyArg_ParseTuple(args, "OO!O!O!", &module, &PyType_Type, &state.module_type,
                          &PyFrozenSet_Type, &state.ignored, &PyTuple_Type, &state.followed))
        return NULL;
    if (!has_torch_getters()) Py_RETURN_NONE;
    /* The walk borrows its references, so no finalizer may run and change a container. */
    const int collected = PyGC_Disable();
    add_module(&state, module, MOST_MODULE_LEVELS);
    if (collected) PyGC_Enable();
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(state.hash);
}

PyMethodDef fingerprint_functions[] = {
    {"fingerprint", fingerprint, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
