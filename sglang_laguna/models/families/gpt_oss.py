"""OpenAI's gpt-oss."""

from sglang_laguna.formats.activation import Activation
from sglang_laguna.models.family import Family, swiglu_limit

GPT_OSS = Family(
    router="router.weight",
    biased=True,
    interleaved=True,
    width_key="intermediate_size",
    # Its config says `silu`, and its code does this.
    activation=lambda config, layer: Activation(
        limit=swiglu_limit(config, usual=7.0), sharpness=1.702, offset=1.0
    ),
    router_biases=("router.bias",),
    loads_only_stacks=True,
)
