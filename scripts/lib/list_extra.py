"""Prints the requirements of one of pyproject.toml's extras, one a line."""

import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path


def requirements(extras: dict[str, list[str]], name: str) -> Iterator[str]:
    for requirement in extras[name]:
        if own := re.fullmatch(r"quaver\[(.*)\]", requirement):
            for other in own[1].split(","):
                yield from requirements(extras, other.strip())
        else:
            yield requirement


if __name__ == "__main__":
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    print(*requirements(project["optional-dependencies"], sys.argv[1]), sep="\n")
