"""Noticing a weight that the checkpoint lacks: SGLang would serve whatever lay in its memory."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from sglang_laguna.backend import NAME
from sglang_laguna.backend.misfilled import Filling
from sglang_laguna.backend.unread import NamedTensor, Reading, is_on_other_stage
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.inventory import ZERO_BIAS_NOTE, has_zero_router_bias, listed
from sglang_laguna.models.needless import is_borrowed, is_draft_vector, is_in_tower, is_preset
from sglang_laguna.storage.files import errors_at

logger = logging.getLogger(__name__)

# What a loader raises for a tensor whose name or shape it does not expect.
_STUMBLES = (LookupError, AssertionError, AttributeError, TypeError, ValueError, RuntimeError)
_TEXT_ONLY = """--json-model-override-args '{"language_model_only": true}'"""
_SAMPLE = 16  # values


@contextmanager
def requiring_every_weight(
    model: torch.nn.Module,
    weights: Iterable[NamedTensor],
    checkpoint: Checkpoint,
    runner: Any,
    mtp: bool,
) -> Iterator[Reading]:
    """Gives the weights for the model's loader. It must fill each parameter, and use each one."""
    spec, names = checkpoint.spec, checkpoint.tensors.names
    if mtp and not any(map(spec.is_draft, names)):
        raise LagunaError(
            f"{checkpoint.model_dir} has no MTP layer, which many packs leave out: "
            "remove --speculative-algorithm, or give --speculative-draft-model-path."
        )

    def is_watched(name: str) -> bool:
        if is_preset(spec, name) or (is_in_tower(name) and not runner.model_config.is_multimodal):
            return False
        return not (is_borrowed(name) if mtp else is_on_other_stage(name))

    watched = {name for name, _ in _loadable(model) if is_watched(name)}
    known = {name for name, _ in model.named_parameters()}
    for name, values in _loadable(model):
        if name in watched:
            values.fill_(_mark(values))
    if has_zero_router_bias(spec, names):
        logger.warning("%s: %s: %s", NAME, checkpoint.model_dir, ZERO_BIAS_NOTE)
        for name, bias in model.named_parameters():
            if name.endswith(spec.family.router_biases):
                bias.data.zero_()

    if not any(name.endswith("input_scale") for name in known):  # Qwen3-Next's loader would raise
        weights = (item for item in weights if not item[0].endswith(".input_scale"))
    reading, filling = Reading(weights, spec, mtp), Filling(model, spec)
    with _naming_the_tensor(reading, checkpoint):
        yield reading
    # A loader may join parameters into a new one, and the marks with them.
    unfilled = [
        name
        for name, values in _loadable(model)
        if (name in watched or (name not in known and is_watched(name))) and _is_marked(values)
    ]
    if unfilled:
        raise _lacking(checkpoint, unfilled, reading.unexplained())
    with errors_at(checkpoint.model_dir):
        reading.check()
        filling.check(reading.traces)


@contextmanager
def requiring_draft_weights(model: torch.nn.Module, draft_path: str) -> Iterator[None]:
    """For a draft from another checkpoint, of whose class no family's rules speak.

    Some of its vectors may have defaults, but no class has one for a matrix.
    """
    needed = {
        name
        for name, parameter in model.named_parameters()
        if is_draft_vector(name) or (name.endswith((".weight", "_weight")) and parameter.dim() > 1)
        if not (is_borrowed(name) or is_in_tower(name))
    }

    def watched() -> Iterator[tuple[str, torch.Tensor]]:
        return (it for it in _loadable(model) if it[0] in needed and it[1].is_floating_point())

    for _, values in watched():
        values.fill_(_mark(values))
    yield
    if unfilled := [name for name, values in watched() if _is_marked(values)]:
        raise LagunaError(
            f"the draft {draft_path} lacks a tensor of {listed(unfilled)}, or holds NaN in it: "
            "download it again, and check that --speculative-algorithm suits it."
        )


def _loadable(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Of each parameter that a checkpoint can fill, the values that it must fill."""
    for name, parameter in model.named_parameters():
        values, (path, _, leaf) = parameter.data, name.rpartition(".")
        module = model.get_submodule(path)
        if type(values) is not torch.Tensor or values.is_meta or not values.numel():
            continue  # a packed linear checks its own parts
        if "input_scale" in leaf and hasattr(module, leaf.replace("input_scale", "weight_scale_2")):
            continue  # ModelOpt's NVFP4 has none where only the weights are quantized
        if isinstance(module, FusedMoE):
            if not hasattr(parameter, "weight_loader"):
                continue  # the method derives it
            # These stacks may be padded. That each expert has each tensor was checked by name.
            values = values[0, 0, :_SAMPLE] if values.dim() == 3 else values
        yield name, values.view(torch.uint8) if values.element_size() == 1 else values


def _mark(values: torch.Tensor) -> float:
    """Among bytes, the largest is also the NaN of every 8-bit float."""
    return torch.nan if values.is_floating_point() else torch.iinfo(values.dtype).max


def _is_marked(values: torch.Tensor) -> bool:
    if values.is_floating_point():
        return bool(values.max().isnan())  # `max` passes a NaN on, and needs no second tensor
    # Packed codes may equal the mark here and there, but not along a whole row.
    return bool(values.amin(-1).max() == _mark(values))


@contextmanager
def _naming_the_tensor(reading: Reading, checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except _STUMBLES as error:
        # A loader that copies on other threads raises only at the end.
        suspects = [reading.in_hand] if reading.in_hand else reading.unexplained()
        what = listed(suspects) or "its tensors"
        raise LagunaError(
            f"{checkpoint.model_dir}: SGLang's model could not take {what} "
            f"({error!r}): check that config.json belongs to these weights."
        ) from error


def _lacking(checkpoint: Checkpoint, parameters: list[str], unread: list[str]) -> LagunaError:
    remedy = "download or convert the checkpoint again"
    if all(map(is_in_tower, parameters)):
        remedy += f", or serve text alone with {_TEXT_ONLY}"
    instead = f" Nothing read its {listed(unread)}." if unread else ""
    return LagunaError(
        f"{checkpoint.model_dir} lacks a tensor of {listed(parameters)}, or holds NaN in it: "
        f"{remedy}.{instead}"
    )
