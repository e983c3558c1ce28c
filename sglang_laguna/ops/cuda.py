"""Loads the kernels for a card, and launches them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import Encoding
from sglang_laguna.ops.layer import HybridLayer
from sglang_laguna.ops.options import MoeOptions
from sglang_laguna.ops.schedule import Problem, Schedule, choose_schedule

PORTABLE_SETTING = "LAGUNA_HYBRID_PORTABLE"
_DTYPES = (torch.bfloat16, torch.float16)
_DEFAULT_BITS = 3


@dataclass(frozen=True)
class Kernels:
    """The library for one card, tail bit width and dtype."""

    module: Any
    multiprocessors: int
    has_hopper: bool

    @property
    def uses_hopper(self) -> bool:
        setting = os.environ.get(PORTABLE_SETTING, "").lower()
        if setting not in ("", "0", "false", "1", "true"):
            raise LagunaError(f"{PORTABLE_SETTING} must be 0 or 1, not {setting!r}.")
        return self.has_hopper and setting not in ("1", "true")

    def schedule(self, layer: HybridLayer, ids: torch.Tensor, options: MoeOptions) -> Schedule:
        return choose_schedule(
            Problem.of(layer, *ids.shape), self.uses_hopper, options.deterministic
        )

    def run(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        out: torch.Tensor,
        layer: HybridLayer,
        options: MoeOptions,
        schedule: Schedule,
        scratch: torch.Tensor,
    ) -> None:
        """One pass. All tensors are contiguous, and `out` is overwritten."""
        if scratch.device != layer.device or scratch.nbytes < schedule.nbytes:
            raise LagunaError("This workspace was made for other layers, or for another top_k.")
        tiers = [
            [] if isinstance(tier, tuple) else tier.tensors for tier in (layer.hot, layer.tail)
        ]
        limit = math.inf if options.swiglu_limit is None else options.swiglu_limit
        self.module.run(
            *(x, weights, ids, out),
            *(*tiers, layer.num_experts, layer.width, layer.slices),
            *(float(limit), float(options.routed_scale), options.weight_on_input),
            *(int(schedule.method), schedule.tile_rows),
            *(schedule.chunk_routes, schedule.window_blocks, scratch, schedule.offsets),
            *(self.multiprocessors, _stream(x.device)),
        )

    def cast(self, values: torch.Tensor, out: torch.Tensor) -> None:
        self.module.cast(values, out, _stream(values.device))


_loaded: dict[tuple[torch.device, torch.dtype], dict[int, Kernels]] = {}


_expected: set[Encoding] = set()


def expect_encodings(encodings: Iterable[Encoding]) -> None:
    """Name a whole model's encodings ahead of its layers, so that one library serves them all."""
    _expected.update(encodings)


def kernels_for(device: torch.device, dtype: torch.dtype, bits: int | None) -> Kernels:
    """Build or load the kernels. With no tail to decode, any bit width's will do."""
    by_bits = _loaded.setdefault((device, dtype), {})
    bits = bits or next(iter(by_bits), _DEFAULT_BITS)
    if bits not in by_bits:
        by_bits[bits] = _load(device, dtype, bits)
    return by_bits[bits]


def loaded_kernels(device: torch.device, dtype: torch.dtype) -> Kernels | None:
    return next(iter(_loaded.get((device, dtype), {}).values()), None)


def _load(device: torch.device, dtype: torch.dtype, bits: int) -> Kernels:
    if torch.version.hip:
        raise LagunaError("ROCm is not supported: the kernels need an NVIDIA GPU.")
    if dtype not in _DTYPES:
        raise LagunaError(f"On a GPU the activations must be bfloat16 or float16, not {dtype}.")
    card = torch.cuda.get_device_properties(device)
    arch = 10 * card.major + card.minor
    if arch < 80:
        raise LagunaError(f"{card.name} is sm_{arch}, and the kernels need sm_80 or later.")

    # Imported here, so that the CPU path works without it.
    import tvm_ffi

    from sglang_laguna.ops import jit

    library = jit.library_for(jit.Target(arch, bits, dtype == torch.bfloat16))
    module = tvm_ffi.load_module(str(library))
    return Kernels(module, card.multi_processor_count, arch == jit.HOPPER)


def _stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
