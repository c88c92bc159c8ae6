"""The differentiable int8 product, and the helpers for tiled layouts."""

from quaver.compat.bitsandbytes.autograd._functions import (
    get_inverse_transform_indices,
    get_tile_inds,
    undo_layout,
)

__all__ = ["get_inverse_transform_indices", "get_tile_inds", "undo_layout"]
