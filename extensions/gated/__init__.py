"""Not an op: what `silu_and_mul` and `gelu_and_mul` share."""
