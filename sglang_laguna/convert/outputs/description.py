"""Making the source's description of its quantization true of the result."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from compressed_tensors.quantization import is_preset_scheme, preset_name_to_scheme

from sglang_laguna.checkpoint.description import quantization_config
from sglang_laguna.checkpoint.nvfp4_layouts import MODELOPT, Quantization
from sglang_laguna.convert.sources.source import Description, Source
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.spec import PROJECTIONS
from sglang_laguna.storage.files import read_json

_LEGACY_FILE = "hf_quant_config.json"
_IGNORE_KEYS = ("ignore", "exclude_modules")


def config_files(source: Source, converted: Collection[int]) -> dict[str, dict[str, Any]]:
    """The JSON files that describe the base, by name, once `converted` layers are NVFP4."""
    config, files = portable_config(source), {}
    if source.quantization and (source.folder / _LEGACY_FILE).exists():
        files[_LEGACY_FILE] = read_json(source.folder / _LEGACY_FILE)
    new = [layer for layer in converted if not source.is_nvfp4(layer)]
    if source.quantization is None:
        config["quantization_config"] = source.flavour.config(_ignore_list(source, new))
    elif new:
        ignore = _ignore_list(source, new)
        for raw in filter(None, (config.get("quantization_config"), files.get(_LEGACY_FILE))):
            scheme = raw.get("quantization", raw)
            scheme |= {key: ignore for key in _IGNORE_KEYS if key in scheme}
            _extend_targets(source, scheme, new)
    return files | {"config.json": config}


def portable_config(source: Description) -> dict[str, Any]:
    """A copy, with groups such as `{"NVFP4": ["Linear"]}` written out, as SGLang needs them."""
    config = copy.deepcopy(source.config)
    groups = (quantization_config(config) or {}).get("config_groups")
    if not isinstance(groups, dict):
        return config
    for name, group in groups.items():
        if isinstance(group, list) and is_preset_scheme(name):
            groups[name] = preset_name_to_scheme(name, group).model_dump(mode="json")
        elif not isinstance(group, dict):
            raise LagunaError(
                f"{source.folder / 'config.json'}: the group {name!r} of config_groups is neither "
                "a scheme nor one of compressed-tensors' presets"
            )
    return config


def _ignore_list(source: Source, new: list[int]) -> list[str]:
    """Drop the patterns that reach newly quantized experts, and list what else they covered."""
    spec, old = source.spec, source.quantization
    plain = [
        name.removesuffix(".weight")
        for name in (*source.other_weights(), *filter(spec.is_draft, source.base.names))
        if name in source.base and len(source.base.info(name).shape) > 1
    ]
    quantized = [name.rpartition(".")[0] for name in source.base.names]
    quantized = [module for module in quantized if source.is_quantized(module)]
    quantized += [spec.experts_module(layer) for layer in new]
    plain += ["lm_head", *map(spec.experts_module, spec.sparse_layers)]
    mixed = {parent for module in quantized for parent in _ancestry(module)}
    plain = [module for module in plain if module not in mixed]
    patterns = []
    if old:
        patterns = [pattern for pattern in old.ignore if not _reaches(source, old, pattern, new)]
        remaining = replace(old, ignore=tuple(patterns))
        probes = {module: _probe(module) for module in plain}
        plain = [
            m
            for m, probe in probes.items()
            if old.excludes(probe) and not remaining.excludes(probe)
        ]
    # Name the widest unquantized parent, which also covers the modules that engines fuse.
    parents = (next(p for p in _ancestry(module) if p not in mixed) for module in plain)
    for parent in dict.fromkeys(parents):
        patterns += [parent, f"{parent}.*"] if source.flavour == MODELOPT else [_subtree(parent)]
    return patterns


def _reaches(source: Source, old: Quantization, pattern: str, new: list[int]) -> bool:
    spec, alone = source.spec, replace(old, ignore=(pattern,))
    if tensor := spec.parse(f"{pattern}.weight"):
        return tensor.layer in new
    matrices = (spec.matrix_name(layer, 0, name) for layer in new for name in PROJECTIONS)
    return any(alone.excludes(module) for matrix in matrices for module in _ancestry(matrix))


def _extend_targets(source: Source, scheme: dict[str, Any], new: list[int]) -> None:
    """A compressed-tensors group may name its layers one by one instead of all linear modules."""
    for group in (scheme.get("config_groups") or {}).values():
        weights, targets = group.get("weights") or {}, group.get("targets") or []
        if (weights.get("num_bits"), weights.get("type")) == (4, "float"):
            if "Linear" not in targets:
                group["targets"] = targets + [_subtree(source.spec.experts_module(n)) for n in new]
            return


def _probe(module: str) -> str:
    """Patterns often name an expert's matrices rather than the module that holds the experts."""
    return f"{module}.0.gate_proj" if module.endswith(".experts") else module


def _subtree(module: str) -> str:
    return rf"re:{re.escape(module)}(\..*)?$"


def _ancestry(module: str) -> Iterator[str]:
    parts = module.split(".")
    return (".".join(parts[:count]) for count in range(1, len(parts) + 1))
