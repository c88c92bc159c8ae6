"""The optional peers. One that is left out, missing or broken costs only its own rows."""

from __future__ import annotations

import functools
import importlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from bench.case import Row, Settings

BITSANDBYTES = "bitsandbytes"
COMPILE = "torch.compile"
GEMLITE = "GemLite"
LLAMA_CPP = "llama.cpp"
ONNXRUNTIME = "onnxruntime"
TORCH_FP8 = "torch-fp8"
TORCH_INT8 = "torch-int8"
NAMES = (BITSANDBYTES, COMPILE, GEMLITE, LLAMA_CPP, ONNXRUNTIME, TORCH_FP8, TORCH_INT8)

Layer = Callable[[torch.Tensor], torch.Tensor]
T = TypeVar("T")


def first_line(error: BaseException) -> str:
    """An exception, short enough for a table."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


class Lineup:
    """Builds a case's optional peers, and remembers why any is absent."""

    def __init__(self, settings: Settings) -> None:
        self._without = settings.without
        self._absent: dict[str, str] = {}

    def add(self, into: dict[str, T], name: str, build: Callable[[], T]) -> None:
        """Sets `into[name]` to what `build` makes, if it can."""
        if name in self._without or name in self._absent:
            return
        try:
            into[name] = build()
        except Exception as error:
            self._absent[name] = first_line(error)

    def absences(self) -> Iterator[Row]:
        """A row for each peer that was wanted and didn't run."""
        return (Row(f"over {name}", note=why) for name, why in self._absent.items())


def bitsandbytes() -> Any:
    """The package, without its warning on every call that isn't in f16."""
    import bitsandbytes

    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", message="MatMul8bitLt")
    return bitsandbytes


def bitsandbytes_linear(weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.nn.Module:
    """Linear8bitLt with threshold 6, in eval mode (on a CPU it trains in float)."""
    nn = bitsandbytes().nn
    with torch.device("meta"):
        layer = nn.Linear8bitLt(*weight.shape[::-1], False, has_fp16_weights=False, threshold=6.0)
    layer.weight = nn.Int8Params(weight.detach().cpu(), requires_grad=False)
    layer.bias = bias
    module: torch.nn.Module = layer.to(weight.device)  # the move quantizes
    return module.eval()


def bitsandbytes_nf4_linear(weight: torch.Tensor, nested: bool = True) -> torch.nn.Module:
    """Linear4bit in NF4, computing in the weight's dtype."""
    nn = bitsandbytes().nn
    layer = nn.Linear4bit(*weight.shape[::-1], False, weight.dtype, device="meta")
    layer.weight = nn.Params4bit(weight.detach(), compress_statistics=nested, quant_type="nf4")
    module: torch.nn.Module = layer.to(weight.device)  # the move quantizes
    return module


def swap_in_bitsandbytes(model: torch.nn.Module) -> None:
    """Replaces every nn.Linear below `model`."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is torch.nn.Linear:
                setattr(parent, name, bitsandbytes_linear(child.weight, child.bias))


def _quantize_rows(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = matrix.abs().amax(1).float().clamp(min=1e-12) / 127
    return (matrix / scales[:, None]).round_().to(torch.int8), scales


def _rowwise_linear(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    x_codes, x_scales = _quantize_rows(x)
    if len(x) <= 16:  # the integer product takes no fewer than 17 rows
        x_codes = torch.nn.functional.pad(x_codes, (0, 0, 0, 32 - len(x)))
    sums = torch._int_mm(x_codes, codes.t())[: len(x)]
    return (sums * x_scales[:, None] * scales).to(x.dtype)


@functools.cache
def compiled(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """The function under torch.compile, specialised for every shape that it meets."""
    importlib.import_module("torch._dynamo").config.cache_size_limit = 256
    return torch.compile(function, dynamic=False, fullgraph=True)


def compiled_rowwise_linear(weight: torch.Tensor) -> Layer:
    """torchao's recipe: a scale for each row of both operands, no outliers, torch.compile."""
    codes, scales = _quantize_rows(weight)
    function = compiled(_rowwise_linear)
    return lambda x: function(x, codes, scales)


def _fp8_rows(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / largest
    return (matrix / scales).to(torch.float8_e4m3fn), scales


def _fp8_linear(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    x_codes, x_scales = _fp8_rows(x)
    return torch._scaled_mm(
        x_codes, codes.t(), x_scales, scales.t(), out_dtype=x.dtype, use_fast_accum=True
    )


def compiled_fp8_linear(weight: torch.Tensor) -> Layer:
    """torch's FP8 product with a scale for each row of both operands, under torch.compile."""
    codes, scales = _fp8_rows(weight)
    function = compiled(_fp8_linear)
    return lambda x: function(x, codes, scales)


def gemlite_linear(weight: torch.Tensor) -> Layer:
    """GemLite's int8 layer, which quantizes x by row and has no outlier path."""
    helper = importlib.import_module("gemlite.helper")
    maker = helper.A8W8_int8_dynamic(device=weight.device, dtype=weight.dtype)
    layer: Layer = maker.from_weights(weight.clone())
    return layer


def torch_dynamic_linear(weight: torch.Tensor) -> Layer:
    """The op behind torch.ao's quantize_dynamic, with a scale for each weight row."""
    scales = weight.abs().amax(1) / 127
    zeros = torch.zeros(len(weight), dtype=torch.int64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # quantized tensors are deprecated
        codes = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(codes, None)
    return lambda x: torch.ops.quantized.linear_dynamic(x, packed, True)


@functools.cache
def _onnxruntime_options() -> Any:
    import onnxruntime

    options, threads = onnxruntime.SessionOptions(), torch.get_num_threads()
    bindings = onnxruntime.capi._pybind_state
    # Each rotating weight has a session. They share one pool, as the layers of a model would;
    # where a release can't do that, a session's threads must at least stop when its run ends.
    if hasattr(bindings, "set_global_thread_pool_sizes"):
        bindings.set_global_thread_pool_sizes(threads, 1)
        options.use_per_session_threads = False
    else:
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def onnx_linear_model(weight: torch.Tensor) -> bytes:
    """The fused op that onnxruntime runs for quantize_dynamic, with a scale for each weight row."""
    from onnx import TensorProto, helper, numpy_helper

    codes, scales = _quantize_rows(weight)
    domain = "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node("DynamicQuantizeMatMul", ["x", "w", "s"], ["y"], domain=domain)],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["M", weight.shape[1]])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["M", weight.shape[0]])],
        [
            numpy_helper.from_array(codes.t().contiguous().numpy(), "w"),
            numpy_helper.from_array(scales.numpy(), "s"),
        ],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(domain, 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString())


def onnxruntime_linear(weight: torch.Tensor) -> Layer:
    """That op in a session of its own."""
    import onnxruntime

    model = onnx_linear_model(weight)
    session = onnxruntime.InferenceSession(model, _onnxruntime_options(), ["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])
