"""How far a layer's result may lie from the reference's, as a relative L2 error."""

OVERALL_LIMIT = 5e-3
ROW_LIMIT = 1e-2  # in any one row
