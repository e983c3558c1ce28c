"""The SGLang plugin: the only part of the package that imports SGLang's runtime."""

NAME = "laguna_hybrid"
FLAG = f"--moe-runner-backend {NAME}"
# More rows than this are no faster for each row, and would only take memory from the KV cache.
MOST_PLANNED_ROWS = 8192
