"""transformers' model for a checkpoint, without weights, and the checkpoint's name for each."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sglang_laguna.convert.sources.source import Description, Source
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.fields import as_integer
from sglang_laguna.storage.files import errors_at

LAYERS = "model.layers."
_MAX_VOCABULARY = 1 << 24


def vocabulary_size(source: Description) -> int:
    with errors_at(source.folder / "config.json"):
        size = source.spec.text_config.get("vocab_size")
        return as_integer(size, "vocab_size", 1, _MAX_VOCABULARY)


def empty_model(source: Description) -> Any:
    """On the meta device, but for its rotary tables, and with nothing in place of routed experts.

    It is built by class name: `Auto` classes could pick a checkpoint's code, or SGLang's config.
    """
    path, spec, kind = source.folder / "config.json", source.spec, source.config["model_type"]
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise LagunaError(f"{path}: calibration runs transformers' model, and it has no {kind!r}")
    if gap := spec.family.transformers_gap(spec.text_config):
        raise LagunaError(f"{path}: {gap}")
    vocabulary_size(source)
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])
    fields = {key: value for key, value in source.config.items() if key != "quantization_config"}
    fields["output_router_logits"] = False  # its loss needs the routers that probes replace
    try:
        config = model_class.config_class.from_dict(copy.deepcopy(fields))
        with torch.device("meta"):
            model = model_class(config).eval()
        body = model.model
        body.rotary_emb = type(body.rotary_emb)(config=model.config)
        if not all(table.isfinite().all() for table in body.rotary_emb.buffers()):
            raise ValueError("its RoPE settings give frequencies that are not finite")
    except Exception as error:  # config validation raises many unrelated types
        cause = " ".join(str(error).split())
        raise LagunaError(f"transformers refuses {path}: {cause}") from error
    for index in spec.sparse_layers:
        body.layers[index].set_submodule(experts_path(body.layers[index]), nn.Identity())
    return model


def experts_path(layer: nn.Module) -> str:
    """transformers may give a layer's MoE block another name than its checkpoints do."""
    return next(name for name, _ in layer.named_modules() if name.endswith(".experts"))


def stored_names(model: Any, source: Source) -> dict[str, str]:
    """The checkpoint's name for each of the model's tensors. Neither may have any left over."""
    rules = get_checkpoint_conversion_mapping(model.config.model_type) or []
    stored = {}
    for name in source.other_weights():
        renamed = name
        for rule in rules:
            if isinstance(rule, WeightRenaming):
                renamed = rule.rename_source_key(renamed)[0]
        stored[renamed] = name
    if model.config.tie_word_embeddings:
        stored.setdefault("lm_head.weight", stored.get("model.embed_tokens.weight", ""))
    wanted, folder, kind = model.state_dict().keys(), source.folder, type(model).__name__
    if missing := sorted(wanted - stored.keys()):
        raise LagunaError(f"{folder} lacks {missing[0]}, which transformers' {kind} needs")
    if extra := sorted(stored.keys() - wanted):
        raise LagunaError(f"{folder} holds {stored[extra[0]]}, which {kind} has no place for")
    return stored
