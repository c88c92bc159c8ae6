"""What the blocks of one call of the model share, so that each is worked out once."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from quaver.hf._fusing.caches import Cache
from quaver.hf._fusing.devices import upload
from quaver.hf._fusing.operands import Block, NotFusedError, check_modes, plain_state
from quaver.hf._fusing.sequences import Sequences, read_mask

CACHE_KEYWORDS = "cache", "past_key_values"  # by transformers' version

_ATTENTION_OPTIONS = "position_bias", "softcap", "s_aux"
_Value = TypeVar("_Value")


def check_decoder(decoder: Any, keywords: dict[str, Any]) -> None:
    config = decoder.config
    if config._attn_implementation not in ("sdpa", "eager"):
        raise NotFusedError(f"its attention is {config._attn_implementation}, not sdpa or eager")
    if keywords.get("output_attentions", config.output_attentions):
        raise NotFusedError("the call asks for the attention's weights")
    if keywords.get("is_causal", vars(config).get("is_causal")) is False:
        raise NotFusedError("its attention isn't causal")
    for name in _ATTENTION_OPTIONS:
        if keywords.get(name) is not None:
            raise NotFusedError(f"the call gives the attention a {name}")
    plain_state(decoder.rotary_emb, "rotary_emb", "RotaryEmbedding")


class Layout:
    """Where a call's keys lie: `places` for each row of the batch, the past ones from `first` on.

    Attributes:
        host: the table of sequences and then each token's slot, as one vector.
    """

    def __init__(self, sequences: Sequences, x: Tensor, past: int, first: int, places: int) -> None:
        batch, new, _ = x.shape
        self.sequences, self.next_place, self._device = sequences, first + past, x.device
        slots = np.arange(batch)[:, None] * places + np.arange(first + past, first + past + new)
        parts = sequences.laid_out(places, first), slots
        self.host = torch.from_numpy(np.concatenate(parts, axis=None, dtype=np.int32))

    def split(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        """The table and the slots in a copy of `host`."""
        size = self.sequences.table.size
        return vector[:size].view(-1, 4), vector[size:]

    @functools.cached_property
    def on_device(self) -> tuple[Tensor, Tensor]:
        return self.split(upload(self.host, self._device))


class Pass:
    """It reaches the blocks as a keyword argument, so a block that is recomputed in the backward
    pass finds its own pass.

    Attributes:
        ahead: the blocks that a recorded step has run before their calls.
    """

    def __init__(self, decoder: Any, keywords: dict[str, Any]) -> None:
        self.blocks: dict[str, Any] = decoder.layers._modules
        self.ahead: Any = None
        self._rotary = decoder.rotary_emb
        self.layer_types = vars(decoder.config).get("layer_types")
        self._known: dict[object, tuple[Any, object]] = {}
        self.refusal = ""
        try:
            check_modes()
            check_decoder(decoder, keywords)
        except NotFusedError as error:
            self.refusal = str(error)

    def _once(self, key: object, source: object, make: Callable[[], _Value]) -> _Value:
        """It keeps `source`, whose id is in the key, so that no other object gets that id."""
        if key not in self._known:
            try:
                self._known[key] = make(), source
            except NotFusedError as error:
                self._known[key] = str(error), source
        found: _Value = self._known[key][0]
        if isinstance(found, str):
            raise NotFusedError(found)
        return found

    @functools.cached_property
    def rope(self) -> tuple[Tensor, float]:
        """Read by the first block, after a dynamic RoPE has set them for this call's length."""
        return self._rotary.inv_freq, float(self._rotary.attention_scaling)

    def frequencies(self, x: Tensor) -> Tensor:
        copy = functools.partial(self.rope[0].to, x.device, torch.float32, copy=True)
        return self._once(x.device, None, copy)

    def positions(self, ids: Tensor, x: Tensor) -> Tensor:
        def make() -> Tensor:
            return ids.expand(x.shape[:2]).to(x.device, torch.int32).flatten()

        return self._once((id(ids), x.device), ids, make)

    def cache(self, keywords: dict[str, Any]) -> Cache | None:
        given = keywords.get(CACHE_KEYWORDS[0], keywords.get(CACHE_KEYWORDS[1]))
        return None if given is None else self._once(id(given), given, lambda: Cache(given))

    def layer_type(self, block: Block) -> object:
        """The decoder gives all the blocks of a type one mask."""
        return self.layer_types and self.layer_types[block.number]

    def is_called_directly(self, module: Any, block: Block) -> bool:
        """Whether it gets what the decoder passes, and the decoder what it returns."""
        return block.is_unwatched and self.blocks.get(str(block.number)) is module

    def sequences(self, mask: Any, x: Tensor, past: int, module: Any, block: Block) -> Sequences:
        # accelerate gives each block on a further device a copy of its own.
        is_copy = "_hf_hook" in vars(module) and self.is_called_directly(module, block)
        key = self.layer_type(block) if is_copy else id(mask), x.shape, past, block.window
        return self._once(key, mask, lambda: read_mask(mask, x, past, block.window))

    def layout(self, sequences: Sequences, x: Tensor, past: int, first: int, places: int) -> Layout:
        key = id(sequences), first, places, x.device
        return self._once(key, sequences, lambda: Layout(sequences, x, past, first, places))
