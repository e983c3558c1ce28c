"""DeepSeek-V3. SGLang builds GLM's later models and DeepSeek-V4 on its MoE block."""

from sglang_laguna.models.family import ALL_TO_ALL, Family, after_dense_layers, clamped_swiglu

DEEPSEEK_V3 = Family(
    sparse_layers=after_dense_layers,
    activation=clamped_swiglu,
    loads_kv_scales=True,
    scales_off_cuda=True,
    all_to_all=ALL_TO_ALL,
)
