"""The two layouts that a conversion writes."""
