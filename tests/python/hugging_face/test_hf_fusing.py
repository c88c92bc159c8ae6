"""`fuse_` against the ordinary path: training, and whatever it leaves to that path."""

import copy
import io
import pickle
import typing

import peft
import pytest
import torch
import transformers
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
from quaver.hf._fusing import block, loss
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
def test_every_batch_gives_the_ordinary_loss_and_gradients(family):
    fused, ordinary = pair(adapted(base(family)))
    for inputs in BATCHES.values():
        assert_close(step(fused, **inputs), step(ordinary, **inputs))
        assert_fused(fused)


def test_eager_masks_and_scaled_rope():
    rope = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=128)
    fused, ordinary = pair(adapted(base(attention="eager", rope_parameters=rope)))
    for name in "right padding", "packed":
        assert_close(step(fused, **BATCHES[name]), step(ordinary, **BATCHES[name]))
        assert_fused(fused)


def test_left_padding_sees_nothing_under_eager_attention_too():
    inputs = BATCHES["left padding"]
    fused = fuse_(adapted(base(attention="eager")))
    assert_close(step(fused, **inputs), step(adapted(base()), **inputs))
    assert_fused(fused)


@pytest.mark.parametrize("format", typing.get_args(quaver.Format))
def test_a_quantized_model_is_as_close_to_its_weights_as_on_the_ordinary_path(format):
    model = qt.quantize_(base(tie_word_embeddings=False), format=format, include_head=True)
    exact = base(tie_word_embeddings=False)
    for name, layer in model.named_modules():
        if isinstance(layer, qt.Int8Linear):
            exact.get_submodule(name).weight.copy_(layer.dequantize())
    fused, ordinary = pair(adapted(model))
    wanted = step(adapted(exact))
    assert_close(
        step(fused), wanted, 2e-4 + 1.5 * (step(ordinary)[1] - wanted[1]).norm() / wanted[1].norm()
    )
    assert_fused(fused)


def test_a_block_may_mix_formats():
    model = qt.quantize_(base(), format="nf4", skip=["k_proj", "v_proj", "up_proj"])
    fused, ordinary = pair(adapted(qt.quantize_(model, mode="weight_only", skip=["up_proj"])))
    assert_close(step(fused), step(ordinary))
    assert_fused(fused)


@pytest.mark.filterwarnings("ignore")
def test_a_qlora_script_fuses(installed, tmp_path):
    base().save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map="cpu"
    )
    model = adapted(peft.prepare_model_for_kbit_training(model)).train()
    wanted = step(model)
    assert_close(step(fuse_(model)), wanted)
    assert_fused(model)


def test_a_block_and_the_loss_are_one_call_each_way(monkeypatch):
    def counting(name, call):
        return lambda *arguments: calls.append(name) or call(*arguments)

    calls, model = [], adapted(fuse_(base(format="int8_rotated")), target_modules=["k_proj"])
    for name in "_forward", "_backward":
        monkeypatch.setattr(block, name, counting(name, getattr(block, name)))
    for name in "_losses", "_logits":
        monkeypatch.setattr(loss, name, counting(name, getattr(loss, name)))
    with torch.autocast("cpu"):
        outputs = convert_to_fp32(model(TOKENS, labels=TOKENS))
    outputs.loss.backward()
    assert calls == ["_forward", "_forward", "_losses", "_backward", "_backward"]
    assert outputs.logits.shape == (3, 16, 259) and outputs.logits.dtype == torch.float32


@pytest.mark.parametrize("format", [None, "int8_rotated"])
def test_the_logits_beside_a_loss_are_those_without_one(format):
    def penalty(logits):
        logits[..., 3] = 0
        logits /= 2
        return logits.square().mean()

    model = base(tie_word_embeddings=False)
    model = fuse_(
        adapted(qt.quantize_(model, format=format, include_head=True) if format else model)
    )
    wanted = model(TOKENS, use_cache=False).logits
    (
        torch.nn.functional.cross_entropy(wanted[:, :-1].mT, TOKENS[:, 1:]) + wanted[0].sum()
    ).backward()
    expected = gradients(model)
    found, logits = model(TOKENS, labels=TOKENS, return_dict=False)
    (found + logits[0].sum()).backward()
    assert_close([logits, gradients(model)], [wanted, expected])
    assert logits.tolist() == pickle.loads(pickle.dumps(logits)).tolist() == wanted.tolist()

    penalty(model(TOKENS, use_cache=False).logits).backward()
    expected = gradients(model)
    penalty(model(TOKENS, labels=TOKENS).logits).backward()
    assert_close([gradients(model)], [expected])
    with torch.inference_mode():
        logits = model(TOKENS, labels=TOKENS).logits
    assert_close([torch.from_numpy(logits.numpy()), logits[1]], [wanted, wanted[1]])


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


def test_labels_that_all_are_ignored_or_are_no_ids_act_as_before():
    model = fuse_(adapted(base()))
    found, grads = step(model, labels=torch.full_like(TOKENS, -100))
    assert found.isnan() and not grads.any()
    with pytest.raises(IndexError):
        step(model, labels=TOKENS + 200)
    with pytest.raises(ValueError, match="batch_size"):
        step(model, labels=TOKENS[:, 1:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout_to_the_bit(reentrant):
    def seeded_step(seed):
        torch.manual_seed(seed)
        return step(model, **BATCHES["right padding"])[1]

    model = fuse_(adapted(base("qwen2"), lora_dropout=0.3)).train()
    wanted = seeded_step(0)
    assert not torch.equal(seeded_step(1), wanted)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert torch.equal(seeded_step(0), wanted)
    assert_fused(model)


@pytest.mark.parametrize(("dtype", "casts"), [(torch.float32, True), (torch.bfloat16, False)])
def test_16_bits_lose_no_more_than_on_the_ordinary_path(dtype, casts):
    _, exact = step(adapted(base()))
    with torch.autocast("cpu", enabled=casts):
        models = pair(adapted(base().to(dtype)))
        results = [step(each) for each in models]
        assert len({each(TOKENS, labels=TOKENS).logits.dtype for each in models}) == 1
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
def test_adapters_are_switched_saved_and_merged(tmp_path):
    def check():
        assert_close([fused(TOKENS).logits], [ordinary(TOKENS).logits])
        assert_fused(fused)

    fused, ordinary = pair(adapted(base(), use_rslora=True, rank_pattern={"q_proj": 2}))
    with fused.disable_adapter(), ordinary.disable_adapter():
        check()
    fused.save_pretrained(tmp_path)
    assert_close(
        [fused(TOKENS).logits], [peft.PeftModel.from_pretrained(base(), tmp_path)(TOKENS).logits]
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
def test_what_cannot_be_fused_takes_the_ordinary_path(reason):
    prepare, inputs = OBSTACLES[reason]
    fused, ordinary = pair(prepare(base()))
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


def test_a_gpu_takes_the_ordinary_path(cuda):
    fused, ordinary = (each.to(cuda) for each in pair(adapted(base(format="int8_rotated"))))
    assert_close(step(fused, TOKENS.to(cuda)), step(ordinary, TOKENS.to(cuda)))
    assert "it is on cuda" in str(fusion_report(fused)) and not fusion_report(fused).fused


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
    use_cpu=True,
    save_strategy="no",
    disable_tqdm=True,
)
SAMPLES = [row[:length].tolist() for row in TOKENS for length in (16, 9, 4)]


def test_trainer_trains_and_evaluates_as_before(tmp_path):
    samples = [{"input_ids": ids, "labels": ids, "unused": "text"} for ids in SAMPLES]
    trainers = [
        transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, gradient_checkpointing=True, **TRAINING),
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
            trl.SFTConfig(tmp_path, bf16=False, packing=True, max_length=24, **TRAINING),
            train_dataset=datasets.Dataset.from_dict({"input_ids": SAMPLES}),
            processing_class=byte_tokenizer(),
            peft_config=peft.LoraConfig(target_modules="all-linear", init_lora_weights=False),
        )
        results.append((trained_weights(trainer), fusion_report(model)))
    assert_close(results[0][0], results[1][0])
    assert results[0][1].fused == ["model.layers.0", "model.layers.1"]
