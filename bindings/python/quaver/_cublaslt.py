"""Finds cuBLASLt in the places that only Python knows of.

The CUDA back end opens it on first use: a copy that is already loaded, else one on the library path
or in NVIDIA's packages beside ours. They may be in another site folder than ours, though.
"""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path

_PACKAGE_FOLDERS = {
    "libcublasLt.so.13": "nvidia/cu13/lib",
    "libcublasLt.so.12": "nvidia/cublas/lib",
}


def prepare_cublaslt(device: str) -> None:
    """For a GPU, loads a cuBLASLt that the back end would miss. It is large, so no other."""
    if device.startswith("cuda"):
        _load_from_elsewhere()


@functools.cache
def _load_from_elsewhere() -> None:
    if any(_opens(name, os.RTLD_NOLOAD) for name in _PACKAGE_FOLDERS):
        return
    if _in_site_folder(Path(__file__).parent / ".."):
        return
    copies = [copy for site in sys.path for copy in _in_site_folder(Path(site))]
    copies += _in_conda_environment()
    if copies:
        any(map(_opens, [*_PACKAGE_FOLDERS, *map(str, copies)]))  # the library path first


def _in_site_folder(site: Path) -> list[Path]:
    paths = (site / folder / name for name, folder in _PACKAGE_FOLDERS.items())
    return list(filter(os.path.isfile, paths))


def _in_conda_environment() -> list[Path]:
    prefixes = sys.prefix, sys.base_prefix
    paths = (Path(prefix, "lib", name) for prefix in prefixes for name in _PACKAGE_FOLDERS)
    return list(filter(os.path.isfile, paths))


def _opens(library: str, mode: int = os.RTLD_LOCAL) -> bool:
    with contextlib.suppress(OSError):
        ctypes.CDLL(library, mode)
        return True
    return False
