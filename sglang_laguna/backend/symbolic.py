"""Weights without storage, from which we learn what SGLang's loader does with each matrix.

Every model class renames, fuses and cuts its weights in its own way, but only by slicing, joining
and copying. So the loader is given a `SymbolicWeight` for each trellis, and a packed module has
one as its parameter. Afterwards that one knows which block of which matrix belongs where.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, combinations
from typing import Any, NamedTuple, Protocol

import torch

from sglang_laguna.environment import LINEARS_SETTING
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.linear import (
    LinearPart,
    LinearWeights,
    PlainPart,
    as_slice,
    plain_linear,
)

aten = torch.ops.aten


class WeightSource(Protocol):
    def read(self, dtype: torch.dtype) -> LinearWeights: ...

    def decode(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor: ...


@dataclass(frozen=True, eq=False)
class PlainSource:
    weight: torch.Tensor

    def read(self, dtype: torch.dtype) -> LinearWeights:
        return plain_linear(self.weight.to(dtype))

    def decode(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        return self.weight.to(device, dtype)


class Area(NamedTuple):
    rows: range
    columns: range

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def slices(self) -> tuple[slice, slice]:
        return as_slice(self.rows), as_slice(self.columns)

    def moved(self, rows: int, columns: int) -> Area:
        sides = zip(self, (rows, columns), strict=True)
        return Area(*(range(side.start + by, side.stop + by) for side, by in sides))

    def overlap(self, other: Area) -> Area:
        sides = zip(self, other, strict=True)
        return Area(*(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in sides))


@dataclass(frozen=True)
class Block:
    area: Area
    source: WeightSource | None  # `None` for zeros
    origin: tuple[int, int] = (0, 0)  # where the source's first row and column would lie

    @property
    def source_area(self) -> Area:
        return self.area.moved(-self.origin[0], -self.origin[1])

    def moved(self, rows: int, columns: int) -> Block:
        origin = self.origin[0] + rows, self.origin[1] + columns
        return Block(self.area.moved(rows, columns), self.source, origin)


class SymbolicWeight(torch.Tensor):
    """A window on a list of blocks, which its views share."""

    label: str  # for messages
    window: Area
    is_parameter: bool  # or a view of one; it has no values to give
    _blocks: list[Block]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any,
        label: str,
        window: Area,
        blocks: list[Block],
        dtype: torch.dtype,
        device: torch.device,
        is_parameter: bool = False,
    ) -> SymbolicWeight:
        shape = tuple(map(len, window))
        self: SymbolicWeight = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.__dict__.update(label=label, window=window, _blocks=blocks, is_parameter=is_parameter)
        return self

    def __repr__(self, **options: Any) -> str:  # type: ignore[override, unused-ignore]
        return f"SymbolicWeight({self.label}, {list(self.shape)})"

    @property
    def identity(self) -> int:
        """Its views have the same."""
        return id(self._blocks)

    @property
    def blocks(self) -> list[Block]:
        """Those in the window, counted from its corner."""
        rows, columns = self.window
        seen: list[Block] = []
        for block in self._blocks:
            if (area := block.area.overlap(self.window)).size:
                # A later copy overwrites an earlier one.
                seen = [it for it in seen if it.area.overlap(area) != it.area]
                seen.append(replace(block, area=area))
        return [block.moved(-rows.start, -columns.start) for block in seen]

    @property
    def is_whole(self) -> bool:
        """Whether every element was given once."""
        areas = [block.area for block in self.blocks]
        overlaps = any(first.overlap(second).size for first, second in combinations(areas, 2))
        return not overlaps and sum(area.size for area in areas) == self.numel()

    def decode(self, dtype: torch.dtype) -> torch.Tensor:
        weight = torch.zeros(self.shape, dtype=dtype, device=self.device)
        for block in self.blocks:
            if block.source:
                whole = block.source.decode(self.device, dtype)
                weight[block.area.slices] = whole[block.source_area.slices]
        return weight

    def linear_weights(self, dtype: torch.dtype) -> LinearWeights:
        """`dtype` is for the parts that are no trellises."""
        blocks = sorted(self.blocks, key=lambda block: block.area.rows.start)
        read = {source: source.read(dtype) for source in {it.source for it in blocks} if source}
        parts = (
            part.moved(block.area.rows.start, block.area.columns.start)
            for block in blocks
            if block.source
            for part in read[block.source].cut(*block.source_area).parts
        )
        return LinearWeights(self.shape[0], self.shape[1], _with_plain_parts_joined(parts))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = _RULES[op](*args, **kwargs) if op in _RULES else op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result

        def values(weight: SymbolicWeight) -> torch.Tensor:
            if weight.is_parameter:
                raise LagunaError(
                    f"SGLang wants the values of {weight.label} ({op}), which is packed: "
                    f"set {LINEARS_SETTING}=decoded."
                )
            return weight.decode(weight.dtype)

        args, kwargs = torch.utils._pytree.tree_map_only(cls, values, (args, kwargs))
        return op(*args, **kwargs)


def whole(shape: Sequence[int]) -> Area:
    return Area(*map(range, shape))


def _with_plain_parts_joined(parts: Iterable[LinearPart]) -> tuple[LinearPart, ...]:
    """Each takes a launch of its own."""
    joined: list[LinearPart] = []
    for part in parts:
        last = joined[-1] if joined else None
        if (
            isinstance(part, PlainPart)
            and isinstance(last, PlainPart)
            and (last.sources, last.targets.stop) == (part.sources, part.targets.start)
        ):
            weight = torch.cat([last.weight, part.weight.to(last.weight.device)])
            joined[-1] = PlainPart(
                weight, part.sources, range(last.targets.start, part.targets.stop)
            )
        else:
            joined.append(part)
    return tuple(joined)


def _view(weight: SymbolicWeight, window: Area | None = None) -> SymbolicWeight:
    window = weight.window if window is None else window
    return SymbolicWeight(
        weight.label, window, weight._blocks, weight.dtype, weight.device, weight.is_parameter
    )


def _slice(
    weight: SymbolicWeight,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    sides = list(weight.window)
    sides[dim] = sides[dim][start:end]
    return _view(weight, Area(*sides)) if step == 1 else NotImplemented


def _split(weight: SymbolicWeight, sizes: int | Sequence[int], dim: int = 0) -> list[Any]:
    if isinstance(sizes, int):
        sizes = [sizes] * -(-weight.shape[dim] // sizes)
    ends = zip(accumulate(sizes), sizes, strict=True)
    return [_slice(weight, dim, end - size, end) for end, size in ends]


def _converted(weight: SymbolicWeight, **options: Any) -> Any:
    dtype, device = options.get("dtype") or weight.dtype, options.get("device") or weight.device
    if weight.is_parameter or not (dtype.is_floating_point and dtype.itemsize > 1):
        return NotImplemented
    return SymbolicWeight(weight.label, whole(weight.shape), weight.blocks, dtype, device)


def _zeros_like(weight: SymbolicWeight, **options: Any) -> torch.Tensor:
    return _new_zeros(weight, weight.shape, **options)


def _new_zeros(weight: SymbolicWeight, size: Sequence[int], **options: Any) -> torch.Tensor:
    return torch.zeros(size, dtype=options.get("dtype") or weight.dtype, device=weight.device)


def _blocks_of(tensor: torch.Tensor) -> list[Block]:
    if isinstance(tensor, SymbolicWeight):
        return tensor.blocks
    return [Block(whole(tensor.shape), PlainSource(tensor))] if tensor.numel() else []


def _has_values(tensor: torch.Tensor) -> bool:
    """Codes of another quantization are not values: they would need their scales."""
    is_wide = tensor.is_floating_point() and tensor.element_size() > 1
    return tensor.dim() == 2 and (is_wide or not tensor.numel())


def _cat(tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    dim %= 2
    if not all(map(_has_values, tensors)) or len({it.shape[1 - dim] for it in tensors}) > 1:
        return NotImplemented
    first = next(it for it in tensors if isinstance(it, SymbolicWeight))
    shape, blocks = list(first.shape), []
    shape[dim] = 0
    for tensor in tensors:
        corner = (0, shape[1]) if dim else (shape[0], 0)
        blocks += [block.moved(*corner) for block in _blocks_of(tensor)]
        shape[dim] += tensor.shape[dim]
    return SymbolicWeight(first.label, whole(shape), blocks, first.dtype, first.device)


def _write(target: SymbolicWeight, blocks: list[Block]) -> SymbolicWeight:
    corner = target.window.rows.start, target.window.columns.start
    # SGLang loads the parts of one module on several threads, so the list is only appended to.
    target._blocks.extend([block.moved(*corner) for block in blocks])
    return target


def _copy(target: torch.Tensor, given: torch.Tensor, non_blocking: bool = False) -> Any:
    if not (isinstance(target, SymbolicWeight) and target.is_parameter):
        return NotImplemented
    if given.shape != target.shape or not _has_values(given):
        raise LagunaError(
            f"{target.label} takes {list(target.shape)} weights of 16 bits or a trellis here, "
            f"but the checkpoint has {given.dtype} {list(given.shape)}."
        )
    return _write(target, _blocks_of(given))


def _fill(target: SymbolicWeight, value: float = 0) -> Any:
    if value or not target.is_parameter:
        return NotImplemented
    return _write(target, [Block(whole(target.shape), None)])


_RULES: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _view,
    aten.alias.default: _view,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.clone.default: _converted,
    aten._to_copy.default: _converted,
    aten.zeros_like.default: _zeros_like,
    aten.new_zeros.default: _new_zeros,
    aten.cat.default: _cat,
    aten.copy_.default: _copy,
    aten.fill_.Scalar: _fill,
    aten.zero_.default: _fill,
}
