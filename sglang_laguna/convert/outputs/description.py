"""Making the source's description of its quantization true of the result."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from compressed_tensors.quantization import is_preset_scheme, preset_name_to_scheme

from sglang_laguna.checkpoint.description import quantization_config
from sglang_laguna.checkpoint.nvfp4_layouts import MODELOPT, MODELOPT_FILE, Quantization
from sglang_laguna.convert.sources.source import Description, Source
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.fields import as_object, wrong
from sglang_laguna.storage.files import errors_at, read_json

_IGNORE_KEYS = ("ignore", "exclude_modules")


def config_files(source: Source, converted: Collection[int]) -> dict[str, dict[str, Any]]:
    """The JSON files that describe the base, by name, once `converted` layers are NVFP4."""
    files = portable_files(source)
    new = [layer for layer in converted if not source.is_nvfp4(layer)]
    if source.quantization is None:
        described = source.flavour.config(_ignore_list(source, new))
        files["config.json"]["quantization_config"] = described
    elif new:
        ignore = _ignore_list(source, new)
        for scheme in filter(None, map(_scheme, files, files.values())):
            scheme |= {key: ignore for key in _IGNORE_KEYS if key in scheme}
            _extend_targets(source, scheme, new)
    return files


def portable_files(source: Description) -> dict[str, dict[str, Any]]:
    """Checked copies of the source's descriptions, with `config.json` last."""
    files = {}
    if source.quantization and (source.folder / MODELOPT_FILE).exists():
        files[MODELOPT_FILE] = read_json(source.folder / MODELOPT_FILE)
    files["config.json"] = copy.deepcopy(source.config)
    for name, content in files.items():
        with errors_at(source.folder / name):
            groups = _scheme(name, content).get("config_groups") or {}
            _write_out(as_object(groups, "config_groups"))
    return files


def _scheme(name: str, content: dict[str, Any]) -> dict[str, Any]:
    raw = content if name == MODELOPT_FILE else quantization_config(content) or {}
    return as_object(raw.get("quantization", raw), "quantization")


def _write_out(groups: dict[str, Any]) -> None:
    """SGLang does not know groups such as `{"NVFP4": ["Linear"]}`."""
    for name, group in groups.items():
        where = f"config_groups.{name}"
        targets = group.get("targets") or [] if isinstance(group, dict) else group
        if not (isinstance(targets, list) and all(isinstance(it, str) for it in targets)):
            raise wrong(f"{where}.targets", targets, "a list of names")
        if isinstance(group, dict):
            as_object(group.get("weights") or {}, f"{where}.weights")
        elif is_preset_scheme(name):
            groups[name] = preset_name_to_scheme(name, group).model_dump(mode="json")
        else:
            raise LagunaError(
                f"{where} is neither a scheme nor one of compressed-tensors' presets."
            )


def _ignore_list(source: Source, new: list[int]) -> list[str]:
    """Drop the patterns that reach newly quantized experts, and list what else they covered."""
    spec, old = source.spec, source.quantization
    plain = [
        name.removesuffix(".weight")
        for name in (*source.other_weights(), *filter(spec.is_draft, source.base.names))
        if name in source.base and len(source.base.info(name).shape) > 1
    ]
    plain += [
        name.removesuffix(".weight")
        for name, stored in source.unlisted_drafts.items()
        if len(stored.info.shape) > 1 and stored.info.dtype.itemsize > 1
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
    matrices = (spec.matrix_name(layer, 0, name) for layer in new for name in spec.projections)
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
