"""The package without torch: handles, DLPack, contexts and the optimizer over arrays."""

import gc
import subprocess
import sys
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import quaver
from quaver import errors
from reference import error


def gaussian(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def test_import_leaves_torch_alone():
    script = "import sys, quaver; quaver.info(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_info_and_contexts():
    info = quaver.info()
    assert info["version"] == quaver.__version__
    assert info["threads"] >= 1 and info["cuda"]
    with quaver.Context("cpu", threads=1, cpu_tier="scalar"):
        assert (
            quaver.info().items() >= {"threads": 1, "cpu_tier": "scalar", "device": "cpu"}.items()
        )
    assert quaver.info() == info


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda: quaver.Context("tpu"), errors.DeviceError, "tpu"),
        (lambda: quaver.Context("cuda:99"), errors.UnavailableError, "(?i)cuda"),
        (lambda: quaver.Context("cpu", cpu_tier="z80"), errors.ArgumentError, "z80"),
        (lambda: quaver.zeros((-1,), device="cpu"), errors.ShapeError, "-1"),
        (lambda: quaver.zeros((1,) * 33), errors.ShapeError, "33"),
        (lambda: quaver.zeros((2**40, 2**40), device="cpu"), OverflowError, "overflow"),
        (lambda: quaver.zeros((2**64,)), errors.SizeOverflowError, "shape"),
        (lambda: quaver.zeros((2**58,), device="cpu"), MemoryError, "memory"),
        (lambda: quaver.zeros((1,), "float64"), TypeError, "float64"),
        (lambda: quaver.asarray(np.zeros(2)), errors.DTypeError, "float64"),
        (lambda: quaver.asarray([1.0]), errors.DTypeError, "list"),
        (lambda: quaver.dense(gaussian(2, 3), gaussian(4, 5)), errors.ShapeError, "weight"),
        (lambda: quaver.dense(np.zeros((), "f"), gaussian(4, 5)), errors.ShapeError, "x"),
        (lambda: quaver.dense(gaussian(2, 3), None), errors.DTypeError, "NoneType"),
        (lambda: quaver.dense(gaussian(2, 3), gaussian(4, 3), "b"), errors.DTypeError, "bias"),
        (lambda: quaver.activate(gaussian(2), "tanh"), ValueError, "'tanh'.*'gelu'"),
        (lambda: quaver.int8_linear(gaussian(2, 3), gaussian(4, 3)), TypeError, "Int8Weight"),
    ],
)
def test_bad_input_names_its_cause(call, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        call()
    assert isinstance(caught.value, quaver.QuaverError)


@pytest.mark.parametrize("block_size", [2**64, 0, -1, 48, 1.5])
def test_bad_block_size(block_size):
    with pytest.raises(errors.ArgumentError, match="block_size"):
        quaver.blockwise_quantize(gaussian(1), block_size=block_size)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint8", "int32"])
def test_views_share_memory_both_ways(dtype):
    array = np.arange(24).astype(dtype).reshape(4, 6)
    tensor = quaver.asarray(array[::-2, 1::2])
    assert (tensor.shape, tensor.strides, tensor.dtype) == ((2, 3), (-12, 2), dtype)
    for view in tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor):
        assert np.shares_memory(view, array)
        np.testing.assert_array_equal(view, array[::-2, 1::2])
    assert not np.shares_memory(np.array(tensor), array)


def test_memory_lives_as_long_as_its_last_user():
    array = gaussian(8)
    alive = weakref.ref(array)
    tensor = quaver.asarray(array)
    users = [tensor.numpy(), np.from_dlpack(tensor), tensor.__dlpack__(), tensor]
    del array, tensor
    while users:
        assert alive() is not None
        users.pop()
    gc.collect(0)
    assert alive() is None


def test_read_only_memory_is_never_written():
    array = gaussian(4)
    array.flags.writeable = False
    tensor = quaver.asarray(array)
    assert not tensor.numpy().flags.writeable
    with pytest.raises(errors.ArgumentError, match="read-only"):
        tensor.copy_from(gaussian(4))
    with pytest.raises(BufferError):
        tensor.__dlpack__()


def test_legacy_producer():
    class Legacy:
        def __dlpack__(self, stream=None):
            return gaussian(5).__dlpack__()

        def __dlpack_device__(self):
            return 1, 0

    np.testing.assert_array_equal(quaver.asarray(Legacy()).numpy(), gaussian(5))


def test_bfloat16_in_numpy():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    array = gaussian(3, 4).astype(bfloat16)
    assert quaver.asarray(array).dtype == "bfloat16"
    np.testing.assert_array_equal(quaver.activate(array, "relu").numpy(), np.maximum(array, 0))


def test_exchange_with_torch(device, dtype):
    source = torch.randn(5, 7, device=device).to(dtype)
    assert torch.from_dlpack(quaver.asarray(source)).data_ptr() == source.data_ptr()
    assert torch.equal(torch.from_dlpack(quaver.activate(source.T, "relu")), source.T.relu())


def test_int8_weight(device):
    matrix, x = gaussian(24, 40), gaussian(3, 40)
    weight = quaver.Int8Weight.quantize(quaver.asarray(matrix).to(device))
    codes, scales = (each.numpy() for each in weight.export())
    np.testing.assert_array_equal(scales, abs(matrix).max(1))
    assert (weight.shape, weight.nbytes) == ((24, 40), 24 * 40 + 24 * 4)
    exact = codes.astype(float) * scales[:, None] / 127
    assert error(weight.dequantize().numpy(), exact) < 1e-6
    on_device = quaver.asarray(x).to(device)
    for form in weight, weight.export(), quaver.Int8Weight.borrow(*weight.export()):
        y = quaver.int8_linear(on_device, form, mode="weight_only")
        assert error(y.numpy(), x @ exact.T) < 1e-5


def test_threads_may_share_a_context():
    context, x, weight = quaver.Context("cpu"), gaussian(33, 200), gaussian(70, 200)

    def product(_):
        with context:
            return quaver.dense(x, weight).numpy()

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(product, range(16)):
            np.testing.assert_array_equal(result, product(0))


@pytest.mark.parametrize(("book", "crc"), [("signed", 0x1B137AEB), ("unsigned", 0xE871278F)])
def test_code_books(book, crc):
    assert zlib.crc32(quaver.code_book(book).tobytes()) == crc


def test_optimizer_follows_adamw(device):
    param = quaver.asarray(np.ones(8192, "f")).to(device)
    optimizer = quaver.Optimizer([param], lr=0.1, weight_decay=0.5)
    optimizer.step([param.to()])
    np.testing.assert_allclose(param.numpy(), 0.85, rtol=1e-6)
    assert optimizer.state[0]["first"].dtype == "uint8"


@pytest.mark.parametrize(
    "method", ["adam", "lamb", "lars", "lion", "sgd", "rmsprop", "adagrad", "ademamix"]
)
def test_optimizer_resumes(method):
    straight, resumed = ([gaussian(5000), gaussian(7)] for _ in range(2))
    grads = [gaussian(5000)[::-1], None]
    unbroken, first = quaver.Optimizer(straight, method), quaver.Optimizer(resumed, method)
    unbroken.step(grads)
    unbroken.step(grads)
    first.step(grads)
    second = quaver.Optimizer(resumed, method)
    second.load_state_dict({name: each.numpy() for name, each in first.state_dict().items()})
    second.step(grads)
    assert not np.array_equal(straight[0], gaussian(5000))
    np.testing.assert_array_equal(straight[0], resumed[0])
    np.testing.assert_array_equal(resumed[1], gaussian(7))


def test_optimizer_refusals():
    with pytest.raises(errors.ArgumentError, match="no option 'momentum'"):
        quaver.Optimizer([gaussian(3)], momentum=0.9)
    optimizer = quaver.Optimizer([gaussian(3)])
    with pytest.raises(errors.ShapeError, match="grad"):
        optimizer.step([gaussian(4)])
    with pytest.raises(errors.CheckpointError, match=r"0\.first"):
        optimizer.load_state_dict(quaver.Optimizer([gaussian(4)]).state_dict())
