"""Decoding steps that `fuse_` replays from a graph, and whatever must end the use of one."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import quaver.torch as qt
from fused_models import TOKENS, adapted, assert_close, assert_fused, base, pair
from quaver.hf import fuse_
from quaver.hf._fusing import block_call, caches, decoding, forwards, recorded_step


@pytest.fixture
def events(device, monkeypatch):
    """Lists each recording, replay and call of one block. A CPU replays by calling again."""

    def record(gpu, work):
        count = len(seen)
        graph = real_record(gpu, work) if device == "cuda" else work
        seen[count:] = ["record"]
        return graph

    def replay(gpu, graph):
        count = len(seen)
        real_replay(gpu, graph) if device == "cuda" else graph()
        seen[count:] = ["replay"]

    seen, forward = [], block_call._forward
    real_record, real_replay = recorded_step._record, recorded_step._replay
    monkeypatch.setattr(recorded_step, "_record", record)
    monkeypatch.setattr(recorded_step, "_replay", replay)
    monkeypatch.setattr(block_call, "_forward", lambda *each: seen.append("call") or forward(*each))
    if device == "cpu":
        monkeypatch.setattr(recorded_step, "_stream_of", lambda x: 0)
    with torch.no_grad():
        yield seen


class Decoding:
    """A fused and an ordinary model, each with its cache, which are compared at every step."""

    def __init__(self, model, device, events, static=False, padded=False, config=True):
        self.models, self._events, self._length = pair(model, device), events, 0
        self._tokens = TOKENS.repeat(1, 4).to(device)
        self.mask = (torch.arange(64) >= torch.tensor([[0], [2], [1]]) * padded).to(device)
        self.caches = [
            transformers.StaticCache(each.config, 64)
            if static
            else transformers.DynamicCache(config=each.config if config else None)
            for each in self.models
        ]
        output = self.models[1](self._tokens[:, :1])
        self._keyword = next(k for k, v in output.items() if isinstance(v, transformers.Cache))
        self.step(3)

    def blocks(self, number):
        return [each.get_decoder().layers[number] for each in self.models]

    def step(self, count=1, **options):
        """Gives its events."""
        start, self._length = self._length, self._length + count
        tokens, mask = self._tokens[:, start : self._length], self.mask[:, : self._length]
        self._events.clear()
        self.outputs = [
            model(tokens, attention_mask=mask, **{self._keyword: cache}, **options)
            for model, cache in zip(self.models, self.caches, strict=True)
        ]
        assert_close(*([each.logits[:, -1]] for each in self.outputs))
        return list(self._events)


def deep(family="llama", **options):
    return base(family, num_hidden_layers=4, **options)


@pytest.mark.parametrize(
    ("family", "static"), [("llama", False), ("qwen3", True), ("mistral", False)]
)
@pytest.mark.parametrize("padded", [False, True])
def test_a_step_is_recorded_once(family, static, padded, device, events, monkeypatch):
    run = Decoding(adapted(deep(family)), device, events, static, padded)
    assert run.step(output_hidden_states=True) == ["record", "replay"]
    with torch.inference_mode():
        assert run.step(output_hidden_states=True) == ["replay"]
    found, wanted = (each.hidden_states for each in run.outputs)
    assert run.step(2) == 4 * ["call"]
    monkeypatch.setattr(forwards, "run_block", None)  # a plain step calls no block
    for _ in range(5):
        assert run.step() == ["replay"]
    assert_close(found, wanted)  # later steps have left them alone
    assert_fused(run.models[0])


def test_blocks_of_each_type_have_their_own_graph(device, events):
    run = Decoding(deep("qwen2", max_window_layers=2), device, events)
    assert run.step() == 2 * ["record", "replay"]
    for _ in range(8):
        assert run.step() == 2 * ["replay"]


def test_a_cache_that_outgrows_its_room_is_recorded_again(device, events, monkeypatch):
    monkeypatch.setattr(caches, "_SPARE_ROWS", 6)
    run = Decoding(deep(), device, events)
    first, later, moving = ["record", "replay"], ["replay"], 4 * ["call"]
    assert [run.step() for _ in range(5)] == [first, later, moving, first, later]


def doubling_in_place(block, inputs, y):
    y.mul_(2)


def new_weight(block):
    block.mlp.up_proj.base_layer.weight.data = 2 * block.mlp.up_proj.base_layer.weight


def transposed(block):
    weight = block.self_attn.o_proj.base_layer.weight
    weight.data = weight.data.T


def epsilons(block):
    block.input_layernorm.variance_epsilon = block.post_attention_layernorm.variance_epsilon = 0.5


CHANGES = {
    "values": lambda block: block.mlp.up_proj.base_layer.weight.mul_(2),
    "memory": new_weight,
    "strides": transposed,
    "epsilon": epsilons,
    "scale": lambda block: block.mlp.down_proj.set_scale("default", 3),
    "no adapter": lambda block: block.self_attn.v_proj.enable_adapters(False),
    "no bias": lambda block: block.self_attn.q_proj.base_layer.register_parameter("bias", None),
    "inner hook": lambda block: block.mlp.register_forward_hook(doubling_in_place),
    "hook": lambda block: block.register_forward_hook(doubling_in_place),
    "early hook": lambda block: block.register_forward_pre_hook(lambda _, x: x[0].mul_(2)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_counts_from_the_next_step_on(change, device, events):
    run = Decoding(adapted(deep()), device, events)
    for number in 2, 0:
        run.step()
        for block in run.blocks(number):
            CHANGES[change](block)
        run.step()
        run.step()
        assert "record" not in run.step()


@pytest.mark.parametrize("change", ["scale", "inner hook", "hook", "early hook"])
def test_so_it_does_where_each_block_is_called(change, device, events):
    run = Decoding(adapted(deep()), device, events)
    run.step(output_hidden_states=True)
    for block in run.blocks(2):
        CHANGES[change](block)
    assert run.step(output_hidden_states=True)[0] == "replay"


@pytest.mark.parametrize("static", [False, True])
def test_so_does_a_change_of_the_mask_or_the_positions(static, device, events):
    run = Decoding(deep(), device, events, static)
    run.step()
    assert run.step(position_ids=torch.tensor([[9], [2], [30]], device=device)) == ["replay"]
    run.mask[1, :2] = False
    assert [run.step(), run.step()] == [["replay", "record", "replay"], ["replay"]]
    run.mask[2, 3] = False  # a gap
    assert [run.step(), run.step()] == [["replay"], []]


def test_a_window_holds_in_a_cache_that_keeps_every_key(device, events):
    run = Decoding(deep("mistral"), device, events, config=False)
    assert [run.step() for _ in range(8)][1:] == 7 * [["replay"]]


@pytest.mark.parametrize("format", ["int8", "nf4"])
def test_so_does_a_change_of_a_quantized_weight(format, device, events):
    model = qt.quantize_(deep(), format=format, mode="weight_only")
    run, kept = Decoding(model, device, events), []
    run.step()
    for block in run.blocks(2):
        layer = block.mlp.down_proj
        kept.append(layer.quantized_weight())  # so that the replay starts
        layer.weight.data = qt.QuantizedWeight(-layer.dequantize(), format=format)
    assert run.step() == ["replay", "record", "replay"]
    assert run.step() == ["replay"]


def test_a_copy_of_the_cache_that_took_its_room_is_not_written(device, events):
    run = Decoding(deep(), device, events)
    run.step()
    twin = copy.copy(run.caches[0])
    twin.layers = [copy.copy(layer) for layer in twin.layers]
    run.models[0](TOKENS[:, 9:10].to(device), **{run._keyword: twin})
    wanted = [layer.keys.clone() for layer in twin.layers]
    run.step()
    assert all(map(torch.equal, (layer.keys for layer in twin.layers), wanted))


def test_a_graph_keeps_no_weight_alive_and_goes_with_its_cache(cuda):
    model = fuse_(deep().to(cuda))
    output = model.generate(TOKENS.to(cuda), max_new_tokens=3, return_dict_in_generate=True)
    keyword, cache = next(each for each in output.items() if type(each[1]).__name__[-5:] == "Cache")
    step = weakref.ref(decoding._steps[cache][0])
    storage = weakref.ref(model.model.layers[1].mlp.down_proj.weight.untyped_storage())
    twin = copy.deepcopy(cache)
    qt.quantize_(model, format="int8_rotated")
    gc.collect()
    torch.cuda.empty_cache()
    assert storage() is None and step()
    with torch.no_grad():
        found, wanted = (model(TOKENS[:, :1].to(cuda), **{keyword: c}) for c in (cache, twin))
    assert torch.equal(found.logits, wanted.logits)
    step = weakref.ref(decoding._steps[cache][0])
    del output, cache, found
    gc.collect()
    assert step() is None


@pytest.mark.parametrize("format", [None, "int8", "int8_rotated", "nf4"])
@torch.no_grad()
def test_a_replay_gives_the_bits_of_single_calls_and_never_waits(format, cuda, monkeypatch):
    def logits(waiting="error"):
        cache = dict(each for each in model(tokens).items() if each[0] != "logits")
        torch.cuda.set_sync_debug_mode(waiting)
        try:
            masks = [tokens.new_ones(3, 17 + n) if n else None for n in range(4)]
            steps = (model(tokens[:, n, None], masks[n], **cache) for n in range(4))
            return torch.stack([each.logits for each in steps])
        finally:
            torch.cuda.set_sync_debug_mode("default")

    tokens, model = TOKENS.to(cuda), fuse_(deep(format=format).to(cuda, torch.bfloat16))
    found = logits()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(logits(), found)
    monkeypatch.setattr(recorded_step, "_stream_of", lambda x: None)
    assert torch.equal(logits("default"), found)


def test_a_recording_that_fails_midway_keeps_its_cause(cuda, monkeypatch):
    def generate(midway):
        def record(gpu, work):
            return real_record(gpu, lambda: (work(), midway(), work()))

        monkeypatch.setattr(recorded_step, "_record", record)
        return model.generate(TOKENS.to(cuda), max_new_tokens=3).tolist()

    def interrupt():
        raise KeyboardInterrupt

    def wait_in_another_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.cuda.synchronize).exception()  # CUDA refuses, and ends the recording

    model, real_record = fuse_(deep(format="int8_rotated").to(cuda)), recorded_step._record
    wanted = model.generate(TOKENS.to(cuda), max_new_tokens=3).tolist()
    with pytest.raises(KeyboardInterrupt):
        generate(interrupt)
    assert generate(wait_in_another_thread) == wanted


def test_threads_generate_side_by_side(cuda):
    def generate(row):
        return model.generate(TOKENS[row % 3, None].to(cuda), max_new_tokens=6).tolist()

    model = fuse_(deep(format="int8_rotated").to(cuda))
    wanted = [generate(row) for row in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, range(12))) == 4 * wanted
