"""Quaver under transformers and PEFT. docs/hugging-face.md is the manual."""

import functools
import importlib.util

from quaver.hf import _hooks

_hooks.check(_hooks.LOADING)  # before the imports that would fail less clearly

from quaver.hf import _quantizer, _saving  # noqa: E402
from quaver.hf._config import QuaverConfig  # noqa: E402

__all__ = ["TESTED_VERSIONS", "QuaverConfig", "install", "uninstall"]

TESTED_VERSIONS = _hooks.TESTED_VERSIONS

_replaced = _hooks.Replacements()


@functools.cache
def guard() -> None:
    """Teaches save_pretrained and PEFT about `Int8Linear`. Other models are left as they were."""
    if importlib.util.find_spec("peft"):
        _hooks.check(_hooks.PEFT)
        importlib.import_module("quaver.hf._peft").guard()
    _saving.guard()


def install() -> None:
    """Serves BitsAndBytesConfig(load_in_8bit=True) and Trainer's bitsandbytes optimizers by Quaver.

    Call it before loading a model. It raises `UnsupportedError` if transformers or PEFT has moved
    something that it needs. A second call does nothing.
    """
    _hooks.check(_hooks.TRAINER)
    guard()
    if not _replaced:
        _quantizer.install(_replaced)
        importlib.import_module("quaver.hf._trainer").install(_replaced)


def uninstall() -> None:
    """Gives both back to bitsandbytes. Models that are already loaded go on working."""
    _replaced.undo()
