"""How far a result may lie from its reference."""

# A layer's relative L2 error, over all rows and in any one.
OVERALL_LIMIT = 5e-3
ROW_LIMIT = 1e-2

# The median error of a server's log-probabilities: one token can be far off when rounding flips a
# router's choice. Against transformers on the same weights, and against another engine's answers.
LOGPROB_LIMIT = 0.03
RECORDED_LOGPROB_LIMIT = 0.08
