"""A residual connection and the RMS norm after it, in one pass."""
