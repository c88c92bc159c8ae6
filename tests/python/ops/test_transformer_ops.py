"""Norms, RoPE, attention, pooling and sampling, against torch's own and between the libraries."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import quaver
from quaver import errors
from quaver.torch import functional as ops

FREQUENCIES = 100.0 ** -(torch.arange(8) / 8)


def close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=1e-4, atol=1e-5)


def count(size, device):
    return torch.arange(size, dtype=torch.int32, device=device)


def turned(x):
    angles = (torch.arange(len(x))[:, None, None] * FREQUENCIES).to(x.device)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def test_norms_and_their_residual(device):
    x, residual = torch.randn(2, 3, 5, 24, device=device)
    weight, bias = torch.randn(2, 24, device=device)
    close(ops.add(x, bias), x + bias)
    close(ops.rms_norm(x, weight, eps=0.1), F.rms_norm(x, (24,), weight, 0.1))
    total, version = x + residual, residual._version
    y = ops.layer_norm(x, weight, bias, residual=residual, sum=residual)
    close(y, F.layer_norm(total, (24,), weight, bias))
    assert torch.equal(residual, total) and residual._version > version


def test_a_prompt_goes_through_a_cache(device):
    q, k, v = torch.randn(6, 8, 16, device=device).split([4, 2, 2], 1)
    keys, values = torch.zeros(2, 10, 2, 16, device=device)
    frequencies, positions = FREQUENCIES.to(device), count(6, device)
    query = ops.rope_and_cache(q, k, v, positions, frequencies, positions + 3, keys, values)
    close(query, turned(q))
    close(keys[3:9], ops.rope(k, positions, frequencies))
    assert torch.equal(values[3:9], v) and not keys[:3].any()

    table = torch.tensor([[0, 6, 3, 6]], dtype=torch.int32, device=device)
    sums = torch.empty(6, 4, device=device)
    y = ops.attention(query, keys, values, table, causal=True, log_sum_exp=sums)
    heads = (each.transpose(0, 1) for each in (turned(q), turned(k), v))
    wanted = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    close(y, wanted.transpose(0, 1))
    close(sums[0], (q[0] * k[0].repeat_interleave(2, 0)).sum(-1) / 4)


def test_gradients_are_those_of_autograd(device):
    x = torch.randn(150, 8, 16, device=device, requires_grad=True)
    gain = torch.randn(16, device=device, requires_grad=True)
    q, k, v = turned(F.rms_norm(x, (16,), gain, 1e-5)).split([4, 2, 2], 1)
    heads_first = (each.transpose(0, 1) for each in (q, k, v))
    wanted = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    grad_y = torch.randn_like(q)
    wanted.backward(grad_y.transpose(0, 1))

    with torch.no_grad():
        sums, grad_gain = torch.empty(150, 4, device=device), torch.empty_like(gain)
        y = ops.attention(q, k, v, log_sum_exp=sums, causal=True)
        grad = torch.cat(ops.attention_backward(grad_y, q, k, v, y, sums, causal=True), 1)
        grad = ops.rope_backward(grad, count(150, device), FREQUENCIES.to(device))
        grad = ops.rms_norm_backward(grad, x, gain, grad_weight=grad_gain)
    assert (grad - x.grad).norm() < 1e-5 * x.grad.norm()
    assert (grad_gain - gain.grad).norm() < 1e-5 * gain.grad.norm()


def test_pooling_and_choosing_tokens(device):
    x = torch.randn(3, 5, 40, device=device)
    close(ops.pool(x, normalize=True), F.normalize(x.mean(1)))
    assert torch.equal(ops.pool(x, pooling="last", dtype=torch.half), x[:, -1].half())
    assert torch.equal(ops.argmax(x), x.argmax(-1).int())
    logits = torch.tensor([0.0, 1.0, -9.0, 2.0], device=device).expand(4000, 4)
    tokens = ops.sample(logits, count(4000, device), top_k=2, seed=5)
    assert set(tokens.tolist()) == {1, 3}
    assert (tokens == 3).float().mean().item() == pytest.approx(0.731, abs=0.03)


def test_numpy_arrays_are_written_in_place():
    q, k, v = np.random.default_rng(0).standard_normal((3, 4, 2, 16), np.float32)
    keys, values = np.zeros((2, 4, 2, 16), np.float32)
    positions = np.arange(4, dtype=np.int32)
    quaver.rope_and_cache(q, k, v, positions, FREQUENCIES.numpy(), positions, keys, values)
    close(torch.from_numpy(keys), turned(torch.from_numpy(k)))
    values.flags.writeable = False
    with pytest.raises(errors.ArgumentError, match="values is read-only"):
        quaver.rope_and_cache(q, k, v, positions, FREQUENCIES.numpy(), positions, keys, values)


def test_an_input_that_needs_a_gradient_is_refused():
    x, weight = torch.randn(2, 8), torch.nn.Parameter(torch.ones(8))
    with pytest.raises(errors.UnsupportedError, match="rms_norm has no gradient"):
        ops.rms_norm(x, weight)
    with torch.no_grad():
        close(ops.rms_norm(x, weight), F.rms_norm(x, (8,), eps=1e-5))


def test_a_symbolic_trace_serves_other_sizes_and_keeps_writes():
    def block(x, total):
        y = ops.rms_norm(x, residual=total, sum=total)
        return ops.pool(ops.attention(y, y, y).flatten(2))

    traced = make_fx(block, tracing_mode="symbolic")(*torch.randn(2, 3, 5, 2, 16).unbind())
    x, total = torch.randn(2, 7, 9, 2, 16)
    other = total.clone()
    assert torch.equal(traced(x, total), block(x, other)) and torch.equal(total, other)
