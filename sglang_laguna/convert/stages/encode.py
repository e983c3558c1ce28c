"""Stage 3: encode a layer's tail experts from its work folder alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from sglang_laguna.checkpoint.layouts.published.tail import (
    open_tail_file,
    slice_count,
    tail_path,
    write_tail_expert,
)
from sglang_laguna.convert.quantizers.hessian import plain_hessians, routed_hessians
from sglang_laguna.convert.quantizers.trellis import Encoded, Encoder, Task, batch_size, error_limit
from sglang_laguna.convert.sources.expert import DenseExpert, StoredExpert
from sglang_laguna.convert.work.folder import RoutedInputs, Work
from sglang_laguna.errors import LagunaError

_SEEDS_A_LAYER = 1 << 16


def pending_experts(work: Work, tail_dir: Path, layer: int) -> list[int]:
    tier = work.plan().map_tier
    tail = work.layer(layer).split().tail
    return [expert for expert in tail if not tail_path(tail_dir, tier, layer, expert).exists()]


def check_written(work: Work, tail_dir: Path, layer: int) -> None:
    """Refuse a tail file that is damaged, or that was copied in from another conversion."""
    settings, spec = work.plan(), work.spec()
    identity = work.conversion_id()
    for expert in work.layer(layer).split().tail:
        if (path := tail_path(tail_dir, settings.map_tier, layer, expert)).exists():
            try:
                open_tail_file(path, spec, layer, expert, settings.bits, identity).check_scales()
            except LagunaError as error:
                raise LagunaError(f"{error} Delete it, and it will be encoded again.") from None


def encode_layer(
    encoder: Encoder,
    work: Work,
    tail_dir: Path,
    layer: int,
    on_expert: Callable[[], object],
    accept_errors: bool = False,
) -> list[str]:
    """Write the tail files that the layer lacks, each as soon as its batch is done.

    Returns the experts, with their errors, that were written only because of `accept_errors`.
    """
    pending = pending_experts(work, tail_dir, layer)
    if not pending:
        return []
    settings, files = work.plan(), work.layer(layer)
    identity = work.conversion_id()
    weights, uncalibrated = files.tail_weights(), files.split().uncalibrated
    chosen = {expert: weights[expert] for expert in pending}
    limit, accepted, failures = error_limit(settings.bits), [], []
    results = encode_experts(encoder, layer, chosen, files.inputs(), uncalibrated, settings.bits)
    for expert, result in results:
        if result.error <= limit or (accept_errors and math.isfinite(result.error)):
            write_tail_expert(
                tail_path(tail_dir, settings.map_tier, layer, expert),
                layer,
                expert,
                result.gate,
                result.up,
                result.down,
                calibrated=expert not in uncalibrated,
                conversion_id=identity,
            )
            if result.error > limit:
                accepted.append(f"{expert} ({result.error:.2f})")
        else:
            failures.append(f"{expert} ({result.error:.2f})")
        on_expert()
    if failures:
        raise LagunaError(
            f"in layer {layer}, these experts decode with a relative error above {limit:g} and "
            f"were not written: {', '.join(failures)}; add --accept-errors to keep those that are "
            f"finite, or convert into a new folder with --hot-layers {layer}"
        )
    return accepted


def encode_experts(
    encoder: Encoder,
    layer: int,
    experts: dict[int, StoredExpert],
    inputs: RoutedInputs,
    uncalibrated: Sequence[int],
    bits: int,
) -> Iterator[tuple[int, Encoded]]:
    inputs = inputs.to(encoder.device)

    def task(expert: int) -> Task:
        dense = DenseExpert.of(experts[expert], encoder.device)
        seed = layer * _SEEDS_A_LAYER + expert
        if expert in uncalibrated:
            return Task(dense, plain_hessians(dense), seed)
        row, choice = torch.nonzero(inputs.ids == expert, as_tuple=True)
        return Task(dense, routed_hessians(dense, inputs.x[row], inputs.weights[row, choice]), seed)

    ids = list(experts)
    width, hidden = DenseExpert.of(experts[ids[0]], encoder.device).gate.shape
    size = batch_size(hidden, width)
    for start in range(0, len(ids), size):
        batch = ids[start : start + size]
        encoded = encoder.encode([task(expert) for expert in batch], bits, slice_count(width))
        yield from zip(batch, encoded, strict=True)
