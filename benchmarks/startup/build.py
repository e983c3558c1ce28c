"""Time a cold build of the kernels for a layer with several encodings."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.layer.cases import TIERS
from benchmarks.provenance import RESULTS, commit_to_record, file_stem
from benchmarks.report.tables import build_line
from sglang_laguna.bench.versions import versions
from sglang_laguna.formats.encodings import ENCODINGS
from sglang_laguna.ops.cuda import card_arch
from sglang_laguna.ops.jit import CACHE_SETTING, Target, library_for
from sglang_laguna.storage.files import write_json

_PAIRED = tuple(map(str, TIERS["paired"].shares))


def cold_build_seconds(encodings: Sequence[str]) -> float:
    target = Target(card_arch(0), frozenset(ENCODINGS[name] for name in encodings))
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, {CACHE_SETTING: cache}):
        began = time.monotonic()
        library_for(target)
        return time.monotonic() - began


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup.build", description=__doc__)
    add = parser.add_argument
    add("--encodings", nargs="+", choices=ENCODINGS, default=_PAIRED, metavar="NAME")
    add("--out", type=Path, default=RESULTS, help="the folder for <card>-build.json")
    add("--commit", help="the code's commit, where git cannot tell")
    args = parser.parse_args(argv)
    commit = commit_to_record(parser, args.commit)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    encodings, card = list(dict.fromkeys(args.encodings)), torch.cuda.get_device_name()
    data = {
        "card": card,
        "versions": versions(),
        "commit": commit,
        "encodings": encodings,
        "cores": len(os.sched_getaffinity(0)),
        "seconds": round(cold_build_seconds(encodings), 1),
    }
    path = args.out / f"{file_stem(card)}-build.json"
    write_json(path, data)
    print(f"{build_line(data)}Wrote {path}")


if __name__ == "__main__":
    main()
