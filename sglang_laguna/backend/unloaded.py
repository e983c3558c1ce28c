"""Noticing a weight that the checkpoint lacks: SGLang would serve whatever lay in its memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.errors import LagunaError

# An MTP model gets these from its target, later.
_BORROWED = ("embed_tokens.weight", "head.weight")


@contextmanager
def requiring_every_weight(
    model: torch.nn.Module, checkpoint: Checkpoint, mtp: bool
) -> Iterator[None]:
    # A quantized layer that was handed a decoded trellis shows by its missing scales.
    suffixes = (
        ("weight", "weight_scale", "weight_scale_inv") if checkpoint.layout.dense else "weight"
    )

    def watched() -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in model.named_parameters():
            wide = parameter.is_floating_point() and parameter.element_size() > 1
            borrowed = mtp and name.endswith(_BORROWED)
            if name.endswith(suffixes) and wide and parameter.numel() > 0 and not borrowed:
                yield name, parameter.data

    for _, weight in watched():
        weight.fill_(torch.nan)
    yield
    for name, weight in watched():
        if weight.max().isnan():  # `max` passes a NaN on, and needs no second tensor
            raise LagunaError(
                f"{checkpoint.model_dir} lacks a tensor of {name}, or holds NaN in it: "
                "download or convert the checkpoint again."
            )
