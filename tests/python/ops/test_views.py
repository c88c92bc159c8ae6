"""Every op gives for random views of its inputs what it gives for their packed copies."""

import random

import numpy as np
import pytest
import torch

import quaver
from quaver.torch import functional

TRIALS = 12
SIZES = 0, 1, 2, 3, 7, 16, 33, 70
FLOATS = torch.float32, torch.float16, torch.bfloat16
ACTIVATIONS = "relu", "gelu", "gelu_approx", "sqrelu", "silu", "swiglu"
LAYOUTS = "row", "col32", "col_turing", "col_ampere"
METHODS = "adam", "lamb", "lars", "lion", "sgd", "rmsprop", "adagrad", "ademamix"


class Draw(random.Random):
    """One trial's sizes and options, and makers of tensors that fit them."""

    def __init__(self, seed):
        super().__init__(seed)
        self.rows = tuple(self.choice(SIZES[:5]) for _ in range(self.randrange(4)))
        self.k, self.h, self.p = (self.choice(SIZES[1:]) for _ in range(3))
        self.dtype, self.activation = self.choice(FLOATS), self.choice(ACTIVATIONS)
        self.n = 2 * self.h if self.activation == "swiglu" else self.h
        self.fused = {"activation": self.activation}
        self.int8 = {"mode": self.choice(["auto", "llm_int8", "weight_only"]), "threshold": 2.0}
        self.backward = {"backward": self.choice(["float", "int8"])}
        self.layout = self.choice(LAYOUTS)

    def floats(self, *shape):
        return torch.randn(shape).to(self.dtype)

    def batch(self, width):
        return self.floats(*self.rows, width)

    def bias(self, width):
        return self.choice([None, torch.randn(width).to(self.choice(FLOATS))])

    def integers(self, dtype, low, high, *shape):
        return torch.randint(low, high, shape, dtype=dtype)

    def codes(self, *shape):
        return self.integers(torch.int8, -128, 128, *shape)

    def indices(self, limit, *shape):
        return self.integers(torch.int32, 0, limit, *shape)

    def weight(self, rows, columns):
        return self.codes(rows, columns), torch.rand(rows)

    def mlp(self, matrix):
        first, second = matrix(self.n, self.k), matrix(self.p, self.h)
        return self.batch(self.k), first, self.bias(self.n), second, self.bias(self.p)


def blockwise_dequantize(d):
    nested, book = d.random() < 0.5, d.choice([None, torch.randn(256)])
    packed = functional.blockwise_quantize(d.batch(d.k), block_size=32, nested=nested)
    return *packed, {"block_size": 32, "custom_book": book, "dtype": d.dtype}


def experts(d):
    routing = d.indices(d.p + 1, *d.rows, 2), d.batch(2)
    stacks = d.weight(d.p * 2 * d.h, d.k), d.weight(d.p * d.k, d.h)
    adapter = {"down_a": d.floats(d.p * 3, d.h), "down_b": d.floats(d.p * d.k, 3)}
    return d.batch(d.k), *routing, *stacks, d.int8 | d.choice([{}, adapter])


def adapted(d, *bias):
    weight = d.choice([d.floats, d.weight])(d.n, d.k)
    return d.batch(d.k), weight, *bias, d.floats(d.p, d.k), d.floats(d.n, d.p), {"dropout": 0.2}


def attention_backward(d):
    grad_y, q, y = (d.floats(d.n, 4, 8) for _ in range(3))
    return grad_y, q, d.floats(d.p, 2, 8), d.floats(d.p, 2, 8), y, torch.rand(d.n, 4) + 3, {}


# Each op's arguments, and then its keywords.
CALLS = {
    "activate": lambda d: (d.batch(d.n), d.fused),
    "activate_backward": lambda d: (d.batch(d.h), d.batch(d.n), d.fused | {"bias_dtype": d.dtype}),
    "blockwise_dequantize": blockwise_dequantize,
    "blockwise_quantize": lambda d: (d.batch(d.k), {"block_size": 32, "nested": d.random() < 0.5}),
    "choose_experts": lambda d: (d.batch(d.k + 1), {}),
    "cross_entropy": lambda d: (d.batch(d.k), d.indices(d.k, *d.rows), {}),
    "cross_entropy_with_grad": lambda d: CALLS["cross_entropy"](d),
    "dense": lambda d: (*d.mlp(d.floats)[:3], d.fused),
    "dense_backward_input": lambda d: (d.batch(d.p), d.floats(d.p, d.h), d.batch(d.n), d.fused),
    "dense_backward_weight": lambda d: (d.batch(d.n), d.batch(d.k), {"bias_dtype": d.dtype}),
    "dense_saving": lambda d: CALLS["dense"](d),
    "embedding": lambda d: (d.floats(d.p, d.k), d.indices(d.p, *d.rows), {}),
    "embedding_backward": lambda d: (d.batch(d.k), d.indices(d.p, *d.rows), d.p, {}),
    "experts": experts,
    "experts_backward": lambda d: (d.batch(d.k), *experts(d)),
    "extract_columns": lambda d: (d.choice([d.floats, d.codes])(d.p, d.k), d.indices(d.k, d.h), {}),
    "int8_dequantize_product": lambda d: (
        d.indices(10**4, *d.rows, d.n),
        torch.rand(d.rows),
        torch.rand(d.n),
        d.bias(d.n),
        {"dtype": d.dtype},
    ),
    "int8_dequantize_rows": lambda d: (
        d.codes(*d.rows, d.k),
        torch.rand(d.rows),
        {"dtype": d.dtype},
    ),
    "int8_linear": lambda d: (*d.mlp(d.weight)[:3], d.fused | d.int8),
    "int8_linear_backward_input": lambda d: (d.batch(d.n), d.weight(d.n, d.k), d.backward),
    "int8_linear_backward_weight": lambda d: (d.batch(d.n), d.batch(d.k), d.backward),
    "int8_linear_saving": lambda d: CALLS["int8_linear"](d),
    "int8_matmul": lambda d: (d.codes(*d.rows, d.k), d.codes(d.n, d.k), {}),
    "int8_mlp": lambda d: (*d.mlp(d.weight), d.fused | d.int8 | {"save": True}),
    "int8_mlp_backward": lambda d: (d.batch(d.p), *d.mlp(d.weight)[:4], d.fused | d.int8),
    "int8_quantize_double": lambda d: (d.batch(d.k), {"threshold": d.choice([0.0, 2.0])}),
    "int8_quantize_rows": lambda d: CALLS["int8_quantize_double"](d),
    "int8_tile": lambda d: (d.codes(d.p, d.k), d.layout, {"transpose": d.random() < 0.5}),
    "int8_untile": lambda d: (
        functional.int8_tile(d.codes(d.p, d.k), d.layout),
        d.layout,
        [d.p, d.k],
        {},
    ),
    "mlp": lambda d: (*d.mlp(d.floats), d.fused | {"checkpoint_lvl": d.randrange(3)}),
    "mlp_backward": lambda d: (d.batch(d.p), *d.mlp(d.floats), d.fused),
    "add": lambda d: (d.batch(d.k), d.floats(d.k), {}),
    "argmax": lambda d: (d.batch(d.k), {}),
    "attention": lambda d: (d.floats(d.n, 4, 8), d.floats(d.p, 2, 8), d.floats(d.p, 2, 8), {}),
    "attention_backward": attention_backward,
    "head_loss": lambda d: (d.batch(d.k), d.weight(d.p, d.k), d.indices(d.p, *d.rows), {}),
    "head_loss_with_grad": lambda d: CALLS["head_loss"](d),
    "lora_linear": lambda d: adapted(d, d.bias(d.n)),
    "lora_linear_backward": lambda d: (d.batch(d.n), *adapted(d)),
    "rms_norm_backward": lambda d: (d.batch(d.k), *CALLS["rms_norm"](d)),
    "rope_backward": lambda d: CALLS["rope"](d),
    "layer_norm": lambda d: (d.batch(d.k), d.floats(d.k), d.floats(d.k), {}),
    "pool": lambda d: (d.floats(*d.rows, d.p, d.k), {"pooling": d.choice(["mean", "max"])}),
    "rms_norm": lambda d: (d.batch(d.k), d.bias(d.k), {}),
    "rope": lambda d: (d.floats(d.p, 2, 8), d.indices(99, d.p), torch.rand(3), {}),
    "rope_and_cache": lambda d: (
        *(d.floats(d.p, 2, 8) for _ in "qkv"),
        d.indices(99, d.p),
        torch.rand(4),
        torch.arange(d.p, dtype=torch.int32),
        {"keys": d.floats(d.p, 2, 8), "values": d.floats(d.p, 2, 8)},
    ),
    "sample": lambda d: (d.batch(d.k), d.indices(99, *d.rows), {"top_p": 0.9}),
    "weight_dequantize": lambda d: (d.weight(d.n, d.k), {"dtype": d.dtype}),
    "weight_embedding": lambda d: (d.weight(d.p, d.k), d.indices(d.p, *d.rows), {"dtype": d.dtype}),
    "weight_quantize": lambda d: (
        d.floats(d.n, d.k),
        {"previous": d.weight(d.n, d.k), "seed": d.k},
    ),
}


def scattered(shape, draw, flips):
    """Strides that order the axes at random, with gaps; the first value's place; and the span."""
    strides, span, first = [0] * len(shape), 1, 0
    for axis in draw.sample(range(len(shape)), len(shape)):
        strides[axis] = span * draw.choice([1, 1, 2])
        span = strides[axis] * max(shape[axis], 1) + draw.choice([0, 0, 3])
        if flips and shape[axis] and draw.random() < 0.3:
            first += strides[axis] * (shape[axis] - 1)
            strides[axis] *= -1
    return strides, first, span


def repeated_part(values, draw):
    """At times one slice of the values, to be expanded."""
    if values.ndim and values.numel() and draw.random() < 0.2:
        return values.narrow(draw.randrange(values.ndim), 0, 1)
    return values


def numpy_view(values, draw, writable=False):
    """Amid bytes that would show if they were read, and perhaps misaligned."""
    part = values if writable else repeated_part(values, draw)
    dtype = str(part.dtype).removeprefix("torch.")
    dtype = np.dtype(pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype)
    strides, first, span = scattered(part.shape, draw, flips=True)
    size, offset = dtype.itemsize, draw.randrange(9)
    memory = np.full(offset + span * size, 0xFF, np.uint8)
    view = np.ndarray(part.shape, dtype, memory, offset + first * size, [s * size for s in strides])
    view[...] = part.float().numpy()
    return view if writable else np.broadcast_to(view, values.shape)  # which is read-only


def torch_view(values, draw, device):
    part, offset = repeated_part(values, draw), draw.randrange(5)
    strides, _, span = scattered(part.shape, draw, flips=False)
    filler = torch.nan if part.is_floating_point() else 99
    memory = torch.full((offset + span,), filler, dtype=part.dtype, device=device)
    return memory.as_strided(part.shape, strides, offset).copy_(part).expand(values.shape)


def packed(view):
    if isinstance(view, np.ndarray):
        return np.array(view, order="C")
    return view.clone(memory_format=torch.contiguous_format)


def mapped(function, value):
    if isinstance(value, tuple):
        return tuple(mapped(function, each) for each in value)
    if isinstance(value, dict):
        return {name: mapped(function, each) for name, each in value.items()}
    return function(value) if hasattr(value, "__dlpack__") else value


def outputs(op, call):
    result = op(*call[:-1], **call[-1])
    results = result if isinstance(result, tuple) else [result]
    return [torch.from_dlpack(each).cpu() for each in results if each is not None]


def assert_views_change_nothing(op, name, make_view, is_exact=True):
    for seed in range(TRIALS):
        draw = Draw(f"{name} {seed}")
        call = CALLS[name](draw)
        views = mapped(lambda values, draw=draw: make_view(values, draw), call)
        for cache in call[-1].keys() & {"keys", "values"}:
            views[-1][cache] = make_view(call[-1][cache], draw, writable=True)
        for actual, expected in zip(
            outputs(op, views), outputs(op, mapped(packed, views)), strict=True
        ):
            slack = 0
            if not is_exact and expected.is_floating_point() and expected.numel():
                slack = 0.02 * max(1, expected.nan_to_num().abs().max().item())
            torch.testing.assert_close(actual, expected, rtol=0, atol=slack, equal_nan=True)


def test_every_op_is_tried():
    assert CALLS.keys() == set(functional.__all__) - {"code_book"}


@pytest.mark.parametrize("name", CALLS)
def test_numpy_views(name):
    assert_views_change_nothing(getattr(quaver, name), name, numpy_view)


@pytest.mark.parametrize("module", [quaver, functional], ids=["dlpack", "torch"])
@pytest.mark.parametrize("name", CALLS)
def test_torch_views(device, module, name):
    def make_view(values, draw, writable=False):
        return values.to(device) if writable else torch_view(values, draw, device)

    # cuBLASLt's choice of kernel, and so its order of summing, depends on alignment.
    assert_views_change_nothing(getattr(module, name), name, make_view, is_exact=device == "cpu")


def test_copies_and_weights_of_views(device):
    for seed in range(TRIALS):
        draw = Draw(seed)
        matrix = numpy_view(draw.floats(draw.n, draw.k), draw)
        target = numpy_view(draw.floats(draw.n, draw.k), draw, writable=True)
        quaver.asarray(target).copy_from(quaver.asarray(matrix).to(device))
        assert target.tobytes() == matrix.tobytes()
        exported = quaver.Int8Weight.quantize(matrix).export()
        for actual, expected in zip(
            exported, quaver.int8_quantize_rows(packed(matrix))[:2], strict=True
        ):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("method", METHODS)
def test_a_step_writes_through_a_view_and_nowhere_else(method):
    for seed in range(TRIALS):
        draw = Draw(f"{method} {seed}")
        param, grad = (
            numpy_view(draw.batch(draw.k), draw, True),
            numpy_view(draw.batch(draw.k), draw),
        )
        expected, options = packed(param), {"bits": draw.choice([8, 32]), "min_8bit_size": 0}
        for pair in (param, grad), (expected, packed(grad)):
            optimizer = quaver.Optimizer(pair[:1], method, lr=0.1, block_size=32, **options)
            for _ in range(2):
                optimizer.step(pair[1:])
        assert param.tobytes() == expected.tobytes()
        param.view(f"i{param.itemsize}")[...] = -1
        assert (param.base == 0xFF).all()
