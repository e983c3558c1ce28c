"""Bounds on a config's sizes, far above any real model's. Other libraries allocate by them."""

from __future__ import annotations

import re

from sglang_laguna.models.family import MAX_LAYERS, Config
from sglang_laguna.storage.fields import as_number, wrong

MAX_CHANNELS = 1 << 17
# By the end of a key. The first that matches holds.
_LIMITS = (
    (re.compile("(^|_)(num_hidden_layers|n_layers|depth)$"), MAX_LAYERS),
    (re.compile("(^|_)heads$"), 1 << 12),
    (re.compile("(^|_)(head_dim|head_size|rotary_dim)$"), 1 << 13),
    (re.compile("(^|_)(hidden_size|lora_rank|num_labels|experts)$"), MAX_CHANNELS),
    (re.compile("(^|_)intermediate_size$"), 1 << 20),
    (re.compile("^vocab_size$"), 1 << 23),
    (re.compile("^max_position_embeddings$"), 1 << 27),
)


def check_limits(config: Config) -> None:
    """Also in the configs of its parts, such as `text_config` and `vision_config`."""
    waiting = [("", config)]
    while waiting:
        path, part = waiting.pop()
        for key, value in part.items():
            if isinstance(value, dict):
                if key.endswith("_config") and key != "quantization_config":
                    waiting.append((f"{path}{key}.", value))
            elif limit := next((it for end, it in _LIMITS if end.search(key)), None):
                is_number = isinstance(value, int | float) or str(value).strip().isdecimal()
                if is_number and value not in (True, False) and as_number(value, key) > limit:
                    raise wrong(path + key, value, f"at most {limit}")
