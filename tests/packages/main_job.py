"""Quaver's main job without torch, on the best device: main_job.py FILE. Prints quaver.info()."""

import json
import sys

import numpy as np

import quaver

ROWS, WIDTH, STEPS = 32, 64, 30

device = quaver.info()["device"]
random = np.random.default_rng(1)
inputs = random.uniform(-1, 1, (ROWS, WIDTH)).astype(np.float32)
weights = random.uniform(-0.2, 0.2, (WIDTH, WIDTH)).astype(np.float32)
x, matrix, targets = (
    quaver.asarray(array).to(device) for array in (inputs, weights, np.arange(ROWS, dtype=np.int32))
)


def train(weight, optimizer, steps):
    """Teaches an adapter before the int8 layer to send row r to class r. Gives each step's loss."""
    losses = []
    for _ in range(steps):
        logits = quaver.int8_linear(quaver.dense(x, optimizer.params[0]), weight)
        loss, grad_logits = quaver.cross_entropy_with_grad(logits, targets)
        grad_hidden = quaver.int8_linear_backward_input(grad_logits, weight)
        optimizer.step([quaver.dense_backward_weight(grad_hidden, x)[0]])
        losses.append(float(loss.to("cpu").numpy()))
    return losses


weight = quaver.Int8Weight.quantize(matrix)
exact = inputs.astype(np.float64) @ weights.T
output = quaver.int8_linear(x, weight).to("cpu").numpy()
assert np.linalg.norm(output - exact) < 0.02 * np.linalg.norm(exact)

adapter = quaver.zeros((WIDTH, WIDTH), device=device)
optimizer = quaver.Optimizer([adapter], "adam", lr=0.02)
assert optimizer.state_dict()["0.second"].dtype == "uint8"
losses = train(weight, optimizer, STEPS)
assert losses[-1] < losses[0] / 4, losses

quaver.save(sys.argv[1], {"layer": weight, "adapter": adapter}, optimizer=optimizer)
with quaver.File(sys.argv[1]) as file:
    loaded_weight = file.load_int8_layer("layer", device).weight
    loaded_optimizer = file.load_optimizer({"adapter": file.load("adapter", device)})
assert train(loaded_weight, loaded_optimizer, 2) == train(weight, optimizer, 2)

print(json.dumps(quaver.info()))
