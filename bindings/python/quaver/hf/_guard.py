"""Keeps transformers' saving and PEFT from taking int8 codes for weights."""

import functools
import importlib.util

from quaver.hf import _hooks, _saving


@functools.cache
def guard() -> None:
    """Teaches save_pretrained and PEFT about `Int8Linear`. Other models are left as they were."""
    if importlib.util.find_spec("peft"):
        _hooks.check(_hooks.PEFT)
        importlib.import_module("quaver.hf._peft").guard()
    _saving.guard()
