"""What each recipe costs a whole model, on held-out text.

    python -m benchmarks.quality.whole measure FOLDER... --reference MODEL --json FILE
    python -m benchmarks.quality.whole plot FILE PICTURE

`measure` computes what `sglang-laguna eval` does, but runs the reference only once. It adds a row
to FILE for each conversion, under its folder's name.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sglang_laguna.bench.versions import versions
from sglang_laguna.convert.data.text import default_documents
from sglang_laguna.convert.data.tokens import token_rows, tokens_digest
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.options import COPIED
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.sources.stream import StreamedModel
from sglang_laguna.convert.stages.plan_rates import layer_weights
from sglang_laguna.ops.settings import wants_int8
from sglang_laguna.reports.evaluate import compare
from sglang_laguna.reports.predictions import HybridSource, Predictions, open_source, predict
from sglang_laguna.storage.files import write_json
from sglang_laguna.storage.hub import fetch_model

# The last of a row has no next token, so a few more than 16,384 give that many predictions.
TOKENS = 16400


def measure(
    folders: Sequence[Path], reference: str, tokens: int, report: Path, cache: Path | None
) -> None:
    original = Source(fetch_model(reference))
    rows = held_out_rows(original, tokens)
    theirs, text = reference_predictions(original, rows, cache), tokens_digest(torch.cat(rows))
    for folder in folders:
        source = open_source(str(folder))
        assert isinstance(source, HybridSource), f"{folder} is not a conversion"
        name = folder.name + ("-int8" if wants_int8() else "")
        found = compare(predict(source, rows, name), theirs, rows)
        row = {
            "name": name,
            "bits": round(expert_bits(source), 4),
            "linear_bits": round(linear_bits(source), 4),
            "kl": found.kl_divergence,
            "kl_standard_error": found.kl_standard_error,
            "top1_agreement": found.top1_agreement,
            "perplexity": found.perplexity,
        }
        print(json.dumps(row), flush=True)
        earlier = json.loads(report.read_text()) if report.exists() else {}
        # Rows that were measured on other text cannot stand beside this one.
        kept = earlier["rows"] if earlier.get("text_digest") == text else []
        results = {
            "model": reference,
            "versions": versions(),
            "tokens": found.tokens,
            "text_digest": text,
            "reference_perplexity": found.reference_perplexity,
            "rows": [*(other for other in kept if other["name"] != name), row],
        }
        write_json(report, results)


def held_out_rows(source: Source, tokens: int) -> list[torch.Tensor]:
    rows = token_rows(source, default_documents(held_out=True), tokens)
    return [row for row in rows if len(row) > 1]


def expert_bits(source: HybridSource) -> float:
    """The routed experts' mean bits a weight, with block scales but without scale vectors."""
    checkpoint, spec = source.checkpoint, source.spec
    total = sum(
        encoding.bits * part.width * spec.hidden
        for layer in checkpoint.layers
        for form in checkpoint.forms(layer)
        for part in form
        for encoding in part.encodings
    )
    return total / (layer_weights(spec) * len(checkpoint.layers))


def linear_bits(source: HybridSource) -> float:
    """The mean rate of the trellises outside the routed experts, if there are any."""
    parts = [part for matrix in source.checkpoint.layout.dense.values() for part in matrix.parts]
    rates, sizes = [it.encoding.bits for it in parts], [math.prod(it.shape) for it in parts]
    return statistics.fmean(rates, sizes) if parts else COPIED


def reference_predictions(
    original: Source, rows: list[torch.Tensor], cache: Path | None
) -> Predictions:
    if cache is None:
        return predict(original, rows, "reference")
    path = cache / f"{original.identity()}-{tokens_digest(torch.cat(rows))}.pt"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        torch.save(predict(original, rows, "reference").hidden, path)
    return Predictions(StreamedModel(original, rows, compute_device()), torch.load(path))


def plot(results: dict[str, Any], picture: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for row in (
        row for row in results["rows"] if not row["name"].endswith(("-int8", "-linears", "-fp32"))
    ):
        place = row["bits"], row["kl"]
        color = "#0072B2" if row["name"].startswith("bpw") else "#777777"
        axes.errorbar(*place, row["kl_standard_error"], fmt="o", color=color, capsize=3)
        axes.annotate(row["name"], place, (8, -3), textcoords="offset points", color=color)
    axes.set(xlabel="Bits a weight of the routed experts", ylabel="KL from the original, in nats")
    axes.set(title=results["model"], xlim=(2.75, 5.25), ylim=(0, None))
    axes.grid(alpha=0.3)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "quality"}):
        figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    steps = parser.add_subparsers(dest="step", required=True)
    first, second = map(steps.add_parser, ("measure", "plot"))
    first.add_argument("folders", type=Path, nargs="+")
    first.add_argument("--reference", required=True)
    first.add_argument("--json", type=Path, required=True)
    first.add_argument("--tokens", type=int, default=TOKENS)
    first.add_argument("--cache", type=Path, help="a folder that keeps the reference's results")
    second.add_argument("json", type=Path)
    second.add_argument("picture", type=Path)
    args = parser.parse_args(argv)
    if args.step == "measure":
        measure(args.folders, args.reference, args.tokens, args.json, args.cache)
    else:
        plot(json.loads(args.json.read_text()), args.picture)


if __name__ == "__main__":
    main()
