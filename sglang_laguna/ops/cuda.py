"""Loads the kernels for a card, and launches them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.encodings import Encoding
from sglang_laguna.ops.int8_reference import MASSIVE_SHARE
from sglang_laguna.ops.layer import HybridLayer
from sglang_laguna.ops.options import MoeOptions, Padding
from sglang_laguna.ops.schedule import Problem, Schedule, choose_schedule
from sglang_laguna.ops.settings import wants_int8, wants_int8_kernels, wants_portable
from sglang_laguna.ops.toolkit import check_arch


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    shared_bytes: int  # of one multiprocessor
    is_hopper: bool


@dataclass(frozen=True)
class Kernels:
    """The library for one card and one set of encodings."""

    module: Any
    card: Card
    encodings: frozenset[Encoding]
    has_int8: bool
    guard_bytes: int = 0  # between the workspace's buffers, for tests

    @property
    def uses_hopper(self) -> bool:
        return not wants_portable() and self.card.is_hopper

    def schedule(
        self, layer: HybridLayer, rows: int, top_k: int, options: MoeOptions, padded: bool = False
    ) -> Schedule:
        return schedule_for(layer, rows, top_k, options, self.uses_hopper, padded)

    def workspace_bytes(self, layer: HybridLayer, schedule: Schedule, rows: int, top_k: int) -> int:
        """Enough for up to this many rows on this schedule."""
        return self.module.workspace_bytes(layer.kernel_fields, self.fields(schedule), rows, top_k)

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
        padding: Padding | None = None,
    ) -> None:
        """One pass. All tensors are contiguous, and `out` is overwritten."""
        fields = layer.kernel_fields, self.fields(schedule), _option_fields(options)
        live = (padding.live_rows, padding.expected_rows) if padding else (None, 0)
        if scratch.device != layer.device or not self.module.run(
            x, weights, ids, out, scratch, *fields, *live, current_stream(x.device)
        ):
            raise LagunaError("This workspace was made for other layers, or for another top_k.")

    def cast(self, values: torch.Tensor, out: torch.Tensor) -> None:
        self.module.cast(values.view(-1), out.view(-1), current_stream(values.device))

    def gather_masked(
        self,
        values: torch.Tensor,
        scales: torch.Tensor | None,
        masked_m: torch.Tensor,
        x: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        padding: Padding,
    ) -> None:
        live = padding.live_rows, padding.expected_rows
        self.module.gather_masked(
            values, scales, masked_m, x, weights, ids, *live, current_stream(x.device)
        )

    def scatter_masked(
        self, total: torch.Tensor, masked_m: torch.Tensor, out: torch.Tensor, padding: Padding
    ) -> None:
        self.module.scatter_masked(
            total, masked_m, out, padding.expected_rows, current_stream(out.device)
        )

    def fields(self, schedule: Schedule) -> Any:
        return _schedule_fields(schedule, self.card, self.guard_bytes)


def schedule_for(
    layer: HybridLayer,
    rows: int,
    top_k: int,
    options: MoeOptions,
    hopper: bool,
    padded: bool = False,
) -> Schedule:
    problem = Problem.of(layer, rows, top_k, options.ep_size, padded)
    return choose_schedule(problem, hopper, options.deterministic, options.int8 or wants_int8())


_loaded: dict[torch.device, list[Kernels]] = {}
_expected: set[Encoding] = set()


def expect_encodings(encodings: Iterable[Encoding]) -> None:
    """Name a whole model's encodings ahead of its layers, so that one library serves them all."""
    _expected.update(encodings)


def kernels_for(layer: HybridLayer, int8: bool = False) -> Kernels:
    """A library that has the layer's encodings, built or loaded if there is none yet."""
    int8 = wants_int8_kernels(layer.encodings, int8)
    libraries = _loaded.setdefault(layer.device, [])
    for kernels in libraries:
        if layer.encodings <= kernels.encodings and kernels.has_int8 >= int8:
            return kernels
    encodings = frozenset(_expected) if layer.encodings <= _expected else layer.encodings
    libraries.append(_load(layer.device, encodings, int8))
    return libraries[-1]


def loaded_kernels(device: torch.device) -> Kernels | None:
    return next(iter(_loaded.get(device, ())), None)


def card_arch(device: torch.device | int) -> int:
    """90 for sm_90. A card that the kernels cannot run on is refused."""
    if torch.version.hip:
        raise LagunaError("ROCm is not supported: the kernels need an NVIDIA GPU.")
    card = torch.cuda.get_device_properties(device)
    arch = 10 * card.major + card.minor
    check_arch(arch, card.name)
    return arch


def load_library(
    device: torch.device, encodings: frozenset[Encoding], int8: bool = False, linears: bool = False
) -> tuple[Any, Card]:
    arch = card_arch(device)

    # Imported here, so that the CPU path works without it.
    import tvm_ffi

    from sglang_laguna.ops import jit

    module = tvm_ffi.load_module(str(jit.library_for(jit.Target(arch, encodings, int8, linears))))
    found = torch.cuda.get_device_properties(device)
    return module, Card(
        found.multi_processor_count, found.shared_memory_per_multiprocessor, arch == jit.HOPPER
    )


def _load(device: torch.device, encodings: frozenset[Encoding], int8: bool) -> Kernels:
    return Kernels(*load_library(device, encodings, int8), encodings, int8)


@lru_cache(maxsize=256)
def _schedule_fields(schedule: Schedule, card: Card, guard_bytes: int) -> Any:
    extras = {"guard_bytes": guard_bytes, "massive_share": MASSIVE_SHARE}
    return as_fields(asdict(schedule) | asdict(card) | extras)


@lru_cache(maxsize=256)
def _option_fields(options: MoeOptions) -> Any:
    fields, activation = asdict(options), options.activation
    up_limit = math.inf if activation.limit is None else activation.limit
    fields["activation"] |= {"gate_limit": activation.gate_limit, "up_limit": up_limit}
    return as_fields(fields)


def as_fields(values: dict[str, Any]) -> Any:
    import tvm_ffi

    return tvm_ffi.convert(values)


def current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
