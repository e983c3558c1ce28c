"""How far a result may lie from its reference."""

from sglang_laguna.ops.tolerance import OVERALL_LIMIT, ROW_LIMIT

__all__ = ["LOGPROB_LIMIT", "OVERALL_LIMIT", "RECORDED_LOGPROB_LIMIT", "ROW_LIMIT"]

# The median error of a server's log-probabilities: one token can be far off when rounding flips a
# router's choice. Against transformers on the same weights, and against another engine's answers.
LOGPROB_LIMIT = 0.03
RECORDED_LOGPROB_LIMIT = 0.08
