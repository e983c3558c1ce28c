"""The two ways in which checkpoints name and describe NVFP4 weights."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from sglang_laguna.checkpoint.description import (
    is_exl3,
    quantization_config,
    refuse_online_transforms,
)
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.nvfp4 import GROUP, Nvfp4Matrix
from sglang_laguna.storage.fields import as_list, as_object, as_word, shown, wrong
from sglang_laguna.storage.files import errors_at, read_json
from sglang_laguna.storage.tensor_file import TensorInfo, check_tensor, describe

MODELOPT_FILE = "hf_quant_config.json"
_NVFP4_ALGORITHMS = ("nvfp4", "w4a16_nvfp4")
# Global scales beyond these belong to a largest weight above 4e4, or below 3e-21.
_DIVISORS = (1 / 16, 1e24)
_MAX_PATTERNS = 1 << 18


@dataclass(frozen=True)
class Nvfp4Layout:
    """The suffixes of a matrix's tensors."""

    name: str
    codes: str
    scales: str
    global_scale: str
    input_scale: str
    divides: bool  # the global scale is a divisor, not a multiplier

    @property
    def weight_suffixes(self) -> tuple[str, str, str]:
        return self.codes, self.scales, self.global_scale

    def check_layout(
        self, prefix: str, suffix: str, found: TensorInfo | torch.Tensor, shape: tuple[int, int]
    ) -> None:
        """Refuse a tensor that cannot be part of an NVFP4 matrix of `shape`, `(out, in)`."""
        name, (outputs, inputs) = f"{prefix}.{suffix}", shape
        if suffix == "weight" and found.dtype.is_floating_point:
            raise LagunaError(
                f"{name} is not NVFP4; list its layer in the tier map's kept_layers, "
                "or use the base that the tail was made for."
            )
        if suffix == self.codes:
            check_tensor(name, found, torch.uint8, (outputs, inputs // 2))
        elif suffix == self.scales:
            check_tensor(name, found, torch.float8_e4m3fn, (outputs, inputs // GROUP))
        elif suffix == self.global_scale:
            if not found.dtype.is_floating_point or math.prod(found.shape) != 1:
                layout = describe(found.dtype, tuple(found.shape))
                raise LagunaError(f"{name} is {layout}, but must be one floating-point number.")
        elif suffix not in (self.input_scale, "weight_shape"):
            raise LagunaError(
                f"{shown(name)} is not part of a {self.name} NVFP4 matrix; "
                "expert biases and per-channel input scales are not supported."
            )

    def multiplier(self, prefix: str, global_scale: torch.Tensor) -> torch.Tensor:
        """A stored global scale as the fp32 scalar that multiplies the matrix."""
        stored = global_scale.reshape(()).float()
        multiplier = stored.reciprocal() if self.divides else stored
        least, most = _DIVISORS if self.divides else (0, 1 / _DIVISORS[0])
        if not least < stored.item() <= most:
            expected = f"finite, above {least:g} and at most {most:g}"
            raise wrong(f"{prefix}.{self.global_scale}", stored.item(), expected)
        return multiplier

    def tensors(self, prefix: str, matrix: Nvfp4Matrix) -> dict[str, torch.Tensor]:
        """One matrix as a checkpoint stores it, with a neutral activation scale."""
        multiplier = matrix.multiplier.float().reshape(())
        stored = multiplier.reciprocal().reshape(1) if self.divides else multiplier.clone()
        return {
            f"{prefix}.{self.codes}": matrix.codes,
            f"{prefix}.{self.scales}": matrix.scales,
            f"{prefix}.{self.global_scale}": stored,
            f"{prefix}.{self.input_scale}": torch.ones_like(stored),
        }

    def config(self, ignore: Sequence[str]) -> dict[str, Any]:
        """The `quantization_config` of a model whose linear modules are NVFP4, but for `ignore`."""
        if self == MODELOPT:
            scheme = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": GROUP}
            return {**scheme, "ignore": list(ignore)}
        fp4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": GROUP}
        group = {
            "targets": ["Linear"],
            "weights": {**fp4, "symmetric": True, "dynamic": False},
            "input_activations": {**fp4, "symmetric": True, "dynamic": "local"},
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "nvfp4-pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": list(ignore),
        }


COMPRESSED_TENSORS = Nvfp4Layout(
    "compressed-tensors",
    codes="weight_packed",
    scales="weight_scale",
    global_scale="weight_global_scale",
    input_scale="input_global_scale",
    divides=True,
)
MODELOPT = Nvfp4Layout(
    "ModelOpt",
    codes="weight",
    scales="weight_scale",
    global_scale="weight_scale_2",
    input_scale="input_scale",
    divides=False,
)


@dataclass(frozen=True)
class Quantization:
    flavour: Nvfp4Layout
    ignore: tuple[str, ...]

    def excludes(self, module: str) -> bool:
        """Whether the description leaves `module` unquantized."""
        return any(self._matches(pattern, module) for pattern in self.ignore)

    def _matches(self, pattern: str, module: str) -> bool:
        if self.flavour == MODELOPT:
            return any(fnmatchcase(part, pattern) for part in (module, *module.split(".")))
        # Imported late, since it imports transformers.
        from compressed_tensors.utils.match import match_name

        try:
            # SGLang also takes the end of a name for the whole.
            return match_name(module, pattern) or module.endswith(f".{pattern}")
        except (re.error, OverflowError, RecursionError) as error:
            raise LagunaError(f"the ignore pattern {shown(pattern)} is bad ({error}).") from None


def read_quantization(
    model_dir: Path, config: Mapping[str, Any], others: bool = False
) -> Quantization | None:
    """How a model describes its NVFP4 weights, or `None` for an unquantized one.

    With `others`, another scheme, such as FP8, gives `None` too, and is not refused.
    """
    path, raw = model_dir / "config.json", quantization_config(config)
    if is_exl3(raw):
        raw = raw.get("non_routed_quantization")
    elif not raw and (legacy := model_dir / MODELOPT_FILE).exists():
        path, raw = legacy, read_json(legacy)
    if not raw:
        return None
    with errors_at(path):
        raw = as_object(raw, "quantization_config")
        refuse_online_transforms(config, raw)
        scheme = as_object(raw.get("quantization", raw), "quantization")
        ignore = scheme.get("ignore") or scheme.get("exclude_modules") or []
        patterns = as_list(ignore, "the list of unquantized modules", _MAX_PATTERNS)
        try:
            return Quantization(_flavour(scheme), tuple(map(str, patterns)))
        except LagunaError:
            if others:
                return None
            raise


def _flavour(scheme: dict[str, Any]) -> Nvfp4Layout:
    if "quant_algo" in scheme:
        # A mixed-precision model names an algorithm for each module.
        layers = as_object(scheme.get("quantized_layers") or {}, "quantized_layers").values()
        mixed = as_word(scheme["quant_algo"]) == "mixed_precision"
        entries = [entry for entry in layers if isinstance(entry, dict)] if mixed else [scheme]
        if not any(as_word(entry.get("quant_algo")) in _NVFP4_ALGORITHMS for entry in entries):
            raise wrong("quant_algo", scheme["quant_algo"], "NVFP4")
        return MODELOPT
    if as_word(scheme.get("quant_method")) not in ("compressed-tensors", "compressed_tensors"):
        raise wrong("quant_method", scheme.get("quant_method"), "compressed-tensors or modelopt")
    # A mixed-precision model names a format for each group; its tensors are checked one by one.
    if as_word(scheme.get("format")) not in ("nvfp4-pack-quantized", "mixed-precision"):
        raise wrong("the quantization format", scheme.get("format"), "nvfp4-pack-quantized")
    return COMPRESSED_TENSORS
