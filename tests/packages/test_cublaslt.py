"""Where an installed wheel finds cuBLASLt. A stand-in takes its place, so no GPU is needed."""

import ctypes.util
from pathlib import Path

import pytest

from machine import CC, HERE, ROOT, run

pytestmark = pytest.mark.skipif(
    bool(
        ctypes.util.find_library("cublasLt") or list(Path("/usr/local/cuda").glob("*/*cublasLt*"))
    ),
    reason="this machine's own cuBLASLt would be found",
)

IN_PACKAGE = {13: "nvidia/cu13/lib", 12: "nvidia/cublas/lib"}


def build_library(source, library, *flags):
    library.parent.mkdir(parents=True, exist_ok=True)
    run(*CC, "-shared", "-fPIC", HERE / source, "-o", library, *flags)
    return library


@pytest.fixture
def place():
    """Puts a stand-in for one version of cuBLASLt into a folder, until the test ends."""
    placed = []

    def place(folder, version):
        name = f"libcublasLt.so.{version}"
        placed.append(build_library("stand_in_cublaslt.c", folder / name, f"-Wl,-soname,{name}"))
        return placed[-1]

    yield place
    for library in placed:
        library.unlink()


@pytest.fixture(scope="module")
def search(scratch, from_cuda_wheel):
    """Gives the library that a GPU's first product would use, and if it was loaded before that."""
    includes = f"-I{ROOT}/core/include", f"-I{ROOT}/core/interface"
    helper = build_library("open_cublaslt.c", scratch / "helper.so", *includes)
    command = from_cuda_wheel.python, HERE / "open_cublaslt.py", helper

    def search(*already_loaded, **variables):
        output = from_cuda_wheel.run(*command, *already_loaded, **variables).strip()
        found = output.removeprefix("loaded early ")
        return Path(found).resolve() if found.startswith("/") else found, found != output

    return search


@pytest.mark.parametrize("version", IN_PACKAGE)
def test_nvidias_package_beside_ours_is_opened_on_first_use(
    from_cuda_wheel, place, search, tmp_path, version
):
    library = place(from_cuda_wheel.site / IN_PACKAGE[version], version)
    place(tmp_path / IN_PACKAGE[13], 13)
    assert search(PYTHONPATH=tmp_path) == (library, False)


@pytest.mark.parametrize("version", IN_PACKAGE)
def test_nvidias_package_is_found_in_another_site_folder(place, search, tmp_path, version):
    """As after `pip install --user` or `--target`, or with --system-site-packages."""
    library = place(tmp_path / IN_PACKAGE[version], version)
    assert search(PYTHONPATH=tmp_path) == (library, True)


def test_a_conda_environments_copy_is_found(from_cuda_wheel, place, search):
    library = place(from_cuda_wheel.folder / "lib", 13)
    assert search() == (library, True)


def test_the_copy_that_torch_has_loaded_comes_first(from_cuda_wheel, place, search, tmp_path):
    place(from_cuda_wheel.site / IN_PACKAGE[13], 13)
    library = place(tmp_path / "torch/lib", 12)
    assert search(library) == (library, True)


@pytest.mark.parametrize("beside_ours", [True, False])
def test_the_library_path_comes_before_packages(
    from_cuda_wheel, place, search, tmp_path, beside_ours
):
    place((from_cuda_wheel.site if beside_ours else tmp_path) / IN_PACKAGE[13], 13)
    library = place(tmp_path / "toolkit", 12)
    assert search(LD_LIBRARY_PATH=library.parent, PYTHONPATH=tmp_path)[0] == library


def test_a_damaged_copy_is_passed_over_and_the_error_says_what_to_install(place, search, tmp_path):
    place(tmp_path / IN_PACKAGE[13], 13).write_text("cut short")
    message, loaded_early = search(PYTHONPATH=tmp_path)
    assert "wasn't found" in message and "nvidia-cublas" in message
    assert not loaded_early
