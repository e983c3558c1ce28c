from dataclasses import dataclass


@dataclass
class FlashMLASchedMeta:
    """With a schedule already in it, SGLang compiles no kernel to make one."""

    tile_scheduler_metadata: object = ()
    num_splits: object = None
