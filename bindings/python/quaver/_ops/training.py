"""Embedding lookup and cross-entropy loss."""

from quaver._ops.base import In, OpsBase, Out, columns_of, shape_of


class TrainingOps(OpsBase[In, Out]):
    def embedding(self, table: In, indices: In) -> Out:
        """table[indices], for int32 indices. An index outside the table gives a row of NaN."""
        y = self._new(table, (*shape_of(indices), columns_of(table)))
        self._run("embedding", table, indices, y)
        return y

    def embedding_backward(self, grad_y: In, indices: In, table_rows: int) -> Out:
        """The gradient of a table of `table_rows` rows."""
        grad_table = self._new(grad_y, (table_rows, columns_of(grad_y)))
        self._run("embedding_backward", grad_y, indices, grad_table)
        return grad_table

    def cross_entropy(self, logits: In, targets: In, *, ignore_index: int = -100) -> Out:
        """The mean of -log softmax(logits)[target] over int32 targets, as a float32 scalar."""
        loss = self._new(logits, (), "float32")
        self._run("cross_entropy", logits, targets, {"ignore_index": ignore_index}, loss, None)
        return loss

    def cross_entropy_with_grad(
        self, logits: In, targets: In, *, ignore_index: int = -100, grad_scale: float = 1.0
    ) -> tuple[Out, Out]:
        """`cross_entropy`, and `grad_scale` times its gradient, in one pass."""
        loss = self._new(logits, (), "float32")
        grad_logits = self._new(logits, shape_of(logits))
        options = {"ignore_index": ignore_index, "grad_scale": grad_scale}
        self._run("cross_entropy", logits, targets, options, loss, grad_logits)
        return loss, grad_logits
