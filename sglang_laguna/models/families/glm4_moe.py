"""GLM-4.5 to 4.7."""

from sglang_laguna.models.family import ALL_TO_ALL, ROUTER_BIAS, Family, after_dense_layers

GLM4_MOE = Family(
    sparse_layers=after_dense_layers,
    router_biases=ROUTER_BIAS,
    scales_off_cuda=True,
    all_to_all=ALL_TO_ALL,
)
