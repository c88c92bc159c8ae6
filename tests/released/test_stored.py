"""Opens what each release stored, with objects that start from other values and settings."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import stored
import torch
from stored import X, step

import quaver
import quaver.compat.bitsandbytes as bnb
import quaver.torch as qt


@pytest.fixture(params=["v1"])
def folder(request):
    return Path(__file__).with_name(request.param)


@pytest.fixture
def expect(folder):
    results = safetensors.torch.load_file(folder / "expected.safetensors")

    def check(name, result):
        assert (result - results[name]).norm() <= 1e-5 * results[name].norm()

    return check


def test_a_saved_model_runs(folder, expect):
    model = stored.new_model()
    assert qt.load(folder / "model.safetensors", model).metadata["note"] == "première"
    expect("model", model(X))
    for layer, options in (model[0], stored.LAYER_OPTIONS), (model[1], stored.TRAINABLE_OPTIONS):
        assert {name: getattr(layer, name) for name in options} == options


def test_its_tied_name_and_mlp_activations_are_known(folder, expect):
    model = stored.new_model()
    model[5].weight = torch.nn.Parameter(torch.zeros(16, 16))
    qt.load(folder / "model.safetensors", model)
    expect("model", model(X))
    for mlp in model[3:5]:
        saved, mlp.activation = mlp.activation, "relu"
        with pytest.raises(quaver.errors.CheckpointError, match=f"activation {saved}"):
            qt.load(folder / "model.safetensors", model)
        mlp.activation = saved


def test_its_layer_runs_without_torchs_modules(folder, expect):
    with quaver.File(folder / "model.safetensors") as file:
        layer = file.load_int8_layer("0")
    y = quaver.int8_linear(X.numpy(), layer.weight, layer.bias, **layer.options)
    expect("first layer", torch.from_dlpack(y))


def test_a_model_that_javascript_saved_runs_and_goes_on(folder):
    model = torch.nn.Sequential(
        qt.quantize_(qt.FusedMLP(16, 16, activation="relu")),
        qt.FusedMLP(16, 16, activation="gelu"),
        qt.FusedDense(16, 16, activation="silu"),
    )
    weight = model[2].weight
    optimizer = qt.optim.Lion8bit([weight], min_8bit_size=0)
    qt.load(folder / "javascript.safetensors", model, optimizer)
    results = safetensors.torch.load_file(folder / "javascript-expected.safetensors")
    assert (model(results["x"]) - results["y"]).norm() <= 1e-5 * results["y"].norm()
    weight.grad = results["gradient"]
    optimizer.step()
    torch.testing.assert_close(weight, results["stepped"])


def test_state_dicts_of_models_load(folder, expect):
    models = {
        "model": stored.new_model(with_options=True),
        "facade": stored.new_facade_model(),
    }
    for name, state in torch.load(folder / "models.pt").items():
        models[name].load_state_dict(state)
        expect(name, models[name](X))


def test_pickled_models_run(folder, expect):
    models = torch.load(folder / "models.pickle", weights_only=False)
    for name in "model", "facade":
        expect(name, models[name](X))


@pytest.mark.parametrize("name", stored.OPTIMIZERS)
def test_a_saved_optimizer_goes_on(folder, expect, name):
    head = stored.new_head(name)
    optimizer = getattr(qt.optim, name)(head.parameters(), lr=1.0)
    qt.load(folder / f"{name}.safetensors", head, optimizer)
    assert optimizer.state[head.weight]["state1"].dtype == torch.uint8
    expect(f"step of {name}", step(optimizer))


@pytest.mark.parametrize("name", [*stored.OPTIMIZERS, "facade"])
def test_an_optimizers_state_dict_goes_on(folder, expect, name):
    weights, state = torch.load(folder / "optimizers.pt")[name]
    head = stored.new_head(name)
    kind = bnb.optim.Adam8bit if name == "facade" else getattr(qt.optim, name)
    optimizer = kind(head.parameters(), lr=1.0, min_8bit_size=stored.SMALLEST_8BIT)
    head.load_state_dict(weights)
    optimizer.load_state_dict(state)
    expect(f"step of {name}", step(optimizer))
    scales = [each for key, each in optimizer.state[head.weight].items() if "absmax" in key]
    assert scales and all((each < 0).all() for each in scales)  # that step stored today's form


@pytest.mark.parametrize("name", ["AdamW8bit", "facade"])
def test_a_pickled_optimizer_goes_on(folder, expect, name):
    optimizer = torch.load(folder / "optimizers.pickle", weights_only=False)[name]
    expect(f"step of {name}", step(optimizer))


def test_sharded_state_goes_on(folder, expect):
    values, state = torch.load(folder / "sharded.pt")
    with stored.sharded_parameter(values) as param:
        optimizer = qt.optim.AdamW8bit([param])
        optimizer.load_state_dict(state)
        expect("step of sharded", step(optimizer))


def test_saved_arrays_and_their_optimizer_go_on(folder, expect):
    with quaver.File(folder / "arrays.safetensors") as file:
        assert torch.equal(torch.from_dlpack(file.load("f16")), X.half())
        assert torch.equal(torch.from_dlpack(file.load("bf16")), X.bfloat16())
        optimizer = file.load_optimizer({"param": file.load("param")})
    expect("step of arrays", stored.step_array(optimizer))


def test_an_array_optimizers_state_dict_goes_on(folder, expect):
    saved = dict(np.load(folder / "arrays.npz"))
    optimizer = stored.new_array_optimizer(saved.pop("param"))
    optimizer.load_state_dict(saved)
    expect("step of arrays", stored.step_array(optimizer))


@pytest.mark.parametrize("folder", ["v1", "v2"], indirect=True)
def test_an_array_optimizers_overrides_and_step_options_go_on(folder, expect):
    with quaver.File(folder / "overrides.safetensors") as file:
        optimizer = file.load_optimizer({name: file.load(name) for name in ("param", "bias")})
    assert optimizer.overrides == stored.ARRAY_OVERRIDES
    assert optimizer.options["max_trust_ratio"] == float("inf")
    expect("step of overrides", stored.step_array(optimizer))


@pytest.mark.parametrize("folder", ["v2"], indirect=True)
def test_torchs_groups_go_on(folder, expect):
    head = stored.new_head("AdamW8bit")
    optimizer = stored.new_grouped(head, [1.0] * 3)
    qt.load(folder / "groups.safetensors", head, optimizer)
    for key in "lr", "initial_lr":
        assert [group[key] for group in optimizer.param_groups] == stored.GROUP_RATES
    expect("step of groups", step(optimizer))


@pytest.mark.parametrize("folder", ["v2"], indirect=True)
@pytest.mark.parametrize("form", ["file", "state dict"])
def test_state_by_the_wide_book_goes_on(folder, expect, form):
    head = stored.new_head("AdamW8bit")
    optimizer = qt.optim.AdamW8bit(head.parameters())
    if form == "file":
        qt.load(folder / "wide_book.safetensors", head, optimizer)
    else:
        for each, saved in zip((head, optimizer), torch.load(folder / "wide_book.pt"), strict=True):
            each.load_state_dict(saved)
    expect("step of wide book", step(optimizer))


@pytest.mark.parametrize("folder", ["v2"], indirect=True)
def test_a_loss_scale_goes_on(folder, expect):
    with quaver.File(folder / "loss_scale.safetensors") as file:
        assert file.metadata["quaver.format_version"] == "2"
        optimizer = file.load_optimizer({"param": file.load("param")})
    assert optimizer.step_options["detect_overflow"]
    expect("step of loss scale", stored.step_array(optimizer))


@pytest.mark.parametrize("folder", ["v2"], indirect=True)
def test_a_rotated_layer_loads(folder, expect):
    with quaver.File(folder / "rotated.safetensors") as file:
        layer = file.load_int8_layer("fc")
    assert (layer.weight.format, layer.backward) == ("int8_rotated", "int8")
    expect("output of rotated", stored.run_rotated(layer))
