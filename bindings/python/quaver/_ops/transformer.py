"""What stands between a transformer's linear layers, and the choice of a token.

Their gradients are ops of their own. Indices, positions and counters are int32.
Heads may be views: with a packed last dimension they aren't copied.
"""

from typing import TypedDict, Unpack

from quaver._names import Pooling
from quaver._ops.base import NEW, In, OpsBase, Out, new


class RopeOptions(TypedDict, total=False):
    interleaved: bool
    factor: float


class AttentionOptions(TypedDict, total=False):
    causal: bool
    window: int
    scale: float


class SampleOptions(TypedDict, total=False):
    temperature: float
    top_k: int
    top_p: float
    seed: int


class TransformerOps(OpsBase[In, Out]):
    def add(self, a: In, b: In) -> Out:
        """a + b, where b has a's shape or only its last sizes."""
        return self._infer("add", a, b, NEW)

    def rms_norm(
        self,
        x: In,
        weight: In | None = None,
        *,
        residual: In | None = None,
        sum: In | None = None,
        eps: float = 1e-5,
    ) -> Out:
        """s / sqrt(mean(s ** 2) + eps) * weight for each row, where s is x or x + `residual`.

        s is also written to `sum`, if that is given. It may be x or `residual`.
        """
        return self._infer("rms_norm", x, weight, residual, {"eps": eps}, NEW, sum)

    def rms_norm_backward(
        self,
        grad_y: In,
        sum: In,
        weight: In | None = None,
        *,
        grad_sum: In | None = None,
        grad_weight: In | None = None,
        eps: float = 1e-5,
    ) -> Out:
        """The gradient of `rms_norm`'s x, which is also the residual's.

        Args:
            sum: what `rms_norm` normed: its `sum`, or its x if it had no residual.
            grad_sum: the gradient of that `sum`, where it was used again.
            grad_weight: gets the weight's gradient.
        """
        inputs = grad_y, sum, weight, grad_sum
        return self._infer("rms_norm_backward", *inputs, {"eps": eps}, NEW, grad_weight)

    def layer_norm(
        self,
        x: In,
        weight: In | None = None,
        bias: In | None = None,
        *,
        residual: In | None = None,
        sum: In | None = None,
        eps: float = 1e-5,
    ) -> Out:
        """`rms_norm` of s less its mean, plus a bias of the weight's dtype."""
        return self._infer("layer_norm", x, weight, bias, residual, {"eps": eps}, NEW, sum)

    def rope(self, x: In, positions: In, frequencies: In, **options: Unpack[RopeOptions]) -> Out:
        """Turns the pairs of x [..., H, D] by positions [...] * float32 frequencies [P].

        Args:
            interleaved: pair i is elements 2i and 2i + 1 (GPT-J), not i and i + P (Llama).
            factor: multiplies cos and sin, as YaRN's attention factor does.
        """
        return self._infer("rope", x, positions, frequencies, options, NEW)

    def rope_backward(
        self, grad_y: In, positions: In, frequencies: In, **options: Unpack[RopeOptions]
    ) -> Out:
        """The gradient of `rope`'s x."""
        return self._infer("rope_backward", grad_y, positions, frequencies, options, NEW)

    def rope_and_cache(
        self,
        q: In,
        k: In,
        v: In,
        positions: In,
        frequencies: In,
        slots: In,
        keys: In,
        values: In,
        *,
        q_norm: In | None = None,
        k_norm: In | None = None,
        eps: float = 1e-5,
        **options: Unpack[RopeOptions],
    ) -> Out:
        """`rope` of q. Writes that of k, and v, to rows `slots` of `keys` and `values` [C, G, D].

        `q_norm` and `k_norm` are the weights [D] of an RMSNorm that each head gets first.
        """
        inputs = q, k, v, positions, frequencies, slots, q_norm, k_norm
        return self._infer("rope_and_cache", *inputs, {"eps": eps, **options}, NEW, keys, values)

    def attention(
        self,
        q: In,
        k: In,
        v: In,
        sequences: In | None = None,
        *,
        log_sum_exp: In | None = None,
        **options: Unpack[AttentionOptions],
    ) -> Out:
        """softmax(scale * q @ k.T) @ v for q [..., T, H, D] and k and v [..., C, G, D].

        Args:
            sequences: instead of leading sizes, [S, 4] with each one's first query, number of
                queries, first key and number of keys. The queries stand at the last keys.
            log_sum_exp: float32 [..., T, H], which gets the logarithm of the softmax's denominator.
            causal: a query sees no later key.
            window: above 0, it sees only keys fewer than this many positions away.
            scale: by default 1 / sqrt(D).
        """
        return self._infer("attention", q, k, v, sequences, options, NEW, log_sum_exp)

    def attention_backward(
        self,
        grad_y: In,
        q: In,
        k: In,
        v: In,
        y: In,
        log_sum_exp: In,
        sequences: In | None = None,
        **options: Unpack[AttentionOptions],
    ) -> tuple[Out, Out, Out]:
        """The gradients of q, k and v, from the arguments and both results of `attention`."""
        inputs = grad_y, q, k, v, sequences, y, log_sum_exp
        grads = self._call("attention_backward", *inputs, options, NEW, NEW, NEW)
        return grads[0], grads[1], grads[2]

    def pool(
        self,
        x: In,
        sequences: In | None = None,
        *,
        pooling: Pooling = "mean",
        normalize: bool = False,
        dtype: object = None,
    ) -> Out:
        """One row for each sequence of x [..., T, K], or for each in `attention`'s table.

        `normalize` gives each row a length of 1. `dtype` is x's by default.
        """
        options = {"pooling": pooling, "normalize": normalize}
        return self._infer("pool", x, sequences, options, new(dtype))

    def argmax(self, logits: In) -> Out:
        """The index of each row's first greatest value, or -1 for a row that holds a NaN."""
        return self._infer("argmax", logits, NEW)

    def sample(self, logits: In, counters: In, **options: Unpack[SampleOptions]) -> Out:
        """Draws each row's token, by a hash of `seed` and the row's counter, such as its position.

        Args:
            temperature: divides the logits; 1 by default, and 0 for `argmax`.
            top_k: above 0, keeps only this many of the greatest logits.
            top_p: then keeps the fewest greatest that hold this share of the probability.
        """
        return self._infer("sample", logits, counters, options, NEW)
