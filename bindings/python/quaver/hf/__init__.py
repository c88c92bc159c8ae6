"""Quaver under transformers, PEFT and diffusers. docs/hugging-face.md is the manual."""

import importlib
from typing import TYPE_CHECKING, Any

from quaver import _patches
from quaver._patches.changes import check
from quaver._patches.table import QUANTIZER_NEEDS

if TYPE_CHECKING:
    from quaver.hf._config import QuaverConfig
    from quaver.hf._fusing.model import FusionReport, fuse_, fusion_report

__all__ = ["FusionReport", "QuaverConfig", "fuse_", "fusion_report", "install", "uninstall"]

# A pickled model names its quantizer here. Importing the first module registers QuaverConfig.
_LAZY = {
    "QuaverConfig": "_quantizer",
    "QuaverQuantizer": "_quantizer",
    "QuaverDiffusersQuantizer": "_diffusers",
    **dict.fromkeys(("FusionReport", "fuse_", "fusion_report"), "_fusing.model"),
}


def install() -> None:
    """Serves BitsAndBytesConfig and Trainer's bitsandbytes optimizers by Quaver.

    It also lets from_pretrained load checkpoints in Quaver's own formats.
    Call it before loading a model, and before or after importing the libraries. It raises
    `UnsupportedError` if transformers or PEFT has moved something that it needs. A second call
    does nothing.
    """
    importlib.import_module("quaver.torch")  # refuses an old torch before anything is patched
    _patches.install()


def uninstall() -> None:
    """Gives both back to bitsandbytes, and undoes every other change to those libraries.

    Models that are already loaded go on working: the changes that save and merge them stay until
    the last quantized layer is gone.
    """
    _patches.uninstall()


def __getattr__(name: str) -> Any:
    """Imports transformers only when it is needed, since PEFT and diffusers run without it."""
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "QuaverConfig":
        check(QUANTIZER_NEEDS)  # before the imports that would fail less clearly
    return getattr(importlib.import_module(f"quaver.hf.{_LAZY[name]}"), name)
