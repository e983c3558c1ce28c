"""Noticing a weight that the checkpoint lacks: SGLang would serve whatever lay in its memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.dense_sizes import is_in_vision_tower

# An MTP model gets these from its target, later.
_BORROWED = ("embed_tokens.weight", "head.weight")
_OTHER_MODALITIES = re.compile("vis(ual|ion)|audio|speech|projector|merge|aligner")
# Larger ones are n-gram tables, which may be mapped from a file that outlives the server.
_LARGEST = 1 << 31


@contextmanager
def requiring_every_weight(
    model: torch.nn.Module, checkpoint: Checkpoint, mtp: bool
) -> Iterator[None]:
    if mtp and not any(map(checkpoint.spec.is_draft, checkpoint.tensors.names)):
        raise LagunaError(
            f"{checkpoint.model_dir} has no MTP layer, which many packs leave out: "
            "remove --speculative-algorithm, or give --speculative-draft-model-path."
        )
    # A quantized layer that was handed a decoded trellis shows by its missing scales.
    suffixes = (
        ("weight", "weight_scale", "weight_scale_inv") if checkpoint.layout.dense else "weight"
    )

    # A tower may load itself from other files, or have norms that no checkpoint fills.
    decodes_tower = any(map(is_in_vision_tower, checkpoint.layout.dense))

    def is_watched(name: str, weight: torch.Tensor) -> bool:
        if not name.endswith(suffixes) or (mtp and name.endswith(_BORROWED)):
            return False
        if _OTHER_MODALITIES.search(name):
            return decodes_tower and is_in_vision_tower(name) and weight.dim() == 2
        return 0 < weight.numel() < _LARGEST

    def watched() -> Iterator[tuple[str, torch.Tensor]]:
        for name, weight in model.named_parameters():
            if (
                weight.is_floating_point()
                and weight.element_size() > 1
                and is_watched(name, weight)
            ):
                yield name, weight.data

    for _, weight in watched():
        weight.fill_(torch.nan)
    yield
    for name, weight in watched():
        if weight.max().isnan():  # `max` passes a NaN on, and needs no second tensor
            raise LagunaError(
                f"{checkpoint.model_dir} lacks a tensor of {name}, or holds NaN in it: "
                "download or convert the checkpoint again."
            )
