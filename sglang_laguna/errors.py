"""The error that every refusal raises."""


class LagunaError(Exception):
    """Bad input or an unsupported setting. The message names the cause in one sentence."""
