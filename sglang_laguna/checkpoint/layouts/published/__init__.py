"""The published Laguna hybrid's layout: an NVFP4 base, a tier map, and a file a tail expert."""
