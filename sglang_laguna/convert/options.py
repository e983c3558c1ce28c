"""What the command line shows before it loads torch."""

import math
from enum import StrEnum

DEFAULT_TOKENS = 262144
DEFAULT_MIN_ROUTED_TOKENS = 256
DEFAULT_BPW = 3.375  # TR3's size
LEAST_BPW, MOST_BPW = 1.5, 8.0
USUAL_LINEAR_BITS = LEAST_HEAD_BITS = 6
COPIED = 16  # as `--linear-bits`: the linear layers stay as the source has them


class CodebookName(StrEnum):
    MUL1 = "mul1"
    PAIR = "pair"


class Engine(StrEnum):
    EXLLAMAV3 = "exllamav3"


class Text(StrEnum):
    """What a conversion was calibrated on."""

    MIXED = "mixed"
    CORPUS = "corpus"
    FILE = "file"


class Stage(StrEnum):
    CALIBRATE = "calibrate"
    PLAN = "plan"
    ENCODE = "encode"
    PACK = "pack"


def default_linear_bits(bpw: float) -> int:
    return max(USUAL_LINEAR_BITS, math.ceil(bpw))
