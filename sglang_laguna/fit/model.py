"""What one rank of a model needs on its card, converted or not."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import floor

from sglang_laguna.checkpoint.hybrid import Checkpoint, read_config
from sglang_laguna.checkpoint.layouts import is_hybrid
from sglang_laguna.checkpoint.placement import Placement
from sglang_laguna.checkpoint.preview import Preview
from sglang_laguna.convert.linears import find_linears, linear_of
from sglang_laguna.convert.options import LEAST_BPW, MOST_BPW
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.errors import LagunaError
from sglang_laguna.fit import others
from sglang_laguna.fit.others import Weight
from sglang_laguna.fit.workspace import workspace_bound
from sglang_laguna.formats.experts import padded
from sglang_laguna.models.dense_sizes import dense_splits
from sglang_laguna.models.heads import attention_splits
from sglang_laguna.models.spec import ModelSpec
from sglang_laguna.ops.quant_info import is_pair
from sglang_laguna.ops.residency.plan import Sizes
from sglang_laguna.storage.tensor_folder import TensorFolder

_STEPS_A_BIT = 20
_FEWEST_CHANNELS = 64  # `convert` copies a narrower 16-bit matrix
_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")


@dataclass(frozen=True)
class Model:
    config: dict[str, object]
    spec: ModelSpec
    others: list[Weight]
    checkpoint: Checkpoint | None  # `None` if it is not yet converted
    most_bpw: float = MOST_BPW  # converting makes no expert larger than it is
    source: TensorFolder | None = None  # the headers of a model that is not yet converted

    @classmethod
    def of(cls, found: Preview) -> Model:
        config, spec = read_config(found.folder, None)
        if is_hybrid(found.folder, config):
            checkpoint = found.checkpoint()
            weights: Iterable[Weight] = (
                others.checkpoint_weights(checkpoint)
                if found.has_shards
                else others.described_weights(config, spec, checkpoint.layers)
            )
            return cls(config, checkpoint.spec, list(weights), checkpoint)
        if not spec.sparse_layers:
            raise LagunaError(f"{found.folder}: config.json gives no layer routed experts.")
        if not found.has_shards:
            weights = others.described_weights(config, spec, spec.sparse_layers)
            return cls(config, spec, list(weights), None)
        source = Source(found.folder)
        source.require_every_expert()
        names = [name for name in source.base.names if source.expert_layer(name) is None]
        stored_bpw = 8 * sum(source.expert_bytes().values()) / _expert_weights(spec)
        weights = others.stored_weights(source.base, names)
        return cls(config, source.spec, list(weights), None, min(stored_bpw, MOST_BPW), source.base)

    @property
    def rates(self) -> list[float]:
        """The values of `--bpw` to choose from."""
        steps = range(round(LEAST_BPW * _STEPS_A_BIT), floor(self.most_bpw * _STEPS_A_BIT) + 1)
        return [step / _STEPS_A_BIT for step in steps]

    @property
    def usual_cache(self) -> str:
        """What a server takes without `--kv-cache-dtype`."""
        described = self.config.get("quantization_config")
        if self.checkpoint:
            described = self.checkpoint.layout.other_quantization
        asks = isinstance(described, dict) and any(map(described.get, _CACHE_KEYS))
        return "fp8_e4m3" if asks else "auto"

    def converted_others(self, linear_bits: int) -> list[Weight]:
        """The other weights after `convert --linear-bits`."""
        if self.source:
            linears = find_linears(self.config, self.spec, self.source, linear_bits)
            replaced = {name for linear in linears for name in linear.replaced(self.source)}
        else:
            found = (
                linear_of(self.config, self.spec, name.removesuffix(".weight"), shape, linear_bits)
                for name, _, shape, _ in self.others
                if name.endswith(".weight") and len(shape) == 2 and min(shape) >= _FEWEST_CHANNELS
            )
            linears = list(filter(None, found))
            replaced = {f"{linear.module}.weight" for linear in linears}
        kept = (weight for weight in self.others if weight.name not in replaced)
        return [*kept, *map(others.encoded_weight, linears)]

    def placement(self, tp_size: int, ep_size: int) -> Placement:
        """The first rank's. Sizes that the server would refuse are refused."""
        if tp_size % ep_size:
            raise LagunaError(f"--ep-size {ep_size} does not divide --tp-size {tp_size}.")
        if not attention_splits(self.spec.text_config, tp_size):
            raise LagunaError(f"The attention heads cannot be dealt out to {tp_size} ranks.")
        if not dense_splits(self.spec, tp_size):
            raise LagunaError(
                f"A dense MLP or shared expert cannot be divided over {tp_size} ranks."
            )
        placement = Placement(tp_size=tp_size // ep_size, ep_size=ep_size)
        placement.channels(self.spec.width)
        placement.experts(self.spec.num_experts)
        if self.checkpoint:
            self.checkpoint.check_placement(placement)
        return placement

    def expert_bytes(self, placement: Placement) -> int:
        """On the fullest rank of a checkpoint."""
        checkpoint = self.checkpoint
        assert checkpoint
        layers = [layer for layer in checkpoint.layers if layer not in self.spec.draft_layers]
        ranks = (replace(placement, ep_rank=rank) for rank in range(placement.ep_size))
        return max(sum(checkpoint.layer_bytes(layer, rank) for layer in layers) for rank in ranks)

    def converted_bytes(self, placement: Placement, bpw: float) -> int:
        """Of one rank's experts, after `convert --bpw`."""
        spec = self.spec
        matrices = len(spec.sparse_layers) * spec.num_experts * len(spec.projections)
        vectors = matrices * 2 * (spec.hidden + spec.padded_width)
        return int((bpw / 8 * _expert_weights(spec) + vectors) / placement.ranks)

    def expert_sizes(self, placement: Placement, bpw: float | None) -> list[Sizes]:
        """What each EP rank can offload. A model that is not yet converted needs its `bpw`."""
        spec, checkpoint = self.spec, self.checkpoint
        if checkpoint is None:
            assert bpw
            size = (
                int(bpw / 8 * _expert_weights(spec)) // len(spec.sparse_layers) // placement.ranks
            )
            count = spec.num_experts // placement.ep_size
            return [dict.fromkeys(spec.sparse_layers, [size // count] * count)]
        layers = [layer for layer in checkpoint.layers if layer not in spec.draft_layers]
        ranks = (replace(placement, ep_rank=rank) for rank in range(placement.ep_size))
        return [
            {at: rank.coded_bytes(checkpoint.forms(at), spec.hidden, spec.width) for at in layers}
            for rank in ranks
        ]

    def workspace_bytes(self, placement: Placement, rows: int) -> int:
        spec, checkpoint, slices = self.spec, self.checkpoint, 1
        if checkpoint:
            groups = (it for at in checkpoint.layers for it in checkpoint.groups(at, placement))
            slices = max((group.pieces for group in groups), default=1)
        shared = checkpoint is None or checkpoint.layout.shares_vectors
        width = len(placement.channels(spec.width))
        pairs = checkpoint is not None and any(map(is_pair, checkpoint.encodings))
        return workspace_bound(rows, spec.top_k, padded(spec.hidden), width, slices, shared, pairs)


def _expert_weights(spec: ModelSpec) -> int:
    return (
        len(spec.sparse_layers)
        * spec.num_experts
        * len(spec.projections)
        * spec.hidden
        * spec.width
    )
