"""The tail's files: one EXL3 expert each, in one or more slices."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from sglang_laguna.checkpoint.stored import StoredExpert, StoredMatrix, StoredSlice
from sglang_laguna.checkpoint.trellis import MARKER_DTYPES
from sglang_laguna.checkpoint.values import check_values
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.codebooks import MCG
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import ROTATION, TILE, Exl3Matrix
from sglang_laguna.models.spec import PROJECTIONS, ModelSpec
from sglang_laguna.storage.fields import as_integer, as_word, shown, wrong
from sglang_laguna.storage.files import errors_at, save_tensors
from sglang_laguna.storage.tensor_file import StoredTensor, TensorFile, TensorInfo, check_tensor

FIELD_DTYPES = {"trellis": torch.int16, "suh": torch.float16, "svh": torch.float16}
_FORMAT = "exl3-trellis"
_CALIBRATED, _UNCALIBRATED = "routed-real-activations", "uncalibrated"
_SLICE_TENSOR = re.compile(r"(?:gate|up|down)_proj\.rank([0-9]{1,9})\.(.+)")


def tail_path(tail_dir: Path, tier: str, layer: int, expert: int) -> Path:
    return tail_dir / f"{tier.lower()}/layer-{layer:02d}/expert-{expert:03d}.safetensors"


def slice_count(width: int) -> int:
    """How many slices we write: two, as published, where the width allows."""
    return 2 if width % (2 * ROTATION) == 0 else 1


def tensor_name(projection: str, index: int, field: str) -> str:
    return f"{projection}_proj.rank{index}.{field}"


def slice_shapes(projection: str, hidden: int, width: int, bits: int) -> dict[str, tuple[int, ...]]:
    """The shapes of one matrix of a slice that has `width` intermediate channels."""
    inputs, outputs = (width, hidden) if projection == "down" else (hidden, width)
    trellis = inputs // TILE, outputs // TILE, TILE * bits
    return {"trellis": trellis, "suh": (inputs,), "svh": (outputs,)}


@dataclass(frozen=True)
class TailFile:
    """A file whose header is known to be right."""

    expert: StoredExpert
    calibrated: bool

    def check_scales(self) -> None:
        check_values(self.expert)


def open_tail_file(
    path: Path,
    spec: ModelSpec,
    layer: int,
    expert: int,
    bits: int,
    conversion_id: str | None = None,
) -> TailFile:
    """Check that `path` is this expert's file."""
    with errors_at(path), TensorFile(path) as file:
        tensors, metadata = file.header()
        _check_identity(metadata, layer, expert, bits, conversion_id)
        slices = as_integer(metadata.get("tp"), "the metadata's tp", 1, spec.width // ROTATION)
        if spec.width % (slices * ROTATION):
            raise LagunaError(
                f"{slices} slices cannot cut a width of {spec.width} into multiples of {ROTATION}."
            )
        _check_tensors(tensors, spec, bits, slices)
        _check_codebook(file, tensors, slices)

    def matrix(projection: str, index: int) -> StoredMatrix:
        names = (tensor_name(projection, index, field) for field in FIELD_DTYPES)
        stored = tuple(StoredTensor(path, name, tensors[name]) for name in names)
        return StoredMatrix(Trellis(bits), stored)

    stored = tuple(
        StoredSlice(spec.width // slices, tuple(matrix(name, index) for name in PROJECTIONS))
        for index in range(slices)
    )
    return TailFile(stored, metadata["hessian"] == _CALIBRATED)


def write_tail_expert(
    path: Path,
    layer: int,
    expert: int,
    gate: Exl3Matrix,
    up: Exl3Matrix,
    down: Exl3Matrix,
    calibrated: bool = True,
    conversion_id: str | None = None,
) -> str:
    """Each matrix leads with `[slices]`. Returns the file's SHA-256."""
    slices = len(gate.trellis)
    tensors = {}
    for projection, matrix in zip(PROJECTIONS, (gate, up, down), strict=True):
        for index in range(slices):
            for field in FIELD_DTYPES:
                # Copies, since safetensors refuses shared memory and callers may share a `suh`.
                tensor = getattr(matrix, field)[index].to("cpu", copy=True)
                tensors[tensor_name(projection, index, field)] = tensor
            marker = torch.tensor(MCG.multiplier - 2**32, dtype=torch.int32)
            tensors[tensor_name(projection, index, "mcg")] = marker
    metadata = {
        "format": _FORMAT,
        "bits": f"{gate.bits:g}",
        "tp": str(slices),
        "layer": str(layer),
        "expert": str(expert),
        "mcg_multiplier": hex(MCG.multiplier),
        "hessian": _CALIBRATED if calibrated else _UNCALIBRATED,
    }
    if conversion_id is not None:
        metadata["conversion_id"] = conversion_id
    return save_tensors(path, tensors, metadata)


def _check_codebook(file: TensorFile, tensors: dict[str, TensorInfo], slices: int) -> None:
    names = (tensor_name(name, index, "mcg") for name in PROJECTIONS for index in range(slices))
    low_words = {name: np.empty(1, "<u4") for name in names}
    file.read_into((tensors[name].offset, word) for name, word in low_words.items())
    for name, low_word in low_words.items():
        if low_word[0] != MCG.multiplier:
            raise LagunaError(
                f"{name} names an unknown codebook, {low_word[0]:#x}; "
                f"only mcg ({MCG.multiplier:#x}) is supported."
            )


def _check_identity(
    metadata: dict[str, object], layer: int, expert: int, bits: int, conversion_id: str | None
) -> None:
    if metadata.get("format") != _FORMAT:
        raise wrong("the metadata's format", metadata.get("format"), _FORMAT)
    if as_word(multiplier := metadata.get("mcg_multiplier")) != hex(MCG.multiplier):
        raise LagunaError(
            f"the metadata's mcg_multiplier is {shown(multiplier)}; "
            f"only the mcg codebook ({MCG.multiplier:#x}) is supported."
        )
    found_layer, found_expert = (
        as_integer(metadata.get(key), f"the metadata's {key}", 0, 1 << 30)
        for key in ("layer", "expert")
    )
    if (found_layer, found_expert) != (layer, expert):
        raise LagunaError(
            f"the file holds expert {found_expert} of layer {found_layer}, "
            f"not expert {expert} of layer {layer}."
        )
    if metadata.get("bits") != str(bits):
        raise wrong("the metadata's bits", metadata.get("bits"), f"{bits}, as in the tier map")
    if metadata.get("hessian") not in (_CALIBRATED, _UNCALIBRATED):
        expected = f"{_CALIBRATED} or {_UNCALIBRATED}"
        raise wrong("the metadata's hessian", metadata.get("hessian"), expected)
    if conversion_id is not None and metadata.get("conversion_id") != conversion_id:
        raise LagunaError("the file comes from another conversion than the tier map.")


def _check_tensors(tensors: dict[str, TensorInfo], spec: ModelSpec, bits: int, slices: int) -> None:
    for name in tensors:
        if match := _SLICE_TENSOR.fullmatch(name):
            if match[2] == "mul1":
                raise LagunaError(f"{name} names the mul1 codebook; only mcg is supported.")
            if match[2] == "bias":
                raise LagunaError(f"{name} is an expert bias, which is not supported.")
            if match[2] not in (*FIELD_DTYPES, "mcg"):
                raise LagunaError(f"{shown(name)} is not part of an EXL3 matrix.")
            if int(match[1]) >= slices:
                raise LagunaError(f"{shown(name)} lies beyond the metadata's {slices} slices.")
    for projection in PROJECTIONS:
        shapes = slice_shapes(projection, spec.hidden, spec.width // slices, bits)
        for index in range(slices):
            for field, dtype in FIELD_DTYPES.items():
                name = tensor_name(projection, index, field)
                if name not in tensors:
                    raise LagunaError(f"the tensor {name} is missing.")
                check_tensor(name, tensors[name], dtype, shapes[field])
            name = tensor_name(projection, index, "mcg")
            marker = tensors.get(name)
            if marker is None:
                raise LagunaError(
                    f"the tensor {name} is missing, which means the 3inst codebook; "
                    "only mcg is supported."
                )
            if marker.dtype not in MARKER_DTYPES or math.prod(marker.shape) != 1:
                raise LagunaError(f"{name} must be one 32-bit or 64-bit integer.")
