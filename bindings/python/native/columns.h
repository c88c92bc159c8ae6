/* Kept handles of torch tensors. Only open_cache, given something that is no cache, sets an
 * exception. */
#ifndef QV_PYTHON_COLUMNS_H
#define QV_PYTHON_COLUMNS_H

#include "common.h"

typedef struct column_cache column_cache;
typedef struct cache_slot cache_slot;

/* The sizes last as long as the tensor is unchanged. */
typedef struct torch_memory {
    void *data;
    int32_t dtype; /* torch's */
    int64_t rank;
    int64_t *shape, *strides;
} torch_memory;

extern PyMethodDef column_functions[];
bool find_torch_getters(void *library, PyObject *sample);
bool has_torch_getters(void);
bool read_torch_memory(PyObject *tensor, torch_memory *memory); /* needs those getters */
column_cache *open_cache(PyObject *capsule); /* NULL while another call has it open */
void close_cache(column_cache *cache);
cache_slot *next_slot(column_cache *cache); /* may be NULL; moves the earlier ones */
/* The slot's handle if it describes the plain `tensor`. `gpu` is the call's, or -1 until known. */
qv_tensor *reuse_slot(const cache_slot *slot, PyObject *tensor, int32_t *gpu);
/* Whether the slot took `handle` over. */
bool fill_slot(cache_slot *slot, PyObject *tensor, const qv_tensor_info *info, qv_tensor *handle);

#endif
