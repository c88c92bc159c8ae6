"""Runs clang-tidy once on each C source of some Meson builds: tidy.py CLANG_TIDY BUILD..."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Command = dict[str, str]


def commands_by_source(builds: list[str]) -> dict[Path, Command]:
    """A kernel is compiled once a CPU tier; its AVX2 or NEON build stands for the others."""
    chosen: dict[Path, Command] = {}
    for build in builds:
        for command in json.loads(Path(build, "compile_commands.json").read_text()):
            source = Path(command["directory"], command["file"]).resolve()
            preferred = any(f"-DQV_TIER={tier} " in command["command"] for tier in ("avx2", "neon"))
            if source.suffix == ".c" and (source not in chosen or preferred):
                chosen[source] = command
    return chosen


def main(clang_tidy: str, builds: list[str]) -> bool:
    commands = commands_by_source(builds)
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(os.cpu_count()) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))

        def is_clean(source: Path) -> bool:
            arguments = [clang_tidy, "--quiet", "-p", database, str(source)]
            result = subprocess.run(arguments, capture_output=True, text=True, check=False)
            if result.returncode != 0:
                print(result.stdout or result.stderr, end="", flush=True)
            return result.returncode == 0

        return all(list(pool.map(is_clean, commands)))


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1], sys.argv[2:]) else 1)
