"""Comparing checkpoints' predictions with a reference's, on held-out text."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from sglang_laguna.convert.data.defaults import corpus
from sglang_laguna.convert.data.held_out import Row, held_out_rows
from sglang_laguna.convert.data.text import read_documents
from sglang_laguna.convert.data.tokens import Tokenizer, is_calibration_text, token_rows
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.errors import LagunaError
from sglang_laguna.reports.predictions import HybridSource, Predictions, open_source, predict
from sglang_laguna.storage.files import user_path
from sglang_laguna.storage.hub import fetch_model

BLOCK = 256  # positions
_LARGEST_LOSS = math.log(sys.float_info.max)
# For each kind of text, float64 `[blocks, 5]`: the columns of `_block_sums`.
Sums = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Difference:
    """Of a KL from another model's on the same tokens, which is surer than either KL."""

    kl: float
    standard_error: float | None


@dataclass(frozen=True)
class Evaluation:
    tokens: int  # the positions that have a next token
    kl_divergence: float  # of the model from the reference, in nats a token
    top1_agreement: float
    perplexity: float
    reference_perplexity: float
    # Over blocks of 256 positions, since neighbours are correlated. `None` for one block.
    kl_standard_error: float | None
    difference: Difference | None = None  # from the first model's
    kinds: dict[str, Evaluation] = field(default_factory=dict)  # if the text has several
    on_calibration_text: bool = False
    is_against_its_source: bool = False


def evaluate(
    model: str,
    reference: str,
    text: Path | None,
    tokens: int,
    revision: str | None = None,
    reference_revision: str | None = None,
) -> Evaluation:
    return next(evaluate_all([model], reference, text, tokens, revision, reference_revision))


def evaluate_all(
    models: Sequence[str],
    reference: str,
    text: Path | None,
    tokens: int,
    revision: str | None = None,
    reference_revision: str | None = None,
) -> Iterator[Evaluation]:
    """The reference runs once. Every model is opened before any runs."""
    if text:
        documents = read_documents(user_path(text), lambda note: print(note, file=sys.stderr))
    else:
        prose = corpus(held_out=True)
    sources = [open_source(model, revision) for model in models]
    original = Source(fetch_model(reference, reference_revision))
    original.require_every_expert()
    for model, source in zip(models, sources, strict=True):
        if len({it.spec.text_config.get("vocab_size") for it in (source, original)}) > 1:
            raise LagunaError(f"{model} and {reference} have different vocabularies")
    if text:
        rows = [Row(row) for row in token_rows(original, documents, tokens) if len(row) > 1]
    else:
        rows = held_out_rows(Tokenizer(original), prose, tokens)
    if not rows:
        raise LagunaError("evaluation needs at least two tokens")
    ids, first = [row.tokens for row in rows], None
    theirs = predict(original, ids, "reference")
    for model, source in zip(models, sources, strict=True):
        sums = block_sums(predict(source, ids, Path(model).name), theirs, rows)
        record = _calibration_record(source)
        yield replace(
            summarise(sums, first),
            on_calibration_text=is_calibration_text(record, ids),
            is_against_its_source=record.get("source") == original.identity(),
        )
        first = first or sums


def compare(ours: Predictions, theirs: Predictions, rows: list[torch.Tensor]) -> Evaluation:
    return summarise(block_sums(ours, theirs, list(map(Row, rows))))


def block_sums(ours: Predictions, theirs: Predictions, rows: Sequence[Row]) -> Sums:
    blocks: dict[str, list[torch.Tensor]] = {}
    for row, mine, other in zip(rows, ours.hidden, theirs.hidden, strict=True):
        parts = (part[row.first :].split(BLOCK) for part in (mine[:-1], other[:-1], row.tokens[1:]))
        for states, reference_states, targets in zip(*parts, strict=True):
            logits = ours.model.logits(states), theirs.model.logits(reference_states)
            blocks.setdefault(row.kind, []).append(_block_sums(*logits, targets))
    return {kind: torch.stack(found) for kind, found in blocks.items()}


def summarise(by_kind: Sums, baseline: Sums | None = None) -> Evaluation:
    """`baseline` is another model's, for the same rows."""
    sums = torch.cat(list(by_kind.values()))
    counts, divergences = sums[:, 0], sums[:, 1]
    _, divergence, agreement, loss, reference_loss = (sums.sum(0) / counts.sum()).tolist()
    if not all(mean < _LARGEST_LOSS for mean in (divergence, loss, reference_loss)):
        raise LagunaError("a model's head gives NaN or infinity, or logits too large to compare")

    def spread(values: torch.Tensor) -> float | None:
        return standard_error(values, counts) if len(counts) > 1 else None

    difference = None
    if baseline:
        changes = divergences - torch.cat([baseline[kind] for kind in by_kind])[:, 1]
        difference = Difference(float(changes.sum() / counts.sum()), spread(changes))
    kinds = {it: summarise({it: by_kind[it]}, baseline) for it in by_kind if len(by_kind) > 1}
    means = divergence, agreement, math.exp(loss), math.exp(reference_loss)
    return Evaluation(int(counts.sum()), *means, spread(divergences), difference, kinds)


def standard_error(sums: torch.Tensor, weights: torch.Tensor) -> float:
    """Of `sums.sum() / weights.sum()`, where each has an entry for each of two or more blocks."""
    spread = (sums - sums.sum() / weights.sum() * weights).norm() / weights.sum()
    return float(spread) * math.sqrt(len(sums) / (len(sums) - 1))


def table(result: Evaluation, paired: bool = True) -> list[list[str]]:
    """With a heading, a row for all the text, and one for each kind."""

    def within(value: str, error: float | None) -> str:
        return value if error is None else f"{value} ± {error:.5f}"

    heading = ["Text", "Tokens", "KL divergence", "Top-1 agreement", "Perplexity", "Reference's"]
    lines = [heading + ["KL less the first's"] * bool(paired and result.difference)]
    for kind, it in {"all": result, **result.kinds}.items():
        line = [kind, str(it.tokens), within(f"{it.kl_divergence:.5f}", it.kl_standard_error)]
        line += [f"{it.top1_agreement:.2%}", f"{it.perplexity:.3f}"]
        line.append(f"{it.reference_perplexity:.3f}")
        if paired and it.difference:
            line.append(within(f"{it.difference.kl:+.5f}", it.difference.standard_error))
        lines.append(line)
    return lines


def _calibration_record(source: Source) -> dict[str, object]:
    record = source.checkpoint.layout.calibration if isinstance(source, HybridSource) else None
    return record if isinstance(record, dict) else {}


def _block_sums(
    logits: torch.Tensor, reference: torch.Tensor, targets: torch.Tensor
) -> torch.Tensor:
    """The positions' count, and their sums of divergence, agreement and the two models' losses."""
    ours, theirs = logits.log_softmax(-1), reference.log_softmax(-1)
    targets = targets.to(logits.device)[:, None]
    terms = (
        torch.ones_like(targets),
        (theirs.exp() * (theirs - ours)).sum(-1),
        ours.argmax(-1) == theirs.argmax(-1),
        -ours.gather(1, targets),
        -theirs.gather(1, targets),
    )
    return torch.stack([term.double().sum() for term in terms]).cpu()
