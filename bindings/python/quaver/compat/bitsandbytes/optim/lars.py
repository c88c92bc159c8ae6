"""LARS with 8-bit or 32-bit state."""

from quaver.compat._optimizers.methods import LARS, LARS8bit, LARS32bit

__all__ = ["LARS", "LARS8bit", "LARS32bit"]
