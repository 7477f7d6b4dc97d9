"""Not an op: what the ops that work along the last dimension share."""
