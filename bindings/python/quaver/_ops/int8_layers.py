"""The int8 linear layer and MLP. A weight is an Int8Weight, or a pair (codes, scales)."""

from quaver._int8_weight import Int8Weight
from quaver._names import Activation, Backward, Mode
from quaver._ops.base import In, OpsBase, Out, columns_of, rows_of, width_after


class Int8LayerOps(OpsBase[In, Out]):
    def int8_linear(
        self,
        x: In,
        weight: Int8Weight | tuple[In, In],
        bias: In | None = None,
        *,
        threshold: float = 6.0,
        mode: Mode = "auto",
        activation: Activation | None = None,
    ) -> Out:
        """activation(x @ W.T + bias), in x's dtype.

        Args:
            threshold: a column of x holding an entry with abs >= this stays float; 0: none does.
            mode: "llm_int8" quantizes the other columns by row, "weight_only" never quantizes x,
                and "auto" takes the faster for the shape.
        """
        y = self._new_rows(x, width_after(activation, rows_of(weight)))
        options = {"threshold": threshold, "mode": mode, "activation": activation}
        self._run("int8_linear", x, weight, bias, options, y, None)
        return y

    def int8_linear_saving(
        self,
        x: In,
        weight: Int8Weight | tuple[In, In],
        bias: In | None = None,
        *,
        activation: Activation,
        threshold: float = 6.0,
        mode: Mode = "auto",
    ) -> tuple[Out, Out]:
        """`int8_linear`, and what `activate_backward` needs: a mask for ReLU, else z."""
        y = self._new_rows(x, width_after(activation, rows_of(weight)))
        saved = self._new_saved(x, rows_of(weight), activation, mask=True)
        options = {"threshold": threshold, "mode": mode, "activation": activation}
        self._run("int8_linear", x, weight, bias, options, y, saved)
        return y, saved

    def int8_linear_backward_input(
        self, grad_z: In, weight: Int8Weight | tuple[In, In], *, backward: Backward = "float"
    ) -> Out:
        """grad_z @ W. The "int8" backward quantizes grad_z: faster, and 1% off at best."""
        grad_x = self._new_rows(grad_z, columns_of(weight))
        self._run("int8_linear_backward_input", grad_z, weight, {"backward": backward}, grad_x)
        return grad_x

    def int8_linear_backward_weight(
        self,
        grad_z: In,
        x: In,
        *,
        threshold: float = 6.0,
        backward: Backward = "float",
        bias_dtype: object = None,
    ) -> tuple[Out, Out | None]:
        """A master weight's gradient grad_z.T @ x and, given `bias_dtype`, the bias's."""
        grad_weight = self._new(x, (columns_of(grad_z), columns_of(x)))
        grad_bias = self._new_bias_grad(x, columns_of(grad_z), bias_dtype)
        options = {"threshold": threshold, "backward": backward}
        self._run("int8_linear_backward_weight", grad_z, x, options, grad_weight, grad_bias)
        return grad_weight, grad_bias

    def int8_mlp(
        self,
        x: In,
        weight1: Int8Weight | tuple[In, In],
        bias1: In | None,
        weight2: Int8Weight | tuple[In, In],
        bias2: In | None,
        *,
        activation: Activation = "gelu_approx",
        threshold: float = 6.0,
        mode: Mode = "auto",
        save: bool = False,
    ) -> tuple[Out, Out | None]:
        """Two int8 layers round an activation: y and, if `save`, `int8_mlp_backward`'s `saved`."""
        y = self._new_rows(x, rows_of(weight2))
        saved = self._new_saved(x, rows_of(weight1), activation, mask=True) if save else None
        options = {"threshold": threshold, "mode": mode, "activation": activation}
        self._run("int8_mlp", x, weight1, bias1, weight2, bias2, options, y, saved)
        return y, saved

    def int8_mlp_backward(
        self,
        grad_y: In,
        x: In | None,
        weight1: Int8Weight | tuple[In, In],
        bias1: In | None,
        weight2: Int8Weight | tuple[In, In],
        saved: In | None = None,
        *,
        activation: Activation = "gelu_approx",
        threshold: float = 6.0,
        mode: Mode = "auto",
        backward: Backward = "float",
        bias_dtypes: tuple[object, object] = (None, None),
    ) -> tuple[Out, Out | None, Out | None]:
        """The gradients of x and of each bias given a dtype. Needs `saved`, or else x and bias1."""
        grads = (
            self._new_rows(grad_y, columns_of(weight1)),
            self._new_bias_grad(grad_y, rows_of(weight1), bias_dtypes[0]),
            self._new_bias_grad(grad_y, rows_of(weight2), bias_dtypes[1]),
        )
        options = {
            "threshold": threshold,
            "mode": mode,
            "backward": backward,
            "activation": activation,
        }
        self._run("int8_mlp_backward", grad_y, x, weight1, bias1, weight2, saved, options, *grads)
        return grads
