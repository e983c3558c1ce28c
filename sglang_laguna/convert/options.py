"""What the command line shows before it loads torch."""

from enum import StrEnum

DEFAULT_TOKENS = 262144
DEFAULT_MIN_ROUTED_TOKENS = 256
LEAST_BPW, MOST_BPW = 1.5, 8.0


class Stage(StrEnum):
    CALIBRATE = "calibrate"
    PLAN = "plan"
    ENCODE = "encode"
    PACK = "pack"
