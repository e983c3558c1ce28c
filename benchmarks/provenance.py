"""What a result was measured with, and where it is kept."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from sglang_laguna.bench.versions import first_line

RESULTS = Path(__file__).parent / "results"


def commit_to_record(parser: argparse.ArgumentParser, given: str | None) -> str:
    """`given` is the value of `--commit`."""
    describe = ("describe", "--always", "--dirty", "--abbrev=12", "--exclude=*")
    commit = given or first_line("git", "-C", str(RESULTS.parent), *describe)
    if commit is None:
        parser.error("this is not a git checkout: name the code with --commit")
    return commit


def file_stem(card: str) -> str:
    """`NVIDIA H100 80GB HBM3` becomes `h100-80gb-hbm3`."""
    return "-".join(word for word in re.findall(r"[a-z0-9]+", card.lower()) if word != "nvidia")
