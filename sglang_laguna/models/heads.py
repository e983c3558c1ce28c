"""Over how many ranks a model's attention can be divided."""

from sglang_laguna.models.family import Config


def attention_splits(config: Config, tp: int) -> bool:
    """SGLang deals out query heads evenly, and deals out or repeats KV heads."""
    per_layer, kv = config.get("num_attention_heads_per_layer"), config.get("num_key_value_heads")
    heads = per_layer if isinstance(per_layer, list) else [config.get("num_attention_heads")]
    if isinstance(kv, int) and kv > 0 and kv % tp and tp % kv:
        return False
    return all(count % tp == 0 for count in heads if isinstance(count, int))
