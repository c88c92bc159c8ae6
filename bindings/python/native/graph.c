/* Recording the ops that a Python function calls on a GPU's torch tensors, and replaying them. */
#include "functions.h"
#include "handles.h"
#include "torch_host.h"

DEFINE_CAPSULE(graph, "quaver.graph", qv_graph_destroy)

/* Its exception stays pending, and graph_record's caller gets it. */
static qv_status call_work(void *work) {
    PyObject *result = PyObject_CallNoArgs(work);
    const qv_status status = result ? QV_OK : QV_ERROR_ARGUMENT;
    Py_XDECREF(result);
    return status;
}

static PyObject *graph_record(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned char gpu;
    PyObject *work;
    qv_context *context = PyArg_ParseTuple(args, "bO", &gpu, &work) ? torch_context(gpu) : NULL;
    if (!context) return NULL;
    qv_graph *graph = NULL;
    const qv_status status = qv_graph_record(context, call_work, work, &graph);
    return wrap_graph(status, graph);
}

static PyObject *graph_replay(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned char gpu;
    qv_graph *graph;
    qv_context *context =
        PyArg_ParseTuple(args, "bO&", &gpu, as_graph, &graph) ? torch_context(gpu) : NULL;
    if (!context) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const qv_status status = qv_graph_replay(context, graph);
    PyEval_RestoreThread(thread);
    return status == QV_OK ? Py_NewRef(Py_None) : raise_status(status);
}

PyMethodDef graph_functions[] = {
    {"graph_record", graph_record, METH_VARARGS, NULL},
    {"graph_replay", graph_replay, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
