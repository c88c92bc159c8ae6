"""One of Qwen3-30B-A3B's expert blocks on a GPU, called from Python."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from bench.case import Case, Settings
from bench.suites.expert_block import rows


def cases(settings: Settings) -> Iterator[Case]:
    """Three formats at three numbers of tokens, which share the 1.2 GB of float weights."""
    yield Case("qwen3-30b-a3b", partial(rows, settings, torch.bfloat16, (1, 16, 2048), turn=0.02))
