/* The extension's entry point. */
#include "columns.h"
#include "formats.h"
#include "functions.h"
#include "handles.h"
#include "model.h"
#include "torch_host.h"

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "quaver._native",
    .m_doc = "libquaver's handles, and a function for each entry of its op table.",
    .m_size = -1,
    .m_methods = handle_functions,
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *ops = module ? make_op_functions() : NULL;
    PyObject *formats = ops ? describe_formats() : NULL;
    bool made = formats && PyModule_AddObjectRef(module, "formats", formats) == 0 &&
                PyModule_AddObjectRef(module, "ops", ops) == 0 &&
                PyModule_AddFunctions(module, dlpack_functions) == 0 &&
                PyModule_AddFunctions(module, file_functions) == 0 &&
                PyModule_AddFunctions(module, format_functions) == 0 &&
                PyModule_AddFunctions(module, fingerprint_functions) == 0 &&
                PyModule_AddFunctions(module, graph_functions) == 0 &&
                PyModule_AddFunctions(module, writer_functions) == 0 &&
                PyModule_AddFunctions(module, optimizer_state_functions) == 0 &&
                PyModule_AddFunctions(module, model_functions) == 0 &&
                PyModule_AddFunctions(module, adapter_functions) == 0 &&
                PyModule_AddFunctions(module, torch_functions) == 0 &&
                PyModule_AddFunctions(module, column_functions) == 0 &&
                PyModule_AddStringConstant(module, "version", qv_version()) == 0;
    Py_XDECREF(formats);
    Py_XDECREF(ops);
    if (!made) Py_CLEAR(module);
    return module;
}
