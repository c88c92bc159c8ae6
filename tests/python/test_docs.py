"""Runs the examples of each page, in order, as one program."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def run_examples(page, **names):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert len(examples) >= 2
    for example in examples:
        exec(compile(example, page, "exec"), names)


@pytest.mark.parametrize("page", ["python.md", "bitsandbytes.md"])
def test_examples_run(page):
    run_examples(page)


def test_hugging_face_examples_run(installed, model_folders, tmp_path):
    run_examples("hugging-face.md", name=model_folders["llama"], folder=tmp_path)
