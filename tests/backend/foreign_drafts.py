"""Small random drafts of each kind, with the tensors that their trainers save."""

from dataclasses import dataclass, field

import torch

from sglang_laguna.storage.files import save_tensors, write_json

HIDDEN, WIDTH, HEAD_DIM, EXPERTS = 256, 512, 64, 4
STEPS = "--speculative-num-steps 2 --speculative-eagle-topk 1 --speculative-num-draft-tokens 3"
SIZES = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": HEAD_DIM}
SIZES |= {"max_position_embeddings": 4096, "dtype": "bfloat16", "tie_word_embeddings": False}
QK_NORMS = {"self_attn.q_norm.weight": [HEAD_DIM], "self_attn.k_norm.weight": [HEAD_DIM]}


@dataclass
class Draft:
    algorithm: str
    config: dict
    tensors: dict
    spare: set = field(default_factory=set)  # those of its tensors that it can do without

    def write(self, folder):
        """Returns the server's flags."""
        write_json(folder / "config.json", self.config)
        save_tensors(folder / "model.safetensors", self.tensors)
        flags = f"--speculative-algorithm {self.algorithm} --speculative-draft-model-path {folder}"
        return flags if self.algorithm in ("DFLASH", "DSPARK") else f"{flags} {STEPS}"


def drawn(shapes, prefix=""):
    rng = torch.Generator().manual_seed(0)
    return {
        prefix + name: (0.04 * torch.randn(shape, generator=rng) + (len(shape) == 1)).bfloat16()
        for name, shape in shapes.items()
    }


def mlp(prefix):
    shapes = {"gate": [WIDTH, HIDDEN], "up": [WIDTH, HIDDEN], "down": [HIDDEN, WIDTH]}
    return {f"{prefix}.{name}_proj.weight": shape for name, shape in shapes.items()}


def attention(inputs=HIDDEN):
    shapes = {f"self_attn.{part}_proj.weight": [HIDDEN, inputs] for part in "qkv"}
    norms = {f"{name}_layernorm.weight": [HIDDEN] for name in ("input", "post_attention")}
    return shapes | norms | {"self_attn.o_proj.weight": [HIDDEN, HIDDEN]}


def config_of(architecture, model_type, target, **more):
    names = {"architectures": [architecture], "model_type": model_type}
    return SIZES | names | {"vocab_size": target["vocab_size"]} | more


def eagle(target):
    config = config_of("LlamaForCausalLMEagle", "llama", target, bias=False)
    shapes = {"embed_tokens.weight": [target["vocab_size"], HIDDEN]}
    shapes |= {"fc.weight": [HIDDEN, 2 * HIDDEN]}
    tensors = drawn(shapes) | drawn(attention() | mlp("mlp"), "layers.0.")
    spare = {"embed_tokens.weight", "layers.0.input_layernorm.weight"}
    return Draft("EAGLE", config, tensors, spare)


def eagle3(target):
    """Its vocabulary is every other token of the target's first 256."""
    features = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "use_aux_hidden_state": True}
    config = config_of("LlamaForCausalLMEagle3", "llama", target, eagle_config=features)
    layer = attention(2 * HIDDEN) | mlp("mlp") | {"hidden_norm.weight": [HIDDEN]}
    shapes = {"fc.weight": [HIDDEN, 3 * HIDDEN], "norm.weight": [HIDDEN]}
    shapes |= {"lm_head.weight": [128, HIDDEN]}
    tokens = torch.arange(target["vocab_size"])
    maps = {"d2t": torch.arange(128), "t2d": (tokens % 2 == 0) & (tokens < 256)}
    tensors = drawn(shapes) | drawn(layer, "midlayer.") | maps
    return Draft("EAGLE3", config | {"draft_vocab_size": 128}, tensors, {"t2d"})


def dflash(target):
    shape = {"block_size": 4, "mask_token_id": target["vocab_size"] - 1, "target_layer_ids": [0, 1]}
    shape |= {"num_target_layers": target["num_hidden_layers"]}
    config = config_of("DFlashDraftModel", "qwen3", target, dflash_config=shape)
    shapes = {"fc.weight": [HIDDEN, 2 * HIDDEN]}
    shapes |= {"norm.weight": [HIDDEN], "hidden_norm.weight": [HIDDEN]}
    tensors = drawn(shapes) | drawn(attention() | mlp("mlp") | QK_NORMS, "layers.0.")
    return Draft("DFLASH", config, tensors)


def dspark(target):
    draft, rank = dflash(target), 32
    shapes = {f"markov_head.markov_w{it}.weight": [target["vocab_size"], rank] for it in (1, 2)}
    # It serves only drafts of varying length, which are off by default.
    confidence = {
        "confidence_head.proj.weight": [1, HIDDEN + rank],
        "confidence_head.proj.bias": [1],
    }
    config = draft.config | draft.config["dflash_config"] | {"markov_rank": rank}
    config |= {"architectures": ["Qwen3DSparkModel"], "markov_head_type": "vanilla"}
    return Draft("DSPARK", config, draft.tensors | drawn(shapes | confidence), set(confidence))


def standalone(target, layer, *names, **more):
    shapes = {"model.embed_tokens.weight": [target["vocab_size"], HIDDEN]}
    shapes |= {"model.norm.weight": [HIDDEN], "lm_head.weight": [target["vocab_size"], HIDDEN]}
    tensors = drawn(shapes) | drawn(attention() | layer, "model.layers.0.")
    return Draft("STANDALONE", config_of(*names, target, **more), tensors)


def tied_with_biases(target):
    layer = mlp("mlp") | {f"self_attn.{part}_proj.bias": [HIDDEN] for part in "qkv"}
    draft = standalone(target, layer, "Qwen2ForCausalLM", "qwen2", tie_word_embeddings=True)
    draft.spare.add("lm_head.weight")
    return draft


def with_experts(target):
    layer = {name: [HIDDEN] for name in QK_NORMS} | {"mlp.gate.weight": [EXPERTS, HIDDEN]}
    for expert in range(EXPERTS):
        layer |= mlp(f"mlp.experts.{expert}")
    sizes = {"num_experts": EXPERTS, "num_experts_per_tok": 2}
    return standalone(target, layer, "OlmoeForCausalLM", "olmoe", **sizes)


def in_fp8(target):
    draft = standalone(target, mlp("mlp") | QK_NORMS, "Qwen3ForCausalLM", "qwen3")
    draft.config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    draft.config["quantization_config"]["weight_block_size"] = [128, 128]
    for name in [name for name in draft.tensors if name.endswith("_proj.weight")]:
        weight = draft.tensors[name]
        draft.tensors[name] = (1024 * weight).to(torch.float8_e4m3fn)
        draft.tensors[f"{name}_scale_inv"] = torch.full([n // 128 for n in weight.shape], 1 / 1024)
    return draft


KINDS = {
    it.__name__: it
    for it in (eagle, eagle3, dflash, dspark, tied_with_biases, with_experts, in_fp8)
}
