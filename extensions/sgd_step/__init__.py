"""One step of stochastic gradient descent, in place."""
