"""A wheel with the CUDA back end serves machines with and without a GPU."""

import re
import shutil
import zipfile

import pytest

from machine import attempt, dynamic_entries

C_LIBRARY = re.compile(r"(lib(c|m|dl|rt|pthread)|ld-linux.*)\.so\.\d")
LIBRARIES = {"quaver/_native.abi3.so", "quaver/libquaver.so", "quaver/libquaver_cuda.so"}


def has_gpu():
    return shutil.which("nvidia-smi") and attempt("nvidia-smi", "-L").stdout.startswith("GPU")


def test_it_becomes_manylinux_without_taking_in_other_libraries(cuda_wheel):
    assert re.search(r"-cp3\d+-abi3-manylinux", cuda_wheel.name)
    with zipfile.ZipFile(cuda_wheel) as archive:
        assert {name for name in archive.namelist() if ".so" in name} == LIBRARIES


def test_it_links_only_the_c_library(from_cuda_wheel):
    libraries = (from_cuda_wheel.site / name for name in LIBRARIES)
    needed = {name for library in libraries for name in dynamic_entries(library, "NEEDED")}
    assert {name for name in needed if not C_LIBRARY.fullmatch(name)} == {"libquaver.so"}


def test_without_a_gpu_it_says_why_and_runs_the_main_job(from_cuda_wheel):
    info = from_cuda_wheel.run_main_job(CUDA_VISIBLE_DEVICES="")
    assert info["device"] == "cpu"
    assert re.search("NVIDIA driver|CUDA can't start", info["cuda"]), "the back end didn't load"


@pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
def test_with_a_gpu_it_runs_the_main_job_there(from_cuda_wheel):
    from_cuda_wheel.install("nvidia-cublas==13.*")
    assert from_cuda_wheel.run_main_job()["device"] == "cuda:0"
    from_cuda_wheel.pip("uninstall", "--yes", "nvidia-cublas")
