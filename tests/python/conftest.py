"""Fixtures that run a test on each device, and the marker of slow tests."""

import contextlib
import os

import pytest
import torch

os.environ.setdefault("HF_HUB_OFFLINE", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out unless `-m slow` asks for it")
    config.option.markexpr = config.option.markexpr or "not slow"


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("torch sees no CUDA GPU")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture
def default_device(device):
    """Makes `device` the one that torch's new tensors are on."""
    with torch.device(device) if device != "cpu" else contextlib.nullcontext():
        yield device


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["f32", "f16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def model_folders(tmp_path_factory):
    """Folders with a tiny float Llama and GPT-2, by those names."""
    from hf_models import build

    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("llama", "gpt2")}
    for kind, folder in folders.items():
        build(kind).save_pretrained(folder)
    return folders


@pytest.fixture
def installed():
    import quaver.hf

    quaver.hf.install()
    yield
    quaver.hf.uninstall()
