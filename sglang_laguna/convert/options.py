"""What the command line shows before it loads torch."""

from enum import StrEnum

DEFAULT_TOKENS = 262144
DEFAULT_MIN_ROUTED_TOKENS = 256


class Stage(StrEnum):
    CALIBRATE = "calibrate"
    PLAN = "plan"
    ENCODE = "encode"
    PACK = "pack"
