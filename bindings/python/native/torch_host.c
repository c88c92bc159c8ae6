/* Running as PyTorch's guest without linking it: its tensors, streams, allocator and threads. */
#include "torch_host.h"

#include <dlfcn.h>
#include <pthread.h>

#include "columns.h"
#include "dlpack_abi.h"
#include "errors.h"
#include "handles.h"
#include "torch_threads.h"

#define MAX_GPUS 128 /* torch's device index is 8 bits, signed */

/* What attach_torch was given. quaver/torch/_host.py says what each does. */
static struct {
    PyTypeObject *tensor_type;
    PyTypeObject *parameter_type;
    PyObject *describe;
    PyObject *thread_count;
    PyObject *current_stream;
    PyObject *allocate;
    PyObject *release;
    const dl_exchange *exchange; /* NULL in older versions */
} torch;

bool is_torch_tensor(PyObject *object) {
    return torch.tensor_type && (Py_TYPE(object) == torch.parameter_type ||
                                 PyObject_TypeCheck(object, torch.tensor_type));
}

bool is_plain_torch_tensor(PyObject *object) {
    return Py_TYPE(object) == torch.tensor_type || Py_TYPE(object) == torch.parameter_type;
}

/* DLPack can't say that z.conj().imag is negated. Such a view skips every other value in memory,
 * so most tensors needn't be asked. */
static bool may_be_negated(PyObject *tensor, const qv_tensor_info *info) {
    int32_t last = info->rank - 1;
    if (last >= 0 && info->shape[last] > 1 && (!info->strides || info->strides[last] == 1)) {
        return false;
    }
    PyObject *negated = PyObject_CallMethod(tensor, "is_neg", NULL);
    Py_XDECREF(negated);
    return negated != Py_False;
}

bool describe_torch_tensor(PyObject *tensor, const char *name, tensor_description *description) {
    qv_tensor_info *info = &description->info;
    if (torch.exchange && is_plain_torch_tensor(tensor)) {
        dl_tensor source;
        if (torch.exchange->describe(tensor, &source) == 0 &&
            read_dl_tensor(&source, info) == QV_OK && !may_be_negated(tensor, info)) {
            return true;
        }
        PyErr_Clear(); /* the slow way says better what is wrong */
    }
    *info = (qv_tensor_info){
        .size = sizeof *info, .shape = description->shape, .strides = description->strides};
    PyObject *fields = PyObject_CallFunction(torch.describe, "Os", tensor, name);
    PyObject *address;
    PyObject *shape;
    PyObject *strides;
    bool read = fields &&
                PyArg_ParseTuple(fields, "Oi(ii)OO", &address, &info->dtype, &info->device.kind,
                                 &info->device.index, &shape, &strides) &&
                read_dimensions(shape, 0, description->shape, &info->rank) &&
                read_dimensions(strides, 0, description->strides, &info->rank);
    if (read) info->data = PyLong_AsVoidPtr(address);
    Py_XDECREF(fields);
    return read && !PyErr_Occurred();
}

/* {"dtype": torch.float32} and so on. torch only reads them. */
static PyObject *dtype_keyword(qv_dtype dtype) {
    static const char *const names[] = {"float32", "float16", "bfloat16", "int8", "uint8", "int32"};
    static PyObject *keywords[sizeof names / sizeof *names];
    if (keywords[dtype]) return keywords[dtype];
    PyObject *module = PyImport_ImportModule("torch");
    if (module)
        keywords[dtype] =
            Py_BuildValue("{sN}", "dtype", PyObject_GetAttrString(module, names[dtype]));
    Py_XDECREF(module);
    return keywords[dtype];
}

PyObject *new_torch_tensor(PyObject *like, const qv_dtype *dtype, PyObject *shape) {
    static PyObject *new_empty;
    if (!like) return raise_error(QV_ERROR_DTYPE, "expected a torch.Tensor among the inputs");
    if (!new_empty) new_empty = PyUnicode_InternFromString("new_empty");
    PyObject *keyword = dtype ? dtype_keyword(*dtype) : NULL;
    PyObject *method = new_empty && (keyword || !dtype) ? PyObject_GetAttr(like, new_empty) : NULL;
    /* torch parses separate sizes faster than a tuple of them. */
    PyObject *sizes = PyTuple_Size(shape) > 0 ? Py_NewRef(shape) : PyTuple_Pack(1, shape);
    PyObject *tensor = method && sizes ? PyObject_Call(method, sizes, keyword) : NULL;
    Py_XDECREF(sizes);
    Py_XDECREF(method);
    return tensor;
}

/* Consumes a call's result, an address. */
static void *address_from(PyObject *result) {
    void *address = result ? PyLong_AsVoidPtr(result) : NULL;
    Py_XDECREF(result);
    return address;
}

/* The exception of a failure stays pending on this thread, and the op's caller gets it. */
static void *allocate_scratch(void *user, size_t bytes, qv_device device, void *stream) {
    (void)user;
    if (device.kind != QV_DEVICE_CUDA) return NULL;
    PyGILState_STATE gil = PyGILState_Ensure();
    void *memory =
        address_from(PyObject_CallFunction(torch.allocate, "KiN", (unsigned long long)bytes,
                                           device.index, PyLong_FromVoidPtr(stream)));
    PyGILState_Release(gil);
    return memory;
}

/* A graph's scratch may go while an exception is pending, as when its recording has failed. */
static void release_scratch(void *user, void *memory, size_t bytes, qv_device device,
                            void *stream) {
    (void)user, (void)bytes, (void)device, (void)stream;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    PyObject *result = PyObject_CallFunction(torch.release, "N", PyLong_FromVoidPtr(memory));
    if (!result) PyErr_WriteUnraisable(torch.release);
    Py_XDECREF(result);
    PyErr_Restore(type, exception, traceback);
    PyGILState_Release(gil);
}

static pthread_key_t contexts_key; /* to a thread's contexts: the CPU's, then each GPU's */

static void destroy_contexts(void *value) {
    qv_context **contexts = value;
    for (int slot = 0; slot <= MAX_GPUS; slot++) qv_context_destroy(contexts[slot]);
    free(value);
}

static qv_context **context_slot(int32_t gpu) {
    qv_context **contexts = pthread_getspecific(contexts_key);
    if (!contexts) {
        contexts = calloc(MAX_GPUS + 1, sizeof(qv_context *));
        if (!contexts || pthread_setspecific(contexts_key, contexts) != 0) {
            free(contexts);
            PyErr_NoMemory();
            return NULL;
        }
    }
    return &contexts[gpu + 1];
}

static qv_status create_context(int32_t gpu, qv_context **context) {
    qv_context_options options = qv_context_defaults();
    if (gpu >= 0) {
        options.device = (qv_device){QV_DEVICE_CUDA, gpu};
        options.allocator = (qv_allocator){allocate_scratch, release_scratch, NULL};
    } else {
        options.device.kind = QV_DEVICE_CPU;
        options.parallel_for = torch_threads();
    }
    return qv_context_create(&options, context);
}

static qv_status follow_stream(qv_context *context, int32_t gpu) {
    void *stream = address_from(PyObject_CallFunction(torch.current_stream, "i", gpu));
    return PyErr_Occurred() ? QV_ERROR_ARGUMENT : qv_context_set_stream(context, stream);
}

static qv_status follow_thread_count(qv_context *context) {
    PyObject *count = PyObject_CallNoArgs(torch.thread_count);
    long threads = count ? PyLong_AsLong(count) : -1;
    Py_XDECREF(count);
    return qv_context_set_threads(context, (int32_t)threads);
}

qv_context *torch_context(int32_t gpu) {
    if (!torch.tensor_type || gpu >= MAX_GPUS) {
        raise_error(QV_ERROR_ARGUMENT, "these tensors need a quaver.Context");
        return NULL;
    }
    qv_context **slot = context_slot(gpu);
    if (!slot) return NULL;
    qv_status status = *slot ? QV_OK : create_context(gpu, slot);
    if (status == QV_OK) status = gpu >= 0 ? follow_stream(*slot, gpu) : follow_thread_count(*slot);
    if (status == QV_OK) return *slot;
    raise_status(status);
    return NULL;
}

static const dl_exchange *usable_exchange(PyObject *capsule) {
    if (!PyCapsule_IsValid(capsule, "dlpack_exchange_api")) return NULL;
    const dl_exchange *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    return exchange->major == DL_MAJOR_VERSION && exchange->describe ? exchange : NULL;
}

static PyObject *attach_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    static PyObject *attached; /* keeps everything in `torch` alive */
    PyObject *exchange;
    PyObject *sample;
    const char *path;
    if (!attached && pthread_key_create(&contexts_key, destroy_contexts) != 0) {
        return PyErr_NoMemory();
    }
    if (!PyArg_ParseTuple(args, "O!O!OOsOOOOO", &PyType_Type, &torch.tensor_type, &PyType_Type,
                          &torch.parameter_type, &sample, &exchange, &path, &torch.describe,
                          &torch.thread_count, &torch.current_stream, &torch.allocate,
                          &torch.release)) {
        torch.tensor_type = NULL;
        return NULL;
    }
    Py_XDECREF(attached);
    attached = Py_NewRef(args);
    torch.exchange = usable_exchange(exchange);
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD); /* searched with its needs */
    bool has_threads = find_torch_threads(library);
    bool has_getters = find_torch_getters(library, sample);
    if (library) dlclose(library);
    return Py_BuildValue("NNN", PyBool_FromLong(torch.exchange != NULL),
                         PyBool_FromLong(has_threads), PyBool_FromLong(has_getters));
}

PyMethodDef torch_functions[] = {
    {"attach_torch", attach_torch, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
