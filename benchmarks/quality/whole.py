"""What each recipe costs a whole model, on held-out text.

    python -m benchmarks.quality.whole FOLDER [--rows NAME...]

This converts the model by each recipe into FOLDER, measures it, and writes the results and their
picture. Stop it at any time: the same command goes on from there. The recipes share what they can
of calibration and encoding, and a row is measured again only if its conversion or the text is new.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from benchmarks.quality.held_out import CORPUS, OTHER, RECALL, TOKENS, judged_rows
from sglang_laguna.bench.versions import versions
from sglang_laguna.convert.data.defaults import CHAT
from sglang_laguna.convert.data.tokens import tokens_digest
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.options import COPIED
from sglang_laguna.convert.pipeline import convert
from sglang_laguna.convert.request import Request
from sglang_laguna.convert.settings import CalibrationOptions, PlanOptions
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.sources.stream import StreamedModel
from sglang_laguna.convert.stages.plan_rates import layer_weights
from sglang_laguna.convert.work.begun import finished_id
from sglang_laguna.reports.evaluate import Sums, block_sums, standard_error, summarise
from sglang_laguna.reports.predictions import HybridSource, Predictions, open_source, predict
from sglang_laguna.storage.files import replacing, save_tensors, write_json
from sglang_laguna.storage.hub import fetch_model

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CALIBRATION_TOKENS = 32768
_ROOT = Path(__file__).parents[2]
PLAIN = "bpw-plain"  # the recipe before there were chats in the calibration
# The first calibrates for all that follow, but for the last.
RECIPES = {
    "bpw": PlanOptions(bpw=3.0, linear_bits=COPIED),
    "bpw-linears": PlanOptions(bpw=3.0),
    "nvfp4": PlanOptions(hot_layers="all", compensate=False),
    "nvfp4-compensated": PlanOptions(hot_layers="all"),
    "default": PlanOptions(linear_bits=COPIED),
    "default-linears": PlanOptions(),
    "bpw-pair": PlanOptions(bpw=3.0, linear_bits=COPIED, codebook="pair"),
    PLAIN: PlanOptions(bpw=3.0, linear_bits=COPIED, hedge=False, half_rates=False),
}
# A row, its figure, the row that it is set beside, and the most that their ratio may be.
BARS = (
    ("bpw", "kl", PLAIN, 0.85),
    ("bpw-linears", "kl", "bpw", 1.1),
    ("bpw-pair", "kl", PLAIN, 0.9),
    ("default", "kl", "nvfp4-compensated", 1.0),
    ("bpw", "kl_chat", "nvfp4", 1.1),
    ("bpw", "kl_recall", PLAIN, 0.75),
)
_KINDS = {
    "kl": (CORPUS, OTHER, CHAT),
    **{f"kl_{it}": (it,) for it in (CORPUS, OTHER, CHAT, RECALL)},
}


def run(
    model: str, folder: Path, names: Sequence[str], calibration_tokens: int, tokens: int
) -> Iterator[dict[str, Any]]:
    """The results so far, after each of `names`. They hold earlier runs' rows too."""
    original = Source(fetch_model(model))
    rows = judged_rows(original, tokens)
    ids, cache_folder = [row.tokens for row in rows], folder / "measured"
    text = tokens_digest(torch.cat(ids))
    reference = cache(lambda: reference_predictions(original, ids, cache_folder))

    def sums_path(name: str) -> Path:
        return cache_folder / f"{name}-{finished_id(folder / name)}-{text}.safetensors"

    for name in names:
        if not sums_path(name).exists():
            calibration = CalibrationOptions(
                None, calibration_tokens, False if name == PLAIN else None
            )
            work = folder / ("work-plain" if name == PLAIN else "work")
            convert(
                Request(model, folder / name, calibration, RECIPES[name], work=work, keep_work=True)
            )
            found = predict(open_source(str(folder / name)), ids, name)
            save_tensors(sums_path(name), block_sums(found, reference(), rows))
        sums = {it: load_file(sums_path(it)) for it in RECIPES if sums_path(it).exists()}
        whole = summarise({kind: sums[name][kind] for kind in _KINDS["kl"]})
        yield {
            "model": model,
            "versions": versions(),
            "calibration_tokens": calibration_tokens,
            "tokens": whole.tokens,
            "recall_tokens": int(sums[name][RECALL][:, 0].sum()),
            "text_digest": text,
            "reference_perplexity": whole.reference_perplexity,
            "rows": [_row(folder / it, sums[it]) for it in sums],
            "bars": [_bar(sums, *bar) for bar in BARS if {bar[0], bar[2]} <= sums.keys()],
        }


def _row(folder: Path, sums: Sums) -> dict[str, Any]:
    source = open_source(str(folder))
    assert isinstance(source, HybridSource)
    row: dict[str, Any] = {"name": folder.name, "bits": round(expert_bits(source), 4)}
    row["linear_bits"] = round(linear_bits(source), 4)
    for figure, kinds in _KINDS.items():
        found = summarise({kind: sums[kind] for kind in kinds})
        row |= {figure: found.kl_divergence, f"{figure}_standard_error": found.kl_standard_error}
        if figure == "kl":
            row |= {"top1_agreement": found.top1_agreement, "perplexity": found.perplexity}
    return row


def _bar(sums: dict[str, Sums], name: str, figure: str, peer: str, most: float) -> dict[str, Any]:
    ours, theirs = (
        torch.cat([sums[it][kind][:, 1] for kind in _KINDS[figure]]) for it in (name, peer)
    )
    ratio = float(ours.sum() / theirs.sum())
    return {
        "row": name,
        "figure": figure,
        "over": peer,
        "ratio": ratio,
        "standard_error": standard_error(ours, theirs) if len(ours) > 1 else None,
        "most": most,
        "met": ratio <= most,
    }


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
    original: Source, rows: list[torch.Tensor], folder: Path | None
) -> Predictions:
    if folder is None:
        return predict(original, rows, "reference")
    path = folder / f"{original.identity()}-{tokens_digest(torch.cat(rows))}.pt"
    if not path.exists():
        hidden = predict(original, rows, "reference").hidden
        with replacing(path) as partial:
            torch.save(hidden, partial)
    return Predictions(StreamedModel(original, rows, compute_device()), torch.load(path))


def plot(results: dict[str, Any], picture: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for row in (row for row in results["rows"] if row["linear_bits"] == COPIED):
        place = row["bits"], row["kl"]
        color = "#0072B2" if row["name"].startswith(("bpw", "default")) else "#777777"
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
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument(
        "--json", type=Path, default=_ROOT / "benchmarks/results/quality/granite.json"
    )
    parser.add_argument("--picture", type=Path, default=_ROOT / "docs/quality.svg")
    args = parser.parse_args(argv)
    for results in run(MODEL, args.folder, args.rows, CALIBRATION_TOKENS, TOKENS):
        write_json(args.json, results)
        plot(results, args.picture)
    print(*map(json.dumps, results["rows"] + results["bars"]), sep="\n")


if __name__ == "__main__":
    main()
