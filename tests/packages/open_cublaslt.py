"""Prints what the installed CUDA back end finds: open_cublaslt.py HELPER [ALREADY_LOADED]."""

import ctypes
import subprocess
import sys
from pathlib import Path
from unittest import mock

import quaver

for library in sys.argv[2:]:
    ctypes.CDLL(library)

with mock.patch.object(quaver.Context, "info", return_value={"device": "cuda:0"}):
    quaver.Context("cpu")
if "libcublasLt" in Path("/proc/self/maps").read_text():
    print("loaded early", end=" ")

# The function isn't exported, so its address comes from its distance to one that is.
path = Path(quaver.__file__).with_name("libquaver_cuda.so")
symbols = subprocess.check_output(["nm", "--defined-only", path], text=True).splitlines()
offsets = {name: int(offset, 16) for offset, _, name in map(str.split, symbols)}
exported = ctypes.cast(ctypes.CDLL(path).qv_cuda_backend, ctypes.c_void_p).value
address = exported - offsets["qv_cuda_backend"] + offsets["qv_cublaslt_open"]

open_cublaslt = ctypes.CDLL(sys.argv[1]).open_cublaslt
open_cublaslt.restype = ctypes.c_char_p
print(open_cublaslt(ctypes.c_void_p(address)).decode())
