"""Serve a whole Laguna-S of random weights on each server in turn, and time it."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.layer.cases import SERVED_LAYERS
from benchmarks.layer.results import read_results
from benchmarks.provenance import RESULTS, commit_to_record, file_stem
from benchmarks.report.model_tables import serve_table
from benchmarks.serve.models import pack_bytes, write_nvfp4_config, write_pack
from benchmarks.serve.run import CONTENDERS, say, sglang_arguments, started, take_turns
from benchmarks.serve.timing import Workload
from benchmarks.serve.turn import Turn
from sglang_laguna.bench.versions import versions
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import write_json
from sglang_laguna.testing.random_model import LAGUNA_S, RandomLaguna


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.layers < 2:
        parser.error("--layers must be at least 2, since the first layer has no experts")
    if args.write_only and not args.pack:
        parser.error("--write-only needs --pack")
    model = replace(LAGUNA_S, sparse_layers=args.layers - 1)
    try:
        if args.write_only:
            for pack in filter(None, (CONTENDERS[name].pack for name in args.servers)):
                write_pack(model, args.pack / pack.name, pack)
            return 0
        args.commit = commit_to_record(parser, args.commit)
        if not torch.cuda.is_available():
            parser.error("this benchmark needs a CUDA GPU")
        with tempfile.TemporaryDirectory(prefix="laguna-serve-") as scratch:
            return _compare(model, args, Path(scratch))
    except LagunaError as error:
        parser.error(str(error))


def _opened_results(path: Path, setting: dict[str, Any]) -> dict[str, Any]:
    """The file's servers are kept if they were asked the same."""
    setting = json.loads(json.dumps(setting))
    earlier = read_results(path, "servers") if path.exists() else {}
    if earlier and any(earlier.get(key) != value for key, value in setting.items()):
        raise LagunaError(f"{path} was measured in another setting; delete it, or give --out.")
    return setting | {"servers": earlier.get("servers", {})}


def _compare(model: RandomLaguna, args: argparse.Namespace, scratch: Path) -> int:
    card, workload = torch.cuda.get_device_properties(0), Workload()
    size = "whole" if args.layers == SERVED_LAYERS else f"{args.layers}-layers"
    path = args.out / f"{file_stem(card.name)}-serve-{size}.json"
    setting = {"card": card.name, "layers": args.layers, "workload": asdict(workload)}
    data = _opened_results(path, setting)
    run = {"commit": args.commit, "versions": versions(), "card_id": str(card.uuid)}
    logs = args.logs or Path(tempfile.mkdtemp(prefix="laguna-serve-logs-"))
    logs.mkdir(parents=True, exist_ok=True)
    say(f"the logs go to {logs}")

    packs, turns = (args.pack or scratch / "packs").resolve(), {}
    for name in (name for name in CONTENDERS if name in args.servers):
        contender, folder = CONTENDERS[name], scratch / name
        folder.mkdir()
        if contender.pack:
            write_pack(model, source := packs / contender.pack.name, contender.pack)
        else:
            write_nvfp4_config(model, source := folder / "model")
        flags = [*sglang_arguments(workload), *contender.arguments, *args.sglang_arguments]
        flags = flags if contender.engine == "sglang" else []
        turns[name] = Turn(
            contender.engine, source, model.vocab, workload, folder, flags, args.profile
        )

    with started(turns, logs) as workers:
        for name, figures in take_turns(workers, args.patience):
            stored = {"pack_bytes": pack_bytes(turns[name].model)} if CONTENDERS[name].pack else {}
            data["servers"][name] = figures | stored | run | {"arguments": turns[name].arguments}
            write_json(path, data)
            say(f"{name}: tokens a second {figures.get('tokens_per_second')}")
    print(f"{serve_table(data)}\nWrote {path}")
    return int(any("failure" in data["servers"][name] for name in turns))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve", description=__doc__)
    add = parser.add_argument
    add("--servers", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--layers", type=int, default=SERVED_LAYERS, help="fewer make a quick trial")
    add("--pack", type=Path, help="a folder that keeps the packs for later runs")
    add("--write-only", action="store_true", help="write the packs and stop; needs no GPU")
    add("--profile", action="store_true", help="also list the kernels of SGLang's decode step")
    add("--patience", type=float, default=900, help="seconds for the imports, and for each turn")
    add("--out", type=Path, default=RESULTS, help="the folder for the results")
    add("--logs", type=Path, help="the folder for the servers' logs")
    add("--commit", help="the code's commit, where git cannot tell")
    add("sglang_arguments", nargs="*", help="after --: more arguments for every SGLang server")
    return parser


if __name__ == "__main__":
    sys.exit(main())
