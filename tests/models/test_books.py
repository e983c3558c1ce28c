"""Taking each kind of tensor out of a pack of each family, and putting others in.

The start must be refused by the tensor's name, or else the model must be the same as before.
A tensor that is put in must be refused, unless a table here calls it needless.
"""

import re
import shutil
from unittest import mock

import pytest
import torch

from sglang_laguna.errors import LagunaError
from sglang_laguna.models import inventory
from sglang_laguna.models.families import FAMILIES
from sglang_laguna.models.needless import is_never_built
from tests.backend.models import write_family as write_published
from tests.checkpoint.packs import GOLDEN
from tests.models import recipes, writers
from tests.models.reloading import behaviour, reloading

pytestmark = pytest.mark.in_sglang

GOLDEN_PACKS = {"laguna": "laguna-mul1", "qwen3_moe": "qwen3-mixed"}
TRELLIS = r"\.(trellis|suh|svh|mul1|mcg)$"
# By default, one kind in so many is taken out, and the families take turns.
SAMPLE = 10

# What SGLang calls a stored module, where the message can name only its parameter.
PARAMETERS = {
    r"^([qkv]|index_[qk])_proj$": "qkv_proj|fused_qkv",
    r"^(gate_proj|up_proj|w1|w3)$": "gate_up_proj|w13",
    r"^(w2|down_proj)$": "down_proj|w2",
    r"^(q_a_proj|kv_a_proj_with_mqa)$": "fused_qkv_a_proj",
    r"^(wq_a|wkv|qkv_proj|[bfg]_(._)?proj)$": "wqkv_a|fused_",
    r"^in_proj_": "in_proj_",
    r"conv1d$": "conv1d",
    r"^(wk|weights_proj)$": "wk_weights_proj",
    r"^(attn|ffn)_norm$|^norm$": "norm",
    r"^(embed|head)$": "embed_tokens|lm_head",
    r"^(out_proj|wo)$": r"\.proj|out_proj",
    r"^(c_fc|c_proj|in_proj)$": "fc1|fc2|qkv_proj",
    r"^A_log$": r"\.A\b",
    r"^embeddings$": "embed_tokens",
    r"^final_layernorm$": "shared_head.norm",
    r"^wqkv$": "qkv_proj",
    r"^(input|output)_linear$": "experts",
}

ONE, WEIGHT = torch.ones(()), torch.ones(128, 128).bfloat16()
VECTOR = torch.ones(recipes.HIDDEN).bfloat16()
# In these names, LAYER is the model's last layer, and BEYOND is a layer that it does not have.
REFUSED = {
    "adapter.weight": WEIGHT,
    "LAYER.adapter.weight": WEIGHT,
    "LAYER.ATTENTION.sinks": VECTOR,
    "BEYOND.input_layernorm.weight": VECTOR,
}
BESIDE = ("bias", "pre_quant_scale")  # a linear layer
NEEDLESS = {
    "LAYER.ATTENTION.rotary_emb.inv_freq": VECTOR,
    "LAYER.ATTENTION.rotary_emb.cos_cached": WEIGHT,
    "LAYER.ATTENTION.k_scale": ONE * 2,
    "LAYER.ATTENTION.v_scale": ONE * 2,
    "LAYER.ATTENTION.OUTPUT.input_scale": ONE * 2,
    "BEYOND.eh_proj.weight": WEIGHT,
    "BEYOND.input_layernorm.weight": VECTOR,
    "mtp.layers.7.input_layernorm.weight": VECTOR,
}


def write_pack(family, root):
    if family in GOLDEN_PACKS:
        return shutil.copytree(GOLDEN / "packs" / GOLDEN_PACKS[family], root / "pack")
    if family == "granitemoe":
        write_published(family, root / "pack", root / "twin")
        (root / "pack/model.safetensors.index.json").unlink()
        return root / "pack"
    return writers.write_family(family, "stock", root, mtp=family in recipes.WITH_MTP)[0]


@pytest.fixture(params=[family for family in FAMILIES if family not in recipes.TOO_NEW])
def pack(request, tmp_path):
    return write_pack(request.param, tmp_path), list(FAMILIES).index(request.param)


@pytest.mark.parametrize("step", [SAMPLE, pytest.param(1, marks=pytest.mark.thorough)])
def test_tensors_taken_out_and_put_in(pack, step):
    folder, turn = pack
    with reloading(folder) as loader:
        chosen = kinds(loader)[turn % step :: step]
        faults = [without(loader, names) for names in chosen]
        linears = {it[0].rpartition(".")[0] for it in chosen if is_linear(loader, it)}
        linears -= {"mtp.1.confidence_head.proj"}  # which this launch does not build
        linears = {it for it in linears if not is_never_built(loader.spec, it)}
        names = {f"{it}.{suffix}" for it in linears for suffix in BESIDE} - loader.tensors.keys()
        extra = {name: beside(loader, name) for name in names}
        extra |= {named(loader, name): it for name, it in REFUSED.items()}
        for draft in (False, True):
            own = {name: it for name, it in extra.items() if is_drafts(loader, name) == draft}
            faults.append(unnamed(loader, own, draft))
        assert not any(faults), "\n".join(filter(None, faults))
        needless = {named(loader, name): it.clone() for name, it in NEEDLESS.items()}
        assert not differences(loader, loader.tensors | needless)
        if loader.spec.family is FAMILIES["qwen3_5_moe_text"]:  # as exllamav3 names it
            wrapped = {
                re.sub(r"^model\.", "model.language_model.", name): it
                for name, it in loader.tensors.items()
            }
            assert not differences(loader, wrapped)


def is_drafts(loader, name):
    return loader.spec.any_layer_of(name) in loader.spec.draft_layers or name.startswith("mtp.")


def kinds(loader):
    """One tensor of each kind. A trellis matrix goes as a whole, and one also piece by piece."""
    found = {}
    for name in sorted(loader.tensors):
        module = re.sub(TRELLIS, "", name)
        kind = loader.spec.is_draft(name), re.sub(r"\.\d+(\.|$)", ".N.", module)
        first, names = found.setdefault(kind, (module, []))
        names += [name] * (module == first)
    wholes = [names for _, names in found.values()]
    matrices = [names for names in wholes if len(names) > 1]
    pieces = [[name] for names in matrices[:1] for name in names if name.endswith(("h", "trellis"))]
    return wholes + pieces


def is_linear(loader, names):
    return len(names) > 1 or (names[0].endswith(".weight") and loader.tensors[names[0]].dim() == 2)


def beside(loader, name):
    """A value for each output of the module."""
    module = name.rpartition(".")[0]
    outputs = loader.tensors.get(f"{module}.svh", loader.tensors.get(f"{module}.weight"))
    return torch.full((len(outputs),), 2.0).bfloat16()


def named(loader, name):
    prefix, last = loader.spec.layer_prefix, loader.spec.num_layers - 1
    attention, output = ("attn", "wo_b") if prefix == "layers." else ("self_attn", "o_proj")
    if prefix == "backbone.layers.":  # its last layer is an MLP
        attention, last = "mixer", last - 1
    words = {"LAYER": f"{prefix}{last}", "BEYOND": f"{prefix}{last + 7}"}
    words |= {"ATTENTION": attention, "OUTPUT": output}
    return ".".join(words.get(word, word) for word in name.split("."))


def without(loader, names):
    """What goes wrong, if anything, when these tensors are missing."""
    left = {name: it for name, it in loader.tensors.items() if name not in names}
    draft = loader.spec.is_draft(names[0])
    try:
        loader.load(left, draft)
    except LagunaError as error:
        words = [
            it for it in names[0].split(".") if not re.fullmatch(r"\d+|slice|linear|weight", it)
        ]
        word = words[-2] if re.search(TRELLIS + r"|\.bias$", names[0]) else words[-1]
        spellings = [word, *(it for stored, it in PARAMETERS.items() if re.search(stored, word))]
        message = str(error).replace(str(loader.folder), "")
        return None if re.search("|".join(spellings), message) else f"{names}: {message}"
    changed = differences(loader, left, draft)
    return f"it starts without {names}, which changes {changed}" if changed else None


def unnamed(loader, extra, draft=False):
    """What goes wrong, if anything, when these are added. Each must be named in some refusal."""
    while extra:
        try:
            with mock.patch.object(inventory, "_LISTED", 1000):
                loader.load(
                    loader.tensors | {name: it.clone() for name, it in extra.items()}, draft
                )
            return f"it starts with {sorted(extra)}"
        except LagunaError as error:
            words = set(re.findall(r"\w[\w.]*\w", str(error)))
            left = {n: it for n, it in extra.items() if not is_named(loader, n, words)}
            if len(left) == len(extra):
                return f"{error} names none of {sorted(extra)}"
        extra = left
    return None


def is_named(loader, name, words):
    """A module that exllamav3 slices or joins goes by its name in the source."""
    return not words.isdisjoint([name, *loader.spec.source_names(name.replace(".slice.0", ""))])


def differences(loader, tensors, draft=False):
    """From the whole pack's model. A draft gets its embedding and head later."""
    found, expected = (behaviour(loader.load(it, draft)) for it in (tensors, loader.tensors))
    assert found.keys() == expected.keys()
    names = (name for name in found if not (draft and re.search("embed_tokens|lm_head", name)))
    return [name for name in names if not torch.equal(found[name], expected[name])]
