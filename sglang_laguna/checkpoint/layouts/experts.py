"""Finding the routed experts among the tensors of ordinary shards."""

from __future__ import annotations

from pathlib import Path

from sglang_laguna.checkpoint.biases import find_biases
from sglang_laguna.checkpoint.float4 import find_float4
from sglang_laguna.checkpoint.stored import (
    StoredExpert,
    StoredSlice,
    matrices_of,
    matrix_shapes,
)
from sglang_laguna.checkpoint.strays import NEEDLESS, refuse_strays
from sglang_laguna.checkpoint.trellis import (
    CODES_SUFFIXES,
    TRELLIS_SUFFIXES,
    find_trellis,
    has_trellis,
    stored_shape,
)
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.experts import padded
from sglang_laguna.models.spec import ExpertTensor, ModelSpec
from sglang_laguna.storage.tensor_folder import TensorFolder


class ExpertFinder:
    def __init__(self, model_dir: Path, tensors: TensorFolder, spec: ModelSpec) -> None:
        self.model_dir, self.tensors, self.spec = model_dir, tensors, spec
        self._shared: dict[tuple[int, str], list[tuple[str, str]]] = {}

    @property
    def shared_names(self) -> set[str]:
        """Those under which the layers found so far may store a vector once for all experts."""
        return {name for vectors in self._shared.values() for pair in vectors for name in pair}

    def refuse_absent(self) -> None:
        """An index may still list trellises' originals, and copies that a bitmap rules out."""
        for name in self.tensors.absent:
            tensor = self.spec.parse(name)
            if not (tensor and (tensor.suffix in NEEDLESS or self._is_superseded(tensor))):
                self.tensors.info(name)  # refuses, naming the tensor or its shard

    def find_layer(self, layer: int, names: list[str]) -> list[StoredExpert]:
        """None of them, if the layer is left to the stock method."""
        spec = self.spec
        has_codes = any(name.rpartition(".")[2] in CODES_SUFFIXES for name in names)
        if not has_codes and not self._find_hot(layer, 0):
            return []
        experts = [self._find_expert(layer, expert) for expert in range(spec.experts_in(layer))]
        if spec.family.biased:
            experts = [self._with_biases(layer, *found) for found in enumerate(experts)]
        refuse_strays(self.tensors, spec, experts, names)
        return experts

    def _with_biases(self, layer: int, number: int, expert: StoredExpert) -> StoredExpert:
        biases = find_biases(self.tensors, self.spec, layer, number)
        return tuple(part._replace(biases=biases) for part in expert)

    def _is_superseded(self, tensor: ExpertTensor) -> bool:
        prefix = self.spec.matrix_name(tensor.layer, tensor.expert, tensor.projection)
        keeps_hot = self._keeps_hot(tensor.layer, tensor.expert)
        if tensor.suffix.rpartition(".")[2] in TRELLIS_SUFFIXES:
            return bool(keeps_hot)
        modules = prefix, f"{prefix}.rank0"
        return not keeps_hot and any(has_trellis(self.tensors, module) for module in modules)

    def _find_expert(self, layer: int, expert: int) -> StoredExpert:
        keeps_hot = self._keeps_hot(layer, expert)
        if keeps_hot and (hot := self._find_hot(layer, expert)):
            return hot
        if tail := self._find_tail(layer, expert):
            if keeps_hot is None:
                self._refuse_two_forms(layer, expert, tail[0].matrices[0].tensors[0].name)
            return tail
        if hot := self._find_hot(layer, expert):
            return hot
        first = self.spec.matrix_name(layer, expert, self.spec.projections[0])
        if weight := self.tensors.get(f"{first}.weight"):
            raise weight.fault(
                "is neither NVFP4 nor MXFP4, but other experts of its layer are 4-bit or trellis; "
                "only a whole layer can be left to SGLang's own method."
            )
        raise LagunaError(f"{self.model_dir}: the tensor '{first}.trellis' is missing.")

    def _keeps_hot(self, layer: int, expert: int) -> bool | None:
        """Which of two forms is meant, if a description says so."""
        return None

    def _refuse_two_forms(self, layer: int, expert: int, trellis: str) -> None:
        """Unless the index has chosen the trellis, either might be a stale copy."""
        listed = self.tensors.listed
        for matrix in matrices_of([self._find_hot(layer, expert)]):
            if matrix.tensors[0].name in listed or trellis not in listed:
                raise matrix.tensors[0].fault(
                    f"is {matrix.encoding}, but its expert is a trellis too, and no "
                    "tier_bitmap.json says which is meant; fetch the whole pack again."
                )

    def _find_tail(self, layer: int, expert: int) -> StoredExpert:
        prefixes = [self.spec.matrix_name(layer, expert, name) for name in self.spec.projections]
        if not any(has_trellis(self.tensors, prefix) for prefix in prefixes):
            return ()
        return (self._find_slice(layer, prefixes, "", self.spec.padded_width),)

    def _find_slice(
        self, layer: int, prefixes: list[str], ending: str, width: int | None = None
    ) -> StoredSlice:
        """`ending` follows each matrix's name. Without a `width`, the slice has its gate's."""
        matrices = tuple(
            find_trellis(self.tensors, prefix + ending, shared)
            for prefix, shared in zip(prefixes, self._shared_vectors(layer, ending), strict=True)
        )
        width = width or stored_shape(matrices[0])[0]
        shapes = matrix_shapes(padded(self.spec.hidden), width, len(matrices))
        for matrix, shape in zip(matrices, shapes, strict=True):
            if (found := stored_shape(matrix)) != shape:
                raise matrix.tensors[0].fault(
                    f"maps {found[1]} channels to {found[0]}, not {shape[1]} to {shape[0]}."
                )
        return StoredSlice(width, matrices)

    def _shared_vectors(self, layer: int, ending: str) -> list[tuple[str, str]]:
        """By projection, the names that a hidden-side vector has if a layer stores it once."""
        if (names := self._shared.get((layer, ending))) is None:
            spec, r7 = self.spec, f"{self.spec.experts_module(layer)}.r7_shared"
            *front, down = (spec.matrix_name(layer, "shared_h", it) for it in spec.projections)
            names = self._shared[layer, ending] = [
                *((f"{name}{ending}.suh", f"{r7}.gate_up_suh") for name in front),
                (f"{down}{ending}.svh", f"{r7}.down_svh"),
            ]
        return names

    def _find_hot(self, layer: int, expert: int) -> StoredExpert:
        spec = self.spec
        prefixes = {name: spec.matrix_name(layer, expert, name) for name in spec.projections}
        found = [find_float4(self.tensors, prefixes[p], spec.matrix_shape(p)) for p in prefixes]
        matrices = tuple(filter(None, found))
        if not matrices:
            return ()
        if len(matrices) < len(found) or len({matrix.encoding for matrix in matrices}) > 1:
            raise (
                matrices[0]
                .tensors[0]
                .fault(f"is {matrices[0].encoding}, but its expert has a matrix that is not.")
            )
        return (StoredSlice(spec.padded_width, matrices),)
