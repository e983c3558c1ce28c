"""A small random model of each family, made and saved by transformers' own class.

`write_family` swaps its experts for quantized ones, in any layout, beside a dequantized twin.
"""

import copy
import re
from dataclasses import replace

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from sglang_laguna.formats.codebooks import MCG, MUL1
from sglang_laguna.formats.encodings import MXFP4, NVFP4, Trellis
from sglang_laguna.formats.experts import Biases, layer_of, padded
from sglang_laguna.formats.synthetic import random_exl3, random_group
from sglang_laguna.models.spec import model_spec
from sglang_laguna.storage.files import read_json, save_tensors, write_json
from sglang_laguna.testing.packs import EXPERTS_ONLY, expert_tensors, matrix_tensors
from tests.models.drafts import add_mtp_layer
from tests.models.recipes import CONFIG_CODE, EXPERTS, HIDDEN, RECIPES, SIZES, VOCAB

DESCRIPTIONS = {
    "stock": {"quantization_config": {"quant_method": "exl3", "bits": 3.0, "codebook": "mul1"}},
    "experts-only": {"quantization_config": EXPERTS_ONLY},
    "rank-sliced": {"hybrid_tr3_tail": {"format": "exl3-trellis", "codebook": "mcg", "bits": 3}},
}
LAYOUTS = tuple(DESCRIPTIONS)
# What exllamav3 makes a trellis of, outside the routed experts.
LINEAR = re.compile(
    r"(.*(\b([qkvo]|qkv)_proj|[qk]v?_[ab]_proj(_with_mqa)?|(gate|up|down)_proj|\bw[123]|in_proj(_qkvz?|_z)?|latent_proj|out_proj"
    r"|mlp\.c_(fc|proj)|\bw(q_[ab]|kv|o_[ab])|linear_fc[12]|\.attn\.qkv|eh_proj|\bhead|lm_head|_proj\.linear))\.weight"
)
# exllamav3 spells the fused projection of Step's tower as a linear layer's.
STEPS_TOWER = {r"\.in_proj_(weight|bias)$": r".in_proj.\1"}
FROM_STEPS_TOWER = {r"\.attn\.in_proj\.": ".attn.in_proj_"}


def write_source(family, folder, **changes):
    recipe = RECIPES[family]
    text = copy.deepcopy(SIZES | recipe.text | changes)
    fields = {"text_config": text, **copy.deepcopy(recipe.wrapper)} if recipe.wrapper else text
    config = AutoConfig.for_model(recipe.model_class or recipe.wrapper_type or family, **fields)
    torch.manual_seed(0)
    model_class = AutoModelForImageTextToText if recipe.wrapper else AutoModelForCausalLM
    model = model_class.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and re.search(
            r"(mlp|moe|mixer)\.(gate|router)\.weight|router\.proj", name
        ):
            parameter.data.normal_(std=HIDDEN**-0.5)  # some classes leave their routers zero
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # routes by token
            table.copy_(torch.rand(VOCAB, EXPERTS).topk(table.shape[1]).indices)
    for name, tensor in model.state_dict().items():
        if re.search(recipe.varied, name):
            tensor += 0.2 * torch.randn(tensor.shape)
    model.save_pretrained(folder)


def write_family(family, layout, root, mtp=False, **changes):
    """Returns the pack, the twin that transformers loads, and the twin as it would be published.

    With `mtp` they have an MTP layer, which transformers neither saves nor loads. Its experts are
    quantized too, unless `mtp` is "source".
    """
    recipe, (twin, pack, published) = (
        RECIPES[family],
        (root / n for n in ("twin", "pack", "published")),
    )
    write_source(family, twin, **changes)
    plain = {name: it.clone() for name, it in load_file(twin / "model.safetensors").items()}
    plain, config = _renamed(plain, recipe.misnamed), read_json(twin / "config.json")
    if mtp:
        add_mtp_layer(family, plain, config)
    spec, rng = model_spec(config).named_as(plain), torch.Generator().manual_seed(0)
    quantized, replaced = {}, {}
    for layer in (*spec.sparse_layers, *spec.draft_layers):
        if spec.router_name(layer) in plain and (mtp != "source" or layer in spec.sparse_layers):
            weights = _random_experts(family, layout, spec, rng)
            sliced = layout == "rank-sliced" and family != "deepseek_v41"
            stored = expert_tensors(spec, layer, weights, sliced=sliced)
            quantized |= (
                _with_divided_up(stored) if family == "mistral4" and layout == "stock" else stored
            )
            decoded = dequantized_experts(spec, layer, weights)
            replaced |= (
                decoded if decoded.keys() <= plain.keys() else stacked(spec, layer, decoded, plain)
            )
    assert replaced.keys() <= plain.keys()
    source = dict(plain)
    if layout == "stock" and family == "glm5_next":
        _join_linear_attention(plain)
    if layout == "stock":
        plain = _renamed(plain, STEPS_TOWER)
    for name, tensor in plain.items() if layout == "stock" else ():
        if name not in replaced and tensor.dim() == 2 and (match := LINEAR.fullmatch(name)):
            quantize = _quantize_mimo if "mimo" in family else _quantize_dense
            replaced[name] = quantize(match[1], tensor, plain, quantized, rng)
    biases = {name: it for name, it in plain.items() if name.endswith(".attn.in_proj.bias")}
    for name, tensor in _renamed(replaced | biases, FROM_STEPS_TOWER).items():
        parts = (
            [name.replace("qkv_proj", f"{it}_proj") for it in "qkv"]
            if name not in source
            else [name]
        )
        source |= {
            part: it.clone() for part, it in zip(parts, tensor.chunk(len(parts)), strict=True)
        }
    save_tensors(twin / "model.safetensors", source)
    write_json(twin / "config.json", config)

    text = config.get("text_config") or config
    for part, fields in [
        (text, recipe.published),
        (config.get("vision_config"), recipe.published_tower),
    ]:
        for key, value in fields.items():
            part[key] = value
            if value is None:
                del part[key]
    if recipe.unwrapped:
        config = text | {"dtype": config["dtype"]}
    if recipe.brings_code:
        config["auto_map"] = {"AutoConfig": "configuration_own.OwnConfig"}
    config["model_type"] = recipe.wrapper_type or family
    config["architectures"] = [recipe.architecture or config["architectures"][0]]
    left = {
        n: it for n, it in plain.items() if n not in replaced and not _is_split_bias(n, quantized)
    }
    for folder, tensors, extras in [
        (pack, left | quantized, DESCRIPTIONS[layout]),
        (published, source, {}),
    ]:
        tensors = _renamed(tensors, recipe.published_names)
        tensors = {n: it for n, it in tensors.items() if not n.startswith(recipe.siblings_only)}
        save_tensors(folder / "model.safetensors", tensors)
        write_json(folder / "config.json", config | extras)
        if "auto_map" in config:
            (folder / "configuration_own.py").write_text(CONFIG_CODE)
    return pack, twin, published


def _renamed(tensors, replacements):
    for pattern, replacement in replacements.items():
        tensors = {re.sub(pattern, replacement, name): it for name, it in tensors.items()}
    return tensors


def _join_linear_attention(plain):
    """As exllamav3 stores GLM-5.3-Flash's."""
    for name in [name for name in plain if name.endswith(".q_conv1d.weight")]:
        attention = name.removesuffix("q_conv1d.weight")
        for joined, leaf in [("qkv_proj", "proj"), ("conv1d", "conv1d")]:
            parts = [plain.pop(f"{attention}{it}_{leaf}.weight") for it in "qkv"]
            plain[f"{attention}{joined}.weight"] = torch.cat(parts)


def _random_experts(family, layout, spec, rng):
    """Few encodings, since on a GPU each set of them is a build."""
    hot = {"experts-only": NVFP4, "rank-sliced": MXFP4 if "v4" in family else NVFP4}.get(layout)
    tail = Trellis(3, MCG if layout == "rank-sliced" else MUL1)
    slices = spec.padded_width // 128 if layout == "rank-sliced" and family != "deepseek_v41" else 1
    ids, count = torch.randperm(spec.num_experts, generator=rng).tolist(), 2 if hot else 0

    def draw(ids, encoding, hidden, width, slices=1):
        group = random_group(ids, [encoding] * len(spec.projections), hidden, width, rng, slices)
        if not spec.family.biased:
            return group
        shapes = (len(ids), 2, width), (len(ids), hidden)
        biases = (torch.randn(shape, generator=rng).div(4).bfloat16().float() for shape in shapes)
        return replace(group, biases=Biases(*biases))

    # Only trellises are stored padded. What lies in the padding must not matter.
    groups = [draw(ids[count:], tail, padded(spec.hidden), spec.padded_width, slices)]
    groups += [draw(ids[:count], hot, spec.hidden, spec.width)] if hot else []
    return layer_of(spec.num_experts, spec.hidden, groups)


def _with_divided_up(stored):
    """As exllamav3 stores them."""
    return {name: it / 128 if name.endswith("up_proj.svh") else it for name, it in stored.items()}


def dequantized_experts(spec, layer, weights):
    found = {}
    for group in weights.groups:
        for slot, expert in enumerate(group.ids):
            for at, matrix in enumerate(group.dequantize(slot)):
                module = spec.matrix_name(layer, expert, spec.projections[at])
                outputs, inputs = spec.matrix_shape(spec.projections[at])
                found[f"{module}.weight"] = matrix[:outputs, :inputs].bfloat16().contiguous()
                if group.biases:
                    bias = (*group.biases.front[slot], group.biases.down[slot])[at]
                    found[f"{module}.bias"] = bias[:outputs].bfloat16()
    return found


def stacked(spec, layer, decoded, plain):
    """For the families that publish their experts in stacks."""

    def stack(projection, suffix="weight"):
        names = (spec.matrix_name(layer, expert, projection) for expert in range(spec.num_experts))
        return torch.stack([decoded[f"{name}.{suffix}"] for name in names])

    def alternating(suffix):
        return torch.stack([stack("gate", suffix), stack("up", suffix)], 2).flatten(1, 2)

    block = spec.block_module(layer)
    if f"{block}.up_proj.weight" in plain:  # Step
        return {f"{block}.{it}_proj.weight": stack(it) for it in spec.projections}
    front, down = f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"
    if f"{front}_bias" in plain:  # gpt-oss
        found = {front: alternating("weight").mT, down: stack("down").mT}
        found |= {f"{front}_bias": alternating("bias"), f"{down}_bias": stack("down", "bias")}
    else:
        found = {front: torch.cat([stack("gate"), stack("up")], 1), down: stack("down")}
        if "vl" in spec.text_config["model_type"]:
            found = {name: it.mT for name, it in found.items()}
    return {name: it.contiguous() for name, it in found.items()}


def _quantize_dense(module, weight, plain, quantized, rng):
    """exllamav3 stores a tower's `qkv` as three matrices, and DeepSeek-V4's `wo_a` by group."""
    parts = [module]
    if module.endswith((".attn.qkv", ".attn.in_proj")):
        parts = [f"{module.rpartition('.')[0]}.{leaf}" for leaf in ("q_proj", "k_proj", "v_proj")]
        biases = plain[f"{module}.bias"].normal_(generator=rng).chunk(3)
        quantized |= {
            f"{part}.bias": bias.clone() for part, bias in zip(parts, biases, strict=True)
        }
    elif module.endswith(".wo_a"):
        parts = [f"{module}.slice.{group}" for group in range(2)]
    outputs, inputs, decoded = len(weight) // len(parts), weight.shape[1], []
    for part in parts:
        matrix = random_exl3((), padded(inputs), padded(outputs), Trellis(4, MUL1), rng)
        matrix.suh.mul_(0.6)  # as large as the weights that it replaces
        quantized |= matrix_tensors(part, matrix)
        decoded.append(matrix.dequantize(torch.bfloat16)[:outputs, :inputs])
    return torch.cat(decoded)


def _quantize_mimo(module, weight, *others):
    """exllamav3 pads value heads to the keys' size, and folds their scale into `o_proj`."""
    if module.endswith("v_proj"):
        heads = _quantize_dense(module, weight.repeat(2, 1), *others).unflatten(0, (-1, 128))
        return heads[:, :64].flatten(0, 1)
    decoded = _quantize_dense(module, weight, *others)
    return (decoded.float() / 0.707).bfloat16() if module.endswith("o_proj") else decoded


def _is_split_bias(name, quantized):
    first_part = re.sub(r"\.attn\.(qkv|in_proj)\.bias$", ".attn.q_proj.bias", name)
    return first_part != name and first_part in quantized
