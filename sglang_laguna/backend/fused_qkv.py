"""MiMo-V2's fused `qkv_proj`, which holds the queries, keys and values of one shard after another.

SGLang sorts the rows of a rank's shards only if they are block FP8. So it is given the three
matrices apart, wherever their rows can be cut.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from sglang_laguna.backend.refusals import refusal
from sglang_laguna.checkpoint.hybrid import Checkpoint
from sglang_laguna.checkpoint.others import first_codes
from sglang_laguna.errors import LagunaError
from sglang_laguna.models.family import QKV
from sglang_laguna.storage.files import errors_at

_KEY, _FUSED = "attention_projection_layout", "fused_qkv"
_MODULE = ".self_attn.qkv_proj"


def check_fused_qkv(checkpoint: Checkpoint, ranks: int) -> None:
    spec, layout = checkpoint.spec, checkpoint.layout
    modules = _modules(checkpoint)
    coded = _coded(checkpoint)
    for module in sorted(modules):
        apart = module.replace("qkv_proj", QKV[0])
        if apart in layout.dense or f"{apart}.weight" in checkpoint.tensors:
            raise LagunaError(
                f"{checkpoint.model_dir}: {module} is stored twice over, also as {apart}: "
                "remove the stale tensors, or download or convert the checkpoint again."
            )
        if spec.text_config.get(_KEY) != _FUSED:
            raise LagunaError(
                f"{checkpoint.model_dir / 'config.json'} does not give the order of the rows of "
                f"{module}: if it is the published model's, set {_KEY} to {_FUSED}."
            )
        shards = len(_rows(checkpoint, module)) // len(QKV)
        is_sorted = f"{module}.weight_scale_inv" in checkpoint.tensors
        if module in coded and ranks != shards and not (is_sorted or spec.is_draft(module)):
            raise refusal(
                f"{module} in this quantization on {ranks} attention ranks",
                f"use --tp-size {shards}, or a pack in which it is 16-bit or a trellis",
            )


def layout_fixes(checkpoint: Checkpoint) -> dict[str, str]:
    """A pack keeps its source's word for the layout, by which SGLang limits the ranks."""
    is_declared = checkpoint.spec.text_config.get(_KEY) == _FUSED
    return {_KEY: _FUSED if _coded(checkpoint) else "split"} if is_declared else {}


def unfused(
    checkpoint: Checkpoint, weights: Iterable[tuple[str, torch.Tensor]]
) -> Iterator[tuple[str, torch.Tensor]]:
    modules = _modules(checkpoint) - _coded(checkpoint)
    for name, tensor in weights:
        module, _, leaf = name.rpartition(".")
        if module not in modules or leaf not in ("weight", "bias"):
            yield name, tensor
            continue
        if len(tensor) != sum(rows := _rows(checkpoint, module)):
            raise LagunaError(
                f"{checkpoint.model_dir}: {name} has {len(tensor)} rows, but config.json makes "
                f"{sum(rows)}: use the config.json that belongs to these weights."
            )
        pieces = tensor.split(rows)
        for first, part in enumerate(QKV):
            yield name.replace("qkv_proj", part), torch.cat(pieces[first :: len(QKV)])


def _modules(checkpoint: Checkpoint) -> set[str]:
    if not checkpoint.spec.family.qkv_rows:
        return set()
    plain = (name.rpartition(".")[0] for name in checkpoint.layout.other_names)
    stored = (*plain, *checkpoint.layout.dense)
    return {it for it in stored if it.startswith("model.") and it.endswith(_MODULE)}


def _coded(checkpoint: Checkpoint) -> set[str]:
    """Those in a quantization of SGLang's own."""
    modules = _modules(checkpoint)
    return {
        module
        for name in checkpoint.layout.other_names
        if (module := name.rpartition(".")[0]) in modules
        and first_codes(checkpoint.tensors, checkpoint.spec, [name])
    }


def _rows(checkpoint: Checkpoint, module: str) -> list[int]:
    spec = checkpoint.spec
    assert spec.family.qkv_rows
    with errors_at(checkpoint.model_dir / "config.json"):
        return spec.family.qkv_rows(spec.text_config, module)
