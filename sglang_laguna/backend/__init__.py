"""The SGLang plugin: the only part of the package that imports SGLang's runtime."""

NAME = "laguna_hybrid"
EXL3 = "exl3"  # as a value of `--quantization`, it stands for `FLAG`
FLAG = f"--moe-runner-backend {NAME}"
# More rows than this are no faster for each row, and would only take memory from the KV cache.
MOST_PLANNED_ROWS = 8192
OFFLOAD_FLAG = "--cpu-offload-gb"
SHARED_MEMORY_REFUSAL = (
    f"{OFFLOAD_FLAG} frees nothing where the card and the host share one memory: remove it."
)
