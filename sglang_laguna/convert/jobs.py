"""The unit of encoding: matrices, by their source's module names, that go into one file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from sglang_laguna.convert.sources.expert import Side
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.models.spec import ModelSpec, padded


class Matrix(NamedTuple):
    module: str
    outputs: int
    inputs: int

    @property
    def weights(self) -> int:
        """With padding."""
        return padded(self.outputs) * padded(self.inputs)

    def nbytes(self, bits: float) -> int:
        return int(self.weights * bits) // 8 + 2 * (padded(self.outputs) + padded(self.inputs))


@dataclass(frozen=True)
class Job:
    """A linear layer, or some sides of a routed expert."""

    layer: int  # for the head, the count of layers
    matrices: tuple[Matrix, ...]
    encoding: Trellis
    expert: int | None = None
    sides: tuple[Side, ...] = ()
    calibrated: bool = True

    @property
    def name(self) -> str:
        parents, _, last = zip(*(it.module.rpartition(".") for it in self.matrices), strict=True)
        return self.matrices[0].module if len(last) == 1 else f"{parents[0]}.{'+'.join(last)}"

    @property
    def weights(self) -> int:
        return sum(matrix.weights for matrix in self.matrices)

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes(self.encoding.bits) for matrix in self.matrices)

    def named_as(self, spec: ModelSpec) -> Job:
        """A plan knows only the config, which does not show whether the names have a wrapper."""
        if self.expert is None:
            return self
        return expert_job(spec, self.layer, self.expert, self.sides, self.encoding, self.calibrated)


def expert_job(
    spec: ModelSpec,
    layer: int,
    expert: int,
    sides: tuple[Side, ...],
    encoding: Trellis,
    calibrated: bool = True,
) -> Job:
    matrices = tuple(
        Matrix(spec.matrix_name(layer, expert, projection), *spec.matrix_shape(projection))
        for side in sides
        for projection in side.projections
        if projection in spec.projections
    )
    return Job(layer, matrices, encoding, expert, sides, calibrated)
