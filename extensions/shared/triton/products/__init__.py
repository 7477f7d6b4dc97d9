"""Products with a weight, in floats or in blocks. No sum's order is left to chance."""
