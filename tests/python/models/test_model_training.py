"""Fine-tuning quaver.Model, against PEFT in f32."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import quaver
from fused_models import FAMILIES
from quaver._model import checkpoint
from quaver.errors import ArgumentError, CheckpointError, DTypeError, FormatError, ShapeError
from whole_models import END, IDS, build, byte_tokenizer, reference_logits, relative_error, saved

BATCH = [IDS[:19], IDS[5:7], IDS[10:]]
CHAT = [
    dict(role="system", content="Be brief."),
    dict(role="user", content="Hi"),
    dict(role="assistant", content="Hello é"),
    dict(role="user", content="Bye"),
    dict(role="assistant", content="Later"),
    dict(role="user", content="Unanswered"),
]
# As Qwen3's, it keeps the reasoning of the last reply only.
FORGETFUL = """{% for message in messages %}<|start|>{{ message.role }}:
{{ message.content if loop.last else message.content.split('</think>')[-1] }}<|end|>
{% endfor %}{% if add_generation_prompt %}<|start|>assistant:
{% endif %}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def model(folder):
    return load(folder)


def load(folder, format="int8_rotated", device="cpu"):
    return quaver.Model.load(folder, format, device=device)


def values(tensors):
    return np.concatenate([each.numpy().ravel() for each in tensors])


def train(model, optimizer, steps):
    for _ in range(steps):
        loss, gradients = model.loss_with_grad(BATCH)
        optimizer.step(gradients)
    return loss


def trained(model, steps=3, **options):
    model.add_adapter(**options)
    optimizer = quaver.Optimizer(model.parameters(), "adam", lr=3e-3, min_8bit_size=800)
    train(model, optimizer, steps)
    return optimizer


@pytest.mark.parametrize("family", FAMILIES)
def test_pefts_adapter_gives_its_loss_and_gradients(family, tmp_path, device):
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False
    )
    theirs = peft.get_peft_model(build(family, **FAMILIES[family]), config)
    theirs.save_pretrained(tmp_path / "adapter")
    ours = load(saved(tmp_path / "model", family, **FAMILIES[family]), "float", device)
    ours.load_adapter(tmp_path / "adapter")
    assert relative_error(ours.logits(IDS), reference_logits(theirs)) < 1e-4

    total = sum(len(ids) - 1 for ids in BATCH)
    rows = [torch.tensor([ids]) for ids in BATCH]
    wanted = sum(theirs(row, labels=row, num_items_in_batch=total).loss for row in rows)
    wanted.backward()
    loss, gradients = ours.loss_with_grad(BATCH)
    assert loss == pytest.approx(wanted.item(), rel=1e-5) == ours.loss(BATCH)
    by_name = {
        name.replace(".default", ""): each.grad.numpy()
        for name, each in theirs.named_parameters()
        if each.requires_grad
    }
    assert by_name.keys() == ours.named_parameters().keys()
    for name, gradient in zip(ours.named_parameters(), gradients, strict=True):
        assert relative_error(gradient.numpy(), by_name[name]) < 1e-3, name


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_our_adapter(family, tmp_path, device):
    ours = load(saved(tmp_path / "model", family, **FAMILIES[family]), "float", device)
    before = ours.logits(IDS)
    optimizer = trained(ours, rank=3, alpha=5, dropout=0.1, targets=["v_proj", "1.mlp.up_proj"])
    ours.save_adapter(tmp_path / "adapter", optimizer=optimizer)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert len(ours.parameters()) == 8 and relative_error(ours.logits(IDS), before) > 0.01
    assert relative_error(ours.logits(IDS), reference_logits(theirs)) < 1e-4


def test_training_shows_in_generating_and_lasts_through_a_merge(folder, device):
    model = load(folder, device=device)
    prompt, reply = IDS[:12], IDS[12:19]
    original, before = model.generate(prompt, 7, stop=[]), model.loss(BATCH)
    optimizer = trained(model, 1)
    model.generate(prompt, 7, stop=[])  # its keys must not be reused after further steps
    train(model, optimizer, 40)
    assert model.generate(prompt, 7, stop=[]) == reply != original
    after = model.loss(BATCH)
    model.merge_adapter()
    assert not model.parameters() and before - model.loss(BATCH) > 0.95 * (before - after)
    assert model.generate(prompt, 7, stop=[]) == reply


def test_a_prompt_is_read_again_after_a_step(folder, tmp_path, device):
    model = load(folder, device=device)
    optimizer = trained(model)
    model.generate(IDS, 8, stop=[])
    train(model, optimizer, 5)
    model.save_adapter(tmp_path)
    fresh = load(folder, device=device)
    fresh.load_adapter(tmp_path)
    assert model.generate(IDS, 8, stop=[]) == fresh.generate(IDS, 8, stop=[])


def test_removing_gives_the_model_back_and_keeps_parameters_alive(folder, device):
    model = load(folder, device=device)
    original = model.logits(IDS)
    optimizer = trained(model)
    kept = values(optimizer.params)
    model.remove_adapter()
    assert np.array_equal(model.logits(IDS), original)
    model.add_adapter(seed=1)
    assert np.array_equal(values(optimizer.params), kept)


@pytest.mark.parametrize("drop", ["merge_adapter", "remove_adapter"])
def test_an_optimizer_ends_with_its_adapter(drop, model, tmp_path):
    optimizer = trained(model, 1)
    model.save_adapter(tmp_path)
    model.load_adapter(tmp_path)
    assert train(model, optimizer, 1) > model.loss(BATCH)
    getattr(model, drop)()
    model.add_adapter()
    with pytest.raises(ArgumentError, match="removed or merged"):
        train(model, optimizer, 1)


def test_batches_accumulate_and_recomputing_changes_no_bit(folder, device):
    # A GPU's quantized model computes in 16 bits, whose rounding would hide a difference.
    model = load(folder, "int8_rotated" if device == "cpu" else "float", device)
    trained(model)
    loss, whole = model.loss_with_grad(BATCH, recompute=False)
    assert np.array_equal(values(model.loss_with_grad(BATCH, recompute=True)[1]), values(whole))
    total, gradients, summed = model.count_tokens(BATCH), None, 0
    for ids in BATCH:
        part, gradients = model.loss_with_grad(ids, divisor=total, add_to=gradients)
        assert model.loss(ids, divisor=total) == pytest.approx(part, rel=1e-5)
        summed += part
    assert total == 18 + 1 + 37 and summed == pytest.approx(loss, rel=1e-5)
    assert relative_error(values(gradients), values(whole)) < 1e-4


def test_an_adapter_names_the_base_model_that_it_is_given(model, tmp_path):
    with pytest.raises(DTypeError, match="base_model"):
        model.add_adapter(base_model=3)
    model.add_adapter(base_model="someone/model")
    model.save_adapter(tmp_path / "named")
    config = json.loads((tmp_path / "named" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "someone/model"


def counted_text(model, chat):
    decode = byte_tokenizer().decode
    return [
        (decode(ids), decode([each for each, mark in zip(ids, marks, strict=True) if mark]))
        for ids, marks in model._examples(chat, None)
    ]


def test_of_a_chat_only_the_replies_and_their_ends_count(folder):
    model = load(folder, "float")
    ((text, counted),) = counted_text(model, CHAT)
    assert counted == "Hello é<|end|>Later<|end|>"
    assert text == byte_tokenizer().apply_chat_template(CHAT[:-1], tokenize=False).rstrip()

    ((ids, marks),) = model._examples(CHAT, None)
    assert ids[-1] == END and model.count_tokens([CHAT, "abc"]) == 15 + 3
    labels = torch.tensor([ids]).where(torch.tensor([list(marks)]) > 0, -100)
    wanted = build()(torch.tensor([ids]), labels=labels).loss.item()
    assert model.loss([CHAT]) == pytest.approx(wanted, rel=1e-5)
    assert model.loss([ids], counted=[np.array(list(marks), bool)]) == model.loss(CHAT)


def with_template(folder, tmp_path, template):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(template)
    return load(tmp_path)


def test_each_reply_follows_its_own_prompt_if_a_template_rewrites_turns(folder, tmp_path):
    chat = [*CHAT[1:2], dict(role="assistant", content="Hm</think>Yes"), *CHAT[3:5]]
    first, second = counted_text(with_template(folder, tmp_path, FORGETFUL), chat)
    assert first[1] == "Hm</think>Yes<|end|>" and second[1] == "Later<|end|>"
    assert "Yes" in second[0] and "Hm" not in second[0]


def test_a_template_that_hides_where_a_reply_starts_is_refused(folder, tmp_path):
    template = "{{ messages | length }}{% for each in messages %}{{ each.content }}{% endfor %}"
    with pytest.raises(ArgumentError, match="rewrites the messages before message 2"):
        with_template(folder, tmp_path, template).loss(CHAT)


def test_bad_calls_are_named_and_change_nothing(model, folder, tmp_path):
    with pytest.raises(ArgumentError, match="no adapter"):
        model.loss_with_grad(BATCH)
    for options, cause in [
        (dict(rank=0), "rank"),
        (dict(rank=2.5), "rank"),
        (dict(dropout=1.5), "dropout"),
        (dict(targets=[]), "targets"),
        (dict(targets="query"), "query"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            model.add_adapter(**options)
    stale = trained(model, 1)
    model.remove_adapter()
    model.add_adapter()
    for batch, cause in [
        ([IDS, CHAT[:2]], 'item 1 of the batch: the chat has no message with the role "assistant"'),
        ([CHAT[2:]], "starts with a reply"),
        ([[1, 999]], "999"),
        ([[1] * 513], "512"),
        ([[1]], "count"),
        ([], "count|empty"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            model.loss_with_grad(batch)
    with pytest.raises(ShapeError, match="48 ids, and 2 marks"):
        model.loss([IDS], counted=[[1, 0]])
    with pytest.raises(quaver.QuaverError, match="gradient"):
        model.loss_with_grad(BATCH, add_to=[np.zeros(3, np.float32)])
    with pytest.raises(ArgumentError, match="isn't one of the adapter's"):
        model.save_adapter(tmp_path, optimizer=stale)
    with pytest.raises(ArgumentError, match="holds a model"):
        model.save_adapter(folder)
    with pytest.raises(ArgumentError, match="doesn't exist"):
        model.load_adapter(tmp_path / "absent")
    assert not os.listdir(tmp_path) and np.isfinite(model.loss_with_grad(BATCH)[0])


def test_a_resumed_run_has_the_same_bits(folder, tmp_path, device):
    model = load(folder, device=device)
    optimizer = trained(model, dropout=0.2)
    model.save_adapter(tmp_path, optimizer=optimizer)
    with quaver.File(tmp_path / "optimizer.safetensors") as file:
        assert set(file.optimized) == set(model.named_parameters())
    train(model, optimizer, 2)
    wanted = values(model.parameters())

    other = load(folder, device=device)
    train(other, other.load_adapter(tmp_path, optimizer=True), 2)
    assert model.load_adapter(tmp_path, optimizer=optimizer) is optimizer
    train(model, optimizer, 2)
    for each in other, model:
        assert np.array_equal(values(each.parameters()), wanted)

    model.save_adapter(tmp_path)
    with pytest.raises(CheckpointError, match="without an optimizer"):
        model.load_adapter(tmp_path, optimizer=True)


def test_a_run_from_a_gpu_goes_on_on_the_cpu_and_loads_in_peft(cuda, folder, tmp_path):
    on_gpu, on_cpu = load(folder, "float", cuda), load(folder, "float")
    optimizer = trained(on_gpu, dropout=0.1)
    on_gpu.save_adapter(tmp_path, optimizer=optimizer)
    start = values(on_gpu.parameters())
    train(on_gpu, optimizer, 3)

    def error():
        return relative_error(*(values(each.parameters()) - start for each in (on_cpu, on_gpu)))

    on_cpu.load_adapter(tmp_path)
    train(on_cpu, quaver.Optimizer(on_cpu.parameters(), "adam", lr=3e-3, min_8bit_size=800), 3)
    assert error() > 0.1  # without the optimizer's state
    train(on_cpu, on_cpu.load_adapter(tmp_path, optimizer=True), 3)
    assert error() < 2e-3
    on_cpu.save_adapter(tmp_path)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(on_cpu.logits(IDS), reference_logits(theirs)) < 1e-4


@pytest.mark.parametrize("format", ["int8_rotated", "int8"])
def test_a_merged_checkpoint_gets_the_same_codes_on_a_gpu(cuda, format, tmp_path):
    merged = build(intermediate_size=8192, num_hidden_layers=1)  # 3 MB a matrix: several pieces
    weight = merged.model.layers[0].mlp.up_proj.weight.data
    decoded = quaver.Int8Weight.quantize(weight.numpy(), format).dequantize()
    weight.copy_(torch.from_dlpack(decoded) + 2e-4 * torch.randn_like(weight))
    merged.save_pretrained(tmp_path / "merged")
    for device in "cpu", cuda:
        load(tmp_path / "merged", format, device).save(tmp_path / device)
    ours, wanted = (load_file(tmp_path / each / "model.safetensors") for each in (cuda, "cpu"))
    codes = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(ours[codes], wanted[codes])
    nearest = quaver.Int8Weight.quantize(weight.numpy(), format).export()[0]
    assert not torch.equal(wanted[codes], torch.from_dlpack(nearest))


def test_a_failed_load_changes_nothing(model, folder, tmp_path):
    model.save_adapter(tmp_path / "all", optimizer=trained(model))
    other = load(folder)
    other.save_adapter(tmp_path / "few", optimizer=trained(other, targets="q_proj"))
    shutil.copy(tmp_path / "all" / checkpoint.OPTIMIZER, tmp_path / "few")
    trained_values, fresh = values(other.parameters()), load(folder)
    for each in other, fresh:
        with pytest.raises(CheckpointError, match="other parameters"):
            each.load_adapter(tmp_path / "few", optimizer=True)
    assert np.array_equal(values(other.parameters()), trained_values) and not fresh.parameters()

    config = tmp_path / "all" / checkpoint.CONFIG
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    with pytest.raises(FormatError, match="use_dora"):
        fresh.load_adapter(tmp_path / "all")


def test_a_crash_at_any_point_of_a_save_leaves_one_whole_checkpoint(model, tmp_path, monkeypatch):
    def files(place):
        return {path.name: path.read_bytes() for path in place.iterdir() if path.is_file()}

    def copy_first(function):
        def watched(*arguments, **options):
            crashes.append(shutil.copytree(out, tmp_path / str(len(crashes))))
            return function(*arguments, **options)

        return watched

    out, crashes = tmp_path / "out", []
    model.save_adapter(out, optimizer=trained(model, 1))
    old = files(out)
    model.remove_adapter()
    optimizer = trained(model, 1, rank=2)
    with monkeypatch.context() as patch:
        for name in "rename", "replace", "unlink":
            patch.setattr(Path, name, copy_first(getattr(Path, name)))
        model.save_adapter(out, optimizer=optimizer)
    new, ranks = files(out), []
    assert len(os.listdir(out)) == 3
    for crash in crashes:
        assert any(files(crash).items() <= whole.items() for whole in (old, new))
        model.remove_adapter()
        ranks.append(model.load_adapter(crash, optimizer=True).params[0].shape[0])
        assert files(crash) in (old, new)
    assert ranks == [8] + [2] * 5


def test_an_encoder_takes_no_adapter(tmp_path):
    build("bert", transformers.AutoModel).save_pretrained(tmp_path)
    with pytest.raises(ArgumentError, match=r"encoder|decoder"):
        load(tmp_path).add_adapter()
