"""Comparing two checkpoints' predictions on held-out text."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from sglang_laguna.convert.data.text import default_documents, read_documents
from sglang_laguna.convert.data.tokens import is_calibration_text, token_rows
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.errors import LagunaError
from sglang_laguna.reports.predictions import HybridSource, Predictions, open_source, predict
from sglang_laguna.storage.files import user_path
from sglang_laguna.storage.hub import fetch_model

BLOCK = 256  # positions
_LARGEST_LOSS = math.log(sys.float_info.max)


@dataclass(frozen=True)
class Evaluation:
    tokens: int  # the positions that have a next token
    kl_divergence: float  # of the model from the reference, in nats a token
    top1_agreement: float
    perplexity: float
    reference_perplexity: float
    # Over blocks of 256 positions, since neighbours are correlated. `None` for one block.
    kl_standard_error: float | None
    on_calibration_text: bool = False


def evaluate(
    model: str,
    reference: str,
    text: Path | None,
    tokens: int,
    revision: str | None = None,
    reference_revision: str | None = None,
) -> Evaluation:
    if text:
        documents = read_documents(user_path(text), lambda note: print(note, file=sys.stderr))
    else:
        documents = default_documents(held_out=True)
    source = open_source(model, revision)
    original = Source(fetch_model(reference, reference_revision))
    original.require_every_expert()
    if len({it.spec.text_config.get("vocab_size") for it in (source, original)}) > 1:
        raise LagunaError(f"{model} and {reference} have different vocabularies")
    rows = [row for row in token_rows(original, documents, tokens) if len(row) > 1]
    if not rows:
        raise LagunaError("evaluation needs at least two tokens")
    result = compare(predict(source, rows, "model"), predict(original, rows, "reference"), rows)
    return replace(result, on_calibration_text=_was_calibrated_on(source, rows))


def compare(ours: Predictions, theirs: Predictions, rows: list[torch.Tensor]) -> Evaluation:
    blocks = []
    for row, mine, other in zip(rows, ours.hidden, theirs.hidden, strict=True):
        parts = (part.split(BLOCK) for part in (mine[:-1], other[:-1], row[1:]))
        for states, reference_states, targets in zip(*parts, strict=True):
            logits = ours.model.logits(states), theirs.model.logits(reference_states)
            blocks.append(_block_sums(*logits, targets))
    sums = torch.stack(blocks)
    count = int(sums[:, 0].sum())
    _, divergence, agreement, loss, reference_loss = (sums.sum(0) / count).tolist()
    if not all(mean < _LARGEST_LOSS for mean in (divergence, loss, reference_loss)):
        raise LagunaError("a model's head gives NaN or infinity, or logits too large to compare")
    error = standard_error(sums[:, 1], sums[:, 0]) if len(sums) > 1 else None
    return Evaluation(count, divergence, agreement, math.exp(loss), math.exp(reference_loss), error)


def standard_error(sums: torch.Tensor, weights: torch.Tensor) -> float:
    """Of `sums.sum() / weights.sum()`, where each has an entry for each of two or more blocks."""
    spread = (sums - sums.sum() / weights.sum() * weights).norm() / weights.sum()
    return float(spread) * math.sqrt(len(sums) / (len(sums) - 1))


def _was_calibrated_on(source: Source, rows: list[torch.Tensor]) -> bool:
    if not isinstance(source, HybridSource):
        return False
    record = source.checkpoint.layout.calibration
    return isinstance(record, dict) and is_calibration_text(record, rows)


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
