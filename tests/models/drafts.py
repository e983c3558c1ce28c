"""MTP layers, which transformers neither saves nor loads, with the tensors that SGLang's have."""

import torch

from sglang_laguna.models.spec import model_spec
from tests.models.twins import mtp_prefixes

MARKOV_RANK = 32


def add_mtp_layer(family, plain, config):
    text = config.get("text_config") or config
    text["mtp_num_hidden_layers" if "qwen" in family else "num_nextn_predict_layers"] = 1
    last, draft = mtp_prefixes(model_spec(config).named_as(plain))
    hidden = text["hidden_size"]

    def copy(source, target):
        """Rolled, so that a draft which got the model's own weights would show."""
        found = {name: it for name, it in plain.items() if name.startswith(source)}
        plain.update({name.replace(source, target): it.roll(1, 0) for name, it in found.items()})

    def norms(prefix, *names, size=hidden):
        for name in names:
            plain[f"{prefix}{name}.weight"] = (1 + 0.1 * torch.randn(size)).bfloat16()

    def linear(name, outputs=hidden, inputs=hidden):
        plain[f"{name}.weight"] = (0.04 * torch.randn(outputs, inputs)).bfloat16()

    copy(last, draft)
    if family == "qwen4_exp":
        norms("mtp.", "pre_fc_norm_embedding")
        norms("mtp.", "pre_fc_norm_hidden", size=text["hc_count"] * hidden)
        linear("mtp.fc_embedding")
        linear("mtp.fc_hidden")
        copy("model.language_model.hyper_connection_mixer.", "mtp.hyper_connection_mixer.")
    elif "qwen" in family:
        norms("mtp.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        linear("mtp.fc", inputs=2 * hidden)
    elif family == "deepseek_v4":
        norms(draft, "enorm", "hnorm", "norm")
        linear(f"{draft}e_proj")
        linear(f"{draft}h_proj")
        copy("model.hc_head.hc_", f"{draft}hc_head_")
    elif family == "deepseek_v41":  # DSpark, in two stages
        text |= {"dspark_target_layer_ids": [0, 1], "dspark_markov_rank": MARKOV_RANK}
        text |= {"dspark_block_size": 4, "dspark_noise_token_id": 3}
        copy(draft, "mtp.1.")
        norms("mtp.", "0.main_norm", "1.norm")
        linear("mtp.0.main_proj", inputs=2 * hidden)
        for name in ("markov_w1", "markov_w2"):
            linear(f"mtp.1.markov_head.{name}", text["vocab_size"], MARKOV_RANK)
        linear("mtp.1.confidence_head.proj", 1, hidden + MARKOV_RANK)
    else:
        last_norm = "final_layernorm" if family == "hy_v3" else "shared_head.norm"
        norms(draft, "enorm", "hnorm", last_norm)
        linear(f"{draft}eh_proj", inputs=2 * hidden)
