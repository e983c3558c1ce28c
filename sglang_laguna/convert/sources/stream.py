"""Running transformers' own model one layer at a time, forwards or backwards."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from sglang_laguna.convert.sources.model import body_path, empty_model, experts_path
from sglang_laguna.convert.sources.names import stored_names
from sglang_laguna.convert.sources.routed import RoutedExperts
from sglang_laguna.convert.sources.source import Source
from sglang_laguna.convert.sources.tables import MappedTable
from sglang_laguna.errors import LagunaError

# A batch of rows holds at most this many hidden values, and this many tokens. On a GPU it is large,
# since experts that do not fit there are copied over once for each batch.
_BATCH_VALUES = 1 << 26
_BATCH_TOKENS = {"cuda": 16384, "cpu": 2048}
_POSITIONS_AT_ONCE = 256
# Under sparse attention a layer is given, and returns, the positions that it attends to.
_CHOSEN = "prev_topk_indices"
_TABLE = "ngram_embedding"
# Is given the source's modules that make up one of the model's linear layers, and its input.
Watcher = Callable[[tuple[str, ...], torch.Tensor], None]


class _Probe(nn.Module):
    """Stands in for a layer: notes what the model passes to it, and returns what it is told to."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.block_type = getattr(layer, "block_type", None)  # by which Nemotron picks its mask
        self.result: torch.Tensor | None = None
        self.seen: tuple[torch.Tensor, tuple[Any, ...], dict[str, Any]]

    def forward(self, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.seen = hidden, args, kwargs
        out = hidden if self.result is None else self.result
        return (out, None) if _CHOSEN in kwargs else out


class StreamedModel:
    """The model with probes for layers.

    Its own forward still embeds, builds masks and rotary tables and computes logits, so nothing
    here depends on the architecture. Hidden states are lists of `[length, ...]` on the CPU,
    in fp32 whatever `dtype` the products are computed in.
    """

    def __init__(
        self,
        source: Source,
        rows: list[torch.Tensor],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`rows` are the tokens behind the hidden states, which some models' layers look at."""
        self._source, self._rows, self.device, self.dtype = source, rows, device, dtype
        self._model = empty_model(source)
        body = self._body = self._model.get_submodule(body_path(self._model))
        self._layers = list(body.layers)
        self._stored = stored_names(self._model, source)
        self._probes = list(map(_Probe, self._layers))
        body.layers = nn.ModuleList(self._probes)
        self._load(self._model, "")

    @torch.no_grad()
    def embed(self) -> list[torch.Tensor]:
        return [self._trace(row[None])[0].seen[0][0].cpu() for row in self._rows]

    @torch.no_grad()
    def advance(
        self, hidden: list[torch.Tensor], index: int, experts: RoutedExperts | None = None
    ) -> None:
        """Run layer `index` over every row, in place, with the source's experts by default."""
        self._run(self._layer(index, experts), hidden, index)

    def retreat(
        self,
        hidden: list[torch.Tensor],
        gradients: list[torch.Tensor],
        index: int,
        experts: RoutedExperts | None = None,
    ) -> None:
        """Turn gradients at the output of layer `index` into those at its input, `hidden`."""
        layer = self._layer(index, experts)
        for rows, args, kwargs in self._batches(hidden, index):
            entering = torch.stack(hidden[rows]).to(self.device).requires_grad_()
            with torch.enable_grad(), self._autocast():
                out = _states(layer(entering, *args, **kwargs))
            (found,) = torch.autograd.grad(out, entering, torch.stack(gradients[rows]).to(out))
            self._store(gradients[rows], found, index)

    @torch.no_grad()
    def watch(self, hidden: list[torch.Tensor], index: int, watcher: Watcher) -> None:
        """`advance`, showing each linear layer's inputs. After the last layer comes the head."""
        if index < len(self._layers):
            layer = self._layer(index, None)
            for name, module in layer.named_modules():
                self._attach(watcher, module, f"{self._prefix(index)}{name}")
            self._run(layer, hidden, index)
            return
        head = self._model.lm_head
        hooks = [self._attach(watcher, head, "lm_head")]
        hooks.append(head.register_forward_pre_hook(lambda _, given: given[0][:, :0]))  # no logits
        for row in hidden:
            self.logits(row)
        for hook in filter(None, hooks):
            hook.remove()

    @torch.no_grad()
    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """The logits of one row that has been through every layer."""
        return self._head(hidden.to(self.device))

    def fisher_gradient(self, hidden: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
        """A random gradient at the last layer's output, whose covariance is the Fisher information.

        So half its squared product with a small change is, on average, the KL that this causes.
        A sampled label has that covariance too, but is far noisier where the model is sure.
        """
        parts = []
        for states in hidden.split(_POSITIONS_AT_ONCE):
            leaving = states.to(self.device, copy=True).requires_grad_()
            with torch.enable_grad(), self._autocast():
                logits = self._head(leaving)
            chances = logits.detach().float().softmax(-1)
            probe = torch.empty_like(chances).bernoulli_(generator=rng).mul_(2).sub_(1)
            probe *= chances.sqrt()
            probe -= chances * probe.sum(-1, keepdim=True)
            parts += torch.autograd.grad(logits, leaving, probe.to(logits))
        return torch.cat(parts).cpu()

    def _run(self, layer: nn.Module, hidden: list[torch.Tensor], index: int) -> None:
        for rows, args, kwargs in self._batches(hidden, index):
            with self._autocast():
                out = layer(torch.stack(hidden[rows]).to(self.device), *args, **kwargs)
            self._store(hidden[rows], _states(out), index)

    def _attach(self, watcher: Watcher, module: nn.Module, name: str) -> RemovableHandle | None:
        if not isinstance(module, nn.Linear):
            return None
        stored = tuple(it.removesuffix(".weight") for it in self._stored[f"{name}.weight"].names)
        return module.register_forward_pre_hook(lambda _, given: watcher(stored, given[0]))

    def _prefix(self, index: int) -> str:
        return f"{body_path(self._model)}.layers.{index}."

    def _head(self, hidden: torch.Tensor) -> torch.Tensor:
        self._probes[-1].result = hidden[None]
        tokens = torch.zeros(1, len(hidden), dtype=torch.int64, device=self.device)
        return self._model(input_ids=tokens, use_cache=False).logits[0]

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def _layer(self, index: int, experts: RoutedExperts | None) -> nn.Module:
        layer = copy.deepcopy(self._layers[index])
        prefix = self._prefix(index)
        for name in [name for name, _ in layer.named_modules() if name.endswith(_TABLE)]:
            names = self._stored[f"{prefix}{name}.weight"].names
            layer.set_submodule(name, MappedTable(self._source.base, names))
        self._load(layer, prefix)
        if index in self._source.spec.sparse_layers:
            if experts is None:
                experts = RoutedExperts(self._source.dense_experts(index, self.device, self.dtype))
            experts.activation = self._source.spec.activation(index)
            layer.set_submodule(experts_path(layer), experts)
        return layer

    def _batches(
        self, hidden: list[torch.Tensor], index: int
    ) -> Iterator[tuple[slice, tuple[Any, ...], dict[str, Any]]]:
        """Runs of equally long rows, with the masks and rotary tables that the layer takes."""
        tokens = min(
            _BATCH_TOKENS[self.device.type], _BATCH_VALUES // self._source.spec.model_hidden
        )
        start = 0
        for length, run in groupby(hidden, len):
            end, size = start + len(list(run)), max(1, tokens // length)
            for first in range(start, end, size):
                rows = slice(first, min(first + size, end))
                _, args, kwargs = self._trace(torch.stack(self._rows[rows]))[index].seen
                if _CHOSEN in kwargs:
                    kwargs[_CHOSEN] = self._every_position(rows.stop - first, length)
                yield rows, args, kwargs
            start = end

    def _every_position(self, count: int, length: int) -> torch.Tensor | None:
        """What an earlier layer chose to attend to, in rows so short that it leaves nothing out."""
        config = self._body.config
        if "shared" not in config.indexer_types:
            return None
        if length > config.index_topk:
            raise LagunaError(
                f"layers of {self._source.folder} share a choice of {config.index_topk} positions, "
                f"which cannot be followed one layer at a time in rows of {length} tokens"
            )
        positions = torch.arange(length, dtype=torch.int32, device=self.device)
        return torch.minimum(positions, positions[:, None]).expand(count, -1, -1)

    def _store(self, rows: list[torch.Tensor], batch: torch.Tensor, index: int) -> None:
        if not batch.isfinite().all():
            raise LagunaError(f"layer {index} of {self._source.folder} gives NaN or infinity")
        for row, values in zip(rows, batch, strict=True):
            row.copy_(values)

    @torch.no_grad()
    def _trace(self, tokens: torch.Tensor) -> list[_Probe]:
        self._probes[-1].result = None
        self._body(input_ids=tokens.to(self.device), use_cache=False)
        return self._probes

    def _load(self, module: nn.Module, prefix: str) -> None:
        tensors, by_name = {}, {}
        for key, empty in module.state_dict().items():
            names, axis = self._stored[prefix + key]
            if (name := names[0]) not in by_name:  # tied embeddings are read once
                parts = [self._source.read_dense(part, self.device) for part in names]
                by_name[name] = torch.cat(parts, axis) if len(parts) > 1 else parts[0]
            if by_name[name].shape != empty.shape:
                raise LagunaError(
                    f"{name} in {self._source.folder} has shape {list(by_name[name].shape)}, "
                    f"but config.json makes it {list(empty.shape)}"
                )
            tensors[key] = by_name[name]
        module.load_state_dict(tensors, strict=True, assign=True)
        module.requires_grad_(False).to(self.device)  # its rotary tables are in no checkpoint


def _states(out: Any) -> torch.Tensor:
    return out[0] if isinstance(out, tuple) else out
