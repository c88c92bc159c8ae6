"""Runs the examples of docs/python.md, in order, as one program."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "python.md"


def test_examples_run():
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert len(examples) >= 5
    names = {}
    for example in examples:
        exec(compile(example, str(PAGE), "exec"), names)
