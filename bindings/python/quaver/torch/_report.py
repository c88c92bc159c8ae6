"""How much of a model is int8."""

import logging
import warnings
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from quaver.torch._int8_linear import Int8Linear
from quaver.torch._survey import heads_of

_LOW_SHARE = 0.5


class QuantizationReport(NamedTuple):
    """Counts of a model's parameter values; tied ones count once."""

    int8: int  # in `Int8Linear` weights
    total: int
    float_matrices: dict[str, int]  # by name, largest first; embeddings and the head aren't listed

    @property
    def share(self) -> float:
        """int8 / total."""
        return self.int8 / max(self.total, 1)

    def __str__(self) -> str:
        return f"{self.share:.1%} of the parameters are int8 ({self.int8:,} of {self.total:,})"


def quantization_report(model: nn.Module) -> QuantizationReport:
    """How much of a model is int8, and which large parameters aren't."""
    heads, modules = heads_of(model), list(model.modules())
    int8 = {id(each.weight) for each in modules if isinstance(each, Int8Linear)}
    tables = [each for each in modules if isinstance(each, nn.Embedding) or each in heads]
    unlisted = int8 | {id(param) for each in tables for param in each.parameters()}
    params = sorted(model.named_parameters(), key=lambda pair: -pair[1].numel())
    return QuantizationReport(
        sum(param.numel() for _, param in params if id(param) in int8),
        sum(param.numel() for _, param in params),
        {name: p.numel() for name, p in params if p.ndim > 1 and id(p) not in unlisted},
    )


def announce_share(model: nn.Module, is_skipped: Callable[[str], bool]) -> None:
    """Logs the share, and warns if most of what the user would expect to be int8 isn't."""
    report = quantization_report(model)
    logging.getLogger("quaver").info("%s: %s", type(model).__name__, report)
    missed = {name: size for name, size in report.float_matrices.items() if not is_skipped(name)}
    if report.int8 < _LOW_SHARE * (report.int8 + sum(missed.values())):
        warnings.warn(
            f"only {report}. Tensors such as {next(iter(missed))} stay float: Quaver quantizes "
            "plain linear layers, and not stacked experts or convolutions",
            stacklevel=3,
        )
