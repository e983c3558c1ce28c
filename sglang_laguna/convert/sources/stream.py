"""Running transformers' own model one layer at a time, in fp32."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sglang_laguna.convert.sources.expert import DenseExpert
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.errors import LagunaError

_LAYERS = "model.layers."


def compute_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class RoutedExperts(nn.Module):
    """Takes the place of transformers' experts, so that their weights can come from any format."""

    def __init__(self, experts: list[DenseExpert]) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        out = torch.zeros_like(x)
        counts = ids.flatten().bincount(minlength=len(self.experts)).tolist()
        for index, routes in enumerate(ids.flatten().argsort(stable=True).split(counts)):
            if len(routes) > 0:
                rows = routes // ids.shape[1]
                expert = self.experts[index]
                activation = expert.activation(x[rows])
                terms = (activation @ expert.down.mT) * weights.flatten()[routes, None]
                self.observe(index, activation, terms)
                out.index_add_(0, rows, terms)
        return out

    def observe(self, expert: int, activation: torch.Tensor, terms: torch.Tensor) -> None:
        """Called with each expert's activation and its weighted output, for a subclass to use."""


class _Probe(nn.Module):
    """Stands in for a layer: notes what the model passes to it, and returns what it is told to."""

    def __init__(self) -> None:
        super().__init__()
        self.result: torch.Tensor | None = None
        self.seen: tuple[torch.Tensor, tuple[Any, ...], dict[str, Any]]

    def forward(self, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.seen = hidden, args, kwargs
        return hidden if self.result is None else self.result


class StreamedModel:
    """The model with probes for layers.

    Its own forward still embeds, builds masks and rotary tables and computes logits, so nothing
    here depends on the architecture. Hidden states are lists of `[length, hidden]` on the CPU.
    """

    def __init__(self, source: Source, device: torch.device) -> None:
        self._source, self.device = source, device
        self._model = _empty_model(source)
        body = self._model.model
        self._layers = list(body.layers)
        for index in source.spec.sparse_layers:
            self._layers[index].set_submodule(self._experts_path(index), nn.Identity())
        self._stored = self._match_tensors()
        self._probes = [_Probe() for _ in self._layers]
        body.layers = nn.ModuleList(self._probes)
        body.rotary_emb = type(body.rotary_emb)(config=self._model.config).to(device)
        self._load(self._model, "")

    @torch.no_grad()
    def embed(self, rows: list[torch.Tensor]) -> list[torch.Tensor]:
        return [self._trace(row)[0].seen[0][0].cpu() for row in rows]

    @torch.no_grad()
    def advance(
        self, hidden: list[torch.Tensor], index: int, experts: RoutedExperts | None = None
    ) -> None:
        """Run layer `index` over every row, in place, with the source's experts by default."""
        layer = copy.deepcopy(self._layers[index])
        self._load(layer, f"{_LAYERS}{index}.")
        if index in self._source.spec.sparse_layers:
            experts = experts or RoutedExperts(self._source.dense_experts(index, self.device))
            layer.set_submodule(self._experts_path(index), experts)
        length = 0
        for number, row in enumerate(hidden):
            if len(row) != length:
                length = len(row)
                _, args, kwargs = self._trace(torch.zeros(length, dtype=torch.int64))[index].seen
            hidden[number] = layer(row[None].to(self.device), *args, **kwargs)[0].cpu()
            if not hidden[number].isfinite().all():
                raise LagunaError(f"layer {index} of {self._source.folder} gives NaN or infinity")

    @torch.no_grad()
    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """The logits of one row that has been through every layer."""
        self._probes[-1].result = hidden[None].to(self.device)
        tokens = torch.zeros(1, len(hidden), dtype=torch.int64, device=self.device)
        return self._model(input_ids=tokens, use_cache=False).logits[0]

    def _trace(self, tokens: torch.Tensor) -> list[_Probe]:
        self._probes[-1].result = None
        self._model.model(input_ids=tokens[None].to(self.device), use_cache=False)
        return self._probes

    def _experts_path(self, index: int) -> str:
        return self._source.spec.experts_module(index).removeprefix(f"{_LAYERS}{index}.")

    def _match_tensors(self) -> dict[str, str]:
        """The checkpoint's name for each of the model's tensors. Neither may have any left over."""
        rules = get_checkpoint_conversion_mapping(self._model.config.model_type) or []
        stored = {}
        for name in self._source.other_weights():
            renamed = name
            for rule in rules:
                if isinstance(rule, WeightRenaming):
                    renamed = rule.rename_source_key(renamed)[0]
            stored[renamed] = name
        if self._model.config.tie_word_embeddings:
            stored.setdefault("lm_head.weight", stored.get("model.embed_tokens.weight", ""))
        wanted = self._model.state_dict().keys()
        folder, kind = self._source.folder, type(self._model).__name__
        if missing := sorted(wanted - stored.keys()):
            raise LagunaError(f"{folder} lacks {missing[0]}, which transformers' {kind} needs")
        if extra := sorted(stored.keys() - wanted):
            raise LagunaError(f"{folder} holds {stored[extra[0]]}, which {kind} has no place for")
        return stored

    def _load(self, module: nn.Module, prefix: str) -> None:
        tensors, by_name = {}, {}
        for key, empty in module.state_dict().items():
            name = self._stored[prefix + key]
            if name not in by_name:  # tied embeddings are read once
                by_name[name] = self._source.read_dense(name, self.device)
            if by_name[name].shape != empty.shape:
                raise LagunaError(
                    f"{name} in {self._source.folder} has shape {list(by_name[name].shape)}, "
                    f"but config.json makes it {list(empty.shape)}"
                )
            tensors[key] = by_name[name]
        module.load_state_dict(tensors, strict=True, assign=True)


def _empty_model(source: Source) -> Any:
    """Build by class name: `Auto` classes could pick a checkpoint's code, or SGLang's config."""
    model_class = getattr(
        transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[source.config["model_type"]]
    )
    fields = {key: value for key, value in source.config.items() if key != "quantization_config"}
    fields["output_router_logits"] = False  # its loss needs the routers that probes replace
    if (scores := fields.get("moe_router_score_func", "sigmoid")) != "sigmoid":
        raise LagunaError(
            f"{source.folder / 'config.json'} sets moe_router_score_func to {scores!r}, "
            "but transformers can only route by sigmoid"
        )
    try:
        config = model_class.config_class.from_dict(copy.deepcopy(fields))
        with torch.device("meta"):
            return model_class(config).eval()
    except Exception as error:  # config validation raises many unrelated types
        cause = " ".join(str(error).split())
        raise LagunaError(
            f"transformers refuses {source.folder / 'config.json'}: {cause}"
        ) from error
