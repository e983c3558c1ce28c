"""Following stored tensors through a loader, to learn which of them reach the model.

SGLang's loaders rename, cut, cast and join tensors, hold them back, and copy them on other
threads. So each tensor carries its record with it, and passes it on to whatever is made of it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sglang_laguna.backend.symbolic import SymbolicWeight

# These write their later arguments into the first.
_WRITES = {"copy_", "fill_", "__setitem__"}
_READS = {"item", "tolist", "__float__", "__int__"}
_CODES = (torch.float8_e4m3fn, torch.float8_e5m2)

Place = tuple[torch.device | None, int]


def place_of(tensor: torch.Tensor) -> Place:
    """Equal for a tensor and its views, for as long as it lives."""
    if isinstance(tensor, SymbolicWeight):
        return None, tensor.identity
    return tensor.device, tensor.untyped_storage().data_ptr()


class Write(NamedTuple):
    """One copy into a tensor. The same cut, copied there again, is the same write."""

    place: Place
    traces: frozenset[Trace]
    start: int  # of the cut
    nbytes: int


class Trace:
    """What became of one stored tensor. It does not keep the tensor alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self.is_used = False
        self.writes: list[Write] = []
        # By axis, the channels of the cuts that were used.
        self.taken: Counter[int] = Counter()
        # Its 8-bit codes were copied into a wider type, without any scale.
        self.is_widened = False
        self._layout = tensor.untyped_storage().data_ptr(), tensor.stride()

    def record(self, source: torch.Tensor, destination: torch.Tensor | None = None) -> None:
        self.is_used = True
        if destination is not None and source.dtype in _CODES:
            self.is_widened |= destination.is_floating_point() and destination.element_size() > 1
        if (source.untyped_storage().data_ptr(), source.stride()) == self._layout:
            sizes = enumerate(zip(source.shape, self.shape, strict=True))
            self.taken.update({axis: part for axis, (part, whole) in sizes if part < whole})


class Traced(torch.Tensor):
    """Stands for `plain`, which was made of the stored tensors that `traces` describe."""

    plain: torch.Tensor
    traces: frozenset[Trace]

    @classmethod
    def of(cls, plain: torch.Tensor, traces: frozenset[Trace]) -> torch.Tensor:
        traced = plain.as_subclass(cls)
        traced.plain, traced.traces = plain, traces
        return traced

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        sources: list[Traced] = []

        def unwrap(tensor: Traced) -> torch.Tensor:
            sources.append(tensor)
            return tensor.plain

        options = {key: _mapped(value, cls, unwrap) for key, value in (kwargs or {}).items()}
        result = func(*_mapped(args, cls, unwrap), **options)
        traces = frozenset().union(*(source.traces for source in sources))
        name = getattr(func, "__name__", "")
        # Such as a packed linear's weight, which keeps the 16-bit parts that it is joined with.
        is_kept = isinstance(result, torch.Tensor) and type(result) is not torch.Tensor
        if name in _WRITES and isinstance(args[0], cls):
            args[0].traces = traces
        elif name in _WRITES or name in _READS or is_kept:
            for source in sources:
                for trace in source.traces:
                    trace.record(source.plain, args[0] if name in _WRITES else None)
            if name == "copy_":
                start = int(sources[0].plain.storage_offset())
                size = args[0].numel() * args[0].element_size()
                write = Write(place_of(args[0]), traces, start, size)
                for trace in traces:
                    trace.writes.append(write)
            return result
        return _mapped(result, torch.Tensor, lambda tensor: cls.of(tensor, traces))


def release_kept(model: torch.nn.Module) -> None:
    """A loader may keep a stored tensor as an attribute, as EAGLE3's does its token map."""
    for module in model.modules():
        for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
            if type(value) is Traced:
                setattr(module, name, value.plain)
                for trace in value.traces:
                    trace.is_used = True


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Several times as fast as torch's `tree_map`: a loader makes many calls for each expert."""
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, kind, change) for item in value)
    return change(value) if type(value) is kind else value
