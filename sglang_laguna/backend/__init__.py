"""The SGLang plugin: the only part of the package that imports SGLang's runtime."""

NAME = "laguna_hybrid"
FLAG = f"--moe-runner-backend {NAME}"
