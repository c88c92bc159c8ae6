"""Quaver: 8-bit and 4-bit models, layers and fine-tuning on CPUs and CUDA GPUs.

The ops take NumPy arrays or anything else that speaks DLPack, without a copy, run where their
inputs live, and return `Tensor`s. For PyTorch, import `quaver.torch`.
"""

from quaver import _native, errors
from quaver._context import Context, Info, info
from quaver._file import File, Int8Layer, StoredTensor
from quaver._formats import WeightSpec
from quaver._int8_weight import Int8Weight
from quaver._model.model import Model
from quaver._moments import decode_moment, encode_moment
from quaver._names import (
    Activation,
    Backward,
    Book,
    Format,
    Layout,
    Method,
    MlpInput,
    Mode,
    Pooling,
)
from quaver._ops import Ops as _Ops
from quaver._ops.blockwise import Blockwise, code_book
from quaver._ops.dense import MlpGradients, MlpPass
from quaver._ops.experts import ExpertsGradients
from quaver._ops.int8_primitives import DoubleQuantized, RowQuantized
from quaver._optimizer import Optimizer, OptimizerState
from quaver._tensor import Array, Tensor, asarray, zeros
from quaver._tensor import call_op as _call_op
from quaver._writer import Writer, save, serialize
from quaver.errors import QuaverError

__all__ = [
    "Activation",
    "Array",
    "Backward",
    "Blockwise",
    "Book",
    "Context",
    "DoubleQuantized",
    "ExpertsGradients",
    "File",
    "Format",
    "Info",
    "Int8Layer",
    "Int8Weight",
    "Layout",
    "Method",
    "MlpGradients",
    "MlpInput",
    "MlpPass",
    "Mode",
    "Model",
    "Optimizer",
    "OptimizerState",
    "Pooling",
    "QuaverError",
    "RowQuantized",
    "StoredTensor",
    "Tensor",
    "WeightSpec",
    "Writer",
    "activate",
    "activate_backward",
    "add",
    "argmax",
    "asarray",
    "attention",
    "attention_backward",
    "blockwise_dequantize",
    "blockwise_quantize",
    "choose_experts",
    "code_book",
    "cross_entropy",
    "cross_entropy_with_grad",
    "decode_moment",
    "dense",
    "dense_backward_input",
    "dense_backward_weight",
    "dense_saving",
    "embedding",
    "embedding_backward",
    "encode_moment",
    "errors",
    "experts",
    "experts_backward",
    "extract_columns",
    "head_loss",
    "head_loss_with_grad",
    "info",
    "int8_dequantize_product",
    "int8_dequantize_rows",
    "int8_linear",
    "int8_linear_backward_input",
    "int8_linear_backward_weight",
    "int8_linear_saving",
    "int8_matmul",
    "int8_mlp",
    "int8_mlp_backward",
    "int8_quantize_double",
    "int8_quantize_rows",
    "int8_tile",
    "int8_untile",
    "layer_norm",
    "lora_linear",
    "lora_linear_backward",
    "mlp",
    "mlp_backward",
    "pool",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rope_and_cache",
    "rope_backward",
    "sample",
    "save",
    "serialize",
    "weight_dequantize",
    "weight_embedding",
    "weight_quantize",
    "zeros",
]
__version__ = _native.version

_arrays = _Ops[Array, Tensor](_call_op, _call_op)
activate = _arrays.activate
activate_backward = _arrays.activate_backward
add = _arrays.add
argmax = _arrays.argmax
attention = _arrays.attention
attention_backward = _arrays.attention_backward
blockwise_dequantize = _arrays.blockwise_dequantize
blockwise_quantize = _arrays.blockwise_quantize
choose_experts = _arrays.choose_experts
cross_entropy = _arrays.cross_entropy
cross_entropy_with_grad = _arrays.cross_entropy_with_grad
dense = _arrays.dense
dense_backward_input = _arrays.dense_backward_input
dense_backward_weight = _arrays.dense_backward_weight
dense_saving = _arrays.dense_saving
embedding = _arrays.embedding
embedding_backward = _arrays.embedding_backward
experts = _arrays.experts
experts_backward = _arrays.experts_backward
extract_columns = _arrays.extract_columns
head_loss = _arrays.head_loss
head_loss_with_grad = _arrays.head_loss_with_grad
int8_dequantize_product = _arrays.int8_dequantize_product
int8_dequantize_rows = _arrays.int8_dequantize_rows
int8_linear = _arrays.int8_linear
int8_linear_backward_input = _arrays.int8_linear_backward_input
int8_linear_backward_weight = _arrays.int8_linear_backward_weight
int8_linear_saving = _arrays.int8_linear_saving
int8_matmul = _arrays.int8_matmul
int8_mlp = _arrays.int8_mlp
int8_mlp_backward = _arrays.int8_mlp_backward
int8_quantize_double = _arrays.int8_quantize_double
int8_quantize_rows = _arrays.int8_quantize_rows
int8_tile = _arrays.int8_tile
int8_untile = _arrays.int8_untile
layer_norm = _arrays.layer_norm
lora_linear = _arrays.lora_linear
lora_linear_backward = _arrays.lora_linear_backward
mlp = _arrays.mlp
mlp_backward = _arrays.mlp_backward
pool = _arrays.pool
rms_norm = _arrays.rms_norm
rms_norm_backward = _arrays.rms_norm_backward
rope = _arrays.rope
rope_and_cache = _arrays.rope_and_cache
rope_backward = _arrays.rope_backward
sample = _arrays.sample
weight_dequantize = _arrays.weight_dequantize
weight_embedding = _arrays.weight_embedding
weight_quantize = _arrays.weight_quantize
