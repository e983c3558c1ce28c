"""The import of the family table that released programs use."""

from sglang_laguna.models.families import FAMILIES
from sglang_laguna.models.family import Family

__all__ = ["FAMILIES", "Family"]
