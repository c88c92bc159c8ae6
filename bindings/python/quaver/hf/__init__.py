"""Quaver under transformers and PEFT. docs/hugging-face.md is the manual."""

import importlib

from quaver.hf import _hooks

_hooks.check(_hooks.LOADING)  # before the imports that would fail less clearly

from quaver.hf import _guard, _quantizer  # noqa: E402
from quaver.hf._config import QuaverConfig  # noqa: E402

__all__ = ["QuaverConfig", "install", "uninstall"]

_replaced = _hooks.Replacements()


def install() -> None:
    """Serves BitsAndBytesConfig(load_in_8bit=True) and Trainer's bitsandbytes optimizers by Quaver.

    Call it before loading a model. It raises `UnsupportedError` if transformers or PEFT has moved
    something that it needs. A second call does nothing.
    """
    _hooks.check(_hooks.TRAINER)
    _guard.guard()
    if not _replaced:
        _quantizer.install(_replaced)
        importlib.import_module("quaver.hf._trainer").install(_replaced)


def uninstall() -> None:
    """Gives both back to bitsandbytes. Models that are already loaded go on working."""
    _replaced.undo()
