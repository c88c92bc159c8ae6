"""Runs the examples of each page, in order, as one program, and follows the manual's links."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from whole_models import saved

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


def run_examples(page, **names):
    for example in examples(page, "python"):
        exec(compile(example, page, "exec"), names)


@pytest.mark.parametrize(
    "page",
    ["docs/python.md", "docs/pytorch.md", "docs/torch-optimizers.md", "docs/bitsandbytes.md"],
)
def test_examples_run(page):
    run_examples(page)


def test_the_readmes_examples_run(installed, tmp_path, monkeypatch):
    """The tests are offline, so a folder with the Hub model's name stands in for it."""
    saved(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.chdir(tmp_path)
    run_examples("README.md")


@pytest.mark.slow
def test_the_readmes_examples_run_on_the_real_model(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    program = "\n".join(examples("README.md", "python"))
    reply = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "river" in reply.lower()


def test_hugging_face_examples_run(installed, model_folders, tmp_path):
    run_examples("docs/hugging-face.md", name=model_folders["llama"], folder=tmp_path)


def test_fine_tuning_examples_run(tmp_path):
    run_examples("docs/fine-tuning.md", name=saved(tmp_path / "model"), folder=tmp_path / "adapter")


def test_four_bit_examples_run(tmp_path):
    run_examples("docs/four-bits.md", name=saved(tmp_path / "model"), folder=tmp_path / "nf4")


def test_experts_examples_run(tmp_path):
    from hf_models import build

    build("mixtral").save_pretrained(tmp_path / "float")
    run_examples("docs/experts.md", name=tmp_path / "float", folder=tmp_path / "merged")


def test_the_first_c_example_is_from_the_program_that_the_install_stage_runs():
    program = iter((ROOT / "examples/quickstart.c").read_text().splitlines())
    for line in filter(None, examples("docs/c-api.md", "c")[0].splitlines()):
        assert any(line == other.strip() for other in program), line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / path if path else page), anchor


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in links(page):
            assert target.exists(), (page.name, target)
            assert not anchor or anchor in anchors(target), (page.name, target, anchor)


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}
