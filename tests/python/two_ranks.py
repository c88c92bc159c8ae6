"""What test_distributed.py runs on each of two ranks. A case compares them with one process.

Usage: two_ranks.py RANK FOLDER DEVICE. Writes each case's traceback, or null, to FOLDER/RANK.json.
"""

import copy
import datetime
import functools
import json
import math
import sys
import traceback
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import quaver.compat.bitsandbytes as bnb
import quaver.torch as qt
from quaver import errors
from quaver.torch import optim
from reference import all_equal, error, movement, parameters, set_gradients

# Uneven, in whole blocks, with an empty shard, a vector, and one that isn't sharded.
SIZES = (129, 64), (32, 256), (1, 4099), (4101,), (50, 100)
RULES = {
    "adamw": optim.AdamW8bit,
    "clipped_adamw": functools.partial(optim.AdamW8bit, eps=0.01, max_grad_norm=1.0),
    "percentile_sgd": functools.partial(optim.SGD8bit, momentum=0.5, percentile_clipping=5),
    "lamb": functools.partial(optim.LAMB8bit, weight_decay=0.1, max_trust_ratio=1.5),
    "clipped_lamb": functools.partial(
        optim.LAMB8bit, eps=0.01, max_grad_norm=9.0, percentile_clipping=5, clamp_value=80
    ),
    "offloaded_lamb": functools.partial(optim.LAMB8bit, offload=True, update_chunk_size=5000),
    "lars": functools.partial(
        optim.LARS8bit, weight_decay=0.1, trust_coefficient=1.0, max_grad_norm=50.0
    ),
    "ademamix": functools.partial(optim.AdEMAMix8bit, eps=0.01, max_grad_norm=1.0),
}


def split(tensor, mesh, placement=None):
    return distribute_tensor(tensor.detach(), mesh, [placement or Shard(0)], src_data_rank=None)


def sharded_parameters(mesh, dtype=torch.float32, placement=None, sizes=SIZES):
    *wholes, plain = parameters(sizes, mesh.device_type, dtype)
    return [*(nn.Parameter(split(each, mesh, placement)) for each in wholes), plain]


def run(optimizer, steps, spoil=lambda grads: None):
    """Gives sharded and plain parameters the same gradients, which grow and differ by row."""
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        wholes = [torch.empty(p.shape, dtype=p.dtype, device=p.device) for p in params]
        set_gradients(wholes, step, 1 + step)
        grads = [each.grad for each in wholes]
        for grad in grads:
            grad[: len(grad) // 2] *= 3
        spoil(grads)
        for p, grad in zip(params, grads, strict=True):
            p.grad = split(grad, p.device_mesh, *p.placements) if isinstance(p, DTensor) else grad
        optimizer.step()
    return params


def gathered(tensors):
    """Gloo gathers no GPU tensor, so their rows go by way of pickle."""

    def whole(tensor):
        if not isinstance(tensor, DTensor):
            return tensor.detach()
        if tensor.is_cpu:
            return tensor.detach().full_tensor()
        parts = [None, None]
        dist.all_gather_object(parts, tensor.to_local().detach().cpu())
        return torch.cat(parts)

    return list(map(whole, tensors))


def rule_follows_one_process(name, mesh, folder):
    for bits, tolerance in (32, 1e-4), (8, 0.05):
        make = functools.partial(RULES[name], lr=0.02, optim_bits=bits)
        ours, single = make(sharded_parameters(mesh)), make(parameters(SIZES, mesh.device_type))
        params, expected = run(ours, range(4)), run(single, range(4))
        assert error(movement(gathered(params)), movement(expected)) < tolerance
        if single.grad_norm is not None:
            assert error(ours.grad_norm, single.grad_norm) < 1e-5
        for mine, theirs in zip(ours.state.values(), single.state.values(), strict=True):
            assert mine["state1"].dtype == theirs["state1"].dtype and mine["step"] == 4
            for key in {"trust", "gnorm_vec"} & theirs.keys():
                assert error(mine[key], theirs[key]) < tolerance
    rows = ours.state[params[0]]["state1"].shape[-2]
    assert rows == (65, 64)[dist.get_rank()]


def shards_of_whole_blocks_change_no_bit(mesh, folder):
    for dtype in torch.float32, torch.bfloat16:
        ours = run(optim.AdamW8bit(sharded_parameters(mesh, dtype)), range(3))
        single = run(optim.AdamW8bit(parameters(SIZES, "cpu", dtype)), range(3))
        assert torch.equal(gathered(ours)[1], single[1])


def other_placements(mesh, folder):
    make = functools.partial(RULES["clipped_lamb"], lr=torch.tensor(0.02), optim_bits=32)
    sizes = (64, 130), (7,)
    expected = movement(run(make(parameters(sizes)), range(3)))
    for placement in Shard(1), Replicate():
        params = run(make(sharded_parameters(mesh, placement=placement, sizes=sizes)), range(3))
        assert error(movement(gathered(params)), expected) < 1e-4
    param = nn.Parameter(split(torch.zeros(4), mesh, Replicate()))
    param.grad = DTensor.from_local(torch.ones(4), mesh, [Partial()])
    optim.SGD8bit([param], lr=1.0).step()
    assert (param.to_local() == -2).all()


def bad_values_and_overflow(mesh, folder):
    def spoil(grads):
        grads[0][0, 0] = math.nan

    make = functools.partial(RULES["clipped_lamb"], lr=0.02, optim_bits=32)
    ours, single = make(sharded_parameters(mesh)), make(parameters(SIZES))
    for optimizer in ours, single:
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(8.0), torch.tensor(0.0)
    params, expected = run(ours, range(2), spoil), run(single, range(2), spoil)
    assert error(movement(gathered(params)), movement(expected)) < 1e-4
    assert ours.grad_norm.isnan() and single.grad_norm.isnan()
    before = copy.deepcopy([*gathered(params), *ours.state[params[0]].values()])
    ours.found_inf.fill_(1)
    assert all_equal([*gathered(run(ours, [2])), *ours.state[params[0]].values()], before)


def a_zero_first_gradient_freezes_nothing(mesh, folder):
    """As a LoRA adapter's A has."""
    make = functools.partial(optim.AdamW8bit, lr=0.02, eps=0.01, percentile_clipping=5)
    ours, single = make(sharded_parameters(mesh)), make(parameters(SIZES))
    for optimizer in ours, single:
        run(optimizer, [0], lambda grads: grads[1].zero_())
    params, expected = gathered(run(ours, range(1, 4))), run(single, range(1, 4))
    assert (params[1] - parameters(SIZES)[1]).abs().mean() > 0.01
    assert torch.equal(params[1], expected[1])


def shards_round_differently(mesh, folder):
    param = nn.Parameter(split(torch.ones(2, 4096).bfloat16(), mesh))
    param.grad = torch.ones_like(param)
    optim.SGD8bit([param], lr=1e-3, stochastic_rounding=True).step()
    first, second = gathered([param])[0]
    assert not torch.equal(first, second) and param._version == 1


def resuming_changes_no_bit(mesh, folder):
    for name, placement in ("clipped_lamb", None), ("ademamix", None), ("adamw", Shard(1)):
        sizes = SIZES if placement is None else ((64, 130), (7,))

        def started(name=name, placement=placement, sizes=sizes):
            model = nn.ParameterList(sharded_parameters(mesh, torch.bfloat16, placement, sizes))
            return model, RULES[name](model.parameters(), lr=0.02, stochastic_rounding=True)

        model, optimizer = started()
        run(optimizer, range(2))
        save(model, optimizer, folder / name)
        twin = copy.deepcopy(optimizer)
        resumed = load(*started(), folder / name)
        expected = gathered(run(optimizer, range(2, 4)))
        for each in resumed, twin:
            assert all_equal(gathered(run(each, range(2, 4))), expected)


def save(model, optimizer, folder):
    weights, state = dcp_state.get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def load(model, optimizer, folder, **options):
    weights, state = dcp_state.get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder, **options)
    dcp_state.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return optimizer


def resuming_on_another_number_of_ranks(mesh, folder):
    groups = [dist.new_group([rank]) for rank in range(2)]
    alone = DeviceMesh.from_group(groups[dist.get_rank()], "cpu")
    for name in "lamb", "ademamix":

        def started(params, name=name):
            model = nn.ParameterList(params)
            return model, RULES[name](model.parameters(), lr=0.02)

        model, optimizer = started(sharded_parameters(mesh))
        run(optimizer, range(3))
        save(model, optimizer, folder / name)
        on_one = load(*started(sharded_parameters(alone)), folder / name, no_dist=True)

        plain_model, plain = started(nn.Parameter(each.clone()) for each in gathered(model))
        options = dcp_state.StateDictOptions(full_state_dict=True)
        whole = dcp_state.get_optimizer_state_dict(model, optimizer, options=options)
        dcp_state.set_optimizer_state_dict(plain_model, plain, whole)

        _, on_two = started(copy.deepcopy(model))
        on_two.load_state_dict(plain.state_dict())

        expected = gathered(run(optimizer, range(3, 5)))
        for params in (
            [getattr(each, "_local_tensor", each) for each in run(on_one, range(3, 5))],
            run(plain, range(3, 5)),
            gathered(run(on_two, range(3, 5))),
        ):
            assert error(movement(params), movement(expected)) < 0.02


def resets_and_small_moments_outlast_new_block_borders(mesh, folder):
    def make(params):
        return optim.RMSprop8bit(params, momentum=0.9)

    sizes = SIZES[0], (7,)
    sharded, plain = make(sharded_parameters(mesh, sizes=sizes)), make(parameters(sizes))
    param, _ = run(sharded, range(9), lambda grads: grads[0][:, 0].mul_(1e4))
    sharded.state[param]["state2"][:, 1::2] = 0  # the momentum
    saved, wanted = sharded.state_dict(), sharded.torch_state_dict()["state"][0]
    saved["state"][0] = dict(
        zip(saved["state"][0], gathered(saved["state"][0].values()), strict=True)
    )
    plain.load_state_dict(saved)
    loaded = plain.torch_state_dict()["state"][0]
    second, momentum = gathered([wanted["square_avg"], wanted["momentum_buffer"]])
    assert error(loaded["square_avg"][:, 1:], second[:, 1:]) < 0.1
    assert error(loaded["momentum_buffer"], momentum) < 0.02
    assert not loaded["momentum_buffer"][:, 1::2].any()


def misplaced_state_is_refused(mesh, folder):
    sizes = (64, 130), (7,)
    by_row, by_column = (
        optim.AdamW8bit(sharded_parameters(mesh, placement=Shard(i), sizes=sizes)) for i in (0, 1)
    )
    run(by_row, [0])
    with pytest.raises(errors.CheckpointError, match="parameter 0: state1 is sharded in another"):
        by_column.load_state_dict(by_row.state_dict())
    saved = by_row.state_dict()
    saved["state"][0]["absmax2"] = torch.ones(64, 3)
    with pytest.raises(errors.CheckpointError, match="absmax2"):
        by_row.load_state_dict(saved)


class Adapted(nn.Module):
    """A frozen int8 layer and MLP, and a trained adapter."""

    def __init__(self, dtype):
        super().__init__()
        self.base = qt.Int8Linear(64, 129, mode="weight_only", dtype=dtype).requires_grad_(False)
        self.adapter = nn.Linear(64, 129, bias=False, dtype=dtype)
        self.mlp = qt.quantize_(qt.FusedMLP(129, 33, 64, dtype=dtype), mode="weight_only")

    def forward(self, x):
        return x + self.mlp(self.base(x) + self.adapter(x))


def network(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    trainable = qt.Int8Linear(64, 64, mode="weight_only", trainable=True, dtype=dtype)
    return nn.Sequential(Adapted(dtype), Adapted(dtype), qt.FusedMLP(64, dtype=dtype), trainable)


def shard(model, mesh, **options):
    for unit in *model, model:
        qt.fully_shard(unit, mesh=mesh, **options)
    return model


def trained(model):
    return [param for param in model.parameters() if param.requires_grad]


def lamb(model, **options):
    return optim.LAMB8bit(trained(model), 0.01, eps=1e-3, max_grad_norm=0.1, **options)


def fit(forward, optimizer, steps, on_both_ranks=True, dtype=torch.float32):
    """Two forward passes to a backward one, on this rank's half of each batch or on all of it."""
    for step in steps:
        batch = torch.randn(2, 8, 64, generator=torch.Generator().manual_seed(step)).to(dtype)
        batch = batch[:, dist.get_rank() :: 2] if on_both_ranks else batch
        optimizer.zero_grad()
        sum(forward(half).float().square().mean() for half in batch).backward()
        optimizer.step()


def assert_trained_alike(model, tolerance, dtype=torch.float32, **options):
    single = network(dtype)
    fit(single, lamb(single, **options), range(3), on_both_ranks=False, dtype=dtype)
    start, ours, theirs = (
        torch.cat([each.flatten().double() for each in gathered(trained(one))])
        for one in (network(dtype), model, single)
    )
    assert error(ours - start, theirs - start) < tolerance


def ddp(mesh, folder):
    model = network(seed=dist.get_rank())  # DDP sends rank 0's codes and scales
    fit(nn.parallel.DistributedDataParallel(model), lamb(model), range(3))
    assert_trained_alike(model, 2e-3)


def bf16_replicas_stay_equal(mesh, folder):
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(nn.Linear(64, 64).bfloat16())
    optimizer = optim.AdamW8bit(model.parameters(), lr=1e-4)
    for _ in range(3):
        model(torch.randn(4, 64).bfloat16()).square().sum().backward()
        optimizer.step()
    replicas = [None, None]
    dist.all_gather_object(replicas, list(model.parameters()))
    assert all_equal(*replicas)


def sharded_state_goes_from_torch_and_back(mesh, folder):
    def adamw(params):
        return torch.optim.AdamW(params, foreach=False)

    whole, theirs = adamw(parameters(SIZES)), adamw(sharded_parameters(mesh))
    run(whole, range(2))
    halfway = run(theirs, range(2))
    ours = [optim.AdamW8bit(copy.deepcopy(halfway)) for _ in range(2)]
    for optimizer, source in zip(ours, (whole, theirs), strict=True):
        optimizer.load_state_dict(source.state_dict())
        assert optimizer.state_dict()["state"][0]["state1"].dtype == torch.uint8
    theirs.load_state_dict(ours[0].torch_state_dict())
    expected = movement(run(whole, [2]))
    for optimizer in *ours, theirs:
        assert error(movement(gathered(run(optimizer, [2]))), expected) < 0.01


def the_facade_limits_an_update_by_whole_norms(mesh, folder):
    make = functools.partial(bnb.optim.LARS, lr=0.5, momentum=0.9)
    expected = movement(run(make(parameters(SIZES)), range(3)))
    assert error(movement(gathered(run(make(sharded_parameters(mesh)), range(3)))), expected) < 1e-4


def fsdp_shards_int8_weights(mesh, folder):
    model = shard(network(), mesh)
    fit(model, lamb(model, optim_bits=32), range(3))
    assert_trained_alike(model, 2e-3, optim_bits=32)
    codes = model[0].base.weight.to_local()
    assert codes.dtype == torch.int8 and len(codes) == (65, 64)[dist.get_rank()]
    assert torch.equal(model[0].base.dequantize(), network()[0].base.dequantize())


def fsdp_on_meshes_of_two_dimensions(mesh, folder):
    for shape in (1, 2), (2, 1):
        model = shard(network(), init_device_mesh("cpu", shape, mesh_dim_names=("copy", "shard")))
        fit(model, lamb(model, optim_bits=32), range(3))
        assert_trained_alike(model, 2e-3, optim_bits=32)


def fsdp_around_compiled_blocks(mesh, folder):
    model = network()
    model[1].compile(backend="aot_eager", fullgraph=True)
    fit(
        shard(nn.Sequential(*map(nn.Sequential, model)), mesh), lamb(model, optim_bits=32), range(3)
    )
    assert_trained_alike(model, 2e-3, optim_bits=32)


def an_overflow_on_one_rank_stops_both(mesh, folder):
    param = nn.Parameter(split(torch.ones(4), mesh))
    for fused in False, True:
        optimizer = optim.AdamW8bit([param], max_grad_norm=1.0, fused=fused)
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(torch.ones(()))
        param.grad = split(torch.tensor([math.inf, 1, 1, 1]), mesh)
        scaler.step(optimizer)
        assert (param.to_local() == 1).all() and optimizer.state[param].get("step", 0) == 0


def fsdp_with_half_adapters(mesh, folder):
    model = shard(network(torch.float16), mesh)
    fit(model, lamb(model), range(3), dtype=torch.float16)
    assert_trained_alike(model, 0.05, torch.float16)


def fsdp_with_mixed_precision_and_recomputation(mesh, folder):
    model = shard(network(), mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
    seen = set()
    model[0].base.register_forward_pre_hook(lambda layer, _: seen.add(layer.weight.dtype))
    for block in model:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    fit(model, lamb(model), range(3))
    assert_trained_alike(model, 0.05)
    assert seen == {torch.int8}


def fsdp_resumes_into_a_meta_model(mesh, folder):
    offload = fsdp.CPUOffloadPolicy(pin_memory=False)
    model = shard(network(), mesh, offload_policy=offload)
    optimizer = lamb(model)
    fit(model, optimizer, range(2))
    save(model, optimizer, folder)
    with torch.device("meta"):
        fresh = network()
    shard(fresh, mesh, offload_policy=offload).to_empty(device="cpu")
    resumed = load(fresh, lamb(fresh), folder)
    for pair in (model, optimizer), (fresh, resumed):
        fit(*pair, range(2, 4))
    assert all_equal(*(gathered(each.state_dict().values()) for each in (model, fresh)))


def fsdp_with_adamw_on_uneven_shards(mesh, folder):
    def started(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 129, bias=False))
        if options:
            shard(model, mesh, **options)
        return model, optim.AdamW8bit(model.parameters(), lr=0.01)

    single, optimizer = started()
    start = single[0].weight.detach().clone()
    fit(single, optimizer, range(4), on_both_ranks=False)
    for policy in fsdp.OffloadPolicy(), fsdp.CPUOffloadPolicy(pin_memory=False):
        place = folder / type(policy).__name__
        model, optimizer = started(offload_policy=policy)
        fit(model, optimizer, range(2))
        save(model, optimizer, place)
        model, optimizer = started(offload_policy=policy)
        fit(model, load(model, optimizer, place), range(2, 4))
        assert optimizer.state[model[0].weight]["state1"].dtype == torch.uint8
        (weight,) = gathered(model.parameters())
        for rows in slice(65), slice(65, None):
            assert error((weight - start)[rows], (single[0].weight - start)[rows]) < 0.05


def fsdp_loads_whole_and_float_checkpoints(mesh, folder):
    source = nn.Sequential(nn.Linear(64, 33))
    int8, x = qt.quantize_(copy.deepcopy(source)), torch.randn(3, 64)
    first, second = (shard(nn.Sequential(qt.Int8Linear(64, 33)), mesh) for _ in range(2))
    options = dcp_state.StateDictOptions(full_state_dict=True)
    dcp_state.set_model_state_dict(first, int8.state_dict(), options=options)
    second.load_state_dict(shard(source, mesh).state_dict())
    assert torch.equal(first(x), int8(x)) and torch.equal(second(x), int8(x))
    with pytest.raises(errors.ArgumentError, match="sharded"):
        first[0].reset_parameters()


def rotated_network(seed=0):
    """A table that is tied to the head, a frozen layer and MLP, and a trained layer."""
    torch.manual_seed(seed)
    table, head = nn.Embedding(33, 64), nn.Linear(64, 33, bias=False)
    head.weight = table.weight
    body = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 129), qt.FusedMLP(129, 33, 64))
    model = nn.Sequential(OrderedDict(table=table, body=body, head=head))
    return qt.quantize_(model, format="int8_rotated", skip="body.0", include_head=True)


def four_bit_network(seed=0):
    """The same with codes that end within a byte, and a layer of the facade."""
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Linear(64, 63), nn.Linear(63, 129), qt.FusedMLP(129, 33, 64))
    qt.quantize_(body, format="nf4", nested=True, skip="0")
    head = bnb.nn.LinearNF4(64, 33, bias=False, quant_storage=torch.bfloat16, device="cpu")
    table = qt.Int8Embedding(33, 64, format="fp4")
    return nn.Sequential(OrderedDict(table=table, body=body, head=head.cpu()))


def rotated_layers_run_under_ddp_and_fsdp(mesh, folder):
    runs_under_ddp_and_fsdp(rotated_network, (65, 64), mesh, folder)


def four_bit_layers_run_under_ddp_and_fsdp(mesh, folder):
    runs_under_ddp_and_fsdp(four_bit_network, (2032, 2032), mesh, folder)


def runs_under_ddp_and_fsdp(network, shard_lengths, mesh, folder):
    def sharded(model):
        qt.fully_shard(model.body, mesh=mesh)
        return qt.fully_shard(model, mesh=mesh)

    def both_passes(model):
        y = model(torch.arange(33))
        y.square().mean().backward()
        return y, *gathered(each.grad for each in trained(model))

    single, model = network(), sharded(network())
    expected = both_passes(single)
    for each in nn.parallel.DistributedDataParallel(network(dist.get_rank())), model:
        assert all_equal(both_passes(each), expected)
    assert len(model.body[1].weight.to_local()) == shard_lengths[dist.get_rank()]
    assert torch.equal(model.body[1].dequantize(), single.body[1].dequantize())

    dcp.save(dcp_state.get_model_state_dict(model), checkpoint_id=folder)
    with torch.device("meta"):
        resumed = network()
    state = dcp_state.get_model_state_dict(sharded(resumed).to_empty(device="cpu"))
    dcp.load(state, checkpoint_id=folder)
    dcp_state.set_model_state_dict(resumed, state)
    filled, options = sharded(network(1)), dcp_state.StateDictOptions(full_state_dict=True)
    dcp_state.set_model_state_dict(filled, single.state_dict(), options=options)
    for each in resumed, filled:
        assert all_equal(both_passes(each), expected)


def fused_blocks_run_under_ddp_and_fsdp(mesh, _):
    import fused_models  # transformers takes seconds to import
    from quaver.hf import fuse_

    def made(format):
        return fused_models.adapted(fused_models.base(format=format)).train()

    def sharded(model):
        for block in model.model.model.layers:
            qt.fully_shard(block, mesh=mesh)
        return qt.fully_shard(model, mesh=mesh)

    def replicated(model):
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    tokens = fused_models.TOKENS[:2]
    for format in None, "int8_rotated", "nf4":
        _, expected = fused_models.step(fuse_(made(format)), tokens)
        recomputing = sharded(fuse_(made(format)))
        recomputing.gradient_checkpointing_enable()
        models = replicated(fuse_(made(format))), fuse_(sharded(made(format))), recomputing
        for model in models:
            for _ in range(2):
                _, found = fused_models.step(model, tokens[dist.get_rank(), None])
                fused_models.assert_close([found], [expected])
            fused_models.assert_fused(model)

    outputs = recomputing(tokens, labels=tokens)
    (outputs.loss + outputs.logits.mean()).backward()
    outputs = recomputing(tokens, labels=tokens)
    outputs.loss.backward()
    with pytest.raises(errors.UnsupportedError, match="before the head is sharded"):
        outputs.logits.sum()


RULE_CASES = {name: functools.partial(rule_follows_one_process, name) for name in RULES}
CPU_ONLY = (
    shards_of_whole_blocks_change_no_bit,
    other_placements,
    bad_values_and_overflow,
    a_zero_first_gradient_freezes_nothing,
    shards_round_differently,
    resuming_changes_no_bit,
    resuming_on_another_number_of_ranks,
    resets_and_small_moments_outlast_new_block_borders,
    misplaced_state_is_refused,
    ddp,
    bf16_replicas_stay_equal,
    sharded_state_goes_from_torch_and_back,
    the_facade_limits_an_update_by_whole_norms,
    fsdp_shards_int8_weights,
    fsdp_on_meshes_of_two_dimensions,
    fsdp_around_compiled_blocks,
    an_overflow_on_one_rank_stops_both,
    fsdp_with_half_adapters,
    fsdp_with_mixed_precision_and_recomputation,
    fsdp_resumes_into_a_meta_model,
    fsdp_with_adamw_on_uneven_shards,
    fsdp_loads_whole_and_float_checkpoints,
    rotated_layers_run_under_ddp_and_fsdp,
    fused_blocks_run_under_ddp_and_fsdp,
    four_bit_layers_run_under_ddp_and_fsdp,
)
CASES = {"cpu": RULE_CASES | {case.__name__: case for case in CPU_ONLY}, "cuda": RULE_CASES}


def main(rank, folder, device):
    store, patience = dist.FileStore(str(folder / "store"), 2), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=patience)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    failures = {}
    for name, case in CASES[device].items():
        torch.manual_seed(0)
        try:
            failures[name] = case(mesh, folder / name)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
