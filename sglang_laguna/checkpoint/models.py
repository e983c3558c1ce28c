"""The import of the family table that released programs use."""

from sglang_laguna.models.spec import FAMILIES, Family

__all__ = ["FAMILIES", "Family"]
