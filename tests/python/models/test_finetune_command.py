"""`quaver finetune`, and `quaver generate --adapter`."""

import datetime
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import quaver
from quaver.cli import main
from quaver.cli._records import make_items, read_records
from quaver.cli._run import Run, claimed
from whole_models import END, TEMPLATE, saved

OPTIONS = "--batch-size=3", "--lr=5e-3", "--held-out=0.2", "--dropout=0.1", "--json"
FILES = ["adapter_config.json", "adapter_model.safetensors", "optimizer.safetensors"]


def chat(question, answer="Yes é"):
    return [dict(role="user", content=question), dict(role="assistant", content=answer)]


RECORDS = [*({"messages": chat(f"Is {n} so?")} for n in range(9)), {"text": "A\u2028text."}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(LINES) + "\n", "utf-8")
    return tmp_path / "data.jsonl"


@pytest.fixture
def finetune(folder, data, tmp_path, capsys):
    def run(*words, out="out", status=0):
        arguments = [str(folder), str(data), str(tmp_path / out), *OPTIONS, *words]
        assert main(["finetune", *arguments]) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_learns_and_generate_uses_the_adapter(finetune, folder, tmp_path, capsys, device):
    output = finetune("--epochs=12", "--save-every=20", f"--device={device}")
    result = json.loads(output.out)
    assert result["steps"] == 36 and result["held_out_after"] < result["held_out_before"] - 2
    assert "step 20/36  held-out loss" in output.err and "step 36/36  loss" in output.err
    assert sorted(os.listdir(tmp_path / "out")) == FILES
    assert main(["generate", str(folder), "Is 3 so?", f"--adapter={tmp_path / 'out'}"]) == 0
    assert capsys.readouterr().out == "Yes é\n"


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    """A shell's background job starts with Ctrl-C ignored, which the command respects."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_resumes_to_the_same_bits(stop, finetune, tmp_path, monkeypatch):
    def stopping(optimizer, gradients, step=quaver.Optimizer.step):
        taken.append(step(optimizer, gradients))
        if len(taken) == 4:
            signal.raise_signal(stop)

    whole, taken = json.loads(finetune("--steps=7", out="whole").out), []
    monkeypatch.setattr(quaver.Optimizer, "step", stopping)
    assert "saved at step 4" in finetune("--steps=7", status=128 + stop).err
    for done in 4, 7:
        output = finetune("--steps=7")
        assert f"{done} are done" in output.err and len(taken) == 7
        assert json.loads(output.out) | {"out": ""} == whole | {"out": ""}
        assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_run_whose_template_writes_the_date_resumes_on_another_day(
    folder, data, tmp_path, monkeypatch, capsys
):
    class Later(datetime.datetime):
        @classmethod
        def now(cls):
            return super().now() + datetime.timedelta(days=2)

    dated = shutil.copytree(folder, tmp_path / "dated")
    (dated / "chat_template.jinja").write_text('{{ strftime_now("%d %b %Y") }}' + TEMPLATE)
    command = ["finetune", str(dated), str(data), str(tmp_path / "out")]
    assert main([*command, "--steps=1"]) == 0
    monkeypatch.setattr(datetime, "datetime", Later)
    assert main([*command, "--steps=2"]) == 0 and "1 are done" in capsys.readouterr().err
    model = quaver.Model.load(dated, device="cpu")
    assert model.detokenize(model.tokenize(chat("a"))).startswith(f"{Later.now():%d %b %Y}")


def test_a_failure_keeps_the_last_checkpoint(finetune, tmp_path, monkeypatch):
    def failing(job, steps, step=Run.step):
        if job.progress.step == 3:
            job._model.parameters()[1].numpy()[:] = float("nan")
        return step(job, steps)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "step", failing)
        assert "loss of step 4 is nan" in finetune("--steps=5", "--save-every=2", status=1).err
    assert "2 are done" in finetune("--steps=5").err


def test_nothing_but_the_same_run_is_replaced(finetune, data, tmp_path):
    finetune("--steps=1")
    before = contents(tmp_path / "out")
    assert "has --rank 8, not 4" in finetune("--rank=4", status=1).err
    assert "neither empty nor a run" in finetune(out=".", status=1).err
    assert "is a file" in finetune(out=data.name, status=1).err
    with claimed(tmp_path / "out"):
        assert "another run is writing" in finetune(status=1).err
    data.write_text("\n".join(LINES[1:]), "utf-8")
    assert "other data" in finetune(status=1).err
    assert contents(tmp_path / "out") == before


def test_a_run_knows_its_model_by_the_weights(folder, data, tmp_path, capsys):
    def finetune(model, steps):
        return main(["finetune", str(model), str(data), str(tmp_path / "out"), f"--steps={steps}"])

    assert finetune(folder, 1) == 0
    namesake = shutil.copytree(folder, tmp_path / "other" / folder.name)
    weights = bytearray((namesake / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (namesake / "model.safetensors").write_bytes(weights)
    assert finetune(namesake, 2) == 1 and "other weights" in capsys.readouterr().err
    renamed = shutil.copytree(folder, tmp_path / "renamed")
    assert finetune(renamed, 2) == 0 and "1 are done" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "a",}', "invalid JSON at column"),
        ('{"text": "a"', "must be on one line"),
        ('[{"text": "a"}]', "no list around"),
        ('{"prompt": "a"}', "its keys are ['prompt']"),
        ('{"text": 5}', "must be a string"),
        ('{"text": "a", "messages": []}', "both"),
        ('{"text": "\\ud800"}', "isn't valid Unicode"),
        ('{"messages": [{"role": "user"}]}', 'message 0 of the chat has no "content"'),
        ('{"messages": [{"role": "gpt", "content": "a"}]}', "the role 'gpt'"),
        (json.dumps({"messages": chat("a")[:1]}), 'no message with the role "assistant"'),
        (json.dumps({"messages": [chat("a")[0], chat("a")[1] | {"weight": 0}]}), 'has a "weight"'),
        (json.dumps({"messages": chat(["a"])}), "isn't a string"),
        (json.dumps({"messages": chat("a" * 600)}), "the model's context 512"),
        (json.dumps({"messages": [dict(role="tool", content=""), *chat("a")]}), "no tools here"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_record_is_named_by_its_line(line, cause, finetune, data, tmp_path):
    data.write_text("\n".join([*LINES[:2], "", line, *LINES[2:]]), "utf-8")
    message = finetune(status=1).err
    assert "data.jsonl, line 4: " in message and cause in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_read_as_clean_ones(encoding, data, tmp_path):
    messy = tmp_path / "messy.txt"
    messy.write_bytes(("\r\n" + " \r\n\r\n".join(LINES)).encode(encoding))
    wanted = [each.get("text") or each["messages"] for each in RECORDS]
    for path in data, messy:
        assert [record.content for record in read_records(path)] == wanted
    messy.write_bytes("One\r\ntwo é\r\n".encode(encoding))
    assert read_records(messy) == [(None, "One\ntwo é")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "One\ncafé".encode("cp1252"), "line 2: this isn't UTF-8"),
        ("a.txt", b" \n", "is empty"),
        ("a.txt", b"PK\3\4\0\0", "binary"),
        ("a.csv", b"text\na", "is a table"),
        ("a.json", b'[\n{"text": "a"}\n]', "line 1: a record is a JSON object"),
    ],
)
def test_a_file_of_another_kind_is_refused(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(quaver.errors.FormatError, match=cause):
        read_records(tmp_path / name)


def test_every_token_of_a_text_is_predicted_once(folder, tmp_path):
    model, text = quaver.Model.load(folder, device="cpu"), "Some words. " * 9 + "End"
    for name, content, end, count in [
        ("a.txt", text, [], 8),
        ("a.jsonl", json.dumps({"text": text}), [END], 1),
    ]:
        (tmp_path / name).write_text(content)
        items = make_items(model, tmp_path / name, read_records(tmp_path / name), 16)
        pieces = [list(ids) for item in items for ids, _ in item]
        assert len(items) == count and max(map(len, pieces)) == 16
        assert [each for ids in pieces for each in ids[1:]] == model.tokenize(text)[1:] + end


def test_it_needs_no_torch(folder, data, tmp_path):
    program = "import sys; sys.modules.update(torch=None, tqdm=None); import quaver.__main__"
    command = [sys.executable, "-c", program, "finetune", folder, data, tmp_path / "out"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert run.stdout.split() == ["Steps", "2", "Saved", str((tmp_path / "out").resolve())]
