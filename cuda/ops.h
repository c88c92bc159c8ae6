/* The CUDA back end's ops; backend/op_args.h describes their arguments. */
#ifndef QV_CUDA_OPS_H
#define QV_CUDA_OPS_H

#include "session.h"

qv_status qv_cuda_copy(qv_call *call, const qv_copy_args *args);
qv_status qv_cuda_activate(qv_call *call, const qv_activate_args *args);
qv_status qv_cuda_activate_backward(qv_call *call, const qv_activate_backward_args *args);
qv_status qv_cuda_sum_columns(qv_call *call, const qv_sum_columns_args *args);
qv_status qv_cuda_dense(qv_call *call, const qv_dense_args *args);
qv_status qv_cuda_dense_backward_input(qv_call *call, const qv_dense_backward_input_args *args);
qv_status qv_cuda_dense_backward_weight(qv_call *call, const qv_dense_backward_weight_args *args);
qv_status qv_cuda_int8_linear(qv_call *call, const qv_int8_linear_args *args);
qv_status qv_cuda_int8_backward_input(qv_call *call, const qv_int8_backward_input_args *args);
qv_status qv_cuda_int8_backward_weight(qv_call *call, const qv_int8_backward_weight_args *args);
qv_status qv_cuda_int8_quantize_rows(qv_call *call, const qv_int8_quantize_args *args);
qv_status qv_cuda_int8_quantize_columns(qv_call *call, const qv_int8_quantize_args *args);
qv_status qv_cuda_int8_dequantize_rows(qv_call *call, const qv_int8_dequantize_rows_args *args);
qv_status qv_cuda_int8_matmul(qv_call *call, const qv_int8_matmul_args *args);
qv_status qv_cuda_int8_dequantize_product(qv_call *call,
                                          const qv_int8_dequantize_product_args *args);
qv_status qv_cuda_int8_transform(qv_call *call, const qv_int8_transform_args *args);
qv_status qv_cuda_extract_columns(qv_call *call, const qv_extract_columns_args *args);
qv_status qv_cuda_embedding(qv_call *call, const qv_embedding_args *args);
qv_status qv_cuda_embedding_backward(qv_call *call, const qv_embedding_args *args);
qv_status qv_cuda_cross_entropy(qv_call *call, const qv_cross_entropy_args *args);
qv_status qv_cuda_blockwise_quantize(qv_call *call, const qv_blockwise_quantize_args *args);
qv_status qv_cuda_blockwise_dequantize(qv_call *call, const qv_blockwise_dequantize_args *args);
qv_status qv_cuda_finite_mean(qv_call *call, const qv_finite_mean_args *args);
qv_status qv_cuda_optimizer_step(qv_call *call, const qv_optimizer_step_args *args);

#endif
