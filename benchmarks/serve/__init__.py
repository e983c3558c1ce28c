"""The serving benchmark: a whole Laguna-S of random weights, on one server after another."""
