"""A linear layer: `x @ weight.T + bias`."""
