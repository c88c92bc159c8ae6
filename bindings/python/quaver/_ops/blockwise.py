"""Block-wise 8-bit quantization."""

import math
from typing import Generic, NamedTuple

from quaver._names import Book
from quaver._ops.base import In, OpsBase, Out, shape_of


class Blockwise(NamedTuple, Generic[Out]):
    """The leading arguments of `blockwise_dequantize`. The last two are None unless nested."""

    codes: Out
    scales: Out
    nested_scales: Out | None
    nested_offset: Out | None


def block_count(size: int, block_size: int) -> int:
    """How many blocks cover `size` values; 0 for a block size that C will refuse."""
    return -(-size // block_size) if isinstance(block_size, int) and block_size > 0 else 0


class BlockwiseOps(OpsBase[In, Out]):
    def blockwise_quantize(
        self,
        x: In,
        *,
        block_size: int = 256,
        book: Book = "signed",
        custom_book: In | None = None,
        nested: bool = False,
    ) -> Blockwise[Out]:
        """Cuts the flattened `x` into blocks, and gives each value the uint8 code of the book
        entry nearest to x / (its block's absmax).

        Args:
            block_size: a power of two from 32 to 4096.
            book: which dynamic book.
            custom_book: replaces it with 256 finite float32 values on x's device.
            nested: quantize the scales too, about their mean.
        """
        blocks = block_count(math.prod(shape_of(x)), block_size)
        result = Blockwise(
            self._new(x, shape_of(x), "uint8"),
            self._new(x, (blocks,), "uint8" if nested else "float32"),
            self._new(x, (block_count(blocks, block_size),), "float32") if nested else None,
            self._new(x, (), "float32") if nested else None,
        )
        options = {"block_size": block_size, "book": book, "custom_book": custom_book}
        self._run("blockwise_quantize", x, options, *result)
        return result

    def blockwise_dequantize(
        self,
        codes: In,
        scales: In,
        nested_scales: In | None = None,
        nested_offset: In | None = None,
        *,
        block_size: int = 256,
        book: Book = "signed",
        custom_book: In | None = None,
        dtype: object = "float32",
    ) -> Out:
        """book[code] * scale, given the block size and book that `blockwise_quantize` had."""
        x = self._new(codes, shape_of(codes), dtype)
        options = {"block_size": block_size, "book": book, "custom_book": custom_book}
        self._run("blockwise_dequantize", codes, scales, nested_scales, nested_offset, options, x)
        return x
