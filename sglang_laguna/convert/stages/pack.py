"""Stage 4: write the base, the tier map and the source's other files."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path

from sglang_laguna.checkpoint.layouts.published.base import base_fingerprint
from sglang_laguna.checkpoint.layouts.published.tier_map import (
    LayerPlan,
    TierMap,
    map_name,
    write_tier_map,
)
from sglang_laguna.checkpoint.markers import CONFIG_KEY, UNFINISHED_MARKER
from sglang_laguna.convert.progress import progress
from sglang_laguna.convert.stages.description import config_files
from sglang_laguna.convert.stages.encode import check_written, pending_experts
from sglang_laguna.convert.stages.shards import Shards
from sglang_laguna.convert.work.folder import remove_leftovers
from sglang_laguna.storage.files import replacing, write_json
from sglang_laguna.storage.hub import COMPANIONS, EXTRA_TEMPLATES
from sglang_laguna.storage.tensor_folder import TensorFolder, write_index

TAIL_FOLDER = "tail"
_NOT_COMPANIONS = ("config.json", "hf_quant_config.json", "*.index.json", map_name("*"), ".*")


def pending_shards(shards: Shards, layers: Collection[int]) -> list[int]:
    """Shards without routed experts go with the first sparse layer."""
    sparse = shards.source.spec.sparse_layers
    return [
        number
        for number in shards.numbers
        if (number if number in sparse else sparse[0]) in layers
        and not shards.path(number).exists()
    ]


def pack(shards: Shards, layers: Collection[int]) -> str | None:
    """Write the shards of `layers`. Finish the checkpoint, or return what it still lacks."""
    pending = pending_shards(shards, layers)
    with progress("pack", len(pending), "shard") as bar:
        for number in pending:
            shards.write(number)
            bar.update()
    if absent := [number for number in shards.numbers if not shards.path(number).exists()]:
        return f"{len(absent)} shards are not packed, the first being {shards.path(absent[0]).name}"
    converted = shards.settings.converted_layers(shards.source.spec)
    tail_dir = shards.out / TAIL_FOLDER
    if waiting := [layer for layer in converted if pending_experts(shards.work, tail_dir, layer)]:
        return f"these layers are not fully encoded: {','.join(map(str, waiting))}"
    for number in shards.numbers:
        shards.check(number)
    for layer in converted:
        check_written(shards.work, tail_dir, layer)
    _finish(shards, converted)
    return None


def _finish(shards: Shards, converted: list[int]) -> None:
    source, out = shards.source, shards.out
    remove_leftovers(out)
    write_index(out)
    tier_map = _tier_map(shards, converted)
    fingerprint = base_fingerprint(TensorFolder(out), source.spec, source.flavour, tier_map)
    map_path = out / TAIL_FOLDER / map_name(tier_map.tier)
    write_tier_map(map_path, replace(tier_map, base_fingerprint=fingerprint))
    _copy_companions(source.folder, out)
    files = config_files(source, converted)
    if any(plan.tail for plan in tier_map.layers.values()):
        files["config.json"][CONFIG_KEY] = {"compacted": True}
    # config.json comes last, so that no engine at all can load the folder before it is whole.
    for name, content in files.items():
        write_json(out / name, content)
    (out / UNFINISHED_MARKER).unlink(missing_ok=True)


def _tier_map(shards: Shards, converted: list[int]) -> TierMap:
    work, settings = shards.work, shards.settings
    layers, uncalibrated = {}, {}
    for layer in converted:
        split, stats = work.layer(layer).split(), work.layer(layer).stats()
        records = tuple(stats.saliency), tuple(stats.routed_tokens)
        layers[layer] = LayerPlan(tuple(split.hot), tuple(split.tail), settings.bits, *records)
        if split.uncalibrated:
            uncalibrated[str(layer)] = split.uncalibrated
    gate = {
        "passed": True,  # a layer that fails has no split
        "min_routed_tokens": settings.min_routed_tokens,
        "accepted_uncalibrated": uncalibrated,
    }
    return TierMap(
        settings.map_tier,
        layers,
        tuple(settings.keep_layers),
        gate,
        calibration=asdict(work.calibration()) | {"plan": asdict(settings)},
        conversion_id=work.conversion_id(),
    )


def _copy_companions(folder: Path, out: Path) -> None:
    patterns = (*COMPANIONS, EXTRA_TEMPLATES)
    for path in {path for pattern in patterns for path in folder.glob(pattern)}:
        if path.is_file() and not any(path.match(pattern) for pattern in _NOT_COMPANIONS):
            with replacing(out / path.relative_to(folder)) as partial:
                shutil.copyfile(path, partial)
