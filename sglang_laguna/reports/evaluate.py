"""Comparing two checkpoints' predictions on held-out text, one layer at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from sglang_laguna.checkpoint.description import is_exl3
from sglang_laguna.checkpoint.hybrid import Checkpoint, open_checkpoint
from sglang_laguna.checkpoint.layouts.published.settings import Settings
from sglang_laguna.checkpoint.layouts.published.tier_map import map_name
from sglang_laguna.convert.data.text import default_documents, read_documents
from sglang_laguna.convert.data.tokens import token_rows
from sglang_laguna.convert.devices import compute_device
from sglang_laguna.convert.progress import progress
from sglang_laguna.convert.sources.expert import DenseExpert
from sglang_laguna.convert.sources.routed import RoutedExperts
from sglang_laguna.convert.sources.source import Description, Source
from sglang_laguna.convert.sources.stream import StreamedModel
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.files import user_path
from sglang_laguna.storage.hub import fetch_model, local_folder

_POSITIONS_AT_ONCE = 256


@dataclass(frozen=True)
class Evaluation:
    tokens: int  # the positions that have a next token
    kl_divergence: float  # of the model from the reference, in nats a token
    top1_agreement: float
    perplexity: float
    reference_perplexity: float


def evaluate(model: str, reference: str, text: Path | None, tokens: int) -> Evaluation:
    documents = read_documents(user_path(text)) if text else default_documents(held_out=True)
    (source, hybrid), original = _open(model), Source(fetch_model(reference))
    original.require_every_expert()
    if source.config["vocab_size"] != original.config["vocab_size"]:
        raise LagunaError(f"{model} and {reference} have different vocabularies")
    rows = [row for row in token_rows(original, documents, tokens) if len(row) > 1]
    if not rows:
        raise LagunaError("evaluation needs at least two tokens")
    ours, our_hidden = _run("model", source, hybrid, rows)
    theirs, their_hidden = _run("reference", original, None, rows)
    totals = torch.zeros(4, dtype=torch.float64)
    for row, mine, other in zip(rows, our_hidden, their_hidden, strict=True):
        parts = (part.split(_POSITIONS_AT_ONCE) for part in (mine[:-1], other[:-1], row[1:]))
        for states, reference_states, targets in zip(*parts, strict=True):
            totals += _compare(ours.logits(states), theirs.logits(reference_states), targets)
    count = sum(len(row) - 1 for row in rows)
    divergence, agreement, loss, reference_loss = (totals / count).tolist()
    return Evaluation(count, divergence, agreement, math.exp(loss), math.exp(reference_loss))


def _open(model: str) -> tuple[Source, Checkpoint | None]:
    """A hybrid checkpoint, or a folder with an ordinary one to set beside it."""
    folder = local_folder(model)
    if folder is None or _has_tier_map(folder) or is_exl3(Description(folder).raw_quantization):
        hybrid = open_checkpoint(model)
        return Source(hybrid.model_dir), hybrid
    source = Source(folder)
    source.require_every_expert()
    return source, None


def _has_tier_map(folder: Path) -> bool:
    patterns = ("*/" * depth + map_name("*") for depth in range(3))
    return Settings.from_environment().names_tail or any(any(folder.glob(p)) for p in patterns)


def _run(
    label: str, source: Source, hybrid: Checkpoint | None, rows: list[torch.Tensor]
) -> tuple[StreamedModel, list[torch.Tensor]]:
    model = StreamedModel(source, compute_device())
    hidden = model.embed(rows)
    with progress(label, source.spec.num_layers, "layer") as bar:
        for index in range(source.spec.num_layers):
            experts = _hybrid_experts(hybrid, index, model.device) if hybrid else None
            model.advance(hidden, index, experts)
            del experts  # before the next layer is loaded
            bar.update()
    return model, hidden


def _hybrid_experts(hybrid: Checkpoint, index: int, device: torch.device) -> RoutedExperts | None:
    if index not in hybrid.layers:
        return None
    weights = hybrid.read_layer(index).to(device)
    experts = {
        expert: DenseExpert(*tier.dequantize(slot))
        for tier in weights.groups
        for slot, expert in enumerate(tier.ids)
    }
    return RoutedExperts([experts[expert] for expert in sorted(experts)])


def _compare(logits: torch.Tensor, reference: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The sums over positions of divergence, agreement and the two models' losses."""
    ours, theirs = logits.log_softmax(-1), reference.log_softmax(-1)
    targets = targets.to(logits.device)[:, None]
    terms = (
        (theirs.exp() * (theirs - ours)).sum(-1),
        ours.argmax(-1) == theirs.argmax(-1),
        -ours.gather(1, targets),
        -theirs.gather(1, targets),
    )
    return torch.stack([term.double().sum() for term in terms]).cpu()
