"""A Laguna model with random weights, of any size, for demos, tests and benchmarks."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from sglang_laguna.checkpoint.layouts.published.budget import tier_budget
from sglang_laguna.checkpoint.layouts.published.tail import slice_count
from sglang_laguna.checkpoint.layouts.published.tier_map import CUSTOM, LayerPlan, TierMap
from sglang_laguna.checkpoint.nvfp4_layouts import COMPRESSED_TENSORS, Nvfp4Layout
from sglang_laguna.formats.experts import Experts, LayerWeights
from sglang_laguna.formats.nvfp4 import Nvfp4Matrix
from sglang_laguna.formats.synthetic import random_layer
from sglang_laguna.models.spec import PROJECTIONS, ModelSpec, model_spec

Tensors = dict[str, torch.Tensor]
END_TOKEN = 256  # the ids below it are bytes
_FULL_ATTENTION_EVERY = 4


@dataclass(frozen=True)
class RandomLaguna:
    """Layer 0 is dense and the rest are sparse. The seed and the device's type fix the weights."""

    hidden: int = 256
    width: int = 256
    num_experts: int = 8
    top_k: int = 2
    sparse_layers: int = 2
    dense_width: int = 512
    vocab: int = 512
    heads: tuple[int, int] = (4, 6)  # query heads of full and of sliding layers
    kv_heads: int = 2
    head_dim: int = 64
    window: int = 32
    max_positions: int = 4096
    tier: str = "TR3"
    # The hot count and the tail's bits of layers that differ from the tier.
    custom: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    kept_layers: tuple[int, ...] = ()
    # Layers whose experts are unquantized, in the stock twin and wherever they are kept.
    bf16_layers: tuple[int, ...] = ()
    flavour: Nvfp4Layout = COMPRESSED_TENSORS
    kv_scales: tuple[float, float] | None = None
    # One NVFP4 global scale for an expert's gate and up, which stock SGLang needs.
    fused_global_scales: bool = False
    slices: int | None = None  # of a tail expert; by default, as the published layout has them
    seed: int = 0
    device: str = "cpu"

    @cached_property
    def spec(self) -> ModelSpec:
        return model_spec(self.config())

    def config(self) -> dict[str, Any]:
        """`config.json`, but for its `quantization_config`."""
        layers = range(self.sparse_layers + 1)
        full, sliding = "full_attention", "sliding_attention"
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
        return {
            "architectures": ["LagunaForCausalLM"],
            "model_type": "laguna",
            "dtype": "bfloat16",
            "vocab_size": self.vocab,
            "hidden_size": self.hidden,
            "intermediate_size": self.dense_width,
            "num_hidden_layers": len(layers),
            "layer_types": [sliding if _slides(layer) else full for layer in layers],
            "mlp_layer_types": ["sparse" if layer else "dense" for layer in layers],
            "num_attention_heads": self.heads[0],
            "num_attention_heads_per_layer": [self.heads[_slides(layer)] for layer in layers],
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "gating": True,
            "sliding_window": self.window,
            "max_position_embeddings": self.max_positions,
            "rope_parameters": {
                full: rope | {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
                sliding: rope,
            },
            "num_experts": self.num_experts,
            "num_experts_per_tok": self.top_k,
            "moe_intermediate_size": self.width,
            "shared_expert_intermediate_size": self.width,
            "moe_routed_scaling_factor": 2.5,
            "tie_word_embeddings": False,
            "bos_token_id": END_TOKEN,
            "eos_token_id": END_TOKEN,
            "pad_token_id": END_TOKEN,
        }

    def tier_map(self) -> TierMap:
        layers = [layer for layer in self.spec.sparse_layers if layer not in self.kept_layers]
        tier = CUSTOM if self.custom or self.kept_layers else self.tier
        return TierMap(tier, {layer: self._plan(layer) for layer in layers}, self.kept_layers)

    def layer_weights(self, layer: int) -> LayerWeights:
        """The routed experts of a sparse layer. A kept layer's are all hot."""
        plan = self._plan(layer)
        weights = random_layer(
            num_experts=self.num_experts,
            hot_count=len(plan.hot),
            hidden=self.hidden,
            width=self.width,
            bits=plan.bits,
            slices=self.slices or slice_count(self.width),
            seed=self._seed(f"experts {layer}"),
            device=self.device,
        )
        hot = tuple(self._as_stored(group, plan.hot) for group in weights.hot)
        tail = tuple(replace(group, ids=plan.tail) for group in weights.tail)
        return replace(weights, hot=hot, tail=tail)

    def _as_stored(self, group: Experts[Any], ids: tuple[int, ...]) -> Experts[Nvfp4Matrix]:
        gate, up, down = map(storable, group.matrices)
        if self.fused_global_scales:
            up = replace(up, multiplier=gate.multiplier.clone())
        return Experts(ids, gate, up, down)

    def outer_tensors(self) -> Tensors:
        """The embedding, the last norm and the head."""
        draw = _Draw(self._seed("outer"), self.device)
        return {
            "model.embed_tokens.weight": draw.normal(self.vocab, self.hidden).bfloat16(),
            "model.norm.weight": draw.gain(self.hidden),
            "lm_head.weight": draw.linear(self.hidden, self.vocab),
        }

    def layer_tensors(self, layer: int) -> Tensors:
        """All of a layer's weights but its routed experts."""
        draw, hidden = _Draw(self._seed(f"layer {layer}"), self.device), self.hidden
        heads = self.heads[_slides(layer)]
        mlp, width = ("mlp.shared_expert", self.width) if layer else ("mlp", self.dense_width)
        tensors = {
            "input_layernorm.weight": draw.gain(hidden),
            "self_attn.q_proj.weight": draw.linear(hidden, heads * self.head_dim),
            "self_attn.k_proj.weight": draw.linear(hidden, self.kv_heads * self.head_dim),
            "self_attn.v_proj.weight": draw.linear(hidden, self.kv_heads * self.head_dim),
            "self_attn.g_proj.weight": draw.linear(hidden, heads),
            "self_attn.o_proj.weight": draw.linear(heads * self.head_dim, hidden),
            "self_attn.q_norm.weight": draw.gain(self.head_dim),
            "self_attn.k_norm.weight": draw.gain(self.head_dim),
            "post_attention_layernorm.weight": draw.gain(hidden),
            f"{mlp}.gate_proj.weight": draw.linear(hidden, width),
            f"{mlp}.up_proj.weight": draw.linear(hidden, width),
            f"{mlp}.down_proj.weight": draw.linear(width, hidden),
        }
        if layer:
            tensors["mlp.gate.weight"] = draw.linear(hidden, self.num_experts)
            tensors["mlp.experts.e_score_correction_bias"] = torch.zeros(self.num_experts)
        return {f"model.layers.{layer}.{name}": tensor for name, tensor in tensors.items()}

    def dequantized_experts(self, layer: int, dtype: torch.dtype) -> Tensors:
        weights = self.layer_weights(layer)
        rounded = layer in self.bf16_layers and layer in self.kept_layers
        tensors = {}
        for tier in weights.groups:
            for slot, expert in enumerate(tier.ids):
                for projection, matrix in zip(PROJECTIONS, tier.dequantize(slot), strict=True):
                    name = f"{self.spec.matrix_name(layer, expert, projection)}.weight"
                    tensors[name] = (matrix.bfloat16() if rounded else matrix).to(dtype)
        return tensors

    def dequantized_parts(self, dtype: torch.dtype) -> Iterator[Tensors]:
        """The state dict, a layer at a time."""
        yield {name: tensor.to(dtype) for name, tensor in self.outer_tensors().items()}
        for layer in range(self.spec.num_layers):
            tensors = {name: tensor.to(dtype) for name, tensor in self.layer_tensors(layer).items()}
            yield tensors | (self.dequantized_experts(layer, dtype) if layer else {})

    def state_dict(self, dtype: torch.dtype = torch.float32) -> Tensors:
        """The hybrid model, dequantized, under the checkpoint's names.

        It comes from the seed and not from the files, so it is a fair judge of their reader.
        """
        parts = self.dequantized_parts(dtype)
        return {name: tensor for part in parts for name, tensor in part.items()}

    def _plan(self, layer: int) -> LayerPlan:
        usual = tier_budget("TR3" if self.tier == CUSTOM else self.tier, self.num_experts)
        hot_count, bits = self.custom.get(layer, usual)
        if layer in self.kept_layers:
            hot_count = self.num_experts
        ids = list(range(self.num_experts))
        random.Random(self._seed(f"plan {layer}")).shuffle(ids)
        return LayerPlan(tuple(ids[:hot_count]), tuple(ids[hot_count:]), bits)

    def _seed(self, part: str) -> int:
        return random.Random(f"{self.seed} {part}").getrandbits(32)


LAGUNA_S = RandomLaguna(
    hidden=3072,
    width=1024,
    num_experts=256,
    top_k=10,
    sparse_layers=47,
    dense_width=12288,
    vocab=100352,
    heads=(48, 72),
    kv_heads=8,
    head_dim=128,
    window=512,
    max_positions=131072,
)


def storable(matrix: Nvfp4Matrix) -> Nvfp4Matrix:
    """Round the multiplier to one that survives being stored as its reciprocal."""
    return replace(matrix, multiplier=matrix.multiplier.reciprocal().reciprocal())


def _slides(layer: int) -> bool:
    return layer % _FULL_ATTENTION_EVERY != 0


class _Draw:
    def __init__(self, seed: int, device: str) -> None:
        self._rng = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._rng, dtype=torch.float32, device=self._rng.device)

    def linear(self, inputs: int, outputs: int) -> torch.Tensor:
        return self.normal(outputs, inputs).mul_(inputs**-0.5).bfloat16()

    def gain(self, size: int) -> torch.Tensor:
        return self.normal(size).mul_(0.1).add_(1).bfloat16()
