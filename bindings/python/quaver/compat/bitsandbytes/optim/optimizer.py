"""The base classes, for optimizers of one's own."""

from quaver.compat._optimizers.base import Optimizer1State, Optimizer2State, Optimizer8bit
from quaver.compat._optimizers.manager import GlobalOptimManager

__all__ = ["GlobalOptimManager", "Optimizer1State", "Optimizer2State", "Optimizer8bit"]
