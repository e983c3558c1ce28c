"""One layer of a converted Granite as a model of its own, small enough to serve anywhere.

    python -m benchmarks.quality_cut make FOLDER CUT --layer 5
    python -m benchmarks.quality_cut serve CUT --json FILE

`serve` compares real SGLang with transformers on the decoded weights, and with a control that has
each expert in its neighbour's place.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from benchmarks.real_weights import check
from benchmarks.real_weights.cut import EMBEDDING, TEXT, VOCABULARY, WEIGHTS
from sglang_laguna.backend import NAME
from sglang_laguna.bench.versions import versions
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.convert.data.text import default_documents
from sglang_laguna.convert.data.tokens import token_rows
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.storage.files import read_json, save_tensors, write_json
from sglang_laguna.testing.network import loopback_only
from sglang_laguna.testing.server import start_server
from sglang_laguna.testing.tolerance import RECORDED_LOGPROB_LIMIT

_TOKENS = 4096
_BLOCK = "model.layers.0.block_sparse_moe"
_FLAGS = (
    *("--moe-runner-backend", NAME, "--skip-tokenizer-init", "--disable-radix-cache"),
    *("--decode-log-interval", "8", "--skip-server-warmup"),
)
# The cut's logits are so large that bfloat16's own rounding would hide a fault.
_GPU_FLAGS = ("--dtype", "float16", "--mem-fraction-static", "0.9")


def make(folder: Path, cut: Path, layer: int) -> None:
    """Its vocabulary is the commonest tokens of the held-out text, and its text has no others."""
    source = Source(folder)
    text = torch.cat(token_rows(source, default_documents(held_out=True), _TOKENS))
    kept = text.bincount().topk(VOCABULARY).indices
    tensors = {
        name.replace(f".layers.{layer}.", ".layers.0."): source.base.read(name)
        for name in source.base.names
        if source.spec.layer_of(name) in (None, layer)
    }
    tensors[EMBEDDING] = tensors[EMBEDDING][kept]
    sizes = {"num_hidden_layers": 1, "vocab_size": VOCABULARY, "max_position_embeddings": 4096}
    write_json(cut / "config.json", source.config | sizes)
    save_tensors(cut / WEIGHTS, tensors)
    write_json(
        cut / TEXT, {"layer": layer, "tokens": (text[:, None] == kept).nonzero()[:, 1].tolist()}
    )


def write_decoded(cut: Path, out: Path, shift: int) -> Path:
    groups = open_checkpoint(cut).read_layer(0).groups
    experts = {n: group.dequantize(slot) for group in groups for slot, n in enumerate(group.ids)}
    gate, up, down = map(torch.stack, zip(*map(experts.get, sorted(experts)), strict=True))
    tensors = {name: t for name, t in load_file(cut / WEIGHTS).items() if ".experts." not in name}
    tensors[f"{_BLOCK}.input_linear.weight"] = torch.cat([gate, up], 1).roll(shift, 0)
    tensors[f"{_BLOCK}.output_linear.weight"] = down.roll(shift, 0)
    config = read_json(cut / "config.json")
    del config["quantization_config"]
    write_json(out / "config.json", config)
    save_tensors(out / WEIGHTS, tensors)
    return out


def serve(cut: Path, log: Path) -> dict[str, Any]:
    device, text = compute_device().type, read_json(cut / TEXT)
    flags = _FLAGS + _GPU_FLAGS if device == "cuda" else _FLAGS
    with loopback_only(), start_server(cut, device, log, flags) as server:
        server.wait_for()
        answers = check.ask(server, text["tokens"])
    lines = server.output().splitlines()
    report = {
        "card": torch.cuda.get_device_name() if device == "cuda" else device,
        "versions": versions(),
        "layer": text["layer"],
        "log_lines": [line.partition("] ")[2] for line in lines if f"{NAME}: " in line],
        "decode_graphs": any("Decode" in line and "graph: True" in line for line in lines),
        "limit": RECORDED_LOGPROB_LIMIT,
    }
    for name, shift in (("median_errors", 0), ("control_errors", 1)):
        with tempfile.TemporaryDirectory() as folder:
            report[name] = check.median_errors(answers, write_decoded(cut, Path(folder), shift))
    return report | {"passed": check.passed(report)}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    steps = parser.add_subparsers(dest="step", required=True)
    first, second = map(steps.add_parser, ("make", "serve"))
    first.add_argument("folder", type=Path)
    for step in (first, second):
        step.add_argument("cut", type=Path)
    first.add_argument("--layer", type=int, default=5)
    second.add_argument("--json", type=Path, required=True)
    second.add_argument("--log", type=Path, default=Path(tempfile.gettempdir(), "laguna-cut.log"))
    args = parser.parse_args()
    if args.step == "make":
        make(args.folder, args.cut, args.layer)
        return 0
    write_json(args.json, report := serve(args.cut, args.log))
    print(json.dumps(report))
    return int(not report["passed"])


if __name__ == "__main__":
    sys.exit(main())
