"""Noticing a weight that the checkpoint lacks: SGLang would serve whatever lay in its memory."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from sglang_laguna.backend import NAME
from sglang_laguna.backend.misfilled import Filling
from sglang_laguna.backend.unread import CheckpointRules, NamedTensor, Reading, is_on_other_stage
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.inventory import ZERO_BIAS_NOTE, has_zero_router_bias, listed
from sglang_laguna.models.needless import is_borrowed, is_in_tower, is_preset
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

    marks = Marks(model, is_watched, buffers=spec.family.stored_buffers)
    if has_zero_router_bias(spec, names):
        logger.warning("%s: %s: %s", NAME, checkpoint.model_dir, ZERO_BIAS_NOTE)
        for name, bias in model.named_parameters():
            if name.endswith(spec.family.router_biases):
                bias.data.zero_()

    # Qwen3-Next's loader would raise.
    if not any(name.endswith("input_scale") for name, _ in model.named_parameters()):
        weights = (item for item in weights if not item[0].endswith(".input_scale"))
    reading, filling = Reading(weights, CheckpointRules(spec, mtp)), Filling(model)
    with naming_the_tensor(reading, checkpoint.model_dir):
        yield reading
    if unfilled := marks.left():
        raise _lacking(checkpoint, unfilled, reading.unexplained())
    with errors_at(checkpoint.model_dir):
        reading.check()
        filling.check(reading)


class Marks:
    """Made before a model is loaded. It marks each watched parameter, to see what overwrites it."""

    def __init__(
        self,
        model: torch.nn.Module,
        is_watched: Callable[[str], bool],
        each_expert: bool = False,
        buffers: str | None = None,
    ) -> None:
        """`buffers` is the pattern of those that count as parameters."""
        self._buffers = buffers
        self._model, self._is_watched, self._each_expert = model, is_watched, each_expert
        self._known = {name for name, _ in model.named_parameters()}
        self._marked = {name for name, _ in self._loadable() if is_watched(name)}
        for name, values in self._loadable():
            if name in self._marked:
                values.fill_(_mark(values))

    def left(self) -> list[str]:
        """A loader may join parameters into a new one, and the marks with them."""
        return [
            name
            for name, values in self._loadable()
            if name in self._marked or (name not in self._known and self._is_watched(name))
            if _is_marked(values)
        ]

    def _loadable(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Of each parameter that a checkpoint can fill, the values that it must fill."""
        if pattern := self._buffers:
            yield from (it for it in self._model.named_buffers() if re.search(pattern, it[0]))
        for name, parameter in self._model.named_parameters():
            values, (path, _, leaf) = parameter.data, name.rpartition(".")
            module = self._model.get_submodule(path)
            if type(values) is not torch.Tensor or values.is_meta or not values.numel():
                continue  # a packed linear checks its own parts
            global_scale = leaf.replace("input_scale", "weight_scale_2")
            if "input_scale" in leaf and hasattr(module, global_scale):
                continue  # ModelOpt's NVFP4 has none where only the weights are quantized
            if isinstance(module, FusedMoE):
                if not hasattr(parameter, "weight_loader"):
                    continue  # the method derives it
                values = self._sample(values) if values.dim() == 3 else values
            yield name, values.view(torch.uint8) if values.element_size() == 1 else values

    def _sample(self, stack: torch.Tensor) -> torch.Tensor:
        """Stacks of experts may be padded, but not at the start of their gates or their ups."""
        if not self._each_expert:  # that each has each tensor was checked by name
            return stack[0, 0, :_SAMPLE]
        half = max(1, stack.shape[1] // 2)
        return stack[:, : 2 * half : half, :_SAMPLE]


def _mark(values: torch.Tensor) -> float:
    """Among bytes, the largest is also the NaN of every 8-bit float."""
    return torch.nan if values.is_floating_point() else torch.iinfo(values.dtype).max


def _is_marked(values: torch.Tensor) -> bool:
    if values.is_floating_point():
        return bool(values.max().isnan())  # `max` passes a NaN on, and needs no second tensor
    # Packed codes may equal the mark here and there, but not along a whole row.
    return bool(values.amin(-1).max() == _mark(values))


@contextmanager
def naming_the_tensor(reading: Reading, source: object) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except _STUMBLES as error:
        # A loader that copies on other threads raises only at the end.
        suspects = [reading.in_hand] if reading.in_hand else reading.unexplained()
        what = listed(suspects) or "its tensors"
        raise LagunaError(
            f"{source}: SGLang's model could not take {what} "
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
