/* Tensor handles: a dtype, shape, strides and device over owned or borrowed memory. */
#ifndef QUAVER_TENSOR_H
#define QUAVER_TENSOR_H

#include "quaver/context.h"

#define QV_MAX_RANK 32

typedef enum qv_dtype { QV_F32 = 0, QV_F16, QV_BF16, QV_I8, QV_U8, QV_I32 } qv_dtype;

/* Bytes an element; 0 for a value that is no dtype. */
QV_API size_t qv_dtype_size(qv_dtype dtype);

/* "f32", "f16", "bf16", "i8", "u8", "i32", or "invalid". */
QV_API const char *qv_dtype_name(qv_dtype dtype);

/* A handle's description never changes, so threads may share it. */
typedef struct qv_tensor qv_tensor;

typedef struct qv_tensor_info {
    size_t size;
    void *data; /* the element at index 0; may be NULL if there are no elements */
    qv_dtype dtype;
    qv_device device;
    int32_t rank; /* 0 is a scalar */
    const int64_t *shape;
    const int64_t *strides; /* in elements, of any sign; NULL means packed row-major */
    bool read_only;         /* refused as an output */
} qv_tensor_info;

/* A new packed tensor of zeros on the context's device. */
QV_API qv_status qv_tensor_create(qv_context *context, qv_dtype dtype, int32_t rank,
                                  const int64_t *shape, qv_tensor **tensor);

/* The same on `device`: the CPU, pinned memory (from a GPU's context) or the context's GPU. */
QV_API qv_status qv_tensor_create_on(qv_context *context, qv_device device, qv_dtype dtype,
                                     int32_t rank, const int64_t *shape, qv_tensor **tensor);

/* A handle over the caller's memory; shape and strides are copied. `release` (optional) is called
 * once with `user` when nothing refers to the memory any more, and not if this call fails. */
QV_API qv_status qv_tensor_borrow(const qv_tensor_info *info, void (*release)(void *user),
                                  void *user, qv_tensor **tensor);

/* Another handle over `base`'s memory, which it keeps alive, starting `offset` elements from its
 * data. `strides` may be NULL for packed. Fails if the view would reach outside `base`. */
QV_API qv_status qv_tensor_view(const qv_tensor *base, int64_t offset, int32_t rank,
                                const int64_t *shape, const int64_t *strides, qv_tensor **view);

/* Frees the handle, and the memory once nothing else refers to it; NULL is allowed. Owned GPU
 * memory is freed in the order of the stream that it was made on. */
QV_API void qv_tensor_destroy(qv_tensor *tensor);

/* Fills `info`, whose `size` is set. Shape and strides (never NULL) live with the handle. */
QV_API qv_status qv_tensor_describe(const qv_tensor *tensor, qv_tensor_info *info);

/* Copies between tensors of one shape, on any two devices that the context reaches. Float types
 * convert, rounding to nearest even; other dtypes must match. A copy between a GPU and unpinned or
 * strided host memory has finished with the host memory on return; others are in stream order. */
QV_API qv_status qv_tensor_copy(qv_context *context, const qv_tensor *source,
                                qv_tensor *destination);

/* Copies all elements in from a packed row-major host buffer of the tensor's dtype, whose size must
 * be exactly `bytes`. Has finished with the buffer on return. */
QV_API qv_status qv_tensor_write(qv_context *context, const void *buffer, size_t bytes,
                                 qv_tensor *tensor);

/* Copies them out to such a buffer, after the work queued on the context's stream. */
QV_API qv_status qv_tensor_read(qv_context *context, const qv_tensor *tensor, void *buffer,
                                size_t bytes);

#endif
