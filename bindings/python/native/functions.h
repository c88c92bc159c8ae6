/* The module's functions, from the files that offer nothing else. */
#ifndef QV_PYTHON_FUNCTIONS_H
#define QV_PYTHON_FUNCTIONS_H

#include "common.h"

extern PyMethodDef dlpack_functions[];
extern PyMethodDef file_functions[];
extern PyMethodDef fingerprint_functions[];
extern PyMethodDef graph_functions[];
extern PyMethodDef optimizer_state_functions[];
extern PyMethodDef writer_functions[];
PyObject *make_op_functions(void); /* a dict of them, by name */

#endif
