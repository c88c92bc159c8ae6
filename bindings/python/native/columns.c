/* Long columns of torch tensors: picking them from dicts, and keeping their handles between calls.
 *
 * An optimizer passes the same thousands of tensors at every step, and making a handle for each
 * takes several times as long as a GPU takes to step them. A kept handle owns nothing, and serves
 * again only if the tensor now in its place has the same address, dtype, shape and strides.
 */
#include "columns.h"

#include <dlfcn.h>

#include "torch_host.h"

#define CACHE_CAPSULE "quaver.column_cache"
#define MAX_CACHED_RANK 5

/* From torch's stable C interface. `tensor` points to an at::Tensor; 0 means success. */
static struct {
    size_t offset; /* of the at::Tensor in its Python object; 0 if any of this is missing */
    int32_t (*data)(void *tensor, void **data);
    int32_t (*dtype)(void *tensor, int32_t *dtype);
    int32_t (*gpu)(void *tensor, int32_t *index); /* -1 for the CPU */
    int32_t (*rank)(void *tensor, int64_t *rank);
    int32_t (*shape)(void *tensor, int64_t **shape);
    int32_t (*strides)(void *tensor, int64_t **strides);
} getters;

struct cache_slot {
    qv_tensor *handle;
    const char *implementation, *storage; /* torch's objects at the time; only for prefetching */
    void *data;
    int32_t torch_dtype;
    int16_t rank;
    int16_t gpu; /* -1 for the CPU */
    struct {
        int64_t size, stride;
    } dimensions[MAX_CACHED_RANK];
};

struct column_cache {
    bool is_open;
    size_t used;
    size_t capacity;
    cache_slot *slots;
};

bool find_torch_getters(void *library, PyObject *sample) {
    getters.offset = 0;
    if (!library) return false;
    *(void **)&getters.data = dlsym(library, "aoti_torch_get_data_ptr");
    *(void **)&getters.dtype = dlsym(library, "aoti_torch_get_dtype");
    *(void **)&getters.rank = dlsym(library, "aoti_torch_get_dim");
    *(void **)&getters.shape = dlsym(library, "aoti_torch_get_sizes");
    *(void **)&getters.strides = dlsym(library, "aoti_torch_get_strides");
    *(void **)&getters.gpu = dlsym(library, "aoti_torch_get_device_index");
    if (!getters.data || !getters.dtype || !getters.gpu || !getters.rank || !getters.shape ||
        !getters.strides) {
        return false;
    }
    /* An at::Tensor is one pointer, `_cdata`. Older versions put a flag before it. */
    PyObject *address = PyObject_GetAttrString(sample, "_cdata");
    const void *implementation = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    PyErr_Clear();
    for (size_t word = 0; implementation && word < 2; word++) {
        size_t offset = sizeof(PyObject) + word * sizeof(void *);
        if (*(void **)((char *)sample + offset) == implementation) getters.offset = offset;
    }
    return getters.offset != 0;
}

static void *payload_of(PyObject *tensor) {
    return (char *)tensor + getters.offset;
}

bool has_torch_getters(void) {
    return getters.offset != 0;
}

bool read_torch_memory(PyObject *tensor, torch_memory *memory) {
    void *payload = payload_of(tensor);
    if (getters.data(payload, &memory->data) || getters.dtype(payload, &memory->dtype) ||
        getters.rank(payload, &memory->rank))
        return false;
    return memory->rank == 0 ||
           !(getters.shape(payload, &memory->shape) || getters.strides(payload, &memory->strides));
}

column_cache *open_cache(PyObject *capsule) {
    column_cache *cache = PyCapsule_GetPointer(capsule, CACHE_CAPSULE);
    if (!cache || cache->is_open || !getters.offset) return NULL;
    cache->is_open = true;
    cache->used = 0;
    return cache;
}

void close_cache(column_cache *cache) {
    cache->is_open = false;
}

/* After a backward pass, none of what a later slot's check reads is in a cache. A stale address, or
 * a wrong guess at torch's layout, costs only speed. */
static void prefetch_slots(const column_cache *cache) {
    enum { LEAD = 6, LINE = 64, IMPLEMENTATION_LINES = 4 };
    if (cache->used + LEAD + LEAD >= cache->capacity) return;
    const cache_slot *slot = &cache->slots[cache->used + LEAD];
    __builtin_prefetch(slot + LEAD);
    __builtin_prefetch(&slot[LEAD].dimensions[1]);
    if (!slot->storage) return;
    for (ptrdiff_t line = 0; line < IMPLEMENTATION_LINES; line++)
        __builtin_prefetch(slot->implementation + line * LINE);
    __builtin_prefetch(slot->storage);
    __builtin_prefetch(slot->storage + LINE);
}

cache_slot *next_slot(column_cache *cache) {
    if (cache->used == cache->capacity) {
        size_t capacity = 2 * cache->capacity + 16;
        cache_slot *slots = realloc(cache->slots, capacity * sizeof *slots);
        if (!slots) return NULL;
        memset(slots + cache->used, 0, (capacity - cache->used) * sizeof *slots);
        cache->slots = slots;
        cache->capacity = capacity;
    }
    prefetch_slots(cache);
    return &cache->slots[cache->used++];
}

qv_tensor *reuse_slot(const cache_slot *slot, PyObject *tensor, int32_t *gpu) {
    torch_memory memory;
    if (!slot->handle || (slot->gpu < 0 && *gpu >= 0) || !read_torch_memory(tensor, &memory) ||
        memory.data != slot->data || memory.dtype != slot->torch_dtype ||
        memory.rank != slot->rank) {
        return NULL;
    }
    for (int64_t i = 0; i < memory.rank; i++) {
        if (memory.shape[i] != slot->dimensions[i].size ||
            memory.strides[i] != slot->dimensions[i].stride) {
            return NULL;
        }
    }
    if (*gpu < 0) *gpu = slot->gpu;
    return slot->handle;
}

/* An address tells the device, but not whether host memory is still pinned. */
bool fill_slot(cache_slot *slot, PyObject *tensor, const qv_tensor_info *info, qv_tensor *handle) {
    int32_t dtype;
    if (!info->data || info->device.kind == QV_DEVICE_PINNED || info->rank > MAX_CACHED_RANK ||
        (info->rank > 0 && !info->strides) || getters.dtype(payload_of(tensor), &dtype) != 0) {
        return false;
    }
    qv_tensor_destroy(slot->handle);
    slot->handle = handle;
    slot->implementation = *(const char **)payload_of(tensor);
    slot->storage = ((const char *const *)slot->implementation)[2]; /* past a vtable and counts */
    slot->data = info->data;
    slot->torch_dtype = dtype;
    slot->rank = (int16_t)info->rank;
    slot->gpu = (int16_t)(info->device.kind == QV_DEVICE_CUDA ? info->device.index : -1);
    for (int32_t i = 0; i < info->rank; i++) {
        slot->dimensions[i].size = info->shape[i];
        slot->dimensions[i].stride = info->strides[i];
    }
    return true;
}

static void drop_cache(PyObject *capsule) {
    column_cache *cache = PyCapsule_GetPointer(capsule, CACHE_CAPSULE);
    for (size_t i = 0; i < cache->capacity; i++) qv_tensor_destroy(cache->slots[i].handle);
    free(cache->slots);
    free(cache);
}

static PyObject *new_column_cache(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    column_cache *cache = calloc(1, sizeof *cache);
    PyObject *capsule = cache ? PyCapsule_New(cache, CACHE_CAPSULE, drop_cache) : PyErr_NoMemory();
    if (!capsule) free(cache);
    return capsule;
}

/* In one pass over the dicts, and several times as fast as a map() for each key. */
static bool pick_row(PyObject *dict, PyObject *columns, Py_ssize_t row, Py_ssize_t required) {
    PyObject *key;
    PyObject *column;
    for (Py_ssize_t position = 0; PyDict_Next(columns, &position, &key, &column); required--) {
        PyObject *value = PyDict_GetItemWithError(dict, key);
        if (!value && required > 0 && !PyErr_Occurred()) PyErr_SetObject(PyExc_KeyError, key);
        if (!value && PyErr_Occurred()) return false;
        PyList_SetItem(column, row, Py_NewRef(value ? value : Py_None));
    }
    return true;
}

static PyObject *pick_columns(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *dicts;
    PyObject *keys;
    Py_ssize_t required;
    if (!PyArg_ParseTuple(args, "O!O!n", &PyList_Type, &dicts, &PyTuple_Type, &keys, &required)) {
        return NULL;
    }
    Py_ssize_t rows = PyList_Size(dicts);
    PyObject *columns = PyDict_New();
    for (Py_ssize_t index = 0; columns && index < PyTuple_Size(keys); index++) {
        PyObject *column = PyList_New(rows);
        if (!column || PyDict_SetItem(columns, PyTuple_GetItem(keys, index), column) != 0) {
            Py_CLEAR(columns);
        }
        Py_XDECREF(column);
    }
    for (Py_ssize_t row = 0; columns && row < rows; row++) {
        PyObject *dict = PyList_GetItem(dicts, row);
        if (!dict || !pick_row(dict, columns, row, required)) Py_CLEAR(columns);
    }
    return columns;
}

/* Whether a list holds only plain tensors, all on one device. False if that can't be told. */
static PyObject *is_uniform(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *list;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &list)) return NULL;
    int32_t first = 0, gpu;
    for (Py_ssize_t row = 0, rows = PyList_Size(list); row < rows; row++) {
        PyObject *tensor = PyList_GetItem(list, row);
        if (!getters.offset || !is_plain_torch_tensor(tensor) ||
            getters.gpu(payload_of(tensor), &gpu) != 0 || (row > 0 && gpu != first)) {
            Py_RETURN_FALSE;
        }
        first = gpu;
    }
    Py_RETURN_TRUE;
}

PyMethodDef column_functions[] = {
    {"is_uniform", is_uniform, METH_VARARGS, NULL},
    {"column_cache", new_column_cache, METH_NOARGS, NULL},
    {"pick_columns", pick_columns, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
