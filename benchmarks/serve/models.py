"""Laguna-S with random weights: in a stock EXL3 pack, in one of ours, and with NVFP4 experts."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks.layer.cases import TIERS, Tier
from sglang_laguna.checkpoint.markers import CONFIG_KEY, PAIR_VERSION
from sglang_laguna.checkpoint.nvfp4_layouts import COMPRESSED_TENSORS
from sglang_laguna.errors import LagunaError
from sglang_laguna.formats.codebooks import MUL1, PAIR
from sglang_laguna.formats.encodings import Trellis
from sglang_laguna.formats.exl3 import Exl3Matrix
from sglang_laguna.formats.synthetic import random_exl3, random_nvfp4
from sglang_laguna.models.spec import PROJECTIONS
from sglang_laguna.storage.files import save_tensors
from sglang_laguna.storage.tensor_folder import INDEX_NAME, write_index
from sglang_laguna.storage.threads import in_parallel
from sglang_laguna.testing.packs import matrix_tensors
from sglang_laguna.testing.random_model import RandomLaguna, Tensors
from sglang_laguna.testing.writers import write_config

HEAD_BITS = 6
# Each layer adds little to the token's embedding. Otherwise deep layers would see nearly the same
# vector in every request, and choose the same few experts.
_GAINS = {"o_proj": 0.1, "down_proj": 0.2, "lm_head": 3.0}
_UP_DIVISOR = 128  # exllamav3 stores the routed experts' up this much smaller
_NOT_TRELLISES = ("g_proj", "gate")
_NOT_NVFP4 = (
    "lm_head",
    r"re:.*\.self_attn\..*",
    r"re:.*\.shared_expert\..*",
    r"re:.*\.mlp\.gate$",
    r"re:model\.layers\.0\.mlp\..*",
)


@dataclass(frozen=True)
class Pack:
    name: str
    experts: Tier
    linear_bits: int
    is_ours: bool  # else it is stored as exllamav3 would

    def config(self) -> dict[str, Any]:
        rates, shares = [it.bits for it in self.experts.shares], list(self.experts.shares.values())
        quantization = {
            "quant_method": "exl3",
            "bits": round(fmean(rates, shares), 3),
            "head_bits": HEAD_BITS,
            "codebook": (PAIR if self.is_ours else MUL1).name,
        }
        marker = {CONFIG_KEY: {"format_version": PAIR_VERSION}} if self.is_ours else {}
        # exllamav3 insists on the first two.
        return {
            "gating": "per-head",
            "norm_topk_prob": True,
            "quantization_config": quantization,
        } | marker


STOCK = Pack("stock", TIERS["K3-mul1"], linear_bits=4, is_ours=False)
PAIRED = Pack("paired", TIERS["paired"], linear_bits=6, is_ours=True)


def write_pack(model: RandomLaguna, folder: Path, pack: Pack = STOCK) -> None:
    """Every layer repeats one draw of experts, behind a router of its own.

    A finished pack of this model is left as it is.
    """
    config = folder / "config.json"
    if config.exists():
        is_same = json.loads(config.read_bytes()) == model.config() | pack.config()
    else:
        is_same = not any(folder.glob("*"))
    if not is_same:
        raise LagunaError(f"{folder} holds something other than this pack; name another folder.")
    if (folder / INDEX_NAME).exists():
        return
    write_config(model, folder, pack.config())
    experts = [[matrix_tensors("", it) for it in matrices] for matrices in _experts(model, pack)]

    def write_shard(number: int) -> None:
        layer = number - 1
        plain = model.layer_tensors(layer) if number else model.outer_tensors()
        tensors = _packed(plain, pack, torch.Generator().manual_seed(model.num_experts + number))
        for expert, matrices in enumerate(experts if layer in model.spec.sparse_layers else ()):
            for projection, parts in zip(PROJECTIONS, matrices, strict=True):
                module = model.spec.matrix_name(layer, expert, projection)
                tensors |= {module + suffix: tensor for suffix, tensor in parts.items()}
        save_tensors(folder / f"model-{number:05d}.safetensors", tensors)

    list(in_parallel(write_shard, range(model.spec.num_layers + 1)))
    write_index(folder)


def pack_bytes(folder: Path) -> int:
    return int(json.loads((folder / INDEX_NAME).read_bytes())["metadata"]["total_size"])


def write_nvfp4_config(model: RandomLaguna, folder: Path) -> None:
    """The weights would take 67 GiB of disk, so `draw_weights` makes them in the server."""
    write_config(model, folder, {"quantization_config": COMPRESSED_TENSORS.config(_NOT_NVFP4)})


@torch.no_grad()
def draw_weights(model: torch.nn.Module) -> None:
    """Fill SGLang's Laguna with weights of the pack's magnitudes, so that it routes as evenly.

    SGLang's own dummy weights are so small that the router's bias alone would choose the experts.
    """
    parameters = dict(model.named_parameters())
    rng = torch.Generator(next(model.parameters()).device).manual_seed(0)
    for name, tensor in parameters.items():
        if name.endswith("_weight_packed"):
            stem = name.removesuffix("_packed")
            drawn = random_nvfp4((len(tensor),), 2 * tensor.shape[2], tensor.shape[1], rng)
            gain = _GAINS["down_proj"] if stem.endswith("w2_weight") else 1
            tensor.copy_(drawn.codes)
            parameters[f"{stem}_scale"].copy_(drawn.scales)
            # A divisor. Marlin needs the same one for an expert's gate and up.
            parameters[f"{stem}_global_scale"].fill_(1 / (gain * drawn.multiplier.mean()))
        elif name.endswith("bias"):
            tensor.zero_()
        elif name.endswith(("norm.weight", "input_global_scale")):
            tensor.fill_(1)
        elif name.endswith("embed_tokens.weight"):
            tensor.normal_(generator=rng)
        elif name.endswith("weight"):
            tensor.normal_(std=_gain(name) * tensor.shape[-1] ** -0.5, generator=rng)
    torch.cuda.empty_cache()


def _experts(model: RandomLaguna, pack: Pack) -> list[list[Exl3Matrix]]:
    sizes = pack.experts.group_sizes(model.num_experts)
    encodings = [it for it, size in sizes.items() if isinstance(it, Trellis) for _ in range(size)]
    gains = (1, 1 if pack.is_ours else 1 / _UP_DIVISOR, _GAINS["down_proj"])

    def draw(expert: int) -> list[Exl3Matrix]:
        rng = torch.Generator().manual_seed(expert)
        return [
            _trellis(model.spec.matrix_shape(projection), encodings[expert], gain, rng)
            for projection, gain in zip(PROJECTIONS, gains, strict=True)
        ]

    experts = list(in_parallel(draw, range(model.num_experts)))
    if not pack.experts.shared_vectors:
        return experts
    suh, svh = experts[0][0].suh, experts[0][-1].svh

    def with_shared_suh(matrix: Exl3Matrix) -> Exl3Matrix:
        """A `suh` makes up for its codebook's deviation, so `svh` takes that over."""
        return replace(matrix, suh=suh, svh=matrix.svh * (matrix.suh.norm() / suh.norm()))

    return [[*map(with_shared_suh, front), replace(down, svh=svh)] for *front, down in experts]


def _packed(plain: Tensors, pack: Pack, rng: torch.Generator) -> Tensors:
    """Random trellises in the place of the linears that exllamav3 encodes."""
    tensors: Tensors = {}
    for name, tensor in plain.items():
        module = name.removesuffix(".weight")
        if tensor.ndim == 1 or module.endswith("embed_tokens"):
            tensors[name] = tensor
        elif module.rpartition(".")[2] in _NOT_TRELLISES:
            tensors[name] = tensor if pack.is_ours else tensor.half()
        else:
            encoding = Trellis(HEAD_BITS if module == "lm_head" else pack.linear_bits, MUL1)
            tensors |= matrix_tensors(module, _trellis(tensor.shape, encoding, _gain(name), rng))
    return tensors


def _trellis(
    shape: tuple[int, ...], encoding: Trellis, gain: float, rng: torch.Generator
) -> Exl3Matrix:
    outputs, inputs = shape
    matrix = random_exl3((), inputs, outputs, encoding, rng)
    return replace(matrix, svh=matrix.svh * gain)


def _gain(weight_name: str) -> float:
    return _GAINS.get(weight_name.split(".")[-2], 1)
