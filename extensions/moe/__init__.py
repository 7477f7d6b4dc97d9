"""What `moe_dispatch` and `moe_combine` share: each is the other's backward. Not an op."""
