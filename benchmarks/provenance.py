"""What a result was measured with, and where it is kept."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from sglang_laguna.bench.versions import first_line

RESULTS = Path(__file__).parent / "results"


def current_commit(checkout: Path = Path(__file__).parent) -> str | None:
    describe = ("describe", "--always", "--dirty", "--abbrev=12", "--exclude=*")
    return first_line("git", "-C", str(checkout), *describe)


def commit_to_record(parser: argparse.ArgumentParser, given: str | None) -> str:
    """`given` is the value of `--commit`."""
    commit = given or current_commit()
    if commit is None:
        parser.error("this is not a git checkout: name the code with --commit")
    return commit


def file_stem(card: str) -> str:
    """`NVIDIA H100 80GB HBM3` becomes `h100-80gb-hbm3`."""
    return "-".join(word for word in re.findall(r"[a-z0-9]+", card.lower()) if word != "nvidia")
