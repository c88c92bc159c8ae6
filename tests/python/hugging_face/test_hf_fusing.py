"""`fuse_` against the ordinary path: training, and whatever it leaves to that path."""

import copy
import io
import operator
import pickle
import typing

import peft
import pytest
import safetensors.torch
import torch
import transformers
from accelerate.hooks import attach_align_device_hook, attach_align_device_hook_on_blocks
from accelerate.utils import convert_to_fp32

import quaver
import quaver.torch as qt
from fused_models import (
    FAMILIES,
    TOKENS,
    adapted,
    assert_close,
    assert_fused,
    base,
    gradients,
    pair,
    step,
)
from quaver.hf import fuse_, fusion_report
from quaver.hf._fusing import block_call, loss, shared
from quaver.hf._fusing.joining import join_
from quaver.hf._fusing.operands import JOINED_AT, read_block
from quaver.hf._fusing.sequences import read_mask
from whole_models import build, byte_tokenizer

RIGHT = torch.arange(16) < torch.tensor([[16], [5], [11]])
POSITIONS = torch.tensor([[*range(16)], [*range(10), *range(6)], [0, 0, 1, *range(13)]])
BATCHES = {
    "plain": {},
    "right padding": dict(attention_mask=RIGHT, labels=TOKENS.where(RIGHT, -100)),
    "labels on the padding": dict(attention_mask=RIGHT),
    "left padding": dict(attention_mask=RIGHT.flip(1), labels=TOKENS.where(RIGHT.flip(1), -100)),
    "packed": dict(position_ids=POSITIONS, use_cache=False),
    "accumulated": dict(num_items_in_batch=torch.tensor(100), shift_labels=TOKENS.flip(1)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_batch_gives_the_ordinary_loss_and_gradients(family, device):
    fused, ordinary = pair(adapted(base(family)), device)
    for inputs in BATCHES.values():
        assert_close(step(fused, **inputs), step(ordinary, **inputs))
        assert_fused(fused)


def test_eager_masks_and_scaled_rope(device):
    rope = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=128)
    fused, ordinary = pair(adapted(base(attention="eager", rope_parameters=rope)), device)
    for name in "right padding", "packed":
        assert_close(step(fused, **BATCHES[name]), step(ordinary, **BATCHES[name]))
        assert_fused(fused)


def test_left_padding_sees_nothing_under_eager_attention_too(device):
    inputs = BATCHES["left padding"]
    fused = fuse_(adapted(base(attention="eager")).to(device))
    assert_close(step(fused, **inputs), step(adapted(base()), **inputs))
    assert_fused(fused)


@pytest.mark.parametrize("format", typing.get_args(quaver.Format))
def test_a_quantized_model_is_as_close_to_its_weights_as_on_the_ordinary_path(format, device):
    model = qt.quantize_(base(tie_word_embeddings=False), format=format, include_head=True)
    exact = base(tie_word_embeddings=False)
    for name, layer in model.named_modules():
        if isinstance(layer, qt.Int8Linear):
            exact.get_submodule(name).weight.copy_(layer.dequantize())
    fused, ordinary = pair(adapted(model), device)
    wanted = step(adapted(exact))
    assert_close(
        step(fused), wanted, 2e-4 + 1.5 * (step(ordinary)[1] - wanted[1]).norm() / wanted[1].norm()
    )
    assert_fused(fused)


def test_a_block_may_mix_formats(device):
    model = qt.quantize_(base(), format="nf4", skip=["k_proj", "v_proj", "up_proj"])
    qt.quantize_(model, mode="weight_only", skip=["up_proj"])
    fused, ordinary = pair(adapted(model), device)
    assert_close(step(fused), step(ordinary))
    assert_fused(fused)


@pytest.mark.filterwarnings("ignore")
def test_a_qlora_script_fuses(installed, device, tmp_path):
    base().save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map=device
    )
    model = adapted(peft.prepare_model_for_kbit_training(model)).train()
    wanted = step(model)
    with torch.autocast(device, torch.bfloat16):
        ordinary_error = torch.dist(step(model)[1], wanted[1])
    assert_close(step(fuse_(model)), wanted)
    assert_fused(model)
    with torch.autocast(device, torch.bfloat16):
        assert torch.dist(step(model)[1], wanted[1]) < 1.25 * ordinary_error
    assert_fused(model)


def test_a_block_and_the_loss_are_one_call_each_way(monkeypatch):
    def counting(name, call):
        return lambda *arguments: calls.append(name) or call(*arguments)

    calls, model = [], adapted(fuse_(base(format="int8_rotated")), target_modules=["k_proj"])
    for name in "_forward", "_backward":
        monkeypatch.setattr(block_call, name, counting(name, getattr(block_call, name)))
    for name in "_losses", "_logits":
        monkeypatch.setattr(loss, name, counting(name, getattr(loss, name)))
    with torch.autocast("cpu"):
        outputs = convert_to_fp32(model(TOKENS, labels=TOKENS))
    outputs.loss.backward()
    assert calls == ["_forward", "_forward", "_losses", "_backward", "_backward"]
    assert outputs.logits.shape == (3, 16, 259) and outputs.logits.dtype == torch.float32


@pytest.mark.parametrize("format", [None, "int8_rotated"])
def test_the_logits_beside_a_loss_are_those_without_one(format, device):
    def penalty(logits):
        logits[..., 3] = 0
        logits /= 2
        return logits.square().mean()

    tokens, model = TOKENS.to(device), base(tie_word_embeddings=False).to(device)
    model = fuse_(
        adapted(qt.quantize_(model, format=format, include_head=True) if format else model)
    )
    wanted = model(tokens, use_cache=False).logits
    (
        torch.nn.functional.cross_entropy(wanted[:, :-1].mT, tokens[:, 1:]) + wanted[0].sum()
    ).backward()
    expected = gradients(model)
    found, logits = model(tokens, labels=tokens, return_dict=False)
    (found + logits[0].sum()).backward()
    assert_close([logits, gradients(model)], [wanted, expected])
    assert logits.tolist() == pickle.loads(pickle.dumps(logits)).tolist() == wanted.tolist()

    penalty(model(tokens, use_cache=False).logits).backward()
    expected = gradients(model)
    penalty(model(tokens, labels=tokens).logits).backward()
    assert_close([gradients(model)], [expected])
    with torch.inference_mode():
        logits = model(tokens, labels=tokens).logits
    assert_close([torch.from_numpy(logits.numpy(force=True)), logits[1]], [wanted, wanted[1]])


@pytest.mark.parametrize("change", [lambda head: head.weight.mul_(2), torch.nn.Module.bfloat16])
@torch.no_grad()
def test_logits_are_never_those_of_a_later_head(change):
    model = fuse_(base())
    used, unused = (model(TOKENS, labels=TOKENS).logits for _ in range(2))
    wanted = used.tolist()
    change(model.lm_head)
    assert used.tolist() == wanted
    with pytest.raises(quaver.errors.UnsupportedError, match="lm_head has changed"):
        unused.tolist()


def test_labels_that_all_are_ignored_or_are_no_ids_act_as_before(device):
    model = fuse_(adapted(base())).to(device)
    found, grads = step(model, labels=torch.full_like(TOKENS, -100))
    assert found.isnan() and not grads.any()
    if device == "cpu":  # on a GPU, torch's own check ends the process's use of CUDA
        with pytest.raises(IndexError):
            step(model, labels=TOKENS + 200)
    with pytest.raises(ValueError, match="batch_size"):
        step(model, labels=TOKENS[:, 1:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout_to_the_bit(reentrant, device):
    def seeded_step(seed):
        torch.manual_seed(seed)
        return step(model, **BATCHES["right padding"])[1]

    model = fuse_(adapted(base("qwen2"), lora_dropout=0.3)).train().to(device)
    wanted = seeded_step(0)
    assert not torch.equal(seeded_step(1), wanted)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert torch.equal(seeded_step(0), wanted)
    assert_fused(model)


@pytest.mark.parametrize(
    ("dtype", "casts"),
    [(torch.float32, torch.bfloat16), (torch.float32, torch.float16), (torch.bfloat16, None)],
)
def test_16_bits_lose_no_more_than_on_the_ordinary_path(dtype, casts, device):
    _, exact = step(adapted(base()))
    tokens = TOKENS.to(device)
    with torch.autocast(device, casts, enabled=bool(casts)):
        models = pair(adapted(base().to(dtype)), device)
        results = [step(each) for each in models]
        outputs = [each(tokens, labels=tokens, output_hidden_states=True) for each in models]
    assert outputs[0].logits.dtype == outputs[1].logits.dtype
    assert outputs[0].hidden_states[1].dtype == (casts or dtype)
    ours, theirs = (torch.dist(found, exact) for _, found in results)
    assert ours < 1.25 * theirs and results[0][0].dtype == torch.float32
    assert_fused(models[0])


def test_the_model_stays_what_it_was(tmp_path):
    model = base(format="int8_rotated")
    before = {key: each.data_ptr() for key, each in model.state_dict().items()}
    assert fuse_(fuse_(model)) is model and isinstance(model, transformers.LlamaForCausalLM)
    logits = model(TOKENS).logits
    assert {key: each.data_ptr() for key, each in model.state_dict().items()} == before
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in copy.deepcopy(model), torch.load(file, weights_only=False):
        assert torch.equal(twin(TOKENS).logits, logits)
        assert_fused(twin)

    fused, ordinary = pair(base())
    for name, each in ("fused", fused), ("ordinary", ordinary):
        each.save_pretrained(tmp_path / name)
    for path in (tmp_path / "ordinary").iterdir():
        assert path.read_bytes() == (tmp_path / "fused" / path.name).read_bytes()


@torch.no_grad()
def test_adapters_are_switched_saved_and_merged(tmp_path, device):
    def check():
        assert_close([fused(tokens).logits], [ordinary(tokens).logits])
        assert_fused(fused)

    tokens = TOKENS.to(device)
    fused, ordinary = pair(adapted(base(), use_rslora=True, rank_pattern={"q_proj": 2}), device)
    with fused.disable_adapter(), ordinary.disable_adapter():
        check()
    fused.save_pretrained(tmp_path)
    assert_close(
        [fused(tokens).logits], [peft.PeftModel.from_pretrained(base(), tmp_path)(TOKENS).logits]
    )
    for each in fused, ordinary:
        torch.manual_seed(2)
        each.add_adapter(
            "new", peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
        )
        each.set_adapter("new")
    check()
    fused.merge_adapter()
    check()
    fused = fused.merge_and_unload()
    check()


def test_hidden_states_come_from_fused_blocks():
    fused, ordinary = pair(adapted(base()))
    found, wanted = (
        each(TOKENS, labels=TOKENS, output_hidden_states=True) for each in (fused, ordinary)
    )
    assert_close(found.hidden_states, wanted.hidden_states)
    assert_fused(fused)


def hooked(model):
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, __, y: 2 * y)
    return adapted(model)


def with_two_adapters(model):
    model = adapted(model)
    model.add_adapter("new", peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "new"])
    return model


def with_own_loss(model):
    model.loss_function = lambda logits, *_, **__: logits.square().mean()
    return adapted(model)


GAPS = torch.arange(16).expand(3, -1) % 5 != 2
BIASES = torch.linspace(-1, 0, 16).expand(3, 1, 16, 16)
OBSTACLES = {
    "up_proj has a hook": (hooked, {}),
    "is DoRA": (lambda model: adapted(model, use_dora=True), {}),
    "has a bias": (lambda model: adapted(model, lora_bias=True, target_modules=["q_proj"]), {}),
    "several active adapters": (with_two_adapters, {}),
    "is trained": (lambda model: model.requires_grad_(), {}),
    "lm_head is a peft": (lambda model: adapted(model, modules_to_save=["lm_head"]), {}),
    "loss function of its own": (with_own_loss, {}),
    "attention's weights": (adapted, dict(output_attentions=True)),
    "isn't causal": (adapted, dict(is_causal=False)),
    "has gaps": (adapted, dict(attention_mask=GAPS)),
    "holds biases": (adapted, dict(attention_mask=BIASES)),
    "through a cache": (adapted, dict(use_cache=True)),
}


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_fused_takes_the_ordinary_path(reason, device):
    prepare, inputs = OBSTACLES[reason]
    fused, ordinary = pair(prepare(base()), device)
    assert_close(step(fused, **inputs), step(ordinary, **inputs))
    report = fusion_report(fused)
    assert reason in str(report) and report.ordinary
    assert len(report.ordinary) + len(report.fused) == 3


def test_the_report_before_a_call_and_of_another_family():
    assert set(fusion_report(base()).ordinary.values()) == {"fuse_ hasn't been called on it"}
    assert str(fusion_report(fuse_(base(hidden_act="gelu"), loss=False))).splitlines() == [
        "0 of 3 parts are fused",
        "  ordinary: lm_head (fuse_ was given loss=False)",
        "  ordinary: model.layers.0 and 1 more "
        "(act_fn is a transformers.activations.GELUActivation)",
    ]
    assert "it is on meta" in str(fusion_report(fuse_(base().to("meta"))))
    with pytest.warns(UserWarning, match="leaves GemmaForCausalLM as it is"):
        other = fuse_(build("gemma", head_dim=16))
    assert "no decoder of the families Llama" in str(fusion_report(other))


@pytest.mark.parametrize("format", [None, "int8", "int8_rotated", "nf4"])
@torch.no_grad()
def test_joined_weights_stay_the_same_weights(format, device, tmp_path):
    def blocks_join():
        return {read_block(each, False).joins for each in fused.model.layers}

    fused, ordinary = pair(base(format=format, tie_word_embeddings=False), device)
    assert blocks_join() == {device == "cuda"}
    parameters = list(fused.parameters())
    for block in fused.model.layers:
        join_(block)
    assert blocks_join() == {True} and all(map(operator.is_, fused.parameters(), parameters))
    found, wanted = fused.state_dict(), ordinary.state_dict()
    assert list(found) == list(wanted) and all(map(torch.equal, found.values(), wanted.values()))
    k, v = (found[f"model.layers.1.self_attn.{name}_proj.weight"] for name in "kv")
    assert k.data_ptr() + k.nbytes == v.data_ptr() == v.untyped_storage().data_ptr()
    fused.save_pretrained(tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert saved.keys() == wanted.keys()
    assert all(saved[key].equal(wanted[key].cpu()) for key in saved)

    for each in fused, ordinary:
        each.model.layers[1].self_attn.k_proj.weight.mul_(2)
    apart = fuse_(ordinary)
    for block in apart.model.layers:
        vars(block).pop(JOINED_AT, None)
    assert_close([fused(TOKENS.to(device)).logits], [apart(TOKENS.to(device)).logits])
    assert_fused(fused)


@pytest.mark.parametrize("fuses_first", [False, True])
def test_a_model_spread_over_devices(fuses_first, device, monkeypatch):
    def counted(mask, *arguments):
        masks.append(mask)
        return read_mask(mask, *arguments)

    model, ordinary = (adapted(base(num_hidden_layers=3)) for _ in range(2))
    if fuses_first:
        fuse_(model)
    places = dict.fromkeys(["", "model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cpu")
    places |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], device)
    whole = model.get_base_model()
    whole.lm_head.weight = torch.nn.Parameter(whole.lm_head.weight.clone(), False)
    attach_align_device_hook_on_blocks(whole, places, skip_keys=whole._skip_keys_device_placement)
    masks = []
    monkeypatch.setattr(shared, "read_mask", counted)
    inputs = BATCHES["left padding"]
    assert_close(step(fuse_(model), **inputs), step(ordinary, **inputs))
    assert_fused(model)
    assert len(masks) == 1
    options = dict(input_ids=TOKENS, attention_mask=RIGHT.flip(1).long(), max_new_tokens=4)
    assert torch.equal(model.generate(**options), ordinary.generate(**options))
    assert_fused(model)


def test_an_offloaded_block_takes_the_ordinary_path(device):
    fused, ordinary = pair(base(), device)
    attach_align_device_hook(fused.model.layers[1], device, offload=True)
    assert_close([fused(TOKENS.to(device)).logits], [ordinary(TOKENS.to(device)).logits])
    assert list(fusion_report(fused).ordinary) == ["model.layers.1"]


def test_a_step_runs_on_the_current_stream(cuda):
    def late(block, inputs):
        torch.cuda._sleep(10**7)
        return inputs[0].clone()

    fused, ordinary = pair(adapted(base()), cuda)
    wanted = step(ordinary)
    for block in fused.get_base_model().model.layers:
        block.register_forward_pre_hook(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_close(step(fused), wanted)
    assert_fused(fused)


@torch.no_grad()
def test_a_callers_own_graph_captures_the_ordinary_path(cuda):
    fused, ordinary = pair(base(), cuda)
    tokens, graph = TOKENS.to(cuda), torch.cuda.CUDAGraph()
    wanted = ordinary(tokens).logits
    with torch.cuda.graph(graph):
        found = fused(tokens, use_cache=False).logits
    graph.replay()
    assert_close([found], [wanted])
    assert "being captured" in str(fusion_report(fused))


def test_the_compiler_traces_the_ordinary_path():
    fused, ordinary = pair(adapted(base()))
    compiled = torch.compile(fused, backend="eager", fullgraph=True)
    assert_close(step(compiled, use_cache=False), step(ordinary))
    assert "torch.compile" in str(fusion_report(fused))


def trained_weights(trainer):
    result = trainer.train()
    weights = [each.detach().flatten() for each in trainer.model.parameters() if each.requires_grad]
    return torch.tensor(result.training_loss), torch.cat(weights)


TRAINING = dict(
    max_steps=2,
    learning_rate=0.1,
    optim="sgd",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    save_strategy="no",
    disable_tqdm=True,
)
SAMPLES = [row[:length].tolist() for row in TOKENS for length in (16, 9, 4)]


def test_trainer_trains_and_evaluates_as_before(tmp_path, device):
    options = dict(gradient_checkpointing=True, use_cpu=device == "cpu", **TRAINING)
    samples = [{"input_ids": ids, "labels": ids, "unused": "text"} for ids in SAMPLES]
    trainers = [
        transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, **options),
            transformers.DataCollatorForSeq2Seq(byte_tokenizer()),
            train_dataset=samples,
        )
        for model in pair(adapted(base()))
    ]
    assert_close(*map(trained_weights, trainers))
    assert_fused(trainers[0].model)
    found, wanted = (torch.tensor(each.predict(samples).predictions) for each in trainers)
    assert_close([found], [wanted])
    assert_fused(trainers[0].model)


@pytest.mark.filterwarnings("ignore")
def test_trl_trains_on_packed_sequences_as_before(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    results = []
    for model in pair(base()):
        torch.manual_seed(0)
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(
                tmp_path, bf16=False, use_cpu=True, packing=True, max_length=24, **TRAINING
            ),
            train_dataset=datasets.Dataset.from_dict({"input_ids": SAMPLES}),
            processing_class=byte_tokenizer(),
            peft_config=peft.LoraConfig(target_modules="all-linear", init_lora_weights=False),
        )
        results.append((trained_weights(trainer), fusion_report(model)))
    assert_close(results[0][0], results[1][0])
    assert results[0][1].fused == ["model.layers.0", "model.layers.1"]
