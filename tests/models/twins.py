"""transformers' own models of the dequantized twins."""

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from sglang_laguna.models.spec import model_spec
from sglang_laguna.storage.files import read_json, save_tensors, write_json


def load(folder):
    wrapped = "text_config" in read_json(folder / "config.json")
    model_class = AutoModelForImageTextToText if wrapped else AutoModelForCausalLM
    model, report = model_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model


def mtp_prefixes(spec):
    """Of the last layer's tensors, and of the MTP layer's."""
    return (spec.block_module(layer).rpartition(".")[0] + "." for layer in (1, spec.num_layers))


def load_draft(twin):
    """The twin with the MTP layer in the place of its last, and that layer's other tensors."""
    tensors, config = load_file(twin / "model.safetensors"), read_json(twin / "config.json")
    last, draft = mtp_prefixes(model_spec(config).named_as(tensors))
    own = {name.removeprefix(draft): it for name, it in tensors.items() if name.startswith(draft)}
    tensors |= {last + name: it.clone() for name, it in own.items() if last + name in tensors}
    save_tensors(twin.with_name("draft") / "model.safetensors", tensors)
    write_json(twin.with_name("draft") / "config.json", config)
    return load(twin.with_name("draft")), {name: tensor.float() for name, tensor in own.items()}
