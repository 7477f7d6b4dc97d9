"""The norm of many tensors, taken as one vector."""
