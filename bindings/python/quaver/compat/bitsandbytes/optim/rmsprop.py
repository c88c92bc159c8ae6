"""RMSprop with 8-bit or 32-bit state."""

from quaver.compat._optimizers.methods import RMSprop, RMSprop8bit, RMSprop32bit

__all__ = ["RMSprop", "RMSprop8bit", "RMSprop32bit"]
