"""transformers' text model for a checkpoint, without weights."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from sglang_laguna.convert.sources.source import Description
from sglang_laguna.errors import LagunaError
from sglang_laguna.storage.fields import as_integer
from sglang_laguna.storage.files import errors_at

_MAX_VOCABULARY, _MAX_CONTEXT = 1 << 24, 1 << 40


def vocabulary_size(source: Description) -> int:
    with errors_at(source.folder / "config.json"):
        size = source.spec.text_config.get("vocab_size")
        return as_integer(size, "vocab_size", 1, _MAX_VOCABULARY)


def context_length(source: Description) -> int:
    """Zero if the config gives none."""
    with errors_at(source.folder / "config.json"):
        length = source.spec.text_config.get("max_position_embeddings") or 0
        return as_integer(length, "max_position_embeddings", 0, _MAX_CONTEXT)


def empty_model(source: Description) -> Any:
    """On the meta device, but for its rotary tables, and with nothing in place of routed experts.

    It is built by class name: `Auto` classes could pick a checkpoint's code, or SGLang's config.
    """
    path, spec, kind = source.folder / "config.json", source.spec, source.config["model_type"]
    if gap := spec.family.transformers_gap(spec.text_config):
        raise LagunaError(f"{path}: calibration and `eval` run transformers' model; {gap}")
    wrapped = "text_config" in source.config
    classes = (
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if wrapped else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )
    if kind not in classes:
        raise LagunaError(f"{path}: calibration runs transformers' model, and it has no {kind!r}")
    vocabulary_size(source)
    model_class = getattr(transformers, classes[kind])
    fields = {key: value for key, value in source.config.items() if key != "quantization_config"}
    try:
        # transformers saves infinity as an object, which `from_dict` does not read. This copies.
        fields = model_class.config_class._decode_special_floats(fields)
        config = model_class.config_class.from_dict(fields)
        # Its loss needs the routers that probes replace.
        config.get_text_config().output_router_logits = False
        with torch.device("meta"):
            model = model_class(config).eval()
        body = model.get_submodule(body_path(model))
        for name, part in list(model.model.named_children()) if wrapped else ():
            if part is not body:
                setattr(model.model, name, None)
        for embedding in (it for it in body.modules() if hasattr(it, "scalar_embed_scale")):
            embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale)  # in no checkpoint
        for name, rotary in list(body.named_modules()):
            if name.endswith("rotary_emb"):
                body.set_submodule(name, rotary := type(rotary)(config=body.config))
                if not all(table.isfinite().all() for table in rotary.buffers()):
                    raise ValueError("its RoPE settings give frequencies that are not finite")
    except Exception as error:  # config validation raises many unrelated types
        cause = " ".join(str(error).split())
        raise LagunaError(f"transformers refuses {path}: {cause}") from error
    for index in spec.sparse_layers:
        body.layers[index].set_submodule(experts_path(body.layers[index]), nn.Identity())
    return model


def body_path(model: Any) -> str:
    """Of the module that has the embedding and the layers."""
    return "model.language_model" if hasattr(model.model, "language_model") else "model"


def experts_path(layer: nn.Module) -> str:
    """transformers may give a layer's MoE block another name than its checkpoints do."""
    return next(name for name, _ in layer.named_modules() if name.split(".")[-1] == "experts")
