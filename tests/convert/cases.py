"""Small sources, and ways to convert them and to look at the result."""

import hashlib
import json
import random
import re
import shutil
from dataclasses import replace

import torch
import transformers

from sglang_laguna.checkpoint.dense import replaced_names
from sglang_laguna.checkpoint.hybrid import open_checkpoint
from sglang_laguna.checkpoint.nvfp4_layouts import COMPRESSED_TENSORS, MODELOPT
from sglang_laguna.convert import pipeline
from sglang_laguna.convert.request import Request
from sglang_laguna.convert.settings import CalibrationOptions, PlanOptions
from sglang_laguna.convert.work.begun import read_begun
from sglang_laguna.models.spec import PROJECTIONS
from sglang_laguna.storage.checksums import CHECKSUMS_NAME, read_checksums
from sglang_laguna.storage.files import read_json, save_tensors, write_json
from sglang_laguna.storage.tensor_folder import TensorFolder
from sglang_laguna.testing.random_model import RandomLaguna
from sglang_laguna.testing.writers import write_dequantized, write_stock

LAGUNA = RandomLaguna(hidden=128, num_experts=4, dense_width=128, max_positions=256)
TOKENS = 600  # two whole rows and a short one
SIZES = {
    "vocab_size": LAGUNA.vocab,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
}


def write_source(kind, folder):
    if kind == "uneven":
        _write_uneven(folder)
    elif kind == "granite":
        config = transformers.GraniteMoeConfig(
            **SIZES,
            intermediate_size=128,
            num_local_experts=4,
            tie_word_embeddings=True,
            embedding_multiplier=3.0,
            residual_multiplier=0.5,
            logits_scaling=2.0,
        )
        _write_transformers(transformers.GraniteMoeForCausalLM, config, folder)
    elif kind in ("qwen", "padded"):
        config = transformers.Qwen3MoeConfig(
            **SIZES,
            intermediate_size=128,
            moe_intermediate_size=128 if kind == "qwen" else 192,
            num_experts=4,
            head_dim=64,
        )
        _write_transformers(transformers.Qwen3MoeForCausalLM, config, folder)
    elif kind == "bf16":
        write_dequantized(LAGUNA, folder, torch.bfloat16)
    else:
        flavour = MODELOPT if "modelopt" in kind else COMPRESSED_TENSORS
        plain = (2,) if "mixed" in kind else ()
        write_stock(replace(LAGUNA, flavour=flavour, bf16_layers=plain, kv_scales=(2, 3)), folder)


def _write_transformers(model_class, config, folder):
    torch.manual_seed(0)
    model_class(config).bfloat16().save_pretrained(folder)
    write_dequantized(LAGUNA, folder / "laguna")
    for path in (folder / "laguna").glob("tokenizer*"):
        path.rename(folder / path.name)
    shutil.rmtree(folder / "laguna")


def _write_uneven(folder):
    """Like a trained model, it has experts that matter more, and tokens of their own for each."""
    write_source("qwen", folder)

    def shape(tensors):
        tensors["model.embed_tokens.weight"] *= 30
        for name, tensor in tensors.items():
            if found := re.search(r"layers\.(\d)\.mlp\.experts\.(\d)\.down", name):
                tensor *= 0.5 ** ((int(found[1]) + int(found[2])) % 4)

    edit_weights(folder, shape)


def edit_weights(folder, edit):
    base = TensorFolder(folder)
    tensors = {name: base.read(name) for name in base.names}
    edit(tensors)
    for path in folder.glob("model*"):
        path.unlink()
    save_tensors(folder / "model.safetensors", tensors)


def edited_copy(source, folder, edit=None, **config):
    shutil.copytree(source, folder)
    if edit:
        edit_weights(folder, edit)
    if config:
        merged = read_json(folder / "config.json") | config
        write_json(folder / "config.json", {k: v for k, v in merged.items() if v is not ...})
    return folder


def later(stage, source, out, **options):
    """A stage run alone, with no settings on its command line."""
    return convert(source, out, None, stage=stage, min_routed_tokens=None, **options)


def same_bytes(first, second):
    flat = (tensor.reshape(-1).view(torch.uint8) for tensor in (first, second))
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(*flat)


def relative(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


def write_text(path, seed=0, letters=567):
    rng = random.Random(seed)
    lines = ("".join(chr(rng.randrange(33, 33 + letters)) for _ in range(60)) for _ in range(60))
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def request(source, out, text, tokens=TOKENS, **options):
    """A new output with no size gets TR3 with plain rounding, which is the quickest."""
    is_new = text and not (out.is_dir() and read_begun(out))
    if is_new and not {"bpw", "rates", "linear_bits", "codebook", "engine"} & options.keys():
        options.setdefault("compensate", False)
        if not {"tier", "expert_gib"} & options.keys():
            options["tier"] = "TR3"
    options.setdefault("min_routed_tokens", 8)
    plan = {key: options.pop(key) for key in PlanOptions.__annotations__ if key in options}
    calibration = CalibrationOptions(text, tokens if text else None)
    return Request(str(source), out, calibration, PlanOptions(**plan), **options)


def convert(*arguments, **options):
    return pipeline.convert(request(*arguments, **options))


def contents(folder):
    """Each file's digest. safetensors orders its metadata at random, so headers are parsed."""
    digests = {}
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        data, header = path.read_bytes(), None
        if path.suffix == ".safetensors":
            end = 8 + int.from_bytes(data[:8], "little")
            data, header = data[end:], json.loads(data[8:end])
        elif path.name == CHECKSUMS_NAME:
            data = repr(list(read_checksums(path.parent))).encode()
        digests[str(path.relative_to(folder))] = header, hashlib.sha256(data).hexdigest()
    return digests


def write_dequantized_copy(out, folder):
    """A converted model as a plain checkpoint, which `from_pretrained` can load."""
    hybrid, base = open_checkpoint(out), TensorFolder(out)
    spec, tensors = hybrid.spec, {}
    for module, matrix in hybrid.layout.dense.items():
        tensors[f"{module}.weight"] = matrix.decode("cpu", torch.float32)
    replaced = {name for name in replaced_names(hybrid.layout.dense) if "bias" not in name}
    for name in base.names - replaced:
        tensor = spec.parse(name)
        if not name.endswith("_scale") and not (tensor and tensor.layer in hybrid.layers):
            tensors[name] = base.read(name).float()
    for layer in hybrid.layers:
        weights = hybrid.read_layer(layer)
        for tier in weights.groups:
            for slot, expert in enumerate(tier.ids):
                for projection, matrix in zip(PROJECTIONS, tier.dequantize(slot), strict=True):
                    rows, columns = spec.matrix_shape(projection)
                    name = f"{spec.matrix_name(layer, expert, projection)}.weight"
                    tensors[name] = matrix[:rows, :columns]
    save_tensors(folder / "model.safetensors", tensors)
    write_json(
        folder / "config.json",
        {k: v for k, v in hybrid.config.items() if k != "quantization_config"},
    )
    return folder


def whole_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
